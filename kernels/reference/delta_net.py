"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import Batch
from nybble.kernels.operands import L2_EPS, DeltaRule, LayerState


def delta_net(
    qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
) -> Tensor:
    assert batch.states is not None
    spec, starts = state.spec, batch.chunk_starts.tolist()
    strengths, kept = strengths.float().sigmoid(), (-rule.rates * functional.softplus(decays + rule.biases)).exp()
    out, key_width = qkv.new_empty(len(qkv), spec.num_value_heads, spec.value_dim), spec.num_key_heads * spec.key_dim

    def unit_heads(values: Tensor) -> Tensor:
        heads = values.view(-1, spec.key_dim).repeat_interleave(spec.num_value_heads // spec.num_key_heads, 0)
        return heads * (heads.square().sum(1, keepdim=True) + L2_EPS).rsqrt()

    for index, length, start, end in zip(
        batch.states.tolist(), batch.lengths.tolist(), starts, starts[1:], strict=False
    ):
        recent, matrix = state.recent[index], state.matrices[index]
        if length == end - start:
            recent.zero_(), matrix.zero_()
        for token in range(start, end):
            recent.copy_(torch.cat([recent[1:], qkv[token, None].float()]))
            query, key, value = functional.silu((recent * rule.conv).sum(0)).tensor_split([key_width, 2 * key_width])
            matrix *= kept[token, :, None, None]
            error = value.view(-1, spec.value_dim) - (matrix * unit_heads(key)[:, None]).sum(2)
            matrix += (error * strengths[token, :, None])[:, :, None] * unit_heads(key)[:, None]
            out[token] = (matrix * unit_heads(query)[:, None]).sum(2) * spec.key_dim**-0.5
    return out.flatten(1)
