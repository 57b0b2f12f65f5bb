"""ONNX rules for JAX's elementwise primitives. onnx_graph.py describes a rule."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from rootleaf.inference.onnx_builder import Graph, Unsupported, Value

_SAME_IN_ONNX = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "atan": "Atan",
    "ceil": "Ceil",
    "cos": "Cos",
    "cosh": "Cosh",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "min": "Min",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sinh": "Sinh",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tan": "Tan",
    "tanh": "Tanh",
}
_LOGICAL = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
_ONE = np.array(1, np.float32)


def _same_in_onnx(graph: Graph, equation: Any, *inputs: Value) -> Value:
    return graph.node(_SAME_IN_ONNX[equation.primitive.name], *inputs)


def _logical(graph: Graph, equation: Any, *inputs: Value) -> Value:
    if equation.outvars[0].aval.dtype != bool:
        raise Unsupported("integers")
    return graph.node(_LOGICAL[equation.primitive.name], *inputs)


def _mul(graph: Graph, _: Any, a: Value, b: Value, *, out_dtype: Any = None) -> Value:
    if out_dtype is not None:
        a, b = graph.cast(a, out_dtype), graph.cast(b, out_dtype)
    return graph.node("Mul", a, b)


def _max(graph: Graph, _: Any, a: Value, b: Value) -> Value:
    if isinstance(b, np.ndarray) and b.dtype == np.float32 and b.shape == () and b == 0:
        return graph.node("Relu", a)  # which runtimes fuse into the layer before
    return graph.node("Max", a, b)


def _clamp(graph: Graph, _: Any, low: Value, x: Value, high: Value) -> Value:
    return graph.node("Min", graph.node("Max", x, low), high)


def _integer_pow(graph: Graph, equation: Any, x: Value, *, y: int) -> Value:
    return graph.node("Pow", x, np.array(y, equation.outvars[0].aval.dtype))


def _round(graph: Graph, _: Any, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    if rounding_method != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported("halves rounded away from zero")
    return graph.node("Round", x)


def _is_finite(graph: Graph, _: Any, x: Value) -> Value:
    return graph.node("Not", graph.node("Or", graph.node("IsNaN", x), graph.node("IsInf", x)))


def _select_n(graph: Graph, equation: Any, which: Value, *cases: Value) -> Value:
    if equation.invars[0].aval.dtype != bool or len(cases) != 2:
        raise Unsupported("an integer to choose by")
    if_false, if_true = cases
    if equation.outvars[0].aval.dtype == bool:  # onnxruntime's Where takes no booleans
        otherwise = graph.node("And", graph.node("Not", which), if_false)
        return graph.node("Or", graph.node("And", which, if_true), otherwise)
    return graph.node("Where", which, if_true, if_false)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME_IN_ONNX, _same_in_onnx),
    **dict.fromkeys(_LOGICAL, _logical),
    "clamp": _clamp,
    "convert_element_type": lambda graph, _, x, *, new_dtype: graph.cast(x, new_dtype),
    "erfc": lambda graph, _, x: graph.node("Sub", _ONE, graph.node("Erf", x)),
    "exp2": lambda graph, _, x: graph.node("Pow", np.array(2, np.float32), x),
    "expm1": lambda graph, _, x: graph.node("Sub", graph.node("Exp", x), _ONE),
    "integer_pow": _integer_pow,
    "is_finite": _is_finite,
    "log1p": lambda graph, _, x: graph.node("Log", graph.node("Add", x, _ONE)),
    "max": _max,
    "mul": _mul,
    "ne": lambda graph, _, a, b: graph.node("Not", graph.node("Equal", a, b)),
    "rem": lambda graph, _, a, b: graph.node("Mod", a, b, fmod=1),
    "round": _round,
    "rsqrt": lambda graph, _, x: graph.node("Reciprocal", graph.node("Sqrt", x)),
    "select_n": _select_n,
    "square": lambda graph, _, x: graph.node("Mul", x, x),
}
