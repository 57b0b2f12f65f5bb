"""report.html: what a run learned, and where it goes wrong."""

from typing import Any

import jax
import numpy as np
from PIL import Image

from rootleaf.inference.model import Model
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.methods.crbm.pictures import draw_filters
from rootleaf.nets.classifier import Variables
from rootleaf.reports import curves
from rootleaf.reports.confusion import calibration, confusion
from rootleaf.reports.pages import data_uri, picture_uri, write_page
from rootleaf.reports.plots import COLOURS, Line, chart, series
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runs.run_folder import RunFolder
from rootleaf.settings.fields import flatten
from rootleaf.training.evaluation import Answers, Evaluation

_MISTAKES, _SAMPLES = 12, 8
_THUMBNAIL_SIDE = 192
_SPARK_POINTS = 40


def _thumbnail(image: Image.Image) -> str:
    return picture_uri(image.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BICUBIC), "jpeg")


def _cards(
    model: Model, dataset: Dataset, rows: np.ndarray, answers: Answers, chosen: np.ndarray
) -> list[dict[str, Any]]:
    """Describe the images at the places `chosen` in the split whose samples are `rows`."""
    if not len(chosen):
        return []
    pixels = dataset.read(rows[chosen])
    heat_maps = model.draw_heat_maps(pixels, answers.labels[chosen, 0].tolist())
    return [
        {
            "sample": dataset.samples[rows[i]],
            "picture": _thumbnail(Image.fromarray(image)),
            "heat_map": _thumbnail(heat_map),
            "answers": [
                (dataset.classes[label], np.exp(score))
                for label, score in zip(
                    answers.labels[i], answers.log_probabilities[i], strict=True
                )
            ],
        }
        for i, image, heat_map in zip(chosen, pixels, heat_maps, strict=True)
    ]


def _findings(model: Model, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
    answers, taxonomy = evaluation.answers, dataset.taxonomy
    assert answers
    rows = dataset.splits[evaluation.split]
    true, predicted = dataset.labels[rows], answers.labels[:, 0]
    confidence = np.exp(answers.log_probabilities[:, 0], dtype=float)
    wrong = np.flatnonzero(true != predicted)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
    # Samples are in the order of their hashes, so the first are a fair draw.
    samples = np.arange(min(len(rows), _SAMPLES if taxonomy else 0))
    trust = calibration(confidence, true == predicted)
    trust_lines = [
        Line("this run", trust.confidence, trust.accuracy),
        Line("perfect", [0, 1], [0, 1], COLOURS[-1], dashed=True),
    ]
    return {
        "classes": confusion(dataset.classes, true, predicted),
        "groups": taxonomy and confusion(taxonomy.groups, taxonomy.group_of[true], answers.groups),
        "mistakes": _cards(model, dataset, rows, answers, worst),
        "samples": _cards(model, dataset, rows, answers, samples),
        "calibration": chart("Accuracy by confidence", trust_lines, "confidence", y="percent"),
        "calibration_error": trust.expected_error,
    }


def _tree(folder: RunFolder, classes: list[str], taxonomy: Taxonomy) -> list[dict[str, Any]]:
    branches = []
    for group, (name, labels) in enumerate(zip(taxonomy.groups, taxonomy.members, strict=True)):
        epochs, errors = curves.leaf_errors(folder.leaf(group).read_metrics())
        shown = np.unique(
            np.linspace(0, len(errors) - 1, min(len(errors), _SPARK_POINTS), dtype=int)
        )
        branches.append(
            {
                "name": name,
                "classes": [classes[label] for label in labels],
                "line": Line("", epochs, errors, COLOURS[group % len(COLOURS)]),
                "spark": " ".join(
                    f"{100 * i / max(len(errors) - 1, 1):.0f},{21 - 20 * errors[i]:.1f}"
                    for i in shown
                ),
            }
        )
    return branches


def _first_filters(variables: Variables) -> str | None:
    kernels = [v for v in jax.tree.leaves(variables["params"]) if v.ndim == 4 and v.shape[2] == 3]
    if not kernels:
        return None
    return picture_uri(draw_filters(max(kernels, key=len)))  # a 1x1 shortcut may see pixels too


def _pretraining(folder: RunFolder) -> list[dict[str, Any]]:
    layers = []
    for picture in sorted(folder.pretraining.glob("*/*/filters.png")):
        errors = series(ModelFolder(picture.parent).read_metrics(), "reconstruction_error")
        layers.append(
            {
                "name": ", ".join(picture.parts[-3:-1]),
                "filters": data_uri(picture.read_bytes(), "png"),
                "chart": chart("Reconstruction error", [Line("", *errors)]),
            }
        )
    return layers


def write_report(
    folder: RunFolder, dataset: Dataset, evaluation: Evaluation | None, limit_gb: float | None
) -> None:
    record, model = folder.read(), Model(folder.path, limit_gb)
    tree = _tree(folder, record.classes, record.taxonomy) if record.taxonomy else []
    write_page(
        folder.report,
        "run.html",
        name=folder.path.name,
        record=record,
        step=folder.checkpoints.latest_step(),
        megabytes=model.networks.weight_bytes / 1e6,
        settings=sorted(flatten(record.config).items()),
        charts=curves.training_charts(folder.read_metrics()),
        score=evaluation,
        found=evaluation and _findings(model, dataset, evaluation),
        tree=tree,
        leaf_chart=chart("Each leaf's top-1 error", [b["line"] for b in tree], y="percent"),
        filters=_first_filters(model.variables),
        pretraining=_pretraining(folder),
    )
