import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest
from helpers import CLASSES, cli
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

import rootleaf
from rootleaf import nets
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.scaling import UNIT
from rootleaf.nets.classifier import Classifier, Precomputed
from rootleaf.settings.networks import shapes_of
from rootleaf.training.evaluation import Evaluator, embedding_of, logits_of, per_class_scores


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_per_class_scores_match_scikit_learn(pairs):
    labels, predicted = np.array(pairs).T
    expected = precision_recall_fscore_support(
        labels, predicted, labels=range(4), average=None, zero_division=0
    )
    scores = per_class_scores(list("abcd"), labels, predicted)
    np.testing.assert_allclose(
        [list(row.values()) for row in scores.values()], np.array(expected).T
    )


@pytest.mark.parametrize("batch_size", [None, 1, 7, 1000])
def test_scores_are_plain_means_over_every_image_at_any_batch_size(batch_size):
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.normal(size=(30, 10)).astype(np.float32),
        np.arange(30, dtype=np.int32) % 10,
    )
    logits[np.arange(30), labels] += 1
    dataset = Dataset(
        "", list("abcdefghij"), [], labels, {"test": np.arange(30)}, logits.__getitem__, []
    )
    head = {"kernel": np.eye(10, dtype=np.float32), "bias": np.zeros(10, np.float32)}
    variables = {"params": {"head": head}, "scaling": {"mean": 0.0, "std": 1.0}}
    score = Evaluator(Classifier(Precomputed(), 10), batch_size)(variables, dataset, "test")

    true = logits[np.arange(30), labels]
    ranks = (logits > true[:, None]).sum(axis=1)
    assert (score.count, score.top1, score.top5) == (30, np.mean(ranks < 1), np.mean(ranks < 5))
    assert score.loss == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - true), rel=1e-6)
    assert np.mean([row["recall"] for row in score.per_class.values()]) == pytest.approx(score.top1)


def test_eval_repeats_the_training_score_at_any_batch_size(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    expected = json.loads((run / "eval.json").read_text())
    assert cli("eval", "--workdir", run, "--batch_size=4") == 0
    actual = json.loads((run / "eval.json").read_text())
    assert actual == expected | {"loss": pytest.approx(expected["loss"], rel=1e-4)}
    assert "validation: 15 images" in capsys.readouterr().out


def test_other_data_is_scored_whole_and_by_class_name(trained, photos, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.copytree(photos / "train/lime", tmp_path / "data/lime")
    score = rootleaf.evaluate(run, tmp_path / "data")
    assert (score.count, score.top1, list(score.per_class)) == (14, 1, CLASSES)
    assert "was trained on 14 of the images" in capsys.readouterr().err


def test_a_missing_split_or_run_is_named(trained, tmp_path):
    with pytest.raises(
        rootleaf.UserError, match=r"no test split\. --split can be train or validation"
    ):
        rootleaf.evaluate(trained, split="test")
    with pytest.raises(rootleaf.UserError, match=r"holds no run\.json"):
        rootleaf.evaluate(tmp_path)


@pytest.mark.parametrize("function", [logits_of, embedding_of])
@pytest.mark.parametrize("name", ["simple_cnn", "cdbn"])
def test_a_trained_model_asks_accelerators_for_full_float32_products(function, name):
    network, images = nets.build({"name": name}, 3), np.zeros((1, 32, 32, 3), np.uint8)
    variables = shapes_of(network, (32, 32, 3)) | {"scaling": UNIT}
    text = jax.jit(functools.partial(function, network)).lower(variables, images).as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert len(products) > 2
    assert all("HIGHEST" in product for product in products)
