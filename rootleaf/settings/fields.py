"""A config's fields, under dotted names."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rootleaf.configs import base
from rootleaf.errors import UserError

# How a source is read. A run remembers them, and its data's fingerprint guards the result.
READING_FIELDS = (
    *("levels", "label_pattern", "image_folder", "ignore"),
    *(f"columns.{role}" for role in base.get_config().columns),
)


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested fields under dotted names."""
    fields: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping | ConfigDict):
            fields |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            fields[key] = value
    return fields


def check_reading_fields(overrides: Mapping[str, Any]) -> None:
    if others := sorted(flatten(overrides).keys() - set(READING_FIELDS)):
        raise UserError(
            f"A trained run's {others[0]} cannot be changed. Scoring takes only the fields that "
            f"say how data is read: {', '.join(READING_FIELDS)}."
        )
