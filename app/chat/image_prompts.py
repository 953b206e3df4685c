"""Carries a chat's images through its template and its tokenizer.

Each image becomes a word of its message, so whatever rearranges a conversation's text takes the image along.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from nybble.app.chat.images import MAX_TOTAL_PIXELS, ImageFile
from nybble.engine.images import ImagePrompt, ImageRun, PromptImages
from nybble.engine.limits import NO_TOWER, EngineInfo, takes_only_text
from nybble.errors import RequestError
from nybble.models.cancellation import check_cancelled
from nybble.models.tokenization.messages import IMAGE_MARK, image_mark
from nybble.models.vision.processing import ImageProcessor, ProcessedImage

if TYPE_CHECKING:
    from PIL.Image import Image

MESSAGES = "messages"
TOO_LONG = "context_length_exceeded"  # whoever leaves out old messages then does so
PromptImage: TypeAlias = "Image | ImageFile"  # a PIL image is in RGB
Encode = Callable[[str], list[int]]


def take_images(messages: Any) -> tuple[Any, list[PromptImage]]:
    """The messages with a mark for each part {"type": "image", "image": …}, and the images. It judges nothing else."""
    images: list[Any] = []

    def marked(part: object) -> object:
        if not (isinstance(part, Mapping) and part.get("type") == "image"):
            return part
        images.append(part.get("image"))
        return {"type": "text", "text": image_mark(len(images) - 1)}

    def with_marks(message: Any) -> object:
        has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list)
        return {**message, "content": [*map(marked, message["content"])]} if has_parts else message

    return [*map(with_marks, messages)] if isinstance(messages, list | tuple) else messages, images


class ImagePrompts:
    """One for each model, since it keeps the images that it has processed. With no `info`, it refuses them all."""

    def __init__(self, info: EngineInfo | None = None, is_engine_here: bool = False) -> None:
        """For an engine in this process, prompts hold no processed pixels: a long list would fill the memory."""
        self._info, self._is_engine_here = info, is_engine_here
        self._processor = ImageProcessor(info.vision) if info and info.vision else None

    @property
    def processor(self) -> ImageProcessor:
        assert self._processor, "`check` comes first"
        return self._processor

    def check_count(self, num_images: int, param: str = MESSAGES) -> None:
        """Refuses any image for a model that cannot see, and too many for one that can. It needs none decoded."""
        if num_images and self._processor is None:
            raise takes_only_text(self._info.why_blind if self._info else NO_TOWER, param)
        if num_images and num_images > (limit := self.processor.info.max_images):
            problem = f"A prompt may have {limit:,} images (--limit-mm-per-prompt), and this one has {num_images:,}."
            raise RequestError(problem, param, TOO_LONG)

    def check(self, images: Sequence[object], param: str = MESSAGES) -> None:
        self.check_count(len(images), param)
        for image in images:
            from PIL import Image

            if not (isinstance(image, ImageFile) or (isinstance(image, Image.Image) and image.mode == "RGB")):
                raise RequestError(f"An image must be a PIL image in RGB, not {image!r:.100}.", param)
        num_pixels = sum(image.num_pixels for image in images if isinstance(image, ImageFile))
        if num_pixels > MAX_TOTAL_PIXELS:
            problem = f"A prompt's images may have {MAX_TOTAL_PIXELS:,} pixels together, and these have {num_pixels:,}."
            raise RequestError(f"{problem} Send fewer or smaller ones.", param, TOO_LONG)

    def from_chat(
        self, render: Callable[[bool], str], images: Sequence[PromptImage], encode: Encode, start_ids: list[int]
    ) -> tuple[str, ImagePrompt]:
        """The chat's text, with a placeholder for each image, and its prompt.

        `render` is told whether the template is given images as parts, to write in its own way, or as their marks.
        """
        family, text = self.processor.info.family, render(False)
        order = [int(index) for index in IMAGE_MARK.findall(text)]
        if sorted(order) != list(range(len(images))):
            raise RequestError("This model's chat template leaves out a message that has an image.", MESSAGES)
        with suppress(RequestError):  # a template that was written for text may refuse an image, or drop it
            own = IMAGE_MARK.sub(lambda _: family.written, render(True))
            text = own if own.count(family.placeholder) == len(images) else text
        text = IMAGE_MARK.sub(lambda _: family.written, text)

        def encode_with_start(expanded: str) -> list[int]:
            token_ids = encode(expanded)  # LLaVA's template leaves the BOS to its processor
            return token_ids if token_ids[: len(start_ids)] == start_ids else start_ids + token_ids

        return text, self.from_text(text, [images[index] for index in order], encode_with_start, MESSAGES)

    def from_text(self, text: str, images: Sequence[PromptImage], encode: Encode, param: str) -> ImagePrompt:
        """`text` has one placeholder for each image. What is put around one may join the words beside it."""
        first, *others = text.split(self.processor.info.family.placeholder)
        self._check_placeholders(len(others), len(images), param)
        processed = self._process(images, param)
        text = first + "".join(image.layout.text + after for image, after in zip(processed, others, strict=True))
        return self._with_runs(encode(text), processed, param)

    def from_token_ids(
        self, token_ids: list[int], images: Sequence[PromptImage], encode: Encode, param: str
    ) -> ImagePrompt:
        placeholder_id = self.processor.info.placeholder_id
        self._check_placeholders(token_ids.count(placeholder_id), len(images), param)
        processed = self._process(images, param)
        layouts, expanded = (image.layout for image in processed), list[int]()
        for token_id in token_ids:
            expanded += encode(next(layouts).text) if token_id == placeholder_id else [token_id]
        return self._with_runs(expanded, processed, param)

    def _check_placeholders(self, count: int, expected: int, param: str) -> None:
        if count != expected:
            raise RequestError(
                f"The prompt needs one {self.processor.info.family.placeholder} for each image: it has {count:,}, "
                f"and needs {expected:,}.",
                param,
            )

    def _process(self, images: Sequence[PromptImage], param: str) -> list[ProcessedImage]:
        assert self._info
        processed, num_tokens, context = list[ProcessedImage](), 0, self._info.limits.max_model_len
        for image in images:
            check_cancelled()
            if isinstance(image, ImageFile):
                process = partial(self.processor.process_file, image.key, image.decode, param)
            else:
                process = partial(self.processor.process, image, param)
            made = process()
            processed.append(ProcessedImage(made.key, {}, made.layout, process) if self._is_engine_here else made)
            num_tokens += sum(made.layout.run_lengths)
            if num_tokens > context:
                raise RequestError(
                    f"This model's maximum context length is {context} tokens, and the prompt's images take at least "
                    f"{num_tokens}. Send fewer or smaller ones, or have them scaled down by --mm-processor-kwargs.",
                    param,
                    TOO_LONG,
                )
        return processed

    def _with_runs(self, token_ids: list[int], images: Sequence[ProcessedImage], param: str) -> ImagePrompt:
        """Each placeholder gives way to a run of image tokens."""
        info = self.processor.info
        waiting = [
            (image, sum(image.layout.run_lengths[:index]), length)
            for image in images
            for index, length in enumerate(image.layout.run_lengths)
        ]
        self._check_placeholders(token_ids.count(info.placeholder_id), len(waiting), param)
        expanded, runs = list[int](), list[ImageRun]()
        for token_id in token_ids:
            if token_id != info.placeholder_id or info.family.keeps_placeholder:
                expanded.append(token_id)
            if token_id == info.placeholder_id:
                image, first_feature, length = waiting[len(runs)]
                runs.append(ImageRun(len(expanded), len(expanded) + length, image, first_feature))
                expanded += [info.image_token_id] * length
        return ImagePrompt(expanded, PromptImages(runs, is_two_way=info.family.two_way_layers is not None))


NO_IMAGES = ImagePrompts()
