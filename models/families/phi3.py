"""Phi-3 and Phi-4. The loader finds their fused projections by name, and longrope comes with the config."""

from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder


class Phi3(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        return LayerSpec(window=self.config.extra.sliding_window)
