"""rope_write and attention are tested as a pair, because the layout between them is the back end's own."""

import math
from dataclasses import replace

import pytest
import torch

from nybble.kernels.backend import CacheSpec, HeadTransform
from tests.kernels.conftest import BACKENDS, on_each_kind_of_backend
from tests.kernels.inputs import ROUNDING, activations, make_batch, poison, worst_row_error

CASES = {
    "fp8": {},
    "int8": {"cache_dtype": "int8"},
    "int8-odd-head": {"cache_dtype": "int8", "head_dim": 12, "rotary_dim": 12},
    "int8-head-96": {"cache_dtype": "int8", "head_dim": 96, "heads": 2, "value_norm": True},
    "int4": {"cache_dtype": "int4"},
    "int4-head-80": {"cache_dtype": "int4", "head_dim": 80, "rotary_dim": 32, "heads": 2, "block_size": 5},
    "float16": {"cache_dtype": "float16"},
    "bfloat16": {"cache_dtype": "bfloat16"},
    "float32": {"cache_dtype": "float32"},
    "one-query-per-key": {"heads": 2, "kv_heads": 2, "head_dim": 128, "block_size": 32},
    "one-key-head": {"heads": 7, "kv_heads": 1, "head_dim": 32, "block_size": 256},
    "odd-head-partial-rope": {"head_dim": 96, "rotary_dim": 72},
    "small-head-odd-blocks": {"head_dim": 12, "rotary_dim": 12, "block_size": 5},
    "blocks-of-one": {"block_size": 1},
    "head-norms": {"norms": True},
    "sinks-value-norm": {"sinks": True, "value_norm": True, "heads": 4},
    "no-rope": {"rotary_dim": 0},
    "window": {"window": 21},
    "window-of-one": {"window": 1, "cache_dtype": "float32"},
}
VARIANTS = {
    "soft-cap": {"soft_cap": 1.5, "sinks": True},
    "query-scales": {"query_scales": True, "cache_dtype": "int8", "rotary_dim": 0},
    "encoder": {"two_way_span": 999, "heads": 2, "head_dim": 32, "cache_dtype": "float32"},
    "images-in-a-window": {"two_way_span": 9, "window": 21, "cache_dtype": "float16"},
    "int4-tiny-head": {"cache_dtype": "int4", "head_dim": 12, "block_size": 1},
    "int4-head-96": {"cache_dtype": "int4", "head_dim": 96, "heads": 2, "value_norm": True, "norms": True},
    "int4-head-128": {"cache_dtype": "int4", "head_dim": 128, "heads": 5, "kv_heads": 1, "block_size": 32},
    "int4-head-256": {"cache_dtype": "int4", "head_dim": 256, "rotary_dim": 64, "heads": 2, "kv_heads": 1},
    "int4-head-512": {"cache_dtype": "int4", "head_dim": 512, "heads": 1, "kv_heads": 1},
    "int4-soft-cap": {"cache_dtype": "int4", "soft_cap": 1.5, "sinks": True, "query_scales": True},
    "int4-images-in-a-window": {"cache_dtype": "int4", "two_way_span": 9, "window": 21},
}
QUICK_ON_TRITON = {("triton-float16", "fp8"), ("triton-bfloat16", "sinks-value-norm"), ("triton-float32", "window")}
# Each sequence's last chunk, as (tokens already cached, length): decodes and prefills round block and tile edges.
CHUNKS = [(0, 1), (16, 17), (127, 128), (280, 281), (0, 17), (62, 65), (90, 140)]


def as_cached(heads, cache_dtype, are_keys=False):
    if cache_dtype == "int4":
        return rounded_to_bits(heads, 6) if are_keys else spread(rounded_to_bits(spread(heads), 4))
    if cache_dtype not in ("fp8", "int8"):
        return heads.to(getattr(torch, cache_dtype)).double()
    scale = heads.abs().amax(-1, keepdim=True) / (448 if cache_dtype == "fp8" else 127)
    codes = (heads / scale).to(torch.float8_e4m3fn).double() if cache_dtype == "fp8" else (heads / scale).round()
    return codes * scale


def rounded_to_bits(heads, bits):
    """The number that is furthest from zero gets the lowest code."""
    extreme = heads.gather(-1, heads.abs().argmax(-1, keepdim=True))
    scale = (extreme / -(2 ** (bits - 1))).bfloat16().double()
    return (heads / scale).round().clamp_max(2 ** (bits - 1) - 1) * scale


def rotated(heads, norm_weight, angles):
    """Rope as a complex multiplication."""
    if norm_weight is not None:
        heads = heads / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm_weight
    half = angles.shape[1]
    turned = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * (1j * angles[: len(heads), None]).exp()
    return torch.cat([turned.real, turned.imag, heads[..., 2 * half :]], -1)


def spread(heads):
    """By Sylvester's matrix, in runs of the largest power of two that divides a head."""
    size = math.gcd(heads.shape[-1], 512)
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    return (heads.unflatten(-1, (-1, size)) @ signs.double() / size**0.5).flatten(-2)


