"""16 streams over four adapters of rank 16 on all projections: their speed over the base model's, and their answers.

PYTHONPATH=.venv/oracles python benchmarks/lora.py [--model NAME] [--rounds 5] [--threads N]

peft writes the adapters and gives the answers to compare with; `make oracles` installs it. Each round times the
cases back to back, and the figure is the median of the rounds' ratios. With one thread, that is CPU time.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import peft
import torch
import transformers

from nybble import LLM, LoRARequest, SamplingParams

NUM_STREAMS, NUM_ADAPTERS, RANK = 16, 4, 16
PROMPT_LEN = 33  # two blocks from the prefix cache, and one token to decode from
NEW_TOKENS, COMPARED_TOKENS = 24, 16
TOPICS = ("the moon", "a good soup", "prime numbers", "the Roman empire")
Clock = Callable[[], float]
Requests = Sequence[LoRARequest | None]


def write_adapters(name: str, folder: Path) -> tuple[peft.PeftModel, list[LoRARequest]]:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    names = [f"adapter{index}" for index in range(NUM_ADAPTERS)]
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, config, names[0])
    for other in names[1:]:
        model.add_adapter(other, config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(0, 0.04)
    model.save_pretrained(folder)
    return model.eval(), [LoRARequest(own, index, str(folder / own)) for index, own in enumerate(names, 1)]


def generate_s(llm: LLM, requests: Requests, num_tokens: int, is_cached: bool, seed: int, clock: Clock) -> float:
    rng = random.Random(0 if is_cached else seed)
    prompts = [rng.choices(range(1000), k=PROMPT_LEN) for _ in requests]
    if is_cached:
        llm.generate(prompts, SamplingParams(max_tokens=1), lora_request=requests)
    start_s = clock()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True), lora_request=requests)
    return clock() - start_s


def report_speed(name: str, requests: Requests, rounds: int, threads: int | None) -> None:
    base, llm = (LLM(name, quantization="int4", threads=threads, enable_lora=is_on) for is_on in (False, True))
    clock = time.process_time if threads == 1 else time.perf_counter
    none = [None] * len(requests)
    print("| 16 streams, `int4` | base, tokens/s | four adapters | `--enable-lora`, no adapter |\n|---|---|---|---|")
    for case, num_tokens, is_cached in (("decoding", NEW_TOKENS, True), ("prompts", 1, False)):
        runs = (base, none), (llm, requests), (llm, none)
        times = [
            [generate_s(*run, num_tokens, is_cached, seed, clock) for run in runs] for seed in range(1, rounds + 1)
        ]
        speed = len(requests) * (num_tokens if is_cached else PROMPT_LEN) / median(row[0] for row in times)
        adapted, unadapted = (median(row[0] / row[column] for row in times) for column in (1, 2))
        print(f"| {case} | {speed:.0f} | {adapted:.2f} | {unadapted:.2f} |", flush=True)


def report_answers(name: str, oracle: peft.PeftModel, requests: Sequence[LoRARequest], threads: int | None) -> None:
    """In float32, where no rounding can excuse another token."""
    llm = LLM(name, dtype="float32", kv_cache_dtype="float32", threads=threads, enable_lora=True)
    prompts = [f"Here are three facts about {topic}:" for topic in TOPICS for _ in range(NUM_ADAPTERS)]
    params = SamplingParams(temperature=0, max_tokens=COMPARED_TOKENS, ignore_eos=True)
    results, unadapted = llm.generate(prompts, params, lora_request=requests), llm.generate(prompts, params)
    num_equal = num_changed = 0
    for request, result, plain in zip(requests, results, unadapted, strict=True):
        answer = result.outputs[0].token_ids
        oracle.set_adapter(request.lora_name)
        with torch.no_grad():
            logits = oracle(torch.tensor([result.prompt_token_ids + answer[:-1]]), logits_to_keep=len(answer)).logits
        num_equal += logits[0].argmax(-1).tolist() == answer
        num_changed += answer != plain.outputs[0].token_ids
    print(f"\n{num_equal} of {len(requests)} answers equal peft's, and {num_changed} differ from the base model's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        oracle, adapters = write_adapters(arguments.model, Path(temporary))
        chosen = adapters * (NUM_STREAMS // NUM_ADAPTERS)
        report_speed(arguments.model, chosen, arguments.rounds, arguments.threads)
        report_answers(arguments.model, oracle, chosen, arguments.threads)
