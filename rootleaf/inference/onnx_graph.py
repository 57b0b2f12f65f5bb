"""Translating a traced JAX function to ONNX, one equation at a time.

Calls are inlined, scans are unrolled, and whatever does not depend on the input is computed now.
Every other primitive needs a rule, `rule(graph, equation, *inputs, **parameters)`, which adds nodes
and returns the result. A rule names each parameter that it takes, so none is dropped unnoticed.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper

from rootleaf.errors import UserError
from rootleaf.inference import onnx_arrays, onnx_elementwise, onnx_layers
from rootleaf.inference.onnx_builder import Graph, Unsupported, Value, fixed, is_fixed

_OPSET = 18
_IR_VERSION = 8  # the oldest with that opset, so that older runtimes open the file

_RULES = onnx_arrays.RULES | onnx_elementwise.RULES | onnx_layers.RULES
_CALLS = {  # and the parameter that holds the function
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
_IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}
# Parameters that leave a float32 result as it is, or only allow it to be less exact.
_HINTS = {
    "accuracy",
    "indices_are_sorted",
    "out_sharding",
    "precision",
    "preferred_element_type",
    "sharding",
    "unique_indices",
    "weak_type",
}
_DTYPES = {"bool", "float32", "int32", "int64", "uint8"}


def _lacking(what: str) -> UserError:
    return UserError(
        f"The network uses {what}, which the ONNX export lacks. Try --format=stablehlo."
    )


def _needed_equations(jaxpr: Any) -> list[Any]:
    """Leave out the equations that no output depends on, such as those of `jax.debug.print`."""
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(atom for atom in equation.invars if not isinstance(atom, core.Literal))
            equations.append(equation)
    return equations[::-1]


def _is_key(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)


def _translate(graph: Graph, function: Any, inputs: Sequence[Value]) -> list[Value]:
    """`function` is a jaxpr, closed or not."""
    jaxpr = getattr(function, "jaxpr", function)
    constants = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        if _is_key(atom):
            raise _lacking("random numbers outside training")
        dtype = atom.aval.dtype
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val, dtype)
        if atom in constants:
            return np.asarray(constants[atom], dtype)
        return values[atom]

    for equation in _needed_equations(jaxpr):
        try:
            results = _equation(graph, equation, [read(atom) for atom in equation.invars])
        except Unsupported as form:
            raise _lacking(f"`{equation.primitive.name}` with {form}") from form
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _equation(graph: Graph, equation: Any, inputs: list[Value]) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return inputs
    if name in _CALLS:
        return _translate(graph, params[_CALLS[name]], inputs)
    if name == "scan":
        return _unroll_scan(graph, equation, inputs)
    if name == "cond":
        index, *operands = inputs
        if isinstance(index, str):
            raise Unsupported("a condition that depends on the input")
        return _translate(graph, params["branches"][int(index)], operands)
    if name == "platform_index":  # of `lax.platform_dependent`: the default, or else the CPU's
        for index_of_branch, platforms in reversed(list(enumerate(params["platforms"]))):
            if platforms is None or "cpu" in platforms:
                return [np.array(index_of_branch, np.int32)]
    if _is_constant(equation, inputs):
        results = equation.primitive.bind(*inputs, **params)
        if not equation.primitive.multiple_results:
            results = [results]
        return [np.asarray(result) for result in results]
    return _apply_rule(graph, equation, inputs)


def _is_constant(equation: Any, inputs: list[Value]) -> bool:
    if equation.primitive.name == "dim_as_value" or any(isinstance(x, str) for x in inputs):
        return False
    return all(is_fixed(atom.aval.shape) and not _is_key(atom) for atom in equation.outvars)


def _apply_rule(graph: Graph, equation: Any, inputs: list[Value]) -> list[Value]:
    rule = _RULES.get(equation.primitive.name)
    if rule is None:
        raise _lacking(f"the operation `{equation.primitive.name}`")
    for atom in (*equation.invars, *equation.outvars):
        if str(atom.aval.dtype) not in _DTYPES:
            raise Unsupported(f"{atom.aval.dtype} values")
    params = {key: value for key, value in equation.params.items() if key not in _HINTS}
    for key, value in params.items():
        if key not in inspect.signature(rule).parameters:
            raise Unsupported(f"{key}={value}")
    results = rule(graph, equation, *inputs, **params)
    return results if equation.primitive.multiple_results else [results]


def _unroll_scan(graph: Graph, equation: Any, inputs: list[Value]) -> list[Value]:
    """A scan takes constants, a carry and stacked xs, and returns the carry and stacked ys."""
    body, reverse = equation.params["jaxpr"], equation.params["reverse"]
    (length,) = fixed([equation.params["length"]])
    if length == 0:
        raise Unsupported("a length of 0")

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        """JAX's versions record these counts differently, but the ranks always show them."""
        return sum(atom.aval.ndim == aval.ndim for atom, aval in zip(outer, inner, strict=True))

    carry_count = count_unstacked(equation.outvars, body.out_avals)
    first_x = count_unstacked(equation.invars, body.in_avals)
    first_carry = first_x - carry_count
    constants, carry, xs = inputs[:first_carry], inputs[first_carry:first_x], inputs[first_x:]
    ys: list[list[Value]] = [[] for _ in range(length)]
    for step in reversed(range(length)) if reverse else range(length):
        rows = [graph.index(x, 0, step) for x in xs]
        results = _translate(graph, body, [*constants, *carry, *rows])
        carry, ys[step] = results[:carry_count], results[carry_count:]
    return [*carry, *(graph.stack(parts, 0) for parts in zip(*ys, strict=True))]


def to_onnx(jaxpr: Any, input_name: str, output_name: str) -> onnx.ModelProto:
    """Translate a closed jaxpr with one input and one output. Sizes may be symbolic."""

    def described(name: str, aval: Any) -> onnx.ValueInfoProto:
        sizes = [size if isinstance(size, int) else str(size) for size in aval.shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(aval.dtype), sizes
        )

    (given,), (returned,) = jaxpr.in_avals, jaxpr.out_avals
    graph = Graph(input_name, given.shape)
    (result,) = _translate(graph, jaxpr, [input_name])
    graph.nodes.append(helper.make_node("Identity", [graph.name(result)], [output_name]))
    inputs, outputs = [described(input_name, given)], [described(output_name, returned)]
    return helper.make_model(
        helper.make_graph(graph.nodes, "rootleaf", inputs, outputs, [*graph.constants.values()]),
        producer_name="rootleaf",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
