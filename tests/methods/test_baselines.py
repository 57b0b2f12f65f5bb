import json

import numpy as np
import pytest
from helpers import cli, write_photos
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from rootleaf.methods.baselines import running
from rootleaf.methods.baselines.neighbours import knn, nearest
from rootleaf.methods.baselines.problem import Problem
from rootleaf.methods.baselines.shallow import Ridge


def test_every_baseline_reads_digits(tmp_path, monkeypatch):
    monkeypatch.setattr("rootleaf.methods.baselines.shallow._WIDTH", 300)
    scores = running.run_baselines("sklearn:digits", tmp_path, image_size=12)
    assert {name: s.top1 for name, s in scores.items() if s.top1 < 0.9} == {}
    assert {(s.split, s.images) for s in scores.values()} == {("validation", 359)}
    monkeypatch.setattr(running, "METHODS", dict.fromkeys(running.METHODS))  # none can run again
    assert running.run_baselines("sklearn:digits", tmp_path, image_size=12) == scores


@pytest.mark.parametrize("norm", [1, 2])
def test_neighbours_are_scikit_learns_on_floats(norm):
    rng = np.random.default_rng(0)
    known, queries = (rng.integers(256, size=(n, 300), dtype=np.uint8) for n in (200, 70))
    index = NearestNeighbors(p=norm).fit(known.astype(float))
    distances = np.linalg.norm(
        known[nearest(known, queries, 5, norm)] - 1.0 * queries[:, None], norm, 2
    )
    np.testing.assert_allclose(distances, index.kneighbors(queries.astype(float))[0])
    labels = rng.integers(2, size=200)
    expected = KNeighborsClassifier(5, p=2).fit(1.0 * known, labels).predict(1.0 * queries)
    np.testing.assert_array_equal(knn(Problem(known, labels, queries), 5, 2).predicted, expected)


def test_the_batched_solve_is_ridge_regression():
    rng = np.random.default_rng(0)
    a, labels, ridge = rng.normal(size=(50, 7)) + 100, rng.integers(3, size=50), Ridge(7, 3)
    for rows in np.array_split(np.arange(50), 3):
        ridge.add(a[rows], labels[rows])
    gram = a.T @ a
    direct = np.linalg.solve(
        gram + 1e-6 * gram.diagonal().mean() * np.eye(7), a.T @ np.eye(3)[labels]
    )
    np.testing.assert_allclose(ridge.solve(1e-6), direct, rtol=1e-7)


def test_a_wrong_method_is_named(photos, tmp_path, capsys):
    assert cli("baselines", "--data", photos, "--workdir", tmp_path, "--methods=softmx") == 2
    assert "Did you mean 'softmax'" in capsys.readouterr().err


def test_reproduce_estimates_runs_labels_and_resumes(tmp_path, capsys):
    data = write_photos(tmp_path / "data", {"train": 14, "test": 4})
    words = ["reproduce", "aamir", "--data", data, "--workdir", tmp_path / "runs"]
    words += ["--config.epochs=2", "--config.image_size=8", "--config.model.dense_widths=8"]
    assert cli(*words, "--estimate") == 0
    assert "in all" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()
    assert cli(*words) == 0
    first = capsys.readouterr()
    top1 = json.loads((tmp_path / "runs/simple_cnn/eval.json").read_text())["top1"]
    rows = [line.split() for line in first.out.splitlines()]
    assert ["simple_cnn", "top1", f"{top1:.2%}", "78.29%"] in rows
    assert ["knn_l1", "top1", "100.00%", "38.6%"] in rows
    assert "Not the paper's settings: epochs=2" in first.out
    assert first.err.index("in all") < first.err.index("Epoch 1")
    assert cli(*words) == 0
    second = capsys.readouterr()
    assert (second.out, "Epoch" in second.err, "Fitting" in second.err) == (first.out, False, False)
    assert cli("reproduce", "nguyen") == 2
    assert "needs --data" in capsys.readouterr().err
