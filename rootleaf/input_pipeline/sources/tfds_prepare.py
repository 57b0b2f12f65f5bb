"""Having tfds download and prepare a data set."""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from rootleaf import console
from rootleaf.errors import UserError, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.sources.tfds_builders import BUILDERS
from rootleaf.input_pipeline.sources.tfds_catalog import ARCHIVES, data_dir
from rootleaf.input_pipeline.sources.tfds_download import check_reachable, fetch_archive
from rootleaf.input_pipeline.sources.tfds_reading import feature_keys
from rootleaf.input_pipeline.sources.tfrecords import write_tfrecords


class _TfRecordWriter(tfds.core.ExampleWriter):
    """None of tfds's writers will do.

    Its TFRecord needs TensorFlow, ArrayRecord does not exist on Windows, and its Parquet writer
    (in 4.9.10) drops most records after a file's first hundred.
    """

    def write(self, path: PathLike, examples: Iterable[tuple[Any, bytes]]) -> None:
        write_tfrecords(Path(path), (record for _, record in examples))


def _download_and_prepare(builder: Any) -> None:
    tfrecord = tfds.core.FileFormat.TFRECORD
    builder._example_writer = lambda: _TfRecordWriter(tfrecord)  # tfds's hook for subclasses
    # tfds prints its news to standard output, and draws its bars even where there is no terminal.
    bars = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with contextlib.redirect_stdout(sys.stderr), contextlib.redirect_stderr(bars):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format=tfrecord,
        )


def prepare_ours(name: str) -> Path:
    """Prepare one of the papers' data sets, and return its folder."""
    archive = fetch_archive(ARCHIVES[name], data_dir() / "downloads", BUILDERS[name].BY_HAND)
    console.say(f"Preparing {name}, once")
    builder = BUILDERS[name](archive, data_dir=data_dir())
    _download_and_prepare(builder)
    return Path(builder.data_dir)


def stock_builder(name: str) -> Any:
    """Return tfds's own builder for `name`, with its data prepared."""
    # A colon before anything but a version names a namespace, which tfds looks up in the cloud.
    if not re.fullmatch(r"\w+(/[\w.\-]+)?(:[\d.*]+)?", name):
        raise UserError(f"tfds:{name} is not of the form tfds:NAME[/CONFIG][:VERSION].")
    try:
        builder = tfds.builder(name)
    except tfds.core.registered.DatasetNotFoundError as error:
        known = suggestion(name, tfds.list_builders(with_community_datasets=False))
        raise UserError(f"tfds has no data set {name!r}.{known}") from error
    if not builder.is_prepared():
        feature_keys(name, builder.info)
        manual_folder = builder.data_dir_root / "downloads" / "manual"
        for url, info in itertools.islice((builder.url_infos or {}).items(), 1):
            if not (manual_folder / (info.filename or "")).is_file():
                check_reachable(url, manual_folder)
        _download_and_prepare(builder)
    return builder
