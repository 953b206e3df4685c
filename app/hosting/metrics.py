"""Prometheus metrics. Those that mean what vLLM's do have its names, so its dashboards work."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from nybble.app.hosting.requests import EngineRequest
from nybble.engine.outputs import Update

Turn = Sequence[tuple[int, Update]]  # updates, each with its request's index
SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 2.5, 5)]
TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": ("From reaching the engine's queue to the first token.", SECONDS),
    "inter_token_latency_seconds": ("Between one sequence's updates.", SECONDS),
    "request_time_per_output_token_seconds": ("A sequence's mean time for each token after its first.", SECONDS),
    "e2e_request_latency_seconds": ("From reaching the engine's queue to the last token.", SECONDS),
    "request_prompt_tokens": ("Tokens in a prompt.", TOKENS),
    "request_generation_tokens": ("Tokens in an answer.", TOKENS),
}
# name: the key in `stats()`, and what it is
GAUGES = {
    "vllm:num_requests_running": ("num_running", "Requests in the batch."),
    "vllm:num_requests_waiting": ("num_waiting", "Requests that wait for blocks, or for room under max_num_seqs."),
    "vllm:kv_cache_usage_perc": ("used_share", "The share of KV blocks in use, from 0 to 1."),
    "nybble:weight_bytes": ("weight_bytes", "Memory that the weights take. 0 while the model is not loaded."),
    "nybble:offloaded_bytes": ("offloaded_bytes", "Of the weights, those that are in host memory and not on the GPU."),
    "nybble:disk_cache_bytes": (
        "disk_cache_bytes",
        "The prefix cache on disk, of all models, at this one's last write.",
    ),
}
COUNTERS = {
    "vllm:prompt_tokens": ("num_prompt_tokens", "Prompt tokens."),
    "vllm:generation_tokens": ("num_generated_tokens", "Generated tokens."),
    "vllm:prefix_cache_queries": ("num_prompt_tokens", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("num_cached_tokens", "Tokens found in the prefix cache."),
    "vllm:num_preemptions": ("num_preemptions", "Preemptions."),
    "vllm:spec_decode_num_draft_tokens": ("num_draft_tokens", "Draft tokens."),
    "vllm:spec_decode_num_accepted_tokens": ("num_accepted_tokens", "Accepted draft tokens."),
    "nybble:swapped_blocks": ("num_swapped_blocks", "Blocks swapped to host memory."),
    "nybble:disk_cache_hits": ("num_disk_cached_tokens", "Of the prefix cache's hits, the tokens that came from disk."),
    "nybble:disk_cache_read_blocks": ("num_disk_read_blocks", "Blocks read from disk."),
    "nybble:disk_cache_failed_reads": ("num_disk_failed_reads", "Blocks on disk that were damaged, or had just gone."),
    "nybble:disk_cache_written_blocks": ("num_disk_written_blocks", "Blocks written to disk."),
    "nybble:disk_cache_dropped_blocks": ("num_disk_dropped_blocks", "Blocks that the disk had no room or time for."),
    "nybble:expert_cache_hits": ("num_expert_hits", "Offloaded experts that a step found on the GPU."),
    "nybble:expert_cache_misses": ("num_expert_misses", "Offloaded experts that a step did not find there."),
    "nybble:expert_cache_cpu_runs": ("num_cpu_experts", "Of those misses, the ones that ran on the CPU."),
    "nybble:engine_restarts": ("num_restarts", "Times that the engine died or hung."),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._histograms = {
            name: Histogram(f"vllm:{name}", about, ["model_name"], registry=registry, buckets=buckets)
            for name, (about, buckets) in HISTOGRAMS.items()
        }
        labels = ["model_name", "finished_reason"]
        self._finished = Counter("vllm:request_success", "Sequences that ended, by reason.", labels, registry=registry)
        self.refused = Counter("nybble:refused_requests", "Requests refused, by status.", ["status"], registry=registry)

    @contextmanager
    def meter(self, model_name: str, requests: Sequence[EngineRequest]) -> Iterator[Callable[[Turn], None]]:
        """Times one caller's requests, by the updates that it passes to the function."""
        histograms = self._of_model(model_name)
        num_unfinished = sum(request.params.n for request in requests)
        start_s = time.monotonic()
        seen: dict[tuple[int, int], tuple[float, float, int]] = {}  # first time, last time, tokens

        def count(updates: Turn) -> None:
            nonlocal num_unfinished
            now_s = time.monotonic()
            for index, update in updates:
                key = index, update.index
                first_s, last_s, num_tokens = seen.get(key, (now_s, start_s, 0))
                latency = "inter_token_latency_seconds" if num_tokens else "time_to_first_token_seconds"
                histograms[latency].observe(now_s - last_s)
                num_tokens += len(update.choices)
                seen[key] = first_s, now_s, num_tokens
                if update.finish_reason:
                    num_unfinished -= 1
                    self._finished.labels(model_name, update.finish_reason).inc()
                    histograms["e2e_request_latency_seconds"].observe(now_s - start_s)
                    histograms["request_prompt_tokens"].observe(len(requests[index].prompt))
                    histograms["request_generation_tokens"].observe(num_tokens)
                    if num_tokens > 1:
                        mean_s = (now_s - first_s) / (num_tokens - 1)
                        histograms["request_time_per_output_token_seconds"].observe(mean_s)

        reason = "abort"
        try:
            yield count
        except Exception:
            reason = "error"
            raise
        finally:
            if num_unfinished:
                self._finished.labels(model_name, reason).inc(num_unfinished)

    def exposition(self, all_stats: Sequence[Mapping[str, Any]]) -> bytes:
        """The current model's stats come first."""
        name = all_stats[0]["model"]
        self._of_model(name)  # so that each series is there before the first request
        for reason in ("stop", "length"):
            self._finished.labels(name, reason)
        now: Any = SimpleNamespace(collect=lambda: _of_engines(all_stats))
        return generate_latest(now) + generate_latest(self.registry)

    def _of_model(self, model_name: str) -> dict[str, Histogram]:
        return {name: histogram.labels(model_name) for name, histogram in self._histograms.items()}


def _of_engines(all_stats: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    rows = [{**stats, "used_share": stats["num_used_blocks"] / (stats.get("num_blocks") or 1)} for stats in all_stats]
    rows = [{"disk_cache_bytes": 0, **row} for row in rows]  # until a model's first load
    for kind, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
        for name, (key, about) in table.items():
            family = kind(name, about, labels=["model_name"])
            for row in rows:
                family.add_metric([row["model"]], row[key])
            yield family
    if "num_blocks" in (stats := all_stats[0]):
        labels = {"block_size": "block_size", "num_gpu_blocks": "num_blocks", "cache_dtype": "kv_cache_dtype"}
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's shape.", labels=list(labels))
        config.add_metric([str(stats[key]) for key in labels.values()], 1)
        yield config
