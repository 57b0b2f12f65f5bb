"""The one decoder, and the resize that follows it."""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import PathLike

MAX_PIXELS = 300_000_000

# Pillow knows more, but some of those are programs (EPS) or are not pictures (HDF5).
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000", "TGA")
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]|'RGB', 65535")  # the last is a PPM's
_SHORTEST_DRAFT_SIDE = 512

Encoded = Path | bytes | np.ndarray | Image.Image
ValueRange = tuple[float, ...]


class BadImage(UserError):
    """The content is at fault, so reading the file again will not help."""


@functools.cache
def _set_up_pillow() -> None:
    pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@contextlib.contextmanager
def _opened(stream: IO[bytes]) -> Iterator[Image.Image]:
    _set_up_pillow()
    try:
        with Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"it is {image.width} x {image.height}")
            yield image
    except Image.DecompressionBombError as error:
        raise BadImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels: {error}") from error
    except Image.UnidentifiedImageError as error:
        raise BadImage("not an image, or not in a supported format") from error
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many kinds for damaged data
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the disk or the network failed. EINVAL is a seek to a damaged offset
        raise BadImage(f"damaged: {error}") from error


def is_image(path: Path) -> bool:
    """Whether the file's header is an image's."""
    try:
        with path.open("rb") as stream, _opened(stream):
            return True
    except (BadImage, OSError):
        return False


