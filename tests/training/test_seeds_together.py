import os
import signal

import pytest
from helpers import FAST_FLAGS, assert_trees, cli, metrics, weights

from rootleaf.runs.run_folder import RunFolder
from rootleaf.training.evaluation import Evaluator


@pytest.mark.slow
def test_together_equals_in_turn_through_a_head_start_and_a_signal(photos, tmp_path, monkeypatch):
    def train(folder, *flags):
        sgd = "--config.optimizer.name=sgd", "--config.optimizer.learning_rate=0.01"
        where = f"--data={photos}", f"--workdir={tmp_path / folder}"
        return cli("train", "--config=tiny", *where, *FAST_FLAGS, *sgd, *flags)

    assert train("turns", "--seeds=0,1") == 0
    assert train("both", "--seeds=1", "--config.max_steps=4") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "__call__", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        assert train("both", "--seeds=0,1", "--together") == 143
    saved = [RunFolder(tmp_path / f"both/seed-{n}").checkpoints.latest_step() for n in (0, 1)]
    assert 0 < saved[0] <= saved[1] == 6
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    assert train("both", "--seeds=0,1", "--together") == 0
    for seed in "seed-0", "seed-1":
        a, b = tmp_path / "turns" / seed, tmp_path / "both" / seed
        assert_trees(weights(a), weights(b), atol=2e-3)
        assert [p["step"] for p in metrics(a)] == [p["step"] for p in metrics(b)]
        assert metrics(a)[0]["loss"] == pytest.approx(metrics(b)[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("flags", [[], ["--seeds=0,1", "--config.memory_limit_gb=9"]])
def test_together_is_refused_where_it_cannot_work(flags, tmp_path, capsys):
    assert cli("train", "--config=tiny", f"--workdir={tmp_path}", "--together", *flags) == 2
    assert "--together" in capsys.readouterr().err
