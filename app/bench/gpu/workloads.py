"""What users feel, measured through the whole engine. In the interpreter the same work runs, and no figure is given."""

import math
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean, median

from nybble.app.bench.gpu.shapes import Scale
from nybble.app.bench.report import Row
from nybble.app.bench.speed import checked_step
from nybble.app.bench.traces import Lengths
from nybble.engine.engine import Engine
from nybble.engine.outputs import expert_hit_rate
from nybble.engine.sampling_params import SamplingParams

NUM_WARM_STEPS, NUM_PROMPTS = 3, 5
MEAN_LENGTHS = 161, 338  # of ShareGPT's prompts and answers
REQUESTS_PER_S = 10


@dataclass
class Served:
    seconds: float = 0.0
    first_tokens_s: list[float] = field(default_factory=list)  # since each request was due
    gaps_s: list[float] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # what `stats()` gained

    def shares(self) -> Row:
        counts = self.counts
        return {
            "replayed_percent": 100 * counts["num_replayed_steps"] / counts["num_steps"],
            "overlapped_percent": 100 * counts["num_overlapped_steps"] / counts["num_steps"],
            "padding_percent": 100 * counts["num_padded_rows"] / counts["num_rows"],
        }


def sharegpt_lengths(count: int, longest: int = 1024) -> Lengths:
    rng = random.Random(0)

    def length(mean: int) -> int:
        return min(math.ceil(rng.expovariate(1 / mean)), longest)

    return [(length(MEAN_LENGTHS[0]), length(MEAN_LENGTHS[1])) for _ in range(count)]


def add_request(engine: Engine, request_id: int, num_prompt_tokens: int, max_tokens: int) -> None:
    prompt = random.Random(request_id).choices(range(engine.info.limits.vocab_size), k=num_prompt_tokens)
    params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=max_tokens, ignore_eos=True)
    engine.add_request(request_id, prompt, params)


def serve(engine: Engine, lengths: Lengths, arrivals_s: Sequence[float] | None = None) -> Served:
    """From an empty cache. Without `arrivals_s`, all requests are sent at once."""
    engine.clear()
    served = Served()
    before = engine.stats()
    due_s = arrivals_s or [0.0] * len(lengths)
    queue = deque(range(len(lengths)))
    last_token_s: dict[int, float] = {}
    start_s = time.perf_counter()
    while queue or engine.has_work:
        if not engine.has_work:
            time.sleep(max(start_s + due_s[queue[0]] - time.perf_counter(), 0))
        while queue and start_s + due_s[queue[0]] <= time.perf_counter():
            add_request(engine, queue[0], *lengths[queue.popleft()])
        updates = checked_step(engine) if engine.has_work else []
        served.seconds = now_s = time.perf_counter() - start_s
        for update in updates:
            if update.request_id in last_token_s:
                served.gaps_s.append(now_s - last_token_s[update.request_id])
            else:
                served.first_tokens_s.append(now_s - due_s[update.request_id])
            last_token_s[update.request_id] = now_s
    served.counts = {name: value - before[name] for name, value in engine.stats().items() if name.startswith("num_")}
    return served


