"""Whether a file would be the same model. Its header is read back before any work, and the two trees are compared."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.gguf.header import Header, TensorInfo
from nybble.models.checkpoint.gguf.views import tree_paths
from nybble.models.checkpoint.source import Source
from nybble.models.families import build_model, config_of
from nybble.models.layers.decoder import CausalLM
from nybble.models.wrapped.model import WrappedModel
from nybble.quant.formats.ggml import STORED
from nybble.quant.gguf.layout import FileTensor
from nybble.quant.gguf.settings import Settings

LLAMA_LIKE = ("llama", "mistral3", "granite", "granitemoe")
# llama.cpp refuses a file with a tensor that its architecture has no place for. These are the optional ones.
OPTIONAL = re.compile(r"rope_\w+\.weight|\w+\.bias")
READ_BY = {
    r"attn_(q|k|v|qkv)\.bias|(exp_probs_b|ssm_dt|ssm_conv1d)\.bias": None,  # by all
    r"(attn_output|ffn_up|ffn_gate|ffn_down)\.bias": (*LLAMA_LIKE, "nemotron_h", "nemotron_h_moe"),
    r".*\.bias": ("gpt2", "gpt-oss"),
    r"rope_freqs\.weight": (*LLAMA_LIKE, "gemma4", "lfm3"),
    r"rope_factors_\w+\.weight": (*LLAMA_LIKE, "phi3"),
}
# Of how a checkpoint stores a module, or checked otherwise.
NOT_COMPARED = re.compile(
    r"config|training|context_length|is_transposed|unused_names|transformers_stacks_experts|cache"
)


class _Unwritten(Source):
    """A file that has only its header and its constants."""

    def __init__(self, name: str, settings: Settings, tensors: Sequence[FileTensor]) -> None:
        super().__init__(name, "model.gguf")
        constants = [values.numpy().tobytes() for values in settings.constants.values()]
        self._data = b"".join(constants)
        offsets = dict(zip(settings.constants, accumulate(map(len, constants), initial=0), strict=False))
        shapes = {tensor.name: tensor.shape for tensor in tensors}
        shapes |= {name: tuple(values.shape) for name, values in settings.constants.items()}
        infos = {name: TensorInfo(name, STORED["F32"], shape, offsets.get(name, 0)) for name, shape in shapes.items()}
        self.gguf = Header(name, settings.metadata(), infos)

    def first_of(self, file_names: Sequence[str]) -> str | None:
        return self.gguf_name if self.gguf_name in file_names else None

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        buffer.cast("B")[:] = self._data[offset : offset + buffer.nbytes]


def open_as_original(source: Source, settings: Settings) -> Checkpoint:
    checkpoint = Checkpoint(source)
    checkpoint.config |= settings.as_original
    checkpoint.store.unclaimed -= settings.constants.keys()
    return checkpoint


def what_is_lost(model: CausalLM, settings: Settings, tensors: Sequence[FileTensor]) -> str | None:
    """The end of a sentence that starts with the architecture's name."""
    for name in (*settings.constants, *(tensor.name for tensor in tensors)):
        own = re.sub(r"^blk\.\d+\.", "", name)
        readers = [READ_BY[pattern] for pattern in READ_BY if re.fullmatch(pattern, own)]
        if OPTIONAL.fullmatch(own) and not any(names is None or settings.architecture in names for names in readers):
            return f"has no place for {own}"
    if settings.architecture.startswith("nemotron_h") and not model.config.hf.use_conv_bias:
        return "cannot do without ssm_conv1d.bias"
    checkpoint = open_as_original(_Unwritten("its GGUF file", settings, tensors), settings)
    length = settings.keys["context_length"]
    ours = _traits(model, length)
    theirs = _traits(build_model(config_of(checkpoint.config, checkpoint.source.name)), length)
    for key in ours | theirs:
        original, kept = ours.get(key), theirs.get(key)
        if not _are_alike(original, kept):
            is_plain = all(isinstance(value, int | float | str) for value in (original, kept))
            return f"would change {key}" + (f" from {original} to {kept}" if is_plain else "")
    return None


def _traits(model: CausalLM, context_length: int) -> dict[str, Any]:
    """Every number that a module holds, by its path."""
    config = model.config
    traits = dict(_leaves("model", {"rope": config.rope, "activation": config.activation}))
    for module, path in tree_paths(model).items():
        own = dict(vars(module))
        for name, parameter in module.named_parameters(recurse=False):
            own[name] = {"shape": str(list(parameter.shape)), "value": vars(parameter)["fill"]}
        traits |= _leaves(path, own)
    if isinstance(model, WrappedModel):  # its rope and its activations stay in transformers' modules
        for path, module in model.hf.named_modules():
            buffers = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
            numbers = {name: vars(module).get(name) for name in ("attention_scaling", "variance_epsilon")}
            traits |= _leaves(path, buffers | numbers | {"class": type(module).__name__})
    # A window that holds the whole context is as good as none.
    return {key: value for key, value in traits.items() if not (key.endswith(".window") and value >= context_length)}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        for name, inner in value.items():
            if isinstance(name, str) and not NOT_COMPARED.fullmatch(name) and not name.startswith("_"):
                yield from _leaves(f"{path}.{name}".lstrip("."), inner)
    elif isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.is_meta):
        yield path, value


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-20)
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-5)
    return type(first) is type(second) and first == second
