"""tfds builders for the papers' data sets. Unlike the stock ones, they need no TensorFlow."""

import contextlib
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from rootleaf.input_pipeline.listing import TEST, TRAIN
from rootleaf.input_pipeline.sources import cifar
from rootleaf.input_pipeline.sources.tfds_catalog import GROUP_KEY

Examples = Iterator[tuple[str, dict[str, Any]]]


class _Builder(tfds.core.GeneratorBasedBuilder):
    """A builder's name and version make its folder, which tfds_catalog.py lists."""

    VERSION = tfds.core.Version("1.0.0")
    BY_HAND: ClassVar[str]  # what to do with an archive that the user has downloaded

    def __init__(self, archive: Path, **options: Any) -> None:
        super().__init__(**options)
        self._archive = archive


class _Cifar(_Builder):
    BY_HAND = "pass the file as --data"
    CLASSES: ClassVar[int]
    GROUPS: ClassVar[int] = 0

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Tensor(shape=(32, 32, 3), dtype=np.uint8, encoding="bytes"),
            "label": tfds.features.ClassLabel(num_classes=self.CLASSES),
        }
        if self.GROUPS:
            features[GROUP_KEY] = tfds.features.ClassLabel(num_classes=self.GROUPS)
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _: tfds.download.DownloadManager) -> dict[str, Examples]:
        listing = cifar.list_cifar(self._archive)
        self.info.features["label"].names = listing.class_order
        if self.GROUPS:
            self.info.features[GROUP_KEY].names = sorted(set(listing.groups.values()))
        return {split: self._generate_examples(listing, split) for split in (TRAIN, TEST)}

    def _generate_examples(self, listing: cifar.Listing, split: str) -> Examples:
        for i, sample in enumerate(listing.samples):
            if sample.split == split:
                group = {GROUP_KEY: listing.groups[sample.label]} if self.GROUPS else {}
                yield sample.name, {"image": listing.fetch(i), "label": sample.label} | group


class RootleafCifar10(_Cifar):
    CLASSES = 10


class RootleafCifar100(_Cifar):
    VERSION = tfds.core.Version("1.1.0")
    CLASSES, GROUPS = 100, 20


class _Photos(_Builder):
    """An archive of class folders. Every file is kept as it is; our decoder judges it later."""

    BY_HAND = "pass the unpacked folder as --data"
    CLASSES: ClassVar[list[str]]

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=self.CLASSES),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _: tfds.download.DownloadManager) -> dict[str, Examples]:
        return {TRAIN: self._generate_examples(self._archive)}

    def _generate_examples(self, archive: Path) -> Examples:
        with contextlib.ExitStack() as stack:
            files: Iterator[tuple[str, Any]]
            if archive.suffix == ".zip":
                zipped = stack.enter_context(zipfile.ZipFile(archive))
                files = ((name, zipped.open(name)) for name in zipped.namelist())
            else:
                tar = stack.enter_context(tarfile.open(archive))
                files = ((m.name, tar.extractfile(m)) for m in tar if m.isfile())
            file: Any
            for name, file in files:
                path = PurePosixPath(name)
                if path.suffix == ".jpg":
                    label = path.parent.name
                    yield name, {"image": file.read(), "label": label, "file_name": name}


class RootleafFlowers(_Photos):
    CLASSES: ClassVar[list[str]] = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]


class RootleafPets(_Photos):
    CLASSES: ClassVar[list[str]] = ["Cat", "Dog"]


BUILDERS: dict[str, type[_Builder]] = {
    "cifar10": RootleafCifar10,
    "cifar100": RootleafCifar100,
    "tf_flowers": RootleafFlowers,
    "cats_vs_dogs": RootleafPets,
}
