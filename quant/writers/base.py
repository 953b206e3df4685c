"""What a format writer is given and what it returns."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from nybble.kernels.bits import pack_fields
from nybble.kernels.weights import QuantizedWeight, WeightSpec

# What engines call a part of a module's name. They look a fused module up under its own, and so under its first part's.
OTHER_NAMES = {
    "q_proj": ("qkv_proj",),
    "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    "in_proj_qkv": ("in_proj_qkvz",),
    "gate_proj": ("gate_up_proj", "output_gate_proj"),
    "w1": ("w13", "gate_up_proj"),
    "w2": ("down_proj",),
    "out_proj": ("o_proj",),
    "conv": ("short_conv",),
    "backbone": ("model",),
}


@dataclass(frozen=True)
class Storage:
    """How one module's weight is kept."""

    spec: WeightSpec
    symmetric: bool
    group_size: int | None  # as it was asked for, even where a row has room for just one group; None: per row


@dataclass(frozen=True)
class Skipped:
    """What stays unquantized, the head aside, that an engine would otherwise expect to be quantized."""

    modules: Sequence[str]
    towers: Sequence[str]  # such as `visual` and `mtp`, without the `model.` that some engines put before them

    def prefixes(self) -> list[str]:
        return [*self.modules, *self.towers, *(f"model.{tower}" for tower in self.towers)]

    def tower_patterns(self) -> list[str]:
        return [rf"(.*\.)?{tower}(\..*)?$" for tower in self.towers]

    def pattern(self, name: str) -> str:
        """Matches a module, or all experts of its layer. Beside a tower, each engine has its own root for it."""
        if self.towers:
            name = re.sub(r"^(model\.|language_model\.)+", "", name)
        layer, is_expert, _ = name.partition(".experts.")
        body = r"\.".join(map(_spellings, layer.split("."))) + (r"\.(moe\.)?experts(\..*)?" if is_expert else "")
        return rf"(.*\.)?{body}" if self.towers else body

    def needs_pattern(self, name: str) -> bool:
        """Whether engines differ on what they call the module."""
        return bool(self.towers) or ".experts." in name or not OTHER_NAMES.keys().isdisjoint(name.split("."))


def _spellings(part: str) -> str:
    return f"({'|'.join([part, *OTHER_NAMES[part]])})" if part in OTHER_NAMES else re.escape(part)


class Writer(Protocol):
    lowest_zero: int  # the least zero point that every reader of the format takes
    mixes_bits: bool

    def objection(self, storage: Storage, is_head: bool) -> str | None:
        """Why the format cannot hold this, as the end of a sentence that starts with its name."""

    def tensors(self, weight: QuantizedWeight, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
        """By suffix. `dtype` is the model's. Meta tensors go through too, which tells a file's size beforehand."""

    def settings(self, modules: Mapping[str, Storage], skipped: Skipped, dtype: torch.dtype) -> dict[str, Any]:
        """The quantization_config."""


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """Each row of fields as a stream of int32 words, the last one filled up with zeros."""
    num_words = -(-fields.shape[1] * bits // 32)
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % 32))
    return pack_fields(fields, bits).contiguous().view(torch.int32)[:, :num_words].contiguous()


def group_alike(modules: Mapping[str, Storage]) -> list[list[str]]:
    """The names of modules that differ in shape at most. The experts come first, and else the largest set.

    transformers and SGLang take the experts' settings from the first.
    """
    names = defaultdict(list)
    for name, storage in modules.items():
        names[replace(storage, spec=replace(storage.spec, out_features=0, in_features=0, group_size=0))].append(name)
    return sorted(
        names.values(), key=lambda alike: (any(".experts." in name for name in alike), len(alike)), reverse=True
    )
