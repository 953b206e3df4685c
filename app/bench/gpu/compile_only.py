"""`bench gpu --compile-only`: a model's real steps, with blank weights. Every launch is compiled, and none runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Any

import torch

from nybble.app.bench.gpu.real_ops import MAX_DRAFTS, real_cases
from nybble.app.bench.gpu.report import Section
from nybble.app.bench.gpu.shapes import OTHER_SHAPES, REAL_OPS, SHAPES, head_type
from nybble.app.bench.report import Row
from nybble.child_process import Channel, Child
from nybble.engine.forward import Forward
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import CacheGroup, Limits
from nybble.engine.machine import usable_cores
from nybble.engine.options import EngineOptions
from nybble.engine.runner import Runner
from nybble.engine.sizing import DEFAULT_BATCH
from nybble.engine.startup import cache_specs
from nybble.engine.warm_up import every_step
from nybble.kernels.examples import ALL_TYPES, GGUF_TYPES, INT4, WEIGHT_TYPES, sized
from nybble.kernels.trellis import fits_trellis
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.device import GPUS
from nybble.kernels.triton.offline import META, blank_weight, compile_for
from nybble.kernels.weights import WeightSpec
from nybble.models.families import build_model, config_of
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Embedding
from nybble.models.layers.moe import ExpertsLinear
from nybble.models.link import Dataflow, bind, link
from nybble.quant.online import HEAD_METHOD, online_methods
from nybble.quant.pending import PendingVector

BLOCK_SIZE, CONTEXT = 16, 8192
DENSE = WEIGHT_TYPES["dense"]
NUM_BLOCKS, NUM_STATES = 2**18, 2**11  # each tensor passes 2 GiB, where AMD's code changes
MODELS = {key: (shape.name, shape.config) for key, shape in SHAPES.items()} | OTHER_SHAPES
DEFAULT_WEIGHTS = dict.fromkeys(MODELS, ("int4",)) | {"1b": ("int4", "trellis3"), "8b": ("int4", "q4_k")}
OPS = "ops"  # in place of a shape: the ops that none of these models has

Steps = Iterator[tuple[str, Callable[[], object], bool]]  # a name, the step, and whether it has prompts


def compile_sections(
    targets: Sequence[str], shapes: Sequence[str], weights: Sequence[str], dtype: str
) -> Iterator[Section]:
    jobs = [
        (target, shape, weight, dtype)
        for target, shape in product(targets, shapes)
        for weight in (["int8"] if shape == OPS else weights or DEFAULT_WEIGHTS[shape])
    ]
    num_children = min(usable_cores(), len(jobs))
    with ExitStack() as stack:
        # Triton picks its mode when it is imported, so the compilers are fresh processes.
        start = partial(Child, "The compiler", _send_rows, environment={"TRITON_INTERPRET": "0"})
        children = [stack.enter_context(start(jobs[first::num_children])) for first in range(num_children)]
        for (target, shape, weight, _), child in zip(jobs, cycle(children)):
            subject = "other families' ops and LoRA" if shape == OPS else f"{MODELS[shape][0]}'s shape in {weight}"
            yield f"Compiled for {target}: {subject}, {dtype}", child.receive()


def _send_rows(parent: Channel, jobs: Sequence[tuple[str, str, str, str]]) -> None:
    for job in jobs:
        parent.send(list(_compile(*job)))


def _model_steps(backend: TritonBackend, shape: str, weight: str) -> Steps:
    """Those that start-up prepares."""
    start = partial(blank_runner, backend, MODELS[shape][1] | {"num_hidden_layers": 2}, ALL_TYPES[weight])
    runner = start()
    smallest_first = list(every_step(runner).items())[::-1]
    if runner.model.state_specs:  # only recurrent layers have other kernels for drafts
        smallest_first += [(f"{name}, drafts", step) for name, step in reversed(every_step(start(MAX_DRAFTS)).items())]
    for name, step in sorted(smallest_first, key=lambda pair: pair[0].startswith("mixed")):
        yield name, step, name.startswith("mixed")


def _op_steps(backend: TritonBackend) -> Steps:
    for is_prompt in (False, True):
        for name, op, args in real_cases(backend, REAL_OPS, is_prompt):
            yield name, partial(getattr(backend, op), *args), is_prompt


def _compile(target: str, shape: str, weight: str, dtype: str) -> Iterator[Row]:
    """Each kernel, under the first step that launches it. Decodes come first."""
    backend = TritonBackend(getattr(torch, dtype), replace(GPUS[target], device=META))
    seen: set[str] = set()
    for name, step, has_prompts in _op_steps(backend) if shape == OPS else _model_steps(backend, shape, weight):
        with compile_for(backend.gpu) as launches:
            step()
        for launch in launches:
            if launch.key not in seen:
                seen.add(launch.key)
                yield {
                    "kernel": launch.kernel.removesuffix("_kernel"),
                    "first_in": name,
                    "threads": launch.threads,
                    "registers": launch.registers,
                    "spill_bytes": launch.spill_bytes,
                    "shared_bytes": launch.shared_bytes,
                    "loop_instructions": launch.count() or None,
                    "fault": ", ".join(launch.faults(backend.gpu.shared_bytes, has_prompts)) or None,
                }


def blank_model(backend: TritonBackend, config: dict[str, Any], weight_type: WeightSpec) -> CausalLM:
    """As `--quantization` would load it, if that made this type of weight. GGUF files quantize embeddings too."""
    model = build_model(config_of(config, config["model_type"]))
    bind(model, backend)
    dataflow = Dataflow(model)
    types = {"int4": weight_type, HEAD_METHOD: head_type(weight_type), None: DENSE}
    for linear, method in online_methods(model, "int4").items():
        is_gguf_embedding = isinstance(linear, Embedding) and weight_type in GGUF_TYPES.values()
        own_type = weight_type if is_gguf_embedding else types[method]
        if own_type.kind == "trellis" and not fits_trellis(linear.out_features, linear.in_features):
            own_type = INT4
        weight = blank_weight(sized(own_type, linear.out_features, linear.in_features), backend)
        if linear.has_bias:
            weight = replace(weight, bias=torch.empty(linear.out_features, device=backend.device))
        if isinstance(linear, ExpertsLinear):
            tensors = {name: value for name, value in vars(weight).items() if torch.is_tensor(value)}
            stacks: dict = {name: one.new_empty(linear.num_experts, *one.shape) for name, one in tensors.items()}
            weight = replace(weight, **stacks)
        linear.weights = [(slice(linear.out_features), weight)]
    for module in model.modules():
        for attribute, parameter in list(module.named_parameters(recurse=False)):
            PendingVector(module, attribute, partial(torch.ones, parameter.shape)).load(backend)
    link(model, dataflow)
    return model


def blank_runner(
    backend: TritonBackend, config: dict[str, Any], weight_type: WeightSpec = INT4, max_drafts: int = 0
) -> Runner:
    model, (num_seqs, num_tokens) = blank_model(backend, config, weight_type), DEFAULT_BATCH["cuda"]
    limits = Limits(
        vocab_size=model.config.vocab_size,
        max_model_len=CONTEXT,
        max_num_seqs=num_seqs,
        max_num_batched_tokens=num_tokens,
        block_size=BLOCK_SIZE,
        groups=(CacheGroup(None, NUM_BLOCKS),),
        num_states=NUM_STATES,
        max_drafts=max_drafts,
    )
    cache = KvCache(backend, limits)
    layers = [cache.add_layer(spec, None) for spec in cache_specs(model, "fp8")]
    model.attach(layers, [cache.add_state(spec) for spec in model.state_specs], CONTEXT)
    return Runner([Forward(model, limits, EngineOptions(enforce_eager=True))], cache, limits)
