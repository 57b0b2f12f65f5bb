"""Training a head alone: a frozen backbone's embeddings are computed once and stand in as data."""

import dataclasses
import hashlib
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.files import cache_folder, replacing
from rootleaf.input_pipeline.cache import RowFile
from rootleaf.input_pipeline.dataset import Dataset, decoder_for
from rootleaf.input_pipeline.scaling import scale
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.training import devices
from rootleaf.training.evaluation import BatchedFunction, batch_size_for


def _cache_path(backbone: Variables, dataset: Dataset, settings: str) -> Path:
    key = hashlib.sha256(f"{settings} {jax.local_devices()[0].device_kind}".encode())
    for value in jax.tree.leaves(backbone):
        key.update(np.ascontiguousarray(value).data)
    for sample in dataset.samples:
        key.update(sample.digest.encode())
    return cache_folder("embeddings") / f"{key.hexdigest()[:32]}.bin"


def embed(
    network: Classifier, backbone: Variables, dataset: Dataset, config: ConfigDict
) -> Dataset:
    """Return `dataset` with each image replaced by its embedding, which is cached on disk."""

    def embedding(variables: Variables, images: jax.Array) -> jax.Array:
        own = {kind: tree.get("backbone", {}) for kind, tree in variables.items()}
        x = scale(images, variables["scaling"])
        return network.backbone.apply(own, x, train=False)[0]

    path = _cache_path(backbone, dataset, f"{config.model.to_dict()} {decoder_for(config)}")
    rows = np.arange(len(dataset.samples))
    _, width = jax.eval_shape(embedding, backbone, dataset.read(rows[:1])).shape
    if not path.exists() or path.stat().st_size != 4 * width * len(rows):
        size = batch_size_for(dataset.input_shape, len(rows))
        if config.memory_limit_gb:
            size = min(size, config.batch_size)
        batches = ((dataset.read(rows[i : i + size]),) for i in range(0, len(rows), size))
        with (
            replacing(path) as scratch,
            scratch.open("wb") as file,
            console.progress("Computing features", len(rows), "images") as advance,
        ):
            for result in BatchedFunction(embedding)(devices.replicate(backbone), batches, size):
                file.write(result.tobytes())
                advance(len(result))
    return dataclasses.replace(dataset, read=RowFile(path, (width,), np.float32).read)


def attach_head(backbone: Variables, trained: Variables) -> Variables:
    """Put a head trained on scaled embeddings on its backbone, with that scaling folded in."""
    head, scaling = jax.device_get((trained["params"]["head"], trained["scaling"]))
    kernel = head["kernel"] / scaling["std"]
    folded = {"kernel": kernel, "bias": head["bias"] - scaling["mean"] @ kernel}
    return backbone | {"params": backbone["params"] | {"head": folded}}
