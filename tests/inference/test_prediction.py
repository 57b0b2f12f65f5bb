import csv
import io
import shutil

import numpy as np
import pytest
from helpers import CLASSES, cli, picture
from PIL import Image

import rootleaf


def test_every_kind_of_input_gives_the_same_probabilities(trained, photos, tmp_path):
    model = rootleaf.load(shutil.copytree(trained, tmp_path / "moved"))
    path = photos / "val/lime/0.png"
    with Image.open(path) as image:
        inputs = [path, str(path), path.read_bytes(), rootleaf.read_image(path), image]
        probabilities = model.probabilities(inputs)
    assert model.classes == CLASSES
    assert probabilities.shape == (5, 3)
    np.testing.assert_allclose(probabilities - probabilities[0], 0, atol=1e-6)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    assert model.probabilities([]).shape == (0, 3)


def test_prediction_is_what_evaluation_scored(trained, photos):
    paths = sorted(photos.glob("val/*/*"))
    labels = [CLASSES.index(path.parent.name) for path in paths]
    true = rootleaf.load(trained).probabilities(paths)[np.arange(15), labels]
    assert -np.log(true).mean() == pytest.approx(rootleaf.evaluate(trained).loss, rel=1e-3)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("a.jpg", "takes a list"),
        (picture(0), "takes a list"),
        ([picture(0) / 255], "Image 0: an array of float64"),
        ([picture(0).transpose(2, 0, 1)], r"shape \(3, 12, 16\)"),
        (["gone.jpg"], r"Cannot read gone\.jpg"),
    ],
)
def test_wrong_inputs_are_explained(trained, images, message):
    with pytest.raises(rootleaf.UserError, match=message):
        rootleaf.load(trained).probabilities(images)


def test_predict_ranks_files_and_folders_and_keeps_text_as_text(
    trained, photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos / "val/=1+1/0.png", "@a.png")
    shutil.copytree(photos / "val/lime", "more/deeper")
    (tmp_path / "more/bad.jpg").touch()
    assert cli("predict", "--workdir", trained, "@a.png", "--top_k=9", "more") == 0
    output = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(output.out)))
    assert len(rows) == 6 * 3
    assert [rows[0][key] for key in ("path", "rank", "label")] == ["'@a.png", "1", "'=1+1"]
    assert {row["label"] for row in rows[3::3]} == {"lime"}
    assert sum(float(row["probability"]) for row in rows[:3]) == pytest.approx(1)
    assert "Skipped more/bad.jpg" in output.err
    assert ",'=1+1," in (trained / "split.csv").read_text()


def test_predict_keeps_its_old_output_when_it_fails(trained, photos, tmp_path):
    output, bad = tmp_path / "out.csv", tmp_path / "bad.jpg"
    bad.touch()
    assert cli("predict", "--workdir", trained, "--output", output, photos / "val") == 0
    for path in (bad, tmp_path / "gone"):
        assert cli("predict", "--workdir", trained, "--output", output, path) == 2
    assert len(output.read_text().splitlines()) == 16
    output.write_text("path,label\na.jpg,oak")
    for kept in (output, trained / "split.csv"):
        assert cli("predict", "--workdir", trained, "--output", kept, photos / "val") == 2
    assert output.read_text().endswith("oak")
    assert cli("predict", "--workdir", trained, "--output", bad, photos / "val") == 2
