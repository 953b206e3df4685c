"""The sections of `nybble bench gpu`, with the checks before the timings, and those of `nybble bench kernels`."""

import gc
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch
import triton

from nybble.app.bench.gpu import real_ops, timing, tuning, workloads
from nybble.app.bench.gpu.checkpoints import count_parameters, write_checkpoint
from nybble.app.bench.gpu.engine_checks import engine_checks
from nybble.app.bench.gpu.report import BenchReport, Section, run_tasks
from nybble.app.bench.gpu.shapes import FULL, Scale
from nybble.app.bench.report import Row
from nybble.app.quantize import quantize
from nybble.child_process import Channel, Child
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.startup import describe_target
from nybble.errors import OptionError
from nybble.kernels.cases import CaseList, family_cases, llama_cases, run_cases
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.tiles import REGIMES
from nybble.kernels.triton.tuned import record_path
from nybble.kernels.weights import WeightSpec
from nybble.models.layers.linear import Embedding
from nybble.models.layers.moe import ExpertsLinear

log = logging.getLogger(__name__)

# By the name that `--only` takes, which is also that of a method of `Suite`.
CHECKS = {
    "engine": "The engine against its plain ways",
    "kernels": "Kernels against the reference",
    "families": "Kernels of other families against the reference",
}
SMALL_GPU_GB = 12
TIMINGS = {
    "streams": "Streams of {model}'s shape in INT4, {depth:,} tokens deep",
    "prompts": "Time to the first token",
    "throughput": "ShareGPT-like requests, all sent at once",
    "arrivals": f"The gap between tokens at {workloads.REQUESTS_PER_S} requests a second",
    "linear": "Linear layers of {model}'s shape",
    "attention": "Attention of a prompt",
    "ops": "MLA, Mamba-2, short convolutions, routers and LoRA",
    "startup": "From a new process to the first answer",
    "moe": "An MoE of {moe}'s shape in INT4",
    "hybrid": "A hybrid of {hybrid}'s shape in INT4",
    "offload": f"An MoE of {{offloaded}}'s shape in INT4, in {SMALL_GPU_GB} GB of the GPU",
    "quantize": "Quantizing {unquantized}'s shape",
}
INT4_BYTES = 0.6  # for each parameter, with scales and a 16-bit embedding


def run_suite(scale: Scale, dtype: str, names: Collection[str], out: Path) -> None:
    if scale.is_timed:
        _require_gpu()
    models = {"model": scale.model.name, "moe": scale.moe[0], "hybrid": scale.hybrid[0]}
    models["offloaded"] = scale.offloaded[0]
    words = models | {"unquantized": scale.unquantized.name, "depth": scale.depth}
    titles = {name: title.format(**words) for name, title in (CHECKS | TIMINGS).items() if name in names}
    report = BenchReport(out, ["Machine", *titles.values()])
    with tempfile.TemporaryDirectory() as folder, ThreadPool(len(CHECKS)) as pool:  # Ctrl-C does not wait for these
        suite = Suite(scale, dtype, Path(folder))
        run_tasks({"Machine": suite.machine}, report)
        # Checks mostly compile, and run side by side. Timings run one at a time.
        checks = [{titles[name]: getattr(suite, name)} for name in CHECKS if name in names]
        pool.map(partial(run_tasks, report=report), checks)
        run_tasks({titles[name]: getattr(suite, name) for name in TIMINGS if name in names}, report)
    report.finish()


