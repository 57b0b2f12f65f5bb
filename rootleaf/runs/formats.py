"""The versions of the run folder's format, and reading the older ones."""

import json
from typing import Any

from rootleaf.configs import base

FORMAT_VERSION = 2


def _filled(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    sections = {name: value for name, value in defaults.items() if isinstance(value, dict)}
    return defaults | config | {k: _filled(config.get(k, {}), v) for k, v in sections.items()}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json as this version would have written it.

    A config field that is added takes, as its default, what runs did before it. Format 1 had no
    groups and no checksums, and kept `micro_batches` here rather than in each checkpoint.
    """
    defaults = json.loads(json.dumps(base.get_config().to_dict()))
    older = {"taxonomy": None} if record["format_version"] == 1 else {}
    return older | record | {"config": _filled(record["config"], defaults)}
