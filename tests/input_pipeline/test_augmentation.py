import jax
import numpy as np
import pytest
from helpers import recipe
from scipy import ndimage

from rootleaf.input_pipeline.augmentation import Augmentation, augmentation_for

KEYS = jax.random.split(jax.random.key(0), 8)
MANY_KEYS = jax.random.split(jax.random.key(1), 2000)


def draws(size=32, **settings):
    return map(
        np.asarray, jax.vmap(lambda key: Augmentation(**settings).draw(key, size))(MANY_KEYS)
    )


@pytest.mark.parametrize("name", ["resnet20", "resvgg16", "finetune"])
def test_warp_matches_scipy_and_keeps_constants(name):
    augment = augmentation_for(recipe(name, image_size=17))
    images = np.random.default_rng(0).random((8, 17, 17, 3), np.float32)
    apply = jax.jit(augment)
    for key, image, actual in zip(KEYS, images, apply(KEYS, images), strict=True):
        matrix, offset = map(np.asarray, augment.draw(key, 17))
        for channel in range(3):
            plane = image[..., channel]
            expected = ndimage.affine_transform(plane, matrix, offset, order=1, mode="nearest")
            np.testing.assert_allclose(actual[..., channel], expected, atol=1e-4)
    np.testing.assert_allclose(apply(KEYS, np.full_like(images, 0.7)), 0.7, atol=1e-6)


def test_shifts_are_real_valued_and_independent():
    _, offsets = draws(shift=0.1)
    assert np.abs(offsets).max(axis=0) == pytest.approx([3.2, 3.2], abs=0.02)
    assert len(np.unique(offsets)) > 3900
    assert abs(np.corrcoef(offsets.T)[0, 1]) < 0.1


def test_angles_are_degrees_and_the_centre_stays():
    matrices, offsets = draws(rotation_degrees=40.0)
    assert np.degrees(np.arcsin(matrices[:, 1, 0])).max() == pytest.approx(40, abs=0.2)
    np.testing.assert_allclose(matrices @ [15.5, 15.5] + offsets, 15.5, atol=1e-4)
    matrices, _ = draws(shear_degrees=0.2)
    assert np.abs(matrices[:, 0, 1]).max() == pytest.approx(np.radians(0.2), rel=0.01)


def test_zoom_changes_the_aspect_ratio():
    matrices, _ = draws(zoom=0.2)
    tall, wide = matrices[:, 0, 0], matrices[:, 1, 1]
    assert [tall.min(), wide.max()] == pytest.approx([0.8, 1.2], abs=0.01)
    assert abs(np.corrcoef(tall, wide)[0, 1]) < 0.1


def test_half_the_images_are_mirrored_left_to_right():
    image = np.random.default_rng(0).random((4, 4, 3), np.float32)
    outputs = np.asarray(Augmentation(flip=True)(MANY_KEYS, np.tile(image, (2000, 1, 1, 1))))
    mirrored, same = ((outputs == target).all((1, 2, 3)) for target in (image[:, ::-1], image))
    assert (mirrored ^ same).all()
    assert mirrored.mean() == pytest.approx(0.5, abs=0.04)
