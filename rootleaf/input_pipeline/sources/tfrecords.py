"""Random access to TFRecord files, which is how tfds prepares data sets by default.

TensorFlow reads them only from the start. A record is an 8-byte length, a 4-byte checksum, the
data and another checksum, so one pass over the lengths finds them all.
"""

from collections.abc import Iterable
from pathlib import Path

from rootleaf.errors import UserError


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
                raise UserError(f"{path} is truncated. Delete its folder, and tfds makes it again.")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        path, start, length = self._places[index]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def __getitems__(self, indices: Iterable[int]) -> list[bytes]:
        return [self[index] for index in indices]
