"""Any labelled image data set in tensorflow-datasets."""

import bisect
import collections
import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import requests
import tensorflow_datasets as tfds

from rootleaf import console
from rootleaf.errors import UserError, suggestion
from rootleaf.input_pipeline.decoding import Encoded
from rootleaf.input_pipeline.listing import SPLITS, Listing, Sample, array_listing, split_named
from rootleaf.input_pipeline.sources.tfds_builders import BUILDERS, GROUP_KEY, TIMEOUT_SECONDS
from rootleaf.input_pipeline.sources.tfrecords import TfRecords

_IN_MEMORY_BYTES = 500_000_000
_READ_ROWS = 256


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns that a new folder is empty
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # tfds prints its progress
            yield
    except UserError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        known = suggestion(name, tfds.list_builders(with_community_datasets=False))
        raise UserError(f"tfds has no data set {name!r}.{known}") from error
    except Exception as error:  # builders are other people's code, and raise what they like
        if isinstance(error, ImportError) and re.search(r"tensorflow(?![-_])", str(error)):
            raise UserError(
                f"tfds:{name} needs TensorFlow. In the clone, run: pip install '.[tensorflow]'"
            ) from error
        raise UserError(f"tfds could not provide {name}: {error}") from error


def _check_reachable(builder: Any) -> None:
    """Fail in seconds when offline; tfds would retry for minutes."""
    downloads = builder.data_dir_root / "downloads"
    for url, info in itertools.islice((builder.url_infos or {}).items(), 1):
        if (downloads / "manual" / (info.filename or "")).is_file():
            return
        try:
            requests.head(url, timeout=TIMEOUT_SECONDS)
        except (requests.ConnectionError, requests.Timeout) as error:
            raise UserError(
                f"Could not reach {url}. Try again, or fetch the data set's files another way "
                f"and put them in {downloads / 'manual'}."
            ) from error


def _prepared(name: str) -> Any:
    # A colon before anything but a version names a namespace, which tfds looks up in the cloud.
    if not re.fullmatch(r"\w+(/[\w.\-]+)?(:[\d.*]+)?", name):
        raise UserError(f"tfds:{name} is not of the form tfds:NAME[/CONFIG][:VERSION].")
    builder = BUILDERS[name]() if name in BUILDERS else tfds.builder(name)
    if not builder.is_prepared():
        _feature_keys(name, builder.info)
        _check_reachable(builder)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format="array_record",
        )
    return builder


def _feature_keys(name: str, info: Any) -> tuple[str, str]:
    image, label = (info.supervised_keys or ("image", "label"))[:2]
    features = dict(info.features.items())
    if not (
        isinstance(features.get(image), tfds.features.Image | tfds.features.Tensor)
        and isinstance(features.get(label), tfds.features.ClassLabel)
    ):
        raise UserError(f"tfds:{name} does not give one class label for each image.")
    return image, label


def _records(builder: Any, split: str) -> Any:
    """Return the split's serialised examples, with random access."""
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        return TfRecords(map(Path, builder.info.splits[split].filepaths))
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    return builder.as_data_source(split, deserialize_method=raw)


def list_tfds(name: str) -> Listing:
    with _explained(name):
        builder = _prepared(name)
        info = builder.info
        image_key, label_key = _feature_keys(name, info)
        names = info.features[label_key].names
        repeats = collections.Counter(names)
        classes = [f"{text} ({i})" if repeats[text] > 1 else text for i, text in enumerate(names)]
        feature = info.features[image_key]
        is_array = not isinstance(feature, tfds.features.Image)
        parser = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info())

        def content(example: dict[str, Any]) -> Encoded:
            value = example[image_key]
            return feature.decode_example_np(value) if is_array else bytes(value)

        given = {split: split_named(split) for split in info.splits}
        given = {key: s for key, s in given.items() if key in SPLITS or (s and s not in given)}
        sources = [_records(builder, split) for split in given]
        starts = [0, *itertools.accumulate(map(len, sources))]
        in_memory = (
            is_array
            and feature.np_dtype == np.uint8
            and None not in feature.shape
            and starts[-1] * np.prod(feature.shape) <= _IN_MEMORY_BYTES
        )
        stamp = f"{builder.data_dir} {builder.data_path.stat().mtime}"

        groups = getattr(dict(info.features.items()).get(GROUP_KEY), "names", None)
        samples, rows, arrays, group_of = [], [], [], {}
        with console.progress(f"Reading {name}", starts[-1], "images") as advance:
            for (key, split), source, start in zip(given.items(), sources, starts, strict=False):
                for first in range(0, len(source), _READ_ROWS):
                    block = range(first, min(first + _READ_ROWS, len(source)))
                    for row, record in zip(block, source.__getitems__(block), strict=True):
                        example = parser.parse_example(record)
                        label = int(example[label_key])
                        if label < 0:  # tfds's mark for a withheld label
                            continue
                        title = example.get("file_name", f"{key}#{row}")
                        title = title.decode() if isinstance(title, bytes) else str(title)
                        samples.append(Sample(title, classes[label], split, f"{stamp} {key} {row}"))
                        rows.append(start + row)
                        if groups:
                            group_of[classes[label]] = groups[int(example[GROUP_KEY])]
                        if in_memory:
                            arrays.append(np.asarray(content(example)))
                    advance(len(block))

    if not samples:
        raise UserError(
            f"tfds:{name} has no labelled train, validation or test split. "
            f"Its splits are {', '.join(info.splits)}."
        )

    def fetch(index: int) -> Encoded:
        which = bisect.bisect(starts, rows[index]) - 1
        return content(parser.parse_example(sources[which][rows[index] - starts[which]]))

    if arrays:
        return array_listing(samples, np.stack(arrays), classes, group_of)
    return Listing(samples, fetch, classes, groups=group_of)
