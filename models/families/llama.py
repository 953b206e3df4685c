"""Llama 2 and 3, and what shares their shape, such as SmolLM2."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class Llama(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        return LayerSpec(qkv_bias=extra.attention_bias, output_bias=extra.attention_bias, mlp_bias=extra.mlp_bias)
