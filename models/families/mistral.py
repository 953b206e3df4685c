"""Mistral: Llama with a sliding window, on every layer unless the config lists them."""

from nybble.models.decoder import Decoder
from nybble.models.layers import LayerSpec


class Mistral(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        kinds = getattr(self.config.extra, "layer_types", None)
        is_sliding = not kinds or kinds[index] == "sliding_attention"
        return LayerSpec(window=self.config.extra.sliding_window if is_sliding else None)
