"""Calls the back end's ops at real sizes, and returns their compiled launches. Needs a process without the interpreter.

The tensors are on the meta device: they take no memory, and raise if an op reads one back on the host.
"""

from dataclasses import replace

import torch
from triton.runtime.interpreter import GridExecutor

from nybble import SamplingParams, StructuredOutputsParams
from nybble.app.bench.gpu.compile_only import blank_runner
from nybble.app.bench.gpu.real_ops import real_cases
from nybble.app.bench.gpu.shapes import QWEN3_MOE, REAL_OPS
from nybble.app.bench.gpu.stand_in import stand_in_engine
from nybble.app.bench.gpu.workloads import serve, sharegpt_lengths
from nybble.engine.startup import cache_specs
from nybble.kernels.backend import CacheSpec, HeadTransform, Sampling
from nybble.kernels.examples import sized
from nybble.kernels.operands import Activation, Norm, PackedExperts
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.device import GPUS
from nybble.kernels.triton.interpreter import repair_interpreter
from nybble.kernels.triton.offline import META, blank_weight, compile_for
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.source import open_source
from nybble.models.families import config_of
from nybble.quant.load import Loader
from tests.kernels.inputs import make_batch


def meta_backend(target, dtype):
    return TritonBackend(dtype, replace(GPUS[target], device=META))


def replace_launches(monkeypatch, launch):
    """The repair wraps the same method, and only once. Made under the patch, it would be undone with it."""
    repair_interpreter()
    monkeypatch.setattr(GridExecutor, "__call__", launch)


def assert_sound(launches, gpu):
    """What must hold for every launch, whatever its shape."""
    assert launches
    for launch in launches:
        assert not launch.faults(gpu.shared_bytes), (gpu.name, launch)


def linear(target, dtype, spec, num_tokens):
    backend = meta_backend(target, dtype)
    with compile_for(backend.gpu) as launches:
        backend.linear(torch.empty(num_tokens, spec.in_features, dtype=dtype, device=META), blank_weight(spec, backend))
    return launches


def embed(target, dtype, spec):
    backend = meta_backend(target, dtype)
    with compile_for(backend.gpu) as launches:
        backend.embed(torch.empty(5, dtype=torch.int32, device=META), blank_weight(spec, backend))
    return launches


