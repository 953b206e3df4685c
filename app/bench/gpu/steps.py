"""A model's real steps, with blank weights and no card: every launch is compiled, and none runs."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from nybble.app.bench.gpu.shapes import INT4, INT8, WEIGHT_TYPES, sized
from nybble.engine.batches import Run, bucket_of
from nybble.engine.forward import Forward
from nybble.kernels.backend import Sampling
from nybble.kernels.memory import allocate_state
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.card import CARDS
from nybble.kernels.triton.machine_code import Compiled
from nybble.kernels.triton.offline import META, blank_weight, compile_for
from nybble.kernels.triton.tiles import REGIMES
from nybble.kernels.weights import WeightSpec
from nybble.models.attention import Attention
from nybble.models.config import ModelConfig, read_config
from nybble.models.families import FAMILIES
from nybble.models.loader import Loader, Parts
from nybble.models.parameters import Linear, Vector

BLOCK_SIZE, CONTEXT = 16, 8192
DENSE = WEIGHT_TYPES["dense"]
NUM_BLOCKS, NUM_STATES = 2**18, 2**11  # each tensor passes 2 GiB, where AMD's code changes


class BlankLoader:
    """Stands where a `Loader` does, with no checkpoint behind it."""

    checkpoint = SimpleNamespace(store=SimpleNamespace(tensors={}))

    def __init__(self, backend: TritonBackend, weight_type: WeightSpec) -> None:
        self.backend, self._type = backend, weight_type

    def find(self, names: Sequence[str], inner: str = "") -> str:
        return names[0]

    def has(self, name: str) -> bool:
        return False

    def constant(self, size: int, value: float) -> Vector:
        return self.tensor("", (size,))

    def vector(self, name: str, size: int, offset: float = 0.0) -> Vector:
        return self.tensor(name, (size,))

    def tensor(
        self, name: str, shape: tuple[int, ...], convert: Callable[[Tensor], Tensor] = Tensor.contiguous
    ) -> Vector:
        vector = Vector(self.backend, math.prod(shape), lambda: convert(torch.ones(shape)))
        vector.load()
        return vector

    def linear(self, name: str, out_features: int, in_features: int, bias: bool, converts: bool = True) -> Linear:
        return self._blank(sized(self._type if converts else DENSE, out_features, in_features), bias)

    def fused(
        self, prefix: str, role: str, parts: Parts, in_features: int, bias: bool, converts: bool = True
    ) -> Linear:
        return self.linear(role, sum(size for _, size in parts), in_features, bias, converts)

    def experts(self, names: Sequence[object], parts: Parts, in_features: int, bias: bool, *_: object) -> object:
        spec = replace(sized(self._type, sum(size for _, size in parts), in_features), eight_bit_inputs=False)
        one = self._blank(spec, bias).whole
        stacks = {
            name: each.new_empty(len(names), *each.shape) for name, each in vars(one).items() if torch.is_tensor(each)
        }
        return SimpleNamespace(packed=(replace(one, **stacks),))

    def embedding(self, name: str, num_rows: int, width: int, converts: bool = False) -> Linear:
        return self._blank(sized(INT8 if converts else DENSE, num_rows, width))

    def embedding_and_head(self, embedding_name: str, head_name: str, config: ModelConfig) -> tuple[Linear, Linear]:
        sizes = config.vocab_size, config.hidden_size
        return self._blank(sized(DENSE, *sizes)), self._blank(sized(INT8, *sizes))

    def _blank(self, spec: WeightSpec, has_bias: bool = False) -> Linear:
        linear = Linear(self.backend, "", [cast(Any, SimpleNamespace(spec=spec))])
        bias = torch.empty(spec.out_features, device=self.backend.device) if has_bias else None
        linear.adopt(replace(blank_weight(spec, self.backend), bias=bias))
        return linear


def blank_forward(backend: TritonBackend, config: dict[str, Any], weight_type: WeightSpec = INT4) -> Forward:
    family = config["model_type"]
    model = FAMILIES[family](cast(Loader, BlankLoader(backend, weight_type)), read_config(family, config, family))
    caches = [backend.new_cache(spec, NUM_BLOCKS, BLOCK_SIZE) for spec in model.cache_specs("fp8")]
    model.attach(
        caches, CONTEXT, states=[allocate_state(spec, NUM_STATES, backend.device) for spec in model.state_specs]
    )
    return Forward(model, BLOCK_SIZE, enforce_eager=True)


def compile_steps(
    target: str, config: dict[str, Any], weight_type: WeightSpec, dtype: str
) -> dict[str, list[Compiled]]:
    """For each kind of step, the kernels that no step before it has launched. Decode steps come first."""
    backend = TritonBackend(getattr(torch, dtype), replace(CARDS[target], device=META))
    forward, found, seen = blank_forward(backend, config | {"num_hidden_layers": 2}, weight_type), {}, set[str]()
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
            hidden, _ = forward([Run([0] * size, 0, [array("i", [1]) * (context // BLOCK_SIZE)]) for size in sizes])
        logits = forward.logits(hidden[: min(len(sizes), 128)])
        backend.log_sum_exp(logits)
        backend.draw(
            logits, Sampling(logits.new_empty(len(logits), 4), logits.new_empty(len(logits), dtype=torch.int64))
        )

    for bucket in sorted(set(map(bucket_of, range(1, 257)))):
        yield f"decode {bucket}", partial(step, [1] * bucket, (512, 2048, CONTEXT))
    for num_tokens in REGIMES[2:]:
        yield f"prefill {num_tokens}", partial(step, [1, num_tokens - 1], (CONTEXT,))
    cache = cast(Attention, forward.model.layers[-1].self_attn).cache
    yield "block copy", partial(backend.copy_blocks, [cache.keys], [cache.keys], [(1, 2)])
