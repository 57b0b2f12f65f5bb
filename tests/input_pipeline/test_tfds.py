import functools
import hashlib
import http.server
import io
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import dataset_of, picture, save, write_cifar
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from rootleaf import UserError
from rootleaf.input_pipeline.sources import tfds_download
from rootleaf.input_pipeline.sources.cifar import list_cifar
from rootleaf.input_pipeline.sources.tfds_builders import BUILDERS
from rootleaf.input_pipeline.sources.tfds_catalog import ARCHIVES, Archive
from rootleaf.input_pipeline.sources.tfds_source import list_tfds
from rootleaf.input_pipeline.sources.tfrecords import write_tfrecords


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Return a function that points a builder at a folder's archive, on a loopback server."""
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ARCHIVES:
            missing = Archive(f"http://127.0.0.1:{server.server_port}/missing", "", 0)
            monkeypatch.setitem(ARCHIVES, name, missing)

        def publish(name, folder, packing="gztar", sha256=None):
            path = Path(shutil.make_archive(tmp_path / "a", packing, tmp_path, folder))
            sha256 = sha256 or hashlib.sha256(path.read_bytes()).hexdigest()
            url = f"http://127.0.0.1:{server.server_port}/{path.name}"
            monkeypatch.setitem(ARCHIVES, name, Archive(url, sha256, path.stat().st_size))
            return path

        yield publish
        server.shutdown()


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_downloads_once_and_equals_the_local_files(serve, tmp_path, classes, capsys):
    write_cifar(tmp_path / "cifar", classes, per_file=70)  # more than a block of any reader
    archive = serve(f"cifar{classes}", "cifar")
    local = dataset_of(tmp_path / "cifar", image_size=32)
    for first in (True, False):
        dataset = dataset_of(f"tfds:cifar{classes}", image_size=32)
        output = capsys.readouterr()
        assert ("Downloading" in output.err, output.out) == (first, "")
        assert dataset.fingerprint() == local.fingerprint()
        assert list_tfds(f"cifar{classes}").groups == list_cifar(tmp_path / "cifar").groups
        rows = dataset.splits["train"]
        np.testing.assert_array_equal(dataset.read(rows), local.read(local.splits["train"]))
        archive.unlink(missing_ok=True)
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(("name", "packing"), [("tf_flowers", "gztar"), ("cats_vs_dogs", "zip")])
def test_photo_sets_equal_their_unpacked_folders(serve, tmp_path, name, packing):
    for c, label in enumerate(BUILDERS[name].CLASSES):
        for i in range(4):
            save(tmp_path / f"photos/{label}/{i}.jpg", picture([c, i]))
    (tmp_path / f"photos/{label}/empty.jpg").touch()
    serve(name, "photos", packing)
    dataset, local = dataset_of(f"tfds:{name}"), dataset_of(tmp_path / "photos")
    assert dataset.fingerprint() == local.fingerprint()
    assert [skipped.path for skipped in dataset.skipped] == [f"photos/{label}/empty.jpg"]
    np.testing.assert_array_equal(dataset.read(np.arange(8)), local.read(np.arange(8)))


def test_a_wrong_checksum_is_refused(serve, tmp_path):
    write_cifar(tmp_path / "cifar")
    serve("cifar10", "cifar", sha256="0" * 64)
    with pytest.raises(UserError, match="checksum is wrong"):
        dataset_of("tfds:cifar10")


def test_a_download_that_breaks_off_is_not_kept(serve, tmp_path, monkeypatch):
    write_cifar(tmp_path / "cifar")
    serve("cifar10", "cifar")
    with monkeypatch.context() as patch:
        handler = http.server.SimpleHTTPRequestHandler
        patch.setattr(handler, "copyfile", lambda _, file, wire: wire.write(file.read(9000)))
        with pytest.raises(UserError, match="pass the file as --data"):
            dataset_of("tfds:cifar10")
    assert not [path for path in (tmp_path / "tfds").rglob("*") if path.is_file()]
    assert len(dataset_of("tfds:cifar10").splits["train"]) == 20


@pytest.mark.parametrize("listening", [False, True])
def test_a_closed_or_silent_server_fails_and_says_what_to_do(serve, monkeypatch, listening):
    monkeypatch.setattr(tfds_download, "TIMEOUT_SECONDS", (0.2, 0.2))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setitem(ARCHIVES, "cifar10", Archive(url, "0" * 64, 1))
        with pytest.raises(UserError, match="pass the file as --data"):
            dataset_of("tfds:cifar10")


