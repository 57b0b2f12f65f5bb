import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from rootleaf.inference.search import Search


def hierarchy(sizes, images, sharpness, seed):
    rng = np.random.default_rng(seed)

    def scores(count):
        return log_softmax(sharpness * rng.normal(size=(images, count)), 1).astype(np.float32)

    members = np.split(rng.permutation(sum(sizes)), np.cumsum(sizes)[:-1])
    groups, leaves = scores(len(sizes)), [scores(size) for size in sizes]
    joint = np.empty((images, sum(sizes)), np.float32)
    for group, labels in enumerate(members):
        joint[:, labels] = groups[:, [group]] + leaves[group]
    return groups, members, lambda group, rows: leaves[group][rows], joint


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=9),
    images=st.integers(1, 6),
    sharpness=st.sampled_from([0, 0.1, 1, 5, 200]),  # 0 makes everything a tie
    k=st.integers(1, 12),
    seed=st.integers(0, 999),
)
def test_exact_top_k_equals_brute_force(sizes, images, sharpness, k, seed):
    groups, members, leaves, joint = hierarchy(sizes, images, sharpness, seed)
    search = Search(groups, members, leaves, k)
    search.route()
    for found, group in zip(search.labels, groups.argmax(1), strict=True):
        assert set(found) - {-1} <= set(members[group])
    search.complete()
    np.testing.assert_array_equal(search.scores, -np.sort(-joint)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(joint, search.labels, 1), search.scores)
    assert all(len(set(found)) == len(found) for found in search.labels.tolist())


def test_a_confident_root_spares_most_leaves_and_each_runs_at_most_twice():
    groups, members, leaves, _ = hierarchy([20] * 40, 200, 4, 0)
    calls = []
    search = Search(groups, members, lambda g, rows: (calls.append(g), leaves(g, rows))[1], 1)
    search.route()
    search.complete()
    assert search.visited.sum(1).mean() < 3
    assert np.bincount(calls).max() <= 2
