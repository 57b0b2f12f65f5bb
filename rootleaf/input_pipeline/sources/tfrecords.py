"""TFRecord files, tfds's default format, written and read at random without TensorFlow.

TensorFlow reads them only from the start. A record is an 8-byte length, a 4-byte checksum, the
data and another checksum, so one pass over the lengths finds them all.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path

import google_crc32c

from rootleaf.errors import UserError

_REMEDY = "Delete its folder, and tfds makes it again."


def _checksum(content: bytes) -> bytes:
    """The format stores a CRC-32C, rotated and offset."""
    crc = google_crc32c.value(content)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def write_tfrecords(path: Path, records: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        for record in records:
            length = len(record).to_bytes(8, "little")
            file.writelines([length, _checksum(length), record, _checksum(record)])


class TfRecords:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._places: list[tuple[Path, int, int]] = []
        for path in paths:
            position, size = 0, path.stat().st_size
            with path.open("rb") as file:
                while position < size:
                    file.seek(position)
                    length = int.from_bytes(file.read(8), "little")
                    self._places.append((path, position + 12, length))
                    position += length + 16
            if position != size:
                raise UserError(f"{path} is truncated. {_REMEDY}")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[bytes]:
        records = []
        places = [self._places[index] for index in indices]
        for path, in_file in itertools.groupby(places, key=lambda place: place[0]):
            with path.open("rb") as file:
                for _, start, length in in_file:
                    file.seek(start)
                    records.append(file.read(length))
                    if file.read(4) != _checksum(records[-1]):
                        raise UserError(f"{path} is damaged. {_REMEDY}")
        return records
