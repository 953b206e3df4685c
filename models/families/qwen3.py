"""Qwen3: a norm on each query and key head. Its MoE models have experts in some layers, or in all."""

from typing import ClassVar

from torch import nn

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, experts, llama_like
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.moe import Experts, SparseMoe


class Qwen3(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3", "qwen3_vl_text")
    gguf = Architecture(("qwen3", "qwen3vl"))

    def make_layer(self, index: int) -> nn.Module:
        config, bias = self.config, self.config.hf.attention_bias
        window = config.window_of(index)
        attention = Attention(config, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
        return DecoderLayer(config, attention, self.make_mlp(index))

    def make_mlp(self, index: int) -> nn.Module:
        return GatedMlp(self.config)


def has_experts(config: ModelConfig, index: int) -> bool:
    hf = config.hf
    return bool(hf.num_experts) and index not in hf.mlp_only_layers and (index + 1) % (hf.decoder_sparse_step or 1) == 0


def gguf_experts(metadata: Metadata) -> Config:
    """Under the keys that all Qwen models have."""
    count, top_k, size = experts(metadata)
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size}


def _gguf_moe_config(metadata: Metadata) -> Config:
    normalizes = metadata.flag("expert_weights_norm", True)
    return gguf_experts(metadata) | llama_like(metadata) | {"norm_topk_prob": normalizes}


class Qwen3Moe(Qwen3):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    config_keys = ConfigKeys(ignored=("layer_types",))
    gguf = Architecture(("qwen3moe",), _gguf_moe_config)

    def make_mlp(self, index: int) -> nn.Module:
        config, hf = self.config, self.config.hf
        if not has_experts(config, index):
            return GatedMlp(config)
        top_k, size = hf.num_experts_per_tok, hf.moe_intermediate_size
        normalize = getattr(hf, "norm_topk_prob", True)
        return SparseMoe(config, Experts(config, hf.num_experts, top_k, size, normalize=normalize))
