"""MXFP4 as gpt-oss was published: only the experts, which `pipeline.stacked_experts` then stacks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import QuantizedWeight
from nybble.quant.writers.base import Skipped, Storage

EXPONENT_BIAS = 127
UNQUANTIZED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


class Mxfp4Writer:
    lowest_zero = 0
    mixes_bits = False

    def objection(self, storage: Storage, is_head: bool) -> str | None:
        return "needs widths that are multiples of 32" if storage.spec.in_features % 32 else None

    def tensors(self, weight: QuantizedWeight, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
        codes = weight.codes.unflatten(1, (-1, weight.group_size))
        exponents = weight.scales.log2().round() + EXPONENT_BIAS
        return {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": exponents.to(torch.uint8)}

    def settings(self, modules: Mapping[str, Storage], skipped: Skipped, dtype: torch.dtype) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(UNQUANTIZED)}
