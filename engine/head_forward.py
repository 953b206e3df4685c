"""A draft head's two kinds of pass: it follows the target through each step, and it drafts.

The entry in a token's slot is made of that token and the features of the one before it. So a block depends on no
later token, and is shared, cached and swapped like any other. For the same reason each block also keeps the features
of its last computed token, from which the next chunk goes on.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble.engine.adapters import Adapters
from nybble.engine.batches import BatchShape, Buckets
from nybble.engine.block_pool import NULL_BLOCK
from nybble.engine.forward import Forward, RunModel
from nybble.engine.limits import Limits
from nybble.engine.options import EngineOptions
from nybble.engine.plan import ChunkInput
from nybble.kernels.backend import Batch
from nybble.kernels.memory import allocate, pinned
from nybble.models.heads.head import DraftHead


class TargetForward(Forward):
    """The target's layers and then the head's keys and values, in one graph."""

    def __init__(self, head: DraftHead, limits: Limits, options: EngineOptions, adapters: Adapters | None) -> None:
        super().__init__(head.target, limits, options, adapters)
        self._head, self._has_cache = head, bool(head.attention_specs)
        self.first_step_row = limits.num_blocks + 1
        # A row for each block of the first cache group, and then one for each token of the step.
        num_rows = self.first_step_row + limits.max_num_batched_tokens
        self.features = allocate((num_rows, head.feature_size), head.backend.dtype, self._device)
        self.features[NULL_BLOCK].zero_()
        self._rows = allocate((3 * limits.max_num_batched_tokens,), torch.int64, self._device)

    @property
    def block_features(self) -> Tensor:
        return self.features[: self.first_step_row]

    def load(self, chunks: Sequence[ChunkInput], shape: BatchShape) -> None:
        """For each token: the row of the features before it, the row that keeps its own, and its index."""
        super().load(chunks, shape)
        size, row = self._limits.block_size, self.first_step_row
        own = array("q", range(row, row + shape.num_tokens))
        before, indexes = array("q"), array("q")
        for chunk in chunks:
            table, start, end = chunk.block_tables[0], chunk.start, chunk.start + len(chunk.token_ids)
            for last in (*range(start + (-start - 1) % size, end - 1, size), end - 1):
                own[len(before) + last - start] = table[last // size]
            before.append(table[(start - 1) // size] if start else NULL_BLOCK)
            before.extend(range(row, row + end - start - 1))
            indexes.extend(range(start, end))
            row += end - start
        padding = bytes(8 * (shape.num_tokens - len(before)))
        rows = torch.frombuffer(bytearray().join([before, padding, own, indexes, padding]), dtype=torch.int64)
        self._rows[: len(rows)].copy_(pinned(rows, self._device), non_blocking=True)

    def run_model(self, batch: Batch, with_images: RunModel | None) -> Tensor:
        head, num_tokens = self._head, len(batch.token_ids)
        before, own, indexes = self._rows[: 3 * num_tokens].view(3, -1)
        hidden, embedded, features = head.read_target(with_images or self.model, batch)
        if self._has_cache and not head.has_target_positions:
            batch = with_positions(batch, indexes.int())
        self.features[self.first_step_row :][:num_tokens].copy_(features)
        if self._has_cache:
            head.write(embedded, self.features.index_select(0, before), batch)
        self.features.index_copy_(0, own, features)
        return hidden


def with_positions(batch: Batch, positions: Tensor) -> Batch:
    groups = tuple(replace(group, positions=positions) for group in batch.other_groups)
    return replace(batch, positions=positions, other_groups=groups)


class DecodeBuckets(Buckets):
    def shapes(self, is_deep: bool) -> list[BatchShape]:
        return [shape for shape in super().shapes(is_deep) if shape.longest_chunk == 1]


class DraftForward(Forward):
    """The head on one token of each sequence. It reads `features`, and leaves the next pass's there."""

    only_decodes = True

    def __init__(self, head: DraftHead, limits: Limits, options: EngineOptions) -> None:
        # All sequences draft equally far, and so one may pass the end of the context.
        longest = limits.max_model_len + limits.max_drafts + limits.block_size
        limits = replace(limits, max_num_batched_tokens=limits.max_num_seqs, max_model_len=longest)
        super().__init__(head, limits, options)
        self.head_model, self._group = head, limits.group_of(next((spec.window for spec in head.attention_specs), None))
        self.buckets = self.buckets and DecodeBuckets(limits, has_drafts=False)
        shape = limits.max_num_seqs, head.feature_size
        self.features = torch.zeros(shape, dtype=head.backend.dtype, device=self._device)

    def draft(
        self, chunks: Sequence[ChunkInput], token_ids: Tensor | None, slots: Tensor | None, num_back: Tensor | None
    ) -> Tensor:
        """The tensors overrule the chunks: their tokens, where those are written, and how much earlier they stand."""
        count = len(chunks)
        shape = self.shape_of(chunks, [1] * count, has_images=False)
        self.load(chunks, shape)
        if token_ids is not None:
            self._integers[:count] = token_ids
        if slots is not None:
            self.batch(shape).of_group(self._group).slots[:count] = slots
        if num_back is not None:
            batch = self.batch(shape)
            batch.positions[:count].sub_(num_back)
            batch.lengths[:count].sub_(num_back)
        return self.run(shape)

    def run_model(self, batch: Batch, with_images: RunModel | None) -> Tensor:
        features = self.features[: len(batch.token_ids)]
        hidden, following = self.head_model(self.head_model.embed(batch.token_ids), features, batch)
        features.copy_(following)
        return hidden
