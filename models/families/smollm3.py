"""SmolLM3: Llama with no rope in some layers."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class SmolLM3(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        return LayerSpec(
            qkv_bias=extra.attention_bias,
            output_bias=extra.attention_bias,
            mlp_bias=extra.mlp_bias,
            rope=bool(extra.no_rope_layers[index]),  # despite its name, 1 marks the layers that have it
            window=self.config.window_of(index),
        )
