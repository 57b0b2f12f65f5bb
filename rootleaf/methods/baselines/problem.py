"""What a baseline is given, and what it returns."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

Setting = TypeVar("Setting")

_TUNING_SHARE = 0.1  # 5,000 of CIFAR's training images


class Problem(NamedTuple):
    """The scored images come without their labels, so nothing can be tuned on them."""

    images: np.ndarray  # uint8, in an order that is as good as random
    labels: np.ndarray
    scored: np.ndarray

    @property
    def cut(self) -> int:
        """Settings are fitted on the images before this, and judged on the rest."""
        return len(self.labels) - max(round(_TUNING_SHARE * len(self.labels)), 1)

    def best(
        self, settings: Iterable[Setting], predict: Callable[[Setting], np.ndarray]
    ) -> Setting:
        """Return the first setting with the most right answers for the images from `cut` on."""
        return max(
            settings, key=lambda setting: np.sum(predict(setting) == self.labels[self.cut :])
        )


class Outcome(NamedTuple):
    predicted: np.ndarray
    settings: dict[str, Any]
