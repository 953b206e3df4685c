"""Runs the vision tower on the images that a step reaches, and keeps its output for later steps and requests."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from nybble.engine.forward import RunModel
from nybble.engine.images import ImageRun
from nybble.engine.plan import Chunk
from nybble.kernels.memory import upload
from nybble.kernels.threads import torch_threads
from nybble.models.vision.merging import ImageMerger, ImageTokens
from nybble.models.vision.processing import ImageCache, ProcessedImage
from nybble.models.vision.tower import Tower


class ImageEncoder:
    def __init__(self, tower: Tower, merger: ImageMerger, num_cached_tokens: int, threads: int) -> None:
        self._tower, self._merger, self._threads = tower, merger, threads
        self.cache = ImageCache[Tensor](num_cached_tokens, len)
        self.on_progress: Callable[[], object] = lambda: None

    def prepare(self, chunks: Sequence[Chunk]) -> RunModel | None:
        """Moves each chunk's positions past its images. If the step has an image's tokens, gives what runs it."""
        for chunk in chunks:
            if images := chunk.sequence.request.images:
                chunk.rope_offset += images.shift(chunk.start)
        if not any(map(_runs_of, chunks)):
            return None
        rows, features = list[Tensor](), list[Tensor]()
        first_rows = accumulate([len(chunk.token_ids) for chunk in chunks], initial=0)
        for chunk, first_row in zip(chunks, first_rows, strict=False):
            for run in _runs_of(chunk):
                inside = _overlap(run, chunk)
                rows.append(torch.arange(inside.start, inside.stop) + first_row)
                first = run.first_feature + chunk.start + inside.start - run.start
                encoded = self.cache.get(run.image.key, partial(self._encode, run.image))
                # A view would keep all of an image's output, even once the cache has dropped it.
                features.append(encoded[first : first + len(rows[-1])].clone())
        family, device = self._tower.family, self._tower.device
        tokens = ImageTokens(
            upload(torch.cat(rows), device),
            torch.cat(features),
            upload(torch.cat([*map(_three_part_positions, chunks)]), device) if family.rope_sections else None,
            upload(torch.cat([*map(_visible_ends, chunks)]), device) if family.two_way_layers else None,
        )
        return partial(self._merger.run, tokens)

    @property
    def two_way_step(self) -> RunModel | None:
        """With no image, for start-up: such attention has kernels of its own."""
        if not self._tower.family.two_way_layers:
            return None
        return partial(self._merger.run_two_way, torch.empty(0, dtype=torch.int32, device=self._tower.device))

    def _encode(self, image: ProcessedImage) -> Tensor:
        with torch_threads(self._threads), ExitStack() as hooks:
            for module in self._tower.model.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(self._report_progress))
            return self._tower.encode(image.with_inputs())

    def _report_progress(self, *_: object) -> None:
        self.on_progress()


def _runs_of(chunk: Chunk) -> Sequence[ImageRun]:
    images = chunk.sequence.request.images
    return images.within(chunk.start, chunk.end) if images else ()


def _overlap(run: ImageRun, chunk: Chunk) -> slice:
    """Counted from the chunk's start."""
    return slice(max(run.start, chunk.start) - chunk.start, min(run.end, chunk.end) - chunk.start)


def _three_part_positions(chunk: Chunk) -> Tensor:
    """An image's tokens count rows and columns from its first position. The three parts of any other are equal."""
    indexes = torch.arange(chunk.start, chunk.start + len(chunk.token_ids))
    positions = (indexes + chunk.rope_offset)[:, None].repeat(1, 3)
    images = chunk.sequence.request.images
    for run in _runs_of(chunk):
        assert images and run.image.layout.grid
        inside, num_columns = _overlap(run, chunk), run.image.layout.grid[1]
        cells = indexes[inside] - run.start
        offsets = torch.stack([torch.zeros_like(cells), cells // num_columns, cells % num_columns], 1)
        positions[inside] = run.start + images.shift(run.start) + offsets
        positions[inside.stop :] = indexes[inside.stop :, None] + images.shift(run.end)
    return positions


def _visible_ends(chunk: Chunk) -> Tensor:
    ends = torch.arange(1, len(chunk.token_ids) + 1, dtype=torch.int32) + chunk.start
    for run in _runs_of(chunk):
        ends[_overlap(run, chunk)] = run.end
    return ends
