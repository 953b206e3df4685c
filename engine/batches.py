"""Lays a step's chunks end to end, as the tensors that the kernels take."""

from array import array
from collections.abc import Sequence as Items
from typing import NamedTuple

import torch

from nybble.engine.block_pool import NULL_BLOCK
from nybble.kernels.backend import Batch


class Run(NamedTuple):
    token_ids: Items[int]
    start: int  # the position of the first
    block_table: "array[int]"
    rope_offset: int


def build_batch(runs: Items[Run], block_size: int, device: torch.device) -> tuple[Batch, list[int]]:
    """The batch, and the row at which each run starts in it: runs of one token go first."""
    order = sorted(range(len(runs)), key=lambda index: len(runs[index].token_ids) > 1)
    width = max(len(run.block_table) for run in runs)
    padding = array("i", [NULL_BLOCK]) * width
    token_ids, positions, slots, starts, lengths, tables = sections = [array("i") for _ in range(6)]
    first_rows = [0] * len(runs)
    for index in order:
        tokens, start, table, rope_offset = runs[index]
        end, first_rows[index] = start + len(tokens), len(token_ids)
        starts.append(len(token_ids))
        token_ids.extend(tokens)
        positions.extend(range(rope_offset + start, rope_offset + end))
        slots.extend([table[at // block_size] * block_size + at % block_size for at in range(start, end)])
        lengths.append(end)
        tables.extend(table + padding[len(table) :])
    starts.append(len(token_ids))
    # One buffer, so that a GPU gets everything in one copy.
    buffer = torch.frombuffer(sum(sections, array("i")), dtype=torch.int32).to(device)
    views = buffer.split_with_sizes([len(section) for section in sections])
    sizes = [len(run.token_ids) for run in runs]
    batch = Batch(
        token_ids=views[0],
        positions=views[1],
        slots=views[2],
        chunk_starts=views[3],
        lengths=views[4],
        block_tables=views[5].view(len(runs), width),
        num_decodes=sizes.count(1),
        longest_chunk=max(sizes),
    )
    return batch, first_rows
