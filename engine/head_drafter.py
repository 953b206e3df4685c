"""Drafts with a head. The tokens reach the target's step without leaving the device.

A sequence's first token has nothing before it, so its slot has no entry, and attention cannot pass over a slot. Each
sequence therefore drafts on a copy of its first block, and the draft's first entry fills that gap: keys have no order
once rope has turned them. Spare blocks also take the entries that go beyond the sequence's own.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine import request, sampling_metadata
from nybble.engine.drafter import Drafter, StepDrafts
from nybble.engine.head_forward import DraftForward, TargetForward
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, ChunkInput, Plan
from nybble.engine.sampler import Sampler, Shape
from nybble.engine.sampling_metadata import SampleRow
from nybble.engine.sizing import spare_blocks
from nybble.kernels.memory import upload
from nybble.kernels.streams import CopyToHost, Stopwatch

UNKNOWN = -1  # a token that is still on the device


class DraftSampler(Sampler):
    """The target's settings and noise, and no logprobs. Where the two agree, so do their choices."""

    def shapes(self) -> list[Shape]:
        return [shape for shape in super().shapes() if shape[1] is None]

    def choose(self, hidden: Tensor, rows: list[SampleRow], noise_keys: Tensor | None, out: Tensor) -> None:
        """`noise_keys` are for rows whose position only the device knows."""
        for start, end, metadata in self.slices(rows):
            shape = self._padded(metadata.shape, None)
            self.load(metadata, range(start, end), shape)
            if noise_keys is not None:
                sampling_metadata.view(self._integers, shape[0])[1].keys[: end - start] = noise_keys[start:end]
            _, _, [token_ids] = self.run(hidden, shape)
            out[start:end] = token_ids[: end - start]

    def _sample_with_logprobs(self, hidden: Tensor, shape: Shape) -> tuple[Tensor, Tensor, list[Tensor]]:
        logits, token_ids = self._logits_and_tokens(hidden, shape[0])
        return logits, logits, [token_ids]


class HeadDrafts(StepDrafts):
    """Of one length, for each of some sequences."""

    is_on_device = True

    def __init__(self, chunks: Sequence[Chunk], token_ids: Tensor, stopwatch: Stopwatch) -> None:
        """token_ids: [passes, sequences]"""
        super().__init__(len(token_ids), stopwatch)
        self.rows: dict[request.Sequence, int] = {chunk.sequence: row for row, chunk in enumerate(chunks)}
        self._copy = CopyToHost([token_ids])

    def covers(self, chunk: Chunk) -> bool:
        return chunk.sequence in self.rows and chunk.num_drafts <= self.num_passes

    def read(self, chunks: Sequence[Chunk]) -> None:
        """It waits only for the head, and the target's layers are queued behind that."""
        [passes] = self._copy.lists()
        for chunk in chunks:
            chunk.draft = [token_ids[self.rows[chunk.sequence]] for token_ids in passes[: chunk.num_drafts]]


class Start(NamedTuple):
    """Where a draft goes on: from the token at one of these indexes."""

    chunk: Chunk
    indexes: range
    rope_offset: int


class Outcome(NamedTuple):
    """Of a step that the host has not read, for each sequence."""

    num_accepted: Tensor
    token_ids: Tensor  # the last that it chose


