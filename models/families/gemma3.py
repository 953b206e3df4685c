"""Gemma 3: windows on most layers with a rope of their own, and a norm after each sublayer as well as before it."""

from nybble.errors import CheckpointError
from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder
from nybble.models.layers import AddNorm, DecoderLayer, Ending, rms_norm


class Gemma3(Decoder):
    GAIN_OFFSET = 1.0

    def build(self) -> None:
        if self.config.extra.use_bidirectional_attention in (True, "all"):
            raise CheckpointError(
                "This model has use_bidirectional_attention, so it makes embeddings and cannot write text. "
                "Use a causal one."
            )
        self.logit_cap = self.config.extra.final_logit_softcapping
        self.ending = Ending(scale=self.config.hidden_size**0.5)  # of the embedding, and later of the last layer built
        super().build()

    def layer_spec(self, index: int) -> LayerSpec:
        bias, scale = self.config.extra.attention_bias, self.config.extra.query_pre_attn_scalar**-0.5
        return LayerSpec(
            qkv_bias=bias, output_bias=bias, head_norm=True, window=self.config.window_of(index), scale=scale
        )

    def layer(self, name: str, index: int) -> DecoderLayer:
        loader, config = self.loader, self.config
        after_attention, after_mlp = (
            Ending(loader.vector(f"{name}.post_{each}_layernorm", config.hidden_size, config.gain_offset))
            for each in ("attention", "feedforward")
        )
        first_norm, self.ending = rms_norm(loader, f"{name}.input_layernorm", config, self.ending), after_mlp
        second_norm = rms_norm(loader, f"{name}.pre_feedforward_layernorm", config, after_attention)
        return DecoderLayer(first_norm, self.attention(name, index), second_norm, self.mlp(name, index))

    def last_norm(self, name: str) -> AddNorm:
        return rms_norm(self.loader, name, self.config, self.ending)
