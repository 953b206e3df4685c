"""The ops that Llama does not have, each at the size of a model that does. They are checked, timed and compiled."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nybble.app.bench.gpu.shapes import OpSizes
from nybble.app.bench.gpu.timing import BLOCK_SIZE, microseconds
from nybble.app.bench.report import Row
from nybble.kernels.backend import Backend, Batch, CacheSpec, Drafts, HeadTransform, LatentTransform, LayerCache
from nybble.kernels.cases import Cases
from nybble.kernels.examples import INT8, example_batch, random_weight, sized
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import Lora, Mamba, Routing, StateSpec
from nybble.kernels.triton.checks import StartupChecker

NUM_ADAPTERS, MAX_DRAFTS = 8, 8
CALLS_PER_GRAPH = 10  # so that the graph's own launch counts for little


def real_cases(backend: Backend, sizes: OpSizes, is_prompt: bool) -> Cases:
    """Of the steps that only decode, or of one prompt."""
    last_token = range(sizes.depth - 1, sizes.depth)
    steps = {f"decode {count}": [last_token] * count for count in sizes.batch_sizes}
    if is_prompt:
        steps = {f"prompt of {sizes.depth}": [range(sizes.depth)]}
    for step, chunks in steps.items():
        batch = _batch_of(chunks, backend.device)
        cases = [_latent_cases(backend, sizes, batch), _recurrent_cases(backend, sizes, batch)]
        cases += [_router_cases(backend, sizes, batch), _lora_cases(backend, sizes, batch)]
        cases.append(_int4_cache_cases(backend, sizes, batch))
        if is_prompt:
            cases.append(_attention_cases(backend, sizes, batch))
        yield from ((f"{name}: {step}", op, args) for group in cases for name, op, args in group)


def check_and_time(backend: Backend, sizes: OpSizes) -> Iterator[Row]:
    checker = StartupChecker(backend)
    for is_prompt in (False, True):
        for name, op, args in real_cases(backend, sizes, is_prompt):
            fault = checker.check(op, *args).fault
            calls = [partial(getattr(backend, op), *args)] * (CALLS_PER_GRAPH if backend.device.type == "cuda" else 1)
            yield {"op": op, "check": name, "nybble_us": microseconds(calls, backend.device), "fault": fault}


def _latent_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    num_tokens, spec = len(batch.slots), sizes.latent_cache
    cache, random = _zeroed_cache(backend, spec, batch), partial(_random, backend)
    for num_heads in sizes.latent_heads:
        absorbed = [random(num_tokens, num_heads, width) for width in (spec.latent_dim, spec.head_dim)]
        yield f"MLA, {num_heads} heads", "latent_attention", (*absorbed, cache, batch, sizes.key_dim**-0.5)
    num_heads = sizes.latent_heads[0]
    queries = random(num_tokens, num_heads, sizes.key_dim + spec.head_dim)
    kv = random(num_tokens, spec.latent_dim + spec.head_dim)
    transform = LatentTransform(random(sizes.depth, spec.head_dim).float(), random(spec.latent_dim).float(), 1e-6, True)
    yield "MLA's cache write", "latent_write", (queries, kv, transform, cache, batch)
    weight = random_weight(sized(INT8, spec.latent_dim, sizes.key_dim))
    weights = backend.pack_experts(weight.spec, num_heads, [(weight, None)] * num_heads)
    yield "MLA's keys in INT8", "linear_heads", (queries[..., : sizes.key_dim], weights)


def _recurrent_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    num_tokens, spec, device = len(batch.slots), sizes.mamba, backend.device
    conv, heads = torch.rand(spec.conv_width, spec.num_channels, device=device) / 2, spec.num_value_heads
    rates, biases, skips = (torch.rand(heads, device=device) for _ in range(3))
    rule = Mamba(conv, conv[0], rates, biases, skips)
    xbc, steps = _random(backend, num_tokens, spec.num_channels + heads).split([spec.num_channels, heads], 1)
    yield "Mamba-2", "mamba", (xbc, steps, rule, allocate_state(spec, len(batch.lengths), device), batch)
    state = allocate_state(StateSpec.of_conv(sizes.conv_channels, 3), len(batch.lengths), device)
    x, conv = _random(backend, num_tokens, sizes.conv_channels), torch.rand(3, sizes.conv_channels, device=device)
    yield "short convolution", "short_conv", (x, conv, None, state, batch)

    batch = replace(batch, drafts=Drafts(batch.chunk_starts.diff(), torch.zeros_like(batch.lengths)))
    state = allocate_state(replace(spec, max_drafts=MAX_DRAFTS), len(batch.lengths), device)
    yield "Mamba-2, ready for drafts", "mamba", (xbc, steps, rule, state, batch)


def _router_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    scores = torch.randn(len(batch.slots), sizes.num_experts, device=backend.device)
    bias = torch.rand(sizes.num_experts, device=backend.device) / 10
    routing = Routing(8, is_sigmoid=True, bias=bias, num_groups=8, top_groups=4)
    yield f"a router of {sizes.num_experts} experts in groups", "route", (scores, routing)


def _lora_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    """Of a fused QKV projection. The sequences take the adapters in turn."""
    num_tokens, ends, random = len(batch.slots), sizes.lora_ends, partial(_random, backend)
    slots = torch.arange(num_tokens, dtype=torch.int32, device=backend.device) // batch.longest_chunk % NUM_ADAPTERS
    for rank in sizes.lora_ranks:
        ranks = slots.new_full((NUM_ADAPTERS, len(ends)), rank)
        lora = Lora(random(*ranks.shape, rank, ends[0]), random(NUM_ADAPTERS, rank, ends[-1]), ranks, ends)
        y, x = random(num_tokens, ends[-1]), random(num_tokens, ends[0])
        yield f"LoRA of rank {rank}", "add_lora", (y, x, lora, slots)


def _attention_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    spec, num_tokens = sizes.attention_cache, len(batch.slots)
    queries = _random(backend, num_tokens, 4 * spec.num_kv_heads, spec.head_dim)
    two_way = replace(batch, visible_ends=torch.full_like(batch.slots, num_tokens))
    arguments = queries, _zeroed_cache(backend, spec, batch), two_way, spec.head_dim**-0.5, None, None, None, 50.0
    yield "two-way attention with a soft cap", "attention", arguments


def _int4_cache_cases(backend: Backend, sizes: OpSizes, batch: Batch) -> Cases:
    """The models' shapes are compiled and timed with an FP8 cache."""
    num_tokens, random = len(batch.slots), partial(_random, backend)
    for head_dim in sizes.int4_head_dims:
        spec = replace(sizes.attention_cache, head_dim=head_dim, dtype="int4")
        cache, name = _zeroed_cache(backend, spec, batch), f"int4 cache, heads of {head_dim}"
        transform = HeadTransform(random(sizes.depth, head_dim).float())
        qkv = random(num_tokens, 6 * spec.num_kv_heads * head_dim)
        yield f"{name}, write", "rope_write", (qkv, transform, cache, batch)
        queries = random(num_tokens, 4 * spec.num_kv_heads, head_dim)
        yield name, "attention", (queries, cache, batch, head_dim**-0.5, None)
    spec, num_heads = replace(sizes.latent_cache, dtype="int4"), sizes.latent_heads[0]
    cache, kv = _zeroed_cache(backend, spec, batch), random(num_tokens, spec.latent_dim + spec.head_dim)
    absorbed = [random(num_tokens, num_heads, width) for width in (spec.latent_dim, spec.head_dim)]
    latent = LatentTransform(random(sizes.depth, spec.head_dim).float(), random(spec.latent_dim).float(), 1e-6, True)
    yield "int4 cache, MLA's write", "latent_write", (absorbed[1], kv, latent, cache, batch)
    yield "int4 cache, MLA", "latent_attention", (*absorbed, cache, batch, sizes.key_dim**-0.5)


def _batch_of(chunks: list[range], device: torch.device) -> Batch:
    """Each sequence has blocks of its own, so that the L2 cache holds no more of them than in a real step."""
    num_blocks = -(-chunks[0].stop // BLOCK_SIZE)
    batch = example_batch(chunks, torch.randperm(len(chunks) * num_blocks).tolist(), BLOCK_SIZE, device)
    return replace(batch, table_starts=torch.arange(len(chunks), dtype=torch.int32, device=device) * num_blocks)


def _zeroed_cache(backend: Backend, spec: CacheSpec, batch: Batch) -> LayerCache:
    cache = backend.new_cache(spec, len(batch.block_tables), BLOCK_SIZE)
    for part in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
        if part is not None:
            part.zero_()
    return cache


def _random(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=backend.dtype, device=backend.device)
