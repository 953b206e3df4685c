"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class Qwen2(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        return LayerSpec(qkv_bias=True, window=self.config.window_of(index))
