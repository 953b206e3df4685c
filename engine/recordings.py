"""Work that comes up a second time is recorded, and from then on replayed."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from nybble.kernels.backend import CaptureError, Recorder, Recording

Recorded = tuple[tuple[Tensor, ...], Recording]  # the buffers that it reads, and itself


class Recordings:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._has_failed = recorder, False
        self._by_shape: OrderedDict[Hashable, Recorded | None] = OrderedDict()  # None for what was seen once

    def find(self, shape: Hashable) -> Recorded | None:
        if recorded := self._by_shape.get(shape):
            self._by_shape.move_to_end(shape)
        return recorded

    def run(self, shape: Hashable, buffers: tuple[Tensor, ...], work: Callable[[], Any]) -> Any:
        """Work that `find` did not find."""
        if self._has_failed:
            return work()
        if shape not in self._by_shape:
            self._by_shape[shape] = None
            if len(self._by_shape) > self._recorder.most_recordings:
                self._by_shape.popitem(last=False)
            return work()
        try:
            recording = self._recorder.record(work)
        except CaptureError as error:
            warnings.warn(
                f"A step could not be captured as a graph ({error}). Steps that have no graph yet will run eagerly, "
                "which is several times slower. --enforce-eager does so with no warning.",
                stacklevel=2,
            )
            self._has_failed = True
            return work()
        self._by_shape[shape] = buffers, recording
        self._by_shape.move_to_end(shape)
        return recording.result
