"""The server's counters over the last minutes, and the rates that follow from them."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.background import Background

SAMPLE_S, NUM_SAMPLES = 1, 121
COUNTED = ("num_generated_tokens", "num_prompt_tokens", "num_steps")
TIMED = {"first_token": "vllm:time_to_first_token_seconds", "next_token": "vllm:inter_token_latency_seconds"}


@dataclass(frozen=True)
class Sample:
    time_s: float
    num_running: int
    num_waiting: int
    increases: dict[str, dict[str, float]]  # of each model's counters, since the sample before

    def increase(self, counter: str, model: str | None = None) -> float:
        return sum(counters[counter] for name, counters in self.increases.items() if model in (None, name))


class History:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self.samples = deque[Sample](maxlen=NUM_SAMPLES)
        self._totals: dict[str, dict[str, float]] = {}  # by model, as the counters are
        self._sampling: Background | None = None

    def keep_sampling(self) -> None:
        """From the first visit on, so that a server which nobody looks at does nothing."""
        if self._sampling is None:
            self.sample(time.monotonic())
            self._sampling = Background(self._sample_for_ever())

    def sample(self, now_s: float) -> None:
        every = self._manager.all_stats()
        increases = {stats["model"]: self._increases(stats) for stats in every}
        num_running, num_waiting = (sum(stats[name] for stats in every) for name in ("num_running", "num_waiting"))
        self.samples.append(Sample(now_s, num_running, num_waiting, increases))

    def rate(self, counter: str, over_s: float, model: str | None = None) -> float:
        """Per second, of one model or of all."""
        recent = self._recent(over_s)
        span_s = recent[-1].time_s - recent[0].time_s if recent else 0
        return sum(sample.increase(counter, model) for sample in recent[1:]) / span_s if span_s else 0

    def mean_s(self, timed: str, over_s: float) -> float | None:
        total_s, number = (self.rate(f"{timed}_{part}", over_s) for part in ("sum", "count"))
        return total_s / number if number else None

    def rates(self, counter: str) -> list[tuple[float, float]]:
        """Each with its time, in seconds from now."""
        return [
            (self.ago(sample), sample.increase(counter) / (sample.time_s - before.time_s))
            for before, sample in pairwise(self.samples)
        ]

    def ago(self, sample: Sample) -> float:
        return round(sample.time_s - self.samples[-1].time_s, 1)

    def _increases(self, stats: dict[str, Any]) -> dict[str, float]:
        model, totals = stats["model"], {name: float(stats[name]) for name in COUNTED}
        value_of = self._manager.metrics.registry.get_sample_value
        for name, metric in TIMED.items():
            for part in ("sum", "count"):
                totals[f"{name}_{part}"] = value_of(f"{metric}_{part}", {"model_name": model}) or 0
        before = self._totals.get(model, totals)
        self._totals[model] = totals
        return {name: max(total - before[name], 0) for name, total in totals.items()}

    def _recent(self, over_s: float) -> list[Sample]:
        return [sample for sample in self.samples if self.ago(sample) >= -over_s]

    async def _sample_for_ever(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_S)
            self.sample(time.monotonic())
