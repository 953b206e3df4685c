"""GPTQ v1, which every GPTQ reader takes. Modules that differ from the rest get a rule in `dynamic`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import IntegerWeight, QuantizedWeight
from nybble.quant.writers.base import Skipped, Storage, group_alike, pack_words

FUSED_IN_VLLM = {  # by the first of the projections
    "q_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "q_a_proj": "fused_qkv_a_proj",
}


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
        dynamic |= {_pattern(name, skipped): rule(modules[name]) for names in others for name in names}
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            **rule(modules[usual[0]]),
            "desc_act": False,
            "lm_head": any(name.endswith("lm_head") for name in modules),
            **({"dynamic": dynamic} if dynamic else {}),
        }


def _pattern(name: str, skipped: Skipped) -> str:
    """vLLM looks a rule up under the name of the fused projection, so the pattern matches that too."""
    if ".experts." in name:
        return f"+:{skipped.pattern(name)}$"
    last = name.rpartition(".")[2]
    fused = f"|{FUSED_IN_VLLM[last]}" if last in FUSED_IN_VLLM else ""
    return f"+:{skipped.pattern(name).removesuffix(last)}({last}{fused})$"