class HeadDrafter(Drafter):
    def __init__(
        self, target: TargetForward, forward: DraftForward, limits: Limits, cache: list[Tensor], drafts_ahead: bool
    ) -> None:
        """`cache` is the head's own layer, if it has one, with its spare blocks.

        With `drafts_ahead`, a step's drafts are made as soon as the step before has been sampled. The device then has
        work while the host reads that step, commits it and plans.
        """
        self._target, self._forward, self._head, self._cache = target, forward, forward.head_model, cache
        self._limits, self._device, self._drafts_ahead = limits, self._head.backend.device, drafts_ahead
        self._window = next((spec.window for spec in self._head.attention_specs), None)
        self._group = limits.group_of(self._window)
        self._sampler = DraftSampler(forward, limits)
        self.samplers = [self._sampler]
        self._first_drafted = limits.max_num_seqs + limits.max_num_batched_tokens  # see `Sampler.sampled`
        self._ready: HeadDrafts | None = None

    def draft(self, chunks: Sequence[Chunk], sampled: Tensor) -> StepDrafts:
        drafts, self._ready = self._ready, None
        chunks = [chunk for chunk in chunks if chunk.num_drafts]
        if not chunks:
            return StepDrafts()
        if drafts is None or not all(map(drafts.covers, chunks)):
            drafts = self._draft_now(chunks, sampled)
        for chunk in chunks:
            first, count = self._first_drafted + drafts.rows[chunk.sequence], len(drafts.rows)
            chunk.draft = [~(first + depth * count) for depth in range(chunk.num_drafts)]
        return drafts

    def follow(self, plan: Plan, first_rows: Sequence[int], sampled: Tensor) -> None:
        """The device finds each sequence's last accepted token, and that token's block keeps its features."""
        length = plan.next_draft_length if self._drafts_ahead else 0
        longest, size = max(chunk.num_drafts for chunk in plan.chunks), self._limits.block_size
        first_samples = accumulate([len(chunk.samples) + chunk.num_drafts for chunk in plan.chunks], initial=0)
        chunks, table = list[Chunk](), list[list[tuple[int, int, int, int]]]()
        for chunk, first_row, first_sample in zip(plan.chunks, first_rows, first_samples, strict=False):
            if chunk.num_drafts or (length and _may_draft_next(chunk)):
                last, own = chunk.end - 1, chunk.block_tables[0]
                row = self._target.first_step_row + first_row + last - chunk.start
                steps = enumerate([*chunk.draft, UNKNOWN])
                line = [(first_sample + at, drafted, row + at, own[(last + at) // size]) for at, drafted in steps]
                chunks.append(chunk)
                table.append(line + line[-1:] * (longest + 1 - len(line)))
        if not chunks:
            return
        lines, features = upload(torch.tensor(table), self._device), self._target.features
        samples, drafted, _, _ = lines.unbind(2)
        num_accepted = (sampled.take(samples) == drafted).cumprod(1).sum(1)
        samples, _, rows, blocks = lines.take_along_dim(num_accepted.view(-1, 1, 1), 1).view(-1, 4).unbind(1)
        last_features = features.index_select(0, rows)
        features.index_copy_(0, blocks, last_features)
        if length := min(length, self._limits.max_num_batched_tokens // len(chunks)):
            self._forward.features[: len(chunks)] = last_features
            starts = [self._start(chunk, range(chunk.end, chunk.end + chunk.num_drafts + 1)) for chunk in chunks]
            self._ready = self._run(starts, length, sampled, Outcome(num_accepted, sampled.take(samples)))
            self._ready.was_made_ahead = True

    def _draft_now(self, chunks: Sequence[Chunk], sampled: Tensor) -> HeadDrafts:
        size = self._limits.block_size
        blocks = torch.tensor([chunk.block_tables[0][(chunk.start - 1) // size] for chunk in chunks])
        features = self._forward.features[: len(chunks)]
        torch.index_select(self._target.features, 0, upload(blocks, self._device), out=features)
        starts = [self._start(chunk, range(chunk.start, chunk.end)) for chunk in chunks]
        return self._run(starts, max(chunk.num_drafts for chunk in chunks), sampled, None)

    def _start(self, chunk: Chunk, indexes: range) -> Start:
        sequence, images = chunk.sequence, chunk.sequence.request.images
        rope_offset = sequence.rope_offset + (images.shift(indexes[0]) if images else 0)
        return Start(chunk, indexes, rope_offset if self._head.has_target_positions else 0)

    def _run(self, starts: list[Start], length: int, sampled: Tensor, outcome: Outcome | None) -> HeadDrafts:
        """With an `outcome`, each pass is laid out for its start's last index, and the device moves it back."""
        stopwatch, count = Stopwatch(self._device), len(starts)
        inputs, slots = self._lay_out(starts, length)
        token_ids = num_back = noise_keys = None
        if outcome is None:
            slots = slots[:, 0, :1]  # the others follow from the tables
        else:
            rows, lasts = torch.arange(count, device=self._device), [len(start.indexes) - 1 for start in starts]
            chosen, token_ids = outcome
            num_back = (upload(torch.tensor(lasts), self._device) - chosen).int()
            slots, noise_keys = slots[rows, chosen], self._noise_keys(starts, length)[rows, chosen]
        drafted = sampled[self._first_drafted :][: length * count].view(length, count)
        for depth in range(length):
            hidden = self._forward.draft(
                inputs, token_ids, slots[:, depth] if depth < slots.shape[1] else None, num_back
            )
            unknown, token_ids = [UNKNOWN] * (depth + (outcome is not None)), drafted[depth]
            keys = None if noise_keys is None else noise_keys[:, depth]
            self._sampler.choose(hidden, [(start.chunk.sequence, unknown) for start in starts], keys, token_ids)
            for own in inputs if self._cache else ():  # a head with no entries of its own stays where it is
                own.start += 1
        stopwatch.stop()
        return HeadDrafts([start.chunk for start in starts], drafted, stopwatch)

    def _lay_out(self, starts: list[Start], length: int) -> tuple[list[ChunkInput], Tensor]:
        """The first pass's inputs, and the slots of the head's entries: [sequences, indexes, passes]."""
        size, num_spare = self._limits.block_size, spare_blocks(self._limits.max_drafts, self._limits.block_size)
        spare = self._limits.groups[self._group].num_blocks + 1
        num_indexes = max(len(start.indexes) for start in starts)
        inputs, copies, slots = list[ChunkInput](), list[tuple[int, int]](), list[int]()
        for chunk, indexes, rope_offset in starts:
            tables = chunk.block_tables
            has_gap = not (self._window and indexes[0] >= self._window)  # one that attention would see
            if self._cache:
                table = tables[self._group] + array("i", range(spare + 1, spare + num_spare))
                if has_gap:
                    copies.append((table[0], spare))
                    table[0] = spare
                tables = [table] * len(tables)
                for index in (*indexes, *[indexes[-1]] * (num_indexes - len(indexes))):
                    places = [0, *range(index, index + length - 1)] if has_gap else range(index, index + length)
                    slots += [table[place // size] * size + place % size for place in places]
            inputs.append(ChunkInput(chunk.token_ids[:1], indexes[-1] - has_gap, tables, rope_offset + has_gap, 0))
            spare += num_spare
        if copies:
            self._head.backend.copy_blocks(self._cache, self._cache, copies)
        shape = len(starts), num_indexes, length if slots else 0
        return inputs, upload(torch.tensor(slots, dtype=torch.int32).view(shape), self._device)

    def _noise_keys(self, starts: list[Start], length: int) -> Tensor:
        """[sequences, indexes, passes]"""
        count = max(len(start.indexes) for start in starts) + length - 1
        keys = [sampling_metadata.noise_keys(start.chunk.sequence, start.indexes[0] + 1, count) for start in starts]
        table = torch.frombuffer(bytearray().join(keys), dtype=torch.int64).view(len(starts), count)
        return upload(table, self._device).unfold(1, length, 1)


def _may_draft_next(chunk: Chunk) -> bool:
    """Forks share the block that a draft would write to."""
    sequence, params = chunk.sequence, chunk.sequence.request.params
    is_last = chunk.end + 2 >= sequence.request.num_prompt_tokens + sequence.request.max_tokens
    return len(chunk.samples) == 1 and not (is_last or sequence.finish_reason or params.use_beam_search)
