import errno
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import dataset_of, picture, save
from PIL import ExifTags, Image

from rootleaf import UserError, read_image
from rootleaf.input_pipeline import decoding
from rootleaf.input_pipeline.decoding import Decoder

UPRIGHT = picture(0)
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT, 1),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_is_applied_once_and_the_name_is_ignored(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(tmp_path / "a.jpg", STORED[orientation], format=kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), UPRIGHT)
    np.testing.assert_array_equal(Decoder(8)(path), Decoder(8)(UPRIGHT))


def test_phone_photos_and_cmyk(tmp_path):
    flat = np.full((64, 64, 3), (200, 40, 90), np.uint8)
    pillow_heif.from_pillow(Image.fromarray(flat)).save(tmp_path / "a.heic")
    Image.fromarray(flat).convert("CMYK").save(tmp_path / "a.jpg")
    for name in ("a.heic", "a.jpg"):
        np.testing.assert_allclose(read_image(tmp_path / name), flat, atol=4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(tmp_path, mode):
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[[255] * 3, [0] * 3]]


def test_sixteen_bits_are_divided_by_257(tmp_path):
    path = save(tmp_path / "a.png", np.array([[0, 257 * 100, 65535]], np.uint16))
    assert read_image(path)[0, :, 1].tolist() == [0, 100, 255]


@pytest.mark.parametrize("colour", [False, True])
def test_twelve_bit_data_needs_a_range_and_then_fills_it(tmp_path, colour):
    for i in range(6):
        path = tmp_path / "ab"[i % 2] / f"{i}.png"
        path.parent.mkdir(exist_ok=True)
        row = np.repeat([i, 4095], 3 if colour else 1).astype(">u2").tobytes()
        path.write_bytes(png(2, 1, 16, 2 if colour else 0, b"\0" + row))
    with pytest.raises(UserError, match="value_range=0,4095"):
        dataset_of(tmp_path)
    if colour:
        with pytest.raises(UserError, match="convert it"):
            dataset_of(tmp_path, preprocess={"value_range": (0, 4095)})
        return
    pixels = dataset_of(tmp_path, preprocess={"value_range": (0, 4095)}).read(np.arange(6))
    assert pixels.min() == 0
    assert pixels.max() == 255


def test_other_sixteen_bit_forms_report_their_peak():
    grey_and_alpha = png(1, 1, 16, 4, b"\0" + struct.pack(">2H", 4000, 65535))
    for content in grey_and_alpha, b"P6 1 1 65535\n" + struct.pack(">3H", 4000, 4000, 4000):
        assert Decoder(4, "bilinear").attempt(content).peak == pytest.approx(4000, abs=257)


def test_an_impossible_offset_is_damage_and_not_a_disk_fault(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(b"II+\0\x08\0\0\0" + struct.pack("<Q", 2**62))
    assert "damaged" in Decoder(4, "bilinear").attempt(path).problem


def test_floats_need_a_range(tmp_path):
    path = save(tmp_path / "a.tif", np.array([[-1, 1, 3]], np.float32))
    with pytest.raises(UserError, match=r"a\.tif: mode F"):
        read_image(path)
    assert read_image(path, (-1, 1))[0, :, 0].tolist() == [0, 255, 255]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_321, 100_000])
def test_a_huge_image_is_judged_by_its_header(side):
    problem = Decoder(8).attempt(png(side, side, 1, 0, b"")).problem
    assert "over the limit of 300 megapixels" in problem


def test_damage_is_a_problem_but_a_failing_disk_is_an_error(tmp_path, monkeypatch):
    whole = save(tmp_path / "a.jpg", picture(0, shape=(64, 64))).read_bytes()
    assert "truncated" in Decoder(8).attempt(whole[:-200]).problem
    assert "not an image" in Decoder(8).attempt(b"%!PS-Adobe-3.0 EPSF-3.0\n").problem

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 100:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    monkeypatch.setattr(type(tmp_path), "open", lambda *_: Failing(whole))
    with pytest.raises(UserError, match=r"Cannot read .*Input/output"):
        Decoder(8).attempt(tmp_path / "a.jpg")


def test_a_large_jpeg_decodes_to_nearly_the_same_pixels_at_a_fraction_of_its_size(tmp_path):
    Image.fromarray(picture(0)).resize((2400, 2100)).save(tmp_path / "a.jpg")
    full = Decoder(32)(read_image(tmp_path / "a.jpg")).astype(int)
    assert np.abs(Decoder(32)(tmp_path / "a.jpg") - full).max() <= 2


def test_a_closed_image_or_another_type_is_explained(tmp_path):
    with Image.open(save(tmp_path / "a.png", UPRIGHT)) as unloaded:
        pass
    closed = Image.fromarray(UPRIGHT)
    closed.close()
    for image, message in (unloaded, "closed"), (closed, "closed"), ([[0]], "a list, but"):
        with pytest.raises(UserError, match=message):
            Decoder(8)(image)


def test_a_large_jpegs_pixel_digest_is_the_same_at_any_size_and_with_any_tag(tmp_path):
    image = Image.fromarray(picture(0)).resize((1100, 1030))
    image.save(tmp_path / "a.jpg")
    image.save(tmp_path / "b.jpg", comment="mine")
    image.transpose(Image.Transpose.ROTATE_180).save(tmp_path / "c.jpg")
    decoders = Decoder(8), Decoder(8, "nearest"), Decoder(300)
    a, b, c = (
        {decoder.attempt(tmp_path / f"{name}.jpg", True).pixel_digest for decoder in decoders}
        for name in "abc"
    )
    assert len(a) == 1
    assert a == b != c


def test_decoding_leaves_the_warnings_filters_alone(tmp_path):
    code = (
        "import sys, warnings; from rootleaf import read_image; before = warnings.filters[:]; "
        "read_image(sys.argv[1]); sys.exit(warnings.filters != before)"
    )
    subprocess.run([sys.executable, "-c", code, save(tmp_path / "a.png", UPRIGHT)], check=True)


def test_nearest_resizing_is_pillows():
    expected = Image.fromarray(UPRIGHT).resize((32, 32), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(decoding.Decoder(32, "nearest")(UPRIGHT), expected)
