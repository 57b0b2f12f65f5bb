"""A command replaces its own earlier output, and nothing else."""

import shutil

import pytest
from helpers import cli


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("inspect", "--output", "a.json"),
        ("inspect", "--sheet", "a.png"),
        ("inspect", "--sheet", "a.jpg"),
        ("compare", "--output", "a.html"),
        ("predict", "--output", "a.csv"),
    ],
)
def test_only_an_earlier_output_is_replaced(command, flag, name, trained, photos, tmp_path):
    words = {
        "inspect": ["--data", photos, "--config=tiny"],
        "compare": [trained],
        "predict": ["--workdir", trained, photos / "val/lime"],
    }[command]
    for _ in range(2):
        assert cli(command, *words, flag, tmp_path / name) == 0
    (tmp_path / name).write_text("mine")
    assert cli(command, *words, flag, tmp_path / name) == 2
    assert (tmp_path / name).read_text() == "mine"


def test_a_sheet_is_not_written_among_the_training_images(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    assert cli("inspect", "--data", data, "--sheet", data / "train/lime/sheet.png") == 2
    assert not (data / "train/lime/sheet.png").exists()
