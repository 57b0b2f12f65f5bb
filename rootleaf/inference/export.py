"""A run as one portable file, checked against the checkpoint before it is kept."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from rootleaf.errors import UserError, some, suggestion
from rootleaf.files import PathLike, check_output, replacing
from rootleaf.inference.model import Model
from rootleaf.inference.resizing import resize
from rootleaf.input_pipeline.decoding import Decoder

# Pillow's fixed-point resize and ours differ by one grey level in a few pixels.
_TOLERANCE, _RESIZED_TOLERANCE = 1e-3, 2e-2
_LARGEST_BYTES = 2_000_000_000  # in Protocol Buffers and FlatBuffers alike

Exported = Callable[[np.ndarray], np.ndarray]


def _signature() -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, height, width, 3"), jnp.uint8)


class _Portion(NamedTuple):
    """What is exported: the whole model, its groups alone, or one group's classes."""

    decoder: Decoder
    classes: list[str]
    traced: Callable[[jax.Array], jax.Array]  # from resized pixels to probabilities
    scores: Callable[[np.ndarray], np.ndarray]  # their logarithms, as prediction gives them

    @property
    def description(self) -> dict[str, str]:
        preprocessing = dataclasses.asdict(self.decoder) | {
            "input": "upright RGB uint8 [batch, height, width, 3]; resizing and scaling are inside"
        }
        return {"classes": json.dumps(self.classes), "preprocessing": json.dumps(preprocessing)}

    def probabilities(self, images: jax.Array) -> jax.Array:
        return self.traced(resize(images, self.decoder))


def _portion(model: Model, level: str, group: str | None) -> _Portion:
    networks = model.networks
    if level not in ("class", "group") or (group and level == "group"):
        raise UserError("Export one of: every class, --level=group, or the classes of a --group.")
    if level == "class" and not group:
        if networks.weight_bytes > _LARGEST_BYTES:
            raise UserError(
                f"The weights take {networks.weight_bytes / 1e9:.1f} GB, and one file holds 2. "
                "Export the root with --level=group, and each leaf with --group=NAME."
            )
        return _Portion(model.decoder, model.classes, networks.traced, networks.scores)
    model.check_has_groups()
    if not group:
        return _Portion(model.decoder, model.groups, networks.traced_groups, networks.group_scores)
    if group not in model.groups:
        raise UserError(
            f"There is no group {group!r}.{suggestion(group, model.groups)} "
            f"The groups are {some(model.groups)}."
        )
    assert networks.taxonomy
    number = model.groups.index(group)
    return _Portion(
        model.decoder,
        [model.classes[label] for label in networks.taxonomy.members[number]],
        functools.partial(networks.traced_leaf, number),
        functools.partial(networks.leaf_scores, number),
    )


def _write_onnx(model: _Portion, path: Path) -> Exported:
    try:
        import onnx
        import onnxruntime

        from rootleaf.inference.onnx_graph import to_onnx
    except ImportError as error:
        raise UserError("ONNX export needs more packages: pip install onnx onnxruntime") from error

    graph = to_onnx(jax.make_jaxpr(model.probabilities)(_signature()), "images", "probabilities")
    onnx.helper.set_model_props(graph, model.description)
    path.write_bytes(graph.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def _write_stablehlo(model: _Portion, path: Path) -> Exported:
    def as_bytes(text: str) -> jax.Array:
        return jnp.asarray(np.frombuffer(text.encode(), np.uint8))

    def program(images: jax.Array) -> dict[str, jax.Array]:
        # The format has no place for metadata, so the texts are outputs.
        texts = {name: as_bytes(text) for name, text in model.description.items()}
        return {"probabilities": model.probabilities(images), **texts}

    exported = jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))(_signature())
    path.write_bytes(exported.serialize())
    call = jax.export.deserialize(bytearray(path.read_bytes())).call
    return lambda images: np.asarray(call(images)["probabilities"])


_WRITERS = {"onnx": _write_onnx, "stablehlo": _write_stablehlo}


def _probe_images(count: int, height: int, width: int) -> np.ndarray:
    """Smooth colour fields: unlike noise, they survive a resize and differ from each other."""
    coarse = np.random.default_rng(0).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return np.array([Image.fromarray(image).resize((width, height)) for image in coarse])


def export(
    workdir: PathLike,
    output: PathLike,
    format: str | None = None,
    *,
    level: str = "class",
    group: str | None = None,
) -> float:
    """Write the run's model to `output`, and return its largest difference in a probability.

    `level="group"` writes a hierarchy's root alone, and `group` one of its leaves.
    """
    named = Path(output).suffix.lower().removeprefix(".")
    format = format or (named if named in _WRITERS else "onnx")
    if named in _WRITERS and named != format:
        raise UserError(f"The format is {format}, so the name {output} must not end in .{named}.")
    if format not in _WRITERS:
        raise UserError(f"The format is {format!r}, but must be {' or '.join(_WRITERS)}.")
    path, model = check_output(output), _portion(Model(workdir), level, group)
    side, largest = model.decoder.image_size, 0.0
    probes = [
        (_probe_images(5, side, side), _TOLERANCE),
        (_probe_images(2, 2 * side + 3, side - 1), _RESIZED_TOLERANCE),
    ]
    with replacing(path) as scratch, jax.default_matmul_precision("highest"):
        exported = _WRITERS[format](model, scratch)
        for images, tolerance in probes:
            expected = np.exp(model.scores(np.array([model.decoder(image) for image in images])))
            difference = float(np.abs(exported(images) - expected).max())
            if not difference <= tolerance:
                raise UserError(
                    f"The exported model differs from the checkpoint by {difference:.2g} in a "
                    f"probability, so {path} was not written. Try the other --format."
                )
            largest = max(largest, difference)
    return largest
