"""A model's forward pass. A shape of step that comes up again is recorded, and from then on replayed."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nybble.engine.batches import LONGEST_DECODED_RUN, Run, Shape, lay_out, lay_out_padded, view_batch
from nybble.engine.sizing import rows_per_slice
from nybble.kernels.backend import CaptureError, Recorder, Recording
from nybble.kernels.memory import allocate, pinned, upload
from nybble.models.decoder import Decoder


class Forward:
    def __init__(self, model: Decoder, block_size: int, enforce_eager: bool) -> None:
        self.model, self._block_size, self.num_replays = model, block_size, 0
        recorder = model.backend if isinstance(model.backend, Recorder) else None
        # Eager steps are padded too, so that they give the same bits.
        self.most_padded_tokens = recorder.most_recorded_tokens if recorder and recorder.pads_steps else 0
        self.recorder = None if enforce_eager else recorder
        # Each recording with the buffer that it reads its batch from, or None for a shape that was seen once.
        self._shapes: OrderedDict[Shape, tuple[Tensor, Recording] | None] = OrderedDict()
        vocab_size, device = model.config.vocab_size, model.backend.device
        self._logits = allocate((rows_per_slice(vocab_size, device), vocab_size), torch.float32, device)

    def __call__(self, runs: Sequence[Run], chosen: Tensor | None = None) -> tuple[Tensor, list[int]]:
        """The hidden states, which last until the next pass, and the row at which each run starts in them.

        With `chosen`, tokens that the host has yet to see, the runs hold indices into it in place of tokens.
        """
        sizes = [len(run.token_ids) for run in runs]
        is_padded = max(sizes) <= LONGEST_DECODED_RUN and sum(sizes) <= self.most_padded_tokens
        shape, integers, first_rows = (lay_out_padded if is_padded else lay_out)(runs, self._block_size)
        device, recorded = self.model.backend.device, self._shapes.get(shape)
        if recorded:
            buffer = recorded[0].copy_(pinned(integers, device), non_blocking=True)
        else:
            buffer = upload(integers, device)
        if chosen is not None:
            token_ids = buffer[: shape.num_tokens]
            token_ids.copy_(chosen.index_select(0, token_ids))
        if recorded:
            self._shapes.move_to_end(shape)
            self.num_replays += 1
            return recorded[1].replay(), first_rows
        return self._run(shape, buffer, is_padded), first_rows

    def logits(self, hidden: Tensor) -> Tensor:
        """Of one slice of rows. They last until the next call: freed each time, they would leave holes that add up."""
        return self.model.logits(hidden, self._logits[: len(hidden)])

    def _run(self, shape: Shape, buffer: Tensor, is_padded: bool) -> Tensor:
        step, recorder = partial(self.model, view_batch(shape, buffer)), self.recorder
        if not recorder or shape.num_tokens > recorder.most_recorded_tokens or is_padded != recorder.pads_steps:
            return step()
        if shape not in self._shapes:
            self._shapes[shape] = None
            if len(self._shapes) > recorder.most_recordings:
                self._shapes.popitem(last=False)
            return step()
        try:
            recording = recorder.record(step)
        except CaptureError as error:
            warnings.warn(
                f"A step could not be captured as a graph ({error}). Steps that have no graph yet will run eagerly, "
                "which is several times slower. --enforce-eager does so with no warning.",
                stacklevel=2,
            )
            self.recorder = None
            return step()
        self._shapes[shape] = buffer, recording
        self._shapes.move_to_end(shape)
        return recording.result
