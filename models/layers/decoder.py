"""A decoder-only transformer. A family subclasses `CausalLM`, and says what each layer is like."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Backend, Batch, LayerCache
from nybble.kernels.operands import LayerState, StateSpec
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention, PagedAttention, QueryScaling
from nybble.models.layers.delta_net import Recurrence
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.residual import Residual
from nybble.models.layers.rope import Rope
from nybble.models.protocol import AttentionSpec

M = TypeVar("M", bound=nn.Module)
MakeLayer = Callable[[int], nn.Module]
MakeNorm = Callable[[ModelConfig], RMSNorm]


def rms_norm(config: ModelConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.norm_eps, config.norm_offset)


class DecoderLayer(nn.Module):
    unused_names: tuple[str, ...] = ()  # on any module: what a checkpoint may hold under it, and loading passes over

    def __init__(self, config: ModelConfig, self_attn: nn.Module, mlp: nn.Module, norm: MakeNorm = rms_norm) -> None:
        super().__init__()
        self.input_layernorm = norm(config)
        self.self_attn = self_attn
        self.post_attention_layernorm = norm(config)
        self.mlp = mlp

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))

    def write(self, x: Residual, batch: Batch) -> None:
        """Only fills the KV cache."""
        self.self_attn.write(self.input_layernorm(x), batch)  # type: ignore[operator]


class Decoder(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        make_layer: MakeLayer,
        norm: MakeNorm = rms_norm,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.embedding_scale = embedding_scale
        self.layers = nn.ModuleList(map(make_layer, range(config.num_layers)))
        self.norm = norm(config)
        # The head has no bias, so a factor on its input is one on the logits.
        self.scale_logits = Add(logit_scale) if logit_scale != 1 else None

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        x = Residual(embedded) * self.embedding_scale
        for layer in self.layers:
            x = layer(x, batch)
        return self.scale_logits(self.norm(x)) if self.scale_logits else self.norm(x)


class CausalLM(nn.Module):
    """Built from the config alone. It meets `models.protocol.Model` once `quant.load` has filled it."""

    model_types: ClassVar[tuple[str, ...]]  # as config.json names them
    config_keys: ClassVar = ConfigKeys()
    # Where checkpoints name a module otherwise than its attribute does. The first that a checkpoint has is taken.
    # `nybble quantize` writes the first of all, and needs transformers' own name among them.
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # For `nybble quantize`, which writes experts one by one: other names for their projections, and whether
    # transformers can stack them again as it loads.
    expert_names: ClassVar[Mapping[str, str]] = {}
    transformers_stacks_experts: ClassVar = True
    gguf: ClassVar[Architecture]  # if llama.cpp converts the family

    backend: Backend
    flow: Any = None  # a `models.link.Flow`, from a model that has traced itself

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = self.make_decoder()
        self.lm_head = self.make_head()

    def make_layer(self, index: int) -> nn.Module:
        raise NotImplementedError

    def make_decoder(self) -> Decoder:
        return Decoder(self.config, self.make_layer)

    def make_head(self) -> LMHead:
        return LMHead(self.model.embed_tokens.in_features, self.config.vocab_size)

    def make_mtp_layers(self) -> list[nn.Module]:
        """Within the family's module for multi-token prediction, if it has one. Only the first has attention."""
        return []

    def forward(self, batch: Batch, inputs_embeds: Tensor | None = None) -> Tensor:
        if inputs_embeds is None:
            inputs_embeds = self.model.embed_tokens(batch.token_ids)
        return self.model(inputs_embeds, batch)

    def trace(self, batch: Batch) -> Any:
        """For `models.link`: calls every op, and returns all that the caller of a step may read."""
        return self(batch)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.lm_head(hidden, out)

    def find(self, kind: type[M]) -> list[M]:
        return [module for module in self.modules() if isinstance(module, kind)]

    def finish_loading(self) -> None:
        """Once every weight is in the tree."""

    @property
    def eager_reason(self) -> str | None:
        return None

    def key_projections(self) -> list[tuple[Linear, slice] | None]:
        """For each layer that has a KV cache: the outputs that reach it as keys, unless a norm comes between."""
        return [
            None if attention.k_norm else (attention.qkv_proj, slice(-2 * attention.kv_size, -attention.kv_size))
            for attention in self.find(Attention)
            if attention.attn.kv_layer == attention.attn.index
        ]

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [attn.spec for attn in self.find(PagedAttention) if attn.kv_layer == attn.index]

    @property
    def state_specs(self) -> list[StateSpec]:
        return [recurrence.spec for recurrence in self.find(Recurrence)]

    @property
    def output_size(self) -> int:
        return self.lm_head.in_features

    @property
    def widest_activation(self) -> int:
        projections = [linear for linear in self.find(Linear) if not isinstance(linear, Embedding | LMHead)]
        return max(linear.output_width or 0 for linear in projections)

    def attach(
        self,
        caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_model_len: int,
        group_of: Callable[[int | None], int] = lambda window: 0,
    ) -> None:
        @cache
        def table_of(rope: Rope, device: torch.device) -> Tensor:
            return rope.table(max_model_len).to(device)

        @cache
        def scales_of(scaling: QueryScaling, rope: Rope, device: torch.device) -> Tensor:
            return scaling.table(rope, max_model_len).to(device)

        attentions = self.find(PagedAttention)
        owners = [attn.index for attn in attentions if attn.kv_layer == attn.index]
        cache_of = dict(zip(owners, caches, strict=True))
        for attn in attentions:
            attn.cache, attn.cache_group = cache_of[attn.kv_layer], group_of(attn.spec.window)
            attn.rope_table = table_of(attn.rope, attn.backend.device) if attn.rope else None
            if attn.query_scaling and attn.rope:
                attn.query_scales = scales_of(attn.query_scaling, attn.rope, attn.backend.device)
        for recurrence, state in zip(self.find(Recurrence), states, strict=True):
            recurrence.state = state
