"""The quantized types of KV cache on the cpu back end: their size, the error that they add, and decoding at depth.

python benchmarks/kv_cache.py wiki.test.raw [--model NAME] [--windows 16] [--length 512] [--depth 4000] [--threads 1]

The KL divergence is per token, from transformers in float32, with nothing but the cache rounded. Decoding has `int4`
weights, so that attention is much of a step. The types take turns, and the ratio is the median of the rounds' ratios.
It exits with 1 if int4 misses a bound.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from nybble import LLM, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions

TYPES = ("fp8", "int8", "int4")
MAX_BITS, MAX_KL, MIN_SPEED = 5.5, 0.03, 0.85  # of int4. Its speed is over that of fp8
NEW_TOKENS = 32


def bits_per_element(model: str, dtype: str) -> float:
    ours, float32 = (
        inspect_model(model, EngineOptions(backend="cpu", kv_cache_dtype=name))["kv_cache_bytes_per_token"]
        for name in (dtype, "float32")
    )
    return float(32 * ours / float32)


def divergences(model: str, windows: torch.Tensor, threads: int) -> dict[str, torch.Tensor]:
    """For each type, the mean of each window."""
    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    options = {"backend": "cpu", "dtype": "float32", "threads": threads, "max_model_len": windows.shape[1] + 1}
    llms = {dtype: LLM(model, kv_cache_dtype=dtype, max_num_seqs=1, **options) for dtype in TYPES}
    means: dict[str, list[torch.Tensor]] = {dtype: [] for dtype in TYPES}
    for window in windows:
        exact = original(window[None], use_cache=False).logits[0].log_softmax(1)
        for dtype, llm in llms.items():
            got = llm.logits(window.tolist()).log_softmax(1)
            means[dtype].append(got.neg_().add_(exact).mul_(exact.exp()).sum(1).mean())
    return {dtype: torch.stack(values) for dtype, values in means.items()}


def decoding_speeds(model: str, prompt: list[int], threads: int, num_rounds: int) -> dict[str, list[float]]:
    """Tokens a second in each round. One thread is timed by CPU time, which other processes disturb less."""
    clock = time.process_time if threads == 1 else time.perf_counter
    options = {"backend": "cpu", "quantization": "int4", "threads": threads, "max_num_seqs": 1}
    llms = {dtype: LLM(model, kv_cache_dtype=dtype, **options) for dtype in TYPES}
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    speeds: dict[str, list[float]] = {dtype: [] for dtype in TYPES}
    for llm in llms.values():
        llm.generate(prompt, params)  # later rounds find the prompt in the prefix cache
    for _ in range(num_rounds):
        for dtype, llm in llms.items():
            start_s = clock()
            llm.generate(prompt, params)
            speeds[dtype].append(NEW_TOKENS / (clock() - start_s))
    return speeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="of a window, in tokens")
    parser.add_argument("--depth", type=int, default=4000, help="a multiple of 16, so that it is all cached")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    model, count = arguments.model, arguments.windows * arguments.length
    needed = max(count, arguments.depth + 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer.encode(arguments.text.read_text()[: 20 * needed], verbose=False)
    if len(token_ids) < needed:
        parser.error(f"{arguments.text} has {len(token_ids)} tokens, and these options need {needed}.")
    kls = divergences(model, torch.tensor(token_ids[:count]).view(arguments.windows, -1), arguments.threads)
    speeds = decoding_speeds(model, token_ids[: arguments.depth + 1], arguments.threads, arguments.rounds)
    bits = {dtype: bits_per_element(model, dtype) for dtype in TYPES}
    ratios = {dtype: median(a / b for a, b in zip(speeds[dtype], speeds["fp8"], strict=True)) for dtype in TYPES}
    print("| cache | bits an element | KL divergence | in the worst window | tokens a second | over fp8 |")
    print("|---|---|---|---|---|---|")
    for dtype, kl in kls.items():
        speed = f"{median(speeds[dtype]):.1f} | {ratios[dtype]:.2f}"
        print(f"| {dtype} | {bits[dtype]:.2f} | {kl.mean():.5f} | {kl.max():.5f} | {speed} |")
    raise SystemExit(not (bits["int4"] <= MAX_BITS and kls["int4"].mean() <= MAX_KL and ratios["int4"] >= MIN_SPEED))
