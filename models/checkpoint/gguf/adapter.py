"""A LoRA adapter in a GGUF file, as llama.cpp's converter writes it, and as Ollama keeps a Modelfile's ADAPTER."""

from collections.abc import Iterator

import torch

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter import common_name
from nybble.models.checkpoint.gguf.architecture import TENSOR_NAMES, Change
from nybble.models.checkpoint.gguf.store import stored_tensor
from nybble.models.checkpoint.gguf.views import names_in_file, within_layer
from nybble.models.checkpoint.names import StoredNames
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.unmerged import Factors, UnmergedAdapter
from nybble.models.families import GGUF_FAMILIES
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.moe import ExpertsLinear


def read_gguf_adapter(source: Source, model: CausalLM, names: StoredNames) -> UnmergedAdapter:
    """With the converter's changes undone, so that it is as peft saved it."""
    header, result = source.gguf, UnmergedAdapter(source.name)
    if header.get("general.type", str) != "adapter" or header.get("adapter.type", str) != "lora":
        raise CheckpointError(f"{header.origin} is not a LoRA adapter. Give an adapter's folder, or its GGUF file.")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise CheckpointError(f"{header.origin} is an aLoRA adapter, which nybble cannot apply.")
    if (stated := header.get("general.architecture", str, "")) not in GGUF_FAMILIES:
        raise result.misfit(f"general.architecture is {stated!r:.60}, which nybble does not support")
    architecture, alpha = GGUF_FAMILIES[stated].gguf, header.get("adapter.lora.alpha", float)
    tensors = {key: stored_tensor(source, source.gguf_name or "", info) for key, info in header.tensors.items()}
    tensor_names, changes = {**TENSOR_NAMES, **architecture.tensor_names}, architecture.changes(model.config)
    for linear, path, module in _matrices(model, names):
        for stem in names_in_file(path, tensor_names):
            keys = f"{stem}.weight.lora_a", f"{stem}.weight.lora_b"
            if not all(key in tensors for key in keys):
                continue
            down, up = map(tensors.pop, keys)
            result.add(module, down, up, alpha / max(up.shape[-1], 1) if alpha else 1.0)
            if factors := result.factors.get(key := common_name(module)):
                factors = factors._replace(down=factors.down.T) if isinstance(linear, Embedding) else factors
                result.factors[key] = _undone(result, stem, factors, changes.get(within_layer(path), Change()))
    for key in tensors:
        raise CheckpointError(f"{header.origin} has the tensor {key}, which nybble cannot apply to this model.")
    return result


def _matrices(model: CausalLM, names: StoredNames) -> Iterator[tuple[Linear, str, str]]:
    """Each linear layer, whole and in parts, with its path in the tree and its usual name."""
    for path, linear in model.named_modules():
        if isinstance(linear, Linear) and not isinstance(linear, ExpertsLinear):
            yield linear, path, names[linear]
            for part, _ in linear.parts:
                yield linear, f"{path.rpartition('.')[0]}.{part}", f"{names[linear].rpartition('.')[0]}.{part}"


def _undone(adapter: UnmergedAdapter, stem: str, factors: Factors, change: Change) -> Factors:
    down, up, scale = factors
    rows = torch.arange(len(up)) if change.rows is None else change.rows
    columns = torch.arange(down.shape[1]) if change.columns is None else change.columns
    if (len(rows), len(columns), len(down)) != (len(up), down.shape[1], up.shape[1]):
        raise adapter.misfit(f"the factors of {stem} have the wrong shapes")
    return Factors(down[:, columns], up[rows], scale)
