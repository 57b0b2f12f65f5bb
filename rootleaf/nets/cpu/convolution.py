"""2-D convolution, in forms that train fast on a CPU.

XLA's own gradients are convolutions with permuted axes. Its CPU backend rewrites those only at
the top level of a program, so inside a loop they run some 30 times slower. Here they are
written as plain NHWC convolutions and matrix products. Other devices keep XLA's.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from rootleaf.nets.cpu import winograd
from rootleaf.runtime import devices

Padding = tuple[tuple[int, int], ...]

_NHWC = ("NHWC", "HWIO", "NHWC")
_NONE, _ONE_PIXEL = ((0, 0), (0, 0)), ((1, 1), (1, 1))
# The channels from which each form was measured to win.
_WINOGRAD_CHANNELS, _WINOGRAD_GRADIENT_CHANNELS, _SHIFTED_GRADIENT_CHANNELS = 128, 32, 8
_SLIDING_GRADIENT_CHANNELS, _SLIDING_GRADIENT_SIDE = 16, 64  # at most


def _padded(x: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """A negative amount cuts."""
    edges = [(0, 0, 0), *((*edge, 0) for edge in padding), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def stock(
    x: jax.Array,
    kernel: jax.Array,
    stride: int,
    padding: Sequence[tuple[int, int]],
    dilation: int = 1,
) -> jax.Array:
    # XLA swaps a kernel with an input that is smaller, which on a CPU is 50 times slower, and
    # does not hand negative padding to oneDNN.
    if x.shape[1] * x.shape[2] < kernel.shape[0] * kernel.shape[1] or min(map(min, padding)) < 0:
        x, padding = lax.optimization_barrier(_padded(x, padding)), _NONE
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, _NHWC)


def _keeps_size(kernel: jax.Array, stride: int, padding: Padding) -> bool:
    return (kernel.shape[:2], stride, padding) == ((3, 3), 1, _ONE_PIXEL)


@functools.partial(jax.jit, static_argnums=(2, 3))  # layers of one shape are traced once
def _cpu_forward(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    if _keeps_size(kernel, stride, padding) and winograd.suits(x, kernel, _WINOGRAD_CHANNELS):
        return winograd.convolve(x, kernel)
    return stock(x, kernel, stride, padding)


def _input_gradient(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int, padding: Padding
) -> jax.Array:
    """One convolution gives a `stride` x `stride` block of the input at each of its outputs.

    Spreading the gradient out with zeros instead would multiply the work by the stride squared.
    """
    (images, *sides, channels), features = x.shape, grad.shape[-1]
    taps = -(-len(kernel) // stride)
    kernel = jnp.pad(kernel, [(0, taps * stride - len(kernel))] * 2 + [(0, 0)] * 2)
    kernel = kernel.reshape(taps, stride, taps, stride, channels, features)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(taps, taps, features, -1)
    edges = tuple(
        (taps - 1 - before // stride, -(-(before + side) // stride) - outputs)
        for (before, _), side, outputs in zip(padding, sides, grad.shape[1:3], strict=True)
    )
    blocks = _cpu_forward(grad, kernel, 1, edges)
    _, down, across, _ = blocks.shape
    whole = blocks.reshape(images, down, across, stride, -1).swapaxes(2, 3)
    whole = whole.reshape(images, down * stride, across * stride, channels)
    top, left = (before % stride for before, _ in padding)
    return whole[:, top : top + sides[0], left : left + sides[1]]


def _shifted_gradient(x: jax.Array, grad: jax.Array) -> jax.Array:
    """A 3x3 kernel's gradient as one product: `x` shifted across, by `grad` shifted down."""

    def side_by_side(array: jax.Array, shifts: list[Padding]) -> jax.Array:
        copies = [_padded(array, shift).reshape(-1, array.shape[-1]) for shift in shifts]
        return jnp.stack(copies, 1).reshape(len(copies[0]), -1)

    across = side_by_side(x, [((0, 0), (by, -by)) for by in (1, 0, -1)])
    down = side_by_side(grad, [((by, -by), (0, 0)) for by in (-1, 0, 1)])
    return (across.T @ down).reshape(3, x.shape[-1], 3, -1).transpose(2, 0, 1, 3)


def _suits_sliding(x: jax.Array, edges: list[tuple[int, int]]) -> bool:
    """It was measured to win for thin layers on small maps, in oneDNN's AVX2 kernels."""
    return (
        x.dtype == jnp.float32
        and x.shape[-1] <= _SLIDING_GRADIENT_CHANNELS
        and x.shape[2] <= _SLIDING_GRADIENT_SIDE
        and min(map(min, edges)) >= 0
        and devices.onednn_instructions() == "avx2"
    )


def _sliding_gradient(
    x: jax.Array, grad: jax.Array, stride: int, edges: list[tuple[int, int]]
) -> jax.Array:
    """A kernel's gradient with no copies: all of `grad` is one kernel, which slides over `x`.

    Seen as one volume of a single channel, `x` is [images, rows, columns x channels].
    """
    images, height, width, channels = x.shape
    rows, (left, right) = edges
    result = lax.conv_general_dilated(
        x.reshape(1, images, height, width * channels, 1),
        grad[..., None, :],
        window_strides=(1, 1, 1),
        padding=((0, 0), rows, (left * channels, right * channels)),
        rhs_dilation=(1, stride, stride * channels),
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
    )
    taps = result.shape[2]
    return result.reshape(taps, taps, channels, -1)


def _kernel_gradient(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int, padding: Padding
) -> jax.Array:
    if (len(kernel), stride, padding) == (1, 1, _NONE):
        return (x.reshape(-1, x.shape[-1]).T @ grad.reshape(-1, grad.shape[-1]))[None, None]
    # The last window may reach past the input, or stop short of its end.
    edges = [
        (before, (outputs - 1) * stride + len(kernel) - before - side)
        for (before, _), side, outputs in zip(padding, x.shape[1:3], grad.shape[1:3], strict=True)
    ]
    if _suits_sliding(x, edges):
        return _sliding_gradient(x, grad, stride, edges)
    if _keeps_size(kernel, stride, padding):
        if winograd.suits(x, kernel, _WINOGRAD_GRADIENT_CHANNELS):
            return winograd.kernel_gradient(x, grad)
        if x.shape[-1] >= _SHIFTED_GRADIENT_CHANNELS:
            return _shifted_gradient(x, grad)
    swapped = stock(x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3), 1, edges, stride)
    return swapped.transpose(1, 2, 0, 3)


def _forward(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _cpu_forward(x, kernel, stride, padding), (x, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    stride: int, padding: Padding, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # Without the barrier, XLA computes the operands afresh inside each of their readers.
    x, grad = lax.optimization_barrier((saved[0], grad))
    arguments = x, saved[1], grad, stride, padding
    return _input_gradient(*arguments), _kernel_gradient(*arguments)


# Without a gradient this is the stock convolution, which any exporter understands.
_spatial = jax.custom_vjp(lambda x, kernel, s, p: stock(x, kernel, s, p), nondiff_argnums=(2, 3))
_spatial.defvjp(_forward, _backward)


def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """Convolve NHWC `x` with a square HWIO `kernel`."""
    if kernel.shape[:2] == (1, 1) and padding == _NONE:
        x = lax.slice_in_dim(lax.slice_in_dim(x, 0, None, stride, 1), 0, None, stride, 2)
        stride = 1
    return (_spatial if devices.on_cpu() else stock)(x, kernel, stride, padding)
