"""What transformers' modules call in place of their own work. Each takes their shapes, and runs one of our ops.

A step's tokens go through the model as [tokens, 1]: each is a sequence of its own, and only our attention joins them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble.kernels.backend import Batch, HeadTransform
from nybble.kernels.operands import PackedExperts
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.moe import Experts
from nybble.models.layers.norm import RMSNorm


class Step:
    """What the bridges of one model share during a forward pass."""

    dtype: torch.dtype  # the back end's
    hidden: Tensor  # the head's input

    def start(self, batch: Batch, inputs_embeds: Tensor | None, is_long: Tensor | None) -> None:
        self.batch, self.inputs_embeds = batch, inputs_embeds
        self.is_long = is_long  # [tokens, 1]: past longrope's switch
        self.num_attended = 0
        self._rope_tables: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def rope_table(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """And each token's row in it."""
        if cos not in self._rope_tables:
            table = rope_table_of(cos, sin)
            self._rope_tables[cos] = table, torch.arange(len(table), dtype=torch.int32, device=table.device)
        return self._rope_tables[cos]

    def finish(self) -> Tensor:
        hidden, dtype = self.hidden, self.dtype
        vars(self).clear()  # or a step's tensors would stay until the next
        self.dtype = dtype
        return hidden


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype).contiguous()


def by_rows(op: nn.Module, step: Step, x: Tensor) -> Tensor:
    return op(_rows(x, step.dtype)).view(*x.shape[:-1], -1).to(x.dtype)


class FusedParts:
    """Projections of one input. The first that is called runs them all."""

    def __init__(self, linear: Linear, step: Step) -> None:
        self._linear, self._step = linear, step
        self._outputs: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            sizes = [size for _, size in self._linear.parts]
            self._outputs = dict(enumerate(by_rows(self._linear, self._step, x).split(sizes, -1)))
        return self._outputs.pop(index).contiguous()


def embed(table: Embedding, ids: Tensor) -> Tensor:
    return table(ids.reshape(-1).int().contiguous()).view(*ids.shape, -1)


def embed_per_layer(table: Embedding, ids: Tensor) -> Tensor:
    """Gemma 3n has no rows for its image and sound tokens, and gives them the first."""
    return embed(table, ids * (ids < table.out_features))


def embed_tokens(table: Embedding, step: Step, ids: Tensor) -> Tensor:
    return embed(table, ids) if step.inputs_embeds is None else step.inputs_embeds.view(*ids.shape, -1)


def keep_hidden(step: Step, x: Tensor) -> Tensor:
    """In place of the head, which the engine runs later, and only for the rows that it samples."""
    step.hidden = _rows(x, step.dtype)
    return x[..., :0]


class RoutedExperts(Experts):
    """The model's own router has chosen them."""

    may_repeat = False  # a token may choose one expert twice, which the kernels have no room for

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        gate_up = tuple(weight for _, weight in self.gate_up_proj.weights)
        experts = PackedExperts(gate_up, self.down_proj.weight, self.activation, self.is_gated)
        rows = _rows(hidden_states, self.backend.dtype)
        chosen = top_k_index.reshape(len(rows), -1).int().contiguous()
        shares = top_k_weights.reshape(len(rows), -1).float().contiguous()
        if self.may_repeat:  # so each choice is a token of its own
            pairs = rows[:, None].repeat(1, chosen.shape[1], 1).flatten(0, 1)
            out = self.backend.moe(pairs, chosen.view(-1, 1), shares.view(-1, 1), experts)
            out = out.view(*chosen.shape, -1).sum(1)
        else:
            out = self.backend.moe(rows, chosen, shares, experts)
        return out.view_as(hidden_states).to(hidden_states.dtype)


class InterfaceAttention(PagedAttention):
    """One call of transformers' attention interface."""

    soft_cap: float | None = None

    def forward(self, qkv: Tensor, transform: HeadTransform, sinks: Tensor | None, batch: Batch) -> Tensor:  # type: ignore[override]
        queries = self.backend.rope_write(qkv, transform, self.cache, batch)
        window = self.spec.window
        return self.backend.attention(queries, self.cache, batch, self.scale, window, None, sinks, self.soft_cap)


@dataclass(frozen=True)
class PlainAttention:
    """A whole attention module that is known to be Llama's or Qwen3's. Our kernel then norms and turns the heads."""

    qkv_proj: Linear
    o_proj: Linear
    norms: tuple[RMSNorm, ...]  # of the queries and the keys, or none
    turns: bool

    def run(self, attention: InterfaceAttention, step: Step, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        x, batch = args[0] if args else kwargs["hidden_states"], step.batch.of_group(attention.cache_group)
        step.num_attended += 1
        table = None
        if self.turns:
            table, rows = step.rope_table(*kwargs["position_embeddings"])
            batch = replace(batch, positions=rows)
        weights = [norm.weight for norm in self.norms] or [None, None]
        transform = HeadTransform(table, weights[0], weights[1], self.norms[0].eps if self.norms else 0.0)
        qkv = self.qkv_proj(_rows(x, step.dtype))
        return self.o_proj(attention(qkv, transform, None, batch)).view(*x.shape[:-1], -1).to(x.dtype), None


def rope_table_of(cos: Tensor, sin: Tensor) -> Tensor:
    """With a row for each token. transformers has each angle twice."""
    half = cos.shape[-1] // 2
    return torch.cat([cos[..., :half], sin[..., :half]], -1).flatten(0, -2).float()


def attend(
    attentions: Sequence[InterfaceAttention],
    step: Step,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """From [tokens, heads, 1, width] to [tokens, 1, heads, width]. A module that runs twice has two caches."""
    attention = attentions[step.num_attended]
    step.num_attended += 1
    head_dim = attention.spec.head_dim
    parts = [query, key, value] if attention.kv_layer == attention.index else [query]
    # Where keys and values differ in width, zeros fill the narrower.
    parts = [
        part if part.shape[-1] == head_dim else functional.pad(part, (0, head_dim - part.shape[-1])) for part in parts
    ]
    qkv = torch.cat([part[:, :, 0] for part in parts], 1).flatten(1).to(step.dtype).contiguous()
    sinks = s_aux if sinks is None else sinks
    sinks = None if sinks is None else sinks.float().flatten()
    transform = HeadTransform(only_queries=len(parts) == 1)
    out = attention(qkv, transform, sinks, step.batch.of_group(attention.cache_group))
    return out.view(len(out), 1, -1, head_dim)[..., : value.shape[-1]].to(query.dtype).contiguous()


def turn_by_own_length(
    forward: Callable[..., Any], step: Step, switch: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """longrope goes by the batch's largest position. Here each token gets the frequencies of its own sequence."""
    short = forward(x, position_ids.clamp_max(switch - 1), *args, **kwargs)
    if step.is_long is None:
        return short
    long = forward(x, torch.cat([position_ids, torch.full_like(position_ids, switch)], 1), *args, **kwargs)
    return tuple(torch.where(step.is_long[..., None], far[:, :1], near) for far, near in zip(long, short, strict=True))
