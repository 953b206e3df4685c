"""Embeds passages of mixed length with nybble and with sentence-transformers. The two take turns on the same cores.

python benchmarks/embedding.py [--model NAME] [--quantization int8] [--passages 1000] [--threads 2] [--rounds 2]
"""

import argparse
import random
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

from nybble import LLM

MIN_WORDS, MAX_WORDS = 8, 160


def passages_of(text: str, count: int) -> list[str]:
    words, generator = text.split(), random.Random(0)
    places = [(generator.randrange(len(words)), generator.randint(MIN_WORDS, MAX_WORDS)) for _ in range(count)]
    return [" ".join((words + words[:MAX_WORDS])[start : start + length]) for start, length in places]


def timed(embed: Callable[[], torch.Tensor]) -> tuple[float, float, torch.Tensor]:
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    embeddings = embed()
    return time.perf_counter() - start_s, time.process_time() - start_cpu_s, embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--quantization", default="int8", help="or none")
    parser.add_argument("--text", type=Path, help="what to cut the passages from. Default: the calibration text")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    text = (options.text or files("nybble.quant.calibration") / "bundled.txt").read_text("utf-8")
    passages = passages_of(text, options.passages)
    theirs = SentenceTransformer(options.model, device="cpu")
    ours = LLM(options.model, quantization=options.quantization, backend="cpu", threads=options.threads)

    def with_nybble() -> torch.Tensor:
        return torch.tensor([result.outputs.embedding for result in ours.embed(passages, truncate_prompt_tokens=-1)])

    engines = {"sentence-transformers": lambda: theirs.encode(passages, convert_to_tensor=True), "nybble": with_nybble}
    rounds = [[timed(embed) for embed in engines.values()] for _ in range(options.rounds)]
    best = [min(runs, key=lambda run: run[0]) for runs in zip(*rounds, strict=True)]
    print(f"{len(passages):,} passages, {ours.stats()['num_prompt_tokens'] // options.rounds:,} tokens")
    for name, (seconds, cpu_s, _) in zip(engines, best, strict=True):
        print(f"{name:22} {seconds:6.2f} s  {len(passages) / seconds:7.1f} passages/s  {cpu_s:6.2f} CPU s")
    cosines = torch.cosine_similarity(best[0][2], best[1][2])
    print(f"{best[0][0] / best[1][0]:.2f} times as fast. Cosine: least {cosines.min():.6f}, mean {cosines.mean():.6f}")


if __name__ == "__main__":
    main()
