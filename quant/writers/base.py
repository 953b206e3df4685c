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

RENAMED_ROOT = "backbone"  # Nemotron-H's, which is `model` once transformers or vLLM has loaded it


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
        body = re.escape(layer) + r"\.(moe\.)?experts(\..*)?" if is_expert else re.escape(name)
        body = re.sub(f"^{RENAMED_ROOT}", f"({RENAMED_ROOT}|model)", body)
        return rf"(.*\.)?{body}" if self.towers else body

    def needs_pattern(self, name: str) -> bool:
        """Whether engines differ on what they call the module."""
        return bool(self.towers) or ".experts." in name or name.startswith(RENAMED_ROOT)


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
    """The names of modules that differ in shape at most. The largest set comes first."""
    names = defaultdict(list)
    for name, storage in modules.items():
        names[replace(storage, spec=replace(storage.spec, out_features=0, in_features=0, group_size=0))].append(name)
    return sorted(names.values(), key=len, reverse=True)
