"""The Triton back end. Ops accumulate in float32 in a fixed order, and never wait for the device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
import triton
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import Batch, CacheSpec, Handoff, HeadTransform, KernelChoice, LayerCache, Recording
from nybble.kernels.operands import Activation, DeltaRule, Experts, LayerState, Norm
from nybble.kernels.triton import (
    attention,
    block_copy,
    delta_net,
    embedding,
    linear,
    mixture,
    packing,
    sampling,
    small_ops,
)
from nybble.kernels.triton.cache import new_cache, rope_write
from nybble.kernels.triton.card import Card, find_card
from nybble.kernels.triton.graphs import Graphs
from nybble.kernels.triton.handoff import Inputs, convert, form_for
from nybble.kernels.triton.packing import Layout, PackedWeight
from nybble.kernels.triton.providers import PROVIDERS, zeroed
from nybble.kernels.triton.tiles import LinearTile, experts_tile, linear_tile
from nybble.kernels.triton.tuned import read_tiles, tile_key, tiles_path
from nybble.kernels.weights import Weight, WeightSpec

DETERMINISTIC_TILE_TOKENS = 64  # between decoding and prefill, and tolerable for both


class TritonBackend:
    name = "triton"
    most_recorded_tokens = 512  # a larger step keeps the card busy for as long as Python takes to launch it
    most_recordings = 96
    pads_steps = True

    def __init__(
        self, dtype: torch.dtype, card: Card | None = None, deterministic: bool = False, provider: str = "triton"
    ) -> None:
        """`card` stands in for the real one, to interpret or compile another card's paths."""
        self.card = card or find_card()
        self.card.check()
        self.dtype, self.device, self._deterministic = dtype, self.card.device, deterministic
        self._isa, self._is_interpreted = self.card.isa, triton.knobs.runtime.interpret
        self.tuned_tiles = read_tiles(tiles_path(self.card, dtype)) if self.device.type == "cuda" else {}
        if self._is_interpreted:
            from nybble.kernels.triton.interpreter import repair_interpreter  # leans on Triton's internals

            repair_interpreter()
        if deterministic and provider in PROVIDERS:
            raise OptionError(f"--attention-backend {provider} cannot be --deterministic: its sums follow the batch.")
        self._provider = PROVIDERS[provider](dtype, self.card) if provider in PROVIDERS else None
        if self._provider and not self._provider.can_be_captured:
            self.most_recorded_tokens = 0

    def describe(self) -> str:
        where = "interpreter on the CPU, as" if self._is_interpreted else f"on {self.card.name},"
        notes = ["deterministic"] * self._deterministic + ["tuned tiles"] * bool(self.tuned_tiles)
        if self._provider:
            notes += [f"attention by {self._provider.name}"] + ["no graphs"] * (not self._provider.can_be_captured)
        return ", ".join([f"Triton {triton.__version__} {where} {self.card.target}", *notes])

    def stepping(self) -> AbstractContextManager[object]:
        # Triton launches on the current device, and each thread has its own.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def record(self, step: Callable[[], Tensor]) -> Recording:
        if self._is_interpreted:
            from nybble.kernels.triton.interpreter import LaunchList

            return LaunchList(step)
        return self._graphs.capture(step)

    @cached_property
    def _graphs(self) -> Graphs:
        return Graphs(self.device)

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        layout = packing.choose_layout(spec, self.dtype, self.card)
        if layout.eight_bit_inputs:
            name = f"W8A8 GEMM on {'FP8' if spec.kind == 'fp8' else 'INT8'} tensor cores"
        else:
            name = "GEMM" if spec.kind == "dense" else "fused dequant-GEMM"
            name += ", weight-only" * spec.eight_bit_inputs
        return KernelChoice(f"Triton {name}{', inputs reordered' * layout.reordered}", packing.count_bytes(layout))

    def choose_tile(self, layout: Layout, num_tokens: int, input_bytes: int) -> LinearTile:
        num_tokens = self._tile_tokens(num_tokens)
        tuned = self.tuned_tiles and self.tuned_tiles.get(tile_key(layout, num_tokens, input_bytes))
        return tuned or linear_tile(layout, num_tokens, input_bytes, self.card)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedWeight:
        return packing.pack(weight, bias, self.dtype, self.card)

    def pack_experts(
        self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Tensor | None]]
    ) -> PackedWeight:
        return packing.pack_experts(experts, count, self.dtype, self.card)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        if not self._provider:
            return new_cache(spec, num_blocks, block_size, self.device)
        self._provider.check_cache(spec, block_size)
        return zeroed(new_cache(spec, num_blocks, block_size, self.device))

    def copy_blocks(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]
    ) -> None:
        block_copy.copy_blocks(sources, targets, pairs, self.device)

    def embed(self, token_ids: Tensor, weight: PackedWeight) -> Tensor:
        return embedding.embed(token_ids, weight, self.dtype)

    def linear(self, x: Tensor, weight: PackedWeight, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), weight.layout.num_rows) if out is None else out
        return self._multiply(x, weight, out) if len(x) else out

    def project(self, x: Tensor | Inputs, weight: PackedWeight) -> Tensor:
        return self._multiply(x, weight, None)

    def add(self, x: Tensor, y: Tensor | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return small_ops.add(x, y, x_scale, y_scale, self.dtype, self._isa)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, for_weight: PackedWeight | None = None
    ) -> tuple[Handoff, Tensor]:
        return small_ops.add_norm(x, residual, norm, form_for(for_weight), self.dtype, self._isa)

    def rope_write(self, qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
        return rope_write(qkv, transform, cache, batch, self._tile_tokens(qkv.shape[-2]), self.dtype, self._isa)

    def attention(
        self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None,
        for_weight: PackedWeight | None = None, sinks: Tensor | None = None,
    ) -> Handoff:  # fmt: skip
        if self._provider:
            if sinks is not None:
                raise OptionError(
                    f"--attention-backend {self._provider.name} cannot run attention sinks here. Leave it out."
                )
            return self._provider.attention(queries, cache, batch, scale, window)
        if self._deterministic:  # decodes' spans follow the batch, so they take the path of longer chunks
            batch = replace(batch, num_decodes=0)
        return attention.attention(queries, cache, batch, scale, window, self._isa, form_for(for_weight), sinks)

    def activate(
        self, gate: Tensor, up: Tensor | None, activation: Activation, for_weight: PackedWeight | None = None,
        in_place: bool = False,
    ) -> Handoff:  # fmt: skip
        return small_ops.activate(gate, up, activation, form_for(for_weight), in_place, self.dtype, self._isa)

    def mixture(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        each = self._tile_tokens(len(x)) * experts.top_k / scores.shape[1]
        return mixture.mixture(
            x, scores, experts, lambda layout: experts_tile(layout, each, x.itemsize, self.card), self._isa
        )

    def delta_net(
        self, qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        may_chunk = not self._deterministic  # its sums follow where a prompt was cut
        return delta_net.delta_net(qkv, strengths, decays, rule, state, batch, may_chunk, self.dtype, self._isa)

    log_sum_exp = staticmethod(sampling.log_sum_exp)
    draw = staticmethod(sampling.draw)

    def _multiply(self, x: Tensor | Inputs, weight: PackedWeight, out: Tensor | None) -> Tensor:
        inputs = x if isinstance(x, Inputs) else convert(x, form_for(weight))
        tile = self.choose_tile(weight.layout, len(inputs.values), inputs.values.itemsize)
        return linear.linear(inputs, weight, out, tile, self.dtype, self._isa)

    def _tile_tokens(self, num_tokens: int) -> int:
        """The tile decides the order of a sum, so it must not follow the batch if results are not to."""
        return DETERMINISTIC_TILE_TOKENS if self._deterministic else num_tokens
