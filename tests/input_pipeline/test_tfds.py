import functools
import hashlib
import http.server
import shutil
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import dataset_of, picture, save, write_cifar

from rootleaf import UserError
from rootleaf.input_pipeline.sources import tfds_builders
from rootleaf.input_pipeline.sources.tfds_builders import BUILDERS, Archive


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Return a function that points a builder at a folder's archive, on a loopback server."""
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def publish(name, folder, packing="gztar", sha256=None):
            path = Path(shutil.make_archive(tmp_path / "a", packing, tmp_path, folder))
            sha256 = sha256 or hashlib.sha256(path.read_bytes()).hexdigest()
            url = f"http://127.0.0.1:{server.server_port}/{path.name}"
            monkeypatch.setattr(BUILDERS[name], "ARCHIVE", Archive(url, sha256))
            return path

        yield publish
        server.shutdown()


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_downloads_once_and_equals_the_local_files(serve, tmp_path, classes, capsys):
    write_cifar(tmp_path / "cifar", classes)
    archive = serve(f"cifar{classes}", "cifar")
    local = dataset_of(tmp_path / "cifar", image_size=32)
    for first in (True, False):
        dataset = dataset_of(f"tfds:cifar{classes}", image_size=32)
        output = capsys.readouterr()
        assert ("Downloading" in output.err, output.out) == (first, "")
        assert dataset.fingerprint() == local.fingerprint()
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
    monkeypatch.setattr(tfds_builders, "TIMEOUT_SECONDS", (0.2, 0.2))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setattr(BUILDERS["cifar10"], "ARCHIVE", Archive(url, "0" * 64))
        with pytest.raises(UserError, match="pass the file as --data"):
            dataset_of("tfds:cifar10")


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


def test_tfrecord_files_give_the_same_data(serve, tmp_path):
    expected = dataset_of("tfds:someones_birds").fingerprint()
    builder = SomeonesBirds()
    folder = Path(builder.data_dir)
    for split in builder.info.splits:
        records = builder.as_data_source(
            split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
        framed = (len(r).to_bytes(8, "little") + bytes(4) + r + bytes(4) for r in records)
        (old,) = folder.glob(f"*-{split}.array_record*")
        new = old.with_name(old.name.replace("array_record", "tfrecord"))
        new.write_bytes(b"".join(framed))
        old.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert dataset_of("tfds:someones_birds").fingerprint() == expected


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
