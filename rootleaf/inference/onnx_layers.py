"""ONNX rules for products, convolutions, pools and reductions. onnx_graph.py describes a rule.

ONNX has channels first. Runtimes cancel the transposes between one layer and the next.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from rootleaf.inference.onnx_builder import Graph, Unsupported, Value, fixed

Axes = Sequence[int]
Padding = Sequence[tuple[int, int]]

_REDUCTIONS = {
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}
_ZERO = np.array(0, np.float32)


def _require_float32(equation: Any) -> None:
    for atom in (*equation.invars, *equation.outvars):
        if atom.aval.dtype != np.float32:
            raise Unsupported(f"{atom.aval.dtype} values")


def _dot_general(
    graph: Graph, equation: Any, a: Value, b: Value, *, dimension_numbers: Any
) -> Value:
    _require_float32(equation)
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_shape, b_shape = (atom.aval.shape for atom in equation.invars)
    a_free = [axis for axis in range(len(a_shape)) if axis not in (*a_batch, *a_summed)]
    b_free = [axis for axis in range(len(b_shape)) if axis not in (*b_batch, *b_summed)]
    a = graph.transpose(a, [*a_batch, *a_free, *a_summed])
    b = graph.transpose(b, [*b_batch, *b_summed, *b_free])
    if not a_batch and len(b_summed) == len(b_free) == 1:  # a dense layer
        return graph.node("MatMul", a, b)

    batch = [a_shape[axis] for axis in a_batch]
    rows = math.prod(a_shape[axis] for axis in a_free)
    inner = math.prod(a_shape[axis] for axis in a_summed)
    columns = math.prod(b_shape[axis] for axis in b_free)
    a, b = graph.reshape(a, [*batch, rows, inner]), graph.reshape(b, [*batch, inner, columns])
    return graph.reshape(graph.node("MatMul", a, b), equation.outvars[0].aval.shape)


def _conv_general_dilated(
    graph: Graph,
    equation: Any,
    x: Value,
    kernel: Value,
    *,
    window_strides: Axes,
    padding: Padding,
    lhs_dilation: Axes,
    rhs_dilation: Axes,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
) -> Value:
    _require_float32(equation)
    if batch_group_count != 1:
        raise Unsupported(f"batch_group_count={batch_group_count}")
    if not window_strides:
        raise Unsupported("no spatial axes")
    input_order, kernel_order, output_order = dimension_numbers
    x = graph.transpose(x, input_order)
    pads = fixed([before for before, _ in padding] + [after for _, after in padding])
    if max(lhs_dilation) > 1 or min(pads) < 0:  # transposed: there are zeros between the pixels
        shape = [equation.invars[0].aval.shape[axis] for axis in input_order]
        spatial = [(*pair, gap - 1) for pair, gap in zip(padding, lhs_dilation, strict=True)]
        x = graph.pad(x, shape, _ZERO, [(0, 0, 0), (0, 0, 0), *spatial])
        pads = [0] * len(pads)
    y = graph.node(
        "Conv",
        x,
        graph.transpose(kernel, kernel_order),
        strides=fixed(window_strides),
        pads=pads,
        dilations=fixed(rhs_dilation),
        group=int(feature_group_count),
    )
    return graph.untranspose(y, output_order)


def _reduce_window(
    graph: Graph,
    equation: Any,
    x: Value,
    *,
    window_dimensions: Axes,
    window_strides: Axes,
    padding: Padding,
    base_dilation: Axes,
    window_dilation: Axes,
) -> Value:
    _require_float32(equation)
    if max(window_dilation) > 1:
        raise Unsupported(f"window_dilation={window_dilation}")
    kind = equation.primitive.name.removeprefix("reduce_window_")
    shape = equation.invars[0].aval.shape
    # ONNX wants two axes that are not pooled, for its batch and its channels.
    whole = [a for a in range(len(shape)) if window_dimensions[a] == window_strides[a] == 1]
    if len(whole) < 2 or not 3 <= len(shape) <= 5:
        raise Unsupported(f"a window of {window_dimensions} and strides of {window_strides}")
    spatial = [axis for axis in range(len(shape)) if axis not in (whole[0], whole[-1])]
    order = [whole[0], whole[-1], *spatial]
    window = fixed([window_dimensions[axis] for axis in spatial])
    sizes = {"kernel_shape": window, "strides": fixed([window_strides[axis] for axis in spatial])}

    widths = [(*pair, gap - 1) for pair, gap in zip(padding, base_dilation, strict=True)]
    fill = np.array({"sum": 0, "max": -np.inf, "min": np.inf}[kind], np.float32)
    x = graph.transpose(graph.pad(x, shape, fill, widths), order)
    if kind == "sum":
        area = np.array(math.prod(window), np.float32)
        y = graph.node("Mul", graph.node("AveragePool", x, **sizes), area)
    elif kind == "max":
        y = graph.node("MaxPool", x, **sizes)
    else:
        y = graph.node("Neg", graph.node("MaxPool", graph.node("Neg", x), **sizes))
    return graph.untranspose(y, order)


def _reduce(graph: Graph, equation: Any, x: Value, *, axes: Axes) -> Value:
    if not axes:  # to ONNX, no axes means all of them
        return x
    return graph.node(_REDUCTIONS[equation.primitive.name], x, graph.integers(axes), keepdims=0)


def _arg_extreme(graph: Graph, equation: Any, x: Value, *, axes: Axes, index_dtype: Any) -> Value:
    operator = {"argmax": "ArgMax", "argmin": "ArgMin"}[equation.primitive.name]
    (axis,) = fixed(axes)
    return graph.cast(graph.node(operator, x, axis=axis, keepdims=0), index_dtype)


def _cumsum(graph: Graph, _: Any, x: Value, *, axis: int, reverse: bool) -> Value:
    return graph.node("CumSum", x, np.array(axis, np.int64), reverse=int(reverse))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
    "conv_general_dilated": _conv_general_dilated,
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "reduce_window_max": _reduce_window,
    "reduce_window_min": _reduce_window,
    "reduce_window_sum": _reduce_window,
}
