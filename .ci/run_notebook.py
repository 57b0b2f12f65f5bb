"""Run the Colab notebook on the CPU, among the packages of Colab's GPU runtime.

The first session installs the last commit, downloads a small CIFAR-10 from a loopback server, and
is stopped while it trains. The second has only what is on "Drive", and must resume and finish.
"""

import functools
import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import nbformat
import numpy as np
from jupyter_client.manager import start_new_kernel

ROOT = Path(__file__).resolve().parent.parent
CELL_SECONDS = 1200
SHALLOW = "--config.model.depth=8"  # the default recipe, without minutes of compiling
# Run at the start of each process in the environment. It must never fall back to the real address.
USE_LOOPBACK = """import importlib.util, os, traceback
if importlib.util.find_spec("rootleaf"):
    try:
        from rootleaf.input_pipeline.sources.tfds_catalog import ARCHIVES, Archive
        ARCHIVES["cifar10"] = Archive(*{archive!r})
    except Exception:
        traceback.print_exc()
        os._exit(1)
"""


def colab_python() -> str:
    """Return Python 3.13, as on Colab, or else this one. PYENV_VERSION reaches pyenv's builds."""
    command = ["python3.13", "-c", "import sys, ensurepip; print(sys.executable)"]
    if shutil.which(command[0]):
        for extra in ({}, {"PYENV_VERSION": "3.13"}):
            found = subprocess.run(command, env=os.environ | extra, capture_output=True, text=True)
            if found.returncode == 0:
                return found.stdout.strip()
    return sys.executable


def build_environment(folder: Path) -> Path:
    """Return the Python of an environment like Colab's, which Jupyter knows as "colab"."""
    subprocess.run([colab_python(), "-m", "venv", folder / "env"], check=True)
    python = folder / "env/bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "ipykernel"]
    subprocess.run([*install, "-r", ROOT / ".ci/colab-gpu.txt"], check=True)
    kernel = folder / "kernels/colab/kernel.json"
    kernel.parent.mkdir(parents=True)
    launch = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": launch, "display_name": "colab", "language": "python"}))
    os.environ["JUPYTER_PATH"] = str(folder)
    return python


def versions(python: Path) -> dict[str, str]:
    listed = subprocess.check_output([python, "-m", "pip", "list", "--format=json"])
    return {package["name"]: package["version"] for package in json.loads(listed)}


def write_cifar(folder: Path) -> Path:
    """Write an archive in the publisher's layout, with 20 random images in each file."""
    batches = folder / "cifar-10-batches-bin"
    batches.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        records = rng.integers(256, size=(20, 1 + 3 * 32 * 32), dtype=np.uint8)
        records[:, 0] = np.arange(20) % 10
        records.tofile(batches / f"{name}.bin")
    (batches / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    return Path(shutil.make_archive(str(folder / "cifar"), "gztar", folder, batches.name))


def serve(archive: Path) -> tuple[str, list[str]]:
    """Return the archive's address, and a list that gains the path of each request."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_: object) -> None:
            requests.append(self.path)

    handler = functools.partial(Handler, directory=archive.parent)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/{archive.name}", requests


def run_session(disk: Path, drive: Path, flags: str, stop_when_written: Path | None = None) -> str:
    """Run the cells on a machine whose `disk` is empty, up to any error. Return what they show."""
    disk.mkdir()
    os.environ |= {"TFDS_DATA_DIR": str(disk / "tfds"), "ROOTLEAF_CACHE": str(disk / "cache")}
    manager, client = start_new_kernel(kernel_name="colab", cwd=str(disk))
    shown = []

    def show(message: dict) -> None:
        content = message["content"]
        text = content.get("text", "") + "\n".join(content.get("traceback", ()))
        print(text, end="", flush=True)
        shown.append(text + content.get("data", {}).get("text/html", ""))

    def press_stop(path: Path) -> None:
        while not (path.exists() and path.stat().st_size):
            time.sleep(0.2)
        manager.interrupt_kernel()

    if stop_when_written:
        threading.Thread(target=press_stop, args=[stop_when_written], daemon=True).start()
    try:
        for cell in nbformat.read(ROOT / "notebooks/colab.ipynb", as_version=4).cells:
            if "parameters" in cell.metadata.get("tags", ()):
                values = {"REPOSITORY": str(ROOT), "FLAGS": flags, "RUNS": str(drive)}
                cell.source += "".join(f"\n{name} = {value!r}" for name, value in values.items())
            if cell.cell_type == "code":
                reply = client.execute_interactive(
                    cell.source, timeout=CELL_SECONDS, output_hook=show
                )
                if reply["content"]["status"] != "ok":
                    assert stop_when_written and reply["content"]["ename"] == "KeyboardInterrupt"
                    break
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return "".join(shown)


def main(folder: Path) -> None:
    os.environ.pop("PYTHONPATH", None)
    os.environ |= {"JAX_PLATFORMS": "cpu", "no_proxy": f"127.0.0.1,{os.getenv('no_proxy', '')}"}
    python = build_environment(folder)
    before = versions(python)
    archive = write_cifar(folder / "server")
    url, requests = serve(archive)
    served = url, hashlib.sha256(archive.read_bytes()).hexdigest(), archive.stat().st_size
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "use_loopback.py").write_text(USE_LOOPBACK.format(archive=served))
    (packages / "use_loopback.pth").write_text("import use_loopback\n")

    drive, run = folder / "drive", folder / "drive/resnet164"
    first = run_session(folder / "first", drive, SHALLOW, stop_when_written=run / "metrics.jsonl")
    saved = re.search(r"Saved at step (\d+)", first)
    assert saved, "stopping the cell did not let training save"
    assert len(requests) == 1, f"the first session made the requests {requests}"

    step = int(saved[1])
    second = run_session(folder / "second", drive, f"{SHALLOW} --config.max_steps={step + 2}")
    assert f"Resuming from step {step}" in second, "the second session did not resume"
    assert len(requests) == 1, "the second session downloaded the data again"
    score = json.loads((run / "eval.json").read_text())
    assert (score["step"], score["count"]) == (step + 2, 20), score
    assert "&lt;img" in second, "no report is shown"

    after = versions(python)
    changed = {name: after.get(name) for name in before if after.get(name) != before[name]}
    assert changed.keys() <= {"protobuf"}, f"the notebook replaced Colab's packages: {changed}"
    print(
        f"\nOn {packages.parent.name} with JAX {after['jax']}, the notebook installed, trained, "
        "saved when stopped, and resumed without a download."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
