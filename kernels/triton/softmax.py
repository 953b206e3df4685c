"""The loop that decode and prefill attention share: a running softmax over a range of one head's cached positions."""

import math

import triton
import triton.language as tl

from nybble.kernels.triton.eight_bit import FP8_LIMIT, SHIFTED_FP8_UNIT, decode_fp8, decode_int8
from nybble.kernels.triton.int4_cache import KEY_UNIT, VALUE_UNIT, into_runs, load_keys, load_values, out_of_runs
from nybble.kernels.triton.primitives import dot, finish_dot, in_shared_memory, soft_capped, spread

FP8_UNIT = tl.constexpr(SHIFTED_FP8_UNIT)
HEAD_PARTS = tl.constexpr(4)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def share_beside_sink(log_sum: tl.tensor, sinks: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """What the positions keep of a softmax that also has a sink. `head` may count on through the tokens."""
    return 1.0 / (1.0 + tl.exp2(tl.load(sinks + head % (H.num_kv_heads * H.queries_per_key)) * LOG2_E - log_sum))


@triton.jit
def decode_cached(codes: tl.tensor, H: tl.constexpr, ISA: tl.constexpr) -> tl.tensor:
    if H.cache_dtype == "fp8":
        codes = decode_fp8(codes, ISA.fp8, ISA.ptx)
    elif H.cache_dtype == "int8":
        codes = decode_int8(codes, ISA.ptx)
    return codes


@triton.jit
def load_scales(
    scales: tl.tensor, slot: tl.tensor, ARE_KEYS: tl.constexpr, H: tl.constexpr, ISA: tl.constexpr
) -> tl.tensor:
    """What decoded keys or values must be multiplied by."""
    if H.cache_dtype == "int4" and H.block_size % 2 == 0 and ISA.ptx:  # a load of under 4 bytes is not pipelined
        pairs = tl.load(scales.to(tl.pointer_type(tl.int32)) + (slot >> 1))
        loaded = tl.where(slot & 1 == 0, pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
    else:
        loaded = tl.load(scales + slot).to(tl.float32)
    if H.cache_dtype == "int4":
        loaded *= KEY_UNIT if ARE_KEYS else VALUE_UNIT
    return loaded


@triton.jit
def _load_head(pointers: tl.tensor, dims: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if H.dim == H.padded_dim else tl.load(pointers, dims < H.dim, other=0)


@triton.jit
def _score(query: tl.tensor, key: tl.tensor, ISA: tl.constexpr) -> tl.tensor:
    """On RDNA, whole queries of 512 would fill a warp's registers. There the warps each sum a part of the head."""
    if not ISA.ptx and ISA.warp_size == 32 and query.shape[1] > 256:
        PART: tl.constexpr = query.shape[1] // HEAD_PARTS
        parts = query.reshape(query.shape[0], HEAD_PARTS, PART).permute(1, 0, 2)
        score = tl.sum(dot(parts, key.reshape(HEAD_PARTS, PART, key.shape[1]), None, ISA.ptx), 0)
    else:
        score = dot(query, key, None, ISA.ptx)
    return score


@triton.jit
def _read_latents(
    query: tl.tensor, rope_query: tl.tensor, cache: tl.tuple, slot: tl.tensor, live: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, ISA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """MLA's scores, and the latents, which are read once and are also the values."""
    keys, values, key_scales, value_scales = cache
    if H.cache_dtype == "int4":
        latent = load_values(values + slot * (H.dim // 2), 1, H.dim, H.padded_dim, False, ISA.ptx)
        key = tl.trans(load_keys(keys, slot, H.rope_dim, H.padded_rope_dim, False, ISA.ptx))
    else:
        dims, rope_dims = tl.arange(0, H.padded_dim)[None, :], tl.arange(0, H.padded_rope_dim)[:, None]
        latent = tl.load(values + slot[:, None] * H.dim + dims, live[:, None] & (dims < H.dim), other=0)
        key = tl.load(keys + slot[None, :] * H.rope_dim + rope_dims, rope_dims < H.rope_dim, other=0)
        latent, key = decode_cached(latent, H, ISA), decode_cached(key, H, ISA)
    latent, key = latent.to(query.dtype), key.to(query.dtype)
    if H.has_scales:
        latent, key = in_shared_memory(latent, ISA.ptx), in_shared_memory(key, ISA.ptx)
    # Both go to shared memory before the small dot, which takes the barrier. At the large one, all the queries would
    # wait for it in registers.
    transposed = tl.trans(latent)
    rope_score = dot(rope_query, key, None, ISA.ptx)
    if ISA.ptx and query.dtype == tl.float32:  # three passes would keep the queries twice, and outgrow shared memory
        score = tl.dot(query, transposed, input_precision="ieee")
    else:
        score = _score(query, transposed, ISA)
    if H.has_scales:
        score *= load_scales(value_scales, slot, False, H, ISA)[None, :]
        rope_score *= load_scales(key_scales, slot, True, H, ISA)[None, :]
    return (score + rope_score) * scale, latent


@triton.jit
def load_rope_query(rope_queries: tl.tensor, head: tl.tensor, live: tl.tensor, H: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, H.padded_rope_dim)[None, :]
    return tl.load(rope_queries + head[:, None] * H.rope_dim + dims, live[:, None] & (dims < H.rope_dim), other=0.0)


@triton.jit
def attend(
    query: tl.tensor, rope_query: tl.tensor, own_position: tl.tensor, last_seen: tl.tensor, cache: tl.tuple,
    block_table: tl.tensor, kv_head: tl.tensor, start: tl.tensor, end: tl.tensor, scale: tl.tensor, H: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, ISA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attention of [rows, padded_dim] queries over positions start to end, and the log2 of each row's softmax sum.

    `scale` includes log2(e). A row sees from its `own_position`'s window to `last_seen`, or without them everything.
    Whole tiles are read, so slots outside the range are too. They may hold NaN, which a weight of zero would not hide.
    """
    UNIT: tl.constexpr = FP8_UNIT if H.cache_dtype == "fp8" and not ISA.fp8 else 1.0
    # A value's scale goes onto its probability. The boost undoes most of that, which would underflow in float16.
    BOOST: tl.constexpr = 256.0 if H.cache_dtype == "fp8" else 64.0 if H.has_scales else 1.0
    IS_PACKED: tl.constexpr = H.cache_dtype == "int4" and not H.rope_dim
    IN_RUNS: tl.constexpr = IS_PACKED and ISA.ptx  # AMD's operands go through shared memory
    keys, values, key_scales, value_scales = cache
    if IN_RUNS:
        query = into_runs(query, 4)
    dims = tl.arange(0, H.padded_dim)
    peak = tl.full((query.shape[0],), -1e30, tl.float32)  # finite, because a window may hide a whole tile from a row
    total = tl.zeros((query.shape[0],), tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for tile in range(start // KEYS * KEYS, end, KEYS):
        position = tl.multiple_of(tile, KEYS) + tl.arange(0, KEYS)
        live = (position < end) & (position >= start) if WINDOW else position < end
        within = (tl.arange(0, KEYS) if KEYS % H.block_size == 0 else position) % H.block_size
        # Past the end, read the last block again: the table may stop there. Pools pass 2 GiB, hence 64 bits.
        block = tl.load(block_table + tl.minimum(position // H.block_size, (end - 1) // H.block_size))
        head_block = block.to(tl.int64) * H.num_kv_heads + kv_head
        slot = head_block * H.block_size + within

        if H.rope_dim:
            score, value = _read_latents(query, rope_query, cache, slot, live, scale * UNIT, H, ISA)
        else:
            if IS_PACKED:
                key = tl.trans(load_keys(keys, slot, H.dim, H.padded_dim, IN_RUNS, ISA.ptx))
            else:
                key = decode_cached(_load_head(keys + slot[None, :] * H.dim + dims[:, None], dims[:, None], H), H, ISA)
            score = _score(query, key.to(query.dtype), ISA)
            score *= (load_scales(key_scales, slot, True, H, ISA) * (scale * UNIT))[None, :] if H.has_scales else scale
        if H.soft_cap > 0:
            score = soft_capped(score, H.soft_cap)
        if own_position is None:
            visible = live[None, :]
        else:
            visible = position[None, :] <= last_seen[:, None]
            if WINDOW:
                visible &= position[None, :] > own_position[:, None] - WINDOW
        score = tl.where(visible, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, shrink = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weight, 1)

        if IS_PACKED:
            rows = values + (head_block * (H.dim // 2 * H.block_size) + within)
            value = load_values(rows, H.block_size, H.dim, H.padded_dim, IN_RUNS, ISA.ptx)
        elif H.has_scales and not H.rope_dim:
            offsets = (head_block * (H.dim * H.block_size) + within)[:, None] + dims[None, :] * H.block_size
            value = decode_cached(_load_head(values + offsets, dims[None, :], H), H, ISA)
            if ISA.fp8 and H.cache_dtype == "fp8":  # only the hardware cast makes NaN of a byte, and `maximum` drops it
                value = tl.maximum(value, tl.full((), -FP8_LIMIT, tl.float16))
        elif not H.rope_dim:
            inside = live[:, None] & (dims[None, :] < H.dim)
            value = tl.load(values + slot[:, None] * H.dim + dims[None, :], inside, other=0.0)
        if H.has_scales:
            weight *= tl.where(live, load_scales(value_scales, slot, False, H, ISA) * BOOST, 0.0)[None, :]
        acc = finish_dot(dot(weight.to(query.dtype), value.to(query.dtype), acc * shrink[:, None], ISA.ptx), ISA.ptx)
        peak = new_peak
    if IS_PACKED:
        acc = spread(out_of_runs(acc, 2) if IN_RUNS else acc, H.value_hadamard_size)
    return acc * ((1.0 / total) * (UNIT / BOOST))[:, None], peak + tl.log2(total)
