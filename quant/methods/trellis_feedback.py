"""The search over the trellis, with error feedback along the rows and down the columns as in `two_sided`.

Runs of columns are rounded in turn, and each hands its errors to the later ones as a block does in GPTQ. Within a run
the rows go a few at a time, and hand theirs down.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from nybble.kernels.threads import torch_threads
from nybble.kernels.trellis import level_table
from nybble.quant.methods.trellis_search import Search

PLAIN_ROWS = 1024  # that are searched at once


def search_plainly(search: Search, values: Tensor) -> Tensor:
    """[N, K] places in `level_table` near `values`, which are in the levels' units."""

    def of_rows(rows: Tensor) -> Tensor:
        carries, runs = rows.new_zeros(len(rows), dtype=torch.long), []
        for wanted in rows.split(search.run, 1):
            run = wanted.shape[1]
            runs.append(search(wanted, rows.new_zeros(run, run), rows.new_ones(run), carries))
        return torch.cat(runs, 1)

    return torch.cat([of_rows(rows.to(search.device)) for rows in values.split(PLAIN_ROWS)]).to(values.device)


def search_two_sided(search: Search, bits: int, values: Tensor, along: Tensor, pivots: Tensor, down: Tensor) -> Tensor:
    """The same for `values` [blocks, M, K], whose blocks of rows pass no error to each other.

    along [K, K] and pivots [K], and down [blocks, M, M], are as `feedback` gives them.
    """
    num_blocks, height, width = values.shape
    levels, down = level_table(bits).to(values.device), _between_groups(down, search.num_rows).to(search.device)
    carries = torch.zeros(height, num_blocks, dtype=torch.long, device=search.device)
    indices, errors = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    for start in range(0, width, search.run):
        run = slice(start, start + search.run)
        identity = torch.eye(len(pivots[run]), device=values.device)
        inverse = solve_triangular(along[run, run].T, identity, upper=True, unitriangular=True)
        wanted = values[..., run] + errors[..., :start] @ along[run, :start].T @ inverse
        arguments = wanted, (-inverse).triu_(1).contiguous(), pivots[run] / pivots[run].mean(), levels
        indices[..., run] = _search_down(search, down, carries, *(each.to(search.device) for each in arguments))
        errors[..., run] = values[..., run] - levels[indices[..., run].int()]
    return indices


def _search_down(
    search: Search, down: Tensor, carries: Tensor, wanted: Tensor, passed: Tensor, costs: Tensor, levels: Tensor
) -> Tensor:
    num_blocks, height, run = wanted.shape
    indices, errors = torch.empty_like(wanted, dtype=torch.uint8), torch.empty_like(wanted)
    with torch_threads(1):  # or torch's would spin on the cores that the search needs
        for start in range(0, height, search.num_rows):
            rows = slice(start, start + search.num_rows)
            shifted = torch.baddbmm(wanted[:, rows], down[:, rows, :start], errors[:, :start])
            chosen = search(shifted.transpose(0, 1).flatten(0, 1), passed, costs, carries[rows].view(-1))
            indices[:, rows] = chosen.view(-1, num_blocks, run).transpose(0, 1)
            errors[:, rows] = wanted[:, rows] - levels[indices[:, rows].int()]
    return indices


def _between_groups(down: Tensor, size: int) -> Tensor:
    """The best feedback where the rows of each group are rounded at once, and so take none from each other."""
    grouped = torch.zeros_like(down)
    for start in range(size, down.shape[1], size):
        rows = slice(start, start + size)
        own, earlier = down[:, rows, rows], down[:, rows, :start]
        grouped[:, rows, :start] = solve_triangular(own, earlier, upper=False, unitriangular=True)
    return grouped