def kernel_sections(model: str | None, quantization: str | None, dtype: str, tune: bool) -> Iterator[Section]:
    if quantization and model is None:
        raise OptionError("--quantization needs a model to quantize. Give one: nybble bench kernels MODEL.")
    _require_gpu()
    if model is None:
        backend = TritonBackend(torch.float16 if dtype == "auto" else getattr(torch, dtype))
        specs, num_heads, caches = [*FULL.model.weights.values()], FULL.model.num_heads, [FULL.model.cache_spec]
    else:
        options = EngineOptions(backend="triton", dtype=dtype, quantization=quantization)
        target = describe_target(model, options, download_weights=False)
        backend = TritonBackend(target.model.backend.dtype)
        linears = [linear for linear in target.footprint.specs if not isinstance(linear, Embedding | ExpertsLinear)]
        specs = [*dict.fromkeys(spec for linear in linears for spec in _stacked(target.footprint.specs[linear]))]
        num_heads, caches = target.model.config.num_heads, target.cache_specs[:1]
    bandwidth = timing.measure_bandwidth(backend.device)
    yield "Machine", [timing.describe_machine(backend, bandwidth)]
    if tune:
        path = record_path("tiles", backend.gpu, backend.dtype)
        yield f"Tiles, kept in {path}", [row for spec in specs for row in tuning.tune_weight(backend, spec, REGIMES)]
        crossings = [tuning.tune_unpacking(backend, spec) for spec in specs]
        crossings += [tuning.tune_long_chunks(backend, num_heads, cache) for cache in caches]
        yield "Crossings, kept there too", crossings
    rows = [row for spec in specs for row in timing.time_weight(backend, spec, FULL.token_counts, bandwidth)]
    yield "Linear layers", rows


def _stacked(specs: list[WeightSpec]) -> Iterator[WeightSpec]:
    """As loading will join the projections."""
    for kind, parts in groupby(specs, key=lambda spec: replace(spec, out_features=0)):
        yield replace(kind, out_features=sum(part.out_features for part in parts))


def _require_gpu() -> None:
    is_interpreted = triton.knobs.runtime.interpret
    if is_interpreted or not torch.cuda.is_available():
        problem = "TRITON_INTERPRET is set" if is_interpreted else f"torch {torch.__version__} sees none"
        raise OptionError(
            f"This needs a GPU, and {problem}. `nybble bench gpu` has --compile-only and --smoke for that."
        )


