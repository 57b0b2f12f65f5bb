"""`stored/` has a run of `tiny` for each format, written by the release that introduced it.

Never regenerate one. The second is a root and leaves, of which one is pretrained.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics

import rootleaf
from rootleaf.runs.formats import FORMAT_VERSION
from rootleaf.runs.run_folder import RunFolder


@pytest.mark.reports
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_predicts_scores_and_continues(version, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored" / f"format{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, expected = tmp_path / "run", np.load(tmp_path / "expected.npz")
    assert json.loads((run / "run.json").read_text())["format_version"] == version
    probabilities = rootleaf.load(run).probabilities(expected["images"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)

    then, log = json.loads((run / "eval.json").read_text()), metrics(run)
    assert rootleaf.evaluate(run).loss == pytest.approx(then["loss"], rel=1e-4)
    assert (run / "report.html").exists()

    changes = {"model": {"width": 2}, "max_steps": then["step"] + 10, "report": False}
    if version == 2:
        changes["hierarchy"] = {"kind": "leaves"}
        changes["pretrain"] = {"targets": "2", "epochs": 1, "max_images": 50}
    assert rootleaf.train("tiny", workdir=run, **changes).loss < then["loss"]
    assert RunFolder(run).checkpoints.latest_step() == then["step"] + 10
    assert metrics(run)[: len(log) - 1] == log[:-1]
