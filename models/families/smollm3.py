"""SmolLM3: Llama with no rope in some layers."""

from nybble.models.decoder import Decoder
from nybble.models.layers import LayerSpec


class SmolLM3(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        return LayerSpec(
            qkv_bias=extra.attention_bias,
            output_bias=extra.attention_bias,
            mlp_bias=extra.mlp_bias,
            rope=bool(extra.no_rope_layers[index]),  # despite its name, 1 marks the layers that have it
            window=extra.sliding_window if extra.layer_types[index] == "sliding_attention" else None,
        )
