"""What every network is: a backbone under one dense layer."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from rootleaf.nets.initializers import glorot_uniform

Variables = dict[str, Any]
Block = TypeVar("Block", bound=nn.Module)


class Features(NamedTuple):
    embedding: jax.Array  # [images, width], the head's input
    feature_map: jax.Array  # [images, height, width, channels], the last one


class Outputs(NamedTuple):
    logits: jax.Array  # [images, classes], float32
    feature_map: jax.Array


class Backbone(nn.Module):
    """Everything below the head. It computes in the dtype of its input, with float32 weights.

    `keys` holds one dropout key per image. Without it, Linen's "dropout" stream is used.
    """

    axis_name: str | None = None  # the device axis that BatchNorm averages over
    fixed_statistics: bool = False  # BatchNorm uses its running averages in training too
    remat: bool = False  # recompute each block in the backward pass, to save memory

    smallest_image: ClassVar[int] = 1
    norm_momentum: ClassVar[float] = 0.99  # Keras's

    @property
    def kernel_init(self) -> Callable[..., jax.Array]:
        return glorot_uniform

    @nn.nowrap
    def norm(self, epsilon: float, dtype: jnp.dtype, *, train: bool) -> Callable[..., nn.Module]:
        """Return a constructor for BatchNorm layers, with statistics over all devices."""
        return functools.partial(
            nn.BatchNorm,
            use_running_average=self.fixed_statistics or not train,
            momentum=self.norm_momentum,
            epsilon=epsilon,
            dtype=dtype,
            axis_name=self.axis_name,
        )

    @nn.nowrap
    def rematerialised(self, block: type[Block]) -> type[Block]:
        return nn.remat(block) if self.remat else block

    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        raise NotImplementedError


class Precomputed(Backbone):
    """Stands in for a frozen backbone, whose embeddings arrive as the input."""

    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        return Features(x, x[:, None, None])


class Classifier(nn.Module):
    backbone: Backbone
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Outputs:
        embedding, feature_map = self.backbone(x, train=train, keys=keys)
        head = nn.Dense(self.classes, kernel_init=self.backbone.kernel_init, name="head")
        return Outputs(head(embedding.astype(jnp.float32)), feature_map)

    @nn.nowrap
    def with_backbone(self, **fields: Any) -> "Classifier":
        return Classifier(self.backbone.clone(**fields), self.classes)
