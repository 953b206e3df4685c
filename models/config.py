"""config.json, in its old or new spelling, as the few numbers that the layers need."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from nybble.errors import CheckpointError, OptionError, UnsupportedError
from nybble.kernels.operands import Activation
from nybble.models.layers.rope import Rope, join_rope_spellings, read_ropes

log = logging.getLogger(__name__)

# transformers has a default for each, and a default size would only be contradicted by the tensors.
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
OTHER_SIZES = (
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "num_experts_per_tok", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads"),
)
MAX_LAYERS, MAX_SIZE = 1024, 2**30  # the tree is built before any tensor can contradict them
LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "layer_rope_theta")
GGUF_ORIGIN = "gguf_origin"  # only in a config that was made from a GGUF file: that file
NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "dtype", "torch_dtype", "auto_map")
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    **{name: Activation(name) for name in ("gelu", "relu", "relu2")},
    "quick_gelu": Activation("silu", slope=1.702),
}


@dataclass(frozen=True)
class ConfigKeys:
    """Where a family's config.json differs from Llama's."""

    sizes: tuple[str, ...] = SIZES  # those that it must state
    other_sizes: tuple[str, ...] = ()  # its own, which it may leave out
    ignored: tuple[str, ...] = ()  # other families read these, and transformers' code for this one does not
    intermediate_size: str = "intermediate_size"
    activation: str | Activation = "hidden_act"  # the key, or the value if there is none
    norm_eps: str | float = "rms_norm_eps"  # the key, or the value if there is none
    norm_offset: float = 0.0  # some families store each norm weight less one
    positions: Literal["rope", "partial rope", "learned", "none"] = "rope"  # the second reads partial_rotary_factor
    beside_vision: Mapping[str, Any] = field(default_factory=dict)  # what transformers overrides in a text_config
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict  # what transformers' config class would misread
    # By transformers' config: the longest context in which sparse attention would still see every token.
    dense_length: Callable[[Any], int | None] = lambda config: None


class Wrapped(NamedTuple):
    """Of a model that runs as transformers' modules."""

    name: str  # for errors
    class_name: str
    config: Any  # all of it, with any towers
    why: str  # no native family runs it


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int  # of the first layer, as is the next
    head_dim: int
    norm_eps: float
    norm_offset: float
    activation: Activation
    tied_head: bool
    rope: Rope
    window_rope: Rope  # of the layers that have a window
    stored_dtype: torch.dtype
    hf: Any  # transformers' config, for what only one family has
    wrapped: Wrapped | None = None
    sparse_context: int | None = None  # what it was made for, if the lack of sparse attention cuts its context short

    @property
    def impl(self) -> str:
        return "transformers" if self.wrapped else "native"

    @property
    def residual_size(self) -> int:
        """Of what passes between layers. With hyper-connections that is several streams."""
        return self.hidden_size * getattr(self.hf, "hc_count", 1)

    @property
    def context_note(self) -> str:
        """For people: why the context is shorter than the model's card says, if it is."""
        return f"{_sparse_limit(self.rope.context_length).capitalize()}." if self.sparse_context else ""

    def check_context(self, max_model_len: int, longest: int) -> None:
        if max_model_len > longest:
            why = _sparse_limit(longest) if self.sparse_context else f"the model was made for {longest} tokens"
            raise OptionError(f"--max-model-len is {max_model_len}, but {why}.")

    def window_of(self, index: int) -> int | None:
        """On every layer, unless the config lists their kinds."""
        kinds = getattr(self.hf, "layer_types", None)
        return getattr(self.hf, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None


def _sparse_limit(length: int) -> str:
    return f"beyond {length:,} tokens this model needs sparse attention, which nybble lacks"


def text_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint that also holds a vision tower, the part about its language model."""
    if not isinstance(inner := stored.get("text_config"), dict):
        return stored
    outer = {key: stored[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if stored.get(key)}
    if stored.get("tie_word_embeddings") is False:  # the text model's default may be to tie
        inner = {"tie_word_embeddings": False} | inner
    return inner | outer


def heads_of(config: Any, index: int) -> tuple[int, int]:
    """A layer's key and value heads, and their size, by transformers' config."""
    layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads, head_dim


def read_config(family: str, keys: ConfigKeys, whole: dict[str, Any], name: str) -> ModelConfig:
    """`whole` is config.json, and `name` the model's, for errors."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if family not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{name} is a {family} model, which the installed transformers does not know. "
            "Upgrade it: pip install --upgrade transformers."
        )

    def invalid(problem: str) -> CheckpointError:
        if origin := whole.get(GGUF_ORIGIN):
            return CheckpointError(f"The metadata of {origin} {problem}. Download the file again.")
        return CheckpointError(f"config.json of {name} {problem}. Restore the one that came with the weights.")

    stored = text_settings(whole)
    if problem := find_problem(stored, keys, needs_sizes=stored is whole):  # a text_config leaves its defaults out
        raise invalid(problem)
    ignored = (*NOT_ARCHITECTURE, *keys.ignored)
    try:
        settings = copy.deepcopy({key: value for key, value in keys.respell(stored).items() if key not in ignored})
        if stored is not whole:
            settings.update(keys.beside_vision)
        if isinstance(settings.get("sliding_window"), int) and settings["sliding_window"] < 1:  # some tools' "none"
            settings["sliding_window"] = None
        config = AutoConfig.for_model(family, **join_rope_spellings(settings))
        if config.num_hidden_layers > MAX_LAYERS:
            raise invalid(f"has {config.num_hidden_layers} layers, and nybble runs up to {MAX_LAYERS}")
        for key in LISTS_BY_LAYER:
            listed = getattr(config, key, None)
            if isinstance(listed, list) and len(listed) < config.num_hidden_layers:
                raise invalid(f"has {config.num_hidden_layers} layers, and {len(listed)} entries in {key}")
        heads = [heads_of(config, index) for index in range(config.num_hidden_layers)]
        if keys.positions in ("learned", "none"):
            rope = window_rope = Rope(torch.empty(0), 1.0, config.max_position_embeddings)
        else:
            rope, window_rope = read_ropes(config, [size for _, size in heads], keys.positions == "partial rope")
        longest = min(keys.dense_length(config) or rope.context_length, rope.context_length)
    except CheckpointError:
        raise
    except Exception as error:  # transformers' checks raise many types
        raise invalid(f"is not valid for {family}: {' '.join(str(error).split())}") from None
    activation = getattr(config, keys.activation, None) if isinstance(keys.activation, str) else keys.activation.name
    if str(activation).lower() not in ACTIVATIONS:
        raise UnsupportedError(f"{name} uses the activation {activation!r}. nybble runs {', '.join(ACTIVATIONS)}.")
    eps = getattr(config, keys.norm_eps) if isinstance(keys.norm_eps, str) else keys.norm_eps
    if not eps >= 0:
        raise invalid(f"needs an rms_norm_eps of 0 or more, and has {eps}")
    num_heads = config.num_attention_heads
    for num_kv_heads, _ in heads:
        if num_heads % num_kv_heads:
            raise invalid(f"has {num_heads} heads, no multiple of its {num_kv_heads} num_key_value_heads")
    sparse_context = rope.context_length if longest < rope.context_length else None
    if sparse_context:
        log.warning("The context of %s is cut short: %s.", name, _sparse_limit(longest))
        rope = replace(rope, context_length=longest)
    return ModelConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, keys.intermediate_size, None) or 4 * config.hidden_size,
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=heads[0][0],
        head_dim=heads[0][1],
        norm_eps=eps,
        norm_offset=keys.norm_offset,
        activation=ACTIVATIONS[str(activation).lower()],
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        rope=rope,
        window_rope=window_rope,
        stored_dtype=stored_dtype(stored),
        hf=config,
        sparse_context=sparse_context,
    )


def stored_dtype(stored: dict[str, Any]) -> torch.dtype:
    is_float16 = str(stored.get("dtype") or stored.get("torch_dtype")).removeprefix("torch.") == "float16"
    return torch.float16 if is_float16 else torch.bfloat16


def find_problem(stored: dict[str, Any], keys: ConfigKeys, needs_sizes: bool) -> str | None:
    """What transformers would let pass, or refuse with no word of the key."""
    for key in (*keys.sizes, *keys.other_sizes, *OTHER_SIZES):
        value = stored.get(key)
        if value is None and not (needs_sizes and key in keys.sizes):
            continue
        if type(value) is not int or value < 1:
            return f"needs a positive whole number for {key}, and has {value!r}"
        if value > MAX_SIZE:
            return f"has {value} for {key}, and nybble takes up to {MAX_SIZE}"
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(stored.get(key) or {}, dict):
            return f"needs an object for {key}, and has {stored[key]!r}"
    return None
