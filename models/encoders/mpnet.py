"""MPNet: RoBERTa, with a learned bias on each score for the distance between its two tokens."""

import math
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.models.config import ModelConfig
from nybble.models.encoders.bert import Bert, Roberta
from nybble.models.layers.encoder import PostNormLayer, PostNormStack
from nybble.models.layers.linear import Linear
from nybble.models.layers.mlp import Mlp
from nybble.models.layers.op import Op, parameter

NUM_BUCKETS, MAX_DISTANCE = 32, 128


class DistanceBias(nn.Module):
    """One for all layers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        shape, length = (config.hf.relative_attention_num_buckets, config.num_heads), config.rope.context_length
        self.weight = parameter(*shape, convert=lambda weight: weight[_buckets(length)].permute(2, 0, 1))

    def forward(self, length: int) -> Tensor:
        return self.weight[None, :, :length, :length]


class BiasedAttention(Op):
    """No back end's attention adds a bias, so this is torch's, one text at a time."""

    takes_partials = False

    def __init__(self, config: ModelConfig, bias: DistanceBias) -> None:
        super().__init__()
        self.num_heads, self.output_width = config.num_heads, config.hidden_size
        self._bias_for = bias.forward  # as a module it would be this one's child, and be loaded under its name

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        out = qkv.new_empty(len(qkv), self.num_heads, qkv.shape[1] // (3 * self.num_heads))
        for start, end in pairwise(sorted(set(batch.chunk_starts.tolist()))):
            queries, keys, values = qkv[None, start:end].unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
            bias = self._bias_for(end - start).to(qkv.dtype)
            out[start:end] = nn.functional.scaled_dot_product_attention(queries, keys, values, bias)[0].transpose(0, 1)
        return out.flatten(1)


class MpnetAttention(nn.Module):
    def __init__(self, config: ModelConfig, bias: DistanceBias) -> None:
        super().__init__()
        width = config.hidden_size
        self.qkv_proj = Linear(width, [("q", width), ("k", width), ("v", width)], bias=True)
        self.attn = BiasedAttention(config, bias)
        self.o = Linear(width, width, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.o(self.attn(self.qkv_proj(x), batch))


class Mpnet(Roberta):
    model_types = ("mpnet",)
    aliases: ClassVar = {
        **{name: stored for name, stored in Bert.aliases.items() if name not in ("embed_token_types", "qkv_proj")},
        "model": ("mpnet", ""),
        "distance_bias": ("encoder.relative_attention_bias",),
        "self_attn": ("attention.attn",),
        "attention_norm": ("attention.LayerNorm",),
    }

    @property
    def pad_token_id(self) -> int:
        return 1  # transformers does not read the config's

    def make_decoder(self) -> PostNormStack:
        config, bias = self.config, DistanceBias(self.config)

        def make_layer(index: int) -> nn.Module:
            return PostNormLayer(config, MpnetAttention(config, bias), Mlp(config, bias=True))

        stack = PostNormStack(config, make_layer, config.rope.context_length, num_token_types=0)
        stack.distance_bias = bias
        return stack


def _buckets(length: int) -> Tensor:
    """[queries, keys]. Each direction has half of them: one for each short distance, and then ever wider ones."""
    offsets = torch.arange(length) - torch.arange(length)[:, None]
    distances, num_exact = offsets.abs(), NUM_BUCKETS // 4
    growth = (distances.clamp_min(1) / num_exact).log() / math.log(MAX_DISTANCE / num_exact)
    wide = (num_exact + (growth * num_exact).long()).clamp_max(2 * num_exact - 1)
    return distances.where(distances < num_exact, wide) + (offsets > 0) * 2 * num_exact
