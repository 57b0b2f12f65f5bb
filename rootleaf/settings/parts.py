"""A user's own network, loss, augmentation or optimiser, named as `module:attribute`.

A run folder may have come from someone else, and it names its network. So nothing is ever imported
from inside one.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rootleaf.errors import UserError, suggestion

_WHERE = (
    "A module is looked for on Python's path, in the current folder and, when training, beside "
    "the recipe; never inside a run folder."
)

_imported: set[str] = set()  # top-level modules that we were the first to import


def is_custom(name: str) -> bool:
    return ":" in name


def _inside(path: str | Path, folders: Sequence[Path]) -> bool:
    places = Path(path).absolute(), Path(path).resolve()
    return any(place.is_relative_to(folder.resolve()) for place in places for folder in folders)


@contextlib.contextmanager
def _search_path(beside: Path | None, run_folders: Sequence[Path]) -> Iterator[None]:
    usual = sys.path
    places = [*usual, str(Path.cwd())]
    if beside:
        places.append(str(beside))
    sys.path = [place for place in places if not _inside(place, run_folders)]
    importlib.invalidate_caches()  # a notebook may have written the file just now
    try:
        yield
    finally:
        sys.path = usual


def _forget_namesake(top: str) -> None:
    """Two recipes in one process may each have a `mine.py` beside them."""
    if top not in _imported or top not in sys.modules:
        return
    found = importlib.machinery.PathFinder.find_spec(top)
    if found and found.origin != getattr(sys.modules[top], "__file__", None):
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]


def _import(field: str, name: str, run_folders: Sequence[Path]) -> ModuleType:
    """Import one package at a time, and see where each is before its code runs."""
    path = name.partition(":")[0].split(".")
    if run_folders:
        _forget_namesake(path[0])
    if path[0] not in sys.modules:
        _imported.add(path[0])
    for depth in range(1, len(path) + 1):
        module_name = ".".join(path[:depth])
        if module_name in sys.modules:
            file = getattr(sys.modules[module_name], "__file__", None)
        elif spec := importlib.util.find_spec(module_name):
            file = spec.origin if spec.has_location else None
        else:
            raise UserError(f"{field} is {name!r}, but there is no module {module_name}. {_WHERE}")
        if file and _inside(file, run_folders):
            raise UserError(
                f"{field} is {name!r}, but {file} is inside a run folder, from which no code is "
                "run. If you trust it, move it out."
            )
        module = importlib.import_module(module_name)
    return module


def find(
    field: str, name: str, run_folders: Sequence[Path] = (), beside: Path | None = None
) -> Any:
    """Return what `name`, the value of the config's `field`, names. `beside` has the recipe.

    A command's first look-up gives its `run_folders`. One without them takes the module that that
    look-up imported, and searches no further.
    """
    module_name, _, attribute = name.partition(":")
    path = module_name.split(".")
    if not all(word.isidentifier() for word in (*path, attribute)):
        raise UserError(f"{field} is {name!r}, but must be MODULE:NAME, such as mine:Net.")
    # Some of these do things when they are imported, and none of them holds a part.
    if "__main__" in path[1:] or (path[0] in sys.stdlib_module_names and path != ["__main__"]):
        raise UserError(f"{field} is {name!r}, which is one of Python's own names. Use another.")
    try:
        with _search_path(beside, run_folders):
            module = _import(field, name, run_folders)
    except UserError:
        raise
    except Exception as error:  # the user's code, which raises what it likes
        raise UserError(
            f"{field} is {name!r}, but importing {module_name} failed: "
            f"{type(error).__name__}: {error}"
        ) from error
    part = getattr(module, attribute, None)
    if part is None and module_name == "__main__":
        raise UserError(
            f"{field} is {name!r}, which a script or notebook defined. "
            f"Define {attribute} in the same way first, and use the run from Python."
        )
    if not callable(part):
        raise UserError(
            f"{field} is {name!r}, but {module_name} has no function or class {attribute}."
            + suggestion(attribute, vars(module))
        )
    return part
