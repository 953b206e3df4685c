"""Lays a step's chunks end to end, as the tensors that the kernels take."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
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
    block_tables: "Sequence[array[int]]"  # one for each cache group, all of one length
    rope_offset: int = 0
    state: int = NULL_BLOCK


class Shape(NamedTuple):
    """All that an op may know of a batch without reading its tensors."""

    num_tokens: int
    num_sequences: int
    table_width: int  # a power of two, so that a growing sequence keeps its shape for long
    num_decodes: int
    longest_chunk: int
    num_groups: int


def lay_out(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor, list[int]]:
    """The batch's shape, its integers in one buffer, and each run's first row. Runs of one token go first."""
    sizes = [len(run.token_ids) for run in runs]
    if max(sizes) == 1:
        return *_lay_out_decodes(runs, block_size), list(range(len(runs)))
    order = sorted(range(len(runs)), key=lambda index: sizes[index] > 1)
    runs, width = [runs[index] for index in order], _table_width(runs)
    starts = list(accumulate([sizes[index] for index in order], initial=0))
    places = [range(run.start, run.start + len(run.token_ids)) for run in runs]
    integers = array("i", [token for run in runs for token in run.token_ids])
    for run, own in zip(runs, places, strict=True):
        integers.extend(range(run.rope_offset + own.start, run.rope_offset + own.stop))
    integers.extend([*starts, *(own.stop for own in places), *(run.state for run in runs)])
    for tables in zip(*(run.block_tables for run in runs), strict=True):
        for table, own in zip(tables, places, strict=True):
            integers.extend([table[at // block_size] * block_size + at % block_size for at in own])
        _append_tables(integers, tables, width)
    shape = Shape(starts[-1], len(runs), width, sizes.count(1), max(sizes), len(runs[0].block_tables))
    first_rows = [start for _, start in sorted(zip(order, starts, strict=False))]
    return shape, torch.frombuffer(integers, dtype=torch.int32), first_rows


def lay_out_padded(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor, list[int]]:
    """Each token as a sequence of its own, so that steps with and without drafts have the same few shapes.

    A step writes all its keys before it attends, so a token still sees those before it. A state would not.
    """
    first_rows = list(accumulate([len(run.token_ids) for run in runs], initial=0))
    if (num_tokens := first_rows.pop()) > len(runs):
        runs = [Run((token,), at, *run[2:]) for run in runs for at, token in enumerate(run.token_ids, run.start)]
    padding = Run((0,), 0, [array("i", [NULL_BLOCK])] * len(runs[0].block_tables))
    shape, integers = _lay_out_decodes([*runs, *[padding] * (bucket_of(num_tokens) - num_tokens)], block_size)
    return shape, integers, first_rows


def _lay_out_decodes(runs: Sequence[Run], block_size: int) -> tuple[Shape, Tensor]:
    """What `lay_out` comes to for runs of one token, several times as quickly."""
    count, width = len(runs), _table_width(runs)
    token_ids, starts, all_tables, rope_offsets, states = zip(*runs, strict=True)
    integers = array("i", [tokens[0] for tokens in token_ids])
    integers.extend(map(add, starts, rope_offsets))
    integers.extend(range(count + 1))
    integers.extend([start + 1 for start in starts])
    integers.extend(states)
    for tables in zip(*all_tables, strict=True):
        pairs = zip(starts, tables, strict=True)
        integers.extend([table[at // block_size] * block_size + at % block_size for at, table in pairs])
        _append_tables(integers, tables, width)
    return Shape(count, count, width, count, 1, len(all_tables[0])), torch.frombuffer(integers, dtype=torch.int32)


def _append_tables(integers: "array[int]", tables: "Sequence[array[int]]", width: int) -> None:
    first = len(integers)
    integers += array("i", [NULL_BLOCK]) * (len(tables) * width)
    for at, table in zip(range(first, len(integers), width), tables, strict=True):
        integers[at : at + len(table)] = table


def _table_width(runs: Sequence[Run]) -> int:
    return max(1 << (max([len(run.block_tables[0]) for run in runs]) - 1).bit_length(), NARROWEST_TABLE)


def bucket_of(num_tokens: int) -> int:
    """Powers of two, and from 16 on the sizes half-way between."""
    power = 1 << (num_tokens - 1).bit_length()
    return 3 * power // 4 if 16 < num_tokens <= 3 * power // 4 else power


def view_batch(shape: Shape, integers: Tensor) -> Batch:
    num_tokens, num_sequences, width, num_decodes, longest_chunk, num_groups = shape
    sizes = (
        [num_tokens] * 2 + [num_sequences + 1] + [num_sequences] * 2 + [num_tokens, num_sequences * width] * num_groups
    )
    token_ids, positions, starts, lengths, states, *rest = integers.split_with_sizes(sizes)
    first, *others = (
        Batch(token_ids, positions, slots, starts, lengths, tables.view(-1, width), num_decodes, longest_chunk, states)
        for slots, tables in zip(rest[::2], rest[1::2], strict=True)
    )
    return replace(first, other_groups=tuple(others)) if others else first


def take_rows(hidden: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(rows))):
        return hidden[: len(rows)]
    return hidden.index_select(0, upload(torch.tensor(rows), hidden.device))
