"""The cpu back end's ops at the shapes of real models, in CPU time on one thread. Weights are random.

python benchmarks/cpu_ops.py [attention] [mla] [recurrent] [route] [lora] [--rounds 15]
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.backend import Batch, CacheSpec, HeadTransform, LatentTransform
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.examples import WEIGHT_TYPES, example_batch, random_weight, sized
from nybble.kernels.memory import CPU, allocate_state, allocate_to_fill
from nybble.kernels.operands import Activation, DeltaRule, Lora, Mamba, Routing, StateSpec

BLOCK_SIZE, RANK, NUM_ADAPTERS, NUM_STREAMS = 16, 16, 4, 16
SMOLLM2 = {"135M": (30, 576, 192, 1536), "360M": (32, 960, 320, 2560)}  # layers, hidden, keys, MLP
BACKEND = CpuBackend(threads=1)

Steps = Iterator[tuple[str, Callable[[], Any]]]


def batch_of(*chunks: range) -> Batch:
    return example_batch(chunks, range(512), BLOCK_SIZE, CPU)


def attention() -> Steps:
    for num_heads, head_dim in ((12, 32), (12, 64)):
        cache = BACKEND.new_cache(CacheSpec(num_heads, head_dim, "float16"), 32, BLOCK_SIZE)
        for length in (16, 128, 512):
            batch = batch_of(*[range(length)] * (512 // length))
            batch = replace(batch, visible_ends=torch.full_like(batch.slots, length))
            queries = BACKEND.rope_write(torch.randn(512, 3 * num_heads * head_dim), HeadTransform(), cache, batch)
            name = f"two-way attention, {num_heads} heads of {head_dim}: 512 tokens in passages of {length}"
            yield name, partial(BACKEND.attention, queries, cache, batch, head_dim**-0.5, None)
    yield "GELU: 512 tokens of 1536", partial(BACKEND.activate, torch.randn(512, 1536), None, Activation("gelu"))


def mla() -> Steps:
    """GLM-4.7-Flash."""
    transform = LatentTransform(torch.rand(4096, 64), torch.ones(512), 1e-6, is_interleaved=True)
    for dtype in ("int8", "fp8"):
        cache = BACKEND.new_cache(CacheSpec(1, 64, dtype, latent_dim=512), 256, BLOCK_SIZE)
        BACKEND.latent_write(torch.randn(4096, 1, 64), torch.randn(4096, 576), transform, cache, batch_of(range(4096)))
        for chunk in (range(4095, 4096), range(256)):
            queries = [torch.randn(len(chunk), 20, width) for width in (512, 64)]
            name = f"latent_attention, {dtype} cache: {len(chunk)} of {chunk.stop} tokens"
            yield name, partial(BACKEND.latent_attention, *queries, cache, batch_of(chunk), 1 / 16)
    inputs = torch.randn(256, 20, 256), torch.randn(256, 576)
    yield "latent_write: 256 tokens", partial(BACKEND.latent_write, *inputs, transform, cache, batch_of(range(256)))
    spec = sized(WEIGHT_TYPES["int8"], 256, 512)
    weights = BACKEND.pack_experts(spec, 20, [(random_weight(spec), None)] * 20)
    for count in (1, 256):
        yield f"linear_heads, int8: {count} tokens", partial(BACKEND.linear_heads, torch.randn(count, 20, 512), weights)


def recurrent() -> Steps:
    """Nemotron-3-Nano, Qwen3-Next and LFM2-1.2B. The states of 32 decodes do not fit in the CPU's caches."""
    specs = StateSpec(8, 64, 128, 64, 4), StateSpec(16, 32, 128, 128, 4), StateSpec.of_conv(2048, 3)
    mamba_state, delta_state, conv_state = (allocate_state(spec, 32, CPU) for spec in specs)
    mamba = Mamba(torch.randn(4, 6144), torch.randn(6144), *torch.rand(3, 64))
    delta_rule = DeltaRule(torch.randn(4, 8192), *torch.rand(2, 32))
    for name, batch in {"32 decodes": batch_of(*[range(1, 2)] * 32), "256 tokens": batch_of(range(256))}.items():
        x, conv = torch.randn(len(batch.slots), 8192), torch.randn(3, 2048)
        yield f"mamba: {name}", partial(BACKEND.mamba, x[:, :6144], x[:, -64:], mamba, mamba_state, batch)
        yield f"delta_net: {name}", partial(BACKEND.delta_net, x, x[:, :32], x[:, -32:], delta_rule, delta_state, batch)
        yield f"short_conv: {name}", partial(BACKEND.short_conv, x[:, :2048], conv, None, conv_state, batch)


