"""All that the engine knows of a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from nybble.kernels.backend import Backend, Batch, LayerCache
from nybble.kernels.operands import LayerState, StateSpec
from nybble.models.config import ModelConfig


class AttentionSpec(NamedTuple):
    """What a layer needs of the KV cache."""

    num_kv_heads: int
    head_dim: int
    window: int | None
    latent_dim: int = 0  # see `CacheSpec`


class Model(Protocol):
    config: ModelConfig
    backend: Backend

    @property
    def eager_reason(self) -> str | None:
        """Why no graph can hold its steps, if none can."""

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """Of each layer that keeps keys and values."""

    @property
    def state_specs(self) -> list[StateSpec]:
        """Of each recurrent layer."""

    @property
    def output_size(self) -> int:
        """The width of the last hidden state, which the head reads."""

    @property
    def widest_activation(self) -> int:
        """The most values that one of a layer's projections makes for a token."""

    def attach(
        self,
        caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_model_len: int,
        group_of: Callable[[int | None], int],
    ) -> None:
        """One cache and one state for each of the specs. `group_of` gives the cache group of a window."""

    def __call__(self, batch: Batch, inputs_embeds: Tensor | None = None) -> Tensor:
        """The last hidden state of each token. `inputs_embeds` takes the place of the token embedding's rows."""

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """In float32."""
