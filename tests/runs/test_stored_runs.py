"""`stored/` has a run of `tiny` for each format, written by the release that introduced it.

Never regenerate one. The second and third are a root and leaves, of which one is pretrained.
`format2_resnet20` also has what its release made of 40 further steps.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics, without_speed

import rootleaf
from rootleaf.runs.formats import FORMAT_VERSION
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / "stored" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run", np.load(folder / "expected.npz")


@pytest.mark.slow
@pytest.mark.reports
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_predicts_scores_and_continues(version, tmp_path):
    run, expected = unpack(f"format{version}", tmp_path)
    assert json.loads((run / "run.json").read_text())["format_version"] == version
    probabilities = rootleaf.load(run).probabilities(expected["images"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)

    then, log = json.loads((run / "eval.json").read_text()), metrics(run)
    assert rootleaf.evaluate(run).loss == pytest.approx(then["loss"], rel=1e-4)
    assert (run / "report.html").exists()

    changes = {"model": {"width": 2}, "max_steps": then["step"] + 10, "report": False}
    if version >= 2:
        changes["hierarchy"] = {"kind": "leaves"}
        changes["pretrain"] = {"targets": "2", "epochs": 1, "max_images": 50}
    assert rootleaf.train("tiny", workdir=run, **changes).loss < then["loss"]
    assert RunFolder(run).checkpoints.latest_step() == then["step"] + 10
    assert metrics(run)[: len(log) - 1] == log[:-1]


def test_a_stored_resnet_goes_on_as_its_release_would_with_the_schedule_it_began(
    tmp_path, monkeypatch
):
    run, expected = unpack("format2_resnet20", tmp_path)
    probabilities = rootleaf.load(run).probabilities(expected["images"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)

    monkeypatch.setattr(devices, "onednn_instructions", lambda: "bfloat16")  # it stays in float32
    settings = {"image_size": 8, "epochs": 3, "model": {"width": 2}, "report": False}
    for steps in 70, 100:  # the second time, from a checkpoint of this format
        rootleaf.train("resnet20", "sklearn:digits", run, max_steps=steps, **settings)
    theirs = [json.loads(line) for line in (tmp_path / "continued.jsonl").read_text().splitlines()]
    assert {point["learning_rate"] for point in theirs} == {np.float32(1e-3)}
    for ours, point in zip(without_speed(metrics(run)), without_speed(theirs), strict=True):
        assert ours == pytest.approx(point, rel=1e-2)
    probabilities = rootleaf.load(run).probabilities(expected["images"])
    np.testing.assert_allclose(probabilities, expected["continued"], atol=1e-2)
