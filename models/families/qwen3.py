"""Qwen3: a norm on each query and key head."""

from nybble.models.decoder import Decoder
from nybble.models.layers import LayerSpec


class Qwen3(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        window = extra.sliding_window if extra.layer_types[index] == "sliding_attention" else None
        return LayerSpec(qkv_bias=extra.attention_bias, output_bias=extra.attention_bias, head_norm=True, window=window)
