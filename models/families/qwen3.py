"""Qwen3: a norm on each query and key head."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class Qwen3(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        bias = self.config.extra.attention_bias
        return LayerSpec(qkv_bias=bias, output_bias=bias, head_norm=True, window=self.config.window_of(index))
