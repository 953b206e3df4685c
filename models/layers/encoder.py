"""An encoder-only transformer, whose tokens all see each other. The batch says so, with its `visible_ends`."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.models.config import ModelConfig
from nybble.models.layers.decoder import CausalLM, Decoder, MakeLayer
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Embedding
from nybble.models.layers.norm import LayerNorm


class HeadLayer(NamedTuple):
    """A linear layer of a head for sequence classification, and what follows it."""

    name: str  # in the checkpoint
    activation: str = "Identity"  # torch's module
    norm: str | None = None  # the name of a LayerNorm


def layer_norm(config: ModelConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps)


class PostNormLayer(nn.Module):
    """As in the first transformer, the norms follow the sums."""

    def __init__(self, config: ModelConfig, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.self_attn = self_attn
        self.attention_norm = layer_norm(config)
        self.mlp = mlp
        self.mlp_norm = layer_norm(config)
        self.add = Add()

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.attention_norm(self.add(self.self_attn(x, batch), x))
        return self.mlp_norm(self.add(self.mlp(x), x))


class PostNormStack(Decoder):
    """Its `norm` comes before the layers."""

    def __init__(self, config: ModelConfig, make_layer: MakeLayer, num_positions: int, num_token_types: int) -> None:
        super().__init__(config, make_layer, layer_norm)
        self.embed_positions = Embedding(num_positions, config.hidden_size) if num_positions else None
        self.embed_token_types = Embedding(num_token_types, config.hidden_size) if num_token_types else None
        self.add = Add()

    def embed(self, token_ids: Tensor, positions: Tensor, token_types: Tensor) -> Tensor:
        x = self.embed_tokens(token_ids)
        if self.embed_token_types:
            x = self.add(x, self.embed_token_types(token_types.clamp_max(self.embed_token_types.out_features - 1)))
        return self.add(x, self.embed_positions(positions)) if self.embed_positions else x

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        x = self.norm(embedded)
        for layer in self.layers:
            x = layer(x, batch)
        return x


class Encoder(CausalLM):
    """It has a decoder's tree, so that the same passes name, quantize and load it. Loading takes the LM head off."""

    classifier_pooling = "cls"

    @classmethod
    def usual_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """config.json in transformers' spelling."""
        return dict(stored)

    # Settings that change the arithmetic, and the only value of each that this family runs.
    fixed_settings: ClassVar[Mapping[str, Any]] = {}

    @property
    def max_tokens(self) -> int:
        return self.config.rope.context_length

    def classifier_layers(self) -> list[HeadLayer]:
        """The last has one output for each label. Empty if transformers has no such head for the family."""
        return []

    def embed(self, batch: Batch, token_types: Tensor) -> Tensor:
        """The `inputs_embeds` of a batch. A token's type is 1 in the second text of a pair, and otherwise 0."""
        return self.model.embed_tokens(batch.token_ids)


def positions_after_padding(batch: Batch, pad_token_id: int) -> Tensor:
    """fairseq's: they start after the padding token's id, which has that position itself and is not counted."""
    is_counted = (batch.token_ids != pad_token_id).int()
    counts = is_counted.cumsum(0, dtype=torch.int32)
    firsts = torch.arange(len(counts), device=counts.device) - batch.positions
    return (counts - (counts - is_counted)[firsts]) * is_counted + pad_token_id
