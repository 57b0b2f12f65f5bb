"""Translating a traced JAX function to ONNX. It covers the primitives that our networks use."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

_OPSET = 18
_IR_VERSION = 8  # the oldest with that opset, so that older runtimes open the file

_ELEMENTWISE = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "div": "Div",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "lt": "Less",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "optimization_barrier": "Identity",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call"}

Value = str | np.ndarray  # the name of a tensor in the graph, or a constant


class _Graph:
    """Each method named after a primitive takes its equation and inputs, and returns a name."""

    def __init__(self, input_name: str, input_shape: Sequence[Any]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._symbols = {
            str(size): self.node("Shape", input_name, start=axis, end=axis + 1)
            for axis, size in enumerate(input_shape)
            if not isinstance(size, int)
        }

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        key = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        if key not in self.constants:  # each test view uses the same weights
            self.constants[key] = numpy_helper.from_array(value, f"constant{len(self.constants)}")
        return self.constants[key].name

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        output = f"{operator}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [*map(self.name, inputs)], [output], **attributes)
        )
        return output

    def shape(self, sizes: Sequence[Any]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64)
        parts = [self._symbols.get(str(size)) or np.array([size], np.int64) for size in sizes]
        return self.node("Concat", *parts, axis=0)

    def cast(self, x: Value, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def permuted(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.node("Transpose", x, perm=order) if isinstance(x, str) else x.transpose(order)

    def channels_first(self, operator: str, x: Value, *others: Value, **attributes: Any) -> Value:
        """ONNX has only NCHW. Runtimes cancel the transposes between one layer and the next."""
        y = self.node(operator, self.permuted(x, (0, 3, 1, 2)), *others, **attributes)
        return self.permuted(y, (0, 2, 3, 1))

    def translate(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.jaxpr.constvars, map(np.asarray, jaxpr.consts), strict=True))
        values |= zip(jaxpr.jaxpr.invars, inputs, strict=True)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for equation in jaxpr.jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            values |= zip(equation.outvars, results, strict=True)
        return [*map(read, jaxpr.jaxpr.outvars)]

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return self.translate(params.get("jaxpr") or params["call_jaxpr"], inputs)
        fixed_shape = all(isinstance(size, int) for size in equation.outvars[0].aval.shape)
        if inputs and fixed_shape and not any(isinstance(value, str) for value in inputs):
            return [np.asarray(primitive.bind(*inputs, **params))]
        if primitive.name in _ELEMENTWISE:
            return [self.node(_ELEMENTWISE[primitive.name], *inputs)]
        rule: Callable[..., Value] | None = getattr(self, primitive.name, None)
        if rule is None:
            raise NotImplementedError(f"There is no ONNX translation for {primitive.name}.")
        return [rule(equation, *inputs)]

    def max(self, _: Any, a: Value, b: Value) -> str:
        is_relu = not isinstance(b, str) and b.dtype == np.float32 and b.shape == () and b == 0
        return self.node("Relu", a) if is_relu else self.node("Max", a, b)

    def integer_pow(self, equation: Any, x: Value) -> str:
        return self.node("Pow", x, np.array(equation.params["y"], np.float32))

    def select_n(self, _: Any, condition: Value, if_false: Value, if_true: Value) -> str:
        return self.node("Where", condition, if_true, if_false)

    def concatenate(self, equation: Any, *parts: Value) -> str:
        return self.node("Concat", *parts, axis=equation.params["dimension"])

    def gather(self, equation: Any, x: Value, indices: Value) -> str:
        (axis,) = equation.params["dimension_numbers"].start_index_map
        return self.node("Gather", x, np.asarray(indices, np.int64)[:, 0], axis=axis)

    def dim_as_value(self, equation: Any) -> str:
        size = self.node("Squeeze", self.shape([equation.params["dim"]]))
        return self.cast(size, equation.outvars[0].aval.dtype)

    def iota(self, equation: Any) -> str:
        limit = self.node("Squeeze", self.shape(equation.params["shape"]))
        numbers = self.node("Range", np.array(0, np.int64), limit, np.array(1, np.int64))
        return self.cast(numbers, equation.params["dtype"])

    def convert_element_type(self, equation: Any, x: Value) -> str:
        return self.cast(x, equation.params["new_dtype"])

    def transpose(self, equation: Any, x: Value) -> Value:
        return self.permuted(x, equation.params["permutation"])

    def reshape(self, equation: Any, x: Value) -> str:
        return self.node("Reshape", x, self.shape(equation.params["new_sizes"]))

    def broadcast_in_dim(self, equation: Any, x: Value) -> str:
        shape, kept = equation.params["shape"], equation.params["broadcast_dimensions"]
        added = np.array([axis for axis in range(len(shape)) if axis not in kept], np.int64)
        return self.node("Expand", self.node("Unsqueeze", x, added), self.shape(shape))

    def slice(self, equation: Any, x: Value) -> str:
        starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
        axes, strides = range(len(starts)), equation.params["strides"] or [1] * len(starts)
        return self.node("Slice", x, *map(self.shape, (starts, limits, axes, strides)))

    def pad(self, equation: Any, x: Value, fill: Value) -> str:
        before, after, _ = zip(*equation.params["padding_config"], strict=True)
        return self.node("Pad", x, self.shape([*before, *after]), fill)

    def reduce_sum(self, equation: Any, x: Value) -> str:
        return self.node("ReduceSum", x, self.shape(equation.params["axes"]), keepdims=0)

    def reduce_max(self, equation: Any, x: Value) -> str:
        return self.node("ReduceMax", x, self.shape(equation.params["axes"]), keepdims=0)

    def dot_general(self, equation: Any, a: Value, b: Value) -> str:
        ((a_axis,), (b_axis,)), batched = equation.params["dimension_numbers"]
        a_rank, b_rank = (atom.aval.ndim for atom in equation.invars)
        if any(batched) or b_rank != 2:
            raise NotImplementedError("Only a product with a matrix translates to ONNX.")
        a = self.permuted(a, [*(axis for axis in range(a_rank) if axis != a_axis), a_axis])
        return self.node("MatMul", a, self.permuted(b, (b_axis, 1 - b_axis)))

    def conv_general_dilated(self, equation: Any, x: Value, kernel: Value) -> Value:
        return self.channels_first(
            "Conv",
            x,
            self.permuted(kernel, (3, 2, 0, 1)),
            strides=equation.params["window_strides"],
            pads=np.transpose(equation.params["padding"]).ravel().tolist(),
        )


def to_onnx(jaxpr: Any, input_name: str, output_name: str) -> onnx.ModelProto:
    """Translate a closed jaxpr with one input and one output. Sizes may be symbolic."""

    def described(name: str, aval: Any) -> onnx.ValueInfoProto:
        sizes = [size if isinstance(size, int) else str(size) for size in aval.shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(aval.dtype), sizes
        )

    (given,), (returned,) = jaxpr.in_avals, jaxpr.out_avals
    graph = _Graph(input_name, given.shape)
    (result,) = graph.translate(jaxpr, [input_name])
    graph.nodes.append(helper.make_node("Identity", [graph.name(result)], [output_name]))
    inputs, outputs = [described(input_name, given)], [described(output_name, returned)]
    return helper.make_model(
        helper.make_graph(graph.nodes, "rootleaf", inputs, outputs, [*graph.constants.values()]),
        producer_name="rootleaf",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
