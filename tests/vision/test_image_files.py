"""Image files as people send them. What a viewer would show is worked out with numpy."""

import base64
import io
import struct
import zlib
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from nybble import RequestError
from nybble.app.chat import images
from nybble.app.chat.image_parts import read_images
from nybble.app.chat.images import ImageFile
from nybble.engine.options import EngineOptions
from tests.vision.tiny import picture

PIXELS = np.asarray(picture(0))
GREYS = PIXELS[..., 0]
# What a camera stores under each of EXIF's orientations, for a picture that is upright.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}
EXACTLY = {"WEBP": {"lossless": True}, "JPEG": {"quality": 100, "subsampling": 0}, "AVIF": {"quality": 100}}
EXACTLY["MPO"], EXACTLY["AVIF"]["subsampling"] = EXACTLY["JPEG"], "4:4:4"


def saved(image, kind="PNG", **settings):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **EXACTLY.get(kind, {}), **settings)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def read(given, **options):
    counting = SimpleNamespace(check_count=lambda *_: None)
    return read_images([given], counting, EngineOptions(**options), "messages")[0]


def assert_shows(given, expected, tolerance=0):
    image = read(given)
    shown = np.asarray(image.decode() if isinstance(image, ImageFile) else image)
    expected = expected if expected.ndim == 3 else np.dstack([expected] * 3)
    assert shown.shape == expected.shape and np.abs(shown - expected.astype(float)).max() <= tolerance


