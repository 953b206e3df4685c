"""What the cases of every back end do not reach in MLA, Mamba-2 and LoRA: many tiles, splits and split-K partials."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from nybble.kernels.backend import CacheSpec, HeadTransform, LatentTransform
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import Lora, Mamba, StateSpec
from nybble.kernels.triton.tuned import LONG_CHUNK_KEY
from tests.kernels.inputs import ROUNDING, activations, make_batch, poison, random_weight, worst_row_error


def as_partials(x):
    """Two splits whose sum is exactly x."""
    return torch.stack([3 * x.float(), -2 * x.float()])


@pytest.mark.parametrize(
    ("target", "dtype", "heads", "chunk"),
    [("sm_90", torch.bfloat16, 35, 1), ("sm_86", torch.float16, 3, 25), ("gfx1100", torch.float16, 3, 1)],
)
def test_mla_over_many_spans_and_tiles_among_nan_blocks(backend_as, target, dtype, heads, chunk):
    backend, length, table = backend_as(target, dtype), 150, [*range(10, 0, -1)]
    cache = backend.new_cache(CacheSpec(1, 8, "float16", 24), 11, 16)
    poison(cache)
    latents, keys = (activations(backend, length, width).half() for width in (24, 8))
    slots = make_batch([(0, length)], [table], 16, backend.device).slots.long()
    cache.values.view(-1, 24)[slots], cache.keys.view(-1, 8)[slots] = latents, keys
    queries, rope_queries = (activations(backend, chunk, heads, width) for width in (24, 8))
    batch = make_batch([(length - chunk, length)], [table], 16, backend.device)
    got = backend.latent_attention(queries, rope_queries, cache, batch, 0.2)

    scores = (queries.double() @ latents.double().T + rope_queries.double() @ keys.double().T).cpu() * 0.2
    is_later = torch.arange(length - chunk, length)[:, None, None] < torch.arange(length)
    expected = scores.masked_fill(is_later, -torch.inf).softmax(2) @ latents.double().cpu()
    assert worst_row_error(got, expected) < ROUNDING[dtype]


def test_mla_writes_the_sum_of_split_k_partials(backend_as):
    backend = backend_as("sm_80")
    queries, kv = activations(backend, 2, 19, 20), activations(backend, 2, 32)
    transform = LatentTransform(activations(backend, 2, 8).float(), activations(backend, 24).float(), 1e-6, True)
    batch, written = make_batch([(0, 2)], [[0]], 2, backend.device), []
    for inputs in ((queries, kv), (as_partials(queries), as_partials(kv))):
        cache = backend.new_cache(CacheSpec(1, 8, "int8", 24), 1, 2)
        written.append([backend.latent_write(*inputs, transform, cache, batch), cache.keys, cache.values])
    assert all(map(torch.equal, *written))


def test_each_head_has_its_own_column_order(backend_as):
    backend = backend_as("sm_80")
    weights, matrices = zip(*(random_weight("integer", 24, 40, group=20, reordered=True) for _ in "abc"), strict=True)
    x = activations(backend, 70, 3, 48)[..., :40]
    got = backend.linear_heads(x, backend.pack_experts(weights[0].spec, 3, [(weight, None) for weight in weights]))
    expected = torch.einsum("thk,hnk->thn", x.double().cpu(), torch.stack(matrices))
    assert worst_row_error(got, expected) < ROUNDING[backend.dtype]


def test_mamba_carries_its_state_over_tiles_and_chunks_of_partials(backend_as):
    backend, spec, length = backend_as("sm_90"), StateSpec(1, 1, 6, 36, 1), 141
    xbc, steps = activations(backend, length, spec.num_channels), activations(backend, length, 1)
    conv, rate, bias, skip = torch.ones(1, spec.num_channels), *torch.tensor([[0.05], [-1.0], [0.7]])
    rule = Mamba(conv.to(backend.device), None, *(part.to(backend.device) for part in (rate, bias, skip)))
    state, got = allocate_state(spec, 1, backend.device), []
    for start, end in pairwise((0, 135, 136, length)):
        batch = make_batch([(start, end)], [[0]], 256, backend.device)
        inputs = as_partials(xbc[start:end]), as_partials(steps[start:end])
        got.append(backend.mamba(*inputs, rule, state, replace(batch, states=batch.table_starts)))

    x, b, c = functional.silu(xbc.double().cpu()).split([36, 6, 6], 1)
    step = functional.softplus(steps.double().cpu()[:, 0] + bias)
    kept = (-rate * step).cumsum(0)
    expected = ((kept[:, None] - kept).exp().tril() * (c @ b.T) * step) @ x + skip * x
    assert worst_row_error(torch.cat(got), expected) < 2 * ROUNDING[backend.dtype]


@pytest.mark.parametrize(("num_tokens", "max_rank"), [(5, 40), (70, 8), (66, 70)])
def test_lora_with_splits_and_more_adapters_than_lanes(backend_as, num_tokens, max_rank):
    backend, width, ends = backend_as("sm_80"), 520, (130, 137)
    ranks = torch.randint(max_rank + 1, (17, 2), dtype=torch.int32)
    ranks[0], ranks[16] = max_rank, torch.tensor([0, 3])
    down, up = torch.randn(17, 2, max_rank, width).half() / 20, torch.randn(17, max_rank, 137).half() / 4
    slots = torch.tensor([16, 0, -1, 0, 3] * num_tokens, dtype=torch.int32)[:num_tokens]
    x, y = activations(backend, num_tokens, width), activations(backend, num_tokens, 137)
    x[2], expected = torch.nan, y.double().cpu()
    for slot in (0, 3, 16):
        for part, (start, end) in enumerate(pairwise((0, *ends))):
            rank, rows = ranks[slot, part], slots == slot
            a, b = down[slot, part, :rank].double(), up[slot, :rank, start:end].double()
            expected[rows, start:end] += x.double().cpu()[rows] @ a.T @ b
            down[slot, part, rank:] = up[slot, rank:, start:end] = torch.nan
    lora = Lora(*(part.to(backend.device) for part in (down, up, ranks)), ends)
    if num_tokens == 5:
        partials = backend.add_lora(torch.stack([y.float() / 2] * 2), x, lora, slots.to(backend.device))
        assert worst_row_error(partials.sum(0), expected) < ROUNDING[backend.dtype]
    assert worst_row_error(backend.add_lora(y, x, lora, slots.to(backend.device)), expected) < ROUNDING[backend.dtype]


@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (100, 1.5)])
def test_long_chunks_see_both_ways_and_are_capped(backend_as, window, soft_cap):
    backend, first, length, table = backend_as("sm_80"), 30, 290, [*range(19, 0, -1)]
    backend._workspace = torch.zeros(2**16, dtype=torch.uint8, device=backend.device)
    backend.tuning.crossings[LONG_CHUNK_KEY] = 100
    cache, qkv = backend.new_cache(CacheSpec(1, 16, "float16"), 20, 16), activations(backend, length, 48)
    poison(cache)
    queries = backend.rope_write(qkv, HeadTransform(), cache, make_batch([(0, length)], [table], 16, backend.device))
    own = torch.arange(first, length)
    ends = torch.where((own >= 100) & (own < 270), 270, own + 1)
    batch = make_batch([(first, length)], [table], 16, backend.device)
    batch = replace(batch, visible_ends=ends.to(backend.device, torch.int32))
    got = backend.attention(queries[first:], cache, batch, 0.3, window, soft_cap=soft_cap)

    q, k, v = qkv.double().cpu().split(16, 1)
    scores, positions = q[first:] @ k.T * 0.3, torch.arange(length)
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    is_hidden = (positions >= ends[:, None]) | (positions <= own[:, None] - (window or length))
    assert worst_row_error(got, scores.masked_fill(is_hidden, -torch.inf).softmax(1) @ v) < ROUNDING[backend.dtype]
    assert backend._workspace.any()


def test_a_state_with_no_matrices_is_copied(backend_as):
    backend = backend_as("sm_80")
    state = allocate_state(StateSpec.of_conv(24, 3), 2, backend.device)
    state.recent.normal_()
    backend.copy_blocks([state.recent, state.matrices], [state.recent, state.matrices], [(0, 1)])
    assert torch.equal(state.recent[0], state.recent[1])
