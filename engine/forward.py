"""A model's forward pass. A shape of step that comes up again is recorded, and from then on replayed."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nybble.engine.batches import Run, Shape, lay_out, view_batch
from nybble.kernels.backend import Recorder, Recording
from nybble.kernels.memory import allocate
from nybble.models.decoder import Decoder

MOST_SHAPES = 256


class Forward:
    def __init__(self, model: Decoder, block_size: int, enforce_eager: bool) -> None:
        self.model, self._block_size, self.num_replays = model, block_size, 0
        self._recorder = model.backend if isinstance(model.backend, Recorder) and not enforce_eager else None
        # Each recording with the buffer that it reads its batch from, or None for a shape that was seen once.
        self._shapes: OrderedDict[Shape, tuple[Tensor, Recording] | None] = OrderedDict()
        self._logits = torch.empty(0)

    def __call__(self, runs: Sequence[Run]) -> tuple[Tensor, list[int]]:
        """The hidden states, which last until the next pass, and the row at which each run starts in them."""
        shape, integers, first_rows = lay_out(runs, self._block_size)
        if self._recorder is None or shape.num_tokens > self._recorder.most_recorded_tokens:
            return self.model(view_batch(shape, integers.to(self.model.backend.device))), first_rows
        is_new = shape not in self._shapes
        recorded = self._shapes.setdefault(shape)
        self._shapes.move_to_end(shape)
        if recorded:
            recorded[0].copy_(integers)
            self.num_replays += 1
            return recorded[1].replay(), first_rows
        buffer = integers.to(self.model.backend.device)
        step = partial(self.model, view_batch(shape, buffer))
        if is_new:
            if len(self._shapes) > MOST_SHAPES:
                self._shapes.popitem(last=False)
            return step(), first_rows
        self._shapes[shape] = buffer, (recording := self._recorder.record(step))
        return recording.result, first_rows

    def logits(self, hidden: Tensor) -> Tensor:
        """They last until the next call. Freed each time, they would leave holes in the heap that add up."""
        if len(self._logits) < len(hidden):
            shape = len(hidden), self.model.config.vocab_size
            self._logits = allocate(shape, torch.float32, self.model.backend.device)
        return self.model.logits(hidden, self._logits[: len(hidden)])
