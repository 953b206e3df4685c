"""The recurrent layers, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import Batch
from nybble.kernels.operands import L2_EPS, DeltaRule, LayerState, Mamba, StateSpec


def _convolved(
    x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each token, its convolved channels, and its sequence's matrices."""
    assert batch.states is not None
    starts = batch.chunk_starts.tolist()
    for index, length, start, end in zip(
        batch.states.tolist(), batch.lengths.tolist(), starts, starts[1:], strict=False
    ):
        recent, matrices = state.recent[index], state.matrices[index]
        if length == end - start:
            recent.zero_(), matrices.zero_()
        for token in range(start, end):
            recent.copy_(torch.cat([recent[1:], x[token, None].float()]))
            yield token, (recent * conv).sum(0) + (0 if bias is None else bias), matrices


def _for_each_value_head(keys: Tensor, spec: StateSpec) -> Tensor:
    """[value heads, 1, key_dim]."""
    return keys.view(-1, 1, spec.key_dim).repeat_interleave(spec.num_value_heads // spec.num_key_heads, 0)


def short_conv(x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Tensor:
    out = x.new_empty(x.shape)
    for token, channels, _ in _convolved(x, conv, bias, state, batch):
        out[token] = channels
    return out


def delta_net(
    qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
) -> Tensor:
    spec = state.spec
    strengths, kept = strengths.float().sigmoid(), (-rule.rates * functional.softplus(decays + rule.biases)).exp()
    out, key_width = qkv.new_empty(len(qkv), spec.num_value_heads, spec.value_dim), spec.num_key_heads * spec.key_dim

    def unit_heads(values: Tensor) -> Tensor:
        heads = _for_each_value_head(values, spec)
        return heads * (heads.square().sum(2, keepdim=True) + L2_EPS).rsqrt()

    for token, channels, matrices in _convolved(qkv, rule.conv, None, state, batch):
        query, key, value = functional.silu(channels).tensor_split([key_width, 2 * key_width])
        matrices *= kept[token, :, None, None]
        error = value.view(-1, spec.value_dim) - (matrices * unit_heads(key)).sum(2)
        matrices += (error * strengths[token, :, None])[:, :, None] * unit_heads(key)
        out[token] = (matrices * unit_heads(query)).sum(2) * spec.key_dim**-0.5
    return out.flatten(1)


def mamba(xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Tensor:
    spec = state.spec
    steps = functional.softplus(steps + rule.biases).clamp(rule.min_step, rule.max_step)
    out, key_width = xbc.new_empty(len(xbc), spec.num_value_heads, spec.value_dim), spec.num_key_heads * spec.key_dim
    for token, channels, matrices in _convolved(xbc, rule.conv, rule.conv_bias, state, batch):
        x, b, c = functional.silu(channels).tensor_split([-2 * key_width, -key_width])
        x = x.view(-1, spec.value_dim)
        matrices *= (-rule.rates * steps[token]).exp()[:, None, None]
        matrices += (x * steps[token, :, None])[:, :, None] * _for_each_value_head(b, spec)
        out[token] = (matrices * _for_each_value_head(c, spec)).sum(2) + rule.skips[:, None] * x
    return out.flatten(1)
