"""What a format reader is given and what it returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.weights import Weight, WeightSpec
from nybble.models.checkpoint.checkpoint import Settings
from nybble.models.checkpoint.names import WEIGHT_SUFFIXES
from nybble.models.checkpoint.store import Shape, TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor


@dataclass(frozen=True)
class StoredWeight:
    """A weight whose tensors have the right names, types and shapes, and have not been read."""

    spec: WeightSpec
    read: Callable[[], Weight]


@dataclass(frozen=True)
class StoredModule:
    """The tensors under one name, such as model.layers.0.mlp.up_proj, and the matrix that they must stand for."""

    store: TensorStore
    name: str
    out_features: int
    in_features: int

    @property
    def stored_name(self) -> str:
        """In the files, and so in the rules of their quantization_config."""
        for suffix in WEIGHT_SUFFIXES:
            if stored := self.store.stored_names.get(f"{self.name}.{suffix}"):
                return stored.removesuffix(f".{suffix}")
        return self.name

    def has(self, *suffixes: str) -> bool:
        return any(f"{self.name}.{suffix}" in self.store for suffix in suffixes)

    def dtype(self, suffix: str) -> torch.dtype | None:
        return self.store[f"{self.name}.{suffix}"].dtype if self.has(suffix) else None

    def claim(self, suffix: str, dtypes: Collection[torch.dtype] | None, *shapes: Shape) -> StoredTensor:
        return self.store.claim(f"{self.name}.{suffix}", dtypes, *shapes)

    def ignore(self, *suffixes: str) -> None:
        self.store.unclaimed.difference_update(f"{self.name}.{suffix}" for suffix in suffixes)

    def read_finite(self, tensor: StoredTensor) -> Tensor:
        values = tensor.read().float()
        if not values.isfinite().all():
            raise self.store.damaged(tensor, "holds NaN or infinity")
        return values

    def group_size(self, scales: StoredTensor, num_groups: int, stated: object) -> int:
        """The size that cuts a row into so many groups. Where several would, the config's, then a power of two."""
        width = self.in_features
        if num_groups == 1:
            return width
        exact = width // num_groups if num_groups and width % num_groups == 0 else None
        for size in (stated, *(2**power for power in range(1, 15)), exact):
            if isinstance(size, int) and size > 0 and -(-width // size) == num_groups:
                return size
        raise self.store.wrong_shape(scales, f"groups of {stated} in {width} columns")

    def sort_by_group(self, g_idx: StoredTensor, num_groups: int) -> tuple[Tensor | None, int]:
        """The column order that makes an act-order weight's groups contiguous, if one is needed, and their size."""
        groups = g_idx.read().long()
        in_order, order = groups.sort(stable=True)
        size = max(int((groups == 0).sum()), 1)
        if not torch.equal(in_order, torch.arange(len(groups)) // size) or in_order[-1] >= num_groups:
            raise self.store.damaged(g_idx, f"does not put the columns into {num_groups} groups of equal size")
        return None if torch.equal(in_order, groups) else order, size


class Format(Protocol):
    name: str  # for people
    tool: str  # what wrote the checkpoint, as far as it says

    def open(self, module: StoredModule) -> StoredWeight | None:
        """Check and claim the module's tensors. None if the quantizer left this module alone."""


def autoround_tool(settings: Settings) -> str | None:
    """AutoRound also writes other tools' formats, and signs them."""
    return f"AutoRound {settings['autoround_version']}" if "autoround_version" in settings else None


def unsupported(what: str) -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}, which nybble cannot run. Use another quantized version of the model, "
        "or the original with --quantization int4."
    )