def in_a_new_process(code):
    """Run `code` with the test's archives, and return what it prints."""
    prologue = f"""
import logging, sys
from rootleaf.input_pipeline.sources.tfds_catalog import ARCHIVES, Archive
from rootleaf.input_pipeline.sources.tfds_source import list_tfds
ARCHIVES.update({ARCHIVES!r})
"""
    return subprocess.check_output([sys.executable, "-c", prologue + code], text=True).strip()


@pytest.mark.slow
def test_it_needs_no_array_record_leaves_logging_alone_and_later_needs_no_tfds(serve, tmp_path):
    write_cifar(tmp_path / "cifar")
    serve("cifar10", "cifar")
    first = """
sys.modules["array_record"] = sys.modules["resource"] = None  # as on Windows
from absl.logging import get_absl_logger
def state():
    loggers = logging.root, get_absl_logger()
    return [(log.level, [*log.handlers], [*log.filters]) for log in loggers], sys.excepthook
before = state()
print(len(list_tfds("cifar10").samples), state() == before)
"""
    assert in_a_new_process(first) == "24 True"
    second = 'print(len(list_tfds("cifar10").samples), "tensorflow_datasets" in sys.modules)'
    assert in_a_new_process(second) == "24 False"


@pytest.mark.slow
def test_tfds_that_imports_as_an_empty_module_is_explained(serve):
    code = """
sys.modules["tensorflow_metadata"] = None
try:
    list_tfds("cifar10")
except Exception as error:
    print(type(error).__name__, error)
"""
    message = in_a_new_process(code)
    assert message.startswith("UserError tensorflow-datasets does not import")
    assert "tensorflow_metadata" in message and "pip install --upgrade protobuf" in message


