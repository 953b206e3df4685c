"""The types and the bytes of a model's weights, known before any is read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import torch

from nybble.kernels.backend import Backend
from nybble.kernels.weights import WeightSpec
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.online import ONLINE_METHODS, online_methods


@dataclass
class Footprint:
    backend: Backend
    specs: dict[Linear, list[WeightSpec]]  # of every matrix in each. A tied embedding is left to the head
    vector_bytes: int  # of the norm weights and their like
    adapter_bytes: int = 0  # of the slots for LoRA

    @property
    def projections(self) -> list[Linear]:
        """All but the embeddings and the head."""
        return [linear for linear in self.specs if not isinstance(linear, Embedding | LMHead)]

    @property
    def num_bytes(self) -> int:
        return self.vector_bytes + self.adapter_bytes + self.bytes_of(self.specs)

    @property
    def multiplied_bytes(self) -> int:
        """What a step reads whole: all but the embeddings and adapters."""
        return self.vector_bytes + self.bytes_of(linear for linear in self.specs if not isinstance(linear, Embedding))

    @property
    def num_weights(self) -> int:
        return self.weights_of(self.specs)

    @property
    def bits(self) -> float:
        """Of a code, as the mean over the quantized projections, or over all if none is. Scales do not count."""
        specs = [spec for linear in self.projections for spec in self.specs[linear]]
        specs = [spec for spec in specs if spec.kind != "dense"] or specs
        return fmean([spec.bits for spec in specs], [spec.out_features * spec.in_features for spec in specs])

    def bytes_of(self, linears: Iterable[Linear]) -> int:
        counts = Counter((spec, linear.has_bias) for linear in linears for spec in self.specs[linear])
        return sum(
            count * (self.backend.choose_kernel(spec).num_bytes + (4 * spec.out_features if has_bias else 0))
            for (spec, has_bias), count in counts.items()
        )

    def weights_of(self, linears: Iterable[Linear]) -> int:
        return sum(spec.out_features * spec.in_features for linear in linears for spec in self.specs[linear])

    def cache_dtype(self, asked: str) -> str:
        """`auto` is a type for the KV cache that adds little to the error of the weights."""
        if asked != "auto":
            return asked
        specs = [spec for linear in self.projections for spec in self.specs[linear]]
        types = {(spec.kind, spec.bits) for spec in specs if spec.kind != "dense"}
        if not types or self.backend.needs_float_cache:
            return "bfloat16" if self.backend.dtype == torch.bfloat16 else "float16"
        # Only GGUF has these. With fp8, its perplexity is over 1% above llama.cpp's, whose cache has 16 bits.
        is_gguf = any(spec.scale_bits or spec.zero_point != "stored" for spec in specs)
        return "int8" if is_gguf or types == {("integer", 8)} else "fp8"


def vector_bytes(model: CausalLM) -> int:
    """Before loading, which replaces the parameters."""
    return sum(4 * parameter.numel() for parameter in model.parameters())


def footprint_of_config(model: CausalLM, backend: Backend, quantization: str | None) -> Footprint:
    """What an unquantized 16-bit checkpoint of the model would take."""
    specs = {}
    for linear, method in online_methods(model, quantization).items():
        width, sizes = linear.in_features, [size for _, size in linear.parts] or [linear.out_features]
        if isinstance(linear, ExpertsLinear):
            sizes *= linear.num_experts
        specs[linear] = [
            ONLINE_METHODS[method].spec(size, width) if method else WeightSpec("dense", size, width, 16, width)
            for size in sizes
        ]
    if model.config.tied_head:
        del specs[model.model.embed_tokens]
    return Footprint(backend, specs, vector_bytes(model))