def png_header(width, height):
    """With no pixels, so whatever refuses it for its size has decoded nothing."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    packed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


def jpeg_header(width, height):
    data = saved(PIXELS, "JPEG")
    start = data.index(b"\xff\xc0") + 5
    return data[:start] + struct.pack(">2H", height, width) + data[start + 4 :]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_comes_out_upright(kind):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(stored.copy(), kind, exif=exif)
        opened = Image.open(io.BytesIO(data))
        for given in (data, opened, opened):  # twice, since the caller's image must stay as it is
            assert_shows(given, PIXELS, 6 * (kind in ("JPEG", "AVIF")))


def test_a_damaged_exif_block_does_no_harm():
    assert_shows(saved(PIXELS, exif=b"Exif\0\0nonsense"), PIXELS)


def test_what_is_transparent_lies_on_white():
    alpha = np.asarray(picture(1))[..., :1]
    on_white = PIXELS * (alpha / 255) + (255 - alpha)
    for kind in ("PNG", "WEBP", "TIFF"):
        assert_shows(saved(np.dstack([PIXELS, alpha]), kind), on_white, 1)
    assert_shows(Image.fromarray(np.dstack([PIXELS, alpha])), on_white, 1)
    assert_shows(saved(np.dstack([GREYS, alpha])), on_white[..., 0], 1)
    clear = int(GREYS[0, 0])
    keyed = np.where(clear == GREYS, 255, GREYS)
    paletted = Image.fromarray(GREYS).convert("P")
    assert_shows(saved(GREYS, transparency=clear), keyed)
    assert_shows(saved(GREYS.astype(np.uint16) * 257, transparency=clear * 257), keyed)
    assert_shows(saved(paletted, transparency=clear), keyed)
    assert_shows(saved(paletted, "GIF", transparency=clear), keyed)
    assert_shows(saved(paletted, transparency=bytes(range(256))), GREYS * (GREYS / 255) + (255 - GREYS), 1)
    is_clear = (PIXELS[0, 0] == PIXELS).all(-1, keepdims=True)
    assert_shows(saved(PIXELS, transparency=tuple(PIXELS[0, 0].tolist())), np.where(is_clear, 255, PIXELS))


def test_a_png_file_may_have_megabytes_of_metadata():
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", "a" * 2**21, zip=True)
    data = saved(PIXELS, pnginfo=texts)
    start, end = data.index(b"iTXt") - 4, data.index(b"IDAT") - 4
    after_pixels = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    for file in (data, after_pixels, saved(PIXELS, icc_profile=bytes(2**21))):
        assert np.array_equal(read(file).decode(), PIXELS)


def test_other_modes_and_formats():
    assert_shows(saved(GREYS), GREYS)
    assert_shows(saved(GREYS > 127), (GREYS > 127) * 255)
    assert_shows(saved(PIXELS, "BMP"), PIXELS)
    for kind, order in (("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")):
        assert_shows(saved((GREYS.astype(np.uint16) * 257).astype(order), kind), GREYS)
    inks = Image.frombytes("CMYK", (40, 24), np.dstack([255 - PIXELS, 0 * GREYS]).tobytes())
    assert_shows(saved(inks, "JPEG"), PIXELS, 6)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_is_shown(kind):
    data = saved(GREYS, kind, save_all=True, append_images=[Image.fromarray(255 - GREYS)])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert_shows(data, GREYS, 6 * (kind == "MPO"))


def test_base64_as_people_send_it():
    data = saved(PIXELS) + b"\0" * ((1 - len(saved(PIXELS))) % 3)
    plain, lines = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    assert plain.endswith("==") and "+" in plain and "/" in plain
    bodies = [plain, lines, lines.replace("\n", "\r\n"), f" {plain}\n", plain.rstrip("="), quote(plain, safe="")]
    heads = ["", "data:image/jpeg;base64,", "data:;base64,", " DATA:image/png;charset=utf-8;BASE64,"]
    for body in [*bodies, base64.urlsafe_b64encode(data).decode()]:
        for head in [*heads, "data:application/octet-stream;base64,data:image/png;base64,"]:
            assert read(head + body).data == data


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is an HEIC photo. Send a JPEG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "is an HEIC photo"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "is an SVG drawing"),
        ("data:image/svg+xml;utf8,<svg/>", r"image/svg\+xml;utf8', not in base64"),
        (saved(PIXELS, "PDF"), "is a PDF"),
        (saved(PIXELS, "EPS"), "is an EPS drawing"),
        (saved(PIXELS, "PCX"), "is not a JPEG, PNG"),
        (b"<!DOCTYPE html><svg>", "is a web page"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,b'AAAA'", "base64 that is truncated or damaged"),
        ("./photo.png", "no path is opened"),
        (None, "file_id"),
        (PIXELS, "or a PIL image, not of type ndarray"),
        (saved(PIXELS, "TIFF", save_all=True, append_images=[picture(1)]), "several pages"),
        (saved(GREYS.astype(np.float32), "TIFF"), "floating-point"),
        (saved(GREYS.astype(np.int32) << 16, "TIFF"), "32-bit"),
        (png_header(8193, 8192), "8,193 by 8,192 pixels, and a PNG image may have 67,108,864"),
        (jpeg_header(16385, 16384), "a JPEG image may have 268,435,456"),
        (png_header(201, 1), "201 by 1 pixels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(given, message):
    with pytest.raises(RequestError, match=message):
        read(given).decode()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_truncated_file_is_refused(kind):
    data = saved(PIXELS, kind)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match=f"{kind} file that is truncated"):
            read(data[:length]).decode()


@pytest.mark.filterwarnings("error")
def test_phones_photos_are_within_the_limits():
    for data in (png_header(8160, 6120), jpeg_header(9248, 6936), jpeg_header(16320, 12240)):
        assert read(data + bytes(25 * 10**6)).num_pixels > 48 * 10**6
    with pytest.raises(RequestError, match="larger than 64 MiB"):
        read(bytes(64 * 2**20 + 1))


def test_only_a_jpeg_past_the_limit_is_decoded_at_half_its_size(monkeypatch):
    data = saved(GREYS.repeat(2, 0).repeat(2, 1), "JPEG")
    monkeypatch.setattr(images, "MAX_PIXELS", 4 * GREYS.size)
    assert read(data).decode().size == (80, 48)
    monkeypatch.setattr(images, "MAX_PIXELS", 4 * GREYS.size - 1)
    assert_shows(data, GREYS, 3)