def streams(engine: Engine, scale: Scale, bandwidth: float | None) -> Iterator[Row]:
    """Whole steps with the scheduler and the sampler, once every stream is decoding."""
    stats, model = engine.stats(), engine.model
    num_new = max(scale.batch_sizes) + NUM_WARM_STEPS + scale.num_steps + 2  # early streams decode beside later prompts
    token_bytes = sum(spec.bytes_per_token for spec in engine.cache_specs)
    is_dense = not any(name in model.config.hf for name in ("num_experts", "num_local_experts"))
    for size in scale.batch_sizes:
        blocks_needed = size * -(-(scale.depth + num_new) // stats["block_size"])
        if size > engine.info.limits.max_num_seqs or blocks_needed > 0.98 * stats["num_blocks"]:
            yield {"streams": size, "skipped": "they do not fit on this GPU"}
            continue
        engine.clear()
        for index in range(size):
            add_request(engine, index, scale.depth, num_new)
        while len(checked_step(engine)) < size:
            pass
        for _ in range(NUM_WARM_STEPS):
            checked_step(engine)
        start_s = time.perf_counter()
        num_tokens = sum(len(checked_step(engine)) for _ in range(scale.num_steps))
        seconds = time.perf_counter() - start_s
        step_bytes = engine.footprint.multiplied_bytes + size * scale.depth * token_bytes
        share = step_bytes * scale.num_steps / seconds / bandwidth if bandwidth and is_dense else None
        figures = {"tokens_per_s": num_tokens / seconds, "step_us": 1e6 * seconds / scale.num_steps}
        yield {"streams": size, **_timed(engine, figures), "bandwidth_percent": share and 100 * share}


def offloaded(engine: Engine, scale: Scale) -> Iterator[Row]:
    """One stream, after as many steps again for the slots to settle. Random routers have no topic to keep to, so the
    hit rate stands beside the one that uniform routing would give: the share of the experts that the GPU holds."""
    add_request(engine, 0, scale.depth, 2 * scale.num_steps + 2)
    start_s = time.perf_counter()
    while not checked_step(engine):
        pass
    first_token_s = time.perf_counter() - start_s
    for _ in range(scale.num_steps):
        checked_step(engine)
    before, start_s = engine.stats(), time.perf_counter()
    num_tokens = sum(len(checked_step(engine)) for _ in range(scale.num_steps))
    seconds, stats = time.perf_counter() - start_s, engine.stats()
    counts = {name: stats[name] - value for name, value in before.items() if name.startswith("num_")}
    hit_rate, num_misses = expert_hit_rate(counts), counts["num_expert_misses"]
    yield {
        "offloaded_gb": stats["offloaded_bytes"] / 1e9,
        **_timed(engine, {"tokens_per_s": num_tokens / seconds, "prompt_tokens_per_s": scale.depth / first_token_s}),
        "hit_percent": None if hit_rate is None else 100 * hit_rate,
        "uniform_hit_percent": None if hit_rate is None else 100 * engine.offload.cached_share,
        "misses_on_cpu_percent": 100 * counts["num_cpu_experts"] / num_misses if num_misses else None,
    }


def first_tokens(engine: Engine, scale: Scale) -> Iterator[Row]:
    for size in scale.prompt_lengths:
        if size >= engine.info.limits.max_model_len:
            yield {"prompt_tokens": size, "skipped": "it does not fit on this GPU"}
            continue
        seconds = median(serve(engine, [(size, 1)]).seconds for _ in range(min(NUM_PROMPTS, scale.num_repeats)))
        figures = {"first_token_ms": 1000 * seconds, "tokens_per_s": size / seconds}
        yield {"prompt_tokens": size, **_timed(engine, figures)}


def all_at_once(engine: Engine, scale: Scale) -> Iterator[Row]:
    lengths = sharegpt_lengths(scale.num_requests, scale.longest)
    served = serve(engine, lengths)
    figures = {
        "all_tokens_per_s": sum(map(sum, lengths)) / served.seconds,
        "output_tokens_per_s": sum(num_new for _, num_new in lengths) / served.seconds,
    }
    yield {"requests": len(lengths), **_timed(engine, figures), **served.shares()}


def under_arrivals(engine: Engine, scale: Scale) -> Iterator[Row]:
    rng, lengths = random.Random(0), sharegpt_lengths(max(scale.num_requests // 5, 2), scale.longest)
    served = serve(engine, lengths, list(accumulate(rng.expovariate(REQUESTS_PER_S) for _ in lengths)))
    mean_s, p99_s = fmean(served.gaps_s), sorted(served.gaps_s)[99 * len(served.gaps_s) // 100]
    figures = {
        "median_first_token_ms": 1000 * median(served.first_tokens_s),
        "mean_gap_ms": 1000 * mean_s,
        "p99_gap_ms": 1000 * p99_s,
        "p99_over_mean": p99_s / mean_s,
    }
    yield {"requests": len(lengths), **_timed(engine, figures), **served.shares()}


def _timed(engine: Engine, figures: Row) -> Row:
    return figures if engine.backend.device.type == "cuda" else dict.fromkeys(figures)
