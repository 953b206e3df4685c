"""nybble and llama.cpp take turns at each scenario, with the same weights and threads."""

import logging
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from nybble.app.bench.llama_cpp.gguf_file import write_gguf
from nybble.app.bench.llama_cpp.programs import BENCH, QUANTIZE, LlamaCpp, Scenario, settings_for
from nybble.app.bench.report import Row
from nybble.app.bench.speed import time_engine
from nybble.app.bench.traces import Item
from nybble.engine.engine import Engine
from nybble.engine.machine import usable_cores
from nybble.engine.options import EngineOptions
from nybble.engine.startup import describe_target
from nybble.errors import OptionError
from nybble.kernels.cpu.bandwidth import measure_bandwidth

log = logging.getLogger(__name__)


def compare(
    model: str, options: EngineOptions, folder: Path, scenarios: Sequence[Scenario], num_iters: int
) -> tuple[Engine, Row, list[Row]]:
    """The engine, what holds for the whole run, and a row for each scenario."""
    stored = describe_target(model, replace(options, quantization=None))
    source = stored.checkpoint.source
    is_same_file = source.gguf_name and not options.quantization
    peer = LlamaCpp(folder, [BENCH] if is_same_file else [QUANTIZE, BENCH])
    threads = options.threads or usable_cores()
    with tempfile.TemporaryDirectory() as scratch:
        path = source.path(source.gguf_name) if source.gguf_name else write_gguf(stored.checkpoint, Path(scratch))
        engine = _start_engine(model, options, scenarios)
        if is_same_file:
            peer_type, num_bytes = "the same file", sum(map(source.size, stored.checkpoint.weight_files))
        else:
            peer_type, quantized = _peer_type(engine), Path(scratch, "quantized.gguf")
            peer.run(QUANTIZE, path, quantized, peer_type)
            path, num_bytes = quantized, quantized.stat().st_size
        setting = {"llama_cpp_weights": peer_type, "llama_cpp_weight_bytes": num_bytes}
        results = []
        bandwidth = 0.0
        for scenario in scenarios:
            log.info(f"Timing {scenario}.")
            time_peer = partial(peer.tokens_per_s, path, scenario, threads=threads)
            trials = {settings: time_peer(settings) for settings in settings_for(scenario)}
            best = max(trials, key=trials.__getitem__)
            turns = [
                (_tokens_per_s(engine, scenario, n), time_peer(best) if n else trials[best]) for n in range(num_iters)
            ]
            ours, theirs = map(median, zip(*turns, strict=True))
            results.append((scenario, ours, theirs, best))
            bandwidth = max(bandwidth, measure_bandwidth(threads))  # on a shared host it comes and goes
    rows = [
        {
            "work": str(scenario),
            "nybble_tokens_per_s": ours,
            "llama_cpp_tokens_per_s": theirs,
            "ratio": ours / theirs,
            "bandwidth_percent": _bandwidth_percent(engine, scenario, ours, bandwidth),
            "llama_cpp_settings": settings,
        }
        for scenario, ours, theirs, settings in results
    ]
    return engine, setting | {"memory_gb_per_s": round(bandwidth / 1e9, 1)}, rows


def _start_engine(model: str, options: EngineOptions, scenarios: Sequence[Scenario]) -> Engine:
    if not options.enable_prefix_caching:
        raise OptionError("--against-llama-cpp times decoding from a cached prompt, so it needs prefix caching.")
    engine = Engine(model, options)
    if engine.backend.name != "cpu":
        raise OptionError("--against-llama-cpp times the cpu back end. Add --backend cpu.")
    limits = engine.info.limits
    for scenario in scenarios:
        length = scenario.input_len + max(scenario.output_len, 1)
        max_streams = min(limits.max_num_seqs, limits.num_blocks // -(-length // limits.block_size))
        if length > limits.max_model_len or scenario.num_streams > max_streams:
            raise OptionError(
                f"The scenario '{scenario}' does not fit: the context is {limits.max_model_len:,} tokens, and "
                f"{max_streams} such streams run at once. "
                "Choose another with --batch-size, --input-len and --output-len."
            )
    engine.warm_up()
    return engine


def _tokens_per_s(engine: Engine, scenario: Scenario, turn: int) -> float:
    """A timed prompt is new at each turn. Before decoding, the prompts go into the prefix cache."""
    rng = random.Random(f"{scenario} {0 if scenario.output_len else turn}")
    vocab_size = engine.info.limits.vocab_size
    prompts = [rng.choices(range(vocab_size), k=scenario.input_len) for _ in range(scenario.num_streams)]
    timing = time_engine(engine, [Item(prompt, 1) for prompt in prompts])
    if scenario.output_len:
        timing = time_engine(engine, [Item([*prompt, 0], scenario.output_len) for prompt in prompts])
    return scenario.num_streams * (scenario.output_len or scenario.input_len) / (timing.prefill_s + timing.decode_s)


def _bandwidth_percent(engine: Engine, scenario: Scenario, tokens_per_s: float, bandwidth: float) -> float | None:
    """A step of decoding must read every weight but an untied embedding, and the cache."""
    if not scenario.output_len:
        return None
    stats = engine.stats()
    token_bytes = stats["kv_cache_bytes"] / (stats["num_blocks"] * stats["block_size"])
    cache_bytes = token_bytes * scenario.num_streams * (scenario.input_len + scenario.output_len / 2)
    return 100 * (engine.footprint.multiplied_bytes + cache_bytes) * tokens_per_s / scenario.num_streams / bandwidth


def _peer_type(engine: Engine) -> str:
    """llama.cpp's fastest type with as many bits as most of the layers' weights."""
    footprint = engine.footprint
    bits = median(spec.bits for linear in footprint.projections for spec in footprint.specs[linear])
    return "Q4_0" if bits <= 4 else "Q8_0" if bits <= 8 else "F16"
