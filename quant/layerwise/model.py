"""A checkpoint's model with no weights in memory but those of the layer that is asked for."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.weights import IntegerWeight
from nybble.quant.checkpoint.checkpoint import Checkpoint
from nybble.quant.convert import ConvertedWeight, balance_columns
from nybble.quant.formats.base import FLOATS
from nybble.quant.layerwise.layer import Layer, split_layer
from nybble.quant.layerwise.stream import Stream

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
VOCABULARY_SLICE_ELEMENTS = 2**22


def matmul_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: about four times as fast, with errors far below a 4-bit step."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class LayeredModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        device: torch.device,
        dtype: torch.dtype,
        conversion: str | None = None,
    ) -> None:
        """`config` is transformers' own, `dtype` that of the matmuls, and `conversion` the engine's --quantization."""
        from transformers import AutoModelForCausalLM

        self.checkpoint, self.config, self.device, self.dtype = checkpoint, copy.deepcopy(config), device, dtype
        self._open = partial(ConvertedWeight, name=conversion, threads=1) if conversion else checkpoint.open_weight
        self.config.pad_token_id = None  # nothing is padded, and torch asserts on one that is outside the vocabulary
        with torch.device("meta"):
            self._body = AutoModelForCausalLM.from_config(self.config, attn_implementation="sdpa").model.eval()
        self._rotary = type(self._body.rotary_emb)(config=self.config).to(device)
        self.num_layers = len(self._body.layers)

    @property
    def embedding_name(self) -> str:
        """In the checkpoint, where a tied pair may be stored under either name."""
        return EMBEDDING if self._is_stored(EMBEDDING) else HEAD

    @property
    def head_name(self) -> str:
        return HEAD if self._is_stored(HEAD) else EMBEDDING

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.checkpoint.store.claim("model.norm.weight", FLOATS).dtype

    def body_parameter_names(self) -> list[str]:
        """All but the embedding and the head."""
        return [name for name, _ in self._body.named_parameters("model") if not name.startswith(EMBEDDING)]

    def check_dropped_biases(self) -> None:
        """Some tools save zeros for a bias that a layer does not have. Other values mean that the config is wrong."""
        store, kept = self.checkpoint.store, set(self.body_parameter_names())
        for name, stored in store.tensors.items():
            if name.endswith(".bias") and name not in kept and stored.read().any():
                raise store.contradiction(stored, "is not all 0, though config.json gives this layer no bias")

    def outline(self, index: int) -> Layer:
        """The layer's names and shapes, on the meta device."""
        return self._layer(index, self._body.layers[index], {})

    def layer(self, index: int) -> Layer:
        """A quantized checkpoint's layer computes as its format says, with rounded inputs where it has them."""
        prefix, dtypes, outline = f"model.layers.{index}", {}, self.outline(index)
        module, opened = copy.deepcopy(self._body.layers[index]), {}
        sizes: dict[str, Callable[[], Tensor] | None] = {}
        for stage in outline.stages:
            for name, linear in stage.linears.items():
                opened[name] = self._open(self.checkpoint.module(name, *linear.weight.shape))
            if stage is not outline.attention.last:  # as the engine's layers do
                sizes |= dict.fromkeys(stage.linears, balance_columns([opened[name] for name in stage.linears]))
        for name, child in module.named_modules(prefix=prefix):
            for key, parameter in list(child.named_parameters(recurse=False)):
                if isinstance(child, nn.Linear) and key == "weight":
                    weight = opened[name].read()
                    if isinstance(weight, IntegerWeight) and weight.eight_bit_inputs:
                        child.register_forward_pre_hook(_round_inputs)
                    values = weight.dequantize() * size() if (size := sizes.get(name)) else weight.dequantize()
                else:
                    values = self.checkpoint.store.claim(f"{name}.{key}", FLOATS, tuple(parameter.shape)).read()
                    dtypes[f"{name}.{key}"] = values.dtype
                setattr(child, key, nn.Parameter(self._finite(f"{name}.{key}", values), requires_grad=False))
        return self._layer(index, module, dtypes)

    def final_norm(self) -> nn.Module:
        norm = copy.deepcopy(self._body.norm)
        gain = self.checkpoint.store.claim("model.norm.weight", FLOATS).read()
        norm.weight = nn.Parameter(self._finite("model.norm.weight", gain), requires_grad=False)
        return norm

    def embed(self, batches: Sequence[Tensor]) -> Stream:
        used, places = torch.cat([batch.flatten() for batch in batches]).unique(return_inverse=True)
        table = torch.empty(len(used), self.config.hidden_size)
        for rows, values in self.vocabulary_slices(self.embedding_name):
            inside = (used >= rows.start) & (used < rows.stop)
            table[inside] = values[(used[inside] - rows.start).to(self.device)].cpu()
        parts = places.split([batch.numel() for batch in batches])
        return Stream([table[part.view_as(batch)] for part, batch in zip(parts, batches, strict=True)], self.device)

    def head(self, dtype: torch.dtype) -> Tensor:
        head = torch.empty(self.config.vocab_size, self.config.hidden_size, dtype=dtype, device=self.device)
        for rows, values in self.vocabulary_slices(self.head_name):
            head[rows] = values
        return head

    def vocabulary_slices(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """The embedding or the head in float32, a few rows at a time."""
        num_rows, width = self.config.vocab_size, self.config.hidden_size
        module, step = self.checkpoint.module(name, num_rows, width), max(VOCABULARY_SLICE_ELEMENTS // width, 1)
        stored = self.checkpoint.open_weight(module)
        whole = None if stored.spec.kind == "dense" else stored.read()
        for rows in (slice(start, min(start + step, num_rows)) for start in range(0, num_rows, step)):
            values = module.claim("weight", FLOATS).read(rows) if whole is None else whole.rows(rows).dequantize()
            yield rows, self._finite(f"{name}.weight", values)

    def _is_stored(self, name: str) -> bool:
        return self.checkpoint.module(name, 0, 0).has("weight", "qweight", "weight_packed")

    def _finite(self, name: str, values: Tensor) -> Tensor:
        values = values.to(self.device, torch.float32)
        if not values.sum().isfinite():
            raise CheckpointError(f"{name} of {self.checkpoint.source.name} holds NaN or infinity. Download it again.")
        return values

    def _layer(self, index: int, module: nn.Module, dtypes: dict[str, torch.dtype]) -> Layer:
        name, kinds = f"model.layers.{index}", getattr(self.config, "layer_types", None)
        is_sliding = not kinds or kinds[index] == "sliding_attention"
        # Llama's config has no window, and its attention ignores one that strays into the file.
        has_window = is_sliding and hasattr(type(self.config), "sliding_window")
        positions = partial(self._positions, self.config.sliding_window if has_window else None)
        return Layer(index, name, module, *split_layer(module, name, positions, self.dtype), dtypes)

    def _positions(self, window: int | None, x: Tensor) -> dict:
        positions, mask = torch.arange(x.shape[1], device=x.device), None
        if window is not None and window < len(positions):
            distance = positions[:, None] - positions
            mask = ((distance >= 0) & (distance < window))[None, None]
        return {
            "position_embeddings": self._rotary(x.new_empty(0, dtype=self.dtype), positions[None]),
            "attention_mask": mask,
        }


def _round_inputs(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """To INT8 with a scale per token, as a W8A8 kernel does."""
    scales = inputs[0].abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (inputs[0] / scales).round() * scales
