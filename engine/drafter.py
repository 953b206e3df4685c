"""Writes drafts within a step. A draft model runs over the same block tables as its target."""

import math
from array import array
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from nybble.engine import sampler
from nybble.engine.forward import Forward
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, ChunkInput, Plan
from nybble.engine.sizing import rows_per_slice
from nybble.kernels.streams import Stopwatch


class StepDrafts:
    """What writing one step's drafts took."""

    is_on_device = was_made_ahead = False

    def __init__(self, num_passes: int = 0, stopwatch: Stopwatch | None = None) -> None:
        self.num_passes, self.stopwatch = num_passes, stopwatch

    def read(self, chunks: Sequence[Chunk]) -> None:
        """Puts tokens in place of any placeholders."""


class Drafter:
    samplers: Sequence[sampler.Sampler] = ()  # its own

    def draft(self, chunks: Sequence[Chunk], sampled: Tensor) -> StepDrafts:
        """Sets each chunk's `draft`. That may have placeholders, for tokens that it has added to `sampled`."""
        raise NotImplementedError

    def follow(self, plan: Plan, first_rows: Sequence[int], sampled: Tensor) -> None:
        """Once the target's choices are in `sampled`."""


class ModelDrafter(Drafter):
    def __init__(self, forward: Forward, limits: Limits) -> None:
        self._forward, self._model, self._limits = forward, forward.model, limits

    def draft(self, chunks: Sequence[Chunk], sampled: Tensor) -> StepDrafts:
        """Every token goes through the draft model, its own last one too, so its layers' blocks are always whole."""
        stopwatch = Stopwatch(self._model.backend.device)
        drafts: list[list[int]] = [[] for _ in chunks]
        inputs = [self._input(chunk.token_ids, chunk.start, chunk) for chunk in chunks]
        active = list(zip(chunks, drafts, strict=True))
        size = rows_per_slice(self._limits.vocab_size, self._model.backend, self._forward.max_head_rows)
        while inputs:
            hidden, first_rows = self._forward(inputs)
            # Only one-token chunks have drafts, so an input's first row is also its last.
            rows = [
                row for row, (chunk, draft) in zip(first_rows, active, strict=True) if len(draft) < chunk.num_drafts
            ]
            active = [(chunk, draft) for chunk, draft in active if len(draft) < chunk.num_drafts]
            for part in (slice(start, start + size) for start in range(0, len(rows), size)):
                # The target's settings and noise: where the two models agree, so do their choices.
                sample_rows = [(chunk.sequence, draft) for chunk, draft in active[part]]
                logits = self._logits(hidden, rows[part])
                token_ids = sampler.sample_logits(self._model.backend, logits, sample_rows).tolist()
                for (_, draft), token_id in zip(active[part], token_ids, strict=True):
                    draft.append(token_id)
            inputs = [self._input(draft[-1:], chunk.end + len(draft) - 1, chunk) for chunk, draft in active]
        for chunk, draft in zip(chunks, drafts, strict=True):
            chunk.draft = draft
        stopwatch.stop()
        return StepDrafts(1 + max(map(len, drafts)), stopwatch)

    # Models with one tokenizer may still pad their vocabularies to different sizes.

    def _input(self, token_ids: Sequence[int], start: int, chunk: Chunk) -> ChunkInput:
        last = self._model.config.vocab_size - 1
        known = array("i", [min(token_id, last) for token_id in token_ids])
        return ChunkInput(known, start, chunk.block_tables, 0, chunk.state, num_drafts=int(start >= chunk.end))

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        missing = self._limits.vocab_size - self._model.config.vocab_size
        logits = self._forward.logits(hidden, rows)
        return functional.pad(logits, (0, missing), value=-math.inf) if missing else logits
