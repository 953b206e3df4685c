"""Python's share of a decode step on the Triton back end, measured with no GPU.

python benchmarks/step_overhead.py [--model NAME] [--streams 64]

The engine and the tokenizer are real. The driver is a stand-in that runs nothing, so the CUDA calls
themselves are not counted: two copies up, two graphs and two copies down.
"""

import argparse
import random
import time
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.sampling_params import SamplingParams
from nybble.kernels.backend import Sampling
from nybble.kernels.triton import sampling
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.card import CARDS
from nybble.kernels.triton.offline import compile_for

NUM_STEPS, NUM_TOKEN_IDS = 300, 8000


class IdleBackend(TritonBackend):
    def record(self, step: Callable[[], Any]) -> SimpleNamespace:
        result = step()

        def replay() -> Any:
            if isinstance(result, tuple):  # the sampler's: new tokens keep the tokenizer's work real
                result[1].random_(NUM_TOKEN_IDS)
            return result

        return SimpleNamespace(result=result, replay=replay)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return sampling.log_sum_exp(logits).zero_()

    def draw(self, logits: Tensor, settings: Sampling) -> Tensor:
        return sampling.draw(logits, settings).random_(NUM_TOKEN_IDS)


def step_ms(engine: Engine, num_streams: int, **settings: float) -> float:
    engine.clear()
    params, times = SamplingParams(max_tokens=2 * NUM_STEPS, ignore_eos=True, **settings), []
    for index in range(num_streams):
        engine.scheduler.add(engine.new_request(index, random.choices(range(1000), k=1024 + index), params))
    while engine.scheduler.waiting:
        engine.step()
    for _ in range(NUM_STEPS):
        start_s = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start_s)
    return 1000 * median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=64)
    arguments, card = parser.parse_args(), CARDS["sm_90"]
    options = EngineOptions(async_scheduling=True, max_num_seqs=256, max_num_batched_tokens=2048)
    torch.set_num_threads(1)
    with mock.patch("nybble.engine.startup.select_backend", return_value=IdleBackend(torch.float16, card)):
        engine = Engine(arguments.model, options)
    print("| sampling | ms a step |\n|---|---|")
    with compile_for(card):
        print(f"| greedy | {step_ms(engine, arguments.streams, temperature=0):.2f} |")
        print(
            f"| temperature 0.8, top-p 0.95 | {step_ms(engine, arguments.streams, temperature=0.8, top_p=0.95):.2f} |"
        )
