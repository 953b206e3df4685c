"""An image as a vision tower takes it. The server's own process does this, so this imports no torch."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nybble.errors import RequestError
from nybble.models.vision.families import Layout, VisionFamily

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

T = TypeVar("T")

MAX_ASPECT_RATIO = 200  # a processor that scales the short side up would make a sliver enormous
MAX_CACHED_BYTES = 2**30
DECODING = threading.Semaphore(2)  # the largest image takes about 1 GB until it has been scaled down


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    key: bytes  # the hash of its pixels, or of its file
    inputs: Mapping[str, np.ndarray]
    layout: Layout
    process_again: Callable[[], ProcessedImage] | None = None  # in place of `inputs`, which are large

    def with_inputs(self) -> ProcessedImage:
        return self.process_again() if self.process_again else self

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


@dataclass(frozen=True)
class VisionInfo:
    """All that a caller in another process needs to put images into a prompt."""

    family: VisionFamily
    processor_name: str  # transformers' class
    processor_settings: dict[str, Any]
    placeholder_id: int
    image_token_id: int  # of the tokens that take the tower's output
    max_images: int  # in a prompt


class ImageCache(Generic[T]):
    """By an image's hash. The least recently used go first, and the newest stays whatever its size."""

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._capacity, self._size_of, self._size = capacity, size_of, 0
        self._entries: OrderedDict[bytes, T] = OrderedDict()
        self._lock = threading.Lock()
        self.num_misses = 0

    def get(self, key: bytes, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            self.num_misses += 1
        entry = make()
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._size += self._size_of(entry)
            while self._size > self._capacity and len(self._entries) > 1:
                self._size -= self._size_of(self._entries.popitem(last=False)[1])
        return entry


class ImageProcessor:
    def __init__(self, info: VisionInfo) -> None:
        self.info = info
        self.cache = ImageCache[ProcessedImage](MAX_CACHED_BYTES, lambda image: image.num_bytes)

    @cached_property
    def inner(self) -> Any:
        return processor_class(self.info.processor_name).from_dict(dict(self.info.processor_settings))

    def process(self, image: Image, param: str) -> ProcessedImage:
        """Of an RGB image. `param` is the field to blame."""
        check_aspect_ratio(*image.size, param)
        digest = sha256(b"%dx%d" % image.size)
        digest.update(image.tobytes())
        key = digest.digest()
        return self.cache.get(key, lambda: self._process(image, key, param))

    def process_file(self, key: bytes, decode: Callable[[], Image], param: str) -> ProcessedImage:
        """`key` is the file's hash, so one that was sent before is not even decoded."""

        def make() -> ProcessedImage:
            with DECODING:
                return self._process(decode(), key, param)

        return self.cache.get(key, make)

    def run(self, image: Image) -> Mapping[str, Any]:
        # Left to guess, it takes an image that is three pixels high for one with its channels first.
        return self.inner([image], return_tensors="np", input_data_format="channels_last")

    def _process(self, image: Image, key: bytes, param: str) -> ProcessedImage:
        family = self.info.family
        try:
            outputs = self.run(image)
            if not family.fits(self.inner, outputs):
                raise ValueError("its vision tower cannot read what the settings of its image processor make of it.")
        except ValueError as error:
            problem = f"This model cannot take an image of {image.width} by {image.height} pixels: {error}"
            raise RequestError(problem, param) from None
        inputs = {
            name: outputs[name].astype(bool) if name.endswith("mask") else outputs[name] for name in family.inputs
        }
        return ProcessedImage(key, inputs, family.lay_out(outputs))


def check_aspect_ratio(width: int, height: int, param: str | None) -> None:
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"An image is {width} by {height} pixels, and one side may be up to {MAX_ASPECT_RATIO} times the other. "
            "Cut it into parts.",
            param,
        )


def processor_class(name: str) -> Any:
    """The kind that works with Pillow, so that an image gives the same pixels with torchvision or without."""
    import transformers

    return getattr(transformers, f"{name.removesuffix('Fast').removesuffix('Pil')}Pil")
