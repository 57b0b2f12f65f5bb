"""A pretrained backbone's embeddings, computed once: data for a head, or a head's first guess."""

import contextlib
import dataclasses
import functools
import hashlib
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.files import cache_folder, replacing
from rootleaf.input_pipeline.cache import RowFile
from rootleaf.input_pipeline.dataset import Dataset, decoder_for
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runtime import devices
from rootleaf.training.evaluation import BatchedFunction, batch_size_for, embedding_of

_PIECE_ROWS = 2048
_MEAN_IMAGES = 100
_CRC_RESIDUE = 0x2144DF1C


def _cache_path(backbone: Variables, dataset: Dataset, settings: str) -> Path:
    key = hashlib.sha256(f"{settings} {jax.local_devices()[0].device_kind}".encode())
    for value in jax.tree.leaves(backbone):
        key.update(np.ascontiguousarray(value).data)
    for sample in dataset.samples:
        key.update(sample.digest.encode())
    return cache_folder("embeddings") / f"{key.hexdigest()[:32]}.bin"


def _is_whole(path: Path) -> bool:
    """A file of embeddings ends with the CRC of the rest, which gives the whole a fixed one."""
    total = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while chunk := file.read(2**20):
            total = zlib.crc32(chunk, total)
    return total == _CRC_RESIDUE


def embed(
    network: Classifier, backbone: Variables, dataset: Dataset, config: ConfigDict
) -> Dataset:
    """Return `dataset` with each image replaced by its embedding, which is cached on disk."""
    embedding = functools.partial(embedding_of, network)
    settings = f"{config.model.to_dict()} {decoder_for(config)} {config.image_size}"
    path = _cache_path(backbone, dataset, settings)
    rows = np.arange(len(dataset.samples))
    _, width = jax.eval_shape(embedding, backbone, dataset.read(rows[:1])).shape
    if not _is_whole(path):
        size = batch_size_for(dataset.input_shape, len(rows))
        if config.memory_limit_gb:
            size = min(size, config.batch_size)
        batches = ((dataset.read(rows[i : i + size]),) for i in range(0, len(rows), size))
        total = 0
        with (
            replacing(path) as scratch,
            scratch.open("wb") as file,
            console.progress("Computing features", len(rows), "images") as advance,
        ):
            for result in BatchedFunction(embedding)(devices.replicate(backbone), batches, size):
                file.write(result.tobytes())
                total = zlib.crc32(result.tobytes(), total)
                advance(len(result))
            file.write(total.to_bytes(4, "little"))
    return dataclasses.replace(dataset, read=RowFile(path, (width,), np.float32).read)


def some_of_each_class(dataset: Dataset) -> Dataset:
    """Keep enough training images to find each class's mean embedding."""
    rows = dataset.splits[TRAIN]
    rows = rows[np.argsort(dataset.labels[rows], kind="stable")]
    labels = dataset.labels[rows]
    places = np.arange(len(rows)) - np.searchsorted(labels, labels)
    return dataset.subset(np.sort(rows[places < _MEAN_IMAGES]))


def nearest_mean_head(embedded: Dataset) -> dict[str, np.ndarray]:
    """Return a head that picks the class whose mean embedding is nearest.

    Fine-tuning from it starts near the frozen backbone's accuracy. From an untrained head, a short
    run spends its steps on the head, and disturbs the backbone meanwhile.
    """
    rows, classes = embedded.splits[TRAIN], len(embedded.classes)
    means = np.zeros((classes, *embedded.input_shape), np.float32)
    for piece in np.array_split(rows, -(-len(rows) // _PIECE_ROWS)):
        np.add.at(means, embedded.labels[piece], embedded.read(piece))
    means /= np.maximum(np.bincount(embedded.labels[rows], minlength=classes), 1)[:, None]
    centre = means.mean(axis=0)
    kernel = (means - centre).T
    bias = -centre @ kernel - np.sum(kernel**2, axis=0) / 2

    # Choose how confident it is. Smoothed labels keep that finite when it makes no mistakes.
    logits = embedded.read(rows[:_PIECE_ROWS]) @ kernel + bias
    targets = optax.smooth_labels(
        jax.nn.one_hot(embedded.labels[rows[:_PIECE_ROWS]], classes), 0.05
    )
    gain = min(
        np.geomspace(0.1, 30, 20, dtype=np.float32) / (logits.std() or 1),
        key=lambda gain: float(optax.softmax_cross_entropy(gain * logits, targets).mean()),
    )
    return {"kernel": gain * kernel, "bias": gain * bias}


def attach_heads(backbone: Variables, trained: Variables) -> Variables:
    """Put heads trained on scaled embeddings on their backbone, with that scaling folded in."""
    heads, scaling = jax.device_get((trained["params"], trained["scaling"]))

    def folded(head: Variables) -> Variables:
        kernel = head["kernel"] / scaling["std"]
        return {"kernel": kernel, "bias": head["bias"] - scaling["mean"] @ kernel}

    params = backbone["params"] | {name: folded(head) for name, head in heads.items()}
    return backbone | {"params": params}
