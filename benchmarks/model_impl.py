"""Decoding on the CPU as transformers' modules, over that of the native family. Both have `int4` weights.

python benchmarks/model_impl.py [--model NAME] [--rounds 9] [--threads N]

Each round times the two back to back, and the figure is the median of the rounds' ratios.
"""

import argparse
from functools import partial

from decoding import NEW_TOKENS, decode_s, speed_ratio

from nybble import LLM

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    options = {"backend": "cpu", "quantization": "int4", "threads": arguments.threads}
    native, wrapped = (
        partial(decode_s, LLM(arguments.model, model_impl=impl, **options)) for impl in ("native", "transformers")
    )
    print("| streams | share of the native speed |\n|---|---|")
    for num_streams in NEW_TOKENS:
        print(f"| {num_streams} | {speed_ratio(native, wrapped, num_streams, arguments.rounds):.2f} |", flush=True)
