"""The Python side of csrc/rounding.c."""

import ctypes

import torch
from torch import Tensor

from nybble.kernels.cpu.library import load_library

TILE = 64


def round_tiles(own: Tensor, wanted: Tensor, left: Tensor, right: Tensor, table: Tensor | None) -> Tensor:
    """As in `quant.methods.two_sided`. All but `own`, which is five such tensors, are [..., TILE, TILE]."""
    if not own.shape[1:] == wanted.shape == left.shape == right.shape or wanted.shape[-2:] != (TILE, TILE):
        raise ValueError(f"Tiles must be {TILE} by {TILE}, and as many in each argument.")
    table = torch.empty(0) if table is None else table
    arrays = [tensor.float().contiguous() for tensor in (own, wanted.clone(), left, right.mT, table)]
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in arrays]
    load_library().nybble_round_tiles(ctypes.c_int64(wanted.numel() // TILE**2), *pointers, ctypes.c_int64(len(table)))
    return arrays[1]
