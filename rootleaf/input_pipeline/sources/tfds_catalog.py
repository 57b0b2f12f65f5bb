"""The papers' data sets: where each is downloaded from, and where tfds keeps it."""

import os
from pathlib import Path
from typing import NamedTuple


class Archive(NamedTuple):
    url: str
    sha256: str
    size: int  # in bytes


ARCHIVES = {
    "cifar10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        170_052_171,
    ),
    "cifar100": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        168_513_733,
    ),
    "tf_flowers": Archive(
        "http://download.tensorflow.org/example_images/flower_photos.tgz",
        "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
        228_813_984,
    ),
    "cats_vs_dogs": Archive(
        "https://download.microsoft.com/download/3/E/1/3E1C3F21-ECDB-4869-8368-6DEBA77B919F/"
        "kagglecatsanddogs_5340.zip",
        "b7974bd00a84a99921f36ee4403f089853777b5ae8d151c76a86e64900334af9",
        824_887_076,
    ),
}
CIFAR = ("cifar10", "cifar100")
GROUP_KEY = "coarse_label"  # as in tfds's own CIFAR-100

# Our builder's folder, then those of stock tfds that hold the same images. Its cats_vs_dogs does
# not: it drops 1,738 files and compresses the rest again, so a run could not move between the two.
_FOLDERS = {
    "cifar10": ("rootleaf_cifar10/1.0.0", "cifar10/3.*.*"),
    "cifar100": ("rootleaf_cifar100/1.1.0", "cifar100/3.*.*"),
    "tf_flowers": ("rootleaf_flowers/1.0.0", "tf_flowers/3.*.*"),
    "cats_vs_dogs": ("rootleaf_pets/1.0.0",),
}


def data_dir() -> Path:
    """Return tfds's folder, by its documented rule, without the wait for importing it."""
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()


def find_prepared(name: str) -> Path | None:
    """Return the folder in which we, or else stock tfds, prepared one of the papers' data sets."""
    for pattern in _FOLDERS[name]:
        for folder in sorted(data_dir().glob(pattern), reverse=True):
            described = all((folder / f).is_file() for f in ("dataset_info.json", "features.json"))
            if described and "incomplete" not in folder.name:
                return folder
    return None
