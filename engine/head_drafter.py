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
from nybble.engine.sampler import Sampler, SamplerOutput, Shape
from nybble.engine.sampling_metadata import SampleRow, SamplingMetadata, SamplingShape
from nybble.engine.sizing import spare_blocks
from nybble.kernels.memory import upload
from nybble.kernels.streams import Stopwatch

UNKNOWN = -1  # a token that is still on the device


class DraftSampler(Sampler):
    """The target's settings and noise, and no logprobs. Where the two agree, so do their choices."""

    noise_keys: Tensor | None = None  # of each row, where only the device knows their positions

    def shapes(self) -> list[Shape]:
        return [shape for shape in super().shapes() if shape[1] is None]

    def load(self, metadata: SamplingMetadata, hidden_rows: Sequence[int], shape: Shape) -> None:
        super().load(metadata, hidden_rows, shape)
        if self.noise_keys is not None and hidden_rows:
            _, sampling, _ = sampling_metadata.view(self._integers, shape[0])
            sampling.keys[: len(hidden_rows)] = self.noise_keys[hidden_rows[0] : hidden_rows[-1] + 1]

    def _padded(self, shape: SamplingShape, num_top: int | None) -> Shape:
        return super()._padded(shape, None)


class HeadDrafts(StepDrafts):
    """Of one length, for each of some sequences."""

    is_on_device = True

    def __init__(self, chunks: Sequence[Chunk], passes: list[list[SamplerOutput]], stopwatch: Stopwatch) -> None:
        super().__init__(len(passes), stopwatch)
        self.rows: dict[request.Sequence, int] = {chunk.sequence: row for row, chunk in enumerate(chunks)}
        self._passes = passes

    def covers(self, chunk: Chunk) -> bool:
        return chunk.sequence in self.rows and chunk.num_drafts <= self.num_passes

    def read(self, chunks: Sequence[Chunk]) -> None:
        """It waits only for the head, and the target's layers are queued behind that."""
        passes = [[choice.token_id for part in parts for choice in part.logprobs.choices()] for parts in self._passes]
        for chunk in chunks:
            chunk.draft = [token_ids[self.rows[chunk.sequence]] for token_ids in passes[: chunk.num_drafts]]


class Start(NamedTuple):
    """Where a draft goes on: from the token at one of these indexes."""

    chunk: Chunk
    indexes: range
    rope_offset: int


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
        samples, drafted, rows, blocks = upload(torch.tensor(table), self._device).unbind(2)
        choices, features = sampled[samples], self._target.features
        num_accepted = (choices == drafted).cumprod(1).sum(1, keepdim=True)
        last_features = features[rows.gather(1, num_accepted)[:, 0]]
        features[blocks.gather(1, num_accepted)[:, 0]] = last_features
        if length := min(length, self._limits.max_num_batched_tokens // len(chunks)):
            self._forward.features[: len(chunks)] = last_features
            self._sampler.sampled[: len(chunks)] = choices.gather(1, num_accepted)[:, 0]
            starts = [self._start(chunk, range(chunk.end, chunk.end + chunk.num_drafts + 1)) for chunk in chunks]
            self._ready = self._run(starts, length, sampled, num_accepted[:, 0])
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

    def _run(self, starts: list[Start], length: int, sampled: Tensor, chosen: Tensor | None) -> HeadDrafts:
        """Where starts have several indexes, `chosen` says on the device which each takes, and the first tokens are in
        the sampler. The passes are then laid out for the last index, and moved back there."""
        stopwatch, forward, sampler, count = Stopwatch(self._device), self._forward, self._sampler, len(starts)
        inputs, slots = self._lay_out(starts, length)
        num_back = noise_keys = None
        if chosen is None:
            for own, start in zip(inputs, starts, strict=True):
                own.token_ids[0] = start.chunk.token_ids[0]
            slots = slots[:, 0, :1]  # the others follow from the tables
        else:
            rows, lasts = torch.arange(count, device=self._device), [len(start.indexes) - 1 for start in starts]
            num_back = (upload(torch.tensor(lasts), self._device) - chosen).int()
            slots, noise_keys = slots[rows, chosen], self._noise_keys(starts, length)[rows, chosen]
        passes, num_unknown = [], int(chosen is not None)
        for depth in range(length):
            forward.slots, forward.num_back = slots[:, depth] if depth < slots.shape[1] else None, num_back
            hidden, first_rows = forward(inputs, sampler.sampled if num_unknown else None)
            sampler.noise_keys = None if noise_keys is None else noise_keys[:, depth]
            sample_rows: list[SampleRow] = [(start.chunk.sequence, [UNKNOWN] * num_unknown) for start in starts]
            passes.append(sampler.sample(hidden, first_rows, sample_rows))
            sampled[self._first_drafted + depth * count :][:count] = sampler.sampled[:count]
            num_unknown += 1
            for row, own in enumerate(inputs):
                own.token_ids[0] = ~row
                own.start += bool(self._cache)  # a head with no entries of its own stays where it is
        stopwatch.stop()
        return HeadDrafts([start.chunk for start in starts], passes, stopwatch)

    def _lay_out(self, starts: list[Start], length: int) -> tuple[list[ChunkInput], Tensor]:
        """The first pass's inputs, and the slots of the head's entries: [sequences, indexes, passes]."""
        size, num_spare = self._limits.block_size, spare_blocks(self._limits.max_drafts, self._limits.block_size)
        spare = self._limits.groups[self._group].num_blocks + 1
        num_indexes = max(len(start.indexes) for start in starts)
        inputs, copies, slots = list[ChunkInput](), list[tuple[int, int]](), list[int]()
        for row, (chunk, indexes, rope_offset) in enumerate(starts):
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
            inputs.append(ChunkInput(array("i", [~row]), indexes[-1] - has_gap, tables, rope_offset + has_gap, 0))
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
