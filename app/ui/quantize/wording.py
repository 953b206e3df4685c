"""The Quantize tab's names for the command's options, and the quantizer's messages in those names."""

import re

from nybble.quant.pipeline.engines import ENGINES

LABELS = {
    "for": "Where it will run",
    "method": "Method",
    "bits": "Size",
    "target-size": "Size to fit",
    "calibration": "Calibration text",
    "samples": "Samples of text",
    "seq-len": "Tokens in a sample",
    "group-size": "Group size",
    "head-bits": "Quantize the head too",
    "device": "Quantize on the CPU",
}
PLACES = {
    "nybble": "nybble",
    "llama.cpp": "llama.cpp and Ollama",
    **{name: ENGINES[name].label for name in ("vllm", "sglang", "transformers")},
}
METHODS = {
    "best": (
        "Best quality",
        "Learns from sample text, and loses the least. On a CPU, from minutes to many hours.",
    ),
    "rtn": ("Quick rounding", "Rounds each weight by itself. It takes minutes, and below 8 bits loses the most."),
    "gptq": ("GPTQ", "Makes up for each rounding error with the weights that follow. Quicker than Best quality."),
    "awq": ("AWQ", "Protects the weights that matter most on sample text."),
    "autoround": ("AutoRound", "Tunes the rounding by gradient descent. It is the slowest."),
    "int8": ("INT8", "8-bit integers. Quick, and loses next to nothing."),
    "w8a8": ("W8A8", "8-bit weights, prepared for engines that also round activations to 8 bits."),
    "fp8": ("FP8", "8-bit floats, which newer GPUs compute in. Quick."),
    "nf4": ("NF4", "4 bits in the format of bitsandbytes. Quick."),
}
# The place and the size settle these flags, and the last is the Models tab's.
SETTLED_BY = {"format": LABELS["for"], "asym": LABELS["for"], "gguf-type": LABELS["bits"], "quantization": "Load as"}
# By flag, each value that a message may give it. An empty one is a box to tick.
VALUES = {
    "for": PLACES | {"ollama": PLACES["llama.cpp"]},
    "method": {name: label for name, (label, _) in METHODS.items()},
    "bits": {bits: f"{bits} bits" for bits in "2348"},
    "group-size": {size: size for size in ("32", "64", "128")},
    "head-bits": {"8": ""},
    "device": {"cpu": ""},
    "quantization": {"int4": "4-bit, under Models", "int8": "8-bit, under Models"},
}
AGAIN = re.compile(r"run (the same command )?again")


def in_fields(message: str) -> str:
    """Flags of other programs, and of the server, stay."""
    for flag, label in (LABELS | SETTLED_BY).items():
        values = VALUES.get(flag, {})
        one = f"(?:{'|'.join(map(re.escape, values)) or '(?!)'})(?![\\w-])"

        def field(found: re.Match[str], label: str = label, values: dict[str, str] = values) -> str:
            chosen = " or ".join(dict.fromkeys(values[value] for value in found[1].split(" or "))) if found[1] else ""
            return f"“{label}: {chosen}”" if chosen else f"“{label}”"

        message = re.sub(rf"(?<![\w-])--{flag}(?![\w-])(?: ({one}(?: or {one})*))?", field, message)
    return AGAIN.sub("resume", message).replace("” “", "” and “")
