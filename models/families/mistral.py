"""Mistral: Llama with a sliding window, on every layer unless the config lists them."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class Mistral(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        return LayerSpec(window=self.config.window_of(index))
