"""2-D convolution, with gradients that are fast on a CPU.

XLA's own gradients are convolutions with permuted axes. Its CPU backend rewrites those only at
the top level of a program, so inside a loop they run some 30 times slower. Here they are
written as plain NHWC convolutions and matrix products. Other devices keep XLA's.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from rootleaf.nets import winograd

Padding = tuple[tuple[int, int], ...]

_NHWC = ("NHWC", "HWIO", "NHWC")


def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: tuple[int, int],
    padding: Sequence[tuple[int, int]],
    input_dilation: int = 1,
    kernel_dilation: int = 1,
) -> jax.Array:
    if x.shape[1] * x.shape[2] < kernel.shape[0] * kernel.shape[1]:
        # XLA swaps a kernel with an input that is smaller, which on a CPU is 50 times slower.
        edges = [(*edge, input_dilation - 1) for edge in padding]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        x, padding, input_dilation = lax.optimization_barrier(x), ((0, 0), (0, 0)), 1
    dilations = (input_dilation,) * 2, (kernel_dilation,) * 2
    return lax.conv_general_dilated(x, kernel, strides, padding, *dilations, _NHWC)


def stock(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    return _convolve(x, kernel, (stride, stride), padding)


def _stock_gradients(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, *, stride: int, padding: Padding
) -> tuple[jax.Array, jax.Array]:
    return jax.vjp(lambda x, kernel: stock(x, kernel, stride, padding), x, kernel)[1](grad)


def _cpu_gradients(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, *, stride: int, padding: Padding
) -> tuple[jax.Array, jax.Array]:
    # Otherwise XLA fuses the operands' producers into the transposes below, at twice the cost.
    x, grad = lax.optimization_barrier((x, grad))
    input_padding, kernel_padding = [], []
    for axis, (before, _) in enumerate(padding):
        size, taps = x.shape[axis + 1], kernel.shape[axis]
        # How far the last window reaches past the input; negative if it stops short.
        after = (grad.shape[axis + 1] - 1) * stride + taps - before - size
        input_padding.append((taps - 1 - before, taps - 1 - after))
        kernel_padding.append((before, after))

    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    input_grad = _convolve(grad, flipped, (1, 1), input_padding, input_dilation=stride)
    if stride == 1 and padding == ((1, 1), (1, 1)) and winograd.suits(x, kernel):
        return input_grad, winograd.kernel_gradient(x, grad)
    kernel_grad = _convolve(
        x.transpose(3, 1, 2, 0),
        grad.transpose(1, 2, 0, 3),
        (1, 1),
        kernel_padding,
        kernel_dilation=stride,
    )
    return input_grad, kernel_grad.transpose(1, 2, 0, 3)


@functools.partial(jax.jit, static_argnums=(0, 1))  # layers of one shape are traced once
def _backward(
    stride: int, padding: Padding, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return lax.platform_dependent(
        *saved,
        grad,
        cpu=functools.partial(_cpu_gradients, stride=stride, padding=padding),
        default=functools.partial(_stock_gradients, stride=stride, padding=padding),
    )


_spatial = jax.custom_vjp(stock, nondiff_argnums=(2, 3))
_spatial.defvjp(lambda x, kernel, *layout: (stock(x, kernel, *layout), (x, kernel)), _backward)


def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """Convolve NHWC `x` with an HWIO `kernel`."""
    if kernel.shape[:2] == (1, 1) and padding == ((0, 0), (0, 0)):
        x = lax.slice_in_dim(lax.slice_in_dim(x, 0, None, stride, 1), 0, None, stride, 2)
        return jnp.matmul(x, kernel.reshape(kernel.shape[2:]))
    return _spatial(x, kernel, stride, padding)
