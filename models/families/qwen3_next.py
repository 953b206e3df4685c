"""Qwen3-Next: the layers of Qwen3.5's MoE, but a Gated DeltaNet layer's projections are stored by key head."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.families import qwen3_5
from nybble.models.families.qwen3 import has_experts
from nybble.models.layers.delta_net import GatedDeltaNet
from nybble.models.layers.linear import Gate, Linear
from nybble.models.layers.mlp import GatedMlp

GGUF_NAMES = qwen3_5.GGUF_NAMES | {"linear_attn.in_proj": "ssm_in", "linear_attn.in_proj_gates": "ssm_ba"}
SPLIT_IN_PROJ = "gguf_splits_in_proj"  # the converter now writes it in two parts and in order, as Qwen3.5 has it


def _by_kind(num_key_heads: int, sizes: list[int]) -> Tensor:
    """A checkpoint has a run of rows of each of these sizes for the first key head, then for the second, and so on."""
    rows = torch.arange(num_key_heads * sum(sizes)).view(num_key_heads, -1)
    return torch.cat([kind.flatten() for kind in rows.split(sizes, 1)])


def _gguf_config(metadata: Metadata) -> Config:
    if metadata.flag("ssm.v_head_reordered", False):
        raise metadata.unsupported("ssm.v_head_reordered", "is true")
    return qwen3_5.gguf_moe_config(metadata) | {
        "norm_topk_prob": metadata.flag("expert_weights_norm", True),
        SPLIT_IN_PROJ: not metadata.has_tensor("ssm_in.weight"),
    }


def _as_original(config: Config, store: GgufStore) -> Config:
    return {key: value for key, value in config.items() if key != SPLIT_IN_PROJ}


class Qwen3Next(qwen3_5.Qwen35):
    model_types = ("qwen3_next",)
    aliases: ClassVar = {"in_proj": ("in_proj_qkvz",), "in_proj_gates": ("in_proj_ba",)}
    gguf = Architecture(("qwen3next",), _gguf_config, GGUF_NAMES, lambda config: qwen3_5.GGUF_DECAYS, _as_original)

    def make_linear_attention(self) -> GatedDeltaNet:
        layer = super().make_linear_attention()
        spec, width = layer.spec, self.config.hidden_size
        heads = spec.num_value_heads // spec.num_key_heads
        layer.in_proj_gates = Gate(width, layer.in_proj_gates.out_features)
        layer.in_proj_gates.row_order = partial(_by_kind, spec.num_key_heads, [heads, heads])
        sizes = [spec.key_dim, spec.key_dim, heads * spec.value_dim, heads * spec.value_dim]
        if getattr(self.config.hf, SPLIT_IN_PROJ, False):
            layer.in_proj.fused_order = partial(_by_kind, spec.num_key_heads, sizes)
        else:
            layer.in_proj = Linear(width, layer.in_proj.out_features)
            layer.in_proj.row_order = partial(_by_kind, spec.num_key_heads, sizes)
        return layer

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        if has_experts(config, index):
            return qwen3_5.SharedExpertMoe(config, normalize=config.hf.norm_topk_prob)
        return GatedMlp(config)
