"""From a row of logits to a token, with no sort and no word from the host. `Backend.draw` says what is drawn.

One program takes one row, so no sum's order follows the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels import backend
from nybble.kernels.backend import Sampling
from nybble.kernels.triton.tiles import launch_options

HEAT = tl.constexpr(backend.HEAT)
TILE_HEATS = tl.constexpr(32)
ONE_BITS = tl.constexpr(0x3F800000)
NUM_WARPS = 8


@triton.jit
def tile_tokens(first: tl.tensor) -> tl.tensor:
    return first + tl.arange(0, TILE_HEATS)[:, None] * HEAT + tl.arange(0, HEAT)[None, :]


@triton.jit
def weigh(row: tl.tensor, tokens: tl.tensor, peak: tl.tensor, temperature: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.exp((tl.load(row + tokens, tokens < WIDTH, other=float("-inf")) - peak) / temperature)


@triton.jit
def first_largest(values: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of values that are not NaN."""
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, indices, 2**31 - 1))


@triton.jit
def likeliest(row: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    peaks, owners = tl.full((TILE_HEATS, HEAT), float("-inf"), tl.float32), tl.zeros((TILE_HEATS, HEAT), tl.int32)
    for first in range(0, WIDTH, TILE_HEATS * HEAT):
        tokens = tile_tokens(first)
        logits = tl.load(row + tokens, tokens < WIDTH, other=float("-inf"))
        peaks, owners = tl.where(logits > peaks, logits, peaks), tl.where(logits > peaks, tokens, owners)
    return first_largest(peaks, owners)


@triton.jit
def log_sum_exp_kernel(logits: tl.tensor, out: tl.tensor, stride: int, WIDTH: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * stride
    peak, _ = likeliest(row, WIDTH)
    sums = tl.zeros((TILE_HEATS, HEAT), tl.float32)
    for first in range(0, WIDTH, TILE_HEATS * HEAT):
        sums += weigh(row, tile_tokens(first), peak, 1.0, WIDTH)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(sums)))


def log_sum_exp(logits: Tensor) -> Tensor:
    out = logits.new_empty(len(logits))
    log_sum_exp_kernel[(len(logits),)](logits, out, logits.stride(0), logits.shape[1], **launch_options(NUM_WARPS))
    return out


@triton.jit
def measure(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr,
    COUNTING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The number, or the sum, of the weights from `floor` up."""
    sums = tl.zeros((TILE_HEATS, HEAT), tl.float32)
    for first in range(0, WIDTH, TILE_HEATS * HEAT):
        weights = weigh(row, tile_tokens(first), peak, temperature, WIDTH)
        sums += tl.where(weights >= floor, 1.0 if COUNTING else weights, 0.0)
    return tl.sum(sums)


@triton.jit
def highest_floor(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr,
    COUNTING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Up to 1, whose measure reaches `wanted`. Positive floats are ordered as their bits are."""
    low, high = tl.full((), 0, tl.int32), tl.full((), ONE_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        reaches = measure(row, peak, temperature, middle.to(tl.float32, bitcast=True), WIDTH, COUNTING) >= wanted
        low, high = tl.where(reaches, middle, low), tl.where(reaches, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def race(weights: tl.tensor, key: tl.tensor, noise_indices: tl.tensor) -> tl.tensor:
    """Each weight over its exponential noise."""
    bits = key + (noise_indices + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    uniform = tl.minimum(((bits >> 32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # 1 - uniform would lose a small one's bits.
    return weights / tl.where(uniform < 2.0**-7, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))


@triton.jit
def draw_kernel(
    logits: tl.tensor, settings: tl.tensor, keys: tl.tensor, token_ids: tl.tensor, stride: int, WIDTH: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, settings = logits + index * stride, settings + 4 * index
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    peak, token_id = likeliest(row, WIDTH)
    if temperature > 0:
        floor = tl.full((), 0.0, tl.float32)
        if top_k > 0:
            floor = highest_floor(row, peak, temperature, top_k, WIDTH, True)
        if top_p < 1:
            wanted = top_p * measure(row, peak, temperature, floor, WIDTH, False)
            floor = tl.maximum(floor, highest_floor(row, peak, temperature, wanted, WIDTH, False))
        floor, key = tl.maximum(floor, tl.load(settings + 3)), tl.load(keys + index).to(tl.uint64, bitcast=True)

        best, leaders = tl.zeros((TILE_HEATS,), tl.float32), tl.zeros((TILE_HEATS,), tl.int32)
        for first in range(0, WIDTH, TILE_HEATS * HEAT):
            weights, heats = weigh(row, tile_tokens(first), peak, temperature, WIDTH), tl.arange(0, TILE_HEATS)
            heats += first // HEAT
            scores = race(tl.sum(tl.where(weights >= floor, weights, 0.0), 1), key, heats + HEAT)
            best, leaders = tl.where(scores > best, scores, best), tl.where(scores > best, heats, leaders)
        _, heat = first_largest(best, leaders)
        lanes = tl.arange(0, HEAT)
        runners = weigh(row, heat * HEAT + lanes, peak, temperature, WIDTH)
        _, token_id = first_largest(race(tl.where(runners >= floor, runners, 0.0), key, lanes), heat * HEAT + lanes)
    tl.store(token_ids + index, token_id)


def draw(logits: Tensor, sampling: Sampling) -> Tensor:
    token_ids = logits.new_empty(len(logits), dtype=torch.int64)
    draw_kernel[(len(logits),)](
        logits, sampling.settings, sampling.keys, token_ids, logits.stride(0), logits.shape[1],
        **launch_options(NUM_WARPS),
    )  # fmt: skip
    return token_ids
