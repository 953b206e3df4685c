"""Lays a step's chunks end to end, as the tensors that the kernels take."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine.block_pool import NULL_BLOCK
from nybble.kernels.backend import Batch
from nybble.kernels.memory import upload

NARROWEST_TABLE = 32
LONGEST_DECODED_RUN = 16  # tokens; room for a draft


class Run(NamedTuple):
    token_ids: Sequence[int]
    start: int  # the position of the first
    block_table: "array[int]"
    rope_offset: int


PADDING = Run((0,), 0, array("i", [NULL_BLOCK]), 0)


class Shape(NamedTuple):
    """All that an op may know of a batch without reading its tensors."""

    num_tokens: int
    num_sequences: int
    table_width: int  # a power of two, so that a growing sequence keeps its shape for long
    num_decodes: int
    longest_chunk: int


def lay_out(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor, list[int]]:
    """The batch's shape, its integers in one buffer, and each run's first row. Runs of one token go first."""
    sizes = [len(run.token_ids) for run in runs]
    if max(sizes) == 1:
        return *_lay_out_decodes(runs, block_size), list(range(len(runs)))
    width = _table_width(runs)
    padding = array("i", [NULL_BLOCK]) * width
    token_ids, positions, slots, starts, lengths, tables = sections = [array("i") for _ in range(6)]
    first_rows = [0] * len(runs)
    for index in sorted(range(len(runs)), key=lambda index: sizes[index] > 1):
        tokens, start, table, rope_offset = runs[index]
        end, first_rows[index] = start + len(tokens), len(token_ids)
        starts.append(len(token_ids))
        token_ids.extend(tokens)
        positions.extend(range(rope_offset + start, rope_offset + end))
        slots.extend([table[at // block_size] * block_size + at % block_size for at in range(start, end)])
        lengths.append(end)
        tables.extend(table + padding[len(table) :])
    starts.append(len(token_ids))
    shape = Shape(len(token_ids), len(runs), width, sizes.count(1), max(sizes))
    return shape, torch.frombuffer(sum(sections, array("i")), dtype=torch.int32), first_rows


def lay_out_padded(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor, list[int]]:
    """Each token as a sequence of its own, so that steps with and without drafts have the same few shapes.

    A step writes all its keys before it attends, so a token still sees those before it.
    """
    first_rows = list(accumulate([len(run.token_ids) for run in runs], initial=0))
    if (num_tokens := first_rows.pop()) > len(runs):
        runs = [Run((token,), at, *run[2:]) for run in runs for at, token in enumerate(run.token_ids, run.start)]
    shape, integers = _lay_out_decodes([*runs, *[PADDING] * (bucket_of(num_tokens) - num_tokens)], block_size)
    return shape, integers, first_rows


def _lay_out_decodes(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor]:
    """What `lay_out` comes to for runs of one token, several times as quickly."""
    count, width = len(runs), _table_width(runs)
    token_ids, starts, tables, rope_offsets = zip(*runs, strict=True)
    integers = array("i", [tokens[0] for tokens in token_ids])
    integers.extend(map(add, starts, rope_offsets))
    integers.extend([table[at // block_size] * block_size + at % block_size for _, at, table, _ in runs])
    integers.extend(range(count + 1))
    integers.extend([start + 1 for start in starts])
    first = len(integers)
    integers += array("i", [NULL_BLOCK]) * (count * width)
    for at, table in zip(range(first, len(integers), width), tables, strict=True):
        integers[at : at + len(table)] = table
    return Shape(count, count, width, count, 1), torch.frombuffer(integers, dtype=torch.int32)


def _table_width(runs: Sequence[Run]) -> int:
    return max(1 << (max([len(run.block_table) for run in runs]) - 1).bit_length(), NARROWEST_TABLE)


def bucket_of(num_tokens: int) -> int:
    """Powers of two, and from 16 on the sizes half-way between."""
    power = 1 << (num_tokens - 1).bit_length()
    return 3 * power // 4 if 16 < num_tokens <= 3 * power // 4 else power


def view_batch(shape: Shape, integers: Tensor) -> Batch:
    num_tokens, num_sequences, width, num_decodes, longest_chunk = shape
    sizes = [num_tokens] * 3 + [num_sequences + 1, num_sequences, num_sequences * width]
    token_ids, positions, slots, starts, lengths, tables = integers.split_with_sizes(sizes)
    return Batch(token_ids, positions, slots, starts, lengths, tables.view(-1, width), num_decodes, longest_chunk)


def take_rows(hidden: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(rows))):
        return hidden[: len(rows)]
    return hidden.index_select(0, upload(torch.tensor(rows), hidden.device))
