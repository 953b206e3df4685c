"""Beam search over the trellis, for a run of columns in rows that pass no error to each other."""

from typing import Protocol

import torch
from torch import Tensor

from nybble.kernels.cpu.calls import Native, SearchStruct
from nybble.kernels.cpu.library import is_built
from nybble.kernels.trellis import MULTIPLIER, WORD, level_table


class Search(Protocol):
    device: torch.device
    run: int  # the most columns of a call. Only one path of each row outlives it
    num_rows: int  # that a call needs to be efficient

    def __call__(self, wanted: Tensor, passed: Tensor, costs: Tensor, carries: Tensor) -> Tensor:
        """[rows, run] uint8 places in `level_table`, with a low sum of `costs` [run] times squared misses.

        A miss is what is wanted of an entry less its level. Times passed[j, i], that of entry j adds to what is wanted
        of a later entry i. `carries` [rows] int64 are what the symbols before add to the hash, and move on in place.
        """


def open_search(bits: int, device: torch.device) -> Search:
    """The host searches for a GPU too, if it can: each step is too small to be worth the dozens of launches."""
    return NativeSearch(bits) if is_built() else TorchSearch(bits, device)


class NativeSearch:
    device = torch.device("cpu")
    run = 768  # as in csrc/trellis_search.c
    num_rows = 8
    beam = 32

    def __init__(self, bits: int) -> None:
        self._bits, self._levels = bits, level_table(bits)
        self._native = Native("portable", torch.get_num_threads())

    def __call__(self, wanted: Tensor, passed: Tensor, costs: Tensor, carries: Tensor) -> Tensor:
        num_rows, run = wanted.shape
        if run > self.run or run % WORD or (passed.shape, len(costs), len(carries)) != ((run, run), run, num_rows):
            raise ValueError(f"A run is whole words of {WORD}, at most {self.run} columns, and alike in each argument.")
        indices, moved = torch.empty(num_rows, run, dtype=torch.uint8), carries.long().contiguous()
        arrays = [self._levels, *(each.float().contiguous() for each in (wanted, passed, costs)), moved, indices]
        pointers = [array.data_ptr() for array in arrays]
        self._native.search_trellis(SearchStruct(num_rows, run, self._bits, self.beam, MULTIPLIER, *pointers))
        carries.copy_(moved)
        return indices


class TorchSearch:
    """Every path carries all that is still wanted of it, so the work on a weight grows with the run."""

    run = 128
    num_rows = 32
    beam = 16

    def __init__(self, bits: int, device: torch.device) -> None:
        self.device, self._levels = device, level_table(bits).to(device)

    def __call__(self, wanted: Tensor, passed: Tensor, costs: Tensor, carries: Tensor) -> Tensor:
        levels, sides = self._levels, torch.tensor([0, 4], device=self.device)
        rows = torch.arange(len(wanted), device=self.device)[:, None]
        wanted, totals = wanted[:, None], torch.zeros_like(wanted[:, :1])  # the second axis is the paths
        carry, product, steps = carries[:, None], torch.zeros_like(carries[:, None]), []
        for column, cost in enumerate(costs):
            shift, own = 2 * (column % WORD), wanted[..., 0].contiguous()
            hashed = (product + carry) >> shift & 3
            below = (torch.bucketize(own, levels, right=True) - 1 - hashed).clamp_(0, len(levels) - 5) & ~3
            indices = (below + hashed)[..., None] + sides
            misses = own[..., None] - levels[indices]
            totals = (totals[..., None] + cost * misses.square()).flatten(1)
            totals, children = totals.topk(min(self.beam, totals.shape[1]), largest=False)
            parents, indices, misses = children // 2, *(each.flatten(1)[rows, children] for each in (indices, misses))
            wanted = wanted[rows, parents, 1:].addcmul_(misses[..., None], passed[column, column + 1 :])
            carry, product = carry[rows, parents], product[rows, parents] + (indices >> 2 & 3) * (MULTIPLIER << shift)
            if column % WORD == WORD - 1:
                carry, product = product >> 32, torch.zeros_like(product)
            steps.append((parents, indices))

        carries.copy_(carry[:, 0])
        path, chosen = torch.zeros_like(rows), []
        for parents, indices in reversed(steps):
            chosen.append(indices[rows, path])
            path = parents[rows, path]
        return torch.cat(chosen[::-1], 1).to(torch.uint8)
