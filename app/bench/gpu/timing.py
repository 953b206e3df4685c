"""Times of kernels on a GPU. In the interpreter the same work runs, and no figure is given."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nybble.app.bench.gpu.shapes import ModelShape
from nybble.app.bench.report import Row
from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.examples import ALL_TYPES, GROUP, example_batch, random_weight
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.graphs import GpuGraphs
from nybble.kernels.weights import WeightSpec

PAST_THE_CACHE_BYTES = 2**29  # weights take turns until they are this large together, as a model's layers do
MAX_COPIES, NUM_REPLAYS, BLOCK_SIZE = 256, 7, 16


def microseconds(calls: Sequence[Callable[[], Any]], device: torch.device) -> float | None:
    """For one of the calls, from the median replay of a graph of them all."""

    def run_all() -> Tensor:
        for call in calls:
            result = call()
        return result

    if device.type != "cuda":
        run_all()
        return None
    graphs, events = GpuGraphs(device), []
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
    count = min(-(-PAST_THE_CACHE_BYTES // num_bytes), MAX_COPIES) if device.type == "cuda" else 1
    return [weight, *(deepcopy(weight) for _ in range(count - 1))]


def measure_bandwidth(device: torch.device) -> float | None:
    """Bytes per second, of a plain sum."""
    values = torch.ones(PAST_THE_CACHE_BYTES // 2 if device.type == "cuda" else 1, device=device)
    time_us = microseconds([values.sum], device)
    return time_us and 1e6 * values.nbytes / time_us


def describe_machine(backend: TritonBackend, bandwidth: float | None) -> Row:
    return {
        "kernels": backend.describe(),
        "torch": torch.__version__,
        "activations": str(backend.dtype).removeprefix("torch."),
        "memory_GB_per_s": bandwidth and bandwidth / 1e9,
    }


def time_weight(
    backend: TritonBackend, spec: WeightSpec, counts: Sequence[int], bandwidth: float | None
) -> Iterator[Row]:
    """Split-K partials are left to the next op, as in a step."""
    device = backend.device
    n, k = spec.out_features, spec.in_features
    num_bytes = backend.choose_kernel(spec).num_bytes
    ours = copies(backend.pack(random_weight(spec)), num_bytes, device)
    dense = copies(torch.randn(n, k, dtype=torch.float16, device=device), 2 * n * k, device)
    int4 = _torch_int4(n, k, device) if spec.bits == 4 else []
    for count in counts:
        x = torch.randn(count, k, device=device)
        own, float16, bfloat16 = x.to(backend.dtype), x.half(), x.bfloat16()
        own_us = microseconds([partial(backend.project, own, weight) for weight in ours], device)
        yield {
            "weight": f"{spec}, {n} x {k}",
            "tokens": count,
            "nybble_us": own_us,
            "bandwidth_percent": 100 * 1e6 * num_bytes / own_us / bandwidth if own_us and bandwidth else None,
            "torch_float16_us": microseconds([partial(torch.mm, float16, weight.T) for weight in dense], device),
            "torch_int4_us": microseconds([partial(multiply, bfloat16) for multiply in int4], device) if int4 else None,
        }


def time_layer(
    backend: TritonBackend, shape: ModelShape, type_name: str, counts: Sequence[int], bandwidth: float | None
) -> Iterator[Row]:
    """Each weight, and then all but the head together."""
    in_layer = []
    for name, spec in shape.weights_in(ALL_TYPES[type_name]).items():
        for row in time_weight(backend, spec, counts, bandwidth):
            yield row
            if name != "lm_head":
                in_layer.append(row)
    for count in counts:
        ours, theirs = (
            sum(row[key] or 0 for row in in_layer if row["tokens"] == count) or None
            for key in ("nybble_us", "torch_float16_us")
        )
        times = {"nybble_us": ours, "torch_float16_us": theirs, "times_float16": ours and theirs and ours / theirs}
        yield {"weight": f"a whole layer in {type_name}", "tokens": count, **times}


def attention_call(backend: TritonBackend, num_heads: int, spec: CacheSpec, chunk: range) -> Callable[[], Tensor]:
    """Of one chunk, over random keys and values in scattered blocks."""
    table, device = torch.randperm(-(-chunk.stop // BLOCK_SIZE)).tolist(), backend.device
    cache = backend.new_cache(spec, len(table), BLOCK_SIZE)
    width = (num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    qkv = torch.randn(chunk.stop, width, dtype=backend.dtype, device=device)
    whole, batch = (example_batch([part], table, BLOCK_SIZE, device) for part in (range(chunk.stop), chunk))
    queries = backend.rope_write(qkv, HeadTransform(), cache, whole)[chunk.start :]
    return partial(backend.attention, queries, cache, batch, spec.head_dim**-0.5, None)


def time_prompt_attention(backend: TritonBackend, shape: ModelShape, lengths: Sequence[int]) -> Iterator[Row]:
    """Ours reads the paged FP8 cache, and torch's fused kernel contiguous float16."""
    for length in lengths:
        ours = microseconds([attention_call(backend, shape.num_heads, shape.cache_spec, range(length))], backend.device)
        q, k, v = [
            torch.randn(1, heads, length, shape.head_dim, dtype=torch.float16, device=backend.device)
            for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        ]
        fused = partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        theirs = microseconds([fused], backend.device)
        yield {
            "tokens": length,
            "nybble_us": ours,
            "torch_us": theirs,
            "times_torch": ours and theirs and ours / theirs,
        }


def _torch_int4(n: int, k: int, device: torch.device) -> list[Callable[[Tensor], Tensor]]:
    """None of them, where torch has no such kernel for the GPU or the shape."""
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
        partial(lambda copy, x: multiply(x, copy[0], GROUP, copy[1]), copy)
        for copy in copies((words, groups), n * k // 2, device)
    ]
