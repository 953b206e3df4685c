"""A model's speed on the CPU with trellis weights, over its speed as `int4`. Only the projections' type differs.

python benchmarks/trellis_speed.py [--model NAME] [--threads 1] [--rounds 15]

Speed does not depend on the codes, so they are random, and nothing has to be quantized first. The models take turns,
and a figure is the median of the rounds' ratios. One thread is timed by the CPU's clock, and more by the wall's.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest import mock

from torch import Tensor

from nybble import LLM, SamplingParams
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.cpu.packing import CpuWeight
from nybble.kernels.examples import TRELLIS_TYPES, random_weight, sized
from nybble.kernels.weights import Weight, WeightSpec

# Streams, and the prompt tokens and new tokens of each.
WORKLOADS = {"one stream": (1, 1, 32), "16 streams": (16, 1, 4), "a 128-token prompt": (1, 128, 1)}


def with_trellis_weights(load: Callable[[], LLM], kind: WeightSpec) -> LLM:
    pack = CpuBackend.pack

    def pack_as_trellis(backend: CpuBackend, weight: Weight, bias: Tensor | None = None) -> CpuWeight:
        spec = weight.spec
        if spec.bits == 4:
            weight = random_weight(sized(kind, spec.out_features, spec.in_features))
        return pack(backend, weight, bias)

    with mock.patch.object(CpuBackend, "pack", pack_as_trellis):
        return load()


def tokens_per_s(llm: LLM, workload: tuple[int, int, int], clock: Callable[[], float]) -> float:
    num_streams, prompt_len, new_tokens = workload
    prompts = [random.choices(range(1000), k=prompt_len) for _ in range(num_streams)]
    start_s = clock()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))
    return num_streams * max(prompt_len, new_tokens) / (clock() - start_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    random.seed(0)
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    options = {"threads": arguments.threads, "speculative_model": "none", "max_model_len": 256, "max_num_seqs": 16}
    load = partial(LLM, arguments.model, backend="cpu", quantization="int4", **options)
    int4 = load()
    models = {name: with_trellis_weights(load, kind) for name, kind in TRELLIS_TYPES.items()}

    print(f"| | int4, tokens a second | {' | '.join(models)} |\n|---|---|{'---|' * len(models)}")
    for name, workload in WORKLOADS.items():
        rounds = [
            [tokens_per_s(llm, workload, clock) for llm in (int4, *models.values())] for _ in range(arguments.rounds)
        ]
        baseline, *others = zip(*rounds, strict=True)
        ratios = [median(speed / base for speed, base in zip(speeds, baseline, strict=True)) for speeds in others]
        print(f"| {name} | {median(baseline):.0f} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