def check_attention(
    backend, heads=6, kv_heads=2, head_dim=64, rotary_dim=None, block_size=16, cache_dtype="fp8", window=None,
    norms=False, sinks=False, value_norm=False, soft_cap=None, query_scales=False, two_way_span=0,
):  # fmt: skip
    rotary_dim, device = head_dim if rotary_dim is None else rotary_dim, backend.device
    angles = torch.rand(281, rotary_dim // 2, dtype=torch.float64) * 6
    query_weight, key_weight = torch.rand(2, head_dim) + 0.5 if norms else (None, None)
    value_weight = torch.rand(head_dim) + 0.5 if value_norm else None
    rope_table = torch.cat([angles.cos(), angles.sin()], 1).float().to(device) if rotary_dim else None
    transform, sink = HeadTransform(rope_table, eps=1e-6), torch.linspace(-3, 6, heads)
    if norms:
        transform = replace(transform, query_norm=query_weight.to(device), key_norm=key_weight.to(device))
    if value_norm:
        transform = replace(transform, value_norm=value_weight.to(device))
    factors = torch.linspace(1, 3, 281) if query_scales else torch.ones(281)
    if query_scales:
        transform = replace(transform, query_scales=factors.to(device))

    def visible_end(position, length):
        return min((position // two_way_span + 1) * two_way_span, length) if two_way_span else position + 1

    sizes = [-(-length // block_size) for _, length in CHUNKS]
    tables = [part.tolist() for part in (torch.randperm(sum(sizes)) + 1).split(sizes)]
    cache = backend.new_cache(CacheSpec(kv_heads, head_dim, cache_dtype), sum(sizes) + 1, block_size)
    poison(cache)
    qkv = [activations(backend, length, (heads + 2 * kv_heads) * head_dim) for _, length in CHUNKS]
    for rows, table, (start, _) in zip(qkv, tables, CHUNKS, strict=True):
        if start:
            backend.rope_write(
                rows[:start].clone(), transform, cache, make_batch([(0, start)], [table], block_size, device)
            )
        if window:
            released = max(start - window + 1, 0) // block_size
            table[:released] = [0] * released

    batch = make_batch(CHUNKS, tables, block_size, device)
    if two_way_span:
        ends = [visible_end(position, length) for start, length in CHUNKS for position in range(start, length)]
        batch = replace(batch, visible_ends=batch.slots.new_tensor(ends))
    last_chunks = torch.cat([rows[start:] for rows, (start, _) in zip(qkv, CHUNKS, strict=True)])
    queries = backend.rope_write(last_chunks, transform, cache, batch)
    if value_norm:  # a layer that reuses these keys must leave them alone
        alone = backend.rope_write(
            last_chunks[:, : heads * head_dim], replace(transform, only_queries=True), cache, batch
        )
        assert torch.equal(alone, queries)
    got = backend.attention(queries, cache, batch, 0.11, window, None, sink.to(device) if sinks else None, soft_cap)

    expected_queries, expected = [], []
    for rows, (start, length) in zip(qkv, CHUNKS, strict=True):
        q, k, v = rows.double().cpu().view(length, -1, head_dim).split([heads, kv_heads, kv_heads], 1)
        q, k, v = (
            rotated(q, query_weight, angles) * factors[:length, None, None],
            rotated(k, key_weight, angles),
            rotated(v, value_weight, angles[:, :0]),
        )
        if cache_dtype in ("int8", "int4"):
            q, k = spread(q), spread(k)
        k, v = as_cached(k, cache_dtype, are_keys=True), as_cached(v, cache_dtype)
        k, v = (part.repeat_interleave(heads // kv_heads, 1) for part in (k, v))
        expected_queries.append(q[start:])
        for position in range(start, length):
            seen = slice(max(position + 1 - (window or length), 0), visible_end(position, length))
            scores = torch.einsum("hd,thd->ht", q[position], k[seen]) * 0.11
            weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).exp()
            weights /= weights.sum(1, keepdim=True) + sinks * sink.exp()[:, None]
            expected.append(torch.einsum("ht,thd->hd", weights, v[seen]))
    assert worst_row_error(queries, torch.cat(expected_queries)) < ROUNDING[backend.dtype]
    # A value on a rounding boundary may take the neighbouring code, which 16-bit inputs make common.
    boundary = 0 if cache_dtype == "float32" else 3e-3 if backend.dtype == torch.float32 else 1e-2
    assert worst_row_error(got, torch.stack(expected)) < ROUNDING[backend.dtype] + boundary


def on_backend(name, case):
    """The interpreter takes seconds for a case, so `make test` has a few of them."""
    is_long = name.startswith("triton") and (name, case) not in QUICK_ON_TRITON
    return pytest.param(name, case, marks=[pytest.mark.long] * is_long)


@pytest.mark.parametrize(
    ("backend", "case"), [on_backend(name, case) for name in BACKENDS for case in CASES], indirect=["backend"]
)
def test_attention_matches_softmax_over_the_rounded_cache(backend, case):
    check_attention(backend, **CASES[case])


@on_each_kind_of_backend(VARIANTS)
def test_variants_of_attention(backend, name):
    check_attention(backend, **VARIANTS[name])


def test_fp8_codes_equal_torch_for_every_float16_in_range(backend):
    """A one-token sequence attends to its own value alone, so attention returns what the cache holds."""
    values = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16)  # 0 to 448
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % 127)]).view(-1, 127)
    values = torch.cat([values, torch.full((len(values), 1), 448.0)], 1)  # makes every scale 1
    values = values.view(-1, 8, 128).to(backend.dtype)
    count = len(values)
    cache = backend.new_cache(CacheSpec(8, 128, "fp8"), count + 1, 16)
    batch = make_batch([(0, 1)] * count, [[i + 1] for i in range(count)], 16, backend.device)
    qkv = torch.cat([torch.zeros_like(values), torch.zeros_like(values), values], 1).flatten(1).to(backend.device)
    got = backend.attention(backend.rope_write(qkv, HeadTransform(), cache, batch), cache, batch, 1.0, None)
    assert torch.equal(got.float().cpu(), values.to(torch.float8_e4m3fn).float().flatten(1))
