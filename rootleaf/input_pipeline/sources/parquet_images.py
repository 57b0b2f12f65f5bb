"""Images that lie inside Parquet files, as Hugging Face publishes them."""

import bisect
import itertools
import threading
from pathlib import Path
from typing import Any


class ParquetImages:
    """Holds one row group at a time, so that memory does not grow with the data set."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: tuple[Path, str] | None = None
        self._rows = range(0)
        self._values: Any = None

    def _load(self, path: Path, column: str, row: int) -> None:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as file:
            sizes = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
            starts = [0, *itertools.accumulate(sizes)]
            group = bisect.bisect(starts, row) - 1
            self._values = file.read_row_group(group, [column])[column]
        self._source, self._rows = (path, column), range(starts[group], starts[group + 1])

    def read(self, path: Path, column: str, row: int) -> bytes | Path:
        with self._lock:
            if self._source != (path, column) or row not in self._rows:
                self._load(path, column, row)
            value = self._values[row - self._rows.start].as_py()
        if isinstance(value, dict):
            if not value.get("bytes") and value.get("path"):
                return path.parent / value["path"]
            value = value.get("bytes")
        return value if isinstance(value, bytes) else b""
