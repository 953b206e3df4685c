"""Llama 2 and 3, and what shares their shape, such as SmolLM2."""

from torch import nn

from nybble.models.checkpoint.gguf.architecture import Architecture, interleaved_rope
from nybble.models.checkpoint.gguf.config import Config, experts, llama_like, window_of_all_layers
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mlp import GatedMlp


def _gguf_config(metadata: Metadata) -> Config:
    """Mistral and Mixtral are also converted to this architecture."""
    window = window_of_all_layers(metadata)
    config: Config = {"sliding_window": window}
    if metadata.size("expert_count", 0):
        count, top_k, _ = experts(metadata)
        config |= {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": top_k}
    elif window:
        config["model_type"] = "mistral"
    return llama_like(metadata) | config


class Llama(CausalLM):
    model_types = ("llama",)
    gguf = Architecture(("llama",), _gguf_config, changes=interleaved_rope)

    def make_layer(self, index: int) -> nn.Module:
        config, bias = self.config, self.config.hf.attention_bias
        attention = Attention(config, index, qkv_bias=bias, output_bias=bias)
        return DecoderLayer(config, attention, GatedMlp(config, bias=config.hf.mlp_bias))
