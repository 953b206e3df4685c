"""GPTQ v1, which every GPTQ reader takes. Modules that differ from the rest get a rule in `dynamic`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import IntegerWeight, QuantizedWeight
from nybble.quant.writers.base import Skipped, Storage, group_alike, pack_words

IN_LAYER = re.compile(r".*?\.\d+\.")


class GptqWriter:
    lowest_zero = 1  # v1 stores one less, and readers disagree about what -1 becomes
    mixes_bits = True

    def objection(self, storage: Storage, is_head: bool) -> str | None:
        spec = storage.spec
        if spec.kind != "integer" or spec.eight_bit_inputs:
            return "holds only integer weights for 16-bit activations"
        multiple = 32 if spec.bits == 3 else 32 // spec.bits
        if spec.in_features % multiple or spec.out_features % multiple:
            return f"needs sides that are multiples of {multiple} for {spec.bits} bits"
        return None

    def tensors(self, weight: QuantizedWeight, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
        assert isinstance(weight, IntegerWeight)
        columns = torch.arange(storage.spec.in_features, dtype=torch.int32)
        return {
            "qweight": pack_words(weight.codes, weight.bits).T,
            "qzeros": pack_words(weight.zero_points().T - 1, weight.bits),
            "scales": weight.scales.T.half(),
            "g_idx": columns // weight.group_size,
        }

    def settings(self, modules: Mapping[str, Storage], skipped: Skipped, dtype: torch.dtype) -> dict[str, Any]:
        def rule(storage: Storage) -> dict[str, Any]:
            return {"bits": storage.spec.bits, "group_size": storage.group_size or -1, "sym": storage.symmetric}

        usual, *others = group_alike(modules)
        # The first rule that matches counts.
        left = [*skipped.tower_patterns(), *(f"{skipped.pattern(name)}$" for name in skipped.modules)]
        dynamic: dict[str, Any] = {f"-:{pattern}": {} for pattern in left}
        dynamic |= {f"+:{skipped.pattern(name)}$": rule(modules[name]) for names in others for name in names}
        in_block = _in_block(modules, skipped)
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            **rule(modules[usual[0]]),
            "desc_act": False,
            "lm_head": any(name.endswith("lm_head") for name in modules),
            **({"dynamic": dynamic} if dynamic else {}),
            **({"modules_in_block_to_quantize": [in_block]} if in_block else {}),
        }


def _in_block(modules: Mapping[str, Storage], skipped: Skipped) -> list[str] | None:
    """The quantized modules, by their names within a layer, where a reader would guess them wrongly.

    transformers takes all linear layers. vLLM goes by the tensors, and wants a v_proj beside each k_proj.
    """
    values = [name.replace("k_proj", "v_proj") for name in modules if name.endswith(".k_proj")]
    if all(name in modules for name in values) and not any(map(IN_LAYER.match, skipped.modules)):
        return None
    names = (IN_LAYER.sub("", name, count=1) for name in (*modules, *values) if ".experts." not in name)
    return list(dict.fromkeys(names))
