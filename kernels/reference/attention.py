"""Rope, the cache write and paged attention, one sequence at a time. Blocks are [kv_heads, block_size, head_dim]."""

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import CACHE_CODE_LIMITS, Batch, HeadTransform, LatentTransform, LayerCache

SMALLEST_PEAK = 1e-12  # keeps the scale of an all-zero head above zero
MAX_SCORES = 2**23  # at a time, so that a deep chunk takes no more memory than a shallow one


def _transform(heads: Tensor, norm_weight: Tensor | None, transform: HeadTransform, positions: Tensor) -> Tensor:
    if norm_weight is not None:
        heads = functional.rms_norm(heads, norm_weight.shape, norm_weight, transform.eps)
    if transform.rope_table is None:
        return heads
    cos, sin = transform.rope_table[positions, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _spread(heads: Tensor, size: int) -> Tensor:
    matrix = heads.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]), matrix)
    return heads if size == 1 else (heads.unflatten(-1, (-1, size)) @ matrix).flatten(-2) * size**-0.5


def _store(heads: Tensor, codes: Tensor, scales: Tensor | None, cache: LayerCache, slots: Tensor) -> None:
    at = slots // cache.block_size, slice(None), slots % cache.block_size
    if scales is not None:
        limit = CACHE_CODE_LIMITS[cache.spec.dtype]
        scale = heads.abs().amax(-1).clamp_min(SMALLEST_PEAK) / limit
        scales[at] = scale
        heads = (heads / scale[..., None]).clamp(-limit, limit)
        heads = heads.to(torch.float8_e4m3fn).view(torch.uint8) if cache.spec.dtype == "fp8" else heads.round()
    codes[at] = heads.to(codes.dtype)


def _fetch(codes: Tensor, scales: Tensor | None, cache: LayerCache, table: Tensor, positions: Tensor) -> Tensor:
    """[kv_heads, positions, head_dim] in float32."""
    at = table[positions // cache.block_size], slice(None), positions % cache.block_size
    heads = (codes[at].view(torch.float8_e4m3fn) if cache.spec.dtype == "fp8" else codes[at]).float()
    return (heads if scales is None else heads * scales[at][..., None]).transpose(0, 1)


def rope_write(qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
    heads, num_kv_heads = qkv.float().unflatten(1, (-1, cache.spec.head_dim)), cache.spec.num_kv_heads
    if not transform.only_queries:
        heads, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], 1)
        keys = _spread(_transform(keys, transform.key_norm, transform, batch.positions), cache.spec.hadamard_size)
        if transform.value_norm is not None:
            values = functional.rms_norm(values, transform.value_norm.shape, transform.value_norm, transform.eps)
        _store(keys, cache.keys, cache.key_scales, cache, batch.slots)
        _store(values, cache.values, cache.value_scales, cache, batch.slots)
    queries = _transform(heads, transform.query_norm, transform, batch.positions)
    if transform.query_scales is not None:
        queries = queries * transform.query_scales[batch.positions, None, None]
    return _spread(queries, cache.spec.hadamard_size).to(qkv.dtype).contiguous()


def latent_write(queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, batch: Batch) -> Tensor:
    latent, key = kv.float()[:, None].tensor_split([cache.spec.latent_dim], 2)
    heads = torch.cat([queries[..., -cache.spec.head_dim :].float(), key], 1)
    if transform.is_interleaved:
        heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], 2)
    heads = _transform(heads, None, HeadTransform(transform.rope_table), batch.positions)
    latent = functional.rms_norm(latent, transform.norm.shape, transform.norm, transform.eps)
    _store(heads[:, -1:], cache.keys, cache.key_scales, cache, batch.slots)
    _store(latent, cache.values, cache.value_scales, cache, batch.slots)
    return heads[:, :-1].to(queries.dtype).contiguous()


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    window: int | None,
    next_weight: object = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    out, starts = queries.new_empty(*queries.shape[:2], cache.spec.value_dim), batch.chunk_starts.tolist()
    sequences = zip(batch.table_starts.tolist(), batch.lengths.tolist(), starts, starts[1:], strict=False)
    for table_start, length, start, end in sequences:
        if start == end:
            continue
        table = batch.block_tables[table_start:]
        first, reach = length - (end - start), window or length
        positions = torch.arange(max(first - reach + 1, 0), length, device=queries.device)
        keys = _fetch(cache.keys, cache.key_scales, cache, table, positions)
        values = _fetch(cache.values, cache.value_scales, cache, table, positions)
        if cache.spec.latent_dim:
            keys = torch.cat([values, keys], 2)
        step = max(MAX_SCORES // (len(positions) * queries.shape[1]), 1)
        for rows in (slice(at, min(at + step, end)) for at in range(start, end, step)):
            own = torch.arange(rows.start, rows.stop, device=queries.device)[:, None] + first - start
            ends = own + 1 if batch.visible_ends is None else batch.visible_ends[rows, None]
            chunk, visible = queries[rows].float().transpose(0, 1), (positions > own - reach) & (positions < ends)
            out[rows] = _attend(chunk, keys, values, visible, scale, sinks, soft_cap).transpose(0, 1)
    return out.flatten(1)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    sinks: Tensor | None,
    soft_cap: float | None,
) -> Tensor:
    if sinks is None and soft_cap is None and keys.shape == values.shape:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )[0]
    shape = *queries.shape[:2], -1
    scores = (queries.reshape(len(keys), -1, keys.shape[2]) @ keys.mT).view(shape) * scale
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    scores.masked_fill_(~visible, -torch.inf)
    attended = (scores.softmax(2).view(len(keys), -1, keys.shape[1]) @ values).view(shape)
    if sinks is not None:  # the positions keep their share of the softmax
        attended *= (scores.logsumexp(2, keepdim=True) - sinks[:, None, None]).sigmoid()
    return attended


def latent_attention(queries: Tensor, rope_queries: Tensor, cache: LayerCache, batch: Batch, scale: float) -> Tensor:
    return attention(torch.cat([queries, rope_queries], 2), cache, batch, scale, None).view(queries.shape)
