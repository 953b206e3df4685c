"""Rounding that passes each error along its row, as GPTQ does, and down its column (Tseng et al., YAQA, 2025).

With E = W - Q, entry (i, j) is rounded from W + (I + down) E (I + along)^T - E, which needs only the entries above and
to the left of it. So a whole anti-diagonal is rounded at once: of tiles outside, and of entries within the tiles.
"""

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.cpu import rounding
from nybble.kernels.cpu.library import is_built

NUM_BEAMS = 8  # along each row of a tile, in C
TORCH_TILE = 16  # a tile's work grows with the fourth power of this, and the number of steps does not depend on it


def round_two_sided(
    weight: Tensor, grid: Tensor, along: Tensor, down: Tensor, pivots: Tensor, table: Tensor | None = None
) -> Tensor:
    """The levels of `weight` [blocks, M, K], whose blocks of rows pass no error to each other.

    grid: [4, blocks, M, K], `Grid.per_group` for each entry.
    along: [K, K], down: [blocks, M, M], strictly lower triangular.
    pivots: [K], those of `along`.
    table: the levels in rising order, where they are not the whole numbers within the grid's bounds.
    """
    in_c = weight.is_cpu and is_built()
    size = rounding.TILE if in_c else TORCH_TILE
    num_blocks, num_rows, width = weight.shape
    weight, grid, along, down = (_whole_tiles(matrices, size) for matrices in (weight, grid, along, down))
    tall, wide = weight.shape[1] // size, weight.shape[2] // size
    tiles = [field.view(num_blocks, tall, size, wide, size) for field in (weight, *grid)]
    levels = weight.new_empty(num_blocks, tall, size, wide, size)
    # As tile rows rise along an anti-diagonal, tile columns fall. Listing columns last to first makes both slices.
    along_own, down_own = _diagonal_tiles(along, size).flip(0), _diagonal_tiles(down, size).transpose(0, 1)
    pivots = functional.pad(pivots, (0, -width % size)).view(wide, 1, size).expand(-1, num_blocks, -1)
    along = along.view(wide, size, -1).flip(0)
    down = down.view(num_blocks, tall, size, -1).transpose(0, 1).contiguous()
    errors = weight.new_zeros(tall, num_blocks * size, wide, size)  # E
    carried = weight.new_zeros(wide, num_blocks, tall, size, size)  # E (I + along)^T
    for diagonal in range(tall + wide - 1):
        first, stop = max(0, diagonal - wide + 1), min(tall, diagonal + 1)
        rows, flipped = slice(first, stop), slice(wide - 1 - diagonal + first, wide - 1 - diagonal + stop)
        i = torch.arange(first, stop, device=weight.device)
        j, done = diagonal - i, (diagonal - first) * size
        from_left = errors[rows].flatten(2)[..., :done] @ along[flipped, :, :done].mT
        from_left = from_left.view(-1, num_blocks, size, size)
        from_above = down[rows, ..., : stop * size] @ carried[flipped, :, :stop].flatten(2, 3)
        own = torch.stack([field[:, i, :, j] for field in tiles])  # [5, tiles, blocks, size, size]
        left, right = down_own[rows], along_own[flipped, None].expand(-1, num_blocks, -1, -1)
        wanted = own[0] + from_above + left @ from_left
        if in_c:
            chosen = rounding.round_tiles(own, wanted, left, right, pivots[j], table, NUM_BEAMS)
        else:
            chosen = _round_tiles(own, wanted, left, right, table)
        error = own[0] - chosen * own[1]
        levels[:, i, :, j], errors[i, :, j] = chosen, error.flatten(1, 2)
        carried[wide - 1 - j, :, i] = from_left + error @ right.mT
    return levels.view(weight.shape)[:, :num_rows, :width]


def _round_tiles(own: Tensor, wanted: Tensor, left: Tensor, right: Tensor, table: Tensor | None) -> Tensor:
    """Within each tile, error E adds left @ E @ right^T to what is wanted of the entries that come later."""
    shape = wanted.shape
    # Mirrored left to right, an anti-diagonal is a diagonal, which torch can view.
    own, wanted = own.flatten(1, 2).flip(3), wanted.flatten(0, 1).flip(2)
    left, right = left.flatten(0, 1), right.flatten(0, 1).flip(1, 2).mT.contiguous()
    levels = torch.empty_like(wanted)
    for offset in range(TORCH_TILE - 1, -TORCH_TILE, -1):
        weight, scale, inverse, lowest, highest = own.diagonal(offset, 2, 3)
        exact, level = wanted.diagonal(offset, 1, 2) * inverse, levels.diagonal(offset, 1, 2)
        if table is None:
            torch.clamp(exact.round_(), lowest, highest, out=level)
        else:
            level.copy_(table[torch.bucketize(exact.contiguous(), (table[:-1] + table[1:]) / 2)])
        error, count = torch.addcmul(weight, level, scale, value=-1), TORCH_TILE - abs(offset)
        passed = right.narrow(1, max(offset, 0), count) * error[..., None]
        wanted.baddbmm_(left.narrow(2, max(-offset, 0), count), passed)
    return levels.flip(2).view(shape)


def _whole_tiles(matrices: Tensor, size: int) -> Tensor:
    padding = (0, -matrices.shape[-1] % size, 0, -matrices.shape[-2] % size)
    return (functional.pad(matrices, padding) if any(padding) else matrices).contiguous()


def _diagonal_tiles(feedback: Tensor, size: int) -> Tensor:
    """[..., n, n] to [..., n / size, size, size], plus the identity."""
    tiles = feedback.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).diagonal(0, -4, -2).movedim(-1, -3)
    return (tiles + torch.eye(size, device=feedback.device)).contiguous()
