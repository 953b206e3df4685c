"""Stored tensors seen another way, so that the format readers meet only what they know: one [N, K] matrix a module."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# What follows a stacked projection's name, where the tensor would be called otherwise in a module of its own.
OWN_SUFFIXES = {"": "weight", "_blocks": "weight_packed", "_scales": "weight_scale"}
OF_THE_WEIGHT = ("_packed", "_scale", "_scale_inv", "_zero_point", "_g_idx", "_shape", "_global_scale")


def transpose_weight(store: TensorStore, module_name: str) -> None:
    """For a module whose weight, if unquantized, is stored as inputs by outputs."""
    name = f"{module_name}.weight"
    if (tensor := store.tensors.get(name)) and tensor.dtype in FLOATS:
        store.add_view(name, _transposed(tensor))


def share(store: TensorStore, whole: str, shards: Iterable[str], suffix: str) -> bool:
    """Shows a tensor that is stored once, for a whole matrix, under each of its shards too. False if there is none."""
    if (name := f"{whole}.{suffix}") not in store:
        return False
    store.unclaimed.discard(name)
    for shard in shards:
        store.add_view(f"{shard}.{suffix}", store[name])
    return True


def _stacks_are_transposed(store: TensorStore, experts: str) -> bool:
    """Qwen3-VL was published with experts by inputs by outputs, and transformers now saves them the other way."""
    gate_up, down = (store.tensors.get(f"{experts}.{name}") for name in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    count, size, hidden_size = down.shape
    return gate_up.shape == (count, hidden_size, 2 * size)


def unstack(store: TensorStore, experts: str, projection: str, count: int, is_transposed: bool) -> None:
    """Makes `experts.N.projection.suffix` of each tensor that holds the projection of all `count` experts.

    `is_transposed`: an unquantized stack is experts by inputs by outputs. ModelOpt keeps that for codes and scales.
    """
    stem = f"{experts}.{projection}"
    is_modelopt = f"{stem}_weight_scale" in store
    is_all_transposed = _stacks_are_transposed(store, experts) or (is_transposed and is_modelopt)
    names = [key for key in store.tensors if key.startswith(stem) and key[len(stem) :][:1] in "._"]
    for name in [*names, stem] if stem in store.views else names:  # one of transformers' rules may have made the stack
        tensor, rest = store[name], name.removeprefix(stem)
        suffix = rest[1:]
        if f"{stem}_qweight" not in store:  # GPTQ and AWQ mean their own tensors by _scales and _g_idx
            suffix = f"weight{rest}" if rest in OF_THE_WEIGHT else OWN_SUFFIXES.get(rest, suffix)
        store.unclaimed.discard(name)
        if suffix in ("weight_shape", "input_scale", "activation_scale"):  # no reader needs these
            continue
        is_shared = is_modelopt and suffix.startswith("weight_scale") and math.prod(tensor.shape) == 1
        if tensor.shape[:1] != (count,) and not is_shared:
            raise store.wrong_shape(tensor, f"one part for each of {count} experts")
        for index in range(count):
            part = tensor if is_shared else _part(tensor, index)
            if is_all_transposed or (is_transposed and suffix == "weight" and part.dtype in FLOATS):
                part = _transposed(part)
            store.add_view(f"{experts}.{index}.{projection}.{suffix}", part)


def _part(tensor: StoredTensor, index: int) -> StoredTensor:
    shape = tensor.shape[1:]
    if len(shape) == 3:  # MXFP4 keeps each row as groups of bytes
        shape = shape[0], shape[1] * shape[2]
    offset = index * math.prod(shape)
    return replace(tensor, shape=shape, fill=lambda out, first: tensor.fill(out, offset + first))


def _transposed(tensor: StoredTensor) -> StoredTensor:
    def fill(out: Tensor, first: int) -> None:
        out.copy_(_read_transposed(tensor)[first : first + len(out)])

    return replace(tensor, shape=tensor.shape[::-1], fill=fill) if len(tensor.shape) == 2 else tensor


@lru_cache(maxsize=1)  # a matrix may be asked for a few rows at a time
def _read_transposed(tensor: StoredTensor) -> Tensor:
    return tensor.read().T.flatten()
