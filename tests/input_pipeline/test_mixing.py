import jax
import numpy as np
import pytest
from scipy import stats

from rootleaf.input_pipeline.mixing import Mixing

COUNT = 4000
KEY = jax.random.key(0)


def black_and_white():
    """Each image's partner, opposite it in the batch, has the other class and colour."""
    labels = np.arange(COUNT) % 2
    images = np.broadcast_to(np.float32(labels)[:, None, None, None], (COUNT, 8, 8, 3))
    return images, np.eye(2, dtype=np.float32)[labels]


@pytest.mark.parametrize("alphas", [{"mixup": 0.4}, {"cutmix": 1.0}, {"mixup": 2, "cutmix": 1}])
def test_a_target_is_the_share_of_the_pixels_that_came_from_each_class(alphas):
    images, targets = jax.jit(Mixing(**alphas))(KEY, *black_and_white())
    np.testing.assert_allclose(targets[:, 1], images.mean((1, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)
    is_blend = np.asarray((images > 0) & (images < 1)).any((1, 2, 3))
    expected = {("mixup",): 1, ("cutmix",): 0, ("mixup", "cutmix"): 0.5}[tuple(alphas)]
    assert is_blend.mean() == pytest.approx(expected, abs=0.03)
    assert 0.1 < targets[::2, 1].mean() < 0.55


def test_mixup_draws_from_the_beta_distribution():
    _, targets = Mixing(mixup=0.4)(KEY, *black_and_white())
    assert stats.kstest(targets[::2, 1], stats.beta(0.4, 0.4).cdf).pvalue > 0.01


@pytest.mark.parametrize("side", [0.5, 4])
def test_cutout_blanks_a_square_that_may_overhang_the_edge(side):
    images, targets = np.ones((COUNT, 8, 8, 3), np.float32), black_and_white()[1]
    cut, same = Mixing(cutout=side)(KEY, images, targets)
    blank = np.asarray(cut == 0).all(-1)
    np.testing.assert_array_equal(blank, blank.any(2)[:, :, None] & blank.any(1)[:, None])
    assert (blank.sum((1, 2)).min(), blank.sum((1, 2)).max()) == (4, 16)
    assert same is targets
