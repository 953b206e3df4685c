"""Mixtral: Mistral with a mixture of experts in each layer."""

from nybble.models.families.mistral import Mistral
from nybble.models.mixture import Mixture, MixtureSpec


class Mixtral(Mistral):
    def mlp(self, layer_name: str, index: int) -> Mixture:
        name, extra = (
            self.loader.find([f"{layer_name}.block_sparse_moe", f"{layer_name}.mlp"], ".gate"),
            self.config.extra,
        )
        spec = MixtureSpec(extra.num_local_experts, extra.num_experts_per_tok, self.config.mlp_size)
        return Mixture(self.loader, f"{name}.gate", f"{name}.experts", self.config, spec)
