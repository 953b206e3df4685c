"""The one list of op cases. The tests run it on every back end, and so do `nybble doctor` and `nybble bench gpu`.

A case is a name, an op and its arguments. Only the activations' shapes matter: the checker fills them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.backend import Backend, Batch, CacheSpec, Drafts, HeadTransform, LatentTransform, Sampling
from nybble.kernels.checks import OpChecker, Verdict
from nybble.kernels.examples import GGUF_TYPES, TRELLIS_TYPES, WEIGHT_TYPES, example_batch, random_weight, sized
from nybble.kernels.layout import round_up
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import (
    ACTIVATIONS,
    Activation,
    DeltaRule,
    Lora,
    Mamba,
    Norm,
    PackedExperts,
    Routing,
    StateSpec,
)
from nybble.kernels.trellis import BLOCK
from nybble.kernels.weights import SUPER_BLOCK, Weight, WeightSpec

NUM_EXPERTS, TOP_K = 4, 2
NUM_ADAPTERS, LORA_RANK = 3, 16
EXPERT_TYPES = ("int4", "int4-act-order", "fp8", "codebook", "dense")

Cases = Iterator[tuple[str, str, tuple[Any, ...]]]


@dataclass(frozen=True)
class CaseSizes:
    """The defaults take a CPU about a second."""

    weights: tuple[WeightSpec, ...] = ()  # besides one of each type
    gguf_types: tuple[str, ...] = ("q4_k", "q6_k")  # those of a Q4_K_M file. The first is also the experts'
    hidden: int = 128
    mlp: int = 128
    expert_width: int = 128
    num_heads: int = 2
    num_kv_heads: int = 1
    head_dim: int = 64
    vocab_size: int = 256
    token_counts: tuple[int, ...] = (1, 19)  # they choose a GEMM's kernel and tile
    batch_sizes: tuple[int, ...] = (2,)
    depth: int = 40  # three blocks
    num_runs: int = 2


def llama_cases(checker: OpChecker, sizes: CaseSizes) -> Cases:
    """The ops that every model uses."""
    backend = checker.backend
    one_of_each_type = [sized(kind, sizes.mlp, sizes.hidden) for kind in WEIGHT_TYPES.values()]
    one_of_each_type += [
        sized(GGUF_TYPES[name], sizes.mlp, round_up(sizes.hidden, SUPER_BLOCK)) for name in sizes.gguf_types
    ]
    one_of_each_type += [
        sized(kind, round_up(sizes.mlp, BLOCK), round_up(sizes.hidden, BLOCK)) for kind in TRELLIS_TYPES.values()
    ]
    for spec in dict.fromkeys([*sizes.weights, *one_of_each_type]):
        name, weight = f"{spec}, {spec.out_features} x {spec.in_features}", checker.pack(random_weight(spec))
        for count in sizes.token_counts:
            yield f"{name}: {count} tokens", "linear", (_empty(backend, count, spec.in_features), weight)
        if spec.kind != "trellis":
            yield f"{name}: embedding", "embed", (torch.empty(5), weight)

    caches = {"fp8": None, "int8": sizes.depth // 3, "int4": None, "float16": None}  # each with a window, or none
    if backend.needs_float_cache:
        caches = {str(backend.dtype).removeprefix("torch."): sizes.depth // 3}
    for dtype, window in caches.items():
        name = f"{dtype} cache, window {window}" if window else f"{dtype} cache"
        yield from _attention_cases(backend, sizes, name, CacheSpec(sizes.num_kv_heads, sizes.head_dim, dtype), window)

    x, norm = _empty(backend, 3, sizes.hidden), Norm(torch.randn(sizes.hidden, device=backend.device), 1e-5)
    yield "RMSNorm", "add_norm", (x, torch.empty_like(x, dtype=torch.float32), norm)
    yield "gated SiLU", "activate", (*_empty(backend, 2, 3, sizes.mlp), Activation())
    logits = torch.empty(4, sizes.vocab_size, device=backend.device)
    yield "log-sum-exp", "log_sum_exp", (logits,)
    yield "penalties and masks", "adjust", (logits, None)
    yield "sampling", "sample", (logits, Sampling(torch.empty(4, 4), torch.empty(4)))
    yield "swapping blocks", "copy_blocks", ([_empty(backend, 1, 16 * sizes.num_kv_heads * sizes.head_dim)],)


def family_cases(checker: OpChecker, sizes: CaseSizes) -> Cases:
    """The ops that only some families use."""
    backend, device = checker.backend, checker.backend.device
    yield from _moe_cases(checker, sizes)
    yield from _recurrent_cases(backend, sizes)
    yield from _lora_cases(backend, sizes)
    if not backend.needs_float_cache:
        cache, sinks = CacheSpec(1, 4 * sizes.head_dim, "fp8"), 3 * torch.randn(sizes.num_heads, device=device)
        yield from _attention_cases(backend, sizes, f"fp8 cache, sinks, heads of {cache.head_dim}", cache, None, sinks)
        cache = CacheSpec(1, 3 * sizes.head_dim // 2, "int4")
        name = f"int4 cache, sinks, window, heads of {cache.head_dim}"
        yield from _attention_cases(backend, sizes, name, cache, sizes.depth // 3, sinks)
        yield from _attention_variants(backend, sizes)
        yield from _latent_cases(checker, sizes)

    x, y = _empty(backend, 2, 3, 1000)
    weight = torch.randn(1000, device=device)
    norm = Norm(weight, 1e-5, bias=weight, post_norm=weight, scale=0.5, post_eps=0.1)
    yield "LayerNorm", "add_norm", (x, torch.empty_like(x, dtype=torch.float32), norm)
    yield "RMSNorm in groups", "add_norm", (_empty(backend, 8, 250), None, Norm(weight.view(4, 250), 1e-5))
    yield "sum", "add", (x, y, 0.5, 2.0)
    for name in ACTIVATIONS:
        yield name, "activate", (x, y, Activation(name, 1.7, 2.0))


CaseList = Callable[[OpChecker, CaseSizes], Cases]


def run_cases(
    backend: Backend, sizes: CaseSizes, case_lists: Sequence[CaseList] = (llama_cases, family_cases)
) -> Iterator[tuple[str, Verdict]]:
    torch.manual_seed(0)
    checker = OpChecker(backend, sizes.num_runs)
    with backend.stepping():
        for cases in case_lists:
            for name, op, args in cases(checker, sizes):
                yield name, checker.check(op, *args)


def _attention_cases(
    backend: Backend, sizes: CaseSizes, name: str, spec: CacheSpec, window: int | None, sinks: Tensor | None = None
) -> Cases:
    cache = backend.new_cache(spec, 1, 256 if backend.needs_float_cache else 16)  # FlashAttention reads no smaller
    transform = HeadTransform(_rope_table(backend, sizes, spec.head_dim))
    qkv = _empty(backend, sizes.depth, (sizes.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    yield f"{name}: rope and write", "rope_write", (qkv, transform, cache, None)
    for step, batch in _batches(backend, sizes).items():
        queries = _empty(backend, len(batch.slots), sizes.num_heads, spec.head_dim)
        yield f"{name}: {step}", "attention", (queries, cache, batch, spec.head_dim**-0.5, window, None, sinks)


def _attention_variants(backend: Backend, sizes: CaseSizes) -> Cases:
    spec, scale = CacheSpec(sizes.num_kv_heads, sizes.head_dim, "fp8"), sizes.head_dim**-0.5
    cache, batches = backend.new_cache(spec, 1, 16), _batches(backend, sizes)
    table = _rope_table(backend, sizes, spec.head_dim)
    qkv = _empty(backend, sizes.depth, (sizes.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    yield (
        "queries scaled by position",
        "rope_write",
        (qkv, HeadTransform(table, query_scales=table[:, 0] + 2), cache, None),
    )
    for step, batch in batches.items():
        queries = _empty(backend, len(batch.slots), sizes.num_heads, spec.head_dim)
        yield f"soft-capped scores: {step}", "attention", (queries, cache, batch, scale, None, None, None, 1.5)
    two_way = replace(batches["prefill"], visible_ends=batches["prefill"].slots)
    for window in (None, sizes.depth // 3):
        yield f"two-way attention, window {window}", "attention", (queries, cache, two_way, scale, window)


def _latent_cases(checker: OpChecker, sizes: CaseSizes) -> Cases:
    backend, heads, head_dim = checker.backend, sizes.num_heads, sizes.head_dim
    rope_dim, latent_dim = head_dim // 2, 4 * head_dim  # 64 and 512 beside heads of 128, as in real models
    queries = _empty(backend, sizes.depth, heads, head_dim + rope_dim)
    norm, table = torch.randn(latent_dim, device=backend.device), _rope_table(backend, sizes, rope_dim)
    for dtype in ("fp8", "int8", "int4", "float16"):
        cache, name = backend.new_cache(CacheSpec(1, rope_dim, dtype, latent_dim), 1, 16), f"MLA, {dtype} cache"
        kv, transform = (
            _empty(backend, sizes.depth, latent_dim + rope_dim),
            LatentTransform(table, norm, 1e-6, dtype != "int8"),
        )
        yield f"{name}: rope and write", "latent_write", (queries, kv, transform, cache, None)
        for step, batch in _batches(backend, sizes).items():
            absorbed = [_empty(backend, len(batch.slots), heads, width) for width in (latent_dim, rope_dim)]
            yield f"{name}: {step}", "latent_attention", (*absorbed, cache, batch, head_dim**-0.5)
    for kind in ("dense", "int8"):
        spec = sized(WEIGHT_TYPES[kind], latent_dim, head_dim)
        weights = checker.pack_experts([random_weight(spec) for _ in range(heads)])
        for count in (1, min(sizes.token_counts[-1], sizes.depth)):
            yield f"heads of {spec}: {count} tokens", "linear_heads", (queries[:count, :, :head_dim], weights)


def _moe_cases(checker: OpChecker, sizes: CaseSizes) -> Cases:
    backend, device = checker.backend, checker.backend.device
    scores, bias = torch.empty(3, 24, device=device), torch.rand(24, device=device)
    yield "softmax router", "route", (scores, Routing(3))
    yield "softmax router, scaled and not normalized", "route", (scores, Routing(3, False, bias + 1))
    yield "sigmoid router", "route", (scores, Routing(3, False, is_sigmoid=True))
    yield "sigmoid router, with a bias and groups", "route", (scores, Routing(5, True, bias + 1, True, bias, 4, 2))

    kinds = [*(WEIGHT_TYPES[name] for name in EXPERT_TYPES), GGUF_TYPES[sizes.gguf_types[0]], TRELLIS_TYPES["trellis3"]]
    for kind, is_gated in [*((kind, True) for kind in kinds), (kinds[0], False)]:
        width = round_up(sizes.expert_width, SUPER_BLOCK if kind.scale_bits else kind.row_multiple)
        gate_up, down = (random_weight(sized(kind, rows, width)) for rows in (2 * width if is_gated else width, width))
        stacks = [checker.pack_experts([_another(weight) for _ in range(NUM_EXPERTS)]) for weight in (gate_up, down)]
        experts = PackedExperts((stacks[0],), stacks[1], Activation("silu" if is_gated else "relu2"), is_gated)
        name = f"{'experts' if is_gated else 'ungated experts'} of {down.spec}"
        for count in dict.fromkeys((sizes.token_counts[0], sizes.token_counts[-1])):
            shares = torch.empty(count, TOP_K, device=device)
            yield f"{name}: {count} tokens", "moe", (_empty(backend, count, width), shares.int(), shares, experts)


def _another(weight: Weight) -> Weight:
    """An expert that can share a stack with it."""
    spec = weight.spec
    return random_weight(spec) if spec.kind == "trellis" else weight.rows(torch.randperm(spec.out_features))


def _recurrent_cases(backend: Backend, sizes: CaseSizes) -> Cases:
    spec, device = StateSpec(1, 2, sizes.head_dim, sizes.head_dim, 4), backend.device
    shapes = (4, spec.num_channels), spec.num_channels, 2, 2, 2
    conv, conv_bias, rates, biases, skips = (torch.rand(shape, device=device) / 2 for shape in shapes)
    delta_rule, mamba = DeltaRule(conv, rates, biases), Mamba(conv, conv_bias, rates, biases, skips, 0.4, 1.5)
    specs, batches = (spec, StateSpec.of_conv(spec.num_channels, 3)), _batches(backend, sizes)
    decodes = example_batch([range(sizes.depth - 1, sizes.depth)] * 4, [0], sizes.depth, device)
    for step, batch in {"drafts": decodes, "drafts beside a prefill": batches["prefill"]}.items():
        batches[step] = replace(batch, drafts=Drafts(batch.lengths, batch.lengths))
    for step, batch in batches.items():
        max_drafts = 2 if batch.drafts else 0
        state, conv_state = (allocate_state(replace(kept, max_drafts=max_drafts), 4, device) for kept in specs)
        x, *gates = _empty(backend, len(batch.slots), spec.num_channels + 4).split([spec.num_channels, 2, 2], 1)
        yield f"delta rule: {step}", "delta_net", (x, *gates, delta_rule, state, batch)
        yield f"Mamba-2: {step}", "mamba", (x, gates[0], mamba, state, batch)
        yield f"short convolution: {step}", "short_conv", (x, conv[:3], conv_bias, conv_state, batch)


def _lora_cases(backend: Backend, sizes: CaseSizes) -> Cases:
    part_ends = sizes.hidden, sizes.hidden + sizes.head_dim, sizes.hidden + 2 * sizes.head_dim
    ranks = torch.empty(NUM_ADAPTERS, len(part_ends), dtype=torch.int32, device=backend.device)
    for dtype in (torch.float16, torch.float32):
        shapes = (*ranks.shape, LORA_RANK, sizes.hidden), (NUM_ADAPTERS, LORA_RANK, part_ends[-1])
        down, up = (ranks.new_empty(shape, dtype=dtype) for shape in shapes)
        for count in (4, sizes.token_counts[-1]):
            y, x = _empty(backend, count, part_ends[-1]), _empty(backend, count, sizes.hidden)
            name = f"LoRA in {str(dtype).removeprefix('torch.')}: {count} tokens"
            yield name, "add_lora", (y, x, Lora(down, up, ranks, part_ends), ranks.new_empty(count))


def _rope_table(backend: Backend, sizes: CaseSizes, width: int) -> Tensor:
    angles = torch.rand(sizes.depth, width // 2, device=backend.device) * math.tau
    return torch.cat([angles.cos(), angles.sin()], 1)


def _batches(backend: Backend, sizes: CaseSizes) -> dict[str, Batch]:
    last_token = range(sizes.depth - 1, sizes.depth)
    steps = {f"decode {size}": [last_token] * size for size in sizes.batch_sizes}
    steps["prefill"] = [last_token, last_token, range(sizes.depth // 4, sizes.depth)]
    batches = {step: example_batch(chunks, [0], sizes.depth, backend.device) for step, chunks in steps.items()}
    prefill = batches["prefill"]
    return batches | {"prefill": replace(prefill, longest_chunk=len(prefill.slots))}  # a bound, as in a padded step


def _empty(backend: Backend, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=backend.dtype, device=backend.device)
