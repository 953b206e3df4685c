"""The Triton back end. Ops accumulate in float32 in a fixed order, and never wait for the device."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
import triton
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import Batch, CacheSpec, HeadTransform, KernelChoice, LayerCache
from nybble.kernels.triton import attention, embedding, linear, packing, sampling, small_ops
from nybble.kernels.triton.cache import new_cache, rope_write
from nybble.kernels.triton.card import Card, find_card
from nybble.kernels.triton.packing import PackedWeight
from nybble.kernels.weights import Weight, WeightSpec

OLDEST_CAPABILITY = 80  # before it, Triton makes scalar arithmetic of a float16 dot
DETERMINISTIC_TILE_TOKENS = 64  # between decoding and prefill, and tolerable for both


class TritonBackend:
    name = "triton"

    def __init__(self, dtype: torch.dtype, card: Card | None = None, deterministic: bool = False) -> None:
        """`card` stands in for the real one, to interpret or compile another card's paths."""
        self.card = card or find_card()
        self.dtype, self.device, self._deterministic = dtype, self.card.device, deterministic
        if self.card.capability < OLDEST_CAPABILITY:
            raise OptionError(
                f"The triton back end needs an Ampere GPU (sm_{OLDEST_CAPABILITY}) or a newer one, and this "
                f"{self.card.name} is sm_{self.card.capability}. Use --backend reference."
            )
        if triton.knobs.runtime.interpret:
            from nybble.kernels.triton.interpreter import repair_interpreter  # leans on Triton's internals

            repair_interpreter()

    def describe(self) -> str:
        where = "interpreter on the CPU, as" if triton.knobs.runtime.interpret else f"on {self.card.name},"
        return f"Triton {triton.__version__} {where} sm_{self.card.capability}{', deterministic' * self._deterministic}"

    def stepping(self) -> AbstractContextManager[object]:
        # Triton launches on the current device, and each thread has its own.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        layout = packing.choose_layout(spec, self.dtype, self.card)
        if layout.eight_bit_inputs:
            name = f"W8A8 GEMM on {'FP8' if spec.kind == 'fp8' else 'INT8'} tensor cores"
        else:
            name = "GEMM" if spec.kind == "dense" else "fused dequant-GEMM"
            name += ", weight-only" * spec.eight_bit_inputs
        return KernelChoice(f"Triton {name}{', inputs reordered' * layout.reordered}", packing.count_bytes(layout))

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedWeight:
        return packing.pack(weight, bias, self.dtype, self.card)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        return new_cache(spec, num_blocks, block_size, self.device)

    def embed(self, token_ids: Tensor, weight: PackedWeight) -> Tensor:
        return embedding.embed(token_ids, weight, self.dtype)

    def linear(self, x: Tensor, weight: PackedWeight, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), weight.layout.num_rows) if out is None else out
        return linear.linear(x, weight, out, self.card, self._tile_tokens(x))

    def add_norm(self, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return small_ops.add_norm(x, residual, gain, eps, self.dtype)

    def rope_write(self, qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
        return rope_write(qkv, transform, cache, batch, self._tile_tokens(qkv))

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None) -> Tensor:
        if self._deterministic:  # decodes' spans follow the batch, so they take the path of longer chunks
            batch = replace(batch, num_decodes=0)
        return attention.attention(queries, cache, batch, scale, window, self.card)

    gated_silu = staticmethod(small_ops.gated_silu)
    log_sum_exp = staticmethod(sampling.log_sum_exp)
    draw = staticmethod(sampling.draw)

    def _tile_tokens(self, x: Tensor) -> int:
        """The tile decides the order of a sum, so it must not follow the batch if results are not to."""
        return DETERMINISTIC_TILE_TOKENS if self._deterministic else len(x)
