"""Rope, the cache write and paged attention, one sequence at a time. Blocks are [kv_heads, block_size, head_dim]."""

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import Batch, HeadTransform, LatentTransform, LayerCache
from nybble.kernels.reference.cache_codes import decode, encode, spread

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


def _store(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    """The keys are rotated already, since their queries are too."""
    at = slots // cache.block_size, slice(None), slots % cache.block_size
    values = spread(values, cache.spec.value_hadamard_size)
    for heads, are_keys in ((keys, True), (values, False)):
        codes, scales = (cache.keys, cache.key_scales) if are_keys else (cache.values, cache.value_scales)
        codes[at], new_scales = encode(heads, cache.spec.dtype, are_keys)
        if scales is not None and new_scales is not None:
            scales[at] = new_scales


def _fetch(cache: LayerCache, table: Tensor, positions: Tensor, are_keys: bool) -> Tensor:
    """[kv_heads, positions, head_dim] in float32."""
    at = table[positions // cache.block_size], slice(None), positions % cache.block_size
    codes, scales = (cache.keys, cache.key_scales) if are_keys else (cache.values, cache.value_scales)
    heads = decode(codes[at], None if scales is None else scales[at], cache.spec.dtype, are_keys)
    return (heads if are_keys else spread(heads, cache.spec.value_hadamard_size)).transpose(0, 1)


def rope_write(qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
    heads, num_kv_heads = qkv.float().unflatten(1, (-1, cache.spec.head_dim)), cache.spec.num_kv_heads
    if not transform.only_queries:
        heads, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], 1)
        keys = spread(_transform(keys, transform.key_norm, transform, batch.positions), cache.spec.hadamard_size)
        if transform.value_norm is not None:
            values = functional.rms_norm(values, transform.value_norm.shape, transform.value_norm, transform.eps)
        _store(keys, values, cache, batch.slots)
    queries = _transform(heads, transform.query_norm, transform, batch.positions)
    if transform.query_scales is not None:
        queries = queries * transform.query_scales[batch.positions, None, None]
    return spread(queries, cache.spec.hadamard_size).to(qkv.dtype).contiguous()


def latent_write(queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, batch: Batch) -> Tensor:
    latent, key = kv.float()[:, None].tensor_split([cache.spec.latent_dim], 2)
    heads = torch.cat([queries[..., -cache.spec.head_dim :].float(), key], 1)
    if transform.is_interleaved:
        heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], 2)
    heads = spread(
        _transform(heads, None, HeadTransform(transform.rope_table), batch.positions), cache.spec.hadamard_size
    )
    latent = functional.rms_norm(latent, transform.norm.shape, transform.norm, transform.eps)
    _store(heads[:, -1:], latent, cache, batch.slots)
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
        keys, values = (_fetch(cache, table, positions, are_keys) for are_keys in (True, False))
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
