"""MLA's ops together, against attention over each head's own keys and values."""

import torch

from nybble.kernels.backend import CacheSpec, LatentTransform
from tests.kernels.conftest import on_each_kind_of_backend
from tests.kernels.inputs import ROUNDING, activations, make_batch, poison, random_weight, worst_row_error
from tests.kernels.test_attention import as_cached, rotated, spread
from tests.kernels.test_linear import error_bound

# Heads, the latent's width, the key's, the block size, the cache's type, and whether rope is interleaved.
SHAPES = {
    "glm-4.7-flash": (20, 512, 64, 16, "int8", True),
    "tiny": (3, 24, 8, 16, "fp8", False),
    "int4": (5, 512, 64, 16, "int4", True),
    "int4-odd-sizes": (3, 100, 12, 5, "int4", False),
    "odd-sizes": (5, 75, 6, 5, "float32", True),
    "latent-narrower-than-key": (2, 12, 16, 32, "float16", False),
}
HEAD_WEIGHTS = {
    "dense": {"kind": "dense"},
    "int8": {"kind": "integer", "bits": 8, "group": 16},
    "int4-act-order": {"kind": "integer", "group": 32, "reordered": True},
}
# As (tokens already cached, length). The last two are too long for Triton's interpreter.
CHUNKS = [(0, 1), (16, 17), (30, 35), (270, 271), (253, 259)]
NOPE_DIM, VALUE_DIM, SCALE = 20, 12, 0.15


@on_each_kind_of_backend(SHAPES)
def test_absorbed_attention_equals_attention_over_each_heads_keys_and_values(backend, name):
    heads, latent_dim, rope_dim, block_size, cache_dtype, is_interleaved = SHAPES[name]
    chunks = CHUNKS[:-2] if getattr(backend, "is_interpreted", False) else CHUNKS
    device, norm_weight = backend.device, torch.rand(latent_dim) + 0.5
    angles = torch.rand(271, rope_dim // 2, dtype=torch.float64) * 6
    rope_table = torch.cat([angles.cos(), angles.sin()], 1).float().to(device)
    transform = LatentTransform(rope_table, norm_weight.to(device), 1e-6, is_interleaved)
    to_queries, key_matrices = random_heads(backend, heads, latent_dim, NOPE_DIM, kind="dense")
    to_values, value_matrices = random_heads(backend, heads, VALUE_DIM, latent_dim, kind="dense")
    key_matrices, scale = key_matrices.mT, SCALE * (NOPE_DIM / latent_dim) ** 0.5

    sizes = [-(-length // block_size) for _, length in chunks]
    tables = [part.tolist() for part in (torch.randperm(sum(sizes)) + 1).split(sizes)]
    cache = backend.new_cache(CacheSpec(1, rope_dim, cache_dtype, latent_dim), sum(sizes) + 1, block_size)
    poison(cache)
    kvs = [activations(backend, length, latent_dim + rope_dim) for _, length in chunks]
    for kv, table, (start, _) in zip(kvs, tables, chunks, strict=True):
        if start:
            earlier = make_batch([(0, start)], [table], block_size, device)
            backend.latent_write(activations(backend, start, 1, rope_dim), kv[:start], transform, cache, earlier)

    batch = make_batch(chunks, tables, block_size, device)
    queries = activations(backend, len(batch.slots), heads, NOPE_DIM + rope_dim)
    last_chunks = torch.cat([kv[start:] for kv, (start, _) in zip(kvs, chunks, strict=True)])
    rope_queries = backend.latent_write(queries, last_chunks, transform, cache, batch)
    absorbed = backend.linear_heads(queries[..., :NOPE_DIM], to_queries)
    got = backend.linear_heads(backend.latent_attention(absorbed, rope_queries, cache, batch, scale), to_values)

    def turned(parts, angles):
        return rotated(parts.unflatten(-1, (-1, 2)).mT.flatten(-2) if is_interleaved else parts, None, angles)

    expected, own_queries = [], queries.double().cpu().split([length - start for start, length in chunks])
    for kv, query, (start, length) in zip(kvs, own_queries, chunks, strict=True):
        latents, rope_keys = kv.double().cpu()[:, None].split([latent_dim, rope_dim], 2)
        latents = as_cached(rotated(latents, norm_weight, angles[:, :0]), cache_dtype)[:, 0]
        mixed = spread if cache_dtype == "int4" else torch.clone
        rope_keys = mixed(as_cached(mixed(turned(rope_keys, angles)), cache_dtype, are_keys=True)).expand(-1, heads, -1)
        keys = torch.cat([torch.einsum("hdl,tl->thd", key_matrices, latents), rope_keys], 2)
        query = torch.cat([query[..., :NOPE_DIM], turned(query[..., NOPE_DIM:], angles[start:])], 2)
        is_later = torch.arange(length) > torch.arange(start, length)[:, None]
        weights = (torch.einsum("qhd,thd->hqt", query, keys) * scale).masked_fill(is_later, -torch.inf).softmax(2)
        expected.append(torch.einsum("hqt,thd->qhd", weights, torch.einsum("hdl,tl->thd", value_matrices, latents)))
    # A value on a rounding boundary may take the neighbouring code.
    boundary = 0 if cache_dtype == "float32" else 3e-3 if backend.dtype == torch.float32 else 1e-2
    assert worst_row_error(got, torch.cat(expected)) < 2 * ROUNDING[backend.dtype] + boundary


@on_each_kind_of_backend(HEAD_WEIGHTS)
def test_each_head_goes_through_its_own_matrix(backend, name):
    weights, matrices = random_heads(backend, 3, 37, 64, **HEAD_WEIGHTS[name])
    bound = error_bound(backend, random_weight(n=37, k=64, **HEAD_WEIGHTS[name])[0].spec)
    for num_tokens in (1, 67):
        x = activations(backend, num_tokens, 3, 80)[..., 16:]
        expected = torch.einsum("hnk,thk->thn", matrices, x.double().cpu())
        got = backend.linear_heads(x, weights)
        assert got.shape == expected.shape and worst_row_error(got, expected) < bound


def random_heads(backend, num_heads, n, k, **options):
    """Packed, and as [heads, n, k]."""
    weights, matrices = zip(*(random_weight(n=n, k=k, **options) for _ in range(num_heads)), strict=True)
    return backend.pack_experts(weights[0].spec, num_heads, [(weight, None) for weight in weights]), torch.stack(
        matrices
    )
