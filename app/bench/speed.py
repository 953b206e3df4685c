"""Latency and throughput. The contenders take turns on the same work, so a change in the machine's load hits all."""

import random
from collections.abc import Sequence
from statistics import median
from typing import Any

from nybble.app.bench.contenders import Contender, Timing, Work, random_work
from nybble.engine.engine import Engine
from nybble.errors import OptionError


def measure_latency(
    engine: Engine, contenders: Sequence[Contender], batch_size: int, input_len: int, output_len: int, num_iters: int
) -> list[dict[str, Any]]:
    rng = random.Random(batch_size)
    rounds = [[random_work(engine, rng, input_len, output_len) for _ in range(batch_size)] for _ in range(num_iters)]
    _warm_up(engine, contenders, rng)
    timings = [[contender.run(works) for contender in contenders] for works in rounds]
    if not all(timing.num_decoded for each in timings for timing in each):
        raise OptionError("Nothing was left to decode once the last prompt was read. Raise --output-len.")
    return [
        {
            "engine": contender.name,
            "batch_size": batch_size,
            "first_token_s": median(each.prefill_s for each in own),
            "prefill_tokens_per_s": median(batch_size * input_len / each.prefill_s for each in own),
            "decode_tokens_per_s": median(each.num_decoded / each.decode_s for each in own),
        }
        for contender, own in zip(contenders, zip(*timings, strict=True), strict=True)
    ]


def measure_throughput(
    engine: Engine, contenders: Sequence[Contender], num_prompts: int, input_len: int, output_len: int
) -> list[dict[str, Any]]:
    """All requests arrive at once, with lengths from half to one and a half times those given."""
    rng = random.Random(0)

    def near(length: int) -> int:
        return rng.randint(-(-length // 2), length + length // 2)

    works = [random_work(engine, rng, near(input_len), near(output_len)) for _ in range(num_prompts)]
    _warm_up(engine, contenders, rng)
    return [_rates(contender.name, works, contender.run(works)) for contender in contenders]


def _rates(name: str, works: Sequence[Work], timing: Timing) -> dict[str, Any]:
    seconds, num_new = timing.prefill_s + timing.decode_s, sum(work.num_new_tokens for work in works)
    return {
        "engine": name,
        "elapsed_s": seconds,
        "requests_per_s": len(works) / seconds,
        "output_tokens_per_s": num_new / seconds,
        "total_tokens_per_s": (num_new + sum(len(work.prompt) for work in works)) / seconds,
    }


def _warm_up(engine: Engine, contenders: Sequence[Contender], rng: random.Random) -> None:
    for contender in contenders:
        contender.run([random_work(engine, rng, 2, 2)])
