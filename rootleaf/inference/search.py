"""The likeliest classes under a root and leaves, running as few leaves as that takes."""

from collections.abc import Callable, Sequence

import numpy as np

# For a group and some images' numbers: log P(class | group), as [images, the group's classes].
Leaves = Callable[[int, np.ndarray], np.ndarray]


def best_columns(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the columns of each row's `k` highest scores, from the highest down."""
    k = min(k, scores.shape[1])
    columns = np.sort(np.argpartition(-scores, k - 1)[:, :k])
    order = np.argsort(-np.take_along_axis(scores, columns, 1), kind="stable")
    return np.take_along_axis(columns, order, 1)


class Search:
    """The `k` best classes so far for each image, by log P(group) + log P(class | group).

    Until `k` are found, the spare places in `labels` hold -1.
    """

    def __init__(
        self, group_scores: np.ndarray, members: Sequence[np.ndarray], leaves: Leaves, k: int
    ) -> None:
        self._group_scores, self._members, self._leaves = group_scores, members, leaves
        self.visited = np.zeros(group_scores.shape, bool)
        shape = len(group_scores), min(k, sum(map(len, members)))
        self.labels = np.full(shape, -1, np.int32)
        self.scores = np.full(shape, -np.inf, np.float32)

    def _visit(self, group: int, wanted: np.ndarray) -> None:
        rows = np.flatnonzero(wanted & ~self.visited[:, group])
        if not len(rows):
            return
        self.visited[rows, group] = True
        joint = self._group_scores[rows, group, None] + self._leaves(group, rows)
        scores = np.hstack([self.scores[rows], joint])
        labels = np.hstack([self.labels[rows], np.broadcast_to(self._members[group], joint.shape)])
        best = best_columns(scores, self.scores.shape[1])
        self.scores[rows] = np.take_along_axis(scores, best, 1)
        self.labels[rows] = np.take_along_axis(labels, best, 1)

    def route(self) -> None:
        """Run the leaf of each image's likeliest group, as the paper does."""
        likeliest = self._group_scores.argmax(1)
        for group in np.unique(likeliest).tolist():
            self._visit(group, likeliest == group)

    def complete(self, also: np.ndarray | None = None) -> None:
        """Make the result exact. `also` names a group for each image whose leaf must run.

        No class is likelier than its group, so a group below an image's k-th score is passed over.
        Groups come in falling probability over all the images, so each leaf runs once.
        """
        for group in np.argsort(-np.exp(self._group_scores).sum(0), kind="stable").tolist():
            hopeful = self._group_scores[:, group] > self.scores[:, -1]
            self._visit(group, hopeful if also is None else hopeful | (also == group))
