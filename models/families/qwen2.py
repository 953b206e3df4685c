"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from torch import nn

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mlp import GatedMlp


class Qwen2(CausalLM):
    model_types = ("qwen2", "qwen2_vl_text", "qwen2_5_vl_text")
    gguf = Architecture(("qwen2", "qwen2vl", "qwen25vl"))

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        attention = Attention(config, index, qkv_bias=True, window=config.window_of(index))
        return DecoderLayer(config, attention, GatedMlp(config))
