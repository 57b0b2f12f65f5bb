"""Downloading an archive. tfds's own downloader has no timeout, and retries for minutes."""

import hashlib
import itertools
from pathlib import Path, PurePosixPath

import requests

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import replacing
from rootleaf.input_pipeline.sources.tfds_catalog import Archive

TIMEOUT_SECONDS = 5, 30  # to connect, and between bytes


def _is_copy(path: Path, archive: Archive) -> bool:
    if not path.is_file() or path.stat().st_size != archive.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == archive.sha256


def _download(url: str, path: Path, size: int) -> None:
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        console.say(f"Downloading {url}")
        with path.open("wb") as file, console.progress("Download", size // 1000, "kB") as advance:
            for chunk in response.iter_content(100_000):
                advance(file.write(chunk) // 1000)


def fetch_archive(archive: Archive, downloads: Path, by_hand: str) -> Path:
    """Return a verified copy in `downloads`. One that is there, under any name, is used."""
    path = downloads / PurePosixPath(archive.url).name
    for earlier in itertools.chain(downloads.glob("*"), downloads.glob("*/*")):
        if _is_copy(earlier, archive):
            return earlier

    def failure(cause: str) -> UserError:
        return UserError(
            f"Could not download {archive.url} ({cause}). Try again, or fetch it another way "
            f"and {by_hand}."
        )

    downloads.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        try:
            _download(archive.url, scratch, archive.size)
        except requests.RequestException as error:
            raise failure(type(error).__name__) from error
        if not _is_copy(scratch, archive):
            raise failure("its checksum is wrong")
    return path


def check_reachable(url: str, manual_folder: Path) -> None:
    """Fail in seconds when offline, before tfds tries a download of its own."""
    try:
        requests.head(url, timeout=TIMEOUT_SECONDS)
    except (requests.ConnectionError, requests.Timeout) as error:
        raise UserError(
            f"Could not reach {url}. Try again, or fetch the data set's files another way "
            f"and put them in {manual_folder}."
        ) from error
