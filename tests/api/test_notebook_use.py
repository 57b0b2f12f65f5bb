"""What someone in a notebook does: train on arrays, and look inside the result."""

import gc
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from helpers import COLOURS, FAST, metrics, picture

import rootleaf
from rootleaf.training import experiment

LABELS = np.arange(45) % 3
IMAGES = np.stack([picture(i, list(COLOURS.values())[n], (8, 8)) for i, n in enumerate(LABELS)])


def test_arrays_train_resume_and_score(tmp_path):
    data = {"train": (IMAGES[:36], LABELS[:36]), "test": (IMAGES[36:], LABELS[36:])}
    rootleaf.train("tiny", data, tmp_path, **FAST, max_steps=3)
    score = rootleaf.train("tiny", data, tmp_path, **FAST)
    assert (score.split, score.count, score.top1) == ("test", 9, 1)
    assert rootleaf.evaluate(tmp_path, data).loss == pytest.approx(score.loss)
    with pytest.raises(rootleaf.UserError, match="Give them again"):
        rootleaf.evaluate(tmp_path)
    with pytest.raises(rootleaf.UserError, match="the data has changed"):
        rootleaf.train("tiny", (IMAGES, LABELS), tmp_path, **FAST)


def test_a_loaded_model_shows_its_network_and_what_that_computes(trained):
    model = rootleaf.load(trained)
    scaling, head = model.variables["scaling"], model.variables["params"]["head"]
    x = (IMAGES - scaling["mean"]) / scaling["std"]
    logits = jax.jit(lambda: model.network.apply(model.variables, x, train=False))()
    np.testing.assert_allclose(model.logits(IMAGES), logits, atol=1e-4)
    np.testing.assert_allclose(model.probabilities(IMAGES), jax.nn.softmax(logits), atol=1e-5)
    through_head = model.features(IMAGES) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(through_head, logits, atol=1e-4)
    grey = IMAGES[..., 0]
    np.testing.assert_array_equal(model.logits(grey), model.logits(list(grey)))


def test_history_is_the_log_as_columns(trained):
    history, points = rootleaf.load(trained).history, metrics(trained)
    assert history["loss"].tolist() == [point["loss"] for point in points]
    assert history["step"][~np.isnan(history["validation_top1"])].tolist() == [6, 12, 18, 24]


def test_a_finished_call_keeps_no_learner_and_so_no_program(photos, tmp_path, monkeypatch):
    learners, create = [], experiment.SupervisedLearner

    def noting(self, *arguments, initialise=create.__init__, **fields):
        learners.append(weakref.ref(self))
        initialise(self, *arguments, **fields)

    monkeypatch.setattr(create, "__init__", noting)
    rootleaf.train("tiny", photos, tmp_path, **FAST, max_steps=2)
    for _ in range(3):  # JAX's caches let go of one level each time
        gc.collect()
    assert learners
    assert not any(learner() for learner in learners)


UNTOUCHED = """
import logging, signal, sys, threading
def settings():
    absl = logging.getLogger("absl")
    hooks = sys.excepthook, sys.unraisablehook, threading.excepthook
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    return hooks, handlers, list(logging.root.handlers), logging.root.level, absl.filters[:]
before = settings()
import rootleaf
rootleaf.train("tiny", sys.argv[1], sys.argv[2], batch_size=8, epochs=4, residence="stream")
rootleaf.evaluate(sys.argv[2])
assert settings() == before, (before, settings())
"""


@pytest.mark.slow
def test_the_processs_logging_and_hooks_are_left_alone(photos, tmp_path):
    subprocess.run([sys.executable, "-c", UNTOUCHED, photos, tmp_path], check=True)
