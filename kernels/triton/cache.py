"""The layout of a block, and the kernels that rotate queries and keys and fill the blocks.

A head of keys is [block_size, head_dim]. Quantized values are the reverse, so that both of attention's dots sum along
contiguous bytes. Float values are not, so that attention can mask unwritten tokens and still load whole rows.
Nor are MLA's latents, which both dots read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import CACHE_SCALES, Batch, CacheSpec, HeadTransform, LatentTransform, LayerCache
from nybble.kernels.memory import allocate_cache
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.eight_bit import encode_rows
from nybble.kernels.triton.fusion import load_sum, strides_of
from nybble.kernels.triton.int4_cache import store_keys, store_values
from nybble.kernels.triton.primitives import await_inputs, chained_options, spread
from nybble.kernels.triton.tiles import rope_rows

LARGEST_HEAD = 512
QUERY_ROWS = 16  # the heads that one program of `latent_write` turns
SPREAD_NUMBERS = 1024  # to a program of `spread_latents`


class Heads(NamedTuple):
    """The shape of one attention layer. Kernels take it as one compile-time constant."""

    num_kv_heads: int
    queries_per_key: int
    dim: int
    padded_dim: int  # a power of two, and enough for a dot
    block_size: int
    cache_dtype: str
    has_scales: bool
    rope_dim: int  # MLA: the key's width, while `dim` is the latent's. Otherwise 0
    padded_rope_dim: int
    value_hadamard_size: int
    soft_cap: float = 0.0  # of the scores, times log2(e) as they are


def _padded(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 16)


def describe_heads(cache: LayerCache, num_heads: int) -> Heads:
    spec = cache.spec
    return Heads(
        num_kv_heads=spec.num_kv_heads,
        queries_per_key=num_heads // spec.num_kv_heads,
        dim=spec.value_dim,
        padded_dim=_padded(spec.value_dim),
        block_size=cache.block_size,
        cache_dtype=spec.dtype,
        has_scales=spec.dtype in CACHE_SCALES,
        rope_dim=spec.head_dim if spec.latent_dim else 0,
        padded_rope_dim=_padded(spec.head_dim) if spec.latent_dim else 0,
        value_hadamard_size=spec.value_hadamard_size,
    )


def new_cache(spec: CacheSpec, num_blocks: int, block_size: int, device: torch.device) -> LayerCache:
    widest = max(spec.head_dim, spec.value_dim)
    if widest > LARGEST_HEAD:
        raise OptionError(
            f"This model's attention heads have {widest} dimensions, and the triton back end's tiles hold at "
            f"most {LARGEST_HEAD}. Use --backend reference."
        )
    transposes = spec.dtype in CACHE_SCALES and not spec.latent_dim
    return allocate_cache(spec, num_blocks, block_size, device, transpose_values=transposes)


@triton.jit
def _load_transformed(
    heads: tl.tensor, norm_weight: tl.tensor, rope_table: tl.tensor, positions: tl.tensor, eps: float,
    split_stride: int, SPLITS: tl.constexpr, H: tl.constexpr, ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[rows, padded_dim] in float32, from a pointer to each row's head and one to its position.

    INTERLEAVED inputs have each pair side by side, and all of the head turns. The result has its halves apart.
    """
    HALF: tl.constexpr = ROTARY_DIM // 2
    dims = tl.arange(0, H.padded_dim)[None, :]
    sources = dims % HALF * 2 + dims // HALF if INTERLEAVED else dims
    x = load_sum(heads[:, None] + sources, dims < H.dim, split_stride, SPLITS)
    if norm_weight is not None:
        norm = tl.rsqrt(tl.sum(x * x, 1) / H.dim + eps)[:, None]
        x = x * norm * tl.load(norm_weight + dims, dims < H.dim, other=0.0)
    if rope_table is not None:
        turns, partner_dims = dims < ROTARY_DIM, sources ^ 1 if INTERLEAVED else (dims + HALF) % ROTARY_DIM
        partner = load_sum(heads[:, None] + partner_dims, turns, split_stride, SPLITS)
        if norm_weight is not None:
            partner = partner * norm * tl.load(norm_weight + partner_dims)
        angles = rope_table + tl.load(positions).to(tl.int64)[:, None] * ROTARY_DIM + dims % HALF
        cos, sin = tl.load(angles, turns, other=1.0), tl.load(angles + HALF, turns, other=0.0)
        x = x * cos + tl.where(dims < HALF, -partner, partner) * sin
    return x


