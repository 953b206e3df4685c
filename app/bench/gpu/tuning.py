"""Finds the fastest tiles for this card. A tile is kept only if its code is sound and its results are right."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from nybble.app.bench.gpu.kernel_checks import ROUNDING, compare
from nybble.app.bench.gpu.report import Row
from nybble.app.bench.gpu.shapes import random_weight
from nybble.app.bench.gpu.timing import copies, microseconds
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.offline import compile_for
from nybble.kernels.triton.packing import Layout, PackedWeight
from nybble.kernels.triton.tiles import LinearTile, linear_tile
from nybble.kernels.triton.tuned import tile_key, tiles_path, write_tiles
from nybble.kernels.weights import WeightSpec

log = logging.getLogger(__name__)

LEAST_GAIN = 1.02  # less is noise
NUM_REPEATS = 200


def tune_weight(backend: TritonBackend, spec: WeightSpec, token_counts: Sequence[int]) -> Iterator[Row]:
    weights = copies(backend.pack(random_weight(spec)), backend.choose_kernel(spec).num_bytes, backend.device)
    layout = weights[0].layout
    input_bytes = 1 if layout.eight_bit_inputs else backend.dtype.itemsize
    for count in token_counts:
        x = torch.randn(count, spec.in_features, device=backend.device).to(backend.dtype)
        key, shipped = tile_key(layout, count, input_bytes), linear_tile(layout, count, input_bytes, backend.card)
        backend.tuned_tiles[key] = shipped
        time_us = partial(_time_tile, backend, key, shipped, x, weights, backend.linear(x, weights[0]))
        times = search(shipped, layout, count, time_us)
        backend.tuned_tiles[key] = best = min(times, key=times.__getitem__)
        write_tiles(tiles_path(backend.card, backend.dtype), backend.tuned_tiles)
        yield {"weight": key, "shipped_us": times[shipped], "tuned_us": times[best], "tile": str(best)}


def search(
    start: LinearTile, layout: Layout, num_tokens: int, time_us: Callable[[LinearTile], float | None]
) -> dict[LinearTile, float]:
    """One setting at a time. Returns the start and each tile that beat the one before; `time_us` may refuse one."""
    most_splits = min(8 if num_tokens <= 128 else 1, layout.num_slabs)
    choices: dict[str, Sequence[Any]] = {
        "tokens": (64, 128, 256) if num_tokens > 64 else (),
        "outputs": (64, 128),
        "splits": [each for each in (1, 2, 4, 8) if each <= most_splits and _fills_every_split(layout, each)],
        "stages": (2, 3, 4, 5),
        "warps": (4, 8) if num_tokens > 16 else (),
    }
    best, times = start, {start: time_us(start) or torch.inf}
    for setting, values in choices.items():
        for tile in [best._replace(**{setting: value}) for value in values if value != getattr(best, setting)]:
            if (found := time_us(tile)) and found * LEAST_GAIN < times[best]:
                best, times[tile] = tile, found
    return times


def _fills_every_split(layout: Layout, splits: int) -> bool:
    return (splits - 1) * -(-layout.num_slabs // splits) < layout.num_slabs


def _time_tile(
    backend: TritonBackend,
    key: str,
    shipped: LinearTile,
    x: Tensor,
    weights: list[PackedWeight],
    expected: Tensor,
    tile: LinearTile,
) -> float | None:
    def with_next_op(weight: PackedWeight) -> Tensor:  # which pays for more splits
        return backend.add(backend.project(x, weight))

    backend.tuned_tiles[key], multiply = tile, partial(backend.linear, x, weights[0])
    if backend.device.type == "cuda":
        try:
            with compile_for(backend.card) as launches:
                multiply()
        except (RuntimeError, TritonError) as error:
            log.info(f"The tile {tile} does not compile: {str(error).strip().splitlines()[-1]}")
            return None
        if any(each.faults(backend.card.shared_bytes, may_spill=tile == shipped) for each in launches):
            return None
    if compare(key, multiply, expected, ROUNDING[backend.dtype], NUM_REPEATS)["fault"]:
        return None
    return microseconds([partial(with_next_op, each) for each in weights], backend.device)
