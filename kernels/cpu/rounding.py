"""The Python side of csrc/rounding.c."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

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
    table = torch.empty(0) if table is None else table.float().contiguous()
    levels = wanted.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    by_tile = [tensor.reshape(-1, TILE, TILE) for tensor in (levels, left, right.mT)]
    threads = torch.get_num_threads()
    parts = [own.reshape(len(own), -1, TILE, TILE).chunk(threads, 1)]
    parts += [tensor.chunk(threads) for tensor in (*by_tile, pivots.reshape(-1, TILE))]
    shares = [[*(tensor.float().contiguous() for tensor in share), table] for share in zip(*parts, strict=True)]

    def round_share(arrays: list[Tensor]) -> None:
        tiles = Tiles(len(arrays[1]), num_beams, len(table), *map(Tensor.data_ptr, arrays))
        load_library().nybble_round_tiles(ctypes.byref(tiles))

    with ThreadPoolExecutor(len(shares)) as pool:  # the calls release the interpreter lock
        list(pool.map(round_share, shares))
    return levels
