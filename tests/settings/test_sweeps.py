from pathlib import Path

import pytest

from rootleaf import UserError
from rootleaf.settings.sweeps import plan_runs


def test_sweeps_and_seeds_multiply_and_no_value_leads_out_of_the_folder():
    sweeps = ["model.widths=(4,4,4), (8,8,8)", "data_hint=../a"]
    parent, planned = plan_runs("simple_cnn", {"epochs": "2"}, None, sweeps, [3, 4])
    runs = {
        path.relative_to(parent): run.config for seeds in planned for path, run in seeds.items()
    }
    assert (parent, len(planned), len(runs)) == (Path("runs/simple_cnn"), 2, 4)
    config = runs[Path("model.widths=(8,8,8),data_hint=..%2Fa/seed-4")]
    assert (config.model.widths, config.seed, config.epochs) == ((8, 8, 8), 4, 2)


@pytest.mark.parametrize(
    ("sweeps", "seeds", "message"),
    [
        (["epochs"], [], "must be FIELD=A,B,C"),
        (["batch_size=1,2"], [], "batch_size is set twice"),
        (["seed=1,2"], [0], "seed is set twice"),
        (["epochs=1,0"], [], "epochs is 0"),
        (["epochs=1,2"], range(1001), "over the limit"),
    ],
)
def test_a_mistake_in_any_run_is_found_first(sweeps, seeds, message):
    with pytest.raises(UserError, match=message):
        plan_runs("tiny", {"batch_size": "8"}, None, sweeps, seeds)
