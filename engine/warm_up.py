"""Steps that belong to no request: they write only to the null block, and their results go nowhere."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from nybble.engine import sampler as sampling
from nybble.engine.batches import ZERO, BatchShape
from nybble.engine.block_pool import NULL_BLOCK
from nybble.engine.forward import Forward, RunModel
from nybble.engine.limits import Limits
from nybble.engine.machine import usable_cores
from nybble.engine.plan import ChunkInput
from nybble.engine.runner import Runner
from nybble.engine.sampling_metadata import SamplingMetadata, SamplingShape
from nybble.kernels.backend import GraphBackend

NO_ROWS = SamplingMetadata([], vocab_size=0)


def prepare_kernels(runner: Runner) -> None:
    """Compiles and checks the kernels of every shape of step, so that no request waits for one."""
    backend = runner.model.backend

    def run_every_step() -> None:
        for _ in runner.forward.adapters.each_mode():
            for step in every_step(runner).values():
                step()

    if isinstance(backend, GraphBackend):
        with backend.stepping(), torch.no_grad():
            backend.prepare_kernels(run_every_step, usable_cores())


def every_step(runner: Runner) -> dict[str, Callable[[], object]]:
    """By a name for people. Between them they launch every kernel that a request can, and none is captured."""

    def run_layers(forward: Forward, shape: BatchShape, with_images: RunModel | None = None) -> None:
        forward.load([], shape)
        forward.run_eagerly(shape, with_images)

    def sample(shape: SamplingShape) -> None:
        assert runner.forward.hidden is not None
        runner.sampler.load(NO_ROWS, [], (shape, None))
        runner.sampler.run_eagerly(runner.forward.hidden, shape)

    steps: dict[str, Callable[[], object]] = {}
    for forward, owner in zip(runner.forwards, ("", " of the draft model"), strict=False):
        assert forward.buckets and forward.hidden is not None
        for shape in forward.buckets.all_shapes():
            kind = "decode" if shape.longest_chunk == 1 else "mixed"
            name = f"{kind} {shape.num_tokens}, {shape.longest_decode} deep{owner}"
            steps[name] = partial(run_layers, forward, shape)
            if forward is runner.forward and (two_way := runner.image_encoder and runner.image_encoder.two_way_step):
                steps[f"{name}, two-way"] = partial(run_layers, forward, shape, two_way)
        for power in range(forward.max_head_rows.bit_length()):
            steps[f"head {2**power}{owner}"] = partial(forward.logits, forward.hidden, [0] * 2**power)
    for rows_shape, _ in runner.sampler.shapes():
        if rows_shape.has_top_k and rows_shape.is_adjusted:  # the others launch some of the same kernels
            steps[f"sampler {rows_shape.num_rows}"] = partial(sample, rows_shape)
    return steps | {"block copy": runner.cache.copy_null_blocks}


def capture_graphs(runner: Runner) -> None:
    """All but those of deep decodes, which take as long again and are captured when they first come up."""
    with runner.model.backend.stepping(), torch.no_grad():
        for forward in runner.forwards:
            assert forward.buckets
            for _ in forward.adapters.each_mode():
                _capture_steps(forward, forward.buckets.shapes(is_deep=False))
            forward.graphs.is_warm = True
        for _ in runner.forward.adapters.each_mode():
            _capture_sampling(runner.sampler, runner.sampler.shapes())
        for sampler in runner.samplers[1:]:
            _capture_sampling(sampler, sampler.shapes())
        for sampler in runner.samplers:
            sampler.graphs.is_warm = True


def run_largest_steps(runner: Runner, limits: Limits) -> None:
    """What takes the most memory: a full batch of decodes and prompts, the sampler, and their graphs."""
    context = limits.max_model_len
    sizes = []
    spare = limits.max_num_batched_tokens - limits.max_num_seqs
    for _ in range(limits.max_num_seqs):
        sizes.append(1 + min(spare, context - 1))
        spare -= sizes[-1] - 1
    tables = [array("i", [NULL_BLOCK]) * -(-context // limits.block_size)] * len(limits.groups)
    chunks = [ChunkInput(ZERO * size, 0, tables, 0, NULL_BLOCK) for size in sizes]
    chunks[0].start = context - sizes[0]  # the reference back end gathers all of a chunk's keys
    decodes = [replace(chunk, token_ids=ZERO) for chunk in chunks]
    sampler_of = {sampler.forward: sampler for sampler in runner.samplers}
    with runner.model.backend.stepping(), torch.no_grad():
        for forward in reversed(runner.forwards):
            if forward.buckets:
                # The second runs eagerly at first, which needs room beside the first one's graph.
                _capture_steps(forward, forward.buckets.shapes(is_deep=True)[:2])
            hidden, _ = forward(decodes if forward.only_decodes else chunks)
            if sampler := sampler_of.get(forward):
                largest = sampler.shapes()[:2]
                sampler.load(NO_ROWS, [], largest[0])
                sampler.run(hidden, largest[0])
                if forward.buckets:
                    _capture_sampling(sampler, largest)


def _capture_steps(forward: Forward, shapes: Sequence[BatchShape]) -> None:
    for shape in shapes:
        forward.load([], shape)
        for _ in range(2 if forward.capturer else 1):  # the first run loads the kernels, and the second is captured
            forward.run(shape)


def _capture_sampling(sampler: sampling.Sampler, shapes: Sequence[sampling.Shape]) -> None:
    assert sampler.forward.hidden is not None
    for shape in shapes:
        sampler.load(NO_ROWS, [], shape)
        for _ in range(2):
            sampler.run(sampler.forward.hidden, shape)
