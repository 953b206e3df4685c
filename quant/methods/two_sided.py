"""Rounding that passes each error along its row, as GPTQ does, and down its column (Tseng et al., YAQA, 2025).

With E = W - Q, entry (i, j) is rounded from W + (I + down) E (I + along)^T - E, which needs only the entries above and
to the left of it. So a whole anti-diagonal is rounded at once: of tiles outside, and of entries within the tiles.
"""

import torch
from torch import Tensor
from torch.nn import functional

TILE = 16  # a tile's work grows with the fourth power of this, and the number of steps does not depend on it


def round_two_sided(weight: Tensor, grid: Tensor, along: Tensor, down: Tensor) -> Tensor:
    """The levels of `weight` [blocks, M, K], whose blocks of rows pass no error to each other.

    grid: [4, blocks, M, K], `Grid.per_group` for each entry.
    along: [K, K], down: [blocks, M, M], strictly lower triangular.
    """
    num_blocks, num_rows, width = weight.shape
    weight, grid, along, down = map(_whole_tiles, (weight, grid, along, down))
    tall, wide = weight.shape[1] // TILE, weight.shape[2] // TILE
    tiles = torch.cat([weight[None], grid]).view(5, num_blocks, tall, TILE, wide, TILE)
    levels = weight.new_empty(num_blocks, tall, TILE, wide, TILE)
    # As tile rows rise along an anti-diagonal, tile columns fall. Listing columns last to first makes both slices.
    along_own, down_own = _diagonal_tiles(along).flip(0), _diagonal_tiles(down).transpose(0, 1)
    along = along.view(wide, TILE, -1).flip(0)
    down = down.view(num_blocks, tall, TILE, -1).transpose(0, 1).contiguous()
    errors = weight.new_zeros(tall, num_blocks * TILE, wide, TILE)  # E
    carried = weight.new_zeros(wide, num_blocks, tall, TILE, TILE)  # E (I + along)^T
    for diagonal in range(tall + wide - 1):
        first, stop = max(0, diagonal - wide + 1), min(tall, diagonal + 1)
        rows, flipped = slice(first, stop), slice(wide - 1 - diagonal + first, wide - 1 - diagonal + stop)
        i = torch.arange(first, stop, device=weight.device)
        j, done = diagonal - i, (diagonal - first) * TILE
        from_left = errors[rows].flatten(2)[..., :done] @ along[flipped, :, :done].mT
        from_left = from_left.view(-1, num_blocks, TILE, TILE)
        from_above = down[rows, ..., : stop * TILE] @ carried[flipped, :, :stop].flatten(2, 3)
        own = tiles[:, :, i, :, j].transpose(0, 1)  # [5, tiles, blocks, TILE, TILE]
        left, right = down_own[rows], along_own[flipped, None].expand(-1, num_blocks, -1, -1)
        chosen = _round_tiles(own, own[0] + from_above + left @ from_left, left, right)
        error = own[0] - chosen * own[1]
        levels[:, i, :, j], errors[i, :, j] = chosen, error.flatten(1, 2)
        carried[wide - 1 - j, :, i] = from_left + error @ right.mT
    return levels.view(weight.shape)[:, :num_rows, :width]


def _round_tiles(own: Tensor, wanted: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Within each tile, error E adds left @ E @ right^T to what is wanted of the entries that come later."""
    shape = wanted.shape
    # Mirrored left to right, an anti-diagonal is a diagonal, which torch can view.
    own, wanted = own.flatten(1, 2).flip(3), wanted.flatten(0, 1).flip(2)
    left, right = left.flatten(0, 1), right.flatten(0, 1).flip(1, 2).mT.contiguous()
    levels = torch.empty_like(wanted)
    for offset in range(TILE - 1, -TILE, -1):
        weight, scale, inverse, lowest, highest = own.diagonal(offset, 2, 3)
        level = (wanted.diagonal(offset, 1, 2) * inverse).round_()
        level = torch.clamp(level, lowest, highest, out=levels.diagonal(offset, 1, 2))
        error, count = torch.addcmul(weight, level, scale, value=-1), TILE - abs(offset)
        passed = right.narrow(1, max(offset, 0), count) * error[..., None]
        wanted.baddbmm_(left.narrow(2, max(-offset, 0), count), passed)
    return levels.flip(2).view(shape)


def _whole_tiles(matrices: Tensor) -> Tensor:
    return functional.pad(matrices, (0, -matrices.shape[-1] % TILE, 0, -matrices.shape[-2] % TILE)).contiguous()


def _diagonal_tiles(feedback: Tensor) -> Tensor:
    """[..., n, n] to [..., n / TILE, TILE, TILE], plus the identity."""
    tiles = feedback.unflatten(-1, (-1, TILE)).unflatten(-3, (-1, TILE)).diagonal(0, -4, -2).movedim(-1, -3)
    return (tiles + torch.eye(TILE, device=feedback.device)).contiguous()
