"""ONNX rules for the primitives that reshape, join and index. onnx_graph.py describes a rule."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from rootleaf.inference.onnx_builder import Graph, Size, Unsupported, Value, fixed

Shape = Sequence[Size]


def _reshape(
    graph: Graph, _: Any, x: Value, *, new_sizes: Shape, dimensions: Sequence[int] | None
) -> Value:
    return graph.reshape(graph.transpose(x, dimensions or ()), new_sizes)


def _squeeze(graph: Graph, _: Any, x: Value, *, dimensions: Sequence[int]) -> Value:
    return graph.node("Squeeze", x, graph.integers(dimensions)) if dimensions else x


def _broadcast_in_dim(
    graph: Graph, _: Any, x: Value, *, shape: Shape, broadcast_dimensions: Sequence[int]
) -> Value:
    x = graph.transpose(x, np.argsort(broadcast_dimensions).tolist())
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return graph.node("Expand", graph.unsqueeze(x, added), graph.integers(shape))


def _concatenate(graph: Graph, _: Any, *parts: Value, dimension: int) -> Value:
    return graph.node("Concat", *parts, axis=int(dimension))


def _split(graph: Graph, _: Any, x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    edges = itertools.accumulate(sizes, initial=0)
    return [graph.slice_axis(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


def _unstack(graph: Graph, equation: Any, x: Value, *, axis: int) -> list[Value]:
    return [graph.index(x, axis, place) for place in range(len(equation.outvars))]


def _rev(graph: Graph, _: Any, x: Value, *, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        start, stop, step = -1, np.iinfo(np.int64).min, -1
        x = graph.node("Slice", x, *(graph.integers([n]) for n in (start, stop, axis, step)))
    return x


def _pad(
    graph: Graph, equation: Any, x: Value, fill: Value, *, padding_config: Sequence[Sequence[int]]
) -> Value:
    return graph.pad(x, equation.invars[0].aval.shape, fill, padding_config)


def _slice(
    graph: Graph,
    _: Any,
    x: Value,
    *,
    start_indices: Shape,
    limit_indices: Shape,
    strides: Shape | None,
) -> Value:
    rank = len(start_indices)
    vectors = start_indices, limit_indices, range(rank), strides or [1] * rank
    return graph.node("Slice", x, *map(graph.integers, vectors))


def _dynamic_slice(
    graph: Graph, equation: Any, x: Value, *starts: Value, slice_sizes: Shape
) -> Value:
    """As in JAX, a slice that would stick out is moved back inside."""
    shape = equation.invars[0].aval.shape
    latest = [whole - part for whole, part in zip(shape, slice_sizes, strict=True)]
    start = graph.node("Max", graph.cast(graph.stack(starts, 0), np.int64), graph.integers([0]))
    start = graph.node("Min", start, graph.integers(latest))
    return graph.node("Slice", x, start, graph.node("Add", start, graph.integers(slice_sizes)))


def _gather(
    graph: Graph,
    equation: Any,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> Value:
    """Indexing by constants: some axes are picked from, and the others are sliced."""
    if not isinstance(indices, np.ndarray):
        raise Unsupported("indices that depend on the input")
    if dimension_numbers.operand_batching_dims:
        raise Unsupported("batching dimensions")
    shape = equation.invars[0].aval.shape
    starts = np.zeros((len(shape), *indices.shape[:-1]), np.int64)  # for each axis of x
    for column, axis in enumerate(dimension_numbers.start_index_map):
        (latest,) = fixed([shape[axis] - slice_sizes[axis]])
        starts[axis] = indices[..., column].clip(0, latest)
        if mode != lax.GatherScatterMode.CLIP and (starts[axis] != indices[..., column]).any():
            raise Unsupported(f"indices out of bounds, to be filled with {fill_value}")

    picked = list(dimension_numbers.collapsed_slice_dims)
    sliced = [axis for axis in range(len(shape)) if axis not in picked]
    for axis in sliced:
        start = int(starts[axis].min())
        if start != starts[axis].max():
            raise Unsupported("slices that start at several places")
        if slice_sizes[axis] != shape[axis]:
            x = graph.slice_axis(x, axis, start, start + slice_sizes[axis])

    # Merge the picked axes into one leading axis, and take its rows.
    sizes = fixed([shape[axis] for axis in picked])
    rows = np.zeros(indices.shape[:-1], np.int64)
    for axis, size in zip(picked, sizes, strict=True):
        rows = rows * size + starts[axis]
    x = graph.transpose(x, picked + sliced)
    x = graph.reshape(x, [math.prod(sizes), *(slice_sizes[axis] for axis in sliced)])
    y = graph.node("Gather", x, np.asarray(rows))
    offset_axes = list(dimension_numbers.offset_dims)
    row_axes = [axis for axis in range(equation.outvars[0].aval.ndim) if axis not in offset_axes]
    return graph.untranspose(y, row_axes + offset_axes)


def _dim_as_value(graph: Graph, equation: Any, *, dim: Size) -> Value:
    size = graph.node("Squeeze", graph.integers([dim]))
    return graph.cast(size, equation.outvars[0].aval.dtype)


def _iota(graph: Graph, equation: Any, *, dtype: Any, shape: Shape, dimension: int) -> Value:
    limit = graph.node("Squeeze", graph.integers([shape[dimension]]))
    numbers = graph.node("Range", np.array(0, np.int64), limit, np.array(1, np.int64))
    return _broadcast_in_dim(
        graph, equation, graph.cast(numbers, dtype), shape=shape, broadcast_dimensions=[dimension]
    )


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dim_as_value": _dim_as_value,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda graph, _, *parts, axis: graph.stack(parts, axis),
    "tile": lambda graph, _, x, *, reps: graph.node("Tile", x, graph.integers(reps)),
    "transpose": lambda graph, _, x, *, permutation: graph.transpose(x, permutation),
    "unstack": _unstack,
}
