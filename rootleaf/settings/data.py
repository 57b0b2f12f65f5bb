"""Loading a source as a recipe needs it, with or without groups."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rootleaf.input_pipeline.dataset import Dataset, load_dataset
from rootleaf.input_pipeline.groups import Grouping, read_groups
from rootleaf.input_pipeline.saved_split import Placed
from rootleaf.input_pipeline.sources.choice import Source


def learns_groups(config: ConfigDict) -> bool:
    return config.hierarchy.kind != "flat" or config.hierarchy.group_loss > 0


def levels_for(config: ConfigDict, grouping: Grouping | None) -> int | None:
    """Return 2 if classes are GROUP/CLASS, although the recipe does not say so."""
    is_nested = grouping.names_are_nested if grouping else config.hierarchy.kind != "flat"
    return config.levels or (2 if is_nested else None)


def load_for(
    config: ConfigDict,
    source: Source,
    grouping: Grouping | None = None,
    saved: Sequence[Placed] = (),
) -> Dataset:
    """`grouping` stands in for the file `config.groups`; `saved` is a continued run's split."""
    if config.groups and not grouping:
        grouping = read_groups(config.groups)
    reading = ConfigDict(config.to_dict() | {"levels": levels_for(config, grouping)})
    return load_dataset(
        source, reading, None, grouping, saved=saved, needs_groups=learns_groups(config)
    )