class Suite:
    """Sections that follow each other in one process share its engine."""

    def __init__(self, scale: Scale, dtype: str, folder: Path) -> None:
        self._scale, self._dtype, self._folder = scale, dtype, folder

    def machine(self) -> Iterator[Row]:
        yield timing.describe_machine(self._backend, self._bandwidth)

    def engine(self) -> Iterator[Row]:
        return engine_checks(self._scale, self._dtype)

    def kernels(self) -> Iterator[Row]:
        return self._check(llama_cases)

    def families(self) -> Iterator[Row]:
        return self._check(family_cases)

    def streams(self) -> Iterator[Row]:
        bandwidth = self._bandwidth  # before the cache takes the memory
        return workloads.streams(self._engine, self._scale, bandwidth)

    def prompts(self) -> Iterator[Row]:
        return workloads.first_tokens(self._engine, self._scale)

    def throughput(self) -> Iterator[Row]:
        return workloads.all_at_once(self._engine, self._scale)

    def arrivals(self) -> Iterator[Row]:
        return workloads.under_arrivals(self._engine, self._scale)

    def linear(self) -> Iterator[Row]:
        self._free_gpu()
        for name in self._scale.timed_types:
            yield from timing.time_layer(
                self._backend, self._scale.model, name, self._scale.token_counts, self._bandwidth
            )

    def attention(self) -> Iterator[Row]:
        self._free_gpu()
        return timing.time_prompt_attention(self._backend, self._scale.model, self._scale.prompt_lengths[-3:])

    def ops(self) -> Iterator[Row]:
        self._free_gpu()
        return real_ops.check_and_time(self._backend, self._scale.ops)

    def startup(self) -> Iterator[Row]:
        """With caches of their own, so that the first start compiles and checks every kernel."""
        self._free_gpu()
        folder = self._checkpoint("model", self._scale.model.config)
        caches = self._folder / "caches"
        environment = {"TRITON_CACHE_DIR": str(caches / "triton"), "XDG_CACHE_HOME": str(caches)}
        for name in ("first", "second"):
            start_s = time.perf_counter()
            with Child("The engine", _answer_once, folder, self._options, environment=environment) as child:
                child.receive()
                yield {"start": name, "seconds": self._seconds_since(start_s)}

    def moe(self) -> Iterator[Row]:
        return self._other_family("moe", self._scale.moe[1])

    def hybrid(self) -> Iterator[Row]:
        return self._other_family("hybrid", self._scale.hybrid[1])

    def offload(self) -> Iterator[Row]:
        """The rest of a larger GPU is taken up, so the engine meets what it would on a small one, with no option."""
        self._free_gpu()
        device, folder = self._backend.device, self._checkpoint("offloaded", self._scale.offloaded[1])
        free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        ballast = torch.empty(max(free_bytes - SMALL_GPU_GB * 10**9, 0), dtype=torch.uint8, device=device)
        try:
            engine = Engine(folder, self._options)
        except OptionError as error:  # the host has too little memory
            yield {"skipped": str(error)}
        else:
            yield from workloads.offloaded(engine, self._scale)
        del ballast

    def quantize(self) -> Iterator[Row]:
        self._free_gpu()
        model = self._checkpoint("unquantized", self._scale.unquantized.config, is_quantized=False)
        limits: dict[str, Any] = {} if self._scale.is_timed else {"samples": 2, "seq_len": 16}
        device = self._backend.device.type
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start_s = time.perf_counter()
        report = quantize(model, self._folder / "out", device=device, **limits)
        peak_gb = torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None
        yield {"method": report.method, "seconds": self._seconds_since(start_s), "peak_gb": peak_gb}

    @cached_property
    def _backend(self) -> TritonBackend:
        torch.manual_seed(0)
        return TritonBackend(getattr(torch, self._dtype))

    @cached_property
    def _bandwidth(self) -> float | None:
        return timing.measure_bandwidth(self._backend.device)

    @property
    def _options(self) -> EngineOptions:
        return EngineOptions(backend="triton", dtype=self._dtype, **self._scale.options)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._checkpoint("model", self._scale.model.config), self._options)

    def _check(self, cases: CaseList) -> Iterator[Row]:
        for name, (error, allowed, fault) in run_cases(self._backend, self._scale.case_sizes, [cases]):
            yield {"check": name, "error": error if math.isfinite(error) else None, "allowed": allowed, "fault": fault}

    def _free_gpu(self) -> None:
        vars(self).pop("_engine", None)
        gc.collect()
        torch.cuda.empty_cache()

    def _checkpoint(self, name: str, config: dict[str, Any], is_quantized: bool = True) -> Path:
        """One at a time stays on disk."""
        folder = self._folder / "checkpoints" / name
        if not (folder / "tokenizer.json").exists():
            log.info("Writing a random checkpoint…")
            shutil.rmtree(folder.parent, ignore_errors=True)
            write_checkpoint(config, folder, is_quantized)
        return folder

    def _other_family(self, name: str, config: dict[str, Any]) -> Iterator[Row]:
        self._free_gpu()
        device = self._backend.device
        if device.type == "cuda" and INT4_BYTES * count_parameters(config) > 0.8 * torch.cuda.mem_get_info(device)[0]:
            yield {"skipped": "it does not fit on this GPU"}
            return
        engine = Engine(self._checkpoint(name, config), self._options)
        yield from workloads.streams(engine, self._scale, bandwidth=None)
        yield from workloads.first_tokens(engine, self._scale)

    def _seconds_since(self, start_s: float) -> float | None:
        return time.perf_counter() - start_s if self._backend.device.type == "cuda" else None


def _answer_once(parent: Channel, folder: Path, options: EngineOptions) -> None:
    engine = Engine(folder, options)
    workloads.serve(engine, [(8, 1)])
    parent.send("answered")
