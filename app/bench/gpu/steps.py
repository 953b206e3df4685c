"""A model's real steps, with blank weights and no card: every launch is compiled, and none runs."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch

from nybble.app.bench.gpu.shapes import INT4, ModelShape, sized
from nybble.engine.batches import Run, bucket_of
from nybble.engine.forward import Forward
from nybble.kernels.backend import Sampling
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.card import CARDS
from nybble.kernels.triton.machine_code import Compiled
from nybble.kernels.triton.offline import META, blank_weight, compile_for
from nybble.kernels.triton.tiles import REGIMES
from nybble.kernels.weights import WeightSpec
from nybble.models.config import ModelConfig, read_config
from nybble.models.families.llama import Llama
from nybble.models.loader import Loader
from nybble.models.parameters import Linear, Vector

BLOCK_SIZE, CONTEXT = 16, 8192
NUM_BLOCKS = 2**18  # each tensor passes 2 GiB, where AMD's code changes


class BlankLoader:
    def __init__(self, backend: TritonBackend, shape: ModelShape, weight_type: WeightSpec) -> None:
        self.backend, self._shape, self._type = backend, shape, weight_type

    def vector(self, name: str, size: int) -> Vector:
        vector = Vector(self.backend, size, partial(torch.ones, size))
        vector.load()
        return vector

    def linear(self, name: str, out_features: int, in_features: int, bias: bool) -> Linear:
        return self._blank(name, sized(self._type, out_features, in_features))

    def fused(self, prefix: str, role: str, parts: Mapping[str, int], in_features: int, bias: bool) -> Linear:
        return self.linear(role, sum(parts.values()), in_features, bias)

    def embedding_and_head(self, embedding_name: str, head_name: str, config: ModelConfig) -> tuple[Linear, Linear]:
        embedding = WeightSpec("dense", config.vocab_size, config.hidden_size, 16, config.hidden_size)
        return self._blank(embedding_name, embedding), self._blank(head_name, self._shape.weights["lm_head"])

    def _blank(self, role: str, spec: WeightSpec) -> Linear:
        linear = Linear(self.backend, role, [cast(Any, SimpleNamespace(spec=spec))])
        linear.adopt(blank_weight(spec, self.backend))
        return linear


def blank_forward(backend: TritonBackend, shape: ModelShape, weight_type: WeightSpec = INT4) -> Forward:
    model = Llama(
        cast(Loader, BlankLoader(backend, shape, weight_type)), read_config("llama", shape.config, shape.name)
    )
    model.attach([backend.new_cache(spec, NUM_BLOCKS, BLOCK_SIZE) for spec in model.cache_specs("fp8")], CONTEXT)
    return Forward(model, BLOCK_SIZE, enforce_eager=True)


def compile_steps(target: str, shape: ModelShape, weight_type: WeightSpec, dtype: str) -> dict[str, list[Compiled]]:
    """For each kind of step, the kernels that no step before it has launched. Decode steps come first."""
    backend = TritonBackend(getattr(torch, dtype), replace(CARDS[target], device=META))
    forward, found, seen = blank_forward(backend, replace(shape, num_layers=2), weight_type), {}, set[str]()
    for name, step in _steps(forward):
        with compile_for(backend.card) as launches:
            step()
        found[name] = list({each.key: each for each in launches if each.key not in seen}.values())
        seen.update(each.key for each in launches)
    return found


def _steps(forward: Forward) -> Iterator[tuple[str, Callable[[], object]]]:
    backend = forward.model.backend

    def step(sizes: list[int], contexts: tuple[int, ...]) -> None:
        for context in contexts:
            hidden, _ = forward([Run([0] * size, 0, array("i", [1]) * (context // BLOCK_SIZE), 0) for size in sizes])
        logits = forward.logits(hidden[: min(len(sizes), 128)])
        backend.log_sum_exp(logits)
        backend.draw(
            logits, Sampling(logits.new_empty(len(logits), 4), logits.new_empty(len(logits), dtype=torch.int64))
        )

    for bucket in sorted(set(map(bucket_of, range(1, 257)))):
        yield f"decode {bucket}", partial(step, [1] * bucket, (512, 2048, CONTEXT))
    for num_tokens in REGIMES[2:]:
        yield f"prefill {num_tokens}", partial(step, [1, num_tokens - 1], (CONTEXT,))
    cache = forward.model.layers[0].self_attn.cache
    yield "block copy", partial(backend.copy_blocks, [cache.keys], [cache.keys], [(1, 2)])
