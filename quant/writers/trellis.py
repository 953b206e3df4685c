"""nybble's own format. A module's tensors say all there is to know about it, so the settings list no modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.bits import pack_fields
from nybble.kernels.weights import IntegerWeight, QuantizedWeight
from nybble.quant.formats.trellis import SCALE_DTYPE, SCALES, VERSION
from nybble.quant.writers.base import Skipped, Storage


class TrellisWriter:
    lowest_zero = 0
    mixes_bits = True

    def objection(self, storage: Storage, is_head: bool) -> str | None:
        """Its plan makes only what it holds. Another plan's weights must not be sent here."""
        return None if is_head or storage.spec.kind == "trellis" else "is for trellis-coded weights"

    def tensors(self, weight: QuantizedWeight, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
        packed = {"weight_packed": pack_fields(weight.codes, weight.bits)}
        if isinstance(weight, IntegerWeight):
            return packed | {"weight_scale": weight.scales.half(), "weight_zero_point": weight.zero_points()}
        return packed | {suffix: getattr(weight, name).flatten().to(SCALE_DTYPE) for name, suffix in SCALES.items()}

    def settings(self, modules: Mapping[str, Storage], skipped: Skipped, dtype: torch.dtype) -> dict[str, Any]:
        return {"quant_method": "trellis", "version": VERSION}
