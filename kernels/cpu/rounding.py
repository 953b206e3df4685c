"""The Python side of csrc/rounding.c."""

import ctypes

import torch
from torch import Tensor

from nybble.kernels.cpu.library import load_library

TILE = 64
MAX_BEAMS = 32


class Tiles(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("count", "num_beams", "table_size")),
        *((name, ctypes.c_void_p) for name in ("own", "wanted", "left", "right", "pivots", "table")),
    ]


def round_tiles(
    own: Tensor, wanted: Tensor, left: Tensor, right: Tensor, pivots: Tensor, table: Tensor | None, num_beams: int
) -> Tensor:
    """As in `quant.methods.two_sided`. Tiles are [..., TILE, TILE], `own` is five of them, and `pivots` one row."""
    shapes = {own.shape[1:], wanted.shape, left.shape, right.shape, (*pivots.shape, TILE)}
    if len(shapes) > 1 or pivots.shape[-1] != TILE or not 0 < num_beams <= MAX_BEAMS:
        raise ValueError(f"Tiles must be {TILE} by {TILE} and as many in each argument, with 1 to {MAX_BEAMS} beams.")
    table = torch.empty(0) if table is None else table
    arrays = [tensor.float().contiguous() for tensor in (own, wanted.clone(), left, right.mT, pivots, table)]
    tiles = Tiles(wanted.numel() // TILE**2, num_beams, len(table), *map(Tensor.data_ptr, arrays))
    load_library().nybble_round_tiles(ctypes.byref(tiles))
    return arrays[1]
