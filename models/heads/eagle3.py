"""EAGLE-3 (Li et al., 2025): one decoder layer on a fusion of the target's low, middle and high hidden states.

SpecForge and the paper's code save a Llama config with a few more keys. speculators nests that config in its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError, UnsupportedError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.config import ConfigKeys, ModelConfig, read_config
from nybble.models.heads.head import DraftHead, FusionLinear, HeadDecoder, misfit
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, rms_norm
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import parameter
from nybble.models.layers.residual import Residual

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
UNUSED = ("t2d", "verifier_norm", "verifier_lm_head")  # only training reads these
COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Eagle3Settings:
    taps: list[int]  # the target's layers whose input it reads
    draft_vocab_size: int
    has_embedding: bool
    has_lm_head: bool
    norm_before_residual: bool
    norm_before_fc: bool  # one norm of all hidden states together
    fc_norm: bool  # a norm of each
    norm_output: bool  # the next features are normed


class Eagle3Layer(nn.Module):
    """Attention reads the embedding beside the features, and only the features are on the residual stream."""

    def __init__(self, config: ModelConfig, norm_before_residual: bool) -> None:
        super().__init__()
        bias, is_qwen = config.hf.attention_bias, config.family == "qwen3"
        window = config.window_of(0) if getattr(config.hf, "layer_types", None) else None
        self.norm_before_residual = norm_before_residual
        self.input_layernorm, self.hidden_norm = rms_norm(config), rms_norm(config)
        self.self_attn = Attention(config, 0, output_bias=bias, qk_norm=is_qwen, window=window)
        self.self_attn.qkv_proj = Linear(2 * config.hidden_size, self.self_attn.qkv_proj.parts, bias)
        self.add = Add()
        self.post_attention_layernorm = rms_norm(config)
        self.mlp = GatedMlp(config, bias=getattr(config.hf, "mlp_bias", False))

    def forward(self, embedded: Tensor, features: Tensor, batch: Batch) -> Residual:
        normed = self.hidden_norm(features)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], 1), batch)
        x = Residual(self.add(normed if self.norm_before_residual else features, attended))
        return x + self.mlp(self.post_attention_layernorm(x))

    def write(self, embedded: Tensor, features: Tensor, batch: Batch) -> None:
        self.self_attn.write(torch.cat([self.input_layernorm(embedded), self.hidden_norm(features)], 1), batch)


class ReducedLMHead(LMHead):
    """Scores only the commonest tokens. `d2t` has how far each is from its id in the whole vocabulary."""

    def __init__(self, in_features: int, draft_vocab_size: int, vocab_size: int) -> None:
        super().__init__(in_features, draft_vocab_size)
        self.vocab_size = vocab_size
        self.token_ids = parameter(draft_vocab_size, convert=self._token_ids, stored_as="d2t", is_integer=True)

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), self.vocab_size, dtype=torch.float32) if out is None else out
        return out.fill_(-math.inf).index_copy_(1, self.token_ids, super().forward(x))

    def _token_ids(self, offsets: Tensor) -> Tensor:
        token_ids = offsets + torch.arange(len(offsets))
        if token_ids.min() < 0 or token_ids.max() >= self.vocab_size:
            raise CheckpointError("The draft head's d2t names tokens that the model lacks. Download it again.")
        return token_ids


class Eagle3(DraftHead):
    kind = "EAGLE-3"

    def __init__(self, config: ModelConfig, target: CausalLM, settings: Eagle3Settings) -> None:
        size, target_size, eps = config.hidden_size, target.config.hidden_size, config.norm_eps
        embedding = Embedding(config.vocab_size, size) if settings.has_embedding else None
        decoder = HeadDecoder([Eagle3Layer(config, settings.norm_before_residual)], rms_norm(config), embedding)
        lm_head = LMHead(size, config.vocab_size) if settings.has_lm_head else None
        if settings.draft_vocab_size != config.vocab_size:
            lm_head = ReducedLMHead(size, settings.draft_vocab_size, config.vocab_size)
        super().__init__(config, target, decoder, lm_head)
        self.feature_size, self.norm_output = size, settings.norm_output
        self.taps = [_first_norm(target, index) for index in settings.taps]
        self.fc_norm = nn.ModuleList(RMSNorm(target_size, eps) for _ in self.taps if settings.fc_norm)
        self.input_norm = RMSNorm(len(self.taps) * target_size, eps) if settings.norm_before_fc else None
        self.fc = FusionLinear(len(self.taps) * target_size, size)

    def fuse(self, hidden_states: Sequence[Tensor]) -> Tensor:
        if self.fc_norm:
            hidden_states = [norm(hidden) for norm, hidden in zip(self.fc_norm, hidden_states, strict=True)]
        joined = torch.cat([*hidden_states], 1)
        return self.fc(self.input_norm(joined) if self.input_norm else joined)

    def forward(self, embedded: Tensor, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x = self.model.layers[0](embedded, features, batch)
        hidden = self.model.norm(x)
        return hidden, hidden if self.norm_output else x.update

    def write(self, embedded: Tensor, features: Tensor, batch: Batch) -> None:
        self.model.layers[0].write(embedded, features, batch)  # type: ignore[operator]


def _first_norm(target: CausalLM, index: int) -> RMSNorm:
    """The one that reads the input of this layer, or after the last layer its output."""
    decoder = target.model
    if not target.config.wrapped:
        norm = decoder.norm if index == len(decoder.layers) else next(decoder.layers[index].children())
        if type(norm) is RMSNorm:
            return norm
    raise UnsupportedError(
        f"An EAGLE-3 head reads a model between its layers, which nybble cannot do in this {target.config.family} "
        f"model (--model-impl {target.config.impl}). Use --speculative-model ngram."
    )


def is_eagle3(stored: dict[str, Any]) -> bool:
    if kind := stored.get("speculators_model_type"):
        return kind == "eagle3"
    architectures = str(stored.get("architectures")).lower()
    return "eagle3" in architectures or (stored.get("model_type") == "llama" and "draft_vocab_size" in stored)


def open_eagle3(checkpoint: Checkpoint, target: CausalLM, target_embedding: StoredTensor | None) -> Eagle3:
    """`target_embedding` is the target's table, if that is stored unquantized."""
    stored, name = checkpoint.config, checkpoint.source.name
    layer = stored.get("transformer_layer_config", stored)
    family = layer.get("model_type", "llama") if isinstance(layer, dict) else None
    if family not in ("llama", "qwen3") or layer.get("num_hidden_layers") != 1:
        raise UnsupportedError(f"nybble runs EAGLE-3 heads of one Llama or Qwen3 layer, and {name} is another kind.")
    config = read_config(family, ConfigKeys(), layer, name)
    if config.rope.short_length:
        raise UnsupportedError(f"{name} has longrope, which nybble does not run in a draft head.")
    sizes = {"hidden_size": stored.get("target_hidden_size") or config.hidden_size, "vocab_size": config.vocab_size}
    for key, size in sizes.items():
        if size != getattr(target.config, key):
            raise misfit(name, f"it needs a {key} of {size}, and the model's is {getattr(target.config, key)}")
    draft_vocab_size = stored.get("draft_vocab_size") or config.vocab_size
    if type(draft_vocab_size) is not int or not 0 < draft_vocab_size <= config.vocab_size:
        raise CheckpointError(f"config.json of {name} needs a draft_vocab_size from 1 to its vocab_size. Restore it.")
    store = checkpoint.store
    store.rename({stored_name: _usual_name(stored_name) for stored_name in store.tensors})
    is_as_wide = config.hidden_size == target.config.hidden_size
    has_embedding = not is_as_wide or _has_other_embedding(store, target_embedding)
    unused = (*UNUSED, *([] if has_embedding else ["model.embed_tokens"]))
    unused += ("lm_head.d2t",) if draft_vocab_size == config.vocab_size else ()
    store.unclaimed -= {tensor for tensor in store.unclaimed if tensor.startswith(unused)}
    has_lm_head = not is_as_wide or any(tensor.startswith("lm_head.") for tensor in store.unclaimed)
    switches = (bool(stored.get(key)) for key in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"))
    taps = _taps(stored, name, target.config.num_layers)
    return Eagle3(config, target, Eagle3Settings(taps, draft_vocab_size, has_embedding, has_lm_head, *switches))


def _usual_name(name: str) -> str:
    name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
    if name == "d2t":
        return "lm_head.d2t"
    return f"model.{name}" if name.startswith(("layers.", "norm.", "embed_tokens.")) else name


def _has_other_embedding(store: TensorStore, target_embedding: StoredTensor | None) -> bool:
    """speculators saves a copy of the target's. Training would have changed the first rows, the commonest tokens'."""
    own = store.tensors.get("model.embed_tokens.weight")
    if own is None or target_embedding is None or own.shape != target_embedding.shape:
        return own is not None
    rows = slice(0, min(own.shape[0], COMPARED_ROWS))
    return not torch.equal(own.read(rows).float(), target_embedding.read(rows).float())


def _taps(stored: dict[str, Any], name: str, num_layers: int) -> list[int]:
    """speculators names the layers whose input is read, and `eagle_config` those whose output is."""
    nested = stored["eagle_config"] if isinstance(stored.get("eagle_config"), dict) else {}
    listed, shift = (stored[TAPS_KEY], 0) if stored.get(TAPS_KEY) else (nested.get(TAPS_KEY), 1)
    if not listed:
        listed, shift = [2, num_layers // 2, num_layers - 3], 0
    if not isinstance(listed, list) or not all(type(index) is int for index in listed):
        raise CheckpointError(f"config.json of {name} needs a list of layers for {TAPS_KEY}. Restore it.")
    if not all(0 <= index + shift <= num_layers for index in listed):
        raise misfit(name, f"it reads the layers {listed}, and the model has {num_layers}")
    return [index + shift for index in listed]
