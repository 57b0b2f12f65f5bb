"""Finding a recipe, and applying overrides to it."""

import ast
import copy
import pkgutil
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rootleaf.configs import base
from rootleaf.errors import UserError, suggestion
from rootleaf.files import PathLike

_FOLDER = Path(base.__file__).parent
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list of numbers, such as 80,120",
}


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


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested fields under dotted names."""
    fields: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping | ConfigDict):
            fields |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            fields[key] = value
    return fields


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
    if isinstance(value, np.generic):
        value = value.item()
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is tuple and (number or isinstance(value, list)):
        return (value,) if number else tuple(value)
    if number and (kind is float or (kind is int and float(value).is_integer())):
        return kind(value)
    if kind is bool and value in (0, 1):
        return bool(value)
    if type(value) is kind or (value is None and optional):
        return value
    raise UserError(f"{name} is {given!r}, but must be {_TYPE_NAMES.get(kind, kind.__name__)}.")


def load_recipe(
    recipe: PathLike | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> tuple[str, ConfigDict]:
    """Return the recipe's name and its locked config, with dotted or nested `overrides`."""
    if isinstance(recipe, ConfigDict):
        name, config = "custom", copy.deepcopy(recipe)
    else:
        path = _find(recipe)
        name, config = path.stem, _run(path)
        if not isinstance(config, ConfigDict):
            raise UserError(f"{path} must define get_config(), returning a ConfigDict.")

    fields, defaults = flatten(config), flatten(base.get_config())
    if missing := sorted(defaults.keys() - fields.keys()):
        raise UserError(
            f"The recipe lacks the field {missing[0]}. "
            "Start from rootleaf.configs.base.get_config(), or from another recipe's."
        )
    for field in fields:
        if not field.startswith(("model.", "leaves.model.")):
            _check_known(field, defaults)

    for field, value in flatten(overrides or {}).items():
        _check_known(field, fields)
        section, _, key = field.rpartition(".")
        holder = config[section] if section else config
        optional = defaults.get(field, "") is None
        holder[key] = _convert(field, value, holder.get_type(key), optional)
    return name, config.lock()