@triton.jit
def _store_heads(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, slot: tl.tensor, kv_head: tl.tensor, live: tl.tensor,
    H: tl.constexpr, ARE_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Keys are rotated already, since their queries are too."""
    TRANSPOSED: tl.constexpr = H.has_scales and not ARE_KEYS and not H.rope_dim
    head_block, within = slot.to(tl.int64) // H.block_size * H.num_kv_heads + kv_head, slot % H.block_size
    head_slot = head_block * H.block_size + within
    if H.cache_dtype != "int4":
        dims = tl.arange(0, H.padded_dim)[None, :]
        if H.has_scales:
            x, scale = encode_rows(x, H.cache_dtype == "fp8")
            tl.store(scales + head_slot, scale, live)
        offsets = dims * H.block_size + within[:, None] if TRANSPOSED else within[:, None] * H.dim + dims
        tl.store(codes + head_block[:, None] * (H.block_size * H.dim) + offsets, x, live[:, None] & (dims < H.dim))
    elif ARE_KEYS:
        store_keys(x, codes + head_slot * (H.dim // 4 * 3), scales + head_slot, live, H.dim)
    else:
        STRIDE: tl.constexpr = H.block_size if TRANSPOSED else 1
        rows = codes + head_block * (H.block_size * H.dim // 2) + (within if TRANSPOSED else within * (H.dim // 2))
        store_values(spread(x, H.value_hadamard_size), rows, scales + head_slot, live, STRIDE, H.dim)


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens"])
def rope_write_kernel(
    qkv: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, value_norm: tl.tensor, rope_table: tl.tensor,
    query_scales: tl.tensor, positions: tl.tensor, slots: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, num_tokens: int, eps: float, qkv_stride: int,
    split_stride: int, SPLITS: tl.constexpr, H: tl.constexpr, ROTARY_DIM: tl.constexpr, HADAMARD: tl.constexpr,
    ROWS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """A row is a token and a KV head. The grid's second axis runs over its query heads, then its key and value."""
    await_inputs(ISA)
    rows, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    live, kv_head = rows < num_tokens * H.num_kv_heads, rows % H.num_kv_heads
    token = tl.minimum(rows // H.num_kv_heads, num_tokens - 1)
    token_start, position = qkv + token.to(tl.int64) * qkv_stride, positions + token
    if part < H.queries_per_key:
        query_heads = token_start + (kv_head * H.queries_per_key + part) * H.dim
        query = _load_transformed(
            query_heads, query_norm, rope_table, position, eps, split_stride, SPLITS, H, ROTARY_DIM
        )
        if query_scales is not None:
            query *= tl.load(query_scales + tl.load(position))[:, None]
        dims = tl.arange(0, H.padded_dim)[None, :]
        offsets = (rows.to(tl.int64) * H.queries_per_key + part)[:, None] * H.dim + dims
        tl.store(queries + offsets, spread(query, HADAMARD), live[:, None] & (dims < H.dim))
    else:
        key_heads, slot = token_start + (H.num_kv_heads * H.queries_per_key + kv_head) * H.dim, tl.load(slots + token)
        key = _load_transformed(key_heads, key_norm, rope_table, position, eps, split_stride, SPLITS, H, ROTARY_DIM)
        value_heads = key_heads + H.num_kv_heads * H.dim
        value = _load_transformed(value_heads, value_norm, None, None, eps, split_stride, SPLITS, H, 0)
        _store_heads(spread(key, HADAMARD), keys, key_scales, slot, kv_head, live, H, True)
        _store_heads(value, values, value_scales, slot, kv_head, live, H, False)


def rope_write(
    qkv: Tensor,
    transform: HeadTransform,
    cache: LayerCache,
    batch: Batch,
    tile_tokens: int,
    dtype: torch.dtype,
    isa: Isa,
) -> Tensor:
    spec = cache.spec
    num_tokens, width = qkv.shape[-2:]
    num_heads = width // spec.head_dim - (0 if transform.only_queries else 2 * spec.num_kv_heads)
    heads = describe_heads(cache, num_heads)
    num_parts = heads.queries_per_key if transform.only_queries else heads.queries_per_key + 1
    queries = qkv.new_empty(num_tokens, num_heads, spec.head_dim, dtype=dtype)
    rotary_dim = 0 if transform.rope_table is None else transform.rope_table.shape[1]
    rows = rope_rows(tile_tokens, heads.padded_dim)
    rope_write_kernel[-(-num_tokens * heads.num_kv_heads // rows), num_parts](
        qkv, transform.query_norm, transform.key_norm, transform.value_norm, transform.rope_table,
        transform.query_scales, batch.positions, batch.slots, queries, cache.keys, cache.values, cache.key_scales,
        cache.value_scales, num_tokens, transform.eps, *strides_of(qkv), heads, rotary_dim, spec.hadamard_size, rows,
        **chained_options(isa),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["positions", "slots"])
def latent_write_kernel(
    queries: tl.tensor, kv: tl.tensor, norm: tl.tensor, rope_table: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    out: tl.tensor, cache: tl.tuple, eps: float, head_stride: int, query_stride: int, query_split_stride: int,
    QUERY_SPLITS: tl.constexpr, kv_stride: int, kv_split_stride: int, KV_SPLITS: tl.constexpr, LATENT: tl.constexpr,
    KEY: tl.constexpr, INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr, ROWS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some query heads of one token, or last on the grid's second axis, its latent and key."""
    await_inputs(ISA)
    token = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    position = positions + token
    if tl.program_id(1) < tl.num_programs(1) - 1:
        heads, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEY.padded_dim)[None, :]
        queries += tl.program_id(0).to(tl.int64) * query_stride
        query = _load_transformed(
            queries + tl.minimum(heads, KEY.queries_per_key - 1) * head_stride, None, rope_table, position, eps,
            query_split_stride, QUERY_SPLITS, KEY, KEY.dim, INTERLEAVED,
        )  # fmt: skip
        offsets = (token * KEY.queries_per_key + heads)[:, None] * KEY.dim + dims
        tl.store(out + offsets, spread(query, HADAMARD), (heads[:, None] < KEY.queries_per_key) & (dims < KEY.dim))
    else:
        keys, values, key_scales, value_scales = cache
        row, slot, live = kv + token * kv_stride, tl.load(slots + token), tl.full((1,), True, tl.int1)
        latent = _load_transformed(row, norm, None, None, eps, kv_split_stride, KV_SPLITS, LATENT, 0)
        key = _load_transformed(
            row + LATENT.dim, None, rope_table, position, eps, kv_split_stride, KV_SPLITS, KEY, KEY.dim, INTERLEAVED
        )
        _store_heads(latent, values, value_scales, slot, 0, live, LATENT, False)
        _store_heads(spread(key, HADAMARD), keys, key_scales, slot, 0, live, KEY, True)


def latent_write(
    queries: Tensor,
    kv: Tensor,
    transform: LatentTransform,
    cache: LayerCache,
    batch: Batch,
    dtype: torch.dtype,
    isa: Isa,
) -> Tensor:
    num_tokens, num_heads, _ = queries.shape[-3:]
    latent = describe_heads(cache, num_heads)
    key = latent._replace(dim=latent.rope_dim, padded_dim=latent.padded_rope_dim)
    turning, out = queries[..., -key.dim :], kv.new_empty(num_tokens, num_heads, key.dim, dtype=dtype)
    blocks = cache.keys, cache.values, cache.key_scales, cache.value_scales
    latent_write_kernel[num_tokens, -(-num_heads // QUERY_ROWS) + 1](
        turning, kv, transform.norm, transform.rope_table, batch.positions, batch.slots, out, blocks, transform.eps,
        turning.stride(-2), *strides_of(turning[..., 0, :]), *strides_of(kv), latent, key, transform.is_interleaved,
        cache.spec.hadamard_size, QUERY_ROWS, **chained_options(isa),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def spread_latents_kernel(
    x: tl.tensor, out: tl.tensor, num_rows: int, H: tl.constexpr, ROWS: tl.constexpr, ISA: tl.constexpr
) -> None:
    await_inputs(ISA)
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, H.padded_dim)[None, :]
    offsets, inside = rows.to(tl.int64) * H.dim + dims, (rows < num_rows) & (dims < H.dim)
    latents = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, spread(latents, H.value_hadamard_size), inside)


def spread_latents(x: Tensor, cache: LayerCache, isa: Isa) -> Tensor:
    """MLA's queries as the cached latents are rotated, or its result back. Attention has no registers left for that."""
    heads, num_rows = describe_heads(cache, x.shape[1]), x.shape[0] * x.shape[1]
    if heads.value_hadamard_size == 1:
        return x
    out, rows = torch.empty_like(x), max(SPREAD_NUMBERS // heads.padded_dim, 1)
    spread_latents_kernel[(-(-num_rows // rows),)](x, out, num_rows, heads, rows, **chained_options(isa))
    return out
