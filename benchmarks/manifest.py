"""CPU time and peak memory of listing a long manifest: reading it and finding every file.

python benchmarks/manifest.py OUT ROWS

The images in OUT are links to empty files, since nothing is decoded.
"""

import resource
import sys
import time
from pathlib import Path

from rootleaf.input_pipeline.listing import Options
from rootleaf.input_pipeline.sources.choice import list_source

CLASSES = 1000


def write_manifest(out: Path, rows: int) -> Path:
    manifest = out / f"{rows}.csv"
    if manifest.exists():
        return manifest
    out.mkdir(parents=True, exist_ok=True)
    with manifest.open("w") as file:
        file.write("path,label,split\n")
        for row in range(rows):
            first = out / f"images/{row // CLASSES}/{row // CLASSES * CLASSES}.jpg"
            image = first.with_name(f"{row}.jpg")
            if image == first:
                first.parent.mkdir(parents=True, exist_ok=True)
                first.touch()
            elif not image.exists():
                image.hardlink_to(first)
            split = "train" if row % 7 else "test"
            file.write(f"{image.relative_to(out).as_posix()},class {row % CLASSES},{split}\n")
    return manifest


def main() -> None:
    manifest = write_manifest(Path(sys.argv[1]), int(sys.argv[2]))
    start = time.process_time()
    listing = list_source(manifest, Options())
    seconds = time.process_time() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(listing.samples):,} rows: {seconds:.1f} s, {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
