"""A run as one portable file, checked against the checkpoint before it is kept."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.export  # JAX 0.7 does not import it by itself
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


def _signature(*constraints: str) -> jax.ShapeDtypeStruct:
    shape = jax.export.symbolic_shape("batch, height, width, 3", constraints=constraints)
    return jax.ShapeDtypeStruct(shape, jnp.uint8)


@contextlib.contextmanager
def _explaining_tracing() -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:  # JAX raises several kinds, which differ between its versions
        cause = str(error).partition("\n")[0]
        raise UserError(
            "An export takes any batch size, but the network cannot be traced with a symbolic "
            f"one: {cause}"
        ) from error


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

    # JAX 0.7 pads by reflection only if it knows that every axis is longer than 1. The bound is
    # not written to the file, and `export` checks a batch of one.
    with _explaining_tracing():
        jaxpr = jax.make_jaxpr(model.probabilities)(_signature("batch >= 2"))
    graph = to_onnx(jaxpr, "images", "probabilities")
    onnx.helper.set_model_props(graph, model.description)
    path.write_bytes(graph.SerializeToString())
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common class
        raise UserError(
            f"onnxruntime cannot run this network: {error}\nTry --format=stablehlo."
        ) from error
    return lambda images: session.run(None, {"images": images})[0]


def _write_stablehlo(model: _Portion, path: Path) -> Exported:
    def as_bytes(text: str) -> jax.Array:
        return jnp.asarray(np.frombuffer(text.encode(), np.uint8))

    def program(images: jax.Array) -> dict[str, jax.Array]:
        # The format has no place for metadata, so the texts are outputs.
        texts = {name: as_bytes(text) for name, text in model.description.items()}
        return {"probabilities": model.probabilities(images), **texts}

    exporter = jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))
    with _explaining_tracing():
        exported = exporter(_signature())
    path.write_bytes(exported.serialize())
    call = jax.export.deserialize(bytearray(path.read_bytes())).call
    return lambda images: np.asarray(call(images)["probabilities"])


_WRITERS = {"onnx": _write_onnx, "stablehlo": _write_stablehlo}


def _choose_format(output: PathLike, format: str | None) -> str:
    suffix = Path(output).suffix.lower().removeprefix(".")
    if not format:
        if suffix and suffix not in _WRITERS:
            raise UserError(
                f"There is no .{suffix} export. End the name in .onnx or .stablehlo, or give "
                "--format to write one of those under this name."
            )
        return suffix or "onnx"
    if format not in _WRITERS:
        raise UserError(f"The format is {format!r}, but must be {' or '.join(_WRITERS)}.")
    if suffix in _WRITERS and suffix != format:
        raise UserError(f"The format is {format}, so the name {output} must not end in .{suffix}.")
    return format


def _is_our_export(path: Path) -> bool:
    with path.open("rb") as file:
        # ONNX begins with two bytes of version, then the tag, length and text of the producer.
        if file.read(12)[2:] == b"\x12\x08rootleaf":
            return True
    if path.stat().st_size > 2**31:
        return False
    try:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
        return {"probabilities", "classes", "preprocessing"} <= set(outputs)
    except Exception:  # FlatBuffers raises many kinds on a file of another format
        return False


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
    format = _choose_format(output, format)
    path = check_output(output)
    if path.exists() and path.stat().st_size and not _is_our_export(path):
        raise UserError(f"{path} exists and is not an export of ours. Delete it, or name another.")
    model = _portion(Model(workdir), level, group)
    side, largest = model.decoder.image_size, 0.0
    probes = [
        (_probe_images(5, side, side), _TOLERANCE),
        (_probe_images(2, 2 * side + 3, side - 1), _RESIZED_TOLERANCE),
    ]
    with replacing(path) as scratch, jax.default_matmul_precision("highest"):
        exported = _WRITERS[format](model, scratch)
        for images, tolerance in probes:
            expected = np.exp(model.scores(np.array([model.decoder(image) for image in images])))
            in_a_batch, alone = exported(images) - expected, exported(images[:1]) - expected[:1]
            difference = float(np.abs(np.concatenate([in_a_batch, alone])).max())
            if not difference <= tolerance:
                raise UserError(
                    f"The exported model differs from the checkpoint by {difference:.2g} in a "
                    f"probability, so {path} was not written. Try the other --format."
                )
            largest = max(largest, difference)
    return largest
