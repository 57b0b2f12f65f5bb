"""The runs that `--sweep` and `--seeds` stand for."""

import itertools
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rootleaf.errors import UserError
from rootleaf.settings.checks import check_config
from rootleaf.settings.loading import Recipe, load_recipe

_MOST_RUNS = 1000
_VALUE = re.compile(r"(?:\([^)]*\)|\[[^\]]*\]|[^,])*")  # a list in brackets is one value


def _parse(sweep: str) -> tuple[str, list[str]]:
    field, _, text = sweep.partition("=")
    values = [value.strip() for value in re.findall(f"(?:^|,)({_VALUE.pattern})", text)]
    if not (field.strip() and any(values)):
        raise UserError(f"--sweep is {sweep!r}, but must be FIELD=A,B,C.")
    if len(values) > 1 and not values[-1]:
        values.pop()  # a trailing comma
    return field.strip().removeprefix("config."), list(dict.fromkeys(values))


def plan_runs(
    recipe: str,
    overrides: Mapping[str, Any],
    workdir: str | None,
    sweeps: Sequence[str],
    seeds: Sequence[int],
) -> tuple[Path, list[dict[Path, Recipe]]]:
    """Return the folder of them all, and for each combination of values its runs by folder.

    Every recipe is checked now, so that a mistake in the last does not wait for the first.
    """
    axes = [_parse(sweep) for sweep in sweeps]
    fields = [*overrides, *(field for field, _ in axes), *(["seed"] if seeds else [])]
    if twice := [field for field in fields if fields.count(field) > 1]:
        raise UserError(
            f"{twice[0]} is set twice. Give one of --sweep, --seeds and --config.FIELD."
        )
    combinations = itertools.product(*([(field, v) for v in values] for field, values in axes))

    planned = []
    for count, combination in enumerate(combinations, 1):
        if count * max(len(seeds), 1) > _MOST_RUNS:
            raise UserError(f"That is over the limit of {_MOST_RUNS:,} runs. Give fewer values.")
        settings = {**overrides, **dict(combination)}
        loaded = load_recipe(recipe, settings)
        check_config(loaded.config)
        parent = Path(workdir or Path("runs", loaded.name))
        names = (f"{field}={urllib.parse.quote(value, safe='(),')}" for field, value in combination)
        folder = parent / ",".join(names)
        runs = {folder / f"seed-{s}": load_recipe(recipe, settings | {"seed": s}) for s in seeds}
        planned.append(runs or {folder: loaded})
    return parent, planned
