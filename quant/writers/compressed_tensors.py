"""compressed-tensors, with one config group for each kind of weight."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import IntegerWeight, QuantizedWeight
from nybble.quant.writers.base import Skipped, Storage, group_alike, pack_words

ROUNDED_INPUTS = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}


class CompressedTensorsWriter:
    lowest_zero = 0
    mixes_bits = True

    def objection(self, storage: Storage, is_head: bool) -> str | None:
        return "cannot hold NF4" if storage.spec.kind == "codebook" else None

    def tensors(self, weight: QuantizedWeight, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
        if not isinstance(weight, IntegerWeight):
            return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": weight.scales}
        if weight.eight_bit_inputs:
            return {"weight": (weight.codes - 128).view(torch.int8), "weight_scale": weight.scales}
        tensors = {
            "weight_packed": pack_words(weight.codes, weight.bits),
            "weight_scale": weight.scales.half(),
            "weight_shape": torch.tensor(weight.codes.shape),
        }
        if not storage.symmetric:
            tensors["weight_zero_point"] = pack_words(weight.zero_points().T, weight.bits).T
        return tensors

    def settings(self, modules: Mapping[str, Storage], skipped: Skipped, dtype: torch.dtype) -> dict[str, Any]:
        alike = group_alike(modules)
        # Where one group serves every linear layer, it is named by class, as engines expect.
        groups = [
            _group(modules[names[0]], _targets(names, skipped) if len(alike) > 1 else ["Linear"]) for names in alike
        ]
        if len(alike) == 1:
            # An embedding is no `Linear`, and in vLLM and SGLang neither is the head.
            groups[0]["targets"] += _targets([name for name in modules if not re.search(r"\.\d+\.", name)], skipped)
        # An engine may keep the head of a model with a tower under either name.
        head = ["lm_head", "re:.*lm_head$"] if skipped.towers else ["lm_head"]
        if any("lm_head" in name for name in modules):
            head = []
        layouts = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [
                *head,
                *_targets(skipped.modules, skipped),
                *(f"re:{pattern}" for pattern in skipped.tower_patterns()),
            ],
        }


def _targets(names: Sequence[str], skipped: Skipped) -> list[str]:
    """A name where every engine has the same one, and a pattern elsewhere."""
    targets = (f"re:{skipped.pattern(name)}$" if skipped.needs_pattern(name) else name for name in names)
    return [*dict.fromkeys(targets)]


def _group(storage: Storage, targets: list[str]) -> dict[str, Any]:
    is_float, rounds_inputs = storage.spec.kind == "fp8", storage.spec.eight_bit_inputs
    number_type = "float" if is_float else "int"
    return {
        "targets": targets,
        "format": "float-quantized" if is_float else "int-quantized" if rounds_inputs else "pack-quantized",
        "weights": {
            "num_bits": storage.spec.bits,
            "type": number_type,
            "symmetric": storage.symmetric,
            "strategy": "group" if storage.group_size else "channel",
            "group_size": storage.group_size,
            "dynamic": False,
        },
        "input_activations": {"type": number_type, **ROUNDED_INPUTS} if rounds_inputs else None,
    }
