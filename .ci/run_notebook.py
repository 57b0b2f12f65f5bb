"""Run the Colab notebook twice on the CPU: it must install the last commit, train and resume.

Its environment sees this one's packages, as a Colab runtime has JAX already.
"""

import json
import os
import site
import tempfile
import venv
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parent.parent


def execute(folder: Path, steps: int) -> str:
    notebook = nbformat.read(ROOT / "notebooks/colab.ipynb", as_version=4)
    (form,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    flags = f"--config.max_steps={steps}"
    values = {"REPOSITORY": ROOT, "RECIPE": "tiny", "FLAGS": flags, "RUNS": folder / "runs"}
    form.source += "".join(f"\n{name} = {str(value)!r}" for name, value in values.items())
    nbclient.execute(notebook, cwd=str(folder), kernel_name="fresh", timeout=900)
    assert "&lt;img" in notebook.cells[-1].outputs[0].data["text/html"], "no report is shown"
    return "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ())
    )


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    venv.create(folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "outer.pth").write_text(site.getsitepackages()[0])
    kernel = folder / "kernels/fresh/kernel.json"
    kernel.parent.mkdir(parents=True)
    launch = [f"{folder}/env/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": launch, "display_name": "fresh", "language": "python"}))
    os.environ |= {"JUPYTER_PATH": name, "ROOTLEAF_CACHE": f"{name}/cache", "JAX_PLATFORMS": "cpu"}

    assert "Starting at step 0" in execute(folder, 5)
    assert "Resuming from step 5" in execute(folder, 10)
    assert json.loads((folder / "runs/tiny/eval.json").read_text())["step"] == 10
    assert (packages / "rootleaf/configs/tiny.py").is_file()
    assert not list(packages.glob("jax*")), "the notebook replaced JAX"
print("The notebook installed, trained and resumed.")
