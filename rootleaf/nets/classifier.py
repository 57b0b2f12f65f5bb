"""What every network is: a backbone under one dense layer."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rootleaf.nets import stacks
from rootleaf.nets.batch_norm import BatchNorm
from rootleaf.nets.initializers import glorot_uniform
from rootleaf.nets.layers import centre_crop

Variables = dict[str, Any]
Block = TypeVar("Block", bound=nn.Module)

FROZEN = "frozen"  # parameters under a module of this name are never updated
MASKED_LOGIT = -1e9  # an output with this has no probability, and so no gradient


class FirstLayer(NamedTuple):
    """A convolution that a CRBM can pretrain. If another follows, a pool halves the map first."""

    path: tuple[str, ...]  # to its parameters, within the backbone's
    features: int
    size: int = 3
    stride: int = 1
    padding: int = 1


class Features(NamedTuple):
    embedding: jax.Array  # [images, width], the head's input
    feature_map: jax.Array | None  # [images, height, width, channels], the last one


class Backbone(nn.Module):
    """Everything below the head. It computes in the dtype of its input, with float32 weights.

    `keys` holds one dropout key per image. Without it, Linen's "dropout" stream is used. The
    last feature map goes through `self.perturb("feature_map", ...)`, for heat maps.
    """

    axis_name: str | None = None  # the device axis that BatchNorm averages over
    fixed_statistics: bool = False  # BatchNorm uses its running averages in training too
    remat: bool = False  # recompute each block in the backward pass, to save memory
    unroll: bool = False  # lay a stack of blocks out in full, which is for taking gradients

    smallest_image: ClassVar[int] = 1
    norm_momentum: ClassVar[float] = 0.99  # Keras's
    stock_layers: ClassVar[bool] = False  # on a CPU, their gradients must stay out of loops

    @property
    def kernel_init(self) -> Callable[..., jax.Array]:
        return glorot_uniform

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        return ()

    @nn.nowrap
    def fitted_params(self, some_images: Callable[[], np.ndarray]) -> dict[str, Any]:
        """Return the parameters whose first values come from scaled training images."""
        return {}

    @nn.nowrap
    def norm(self, epsilon: float, *, train: bool) -> Callable[..., BatchNorm]:
        """Return a constructor for BatchNorm layers, with statistics over all devices."""
        return functools.partial(
            BatchNorm,
            use_running_average=self.fixed_statistics or not train,
            momentum=self.norm_momentum,
            epsilon=epsilon,
            axis_name=self.axis_name,
        )

    @nn.nowrap
    def apply_stack(self, stack: nn.Module, x: jax.Array) -> jax.Array:
        if self.unroll and not self.remat:
            return stacks.unrolled(stack, x)
        return stacks.scanned(stack, x, remat=self.remat)

    @nn.nowrap
    def rematerialised(self, block: type[Block]) -> type[Block]:
        return nn.remat(block) if self.remat else block

    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        raise NotImplementedError


class Precomputed(Backbone):
    """Stands in for a frozen backbone, whose embeddings arrive as the input."""

    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        return Features(x, None)


def with_batch_statistics(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """For `nn.intercept_methods`: each BatchNorm stores its batch's statistics, not an average."""
    if isinstance(context.module, BatchNorm | nn.BatchNorm):
        object.__setattr__(context.module, "momentum", 0.0)  # Linen made it for this one call
    return call(*args, **kwargs)


def is_frozen(path: jax.tree_util.KeyPath) -> bool:
    return any(entry.key == FROZEN for entry in path)


def without_heads(variables: Variables) -> Variables:
    return variables | {"params": {"backbone": variables["params"].get("backbone", {})}}


class Classifier(nn.Module):
    """With `group_of`, this is the shared trunk: a group head, and a head for each group.

    `head` holds the groups' heads side by side, and a group's logit is added to each of theirs.
    So P(class | group) is the softmax of one group's head, and the logit of P(group) is the group
    head's plus the log-sum-exp of that head. A group of unlike classes is not a linear class.
    """

    backbone: Backbone
    classes: int
    group_of: tuple[int, ...] = ()  # each class's group
    crop: int = 0  # larger images are cut to their centre
    views: int = 1  # of each image, that a trained model averages over

    def features(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        return self.backbone(centre_crop(x, self.crop), train=train, keys=keys)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> jax.Array:
        """Return float32 logits for scaled images."""
        embedding = self.features(x, train=train, keys=keys).embedding.astype(jnp.float32)
        head = nn.Dense(self.classes, kernel_init=self.backbone.kernel_init, name="head")
        logits = head(embedding)
        if self.group_of:
            groups, zeros = max(self.group_of) + 1, nn.initializers.zeros
            group_logits = nn.Dense(groups, kernel_init=zeros, name="group_head")(embedding)
            logits += group_logits[:, np.array(self.group_of)]
        return logits

    @nn.nowrap
    def initial_variables(self, key: jax.Array, x: jax.Array) -> Variables:
        scratch = nn.DenyList(["intermediates", "perturbations"])
        return dict(self.init(key, x, train=False, mutable=scratch))

    @nn.nowrap
    def with_backbone(self, **fields: Any) -> "Classifier":
        return self.clone(backbone=self.backbone.clone(**fields))