def _narrow(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    black, white = value_range or (0, 65535)
    scaled = (np.nan_to_num(values.astype(np.float32)) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _to_rgb(image: Image.Image, value_range: ValueRange) -> tuple[Image.Image, int | None]:
    """Return upright RGB on white, and the brightest value if the file has 16 bits."""
    # Pillow keeps only the high byte of 16-bit colour.
    deep_colour = _DEEP_COLOUR.search(str(getattr(image, "tile", ""))) is not None
    image.load()
    with contextlib.suppress(Exception):  # damaged metadata does not make the pixels unusable
        ImageOps.exif_transpose(image, in_place=True)

    peak = None
    if image.mode in ("F", "I") or image.mode.startswith("I;16"):
        values = np.asarray(image)
        low, high = np.nanmin(values), np.nanmax(values)
        if not value_range and (image.mode == "F" or low < 0 or high > 65535):
            raise BadImage(
                f"mode {image.mode} has no agreed range, and this file spans {low:g} to {high:g}; "
                "convert it, or train with --config.preprocess.value_range=BLACK,WHITE"
            )
        grey = _narrow(values, value_range)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image, peak = Image.fromarray(grey), None if value_range else int(high)
    elif deep_colour:
        if value_range and value_range != (0, 65535):
            raise BadImage("16-bit colour is read as 8 bits, too few for a value_range; convert it")
        peak = None if value_range else int(np.asarray(image)[..., :3].max()) * 257

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image if image.mode == "RGB" else image.convert("RGB")), peak


def is_dim(*peaks: int | None) -> bool:
    """Whether 16-bit images with these brightest values all decode nearly black."""
    return max((peak for peak in peaks if peak is not None), default=65535) < 65535 // 8


def read_image(path: PathLike, value_range: ValueRange = ()) -> np.ndarray:
    """Return the upright RGB uint8 array that training sees before resizing.

    `value_range` is black and white for 16-bit and float images.
    """
    try:
        with Path(path).expanduser().open("rb") as stream, _opened(stream) as image:
            rgb, peak = _to_rgb(image, value_range)
            pixels = np.array(rgb)
    except BadImage as error:
        raise BadImage(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if is_dim(peak):
        console.warn(f"{path} has 16 bits but no value over {peak}; pass a value_range.")
    return pixels


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (3, 4))
    if not (shaped and pixels.size and pixels.dtype in (np.uint8, np.uint16)):
        raise BadImage(
            f"an array of {array.dtype} with shape {array.shape}, but an image must be uint8 "
            "from 0 to 255, as [height, width] or [height, width, 3]"
        )
    return Image.fromarray(pixels)


def nearest_pixels(length: int, kept: int, size: int) -> np.ndarray:
    """Return the source pixel under each centre, when the middle `kept` of `length` are used.

    Integers make ties fall alike in every export.
    """
    return ((2 * np.arange(size) + 1) * kept + (length - kept) * size) // (2 * size)


class Decoded(NamedTuple):
    digest: str = ""  # of the file's bytes
    pixels: np.ndarray | None = None
    peak: int | None = None  # the brightest value of a 16-bit image
    problem: str = ""
    pixel_digest: str = ""  # of the upright RGB pixels before resizing, if it was asked for


def digest_of(content: bytes | np.ndarray) -> str:
    data = np.ascontiguousarray(content).data if isinstance(content, np.ndarray) else content
    return hashlib.sha256(data).hexdigest()[:32]


def _copy(image: Image.Image) -> Image.Image:
    try:
        return image.copy()
    except Exception as error:  # Pillow has no one error for an image that is closed
        raise BadImage(
            "a Pillow image that is closed or damaged; call its load() while its file is open"
        ) from error


def rgb_pixels(image: Image.Image) -> np.ndarray:
    """Return what the decoder makes of a Pillow image, before resizing."""
    return np.asarray(_to_rgb(_copy(image), ())[0])


def _pixel_digest(stream: IO[bytes], rgb: Image.Image) -> str:
    """Hash a JPEG at one scale whatever `rgb` has, so that runs of any image_size agree."""
    stream.seek(0)
    with _opened(stream) as image:
        image.draft(None, (_SHORTEST_DRAFT_SIDE,) * 2)
        if image.width * image.height != rgb.width * rgb.height:
            rgb = _to_rgb(image, ())[0]
        return digest_of(rgb.tobytes())


def array_pixel_digest(pixels: np.ndarray) -> str:
    """Return what `Decoded.pixel_digest` is for a file that holds `pixels`."""
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (1,)):
        return digest_of(pixels.repeat(3))
    return digest_of(_to_rgb(_from_array(pixels), ())[0].tobytes())


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The host's half of preprocessing: any image to RGB uint8, stretched or cut to a square."""

    image_size: int
    interpolation: str = "bilinear"
    value_range: ValueRange = ()
    fit: str = "stretch"

    def _resize(self, image: Image.Image) -> np.ndarray:
        size, (width, height) = self.image_size, image.size
        across, down = (min(image.size),) * 2 if self.fit == "crop" else image.size
        if self.interpolation == "bilinear":
            left, top = (width - across) / 2, (height - down) / 2
            box = left, top, left + across, top + down
            return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))
        rows = np.asarray(image).take(nearest_pixels(height, down, size), axis=0)
        return rows.take(nearest_pixels(width, across, size), axis=1)

    def resize_array(self, pixels: np.ndarray) -> np.ndarray:
        return self._resize(_to_rgb(_from_array(pixels), ())[0])

    def _decode(self, encoded: Encoded, hash_pixels: bool) -> Decoded:
        if isinstance(encoded, np.ndarray | Image.Image):
            image = _from_array(encoded) if isinstance(encoded, np.ndarray) else _copy(encoded)
            rgb, peak = _to_rgb(image, self.value_range)
            pixel_digest = digest_of(rgb.tobytes()) if hash_pixels else ""
            digest = digest_of(np.asarray(encoded))
            return Decoded(digest, self._resize(rgb), peak, "", pixel_digest)
        if not isinstance(encoded, Path | bytes):
            raise BadImage(
                f"a {type(encoded).__name__}, but an image must be a Path, encoded bytes, "
                "a Pillow image or a uint8 NumPy array"
            )
        with (
            encoded.open("rb") if isinstance(encoded, Path) else io.BytesIO(encoded) as stream,
            _opened(stream) as image,
        ):
            is_jpeg = image.format in ("JPEG", "MPO")
            is_large_jpeg = is_jpeg and min(image.size) >= 2 * _SHORTEST_DRAFT_SIDE
            if is_large_jpeg and self.interpolation == "bilinear":
                # It decodes several times faster at a fraction of its size.
                image.draft(None, (max(_SHORTEST_DRAFT_SIDE, 2 * self.image_size),) * 2)
            rgb, peak = _to_rgb(image, self.value_range)
            pixel_digest = ""
            if hash_pixels:
                pixel_digest = (
                    _pixel_digest(stream, rgb) if is_large_jpeg else digest_of(rgb.tobytes())
                )
            stream.seek(0)
            return Decoded(digest_of(stream.read()), self._resize(rgb), peak, "", pixel_digest)

    def attempt(self, encoded: Encoded, hash_pixels: bool = False) -> Decoded:
        """Decode, or say what is wrong with the content. A failure to read is an error."""
        try:
            return self._decode(encoded, hash_pixels)
        except BadImage as error:
            return Decoded(problem=str(error))
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"Cannot read {encoded!s:.4096}: {cause}.") from error

    def __call__(self, encoded: Encoded) -> np.ndarray:
        decoded = self.attempt(encoded)
        if decoded.pixels is None:
            raise BadImage(
                f"{encoded if isinstance(encoded, Path) else 'Image'}: {decoded.problem}"
            )
        return decoded.pixels
