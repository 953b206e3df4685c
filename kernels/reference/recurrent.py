"""The recurrent layers, one token at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import Batch
from nybble.kernels.operands import L2_EPS, DeltaRule, LayerState, Mamba, StateSpec

Advance = Callable[[Tensor, Tensor, Tensor], None]  # by a token's keys, its steps, and what each head keeps


def _convolved(
    x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch
) -> Iterator[tuple[int, Tensor, Tensor, Advance]]:
    """Each token, its convolved channels, its sequence's matrices, and what updates those in place."""
    assert batch.states is not None
    spec, own_sizes = state.spec, batch.chunk_starts.diff()
    sizes, counts = (batch.drafts.chunk_sizes, batch.drafts.counts) if batch.drafts else (own_sizes, 0 * own_sizes)
    chunks = torch.stack([batch.states, batch.chunk_starts[:-1], batch.lengths - own_sizes, sizes, counts], 1)
    for index, start, num_past, size, num_drafts in chunks.tolist():
        if not size:
            continue
        recent, matrices = state.recent[index], state.matrices[index]
        first_draft = num_past + size - num_drafts
        if not num_past:
            matrices.zero_()
        if spec.num_updates:
            matrices = _with_accepted(state, index, num_past, first_draft)
        for token, position in enumerate(range(num_past, num_past + size), start):
            recent[position % spec.num_recent] = x[token]
            rows = [earlier % spec.num_recent for earlier in range(position + 1)[-spec.conv_width :]]
            channels = (recent[rows] * conv[-len(rows) :]).sum(0) + (0 if bias is None else bias)
            if position == first_draft:
                matrices = matrices.clone()
            is_kept = position >= first_draft and spec.num_updates
            update = state.updates[index, position % spec.num_updates] if is_kept else None
            yield token, channels, matrices, partial(_advance, spec, matrices, update)


def _with_accepted(state: LayerState, index: int, num_past: int, first_draft: int) -> Tensor:
    """The matrices at a chunk's start. They are a copy if it has only drafted tokens."""
    spec, matrices, num_applied = state.spec, state.matrices[index], int(state.num_applied[index, 1])
    state.num_applied[index, 0] = num_applied
    if first_draft > num_past:
        state.num_applied[index, 1] = first_draft
    else:
        matrices = matrices.clone()
    for position in range(max(num_applied, num_past - spec.max_drafts, 0), num_past):
        update = state.updates[index, position % spec.num_updates]
        _advance(spec, matrices, None, *update.tensor_split([spec.num_key_heads * spec.key_dim, -spec.num_value_heads]))
    return matrices


def _advance(
    spec: StateSpec, matrices: Tensor, update: Tensor | None, keys: Tensor, steps: Tensor, kept: Tensor
) -> None:
    matrices *= kept[:, None, None]
    matrices += steps.view(-1, spec.value_dim, 1) * _for_each_value_head(keys, spec)
    if update is not None:
        update.copy_(torch.cat([keys.flatten(), steps.flatten(), kept]))


def _for_each_value_head(keys: Tensor, spec: StateSpec) -> Tensor:
    """[value heads, 1, key_dim]."""
    return keys.view(-1, 1, spec.key_dim).repeat_interleave(spec.num_value_heads // spec.num_key_heads, 0)


def short_conv(x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Tensor:
    out = x.new_empty(x.shape)
    for token, channels, _, _ in _convolved(x, conv, bias, state, batch):
        out[token] = channels
    return out


def delta_net(
    qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
) -> Tensor:
    spec = state.spec
    strengths, kept = strengths.float().sigmoid(), (-rule.rates * functional.softplus(decays + rule.biases)).exp()
    out, key_width = qkv.new_empty(len(qkv), spec.num_value_heads, spec.value_dim), spec.num_key_heads * spec.key_dim

    def unit_heads(values: Tensor) -> Tensor:
        heads = values.view(-1, spec.key_dim)
        return heads * (heads.square().sum(1, keepdim=True) + L2_EPS).rsqrt()

    for token, channels, matrices, advance in _convolved(qkv, rule.conv, None, state, batch):
        query, key, value = functional.silu(channels).tensor_split([key_width, 2 * key_width])
        query, key = unit_heads(query), unit_heads(key)
        recalled = (matrices * _for_each_value_head(key, spec)).sum(2) * kept[token, :, None]
        advance(key, (value.view(-1, spec.value_dim) - recalled) * strengths[token, :, None], kept[token])
        out[token] = (matrices * _for_each_value_head(query, spec)).sum(2) * spec.key_dim**-0.5
    return out.flatten(1)


def mamba(xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Tensor:
    spec = state.spec
    steps = functional.softplus(steps + rule.biases).clamp(rule.min_step, rule.max_step)
    out, key_width = xbc.new_empty(len(xbc), spec.num_value_heads, spec.value_dim), spec.num_key_heads * spec.key_dim
    for token, channels, matrices, advance in _convolved(xbc, rule.conv, rule.conv_bias, state, batch):
        x, b, c = functional.silu(channels).tensor_split([-2 * key_width, -key_width])
        x = x.view(-1, spec.value_dim)
        advance(b, x * steps[token, :, None], (-rule.rates * steps[token]).exp())
        out[token] = (matrices * _for_each_value_head(c, spec)).sum(2) + rule.skips[:, None] * x
    return out.flatten(1)