def test_the_cached_arrays_are_not_used_when_damaged_or_out_of_date(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOTLEAF_CACHE", str(tmp_path / "cache"))
    write_cifar(tmp_path / "cifar")
    serve("cifar10", "cifar")
    expected = list_tfds("cifar10").pixels
    (cached,) = tmp_path.glob("cache/tfds/*")
    content = bytearray(cached.read_bytes())
    content[len(content) // 2] ^= 1
    cached.write_bytes(content)
    np.testing.assert_array_equal(list_tfds("cifar10").pixels, expected)

    (shard,) = tmp_path.glob("tfds/rootleaf_cifar10/*/*-test.*")
    shard.write_bytes(shard.read_bytes().replace(expected[-1].tobytes(), bytes(3072)))
    with pytest.raises(UserError, match="is damaged"):
        list_tfds("cifar10")
    shard.write_bytes(b"")
    with pytest.raises(UserError, match="has 0 of its 4 test images"):
        list_tfds("cifar10")


def test_our_tfrecord_files_equal_another_librarys(tmp_path):
    records = [b"", b"wren", picture(0).tobytes()]
    write_tfrecords(tmp_path / "ours", records)
    writer = RecordWriter(str(tmp_path / "theirs"))
    for record in records:
        writer.write(record)
    writer.close()
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_cifar_that_was_prepared_as_array_record_is_used(serve, tmp_path):
    pytest.importorskip("array_record")
    write_cifar(tmp_path / "cifar")
    BUILDERS["cifar10"](tmp_path / "cifar").download_and_prepare(file_format="array_record")
    local = dataset_of(tmp_path / "cifar")
    assert dataset_of("tfds:cifar10").fingerprint() == local.fingerprint()


def prepare_as_stock(name, monkeypatch, examples, **label_names):
    """Fill a stock builder with `examples`, by split. Its own generator needs TensorFlow."""

    def split_generators(self, _):
        for key, names in label_names.items():
            self.info.features[key].names = names
        return {split: enumerate(rows) for split, rows in examples.items()}

    monkeypatch.setattr(tfds.builder_cls(name), "_split_generators", split_generators)
    monkeypatch.setattr(tfds.builder_cls(name), "url_infos", None)
    list_tfds(f"{name}:*.*.*")


def encoded(pixels, format):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_that_stock_tfds_prepared_is_used(serve, tmp_path, monkeypatch, classes):
    write_cifar(tmp_path / "cifar", classes)
    local, name = list_cifar(tmp_path / "cifar"), f"cifar{classes}"
    examples, names = {"train": [], "test": []}, {"label": local.class_order}
    for sample, pixels in zip(local.samples, local.pixels, strict=True):
        example = {"id": sample.name, "image": encoded(pixels, "PNG"), "label": sample.label}
        if local.groups:
            example["coarse_label"] = local.groups[sample.label]
            names["coarse_label"] = sorted(set(local.groups.values()))
        examples[sample.split].append(example)
    prepare_as_stock(name, monkeypatch, examples, **names)
    assert dataset_of(f"tfds:{name}").fingerprint() == dataset_of(tmp_path / "cifar").fingerprint()
    assert list_tfds(name).groups == local.groups


def test_flowers_that_stock_tfds_prepared_are_used(serve, tmp_path, monkeypatch):
    examples = []
    for c, label in enumerate(BUILDERS["tf_flowers"].CLASSES):
        for i in range(4):
            path = save(tmp_path / f"photos/{label}/{i}.jpg", picture([c, i]))
            examples.append({"image": path.read_bytes(), "label": label})
    prepare_as_stock("tf_flowers", monkeypatch, {"train": examples})
    local = dataset_of(tmp_path / "photos")
    assert dataset_of("tfds:tf_flowers").fingerprint() == local.fingerprint()


def test_of_stock_cats_and_dogs_only_the_download_is_used(serve, tmp_path, monkeypatch):
    for i in range(8):
        path = save(tmp_path / f"photos/{('Cat', 'Dog')[i % 2]}/{i}.jpg", picture(i))
    kept = {"image": path.read_bytes(), "image/filename": path.name, "label": "dog"}
    prepare_as_stock("cats_vs_dogs", monkeypatch, {"train": [kept]})
    download = tmp_path / "tfds/downloads/cats_vs_dogs/a-name-with-a-hash.zip"
    download.parent.mkdir(parents=True, exist_ok=True)
    serve("cats_vs_dogs", "photos", "zip").rename(download)
    local = dataset_of(tmp_path / "photos")
    assert dataset_of("tfds:cats_vs_dogs").fingerprint() == local.fingerprint()


class SomeonesBirds(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(),
            "kind": tfds.features.ClassLabel(names=["wren", "crane"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("photo", "kind"),
        )

    def _split_generators(self, _):
        splits = {"train": [0, 1, 0, 1], "val": [1], "test": [-1], "extra": [0]}
        return {name: self._generate_examples(len(name), labels) for name, labels in splits.items()}

    def _generate_examples(self, seed, labels):
        for i, label in enumerate(labels):
            path = save(self.data_dir_root / "photo.png", picture([seed, i]))
            yield i, {"photo": path.read_bytes(), "kind": label}


def test_any_labelled_data_set_works_and_withheld_labels_are_left_out(serve):
    dataset = dataset_of("tfds:someones_birds")
    assert dataset.classes == ["wren", "crane"]
    assert {name: len(rows) for name, rows in dataset.splits.items()} == {
        "train": 4,
        "validation": 1,
    }


def test_offline_another_builder_fails_before_tfds_retries(serve, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/birds.zip"
        monkeypatch.setattr(
            SomeonesBirds, "url_infos", {url: tfds.download.checksums.UrlInfo(1, "0", "birds.zip")}
        )
        with pytest.raises(UserError, match=r"Could not reach .* put them in .*manual"):
            dataset_of("tfds:someones_birds")


def test_a_builder_that_needs_tensorflow_names_the_extra(serve, monkeypatch):
    example = {"photo": picture(0), "kind": 0}  # tfds encodes an array with TensorFlow
    monkeypatch.setattr(SomeonesBirds, "_generate_examples", lambda *_: iter([(0, example)]))
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UserError, match=r"pip install '\.\[tensorflow\]'"):
        dataset_of("tfds:someones_birds")


@pytest.mark.parametrize(
    ("name", "message"),
    [("huggingface:mnist", "not of the form"), ("cifar1", "Did you mean 'cifar10'")],
)
def test_bad_names_are_refused(serve, name, message):
    with pytest.raises(UserError, match=message):
        dataset_of(f"tfds:{name}")


def test_tfds_keeps_its_cloud_look_ups_off():
    assert tfds.core.utils.gcs_utils._is_gcs_disabled
