"""tfds builders for the papers' data sets. Unlike the stock ones, they need no TensorFlow."""

import contextlib
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pooch
import requests
import tensorflow_datasets as tfds

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import TEST, TRAIN
from rootleaf.input_pipeline.sources import cifar

TIMEOUT_SECONDS = 5, 30  # to connect, and between bytes
GROUP_KEY = "coarse_label"  # as in tfds's own CIFAR-100

Examples = Iterator[tuple[str, dict[str, Any]]]


class Archive(NamedTuple):
    url: str
    sha256: str


def _download(url: str, output: str, _: object) -> None:
    # tfds's own downloader has no timeout, and retries a closed port for over three minutes.
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        total = int(response.headers.get("Content-Length", 0)) // 1000
        console.say(f"Downloading {url}")
        with Path(output).open("wb") as file, console.progress("Download", total, "kB") as advance:
            for chunk in response.iter_content(100_000):
                advance(file.write(chunk) // 1000)


class _Builder(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    ARCHIVE: ClassVar[Archive]
    BY_HAND: ClassVar[str]

    def _archive(self, manager: tfds.download.DownloadManager) -> Path:
        url, sha256 = self.ARCHIVE
        pooch.get_logger().setLevel("ERROR")
        try:
            name = PurePosixPath(url).name
            return Path(pooch.retrieve(url, sha256, name, manager.download_dir, None, _download))
        except (requests.RequestException, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise UserError(
                f"Could not download {url} ({cause}). Try again, or fetch it another way and "
                f"{self.BY_HAND}."
            ) from error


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

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        listing = cifar.list_cifar(self._archive(manager))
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
    ARCHIVE = Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    )


class RootleafCifar100(_Cifar):
    VERSION = tfds.core.Version("1.1.0")
    CLASSES, GROUPS = 100, 20
    ARCHIVE = Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    )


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

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        return {TRAIN: self._generate_examples(self._archive(manager))}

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
    ARCHIVE = Archive(
        "http://download.tensorflow.org/example_images/flower_photos.tgz",
        "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
    )


class RootleafPets(_Photos):
    CLASSES: ClassVar[list[str]] = ["Cat", "Dog"]
    ARCHIVE = Archive(
        "https://download.microsoft.com/download/3/E/1/3E1C3F21-ECDB-4869-8368-6DEBA77B919F/"
        "kagglecatsanddogs_5340.zip",
        "b7974bd00a84a99921f36ee4403f089853777b5ae8d151c76a86e64900334af9",
    )


BUILDERS: dict[str, type[_Builder]] = {
    "cifar10": RootleafCifar10,
    "cifar100": RootleafCifar100,
    "tf_flowers": RootleafFlowers,
    "cats_vs_dogs": RootleafPets,
}
