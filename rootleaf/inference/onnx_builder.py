"""An ONNX graph under construction, and the array operations that several rules need."""

import ast
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray  # the name of a tensor in the graph, or a constant
Size = Any  # an int, or one of JAX's symbolic sizes, such as 4*batch

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_SIZE_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


class Unsupported(Exception):
    """A rule lacks this form of its operation. The message completes "OPERATION with ..."."""


def is_fixed(sizes: Sequence[Size]) -> bool:
    return all(isinstance(size, int | np.integer) for size in sizes)


def fixed(sizes: Sequence[Size]) -> list[int]:
    """Return `sizes` for an attribute of a node, which cannot depend on the input."""
    if not is_fixed(sizes):
        raise Unsupported(f"the variable sizes {tuple(sizes)}")
    return [int(size) for size in sizes]


class Graph:
    def __init__(self, input_name: str, input_shape: Sequence[Size]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._symbols = {
            str(size): self.node("Shape", input_name, start=axis, end=axis + 1)
            for axis, size in enumerate(input_shape)
            if not is_fixed([size])
        }

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        key = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        if key not in self.constants:  # each test view uses the same weights
            self.constants[key] = numpy_helper.from_array(value, f"constant{len(self.constants)}")
        return self.constants[key].name

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = f"{operator}{len(self.nodes)}"
        names = [self.name(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def integers(self, sizes: Sequence[Size]) -> Value:
        """Return an int64 vector. Symbolic sizes are computed from the input's shape."""
        if is_fixed(sizes):
            return np.array(sizes, np.int64)
        # JAX has no public way to take a symbolic size apart but its text, as "4*batch^2 + 1".
        trees = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes]
        return self.node("Concat", *map(self._size, trees), axis=0)

    def _size(self, tree: ast.expr) -> Value:
        match tree:
            case ast.Constant(value):
                return np.array([value], np.int64)
            case ast.Name(symbol) if symbol in self._symbols:
                return self._symbols[symbol]
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _SIZE_OPERATORS:
                operands = self._size(left), self._size(right)
                return self.node(_SIZE_OPERATORS[type(operator)], *operands)
            case ast.Call(ast.Name(function), operands) if function in _SIZE_FUNCTIONS:
                return self.node(_SIZE_FUNCTIONS[function], *map(self._size, operands))
            case ast.Call(ast.Name("floordiv"), [left, right]):  # Div alone rounds towards zero
                a, b = self._size(left), self._size(right)
                return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
        raise Unsupported(f"the size {ast.unparse(tree)}")

    def cast(self, x: Value, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        return self.node("Transpose", x, perm=fixed(order))

    def untranspose(self, x: Value, order: Sequence[int]) -> Value:
        """Move axis i of `x` to place `order[i]`."""
        return self.transpose(x, np.argsort(order).tolist())

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if isinstance(x, np.ndarray) and is_fixed(shape):
            return x.reshape(shape)
        # Without allowzero, a size of 0 means "as in the input".
        return self.node("Reshape", x, self.integers(shape), allowzero=int(0 in shape))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self.node("Unsqueeze", x, self.integers(axes)) if axes else x

    def slice_axis(self, x: Value, axis: int, start: Size, stop: Size) -> str:
        return self.node("Slice", x, *(self.integers([n]) for n in (start, stop, axis)))

    def index(self, x: Value, axis: int, place: int) -> Value:
        if isinstance(x, np.ndarray):
            return np.asarray(x.take(place, axis))
        return self.node("Gather", x, np.array(place, np.int64), axis=axis)

    def stack(self, parts: Sequence[Value], axis: int) -> str:
        return self.node("Concat", *(self.unsqueeze(part, [axis]) for part in parts), axis=axis)

    def pad(
        self, x: Value, shape: Sequence[Size], fill: Value, widths: Sequence[Sequence[int]]
    ) -> Value:
        """As `lax.pad`: each axis has widths before, after and between. A negative one cuts."""
        shape, widths = list(shape), [fixed(triple) for triple in widths]
        before, after = [triple[0] for triple in widths], [triple[1] for triple in widths]
        for axis, (_, _, between) in enumerate(widths):
            if between:  # pad each element along a new axis, and merge the two
                gaps = np.zeros((2, len(shape) + 1), np.int64)
                gaps[1, axis + 1] = between
                x = self.node("Pad", self.unsqueeze(x, [axis + 1]), gaps.ravel(), fill)
                shape[axis] *= between + 1
                x = self.reshape(x, shape)
                after[axis] -= between  # the last element has been padded too
        # Pad could be given just some axes, but onnxruntime 1.32 then fails beside a Transpose.
        pads = np.array([*before, *after], np.int64).clip(min=0)
        if pads.any():
            x = self.node("Pad", x, pads, fill)
        for axis, size in enumerate(shape):
            if before[axis] < 0 or after[axis] < 0:
                start = max(-before[axis], 0)
                x = self.slice_axis(x, axis, start, start + before[axis] + size + after[axis])
        return x
