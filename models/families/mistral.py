"""Mistral: Llama with a sliding window, on every layer unless the config lists them."""

from typing import ClassVar

from torch import nn

from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mlp import GatedMlp


class Mistral(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("mistral",)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        return DecoderLayer(config, Attention(config, index, window=config.window_of(index)), GatedMlp(config))
