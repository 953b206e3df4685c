"""What online quantization, the KV cache's type and the CPU kernels' rounding cost, as served.

python benchmarks/accuracy.py wiki.test.raw [--model NAME] [--windows 16] [--only TEXT]

The figure is the KL divergence per token from transformers in float32, over the text's first windows of 512 tokens.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

from nybble import LLM

EXACT: dict[str, Any] = {"dtype": "float32", "kv_cache_dtype": "float32"}
ROUND_INPUTS = ("int4", "nf4", "int8")
CASES: dict[str, dict[str, Any]] = {
    "unquantized, as served": {},
    **{f"{name}, as served": {"quantization": name} for name in ("int4", "nf4", "fp8", "int8")},
    **{f"{name}, weights alone": EXACT | {"quantization": name} for name in ROUND_INPUTS},
    **{f"{name}, rounded inputs": {"quantization": name, "kv_cache_dtype": "float32"} for name in ROUND_INPUTS},
    "float16 cache alone": EXACT | {"kv_cache_dtype": "float16"},  # kv_cache.py has the quantized types
}


def report(case: str, llm: LLM, windows: torch.Tensor, expected: list[torch.Tensor]) -> None:
    pairs = zip(expected, (llm.logits(window.tolist()).log_softmax(1) for window in windows), strict=True)
    means = torch.stack([(exact.exp() * (exact - got)).sum(1).mean() for exact, got in pairs])
    print(f"| {case} | {means.mean():.5f} ± {means.std() / len(means) ** 0.5:.5f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    threads, count = torch.get_num_threads(), 512 * arguments.windows
    token_ids = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(
        arguments.text.read_text()[: 20 * count]
    )
    windows = torch.tensor(token_ids[:count]).view(-1, 512)
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    expected = [original(window[None]).logits[0].log_softmax(1) for window in windows]
    print("| case | KL divergence |\n|---|---|")
    for case, options in CASES.items():
        if arguments.only in case:
            report(case, LLM(arguments.model, threads=threads, **options), windows, expected)
