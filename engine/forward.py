"""A model's layers and its head, each run op by op or replayed from static buffers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nybble.engine.batches import LONGEST_DECODED_RUN, Run, bucket_of, lay_out, lay_out_padded, view_batch
from nybble.engine.recordings import Recordings
from nybble.engine.sampler import Choosing, Draw, Settings, needs_adjusting, pick
from nybble.engine.sizing import rows_per_slice
from nybble.kernels.backend import Recorder, Sampling
from nybble.kernels.memory import allocate, pinned, upload
from nybble.models.decoder import Decoder


class Forward:
    def __init__(self, model: Decoder, block_size: int, enforce_eager: bool) -> None:
        self.model, self._block_size, self.num_replays = model, block_size, 0
        vocab_size, self._device = model.config.vocab_size, model.backend.device
        recorder = model.backend if isinstance(model.backend, Recorder) else None
        self._most_recorded_tokens = recorder.most_recorded_tokens if recorder else 0
        # Eager steps are padded too, so that they give the same bits.
        self._pads = bool(recorder and recorder.pads_steps)
        self.most_padded_tokens = self._most_recorded_tokens * self._pads
        self._longest_padded_run = 1 if model.state_specs else LONGEST_DECODED_RUN
        self.recordings = Recordings(recorder) if recorder and not enforce_eager else None
        self._logits = allocate((rows_per_slice(vocab_size, self._device), vocab_size), torch.float32, self._device)

    def __call__(self, runs: Sequence[Run], chosen: Tensor | None = None) -> tuple[Tensor, list[int]]:
        """The hidden states, which last until the next replay, and the row at which each run starts in them.

        With `chosen`, tokens that the host has yet to see, the runs hold indices into it in place of tokens.
        """
        sizes = [len(run.token_ids) for run in runs]
        is_padded = max(sizes) <= self._longest_padded_run and sum(sizes) <= self.most_padded_tokens
        shape, integers, first_rows = (lay_out_padded if is_padded else lay_out)(runs, self._block_size)
        may_replay = is_padded == self._pads and shape.num_tokens <= self._most_recorded_tokens
        recordings = self.recordings if may_replay else None
        if recorded := recordings and recordings.find(shape):
            buffer = recorded[0][0].copy_(pinned(integers, self._device), non_blocking=True)
        else:
            buffer = upload(integers, self._device)
        if chosen is not None:
            token_ids = buffer[: shape.num_tokens]
            token_ids.copy_(chosen.index_select(0, token_ids))
        if recorded:
            self.num_replays += 1
            return recorded[1].replay(), first_rows
        step = partial(self.model, view_batch(shape, buffer))
        return recordings.run(shape, (buffer,), step) if recordings else step(), first_rows

    def logits(self, hidden: Tensor) -> Tensor:
        """Of one slice of rows. They last until the next call: freed each time, they would leave holes that add up."""
        return self.model.logits(hidden, self._logits[: len(hidden)])

    def choose(self, hidden: Tensor, draws: Sequence[Draw]) -> Choosing:
        """A token for each of one slice of rows. Where launches are dear, the head and the sampler are replayed too."""
        count, bucket, backend = len(draws), bucket_of(len(draws)), self.model.backend
        if not (self._pads and self.recordings) or bucket > len(self._logits) or any(map(needs_adjusting, draws)):
            logits = self.logits(hidden)
            return Choosing(logits, backend.log_sum_exp(logits), pick(backend, logits, draws), draws)
        settings, logits = Settings(draws, self._logits.shape[1], bucket), self._logits[:bucket]
        if recorded := self.recordings.find(shape := (bucket, settings.has_top_k, settings.has_top_p)):
            (rows, buffer), recording = recorded
            rows[:count].copy_(hidden)
            buffer.copy_(pinned(settings.packed, self._device), non_blocking=True)
            log_totals, token_ids = recording.replay()
        else:
            rows, buffer = functional.pad(hidden, (0, 0, 0, bucket - count)), upload(settings.packed, self._device)
            work = partial(_draw, self.model, rows, logits, settings.view(buffer))
            log_totals, token_ids = self.recordings.run(shape, (rows, buffer), work)
        return Choosing(logits[:count], log_totals[:count], token_ids[:count].clone(), draws)


def _draw(model: Decoder, hidden: Tensor, logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    model.logits(hidden, logits)
    return model.backend.log_sum_exp(logits), model.backend.draw(logits, sampling)
