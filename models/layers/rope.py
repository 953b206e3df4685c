"""Rotary position embeddings. transformers gives each scaling's frequencies, and the kernels get one table."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.memory import allocate
from nybble.kernels.weights import row_slices

SCALINGS = ("linear", "llama3", "yarn", "longrope", "dynamic", "proportional")
LAYER_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    magnitude: float
    context_length: int
    # longrope turns every token of a sequence by other frequencies once it is longer than `short_length`.
    long_frequencies: Tensor | None = None
    short_length: int | None = None

    def switch(self, max_model_len: int) -> int | None:
        """The length past which a sequence must be computed again, with its positions moved up by this much."""
        return self.short_length if self.short_length and self.short_length < max_model_len else None

    def table(self, max_model_len: int) -> Tensor:
        """Cosines, then sines, for each position. The long frequencies' rows follow the short ones'."""
        switch, width = self.switch(max_model_len) or 0, 2 * len(self.frequencies)
        table = allocate((switch + max_model_len, width), torch.float32)
        runs = [(table, self.frequencies)]
        if switch and self.long_frequencies is not None:
            runs = [(table[:switch], self.frequencies), (table[switch:], self.long_frequencies)]
        for run, frequencies in runs:
            for rows in row_slices(len(run), width):
                angles = torch.arange(rows.start, rows.stop).float()[:, None] * frequencies
                run[rows] = torch.cat([angles.cos(), angles.sin()], 1) * self.magnitude
        return table


def join_rope_spellings(settings: dict[str, Any]) -> dict[str, Any]:
    """In transformers, rope_scaling replaces all of rope_parameters, and the base there falls back to a default."""
    new, old = settings.get("rope_parameters") or {}, settings.get("rope_scaling")
    kept = {key: new[key] for key in ("rope_theta", "partial_rotary_factor") if key in new}
    joined = settings | {"rope_scaling": kept | old} if old else settings
    used = (joined.get("rope_scaling") or new).get("rope_theta")
    if None not in (used, stated := settings.get("rope_theta")) and used != stated:
        warnings.warn(f"config.json gives rope_theta twice: {used} is used, and not {stated}.", stacklevel=2)
    return joined


def read_ropes(config: Any, head_dims: Sequence[int], is_partial: bool) -> tuple[Rope, Rope]:
    """Of the layers that see everything, and of those with a window. `head_dims` is by layer."""
    from transformers import AutoConfig

    if not set(LAYER_KINDS) & set(config.rope_parameters):
        rope = _checked(_read_rope(config, head_dims[0], is_partial), head_dims[0])
        return rope, rope
    ropes, rope = {}, Rope(torch.empty(0), 1.0, config.max_position_embeddings)
    for kind, head_dim in dict(zip(config.layer_types, head_dims, strict=False)).items():
        if kind == "conv":
            continue
        sizes = {"head_dim": head_dim, "max_position_embeddings": config.max_position_embeddings}
        # transformers looks for yarn's `truncate` beside the kinds, and ignores it within one.
        own = {key: value for key, value in config.rope_parameters[kind].items() if key != "truncate"}
        alone = AutoConfig.for_model("llama", rope_parameters=own, **sizes)
        ropes[kind] = rope = _checked(_read_rope(alone, head_dim, is_partial=False), head_dim)
        if rope.short_length:
            raise CheckpointError("config.json has longrope for one kind of layer, which nybble cannot run.")
    full, sliding = (ropes.get(kind, rope) for kind in LAYER_KINDS)
    # Gemma 3 states the length that its scaling gives.
    return replace(full, context_length=config.max_position_embeddings), sliding


def _checked(rope: Rope, head_dim: int) -> Rope:
    advice = "Restore the one that came with the weights."
    if (width := 2 * len(rope.frequencies)) > head_dim:  # the kernels would write past the head
        raise CheckpointError(
            f"config.json has rope turn {width} of a head's {head_dim} values: see partial_rotary_factor. {advice}"
        )
    if not rope.frequencies.isfinite().all():
        raise CheckpointError(f"config.json has a rope scaling factor that gives no finite frequencies. {advice}")
    return rope


def _read_rope(config: Any, head_dim: int, is_partial: bool) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters, context_length = config.rope_parameters, config.max_position_embeddings
    scaling, base = parameters.get("rope_type"), parameters.get("rope_theta")
    if scaling and (type(base) not in (int, float) or not base > 0):
        raise CheckpointError(f"config.json needs a positive number for rope_theta, and has {base!r}. Correct it.")
    if scaling == "default":
        if parameters.get("factor") not in (None, 1):
            raise CheckpointError(f"config.json has a rope scaling factor but no rope_type. Add one of {SCALINGS}.")
        width = int(head_dim * (parameters.get("partial_rotary_factor", 1) if is_partial else 1))
        return Rope(1.0 / base ** (torch.arange(0, width, 2).float() / width), 1.0, context_length)
    if scaling not in SCALINGS:
        raise CheckpointError(f"config.json has the rope scaling {scaling!r}. nybble runs {', '.join(SCALINGS)}.")
    config.head_dim = head_dim
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling](config)
    original = parameters.get("original_max_position_embeddings") or context_length
    if scaling == "longrope":
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[scaling](config, seq_len=original + 1)
        if torch.equal(frequencies, long_frequencies):  # nothing need be computed again
            return Rope(frequencies, magnitude, context_length)
        return Rope(frequencies, magnitude, context_length, long_frequencies, original)
    # Many configs keep the length from before scaling. `dynamic` changes nothing within that length, so it ends there.
    if scaling in ("linear", "yarn"):
        context_length = max(context_length, int(original * (parameters.get("factor") or 1)))
    return Rope(frequencies, magnitude, context_length)
