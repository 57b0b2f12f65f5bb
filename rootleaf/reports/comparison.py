"""Runs side by side. Those that differ only in their seed count as one family."""

import dataclasses
import json
import os
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.decoding import digest_of
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.reports.tables import table
from rootleaf.runs.run_folder import RunFolder, settings_of

MARK = b'<link rel="icon" href="data:,">\n<title>Comparison</title>'  # from its templates


@dataclasses.dataclass
class Family:
    settings: dict[str, Any]
    runs: list[RunFolder]
    scores: list[dict[str, Any]]  # each run's own score, if they are scored
    name: str = ""


def _run_folders(paths: Iterable[PathLike]) -> list[RunFolder]:
    found: list[Path] = []
    for path in (Path(path).expanduser().resolve() for path in paths):
        records = [*path.glob("run.json")] or [*path.glob("*/run.json"), *path.glob("*/*/run.json")]
        if not records and path.is_file():
            continue  # the shell's runs/* takes in stray files
        found += sorted(record.parent for record in records) or [path]
    if not found:
        raise UserError("None of these is a folder. Give run folders, or folders of them.")
    return [RunFolder(path) for path in dict.fromkeys(found)]


def _summary(taxonomy: Taxonomy) -> str:
    digest = digest_of(json.dumps(dataclasses.asdict(taxonomy)).encode())
    return f"{len(taxonomy.groups):,} ({digest[:8]})"


def _content(run: RunFolder) -> str:
    """Identify a run's images and labels, however its seed has split them."""
    samples = sorted((s.digest, s.label, s.given_split) for s in run.read_split())
    return digest_of(json.dumps(samples).encode())


def gather(paths: Iterable[PathLike]) -> list[Family]:
    families: dict[str, list[tuple[Family, set[Any]]]] = {}
    runs = _run_folders(paths)
    for run in runs:
        record, score = run.read(), run.read_own_score()
        settings = settings_of(record.config) | {"data": record.source}
        if record.taxonomy:
            settings["groups"] = _summary(record.taxonomy)
        seed = settings.pop("seed")
        # A mean is only over runs that had the same data, got as far, and were scored alike.
        scored = score and [score["split"], score["count"]]
        step = run.checkpoints.latest_step()
        key = json.dumps([settings, step, scored, _content(run)], sort_keys=True)
        alike = families.setdefault(key, [])
        if all(seed in seeds for _, seeds in alike):  # a copy of a run is not another sample
            alike.append((Family(settings, [], []), set()))
        family, seeds = next(pair for pair in alike if seed not in pair[1])
        seeds.add(seed)
        family.runs.append(run)
        family.scores += [score] if score else []

    above = Path(os.path.commonpath([run.path.parent for run in runs]))
    found = [family for alike in families.values() for family, _ in alike]
    for family in found:
        first, *others = (run.path for run in family.runs)
        seeded = others and all(p.parent == first.parent and "seed-" in p.name for p in others)
        name = (first.parent if seeded else first).relative_to(above).as_posix()
        family.name = above.name if name == "." else name
        if others and not seeded:
            family.name += ", ..."
    return found


def _spread(scores: Sequence[dict[str, Any]], key: str, scale: float, places: int) -> str:
    values = [scale * score[key] for score in scores if key in score]
    if not values:
        return ""
    deviation = f" ± {statistics.stdev(values):.{places}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{places}f}{deviation}"


def _scored_on(scores: Sequence[dict[str, Any]]) -> str:
    if not scores:
        return "not scored"
    leaks = max(score.get("trained_on", 0) for score in scores)
    text = f"{scores[0]['count']:,} {scores[0]['split']}"
    return f"{text} ({leaks:,} trained on)" if leaks else text


def _rows(families: Sequence[Family]) -> list[list[str]]:
    rows = [["run", "seeds", "steps", "scored on", "top-1 %", "top-5 %", "loss", "groups %"]]
    for family in families:
        scores = family.scores
        rows.append(
            [
                family.name,
                str(len(family.runs)),
                f"{family.runs[0].checkpoints.latest_step() or 0:,}",
                _scored_on(scores),
                _spread(scores, "top1", 100, 2),
                _spread(scores, "top5", 100, 2),
                _spread(scores, "loss", 1, 4),
                _spread(scores, "group_top1", 100, 2),
            ]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*filled, strict=True)]


def comparison_table(families: Sequence[Family]) -> str:
    return table(_rows(families))


def write_comparison(families: Sequence[Family], path: Path) -> None:
    from rootleaf.reports.curves import held_out_split
    from rootleaf.reports.pages import write_page
    from rootleaf.reports.plots import COLOURS, Line, chart, series

    logs = [[run.read_metrics() for run in family.runs] for family in families]

    def lines(key: str) -> list[Line]:
        drawn = []
        for i, (family, own) in enumerate(zip(families, logs, strict=True)):
            each = [series(points, key.format(held_out_split(points))) for points in own]
            by_epoch = [dict(zip(*pair, strict=True)) for pair in each]
            epochs = sorted(set.intersection(*map(set, by_epoch)))
            values = np.array([[run[epoch] for epoch in epochs] for run in by_epoch])
            band = (values.min(0).tolist(), values.max(0).tolist()) if len(own) > 1 else None
            lap, colour = divmod(i, len(COLOURS))
            is_root = family.settings["hierarchy.kind"] == "leaves"
            name = f"{family.name} (its root)" if is_root else family.name
            drawn.append(
                Line(name, epochs, values.mean(0).tolist(), COLOURS[colour], lap % 2 == 1, band)
            )
        return drawn

    names = sorted(set().union(*(family.settings for family in families)))
    values = {name: [str(family.settings.get(name, "")) for family in families] for name in names}
    write_page(
        path,
        "comparison.html",
        rows=_rows(families),
        differences={name: row for name, row in values.items() if len(set(row)) > 1},
        charts=[
            chart("Held-out accuracy", lines("{}_top1"), y="percent"),
            chart("Training accuracy", lines("train_accuracy"), y="percent"),
            chart("Held-out loss", lines("{}_loss")),
            chart("Training loss", lines("loss")),
        ],
    )
