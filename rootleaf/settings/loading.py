"""Finding a recipe, and applying overrides to it."""

import ast
import contextlib
import pkgutil
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rootleaf.configs import base
from rootleaf.errors import UserError, suggestion
from rootleaf.files import PathLike
from rootleaf.settings.checks import CHOICES
from rootleaf.settings.fields import flatten

_MODELS = "model", "leaves.model"
_FOLDER = Path(base.__file__).parent
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list of numbers, such as 80,120",
}


class Recipe(NamedTuple):
    name: str
    config: ConfigDict
    folder: Path | None  # of its file, where the user's own parts may lie
    overridden: frozenset[str]  # the fields that the command itself set


def recipe_names() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules([str(_FOLDER)]))
    return [name for name in names if name != "base"]


def _find(recipe: PathLike) -> Path:
    path = Path(recipe).expanduser()
    if path.suffix == ".py" and path.is_file():
        return path
    bundled_form = path.parent in (Path(), Path("configs")) and path.suffix in ("", ".py")
    if bundled_form and path.stem in recipe_names():
        return _FOLDER / f"{path.stem}.py"
    raise UserError(
        f"{recipe} is neither a Python file nor a bundled recipe."
        f"{suggestion(path.stem, recipe_names())} The recipes are {', '.join(recipe_names())}."
    )


def _run(path: Path) -> Any:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        return get_config() if get_config else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def _check_known(name: str, known: Mapping[str, Any]) -> None:
    if name not in known:
        nested = [field for field in known if name in field.split(".")]
        nested = [f for f in nested if not f.startswith(("leaves.", "pretrain."))] or nested
        hint = f" Did you mean {' or '.join(nested)}?" if nested else suggestion(name, known)
        raise UserError(f"The recipe has no field {name!r}.{hint}")


def _convert(name: str, value: Any, kind: type, optional: bool) -> Any:
    """Bring `value`, which may be text from a command line, to the field's type."""
    given = value
    if kind is str:
        if isinstance(value, bool):
            return str(value).lower()
        value = str(value) if isinstance(value, Path) else value
    elif isinstance(value, str):
        try:
            value = ast.literal_eval(
                value.strip().capitalize() if value.isalpha() else value or "()"
            )
        except (ValueError, SyntaxError):
            value = given
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is tuple and (number or isinstance(value, list | tuple)):
        return (value,) if number else tuple(value)
    if number and (kind is float or (kind is int and float(value).is_integer())):
        return kind(value)
    if kind is bool and value in (0, 1):
        return bool(value)
    if type(value) is kind or (value is None and optional):
        return value
    raise UserError(f"{name} is {given!r}, but must be {_TYPE_NAMES.get(kind, kind.__name__)}.")


def _plain(name: str, value: Any) -> Any:
    """Return a field of the user's own network, which run.json must be able to hold."""
    if isinstance(value, list | tuple):
        return tuple(_plain(name, item) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UserError(f"{name} is {value!r}, but a run records only numbers, text and their lists.")


def _kind(config: ConfigDict, field: str) -> type:
    section, _, key = field.rpartition(".")
    return (config[section] if section else config).get_type(key)


def _model_field(name: str, value: Any, current: Any) -> Any:
    """`current` is the recipe's value, if it has one: text from a command line takes its type."""
    if current is not None:
        return _convert(name, value, tuple if isinstance(current, list) else type(current), False)
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    return _plain(name, value)


def with_overrides(recipe: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Return a locked copy, with dotted or nested `overrides` and each field in its own type."""
    config = base.get_config()
    fields, defaults, overrides = flatten(recipe), flatten(config), flatten(overrides)
    if missing := sorted(defaults.keys() - fields.keys()):
        raise UserError(
            f"The recipe lacks the field {missing[0]}. "
            "Start from rootleaf.configs.base.get_config(), or from another recipe's."
        )
    for model in _MODELS:
        name = overrides.get(f"{model}.name", fields[f"{model}.name"])
        if ":" not in str(name):
            continue
        if name != fields[f"{model}.name"]:  # the other network's fields are nothing to this one
            fields = {
                k: v for k, v in fields.items() if k in defaults or not k.startswith(f"{model}.")
            }
        fields = {k: None for k in overrides if k.startswith(f"{model}.")} | fields
    for field in overrides:
        _check_known(field, fields)

    for field, value in fields.items():
        if field in defaults or not field.startswith(tuple(f"{model}." for model in _MODELS)):
            _check_known(field, defaults)
            value = overrides.get(field, value)
            value = _convert(field, value, _kind(config, field), defaults[field] is None)
        elif field in overrides:
            value = _model_field(field, overrides[field], value)
        else:
            value = _plain(field, value)
        *sections, key = field.split(".")
        holder = config
        for section in sections:
            if section not in holder:
                holder[section] = ConfigDict()
            holder = holder[section]
        is_choice = field in (*CHOICES, "optimizer.name") and value and ":" not in value
        holder[key] = value.lower() if is_choice else value
    return config.lock()


def load_recipe(
    recipe: PathLike | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> Recipe:
    changes = flatten(overrides or {})
    if isinstance(recipe, ConfigDict):
        return Recipe("custom", with_overrides(recipe, changes), None, frozenset(changes))
    path = _find(recipe)
    config = _run(path)
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), returning a ConfigDict.")
    folder = None if path.parent.samefile(_FOLDER) else path.parent.absolute()
    return Recipe(path.stem, with_overrides(config, changes), folder, frozenset(changes))
