"""Times on a card. In the interpreter the same work runs, and no figure is given."""

import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from nybble.app.bench.gpu.report import Row
from nybble.app.bench.gpu.shapes import GROUP, Scale, random_weight, write_checkpoint
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import EngineError
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.graphs import Graphs
from nybble.kernels.weights import WeightSpec

PAST_THE_CACHE_BYTES = 2**29  # weights take turns until they are this large together, as a model's layers do
MOST_COPIES, NUM_REPLAYS, NUM_WARM_STEPS = 256, 7, 3


def microseconds(calls: Sequence[Callable[[], Tensor]], device: torch.device) -> float | None:
    """For one of the calls, from the median replay of a graph of them all."""

    def run_all() -> Tensor:
        for call in calls:
            result = call()
        return result

    if device.type != "cuda":
        run_all()
        return None
    graphs, events = Graphs(device), []
    torch.cuda.synchronize(device)
    with torch.cuda.stream(graphs.stream):  # a BLAS library sets itself up for each stream, and not during a capture
        run_all()
    graph = graphs.capture(run_all)
    for _ in range(NUM_REPLAYS):
        events.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
        events[-1][0].record()
        graph.replay()
        events[-1][1].record()
    torch.cuda.synchronize(device)
    return 1000 * median(start.elapsed_time(end) for start, end in events) / len(calls)


def copies(weight: Any, num_bytes: int, device: torch.device) -> list[Any]:
    count = min(-(-PAST_THE_CACHE_BYTES // num_bytes), MOST_COPIES) if device.type == "cuda" else 1
    return [weight, *(deepcopy(weight) for _ in range(count - 1))]


def measure_bandwidth(device: torch.device) -> float | None:
    """Bytes per second, of a plain sum."""
    values = torch.ones(PAST_THE_CACHE_BYTES // 2 if device.type == "cuda" else 1, device=device)
    return _rate(values.nbytes, microseconds([values.sum], device))


def time_weight(
    backend: TritonBackend, spec: WeightSpec, counts: Sequence[int], bandwidth: float | None
) -> Iterator[Row]:
    """The splits' sums are left to the next op, as in a step."""
    device, (n, k), num_bytes = (
        backend.device,
        (spec.out_features, spec.in_features),
        backend.choose_kernel(spec).num_bytes,
    )
    ours = copies(backend.pack(random_weight(spec)), num_bytes, device)
    dense = copies(torch.randn(n, k, dtype=torch.float16, device=device), 2 * n * k, device)
    int4 = _torch_int4(n, k, device) if spec.bits == 4 else []
    for count in counts:
        x = torch.randn(count, k, device=device)
        own, half, brain = x.to(backend.dtype), x.half(), x.bfloat16()
        own_us = microseconds([partial(backend.project, own, each) for each in ours], device)
        yield {
            "weight": f"{spec}, {n} x {k}",
            "tokens": count,
            "nybble_us": own_us,
            "bandwidth_percent": _percent(_rate(num_bytes, own_us), bandwidth),
            "torch_float16_us": microseconds([partial(torch.mm, half, each.T) for each in dense], device),
            "torch_int4_us": microseconds([partial(each, brain) for each in int4], device) if int4 else None,
        }


def time_engine(scale: Scale, dtype: str, bandwidth: float | None) -> Iterator[Row]:
    """Whole steps with the scheduler and the sampler, once every stream is decoding."""
    shape, rng, most = scale.model, random.Random(0), max(scale.batch_sizes)
    num_new = most + NUM_WARM_STEPS + scale.num_steps + 2  # early streams decode while later prompts are read
    length = scale.depth + num_new
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape, Path(folder))
        options = EngineOptions(
            backend="triton", dtype=dtype, max_model_len=length, num_blocks=most * (length // 16 + 2)
        )
        engine = Engine(folder, options)
    stats, model = engine.stats(), engine.runner.model
    token_bytes = stats["kv_cache_bytes"] / (stats["num_blocks"] * stats["block_size"])
    params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=num_new, ignore_eos=True)
    for size in scale.batch_sizes:
        engine.clear()
        for index in range(size):
            engine.scheduler.add(engine.new_request(index, rng.choices(range(shape.vocab_size), k=scale.depth), params))
        while _run_steps(engine, 1) < size:
            pass
        _run_steps(engine, NUM_WARM_STEPS)
        start_s = time.perf_counter()
        num_tokens = _run_steps(engine, scale.num_steps)
        step_us = 1e6 * (time.perf_counter() - start_s) / scale.num_steps if bandwidth else None
        step_bytes = stats["weight_bytes"] - model.embed_tokens.num_bytes + size * scale.depth * token_bytes
        yield {
            "streams": size,
            "tokens_per_s": _rate(num_tokens / scale.num_steps, step_us),
            "step_us": step_us,
            "bandwidth_percent": _percent(_rate(step_bytes, step_us), bandwidth),
        }


def _run_steps(engine: Engine, count: int) -> int:
    updates = [update for _ in range(count) for update in engine.step()]
    if failed := next((update for update in updates if update.error), None):
        raise EngineError(str(failed.error))
    return len(updates)


def _torch_int4(n: int, k: int, device: torch.device) -> list[Callable[[Tensor], Tensor]]:
    """None of them, where torch has no such kernel for the card or the shape."""
    groups = torch.rand(k // GROUP, n, 2, dtype=torch.bfloat16, device=device)
    try:
        if device.type == "cuda":
            codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
            multiply, words = torch._weight_int4pack_mm, torch._convert_weight_to_int4pack(codes, 8)
        else:
            codes = torch.randint(16, (n, k), dtype=torch.int32)
            multiply, words = torch._weight_int4pack_mm_for_cpu, torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply(groups.new_zeros(1, k), words, GROUP, groups)
    except RuntimeError as error:
        warnings.warn(f"torch's INT4 kernel is not timed at {n} x {k}: {error}", stacklevel=2)
        return []
    return [
        partial(lambda each, x: multiply(x, each[0], GROUP, each[1]), each)
        for each in copies((words, groups), n * k // 2, device)
    ]


def _rate(amount: float, time_us: float | None) -> float | None:
    return time_us and 1e6 * amount / time_us


def _percent(part: float | None, whole: float | None) -> float | None:
    return part and whole and 100 * part / whole
