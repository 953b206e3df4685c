"""Llama 3's rope scaling, which a GGUF file holds only as a divisor for each frequency.

The reader spells such divisors as longrope. Other engines take that for Phi-3's, and the file's own kind of tensor
would change, so a model that is made from the file states the original's settings.
"""

import math
from typing import Any

import torch

LOW, HIGH, ORIGINAL_LENGTH = 1.0, 4.0, 8192  # in every release


def with_llama3_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Unchanged, unless those settings give just its divisors."""
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") != "longrope" or config["model_type"] == "phi3":
        return config
    if rope["short_factor"] != rope["long_factor"] or rope["attention_factor"] != 1:
        return config
    divisors = torch.tensor(rope["long_factor"], dtype=torch.float64)
    factor = float(f"{divisors.max():.6g}")
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(len(divisors)).double() / len(divisors))
    unscaled_share = ((ORIGINAL_LENGTH / wavelengths - LOW) / (HIGH - LOW)).clamp(0, 1)
    if not torch.allclose(1 / divisors, unscaled_share + (1 - unscaled_share) / factor, rtol=1e-5):
        return config
    kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": LOW, "high_freq_factor": HIGH}
    return config | {"rope_parameters": kept | scaling | {"original_max_position_embeddings": ORIGINAL_LENGTH}}
