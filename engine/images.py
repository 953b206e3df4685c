"""Where a prompt's images are, and what follows from that for its blocks, its chunks and its positions."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nybble.models.vision.processing import ProcessedImage

START, END = attrgetter("start"), attrgetter("end")


class ImageRun(NamedTuple):
    """Neighbouring tokens whose embeddings are an image's: all of it, a tile, or a row."""

    start: int
    end: int
    image: ProcessedImage
    first_feature: int  # its place in the tower's output


class PromptImages:
    def __init__(self, runs: Sequence[ImageRun], is_two_way: bool) -> None:
        """With `is_two_way`, each token of a run attends to all of that run."""
        self.runs, self.is_two_way = runs, is_two_way
        # With three-part positions an image takes as many as its longer side, and all that follows moves up.
        self._shifts = [0]
        for run in runs:
            grid = run.image.layout.grid
            self._shifts.append(self._shifts[-1] + (max(grid) - (run.end - run.start) if grid else 0))

    def within(self, start: int, end: int) -> Sequence[ImageRun]:
        """The runs that have a token there."""
        return self.runs[bisect_right(self.runs, start, key=END) : bisect_left(self.runs, end, key=START)]

    def key(self, start: int, end: int) -> bytes:
        """What a block's key must cover beside its tokens, which are the same for any image."""
        return b"".join(b"%d:%s" % (run.start, run.image.key) for run in self.within(start, end))

    def chunk_end(self, end: int) -> int:
        """A two-way run cannot be cut short. A chunk may start within one, after blocks that saw all of it."""
        cut = self.within(end, end) if self.is_two_way else ()
        return cut[0].start if cut else end

    def shift(self, index: int) -> int:
        """The position of this token, less its index. Within a run it is that of the run's first token."""
        return self._shifts[bisect_right(self.runs, index, key=END)]


class ImagePrompt(list[int]):
    """A prompt's token ids, with the images that some of them stand for."""

    def __init__(self, token_ids: Iterable[int], images: PromptImages) -> None:
        super().__init__(token_ids)
        self.images = images