def route() -> Steps:
    routing = Routing(8, is_sigmoid=True, bias=torch.rand(256) / 10, num_groups=8, top_groups=4)
    yield "route, 8 of 256 in groups: 256 tokens", partial(BACKEND.route, torch.randn(256, 256), routing)


def lora() -> Steps:
    """Every projection of SmolLM2 as int4, for 16 streams: alone, and with four adapters of rank 16."""
    slots = torch.arange(NUM_STREAMS, dtype=torch.int32) % NUM_ADAPTERS
    for model, (num_layers, hidden, keys, mlp) in SMOLLM2.items():
        shapes = [(hidden, (hidden, keys, keys)), (hidden, (hidden,)), (hidden, (mlp, mlp)), (mlp, (hidden,))]
        unpacked = [random_weight(sized(WEIGHT_TYPES["int4"], sum(parts), width)) for width, parts in shapes]
        weights = [BACKEND.pack(weight) for weight in unpacked * num_layers]
        inputs = [torch.randn(NUM_STREAMS, width) for width, _ in shapes] * num_layers
        yield f"{model}'s projections", partial(project, inputs, weights, [None] * len(weights), slots)
        for dtype in (torch.float16, torch.float32):
            loras = random_loras(shapes * num_layers, dtype)
            yield f"{model}'s projections, {dtype} adapters", partial(project, inputs, weights, loras, slots)


def random_loras(shapes: list[tuple[int, tuple[int, ...]]], dtype: torch.dtype) -> list[Lora]:
    sizes = [NUM_ADAPTERS * RANK * size for width, parts in shapes for size in (len(parts) * width, sum(parts))]
    matrices, loras = iter(allocate_to_fill((sum(sizes),), dtype).fill_(0.01).split(sizes)), []
    for width, parts in shapes:
        down, up = next(matrices).view(NUM_ADAPTERS, -1, RANK, width), next(matrices).view(NUM_ADAPTERS, RANK, -1)
        loras.append(Lora(down, up, torch.full(down.shape[:2], RANK, dtype=torch.int32), tuple(accumulate(parts))))
    return loras


def project(inputs: list[Tensor], weights: list[Any], loras: list[Any], slots: Tensor) -> None:
    for x, weight, adapters in zip(inputs, weights, loras, strict=True):
        y = BACKEND.linear(x, weight)
        if adapters:
            BACKEND.add_lora(y, x, adapters, slots)


def best_ms(steps: Steps, num_rounds: int) -> dict[str, float]:
    """The steps take turns, so that a busy spell of the machine slows them alike."""
    graphs, best = {}, {}
    for name, step in steps:
        step()
        graphs[name], best[name] = BACKEND.capture(step), math.inf
    for _ in range(num_rounds):
        for name, graph in graphs.items():
            start_s = time.thread_time()
            graph.replay()
            best[name] = min(best[name], 1000 * (time.thread_time() - start_s))
    return best


if __name__ == "__main__":
    groups = {group.__name__: group for group in (attention, mla, recurrent, route, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(BACKEND.describe())
    for group in arguments.groups:
        for name, time_ms in best_ms(groups[group](), arguments.rounds).items():
            print(f"{time_ms:8.3f} ms  {name}")
