"""What a data set holds, before any training."""

from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image, ImageDraw, PngImagePlugin

from rootleaf.files import replacing
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.reports.tables import table

JSON_MARK = b'{\n "reading": '
SHEET_MARK = b"rootleaf inspect"

_SHEET_CLASSES, _SHEET_COLUMNS, _CELL, _CAPTION = 40, 5, 128, 20


def summarise(dataset: Dataset) -> dict[str, Any]:
    def counts(rows: np.ndarray) -> dict[str, int]:
        found = np.bincount(dataset.labels[rows], minlength=len(dataset.classes))
        return {name: n for name, n in zip(dataset.classes, found.tolist(), strict=True) if n}

    return {
        "reading": dataset.reading,
        "classes": dataset.classes,
        "splits": {split: counts(rows) for split, rows in dataset.splits.items()},
        "skipped": [skipped._asdict() for skipped in dataset.skipped],
        "unlabelled": dataset.unlabelled,
        "leaks": [{"path": copy, "same_as": original} for copy, original in dataset.leaks()],
        "conflicts": [{"path": a, "same_as": b} for a, b in dataset.conflicts()],
    }


def summary_table(summary: dict[str, Any]) -> str:
    splits = summary["splits"].values()
    rows = [[name, *(f"{s.get(name, 0):,}" for s in splits)] for name in summary["classes"]]
    totals = ["all", *(f"{sum(split.values()):,}" for split in splits)]
    return (
        f"{table([['class', *summary['splits']], *rows, totals])}\n\n{len(rows):,} classes, "
        f"{len(summary['skipped']):,} files skipped, {len(summary['leaks']):,} in two splits"
    )


def draw_sheet(dataset: Dataset, config: ConfigDict, path: Path) -> None:
    """Draw a row for each class: some training images as resized, and the same ones augmented."""
    import jax

    from rootleaf.input_pipeline.augmentation import augmentation_for

    classes, train = dataset.classes[:_SHEET_CLASSES], dataset.splits[TRAIN]
    chosen = [train[dataset.labels[train] == i][:_SHEET_COLUMNS] for i in range(len(classes))]
    plain = dataset.read(np.concatenate(chosen))
    keys = jax.random.split(jax.random.key(config.seed), len(plain))
    augmented = jax.jit(augmentation_for(config))(keys, plain)
    pairs = zip(plain, np.rint(augmented).astype(np.uint8), strict=True)

    half = _SHEET_COLUMNS * _CELL + _CAPTION
    sheet = Image.new("RGB", (2 * half - _CAPTION, len(classes) * (_CELL + _CAPTION)), "white")
    pen = ImageDraw.Draw(sheet)
    for row, (name, members) in enumerate(zip(classes, chosen, strict=True)):
        top = row * (_CELL + _CAPTION)
        for side, caption in enumerate((name, "augmented")):
            pen.text((side * half + 2, top + 2), caption, fill="black", font_size=14)
        for column in range(len(members)):
            for side, pixels in enumerate(next(pairs)):
                sharp = Image.Resampling.NEAREST if len(pixels) < _CELL else None
                cell = Image.fromarray(pixels).resize((_CELL - 2,) * 2, sharp)
                sheet.paste(cell, (side * half + column * _CELL, top + _CAPTION))
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SHEET_MARK)
    kind = Image.registered_extensions()[path.suffix.lower()]
    with replacing(path) as scratch:
        sheet.save(scratch, kind, pnginfo=text, comment=SHEET_MARK)  # for a PNG, and for a JPEG
