"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from nybble.models.decoder import Decoder
from nybble.models.layers import LayerSpec


class Qwen2(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        is_sliding = self.config.extra.layer_types[index] == "sliding_attention"
        return LayerSpec(qkv_bias=True, window=self.config.extra.sliding_window if is_sliding else None)
