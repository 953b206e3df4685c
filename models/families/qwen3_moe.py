"""Qwen3 with a mixture of experts in some layers, or in all."""

from nybble.models.families.qwen3 import Qwen3
from nybble.models.layers import Mlp
from nybble.models.mixture import Mixture, MixtureSpec


class Qwen3Moe(Qwen3):
    def mlp(self, layer_name: str, index: int) -> Mlp:
        extra = self.config.extra
        if index in extra.mlp_only_layers or not extra.num_experts or (index + 1) % (extra.decoder_sparse_step or 1):
            return super().mlp(layer_name, index)
        spec = MixtureSpec(
            extra.num_experts, extra.num_experts_per_tok, extra.moe_intermediate_size, extra.norm_topk_prob
        )
        return Mixture(self.loader, f"{layer_name}.mlp.gate", f"{layer_name}.mlp.experts", self.config, spec)
