"""Decoding on the CPU, over that of a greedy `int4` model: with sampling, on a busy machine, and from checkpoints.

python benchmarks/decoding.py [CHECKPOINT ...] [--model NAME] [--rounds 15]

Each round times the baseline and a case back to back, and the figure is the median of the rounds' ratios.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from nybble import LLM, SamplingParams

PROMPT_LEN = 33  # two blocks from the prefix cache, and one token to decode from
NEW_TOKENS = {1: 32, 16: 12}  # by the number of streams

Timer = Callable[[int], float]


def decode_s(llm: LLM, num_streams: int, temperature: float = 0, top_p: float = 1) -> float:
    prompts = [random.Random(stream).choices(range(1000), k=PROMPT_LEN) for stream in range(num_streams)]
    llm.generate(prompts, SamplingParams(max_tokens=1))
    params = SamplingParams(temperature=temperature, top_p=top_p, max_tokens=NEW_TOKENS[num_streams], ignore_eos=True)
    start_s = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start_s


def beside_busy_process(timer: Timer, num_streams: int) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return timer(num_streams)
        finally:
            busy.kill()


def speed_ratio(baseline: Timer, case: Timer, num_streams: int, rounds: int) -> float:
    return median(baseline(num_streams) / case(num_streams) for _ in range(rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", help="quantized from the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    int4 = LLM(arguments.model, backend="cpu", quantization="int4")
    greedy = partial(decode_s, int4)

    def report(case: str, llm: LLM, timer: Timer) -> None:
        one, many = (speed_ratio(greedy, timer, num_streams, arguments.rounds) for num_streams in NEW_TOKENS)
        num_bytes = llm.stats()["weight_bytes"]
        per_byte = one * num_bytes / int4.stats()["weight_bytes"]
        print(f"| {case} | {num_bytes / 1e6:.0f} | {one:.2f} | {per_byte:.2f} | {many:.2f} |", flush=True)

    print("| case | weights, MB | one stream | the same, per byte | 16 streams |\n|---|---|---|---|---|")
    report("temperature 0.8, top-p 0.95", int4, partial(greedy, temperature=0.8, top_p=0.95))
    report("beside one busy process", int4, partial(beside_busy_process, greedy))
    for checkpoint in arguments.checkpoints:
        stored = LLM(checkpoint, backend="cpu")
        report(checkpoint, stored, partial(decode_s, stored))
