"""Which networks `pretrain.targets` names."""

from typing import NamedTuple

from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError, suggestion
from rootleaf.input_pipeline.groups import Taxonomy


class Targets(NamedTuple):
    root: bool  # or a run's only network
    leaves: frozenset[int]


def targets_of(config: ConfigDict, taxonomy: Taxonomy | None) -> Targets:
    """`taxonomy` is that of the run's leaves, if it has any."""
    groups = taxonomy.groups if taxonomy else []
    every = frozenset(taxonomy.groups_with_leaves if taxonomy else ())
    known = {name: Targets(False, every & {i}) for i, name in enumerate(groups)}
    known |= {str(i + 1): Targets(False, every & {i}) for i in range(len(groups))}
    known |= {"leaves": Targets(False, every)} if groups else {}
    known |= {"all": Targets(True, every), "root": Targets(True, frozenset())}

    text = config.pretrain.targets.strip()
    names = [text] if text in known else [*filter(None, map(str.strip, text.split(",")))]
    for name in names:
        if name not in known:
            leaves = f", root, leaves, a group's name, or a number up to {len(groups)}"
            raise UserError(
                f"pretrain.targets has {name!r}, but takes all{leaves if groups else ''}."
                + suggestion(name, known)
            )
        if not any(known[name]):
            console.warn(f"pretrain.targets has {name!r}, a group of one class, which has no leaf.")
    found = [known[name] for name in names]
    targets = Targets(any(t.root for t in found), frozenset().union(*(t.leaves for t in found)))

    if targets.root and config.weights:
        raise UserError("pretrain.targets would replace the first layers of `weights`. Drop one.")
    bare_leaves = (
        config.leaves.model.name or config.model.name
    ) == "cdbn" and every - targets.leaves
    if bare_leaves or (config.model.name == "cdbn" and not (targets.root or config.weights)):
        raise UserError("A cdbn's filters stay frozen, so it must be among pretrain.targets.")
    return targets
