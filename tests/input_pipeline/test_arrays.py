import jax.numpy as jnp
import numpy as np
import pytest
from helpers import dataset_of, picture
from PIL import Image

from rootleaf import UserError
from rootleaf.input_pipeline.sources.choice import ARRAYS, absolute_source, check_exists

IMAGES = np.stack([picture(i, shape=(8, 8)) for i in range(24)])
LABELS = np.arange(24) % 12


def in_given_order(dataset):
    rows = np.argsort([int(sample.path.partition("#")[2]) for sample in dataset.samples])
    return dataset.read(rows), dataset.labels[rows].tolist()


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS),
        (jnp.asarray(IMAGES), jnp.asarray(LABELS)),
        (IMAGES.tolist(), LABELS.tolist()),
        (list(IMAGES), list(jnp.asarray(LABELS))),
        ([Image.fromarray(image) for image in IMAGES], LABELS[:, None].astype(np.float32)),
    ],
)
def test_label_i_is_output_i(images, labels):
    dataset = dataset_of((images, labels))
    assert (dataset.source, dataset.classes) == (ARRAYS, [str(i) for i in range(12)])
    pixels, numbers = in_given_order(dataset)
    np.testing.assert_array_equal(pixels, IMAGES)
    assert numbers == LABELS.tolist()


def test_a_number_that_no_image_has_keeps_its_output():
    dataset = dataset_of((IMAGES[:2], [3, 1]))
    assert (dataset.classes, in_given_order(dataset)[1]) == (["0", "1", "2", "3"], [3, 1])


def test_grey_images_of_several_sizes_with_named_labels():
    images = [np.full((5, 9), 10, np.uint8), np.full((8, 8, 1), 200, np.uint8)]
    dataset = dataset_of((images, np.array([b"oak", b"007"])))
    pixels, numbers = in_given_order(dataset)
    assert (dataset.classes, numbers) == (["007", "oak"], [1, 0])
    assert pixels.shape == (2, 8, 8, 3)
    assert [np.unique(image).tolist() for image in pixels] == [[10], [200]]


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
    ],
)
def test_an_npz_or_a_dict_gives_its_splits(tmp_path, keys):
    train, test = (IMAGES[:20, ..., 0], LABELS[:20]), (IMAGES[20:, ..., 0], LABELS[20:])
    np.savez(tmp_path / "a.npz", **dict(zip(keys, (*train, *test), strict=True)))
    dataset = dataset_of(tmp_path / "a.npz")
    assert {name: len(rows) for name, rows in dataset.splits.items()} == {"train": 20, "test": 4}
    assert dataset.fingerprint() == dataset_of({"train": train, "test": test}).fingerprint()


def test_withheld_test_labels_are_left_out():
    dataset = dataset_of({"train": (IMAGES, LABELS), "test": (IMAGES[:3], [-1] * 3)})
    assert (len(dataset.samples), dataset.unlabelled) == (24, 3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((IMAGES / 255, LABELS), "float64, but must be uint8"),
        ((IMAGES.transpose(0, 3, 1, 2), LABELS), "channels last"),
        ((IMAGES.reshape(24, -1), LABELS), r"shape \(24, 192\)"),
        ((IMAGES, np.eye(12)[LABELS]), "argmax"),
        ((IMAGES, LABELS[:5]), "number 24, but the labels 5"),
        ((IMAGES, LABELS / 5), "hold 0.2"),
        ((IMAGES, LABELS - 1), "run from -1 to 10"),
        ((IMAGES[:2], ["a", None]), "all whole numbers or all names"),
        ((["a.png", "b.png"], [0, 1]), r"shape \(2,\)"),
        (([], []), "shape"),
        (IMAGES, "is a ndarray"),
        ({"trian": (IMAGES, LABELS)}, "The splits are trian"),
        ({"x_train": IMAGES, "y_val": LABELS}, "must be pairs"),
        ({"train": (IMAGES, LABELS), "val": (IMAGES[:1], ["a"])}, "all numbers or all names"),
        (ARRAYS, "Give them again"),
    ],
)
def test_wrong_arrays_are_explained(source, message):
    with pytest.raises(UserError, match=message):
        dataset_of(source)


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS.astype(object))
    with pytest.raises(UserError, match="never loaded"):
        dataset_of(tmp_path / "a.npz")


def test_the_text_for_arrays_is_no_path():
    assert absolute_source((IMAGES, LABELS)) == absolute_source(ARRAYS) == ARRAYS
    check_exists(ARRAYS)
