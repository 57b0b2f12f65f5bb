"""Images to learn from without labels."""

import dataclasses
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.dataset import Dataset, Placed, decode_listing
from rootleaf.input_pipeline.listing import TRAIN, Listing, Options, Sample
from rootleaf.input_pipeline.sources import cifar
from rootleaf.input_pipeline.sources.choice import check_exists, list_source
from rootleaf.input_pipeline.sources.walking import file_stamp, walk


def _list(source: str, ignore: str) -> Listing:
    path = Path(source)
    check_exists(source, "pretrain.data")
    if not path.is_dir() or cifar.find_folder(path):
        listing = list_source(source, Options(ignore=ignore))
        return listing.subset([i for i, s in enumerate(listing.samples) if s.split in ("", TRAIN)])
    tree, skipped = walk(path, ignore)
    samples = [Sample(name, "", "", file_stamp(path / name)) for name in tree.all_images()]
    return Listing(samples, lambda i: path / samples[i].name, skipped=skipped)


def _load(source: str, config: ConfigDict, labelled: Dataset) -> Dataset:
    listing = _list(source, config.ignore)
    entries, read = decode_listing(listing, config)
    pairs = list(zip(listing.samples, entries, strict=True))
    skipped = listing.skipped + [(s.name, entry.problem) for s, entry in pairs if entry.problem]
    if problems := [f"{name}: {problem}" for name, problem in skipped]:
        console.warn(f"Skipped {len(problems):,} of the files in {source}:", problems)
    rows = {entry.digest: i for i, entry in enumerate(entries) if not entry.problem}
    scored = {sample.content for sample in labelled.samples if sample.split != TRAIN}
    if held_out := {e.digest for e in entries if (e.pixel_digest or e.digest) in scored}:
        console.say(f"{len(held_out):,} images in {source} are held out, so are not pretrained on.")
    digests = sorted(rows.keys() - held_out)
    if not digests:
        raise UserError(f"pretrain.data is {source}, which has no image to learn from.")
    listed = np.array([rows[digest] for digest in digests])
    return Dataset(
        source,
        [],
        [Placed(listing.samples[rows[digest]].name, "", TRAIN, "", digest) for digest in digests],
        np.zeros(len(digests), np.int32),
        {TRAIN: np.arange(len(digests), dtype=np.int32)},
        lambda numbers: read(listed[numbers]),
        [],
    )


def load_unlabelled(config: ConfigDict, labelled: Dataset) -> Dataset:
    """Return `pretrain.data`, or else the training split, up to `pretrain.max_images`."""
    settings = config.pretrain
    dataset = _load(settings.data, config, labelled) if settings.data else labelled
    # Samples are in the order of their hashes, so the first are a fair draw.
    chosen = dataset.subset(dataset.splits[TRAIN][: settings.max_images])
    return dataclasses.replace(chosen, taxonomy=None)
