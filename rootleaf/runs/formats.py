"""The versions of the run folder's format, and all that it takes to read the older ones.

1. The first.
2. Groups and checksums. `micro_batches` moves from run.json into each checkpoint.
3. A CIFAR ResNet's like blocks are stacked, CRBMs count their progress as other networks do, and
   each checkpoint gives its own version. The run's own score is in score.json.
"""

import collections
import json
import re
from typing import Any

import numpy as np
from flax import traverse_util

from rootleaf.configs import base

FORMAT_VERSION = 3

_BLOCK_NAME = re.compile(r"stage(\d)_block(\d+)")


def _filled(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    sections = {name: value for name, value in defaults.items() if isinstance(value, dict)}
    return defaults | config | {k: _filled(config.get(k, {}), v) for k, v in sections.items()}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json as this version would have written it.

    A config field that is added takes, as its default, what runs did before it.
    """
    defaults = json.loads(json.dumps(base.get_config().to_dict()))
    defaults["preprocess"] |= base.RESIZING
    config = _filled(record["config"], defaults)
    if record["format_version"] < 3 and config["precision"] == "auto":
        config["precision"] = "accelerator"
    return {"taxonomy": None, "parent": config["weights"]} | record | {"config": config}


def progress_in_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return what checkpoints of format 1 leave to run.json, which must go on holding it."""
    return {"micro_batches": record["micro_batches"]} if "micro_batches" in record else {}


def own_score_in(evaluation: dict[str, Any], record: dict[str, Any]) -> dict[str, Any] | None:
    """Return an eval.json from before score.json, if it has the run's held-out split and count."""
    counts = record["data"]["counts"]
    split = "test" if "test" in counts else "validation"
    is_own = (evaluation["split"], evaluation["count"]) == (split, counts.get(split))
    return evaluation if is_own and "step" in evaluation and "data" not in evaluation else None


def _upgraded_progress(progress: dict[str, Any], step: int) -> dict[str, Any]:
    if "below" in progress:  # a CRBM's
        return {
            "step": step,
            "last_point": step,
            "total_steps": progress["end"],
            "early_start": progress["below"] if step < progress["end"] else "",
            "fingerprint": progress["data"],
        }
    kept = "step", "last_point", "micro_batches", "early_start", "latest"
    return {name: progress[name] for name in kept if name in progress} | {
        "since_point": {"loss": progress["loss_since_point"]},
        "since_epoch": {"loss": progress["epoch_loss"], "accuracy": progress["epoch_correct"]},
    }


def _with_stacked_blocks(tree: dict[str, Any]) -> dict[str, Any]:
    """Stack the like blocks of a CIFAR ResNet, in its variables and in its optimiser's state."""
    flat = traverse_util.flatten_dict(tree)
    blocks = {
        match.groups() for path in flat for match in map(_BLOCK_NAME.fullmatch, path) if match
    }
    if not blocks or ("4", "1") in blocks:  # ImageNet's ResNets have four stages
        return tree
    last = max(int(number) for _, number in blocks)
    stacks: dict[tuple[str, ...], dict[int, Any]] = collections.defaultdict(dict)
    for path in list(flat):
        for i, match in enumerate(map(_BLOCK_NAME.fullmatch, path)):
            first = 1 if match and match[1] == "1" else 2
            if match and int(match[2]) >= first:
                stack = (*path[:i], f"stage{match[1]}_block{first}-{last}", *path[i + 1 :])
                stacks[stack][int(match[2])] = flat.pop(path)
    for path, members in stacks.items():
        flat[path] = np.stack([members[number] for number in sorted(members)])
    return traverse_util.unflatten_dict(flat)


def upgraded_item(item: str, content: dict[str, Any], version: int, step: int) -> dict[str, Any]:
    """Return an item of the checkpoint at `step` as this version would have saved it."""
    if version >= 3:
        return content
    if item == "progress":
        return _upgraded_progress(content, step)
    if item == "training":
        content["opt_state"] = content.pop("optimizer")
    return _with_stacked_blocks(content)