def attention(
    target, dtype, chunk_sizes, cache_dtype="fp8", heads=32, kv_heads=8, head_dim=128, block_size=16, window=None,
    norms=False,
):  # fmt: skip
    """rope_write and attention, for sequences that are 2,048 tokens long, in a pool of 4 million."""
    backend = meta_backend(target, dtype)
    cache = backend.new_cache(CacheSpec(kv_heads, head_dim, cache_dtype), 2**22 // block_size, block_size)
    tables = [[1] * -(-2048 // block_size)] * len(chunk_sizes)
    batch = make_batch([(2048 - size, 2048) for size in chunk_sizes], tables, block_size, META)
    norm_weight = torch.empty(head_dim, device=META) if norms else None
    transform = HeadTransform(torch.empty(2048, head_dim, device=META), norm_weight, norm_weight, 1e-6)
    qkv = torch.empty(sum(chunk_sizes), (heads + 2 * kv_heads) * head_dim, dtype=dtype, device=META)
    with compile_for(backend.gpu) as launches:
        backend.attention(backend.rope_write(qkv, transform, cache, batch), cache, batch, 0.1, window)
    return launches


def fused_inputs(target, dtype, spec):
    """Each op that makes a weight's inputs, from split sums."""
    backend = meta_backend(target, dtype)
    weight, width = blank_weight(spec, backend), spec.in_features
    cache = backend.new_cache(CacheSpec(8, 128, "fp8"), 64, 16)
    batch, sums = make_batch([(999, 1000)], [[1] * 64], 16, META), torch.empty(4, 1, 2 * width, device=META)
    with compile_for(backend.gpu) as launches:
        backend.add_norm(sums[..., :width], sums[0, :, :width], Norm(sums[0, 0, :width], 1e-5), weight)
        backend.activate(*sums.chunk(2, 2), Activation(), weight)
        queries = torch.empty(1, width // 128, 128, dtype=dtype, device=META)
        backend.project(backend.attention(queries, cache, batch, 0.1, None, weight), weight)
    return launches


def small_ops(target, dtype, width):
    backend = meta_backend(target, dtype)
    x, norm_weight = torch.empty(3, 2 * width, dtype=dtype, device=META), torch.empty(width, device=META)
    with compile_for(backend.gpu) as launches:
        backend.add_norm(
            backend.activate(*x.chunk(2, 1), Activation()), torch.empty(3, width, device=META), Norm(norm_weight, 1e-5)
        )
        logits, keys = torch.empty(3, 16 * width, device=META), torch.empty(3, dtype=torch.int64, device=META)
        backend.log_sum_exp(logits)
        backend.sample(logits, Sampling(torch.empty(3, 4, device=META), keys))
        backend.copy_blocks([x], [x], [(0, 1)])
    return launches


def model_step(target, dtype, folder, quantization, deterministic=False):
    """Every launch of a model's step, for two decodes beside a chunk of a prompt, with the FP8 cache."""
    backend, checkpoint = meta_backend(target, dtype), Checkpoint(open_source(folder, True))
    backend._deterministic = deterministic
    loader = Loader(checkpoint, config_of(checkpoint.config, "model"), backend, quantization)
    loader.load()
    model = loader.model
    model.attach([backend.new_cache(spec, 64, 16) for spec in cache_specs(model, "fp8")], [], 256)
    batch = make_batch([(199, 200), (5, 6), (32, 44)], [[1] * 13] * 3, 16, META)
    with compile_for(backend.gpu) as launches:
        model.logits(model(batch))
    return launches


def serve_every_kind_of_request(target, folder):
    """How the ShareGPT-like workload met its graphs, and what it or any rarer request had to compile."""
    with stand_in_engine(folder, target, num_blocks=2**14, preemption_mode="swap") as (engine, late):
        shares = serve(engine, sharegpt_lengths(300)).shares()
        serve(engine, [(7000, 3), (2040, 20)])
        rare = [
            {"n": 3, "repetition_penalty": 2, "top_k": 5, "logprobs": 3},
            {"n": 2, "use_beam_search": True, "min_tokens": 4},
            {"prompt_logprobs": 2},
            {"structured_outputs": StructuredOutputsParams(regex="(?s).+")},
        ]
        for index, settings in enumerate(rare):
            engine.add_request(index, [index] * 45, SamplingParams(**settings))
        while engine.has_work:
            engine.step()
    return shares, late


def real_op(target, dtype, op, is_prompt):
    """Its first case at a real model's size."""
    backend = meta_backend(target, dtype)
    args = next(args for _, own_op, args in real_cases(backend, REAL_OPS, is_prompt) if own_op == op)
    with compile_for(backend.gpu) as launches:
        getattr(backend, op)(*args)
    return launches


def moe(target, dtype, spec, num_tokens):
    backend = meta_backend(target, dtype)
    forward = blank_runner(backend, QWEN3_MOE[1] | {"num_hidden_layers": 1}, spec).forward
    with compile_for(backend.gpu) as launches:
        forward.model.model.layers[0].mlp(torch.empty(num_tokens, 2048, dtype=dtype, device=META))
    return launches


def moe_in_slots(target, dtype, spec, num_tokens):
    """Qwen3.5-35B-A3B's experts, in so many slots that their offsets pass 32 bits."""
    backend = meta_backend(target, dtype)

    def in_slots(num_rows, width):
        one = blank_weight(sized(spec, num_rows, width), backend)
        return backend.new_experts(
            replace(one, **{name: part[None] for name, part in one.tensors.items()}), 5000, False
        )

    slots, chosen = (torch.empty(shape, dtype=torch.int32, device=META) for shape in (256, (num_tokens, 8)))
    experts = PackedExperts((in_slots(1024, 2048),), in_slots(2048, 512), Activation(), slots=slots)
    with compile_for(backend.gpu) as launches:
        backend.moe(torch.empty(num_tokens, 2048, dtype=dtype, device=META), chosen, chosen.float(), experts)
    return launches
