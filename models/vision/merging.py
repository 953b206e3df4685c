"""Runs a language model on a batch in which some tokens are an image's.

All that an image changes is done here, for the one step, so the families' own code and a step of text know none of it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.residual import Residual
from nybble.models.vision.families import VisionFamily


class ImageTokens(NamedTuple):
    """Those of one step. Tensors are on the model's device."""

    rows: Tensor  # [image tokens] int64: their places in the batch
    # [image tokens, outputs, hidden]: the embedding, then what is added after each of the first layers.
    features: Tensor
    positions: Tensor | None  # [tokens without padding, 3] int64: time, row and column
    visible_ends: Tensor | None  # [tokens without padding] int32: see `Batch`


class ImageMerger:
    def __init__(self, model: CausalLM, family: VisionFamily, sections: Sequence[int] | None) -> None:
        """`sections` says how many of rope's frequencies go by time, by row and by column."""
        is_gemma = model.config.family.startswith("gemma")
        if model.config.wrapped and (family.rope_sections or family.two_way_layers or is_gemma):
            raise CheckpointError("It runs as transformers' modules (--model-impl), and sees only as a native family.")
        self._model, self._attentions = model, model.find(PagedAttention)
        self._two_way = [
            attention
            for attention in self._attentions
            if family.two_way_layers == "all" or (family.two_way_layers and attention.spec.window)
        ]
        self._axes = _rope_axes(family, sections, len(model.config.rope.frequencies)) if family.rope_sections else None
        # Gemma scales its tokens' embeddings and not an image's.
        self._scale = model.model.embedding_scale if is_gemma else 1.0
        self._padding_id = family.padding_id

    def run(self, images: ImageTokens, batch: Batch) -> Tensor:
        """It overwrites the batch's token ids and positions."""
        decoder = self._model.model
        if self._padding_id is not None:
            batch.token_ids.index_fill_(0, images.rows, self._padding_id)
        embedded = decoder.embed_tokens(batch.token_ids)
        embedded[images.rows] = images.features[:, 0] / self._scale
        if images.positions is not None:
            self._write_rope_rows(images.positions, batch)
        with ExitStack() as hooks:
            for layer, features in zip(decoder.layers, images.features.unbind(1)[1:], strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add_features, images.rows, features)))
            if images.visible_ends is None:
                return self._model(batch, embedded)
            return self.run_two_way(images.visible_ends, batch, embedded)

    def run_two_way(self, visible_ends: Tensor, batch: Batch, embedded: Tensor | None = None) -> Tensor:
        hook = partial(_add_visible_ends, _padded_ends(batch, visible_ends))
        with ExitStack() as hooks:
            for attention in self._two_way:
                hooks.enter_context(attention.register_forward_pre_hook(hook))
            return self._model(batch, embedded)

    def _write_rope_rows(self, positions: Tensor, batch: Batch) -> None:
        """The rope table ends in a spare row for each token of a step. Each column comes from its own axis's row."""
        assert self._axes is not None
        tables = {id(attn.rope_table): attn.rope_table for attn in self._attentions if attn.rope_table is not None}
        for table in tables.values():
            first = len(table) - len(positions)
            table[first:] = table.gather(0, positions.to(table.device)[:, self._axes.to(table.device)])
            batch.positions[: len(positions)] = torch.arange(first, len(table), dtype=torch.int32, device=table.device)


def _rope_axes(family: VisionFamily, stated: Sequence[int] | None, num_frequencies: int) -> Tensor:
    """For each column of the rope table: 0 if it turns by time, 1 by row and 2 by column."""
    sections = list(stated or family.default_sections)[:3]
    is_whole = len(sections) == 3 and all(type(size) is int and size >= 0 for size in sections)
    if not is_whole or (family.rope_sections == "in turn" and sum(sections) != num_frequencies):
        raise CheckpointError(f"Its mrope_section, {sections}, does not divide rope's {num_frequencies} frequencies.")
    if family.rope_sections == "in turn":
        return torch.arange(3).repeat_interleave(torch.tensor(sections)).repeat(2)
    axes = torch.zeros(num_frequencies, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes.repeat(2)


def _add_features(rows: Tensor, features: Tensor, layer: nn.Module, arguments: Any, stream: Residual) -> None:
    assert stream.scale == 1
    total = stream.update if stream.total is None else stream.total  # a layer on the CPU has made its last sum
    total[rows] += features


def _padded_ends(batch: Batch, visible_ends: Tensor) -> Tensor:
    num_padded = len(batch.token_ids) - len(visible_ends)
    return torch.cat([visible_ends, torch.arange(1, num_padded + 1, dtype=torch.int32, device=visible_ends.device)])


def _with_visible_ends(batch: Batch, ends: Tensor) -> Batch:
    ends = ends[: len(batch.token_ids)].to(batch.token_ids.device)  # a layer on the CPU has a batch with no padding
    groups = tuple(replace(group, visible_ends=ends) for group in batch.other_groups)
    return replace(batch, visible_ends=ends, other_groups=groups)


def _add_visible_ends(ends: Tensor, attention: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_with_visible_ends(value, ends) if isinstance(value, Batch) else value for value in arguments)
