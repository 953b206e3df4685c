"""From the timestamps of one run to its figures. docs/load-testing.md defines each."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nybble.app.bench.serve.load import Run
from nybble.app.bench.serve.outcome import Outcome

LATENCIES = {
    "time_to_first_token_ms": "time to first token, ms",
    "time_between_chunks_ms": "time between chunks, ms",
    "time_per_output_token_ms": "time per output token, ms",
    "end_to_end_latency_ms": "end-to-end latency, ms",
    "normalized_latency_ms": "normalized latency, ms/token",
}
PERCENTILES = (50, 90, 99)
STATISTICS = ("mean", *(f"p{each}" for each in PERCENTILES))
BUSY_CPU_SHARE, SHORTEST_JUDGED_S = 0.8, 1.0


@dataclass(frozen=True)
class Figures:
    rate: float
    totals: dict[str, float | None]
    samples_ms: dict[str, list[float]]  # by the keys of LATENCIES
    slot_waits_ms: list[float]
    in_flight: list[tuple[float, int]]  # seconds since the first request, and the number open from then on
    failures: list[dict[str, Any]]  # the commonest cause first
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "request_rate": "inf" if math.isinf(self.rate) else self.rate,  # JSON has no infinity
            **self.totals,
            **{name: statistics(samples) for name, samples in self.samples_ms.items()},
            "slot_wait_ms": statistics(self.slot_waits_ms),
            "failures": self.failures,
            "notes": self.notes,
        }


def statistics(samples: list[float]) -> dict[str, float] | None:
    if not samples:
        return None
    return dict(zip(STATISTICS, map(float, (np.mean(samples), *np.percentile(samples, PERCENTILES))), strict=True))


def summarize(run: Run, ignore_eos: bool) -> Figures:
    completed = [each for each in run.outcomes if each.failure is None]
    start_s = min(each.sent_s for each in run.outcomes)
    duration_s = max(each.closed_s for each in run.outcomes) - start_s
    in_flight = _in_flight(run.outcomes, start_s)
    num_output = sum(map(_num_output_tokens, completed))
    prompts = [each.num_prompt_tokens for each in completed if each.num_prompt_tokens is not None]
    cached = [each.num_cached_tokens for each in completed if each.num_cached_tokens is not None]
    num_prompt = sum(prompts) if len(prompts) == len(completed) else None
    totals = {
        "completed": len(completed),
        "failed": len(run.outcomes) - len(completed),
        "duration_s": duration_s,
        "peak_concurrency": max(count for _, count in in_flight),
        "prompt_tokens": num_prompt,
        "cached_tokens": sum(cached) if cached else None,  # some servers leave the field out when it is zero
        "output_tokens": num_output,
        "requests_per_s": len(completed) / duration_s,
        "output_tokens_per_s": num_output / duration_s,
        "total_tokens_per_s": None if num_prompt is None else (num_prompt + num_output) / duration_s,
    }
    notes = _token_notes(completed, ignore_eos)
    if duration_s > SHORTEST_JUDGED_S and run.client_cpu_s > BUSY_CPU_SHARE * duration_s:
        notes.append("The load generator kept its core busy, so these figures may show its limit, not the server's.")
    waits_ms = [1000 * each.slot_wait_s for each in completed]
    return Figures(run.rate, totals, _samples_ms(completed), waits_ms, in_flight, _failures(run.outcomes), notes)


def _num_output_tokens(outcome: Outcome) -> int:
    # A usage of zero beside a streamed answer is a placeholder.
    return outcome.num_output_tokens or len(outcome.chunk_times_s)


def _samples_ms(completed: list[Outcome]) -> dict[str, list[float]]:
    firsts, gaps, per_token, wholes, normalized = [], [], [], [], []
    for each in completed:
        times_s, num_tokens = each.chunk_times_s, _num_output_tokens(each)
        end_s = max(times_s[-1], each.finished_s or 0)
        firsts.append(times_s[0] - each.sent_s)
        gaps += [later - earlier for earlier, later in pairwise(times_s)]
        if num_tokens > 1:
            per_token.append((end_s - times_s[0]) / (num_tokens - 1))
        wholes.append(end_s - each.sent_s)
        normalized.append(wholes[-1] / num_tokens)
    samples_s = zip(LATENCIES, (firsts, gaps, per_token, wholes, normalized), strict=True)
    return {name: [1000 * each for each in samples] for name, samples in samples_s}


def _in_flight(outcomes: list[Outcome], start_s: float) -> list[tuple[float, int]]:
    changes = sorted(change for each in outcomes for change in ((each.sent_s, 1), (each.closed_s, -1)))
    counts = accumulate(step for _, step in changes)
    return [(time_s - start_s, count) for (time_s, _), count in zip(changes, counts, strict=True)]


def _failures(outcomes: list[Outcome]) -> list[dict[str, Any]]:
    failures = [each.failure for each in outcomes if each.failure]
    examples = {each.cause: each.detail for each in reversed(failures)}
    counts = Counter(each.cause for each in failures).most_common()
    return [{"cause": cause, "count": count, "example": examples[cause]} for cause, count in counts]


def _token_notes(completed: list[Outcome], ignore_eos: bool) -> list[str]:
    notes = []
    if num_counted := sum(not each.num_output_tokens for each in completed):
        notes.append(
            f"The server sent no usage for {num_counted} of {len(completed)} requests, so their chunks were counted "
            "as tokens. A chunk may hold several."
        )
    num_short = sum(0 < (each.num_output_tokens or 0) < each.num_asked_tokens for each in completed)
    if ignore_eos and num_short:
        notes.append(
            f"{num_short} of {len(completed)} answers were shorter than asked. The server may not support ignore_eos, "
            "or its context may be too short."
        )
    return notes
