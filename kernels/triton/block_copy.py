"""Copies blocks in every layer's tensors with one launch. A GPU reads and writes pinned host memory in place."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.memory import upload
from nybble.kernels.triton.primitives import launch_options

WORDS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["num_pairs"])
def copy_blocks_kernel(table: tl.tensor, num_pairs: int, WORD: tl.constexpr) -> None:
    """`table` has each tensor's source, target, words in a block and two strides, and then each pair of blocks."""
    entry, pairs = table + 5 * tl.program_id(1), table + 5 * tl.num_programs(1)
    source, target = tl.load(entry).to(tl.pointer_type(WORD)), tl.load(entry + 1).to(tl.pointer_type(WORD))
    size, source_stride, target_stride = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)
    for pair in range(tl.program_id(0), num_pairs, tl.num_programs(0)):
        from_block = source + tl.load(pairs + 2 * pair) * source_stride
        to_block = target + tl.load(pairs + 2 * pair + 1) * target_stride
        for first in range(0, size, WORDS):
            words = first + tl.arange(0, WORDS)
            tl.store(to_block + words, tl.load(from_block + words, words < size), words < size)


def copy_blocks(
    sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]], device: torch.device
) -> None:
    sides = list(zip(sources, targets, strict=True))
    spans = [
        (a.nbytes // len(a), a.stride(0) * a.itemsize, b.stride(0) * b.itemsize) if a.numel() else (0, 0, 0)
        for a, b in sides  # some states are empty
    ]
    word, word_bytes = (tl.int8, 1) if any(count % 8 for span in spans for count in span) else (tl.int64, 8)
    entries = [
        (a.data_ptr(), b.data_ptr(), *(count // word_bytes for count in span))
        for (a, b), span in zip(sides, spans, strict=True)
    ]
    table = upload(torch.tensor([value for row in (*entries, *pairs) for value in row]), device)
    # A program for each tensor fills the link to the host, and leaves the GPU to the step that runs beside it.
    num_lanes = len(pairs) if sources[0].device == targets[0].device else 1
    copy_blocks_kernel[num_lanes, len(sources)](table, len(pairs), word, **launch_options(stages=1))
