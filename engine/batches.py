"""A step as the kernels take it: its chunks end to end in one buffer of integers, padded to one of a few shapes."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine.limits import Limits
from nybble.engine.plan import ChunkInput
from nybble.kernels.backend import Batch, Drafts

ZERO = array("i", [0])
MIN_MIXED_BUCKET = 16
SHALLOW_TOKENS = 2048  # deeper decodes get graphs with more attention programs, which shallow ones would only wait for
MAX_DECODED_DRAFT, MAX_DECODED_DRAFT_TOKENS = 16, 512  # in a chunk and in a step; more go the way of prompts


class BatchShape(NamedTuple):
    """All that an op may know of a batch without reading its tensors. See `Batch` for the last three."""

    num_tokens: int
    num_sequences: int
    longest_chunk: int
    longest_sequence: int
    longest_decode: int


def count_integers(limits: Limits) -> int:
    """Room for any batch, padded or not."""
    num_tokens = limits.max_num_batched_tokens
    num_table_entries = limits.max_num_seqs * -(-limits.max_model_len // limits.block_size) + num_tokens
    return 7 * num_tokens + 1 + len(limits.groups) * (2 * num_tokens + num_table_entries)


def lay_out(
    chunks: Sequence[ChunkInput], shape: BatchShape, block_size: int, num_groups: int, marks_drafts: bool = False
) -> Tensor:
    """Padding tokens attend to the null block and write there. In a shape of decodes, each token is a sequence.

    That suits drafts too: a step writes all its keys before it attends, so a token still sees those before it.
    Recurrent layers need the chunks whole, which `marks_drafts` adds.
    """
    sizes = [len(chunk.token_ids) for chunk in chunks]
    starts = [chunk.start for chunk in chunks]
    long_chunks = [index for index, size in enumerate(sizes) if size > 1]
    num_padded = shape.num_tokens - sum(sizes)
    states = [chunk.state for chunk in chunks]
    positions = [chunk.start + chunk.rope_offset for chunk in chunks]
    table_starts = list(accumulate([len(chunk.block_tables[0]) for chunk in chunks], initial=0))
    num_entries = table_starts.pop()
    # From the last, so that the earlier chunks keep their places.
    for index in reversed(long_chunks):
        positions[index : index + 1] = range(positions[index], positions[index] + sizes[index])
    if shape.longest_chunk == 1 and long_chunks:
        tokens = [(index, offset) for index, size in enumerate(sizes) for offset in range(size)]
        lengths = [starts[index] + offset + 1 for index, offset in tokens]
        sizes = [1] * len(tokens)
        states, table_starts = ([column[index] for index, _ in tokens] for column in (states, table_starts))
    else:
        lengths = list(map(add, starts, sizes))
    padding = [1] * num_padded if shape.longest_chunk == 1 or not num_padded else [num_padded]
    padding += [0] * (shape.num_sequences - len(sizes) - len(padding))

    parts = [chunk.token_ids for chunk in chunks] + [ZERO * num_padded, array("i", positions), ZERO * num_padded]
    parts += [array("i", [*accumulate(sizes + padding, initial=0), *lengths, *padding, *states]), ZERO * len(padding)]
    if marks_drafts:
        parts += _marks(chunks, padding, shape.longest_chunk == 1)
    block_tables = []
    null_table = ZERO * -(-num_padded // block_size)
    table_starts += [num_entries] * len(padding)
    for group in range(num_groups):
        tables = [chunk.block_tables[group] for chunk in chunks]
        shift = group * (num_entries + len(null_table))
        slots = [
            table[at // block_size] * block_size + at % block_size for table, at in zip(tables, starts, strict=True)
        ]
        for index in reversed(long_chunks):
            slots[index : index + 1] = _slots(tables[index], starts[index], len(chunks[index].token_ids), block_size)
        slots += _slots(null_table, 0, num_padded, block_size)
        parts += [array("i", [start + shift for start in table_starts] if shift else table_starts), array("i", slots)]
        block_tables += [*tables, null_table]
    return torch.frombuffer(bytearray().join(parts + block_tables), dtype=torch.int32)


def _marks(chunks: Sequence[ChunkInput], padding: list[int], as_decodes: bool) -> "list[array[int]]":
    """The tensors of `Drafts`."""
    sizes, counts = array("i"), array("i")
    for chunk in chunks:
        rest = [0] * (len(chunk.token_ids) - 1) if as_decodes else []
        sizes.extend([len(chunk.token_ids), *rest])
        counts.extend([chunk.num_drafts, *rest])
    return [sizes, array("i", padding), counts, ZERO * len(padding)]


def _slots(table: Sequence[int], start: int, count: int, block_size: int) -> list[int]:
    slots: list[int] = []
    for block in table[start // block_size : -(-(start + count) // block_size)]:
        slots += range(block * block_size, (block + 1) * block_size)
    return slots[start % block_size :][:count]


def view_batch(shape: BatchShape, integers: Tensor, num_groups: int, marks_drafts: bool = False) -> Batch:
    """Of what `lay_out` wrote at the start of this buffer. All cache groups find their block tables in the rest."""
    num_tokens, num_sequences = shape[:2]
    sizes = [num_tokens, num_tokens, num_sequences + 1, num_sequences, num_sequences]
    sizes.append(2 * num_sequences if marks_drafts else 0)
    sizes += [num_sequences, num_tokens] * num_groups
    parts = integers.split_with_sizes([*sizes, len(integers) - sum(sizes)])
    token_ids, positions, chunk_starts, lengths, states, marks, *groups, block_tables = parts
    first, *others = (
        Batch(token_ids, positions, slots, chunk_starts, lengths, table_starts, block_tables, *shape[2:], states)
        for table_starts, slots in zip(groups[::2], groups[1::2], strict=True)
    )
    return replace(first, other_groups=tuple(others), drafts=Drafts(*marks.chunk(2)) if marks_drafts else None)


def bucket_of(num_tokens: int) -> int:
    """Four to each doubling, so less than a fifth of a step is padding."""
    step = 1 << max((num_tokens - 1).bit_length() - 3, 0)
    return -(-num_tokens // step) * step


class Buckets:
    """The shapes that steps are padded to, so that a few graphs serve them all.

    A step either only decodes, or is mixed: it has chunks of any length, in as many places as could be needed.
    """

    def __init__(self, limits: Limits, has_drafts: bool) -> None:
        self._limits = limits
        self._shallow = min(SHALLOW_TOKENS, limits.max_model_len)
        self._max_decoded_chunk = MAX_DECODED_DRAFT if has_drafts else 1
        max_decodes = max(limits.max_num_seqs, MAX_DECODED_DRAFT_TOKENS if has_drafts else 0)
        self._max_decodes = min(max_decodes, limits.max_num_batched_tokens)

    def shape_of(self, chunks: Sequence[ChunkInput], sizes: list[int], has_images: bool = False) -> BatchShape:
        """An image's tokens may attend both ways, so they are never decodes of their own, as a draft's are."""
        num_tokens = sum(sizes)
        is_decoding = max(sizes) <= (1 if has_images else self._max_decoded_chunk) and num_tokens <= self._max_decodes
        ends = [chunk.start + size for chunk, size in zip(chunks, sizes, strict=True) if is_decoding or size == 1]
        return self._shape(num_tokens, is_decoding, max(ends, default=0) > self._shallow)

    def shapes(self, is_deep: bool) -> list[BatchShape]:
        """Largest first: later graphs then find room in the memory that they share with it."""
        mixed = [self._shape(count, False, is_deep) for count in _sizes(2, self._limits.max_num_batched_tokens)]
        decoding = [self._shape(count, True, is_deep) for count in _sizes(1, self._max_decodes)]
        return list(dict.fromkeys(mixed + decoding))

    def all_shapes(self) -> list[BatchShape]:
        return list(dict.fromkeys(self.shapes(is_deep=True) + self.shapes(is_deep=False)))

    def _shape(self, num_tokens: int, is_decoding: bool, is_deep: bool) -> BatchShape:
        limits = self._limits
        longest_decode = limits.max_model_len if is_deep else self._shallow
        if is_decoding:
            size = min(bucket_of(num_tokens), self._max_decodes)
            return BatchShape(size, size, 1, longest_decode, longest_decode)
        size = min(bucket_of(max(num_tokens, MIN_MIXED_BUCKET)), limits.max_num_batched_tokens)
        # The padding is a chunk too.
        return BatchShape(
            size, min(size, limits.max_num_seqs + 1), size, max(limits.max_model_len, size), longest_decode
        )


def _sizes(smallest: int, largest: int) -> list[int]:
    return sorted({min(bucket_of(count), largest) for count in range(smallest, largest + 1)}, reverse=True)
