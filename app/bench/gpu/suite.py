"""The sections of each command's report."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import torch
import triton

from nybble.app.bench.gpu.engine_checks import engine_checks
from nybble.app.bench.gpu.family_checks import FamilyChecks
from nybble.app.bench.gpu.kernel_checks import KernelChecks
from nybble.app.bench.gpu.report import Row, Section
from nybble.app.bench.gpu.shapes import FULL, Scale
from nybble.app.bench.gpu.timing import measure_bandwidth, time_engine, time_weight
from nybble.app.bench.gpu.tuning import tune_weight
from nybble.engine.options import EngineOptions
from nybble.engine.startup import describe_target
from nybble.errors import OptionError
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.tiles import REGIMES
from nybble.kernels.triton.tuned import tiles_path
from nybble.kernels.weights import WeightSpec
from nybble.models.parameters import Linear

log = logging.getLogger(__name__)


def gpu_sections(scale: Scale, dtype: str) -> Iterator[Section]:
    backend, name = _backend(dtype, needs_card=scale is FULL), scale.model.name
    torch.manual_seed(0)
    bandwidth = measure_bandwidth(backend.device)
    yield _machine(backend, bandwidth)
    yield _section("Kernels against the reference", KernelChecks(backend, scale).rows())
    yield _section("Kernels of other families against the reference", FamilyChecks(backend, scale).rows())
    yield _section("The engine against its plain ways", engine_checks(scale, dtype))
    specs = scale.model.weights.values()
    yield _section(f"Linear layers of {name}'s shape", _times(backend, specs, scale.token_counts, bandwidth))
    title = f"Sampling from {name}'s shape in INT4, {scale.depth:,} tokens deep"
    yield _section(title, time_engine(scale, dtype, bandwidth))


def kernel_sections(model: str | None, quantization: str | None, dtype: str, tune: bool) -> Iterator[Section]:
    if quantization and model is None:
        raise OptionError("--quantization needs a model to convert. Give one: nybble bench kernels MODEL.")
    backend, specs = _backend("float16" if dtype == "auto" else dtype, needs_card=True), [*FULL.model.weights.values()]
    if model is not None:
        options = EngineOptions(backend="triton", dtype=dtype, quantization=quantization)
        decoder = describe_target(model, options, download_weights=False).model
        linears = [each for each in decoder.loader.parameters if type(each) is Linear and each.role != "embedding"]
        backend, specs = (
            TritonBackend(decoder.backend.dtype),
            [*dict.fromkeys(spec for each in linears for spec in _stacked(each))],
        )
    bandwidth = measure_bandwidth(backend.device)
    yield _machine(backend, bandwidth)
    if tune:
        rows = (row for spec in specs for row in tune_weight(backend, spec, REGIMES))
        yield _section(f"Tiles, kept in {tiles_path(backend.card, backend.dtype)}", rows)
    yield _section("Linear layers", _times(backend, specs, FULL.token_counts, bandwidth))


def _backend(dtype: str, needs_card: bool) -> TritonBackend:
    if needs_card and (triton.knobs.runtime.interpret or not torch.cuda.is_available()):
        problem = (
            "TRITON_INTERPRET is set" if triton.knobs.runtime.interpret else f"torch {torch.__version__} sees none"
        )
        raise OptionError(
            f"This needs a GPU, and {problem}. `nybble bench gpu` has --compile-only and --smoke for that."
        )
    return TritonBackend(getattr(torch, dtype))


def _stacked(linear: Linear) -> Iterator[WeightSpec]:
    """As loading will join the projections."""
    for kind, parts in groupby(linear.specs, key=lambda spec: replace(spec, out_features=0)):
        yield replace(kind, out_features=sum(part.out_features for part in parts))


def _times(
    backend: TritonBackend, specs: Iterable[WeightSpec], counts: tuple[int, ...], bandwidth: float | None
) -> Iterator[Row]:
    return (row for spec in specs for row in time_weight(backend, spec, counts, bandwidth))


def _machine(backend: TritonBackend, bandwidth: float | None) -> Section:
    row = {
        "kernels": backend.describe(),
        "torch": torch.__version__,
        "activations": str(backend.dtype).removeprefix("torch."),
    }
    return Section("Machine", [row | {"memory_GB_per_s": bandwidth and bandwidth / 1e9}])


def _section(title: str, rows: Iterable[Row]) -> Section:
    log.info(f"{title}…")
    return Section(title, list(rows))
