"""The Triton back end. Ops accumulate in float32 in a fixed order, and never wait for the device."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch
import triton
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import (
    Batch,
    CacheSpec,
    Graph,
    HeadTransform,
    Intermediate,
    KernelChoice,
    LatentTransform,
    LayerCache,
)
from nybble.kernels.memory import allocate, allocate_pinned, copy_rows
from nybble.kernels.operands import Activation, DeltaRule, LayerState, Lora, Mamba, Norm, PackedExperts, Routing
from nybble.kernels.triton import (
    adjusting,
    attention,
    block_copy,
    delta_net,
    embedding,
    fallbacks,
    linear,
    mamba,
    moe,
    packing,
    sampling,
    small_ops,
)
from nybble.kernels.triton.attention_backends import ATTENTION_BACKENDS
from nybble.kernels.triton.cache import latent_write, new_cache, rope_write, spread_latents
from nybble.kernels.triton.chunks import Route
from nybble.kernels.triton.device import Gpu, Isa, find_gpu
from nybble.kernels.triton.dry_run import dry_run
from nybble.kernels.triton.fusion import GemmInput, input_format_of, prepare_input
from nybble.kernels.triton.graphs import GpuGraphs
from nybble.kernels.triton.lora import add_lora
from nybble.kernels.triton.packing import TritonLayout, TritonWeight
from nybble.kernels.triton.recurrent import convolve
from nybble.kernels.triton.routing import route
from nybble.kernels.triton.stacked_linear import linear_heads
from nybble.kernels.triton.tiles import PLAIN_TILE, LinearTile, crossings_of, experts_tile, linear_tile, regime_of
from nybble.kernels.triton.tuned import LONG_CHUNK_KEY, GpuTuning, read_tuning, record_path, tile_key, weight_key
from nybble.kernels.triton.unpacked_linear import unpacked_linear
from nybble.kernels.triton.verification import Verification
from nybble.kernels.weights import Weight, WeightSpec

DETERMINISTIC_TILE_TOKENS = 64  # between decoding and prefill, and tolerable for both
WORKSPACE_BYTES = 2**27  # Llama-3.1-8B's down projection in 16 bits, or one layer's keys and values of 32,768 tokens


class TritonBackend:
    name = "triton"

    def __init__(
        self, dtype: torch.dtype, gpu: Gpu | None = None, deterministic: bool = False, attention_backend: str = "triton"
    ) -> None:
        """`gpu` stands in for the real one, to interpret or compile another GPU's paths."""
        self.gpu = gpu or find_gpu()
        self.gpu.check()
        self.dtype, self.device, self._deterministic = dtype, self.gpu.device, deterministic
        self.is_interpreted = triton.knobs.runtime.interpret
        self.tuning, self.fallbacks = GpuTuning(), fallbacks.Fallbacks()
        if self.device.type == "cuda":
            self.tuning = read_tuning(record_path("tiles", self.gpu, dtype))
            # Otherwise the vendor's GEMM may add up its splits in 16 bits.
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if self.is_interpreted:
            from nybble.kernels.triton.interpreter import repair_interpreter  # leans on Triton's internals

            repair_interpreter()
        self._external_attention = None
        if attention_backend in ATTENTION_BACKENDS:
            if deterministic:
                problem = "cannot be --deterministic: its sums follow the batch."
                raise OptionError(f"--attention-backend {attention_backend} {problem}")
            self._external_attention = ATTENTION_BACKENDS[attention_backend](dtype, self.gpu)
        self.can_capture = not self._external_attention or self._external_attention.can_be_captured
        self.needs_float_cache = self._external_attention is not None
        self._is_dry = False
        self._cuts: list[Callable[[Callable[[], None]], None]] = []  # during a capture, what cuts its graph

    def describe(self) -> str:
        where = "interpreter on the CPU, as" if self.is_interpreted else f"on {self.gpu.name},"
        notes = {
            "deterministic": self._deterministic,
            "tuned tiles": self.tuning.tiles,
            "estimated crossings": not self.tuning.crossings,
            f"attention by {self._external_attention and self._external_attention.name}": self._external_attention,
            "no graphs": not self.can_capture,
        }
        return ", ".join([f"Triton {triton.__version__} {where} {self.gpu.target}", *filter(notes.get, notes)])

    def stepping(self) -> AbstractContextManager[object]:
        # Triton launches on the current device, and each thread has its own.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def prepare_kernels(self, steps: Callable[[], object], num_threads: int) -> None:
        def dry_steps() -> None:
            self._is_dry = True
            try:
                steps()
            finally:
                self._is_dry = False

        if self.is_interpreted or self.device.type == "cuda":
            self._verification.run(dry_steps, num_threads)
        else:  # under the stand-in driver, nothing runs that could be checked
            with dry_run(num_threads):
                dry_steps()

    def capture(self, step: Callable[[], Tensor]) -> Graph:
        if self.is_interpreted:
            from nybble.kernels.triton.interpreter import LaunchList

            return LaunchList(step, self._cuts)
        return self._graphs.capture(step, self._cuts)

    def between_graphs(self, work: Callable[[], None]) -> None:
        if self._cuts:
            self._cuts[-1](work)
        else:
            work()

    @cached_property
    def _graphs(self) -> GpuGraphs:
        return GpuGraphs(self.device)

    @cached_property
    def _verification(self) -> Verification:
        return Verification(self)

    @cached_property
    def _workspace(self) -> Tensor:
        """For one op at a time."""
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        layout = packing.choose_layout(spec, self.dtype, self.gpu)
        if layout.eight_bit_inputs:
            name = f"W8A8 GEMM on {'FP8' if spec.kind == 'fp8' else 'INT8'} tensor cores"
        elif spec.kind == "dense":
            name = "GEMM"
        else:
            name = "fused dequant-GEMM, weight-only" if spec.eight_bit_inputs else "fused dequant-GEMM"
        if spec.kind == "trellis":
            name += ", inputs and outputs rotated"
        if layout.reordered:
            name += ", inputs reordered"
        return KernelChoice(f"Triton {name}", packing.count_bytes(layout), layout.eight_bit_inputs)

    def choose_tile(self, layout: TritonLayout, num_tokens: int, input_bytes: int) -> LinearTile:
        num_tokens = self._tile_tokens(num_tokens)
        tuned = self.tuning.tiles and self.tuning.tiles.get(tile_key(layout, num_tokens, input_bytes))
        return tuned or linear_tile(layout, num_tokens, input_bytes, self.gpu)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> TritonWeight:
        return packing.pack(weight, bias, self.dtype, self.gpu)

    def pack_experts(
        self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Tensor | None]]
    ) -> TritonWeight:
        return packing.pack_experts(experts, count, self.dtype, self.gpu)

    def experts_layout(self, stack: TritonWeight) -> Hashable:
        return stack.layout, stack.words.dtype, stack.bias is None

    def new_experts(self, like: TritonWeight, count: int, on_host: bool) -> TritonWeight:
        empty = partial(allocate_pinned if on_host else allocate, device=self.device)
        stacks: dict = {name: empty((count, *part.shape[1:]), part.dtype) for name, part in like.tensors.items()}
        return replace(like, **stacks)

    def copy_experts(self, source: TritonWeight, target: TritonWeight, pairs: Sequence[tuple[int, int]]) -> None:
        copy_rows([*source.tensors.values()], [*target.tensors.values()], pairs)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        if self._external_attention:
            return self._external_attention.new_cache(spec, num_blocks, block_size)
        return new_cache(spec, num_blocks, block_size, self.device)

    def copy_blocks(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]
    ) -> None:
        block_copy.copy_blocks(sources, targets, pairs, self.device)

    def embed(self, token_ids: Tensor, weight: TritonWeight) -> Tensor:
        return embedding.embed(token_ids, weight, self.dtype)

    def linear(self, x: Tensor, weight: TritonWeight, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), weight.layout.num_rows) if out is None else out
        return self._multiply(x, weight, out) if len(x) else out

    def project(self, x: Tensor | GemmInput, weight: TritonWeight) -> Tensor:
        return self._multiply(x, weight, None)

    def add(self, x: Tensor, y: Tensor | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return small_ops.add(x, y, x_scale, y_scale, self.dtype, self._isa("add"))

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, next_weight: TritonWeight | None = None
    ) -> tuple[Intermediate, Tensor]:
        return small_ops.add_norm(x, residual, norm, input_format_of(next_weight), self.dtype, self._isa("add_norm"))

    def rope_write(self, qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
        tile_tokens = self._tile_tokens(qkv.shape[-2])
        return rope_write(qkv, transform, cache, batch, tile_tokens, self.dtype, self._isa("rope_write"))

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        window: int | None,
        next_weight: TritonWeight | None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Intermediate:
        if self._external_attention and sinks is not None:
            name = self._external_attention.name
            raise OptionError(f"--attention-backend {name} cannot run attention sinks here. Leave it out.")
        # Neither package takes `visible_ends`, and our kernel reads the same blocks.
        if self._external_attention and batch.visible_ends is None:
            if self._is_dry:
                return queries.flatten(1)
            return self._external_attention.attention(queries, cache, batch, scale, window, soft_cap)
        is_decoding = batch.longest_chunk == 1
        scope = "attention in decode steps" if is_decoding else "attention in steps with prompts"
        fallback = self.fallbacks.of(scope)
        paths = self._paged_route(fallback)
        long_chunk = self.tuning.crossings.get(LONG_CHUNK_KEY) or crossings_of(self.gpu).long_chunk
        if batch.longest_chunk >= long_chunk and not (is_decoding or self._deterministic or fallback):
            paths = Route(True, long_chunk, self._workspace, self.gpu.shared_bytes)
        isa, input_format = self._isa(scope), input_format_of(next_weight)
        return attention.attention(queries, cache, batch, scale, window, isa, paths, input_format, sinks, soft_cap)

    def latent_write(
        self, queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, batch: Batch
    ) -> Tensor:
        return latent_write(queries, kv, transform, cache, batch, self.dtype, self._isa("latent_write"))

    def linear_heads(self, x: Tensor, weights: TritonWeight) -> Tensor:
        tile = experts_tile(weights.layout, self._tile_tokens(len(x)), x.itemsize, self.gpu)
        return linear_heads(x, weights, tile, self._isa("linear_heads"))

    def latent_attention(
        self, queries: Tensor, rope_queries: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> Tensor:
        scope = "latent_attention in " + ("decode steps" if batch.longest_chunk == 1 else "steps with prompts")
        isa, paths = self._isa(scope), self._paged_route(self.fallbacks.of(scope))
        queries, rope_queries = spread_latents(queries.contiguous(), cache, isa), rope_queries.contiguous()
        attended = attention.attention(queries, cache, batch, scale, None, isa, paths, rope_queries=rope_queries)
        assert isinstance(attended, Tensor)
        return spread_latents(attended.view(queries.shape), cache, isa)

    def activate(
        self,
        gate: Tensor,
        up: Tensor | None,
        activation: Activation,
        next_weight: TritonWeight | None = None,
        in_place: bool = False,
    ) -> Intermediate:
        isa = self._isa("activate")
        return small_ops.activate(gate, up, activation, input_format_of(next_weight), in_place, self.dtype, isa)

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(scores, routing, self._isa("route"))

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        tokens_per_expert = self._tile_tokens(len(x)) * chosen.shape[1] / moe.count_experts(experts)
        tile_of = partial(experts_tile, tokens_per_expert=tokens_per_expert, input_bytes=x.itemsize, gpu=self.gpu)
        return moe.moe(x, chosen, shares, experts, tile_of, self._isa("moe"))

    def delta_net(
        self, qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        may_chunk, isa = self._may_chunk("delta_net"), self._isa("delta_net")
        return delta_net.delta_net(qkv, strengths, decays, rule, state, batch, may_chunk, self.dtype, isa)

    def mamba(self, xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Tensor:
        return mamba.mamba(xbc, steps, rule, state, batch, self._may_chunk("mamba"), self.dtype, self._isa("mamba"))

    def short_conv(self, x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Tensor:
        return convolve(x, conv, bias, state, batch, self.dtype, self._isa("short_conv"))

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, slots: Tensor) -> Tensor:
        return add_lora(y, x, lora, slots, self._tile_tokens(len(x)), self._isa("add_lora")) if len(x) else y

    log_sum_exp = staticmethod(sampling.log_sum_exp)
    adjust = staticmethod(adjusting.adjust)
    sample = staticmethod(sampling.sample)

    def _multiply(self, x: Tensor | GemmInput, weight: TritonWeight, out: Tensor | None) -> Tensor:
        inputs = x if isinstance(x, GemmInput) else prepare_input(x, input_format_of(weight))
        layout = weight.layout
        num_tokens, input_bytes = len(inputs.values), inputs.values.itemsize
        scope = f"linear in steps of about {regime_of(self._tile_tokens(num_tokens))} tokens"
        fallback, isa = self.fallbacks.of(scope), self._isa(scope)
        is_16_bit = input_bytes == 2 and (out is None or out.dtype == self.dtype)
        if is_16_bit and self._unpacks(layout, num_tokens, fallback):
            out = inputs.values.new_empty(num_tokens, layout.num_rows) if out is None else out
            return unpacked_linear(inputs.values, weight, out, self._workspace, isa)
        if fallback is None:
            tile = self.choose_tile(layout, num_tokens, input_bytes)
        elif fallback == fallbacks.SHIPPED_TILE:
            tile = linear_tile(layout, self._tile_tokens(num_tokens), input_bytes, self.gpu)
        else:
            tile = PLAIN_TILE
        return linear.linear(inputs, weight, out, tile, self.dtype, isa)

    def _unpacks(self, layout: TritonLayout, num_tokens: int, fallback: str | None) -> bool:
        if self._deterministic:  # the vendor's sums follow the batch
            return False
        if fallback:
            return fallback == fallbacks.VENDOR_GEMM
        tuned = self.tuning.crossings and self.tuning.crossings.get(weight_key(layout))
        if tuned:
            return num_tokens >= tuned
        # A dense weight has nothing to unpack, and a W8A8 one is faster on the 8-bit tensor cores.
        gains = layout.kind != "dense" and not layout.eight_bit_inputs
        return gains and num_tokens >= crossings_of(self.gpu).unpacked_gemm

    def _paged_route(self, fallback: str | None) -> Route:
        """Decodes' spans follow the batch, so to be deterministic they take the path of longer chunks."""
        has_decode_kernel = not (self._deterministic or fallback == fallbacks.PREFILL_KERNEL)
        return Route(has_decode_kernel, shared_bytes=self.gpu.shared_bytes)

    def _may_chunk(self, op: str) -> bool:
        """A chunked recurrence's sums follow where a prompt was cut."""
        return not (self._deterministic or self.fallbacks.of(op) == fallbacks.RECURRENT)

    def _isa(self, scope: str) -> Isa:
        if self.fallbacks.of(scope) in (None, fallbacks.SHIPPED_TILE, fallbacks.PAGED):
            return self.gpu.isa
        return self.gpu.isa._replace(chained=False, pipelined=False)

    def _tile_tokens(self, num_tokens: int) -> int:
        """The tile decides the order of a sum, so it must not follow the batch if results are not to."""
        return DETERMINISTIC_TILE_TOKENS if self._deterministic else num_tokens
