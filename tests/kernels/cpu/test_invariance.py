"""A token's result is the same bit for bit alone or in any batch, however its prompt was cut, on any threads."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from nybble.kernels import examples
from nybble.kernels.backend import CacheSpec, HeadTransform, LatentTransform
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.examples import drafting_batch
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import Activation, DeltaRule, Mamba, Norm, Routing, StateSpec
from tests.kernels.inputs import make_batch, poison, random_lora, random_weight

WEIGHTS = {
    "bfloat16": ("dense", {"dtype": torch.bfloat16}),
    "float32": ("dense", {"dtype": torch.float32}),
    "int2": ("integer", {"bits": 2, "group": 64}),
    "int3-act-order": ("integer", {"bits": 3, "group": 32, "reordered": True}),
    "int4": ("integer", {"group": 64}),
    "int4-g20": ("integer", {"group": 20}),
    "int8": ("integer", {"bits": 8, "group": 128}),
    "fp8": ("fp8", {"group": 128}),
    "codebook": ("codebook", {"group": 16}),
}
SHAPES = {
    "fp8": {},
    "int8-four-queries": {"cache_dtype": "int8", "heads": 8},
    "float16-seven-queries": {"cache_dtype": "float16", "heads": 7, "kv_heads": 1, "block_size": 32},
    "bfloat16-one-query": {"cache_dtype": "bfloat16", "heads": 2, "head_dim": 128},
    "float32-odd-sizes": {"cache_dtype": "float32", "head_dim": 20, "block_size": 7},
    "int4": {"cache_dtype": "int4"},
    "int4-five-queries": {"cache_dtype": "int4", "heads": 5, "kv_heads": 1, "head_dim": 128, "window": 300},
    "int4-mla": {"cache_dtype": "int4", "heads": 5, "kv_heads": 1, "head_dim": 8, "latent_dim": 72, "block_size": 7},
    "short-window": {"window": 37},
    "long-window": {"window": 300},
    "soft-cap": {"soft_cap": 2.0, "heads": 2, "kv_heads": 1},
    "mla": {"heads": 5, "kv_heads": 1, "head_dim": 8, "latent_dim": 75, "block_size": 7},
}
LENGTH = 560  # more than two spans


def same_bits(first, second):
    return bool(first.isfinite().all()) and torch.equal(first.view(torch.int32), second.view(torch.int32))


@pytest.mark.parametrize("round_inputs", [True, False])
@pytest.mark.parametrize("name", WEIGHTS)
def test_linear(isa, name, round_inputs):
    kind, options = WEIGHTS[name]
    weight, _ = random_weight(kind, 75, 203, **options)
    one, three = (CpuBackend(threads, round_inputs, isa) for threads in (1, 3))
    packed, x = one.pack(weight, torch.randn(75)), torch.randn(150, 203)
    alone = torch.cat([one.linear(row, packed) for row in x.split(1)])
    for size in (2, 7, 15, 65, 150):
        assert same_bits(torch.cat([three.linear(rows, packed) for rows in x.split(size)]), alone)


@pytest.mark.parametrize("round_inputs", [True, False])
@pytest.mark.parametrize("name", examples.GGUF_TYPES | examples.TRELLIS_TYPES)
def test_linear_of_gguf_and_trellis_types(isa, name, round_inputs):
    num_rows = 192 if name in examples.TRELLIS_TYPES else 75
    weight = examples.random_weight(examples.sized(examples.ALL_TYPES[name], num_rows, 512))
    one, three = (CpuBackend(threads, round_inputs, isa) for threads in (1, 3))
    packed, x = one.pack(weight), torch.randn(71, 512)
    alone = torch.cat([one.linear(row, packed) for row in x.split(1)])
    for size in (23, 71):
        assert same_bits(torch.cat([three.linear(rows, packed) for rows in x.split(size)]), alone)


def test_norm_and_activation(isa):
    one, three = CpuBackend(1, isa=isa), CpuBackend(3, isa=isa)
    x, residual, norm_weight = torch.randn(23, 74), torch.randn(23, 74), torch.randn(74)
    alone = [one.add_norm(x[[i]], residual[[i]], Norm(norm_weight, 1e-5))[0] for i in range(23)]
    assert same_bits(three.add_norm(x, residual, Norm(norm_weight, 1e-5))[0], torch.cat(alone))
    assert same_bits(
        three.activate(x, x, Activation()), torch.cat([one.activate(row, row, Activation()) for row in x.split(1)])
    )


def attend_in_chunks(isa, threads, cuts, others, heads=6, kv_heads=2, head_dim=64, block_size=16, cache_dtype="fp8",
                     window=None, soft_cap=None, latent_dim=0):  # fmt: skip
    """One sequence's attention, cut as given. Each step also starts `others` prompts, in front of it in the batch."""
    backend, generator = CpuBackend(threads, isa=isa), torch.Generator().manual_seed(1)
    qkv = torch.randn(LENGTH, (heads + 2 * kv_heads) * (head_dim + latent_dim), generator=generator)
    transform = HeadTransform(torch.rand(LENGTH, head_dim, generator=generator))
    num_blocks = -(-LENGTH // block_size)
    cache = backend.new_cache(
        CacheSpec(kv_heads, head_dim, cache_dtype, latent_dim), 1 + num_blocks + others, block_size
    )
    poison(cache)
    blocks = (torch.randperm(num_blocks + others) + 1).tolist()
    tables, results = [[block] for block in blocks[:others]] + [blocks[others:]], []
    for start, end in pairwise([0, *cuts, LENGTH]):
        batch = make_batch([(0, 1)] * others + [(start, end)], tables, block_size, backend.device)
        rows = torch.cat([torch.randn(others, qkv.shape[1]), qkv[start:end]])
        if latent_dim:
            attended = attend_to_latents(backend, rows, transform.rope_table, cache, batch)
        else:
            queries = backend.rope_write(rows, transform, cache, batch)
            attended = backend.attention(queries, cache, batch, 0.2, window, soft_cap=soft_cap)
        results.append(attended[others:])
    return torch.cat(results)


def attend_to_latents(backend, rows, rope_table, cache, batch):
    latent_dim = cache.spec.latent_dim
    heads = rows.unflatten(1, (-1, latent_dim + cache.spec.head_dim))
    queries, transform = heads[:, 2:], LatentTransform(rope_table, torch.ones(latent_dim), 1e-6)
    rope_queries = backend.latent_write(queries, heads[:, 0], transform, cache, batch)
    return backend.latent_attention(queries[..., :latent_dim].contiguous(), rope_queries, cache, batch, 0.2)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention(isa, shape):
    whole = attend_in_chunks(isa, 1, [], 0, **SHAPES[shape])
    decodes = [*range(1, 20), *range(250, 262), *range(505, LENGTH)]
    for threads, cuts, others in [(1, decodes, 0), (3, decodes, 2), (4, [2, 99, 255, 257, 300, 510, 515], 5)]:
        assert same_bits(attend_in_chunks(isa, threads, cuts, others, **SHAPES[shape]), whole)


def test_two_way_attention(isa):
    """Chunks end where runs of tokens that see each other do. One run lies across two spans."""
    ends, qkv = torch.tensor([1] + [90] * 89 + [300] * 210, dtype=torch.int32), torch.randn(300, 3 * 32)

    def attend(threads, cuts):
        backend, results = CpuBackend(threads, isa=isa), []
        cache = backend.new_cache(CacheSpec(1, 32, "float16"), 19, 16)
        poison(cache)
        for start, end in pairwise(cuts):
            batch = replace(make_batch([(start, end)], [range(19)], 16, "cpu"), visible_ends=ends[start:end])
            queries = backend.rope_write(qkv[start:end], HeadTransform(), cache, batch)
            results.append(backend.attention(queries, cache, batch, 0.2, None))
        return torch.cat(results)

    assert same_bits(attend(3, [0, 1, 90, 300]), attend(1, [0, 300]))


def test_routers_and_heads(isa):
    one, three, x = CpuBackend(1, isa=isa), CpuBackend(3, isa=isa), torch.randn(70, 3, 64)
    weights = [random_weight("integer", 21, 64, group=32)[0] for _ in range(3)]
    heads = one.pack_experts(weights[0].spec, 3, [(weight, None) for weight in weights])
    assert same_bits(three.linear_heads(x, heads), torch.cat([one.linear_heads(row, heads) for row in x.split(1)]))
    for routing in (Routing(3, normalizes=False), Routing(3, is_sigmoid=True, num_groups=4, top_groups=2)):
        alone = [one.route(row, routing)[1] for row in x.flatten(1).split(1)]
        assert same_bits(three.route(x.flatten(1), routing)[1], torch.cat(alone))


def test_lora(isa):
    one, three = CpuBackend(1, isa=isa), CpuBackend(3, isa=isa)
    lora = random_lora(77, (120, 171), [(16, 19), (3, 0), (8, 8)], torch.float16)
    x, y, slots = torch.randn(40, 77), torch.randn(40, 171), torch.randint(-1, 3, (40,), dtype=torch.int32)

    def add(backend, size):
        pieces = zip(y.clone().split(size), x.split(size), slots.split(size), strict=True)
        return torch.cat([backend.add_lora(outputs, inputs, lora, own) for outputs, inputs, own in pieces])

    alone = add(one, 1)
    assert all(same_bits(add(three, size), alone) for size in (7, 13, 40))


@pytest.mark.parametrize("op", ["delta_net", "mamba", "short_conv"])
def test_recurrent_layers(isa, op):
    spec = StateSpec.of_conv(30, 3) if op == "short_conv" else StateSpec(2, 4, 16, 38, 4)
    conv, bias, rates = torch.randn(spec.conv_width, spec.num_channels), torch.randn(spec.num_channels), torch.rand(4)
    sizes, rule = {
        "delta_net": ([spec.num_channels, 4, 4], [DeltaRule(conv, rates, rates)]),
        "mamba": ([spec.num_channels, 4], [Mamba(conv, bias, rates, rates, rates)]),
        "short_conv": ([spec.num_channels], [conv, bias]),
    }[op]
    x = torch.randn(20, sum(sizes))

    def run(threads, cuts, others):
        """Each batch ends in an empty chunk that names the sequence's own state, as padding may."""
        backend, state, results = CpuBackend(threads, isa=isa), allocate_state(spec, others + 1, x.device), []
        states = torch.tensor([*range(others + 1), others], dtype=torch.int32)
        for start, end in pairwise(cuts):
            batch = make_batch([(0, 1)] * others + [(start, end), (0, 0)], [[0]] * len(states), 32, "cpu")
            inputs = torch.cat([x[:others], x[start:end]]).split(sizes, 1)
            results.append(getattr(backend, op)(*inputs, *rule, state, replace(batch, states=states))[others:])
        return torch.cat(results)

    def run_with_drafts(cuts):
        backend, state = CpuBackend(3, isa=isa), allocate_state(replace(spec, max_drafts=4), 1, x.device)
        for start, end in pairwise(cuts):
            inputs = torch.cat([x[start:end], torch.randn(start + 5 - end, sum(sizes))]).split(sizes, 1)
            batch = drafting_batch([range(start, start + 5)], [4], False, x.device)
            yield getattr(backend, op)(*inputs, *rule, state, batch)[: end - start]

    whole = run(1, [0, 20], 0)
    assert same_bits(run(3, [0, 1, 2, 9, 19, 20], 2), whole)
    assert same_bits(torch.cat([*run_with_drafts([0, 1, 6, 11, 13, 14, 18, 20])]), whole)
