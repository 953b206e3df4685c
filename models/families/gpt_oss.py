"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped activation."""

from nybble.kernels.operands import Activation
from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder
from nybble.models.mixture import Mixture, MixtureSpec


class GptOss(Decoder):
    def layer_spec(self, index: int) -> LayerSpec:
        bias = self.config.extra.attention_bias
        return LayerSpec(qkv_bias=bias, output_bias=bias, window=self.config.window_of(index), sinks=True)

    def mlp(self, layer_name: str, index: int) -> Mixture:
        extra = self.config.extra
        slope, limit = getattr(extra, "swiglu_alpha", 1.702), getattr(extra, "swiglu_limit", 7.0)
        spec = MixtureSpec(
            extra.num_local_experts,
            extra.num_experts_per_tok,
            self.config.mlp_size,
            activation=Activation("clamped_silu", float(slope), float(limit)),
            bias=True,
            interleaved=True,
        )
        router = self.loader.find([f"{layer_name}.mlp.router", f"{layer_name}.mlp.router.linear"])
        return Mixture(self.loader, router, f"{layer_name}.mlp.experts", self.config, spec)
