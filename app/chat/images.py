"""An image file, as the upright RGB image that a viewer would show."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar

from nybble.errors import RequestError
from nybble.models.vision.processing import check_aspect_ratio

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 64 * 2**20
MAX_PIXELS = 2**26  # that are decoded. A larger JPEG is decoded at half its width and height
MAX_JPEG_PIXELS = 4 * MAX_PIXELS
MAX_TOTAL_PIXELS = 2**30  # in a prompt
# Pillow reads many more, some of them by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"
# What people send as an image, by its first bytes.
OTHER_FILES = {
    "an HEIC photo": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.{0,40}avi[fs]))",
    "a PDF": rb"%PDF",
    "an EPS drawing": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a web page": rb"(?i)\s*<(!doctype )?html",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<.*)?<svg",
    "a JPEG XL image": rb"\xff\x0a|....JXL ",
    "a video": rb"....ftyp(isom|mp4|qt)|\x1aE\xdf\xa3",
    "empty": rb"\Z",
}
SNIFFED_BYTES = 1024
PACKED_METADATA = (b"zTXt", b"iTXt", b"iCCP")  # a PNG file's chunks that Pillow refuses if they unpack to over 1 MiB
T = TypeVar("T")


class ImageFile:
    """Checked against the limits by its header, and not yet decoded. Errors call it `name`, and blame `param`."""

    def __init__(self, data: bytes, name: str, param: str | None = None) -> None:
        self.data, self._name, self._param = data, name, param
        if len(data) > MAX_IMAGE_BYTES:
            raise too_many_bytes(name, param)
        self.format = self._find_format()
        (width, height), has_pages = self._read(lambda file: (file.size, self.format == "TIFF" and file.is_animated))
        self._check_size(width, height)
        if has_pages:
            raise RequestError(f"{name} is a TIFF file of several pages. Send each page as an image.", param)
        self.num_pixels = width * height

    @cached_property
    def key(self) -> bytes:
        return sha256(b"file" + sha256(self.data).digest()).digest()  # unlike any hash of pixels

    def decode(self) -> Image:
        """Of an animation the first frame, and of an MPO file the main picture."""
        return as_shown(self._read(self._loaded), self._name, self._param)

    def _loaded(self, image: Image) -> Image:
        if self.num_pixels > MAX_PIXELS:
            image.draft(None, (image.width // 2, image.height // 2))
        image.load()
        return image

    def _find_format(self) -> str:
        import PIL.Image

        start = self.data[:SNIFFED_BYTES]
        for kind, pattern in OTHER_FILES.items():
            if re.match(pattern, start, re.DOTALL):
                raise RequestError(f"{self._name} is {kind}. Send a {FORMAT_NAMES} image.", self._param)
        PIL.Image.init()
        for name in FORMATS:
            _, accepts = PIL.Image.OPEN.get(name, (None, None))
            if accepts and accepts(start) is True:
                return name
        raise RequestError(f"{self._name} is not a {FORMAT_NAMES} file.", self._param)

    def _open(self, data: bytes) -> Any:
        """Not by `Image.open`, whose limit on pixels is below a phone's photo, and is set for the whole process."""
        import PIL.Image

        return PIL.Image.OPEN[self.format][0](io.BytesIO(data), "")

    def _check_size(self, width: int, height: int) -> None:
        limit = MAX_JPEG_PIXELS if self.format == "JPEG" else MAX_PIXELS
        if width * height > limit:
            raise RequestError(
                f"{self._name} is {width:,} by {height:,} pixels, and a {self.format} image may have {limit:,} pixels. "
                "Scale it down.",
                self._param,
            )
        check_aspect_ratio(width, height, self._param)

    def _read(self, read: Callable[[Any], T]) -> T:
        try:
            try:
                return read(self._open(self.data))
            except ValueError:
                if self.format != "PNG":
                    raise
            return read(self._open(_without_packed_metadata(self.data)))
        except Exception as error:  # each of Pillow's readers has errors of its own
            reason = str(error).rstrip(".")[:200]
            raise RequestError(
                f"{self._name} is a {self.format} file that is truncated or damaged ({reason}). Send the whole file.",
                self._param,
            ) from None


def _without_packed_metadata(png: bytes) -> bytes:
    """Photoshop's history of a document can take megabytes."""
    start, kept = 8, bytearray(png[:8])
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])  # a chunk's length, type, data and checksum
        if png[start + 4 : start + 8] not in PACKED_METADATA:
            kept += png[start:end]
        start = end
    return bytes(kept)


def too_many_bytes(name: str, param: str | None) -> RequestError:
    return RequestError(f"{name} is larger than {MAX_IMAGE_BYTES >> 20} MiB. Scale it down, or send a JPEG.", param)


def as_shown(image: Image, name: str, param: str | None) -> Image:
    """Upright, in RGB, and on white. It may change `image`."""
    import PIL.Image
    from PIL import ImageOps

    with suppress(Exception):  # as in a viewer, a damaged EXIF block costs only its own tags
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("F", "LAB"):
        raise RequestError(f"{name} has floating-point or Lab pixels. Save it in RGB, with 8 or 16 bits.", param)
    if image.mode.startswith("I"):
        image = _in_8_bits(image, name, param)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    shown = PIL.Image.new("RGB", image.size, "white")
    shown.paste(image, mask=image)
    return shown


def _in_8_bits(image: Image, name: str, param: str | None) -> Image:
    """Pillow's own conversion makes all but the darkest of 16-bit greys white."""
    import numpy as np
    import PIL.Image

    greys = np.asarray(image)
    if greys.min(initial=0) < 0 or greys.max(initial=0) >= 2**16:
        raise RequestError(f"{name} has signed or 32-bit pixels. Save it with 8 or 16 bits.", param)
    scaled = (greys >> 8).astype(np.uint8)
    if "transparency" in image.info:
        scaled[greys == image.info["transparency"]] = 255
    return PIL.Image.fromarray(scaled)
