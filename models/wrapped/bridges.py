"""What transformers' modules call in place of their own work. Each takes their shapes, and runs one of our ops.

A step's tokens go through the model as [tokens, 1]: each is a sequence of its own, and only our attention joins them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble.kernels.backend import Batch, HeadTransform
from nybble.kernels.operands import PackedExperts
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.moe import Experts


class Step:
    """What the bridges of one model share during a forward pass."""

    batch: Batch
    dtype: torch.dtype  # the back end's
    hidden: Tensor  # the head's input
    inputs_embeds: Tensor | None = None
    is_long: Tensor | None = None  # [tokens, 1]: past longrope's switch
    num_attended = 0


def by_rows(op: nn.Module, step: Step, hidden_states: Tensor) -> Tensor:
    rows = hidden_states.reshape(-1, hidden_states.shape[-1]).to(step.dtype).contiguous()
    return op(rows).view(*hidden_states.shape[:-1], -1).to(hidden_states.dtype)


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
    step.hidden = x.reshape(-1, x.shape[-1]).to(step.dtype).contiguous()
    return x[..., :0]


class RoutedExperts(Experts):
    """The model's own router has chosen them."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        gate_up = tuple(weight for _, weight in self.gate_up_proj.weights)
        experts = PackedExperts(gate_up, self.down_proj.weight, self.activation, self.is_gated)
        rows = hidden_states.reshape(-1, hidden_states.shape[-1]).to(self.backend.dtype).contiguous()
        chosen = top_k_index.reshape(len(rows), -1).int().contiguous()
        shares = top_k_weights.reshape(len(rows), -1).float().contiguous()
        return self.backend.moe(rows, chosen, shares, experts).view_as(hidden_states).to(hidden_states.dtype)


class TurnedAttention(PagedAttention):
    """Of queries and keys that the model has already normed and turned."""

    soft_cap: float | None = None

    def forward(self, qkv: Tensor, sinks: Tensor | None, batch: Batch) -> Tensor:  # type: ignore[override]
        backend, batch = self.backend, batch.of_group(self.cache_group)
        queries = backend.rope_write(qkv, HeadTransform(only_queries=self.kv_layer != self.index), self.cache, batch)
        return backend.attention(queries, self.cache, batch, self.scale, self.spec.window, None, sinks, self.soft_cap)


def attend(
    attentions: Sequence[TurnedAttention],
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
    out = attention(qkv, None if sinks is None else sinks.float().flatten(), step.batch)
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
