"""Tensors as the fields of a native call, after a check of what C would take on trust."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from nybble.kernels.backend import Batch, LayerCache
from nybble.kernels.cpu import calls
from nybble.kernels.memory import CPU
from nybble.kernels.operands import LayerState, Lora

LORA_ELEMENTS = {getattr(torch, name): calls.ELEMENTS[name] for name in ("float16", "bfloat16", "float32")}


def row_stride(rows: Tensor, num_tokens: int, width: int) -> int:
    stride, column_stride = rows.stride()
    if rows.dtype is not torch.float32 or rows.shape != (num_tokens, width) or (column_stride != 1 and width > 1):
        raise ValueError(
            f"Expected {num_tokens} contiguous rows of {width} float32 values, "
            f"not {rows.dtype} {list(rows.shape)} with strides {rows.stride()}."
        )
    return stride


def head_strides(heads: Tensor, num_tokens: int, num_heads: int, width: int) -> tuple[int, int]:
    """From one token to the next, and from one head to the next."""
    token_stride, head_stride, column_stride = heads.stride()
    has_shape = heads.shape == (num_tokens, num_heads, width)
    if heads.dtype is not torch.float32 or not has_shape or (column_stride != 1 and width > 1):
        raise ValueError(
            f"Expected {num_tokens} tokens with {num_heads} contiguous heads of {width} float32 values, "
            f"not {heads.dtype} {list(heads.shape)} with strides {heads.stride()}."
        )
    return token_stride, head_stride


def checked_address(values: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> int:
    if values is None:
        return 0
    if values.dtype is not dtype or values.numel() != count or not values.is_contiguous():
        raise ValueError(f"Expected {count} contiguous {dtype} values, not {values.dtype} {list(values.shape)}.")
    return values.data_ptr()


def of_logits(logits: Tensor) -> dict[str, int]:
    num_rows, width = logits.shape
    stride = row_stride(logits, num_rows, width)
    return {"num_rows": num_rows, "width": width, "stride": stride, "logits": logits.data_ptr()}


def of_attention(queries: Tensor, cache: LayerCache, batch: Batch) -> dict[str, object]:
    num_tokens, num_heads, head_dim = queries.shape
    if queries.dtype is not torch.float32 or head_dim != cache.spec.head_dim or not queries.is_contiguous():
        raise ValueError(f"Expected queries as rope_write returns them, not {queries.dtype} {list(queries.shape)}.")
    return {
        "cache": calls.describe_cache(cache),
        "num_tokens": num_tokens,
        "num_heads": num_heads,
        "num_sequences": batch.lengths.shape[0],
        "queries": queries.data_ptr(),
        "chunk_starts": batch.chunk_starts.data_ptr(),
        "lengths": batch.lengths.data_ptr(),
        "table_starts": batch.table_starts.data_ptr(),
        "block_tables": batch.block_tables.data_ptr(),
        "num_table_entries": batch.block_tables.shape[0],
        "visible_ends": checked_address(batch.visible_ends, num_tokens, torch.int32),
    }


def recurrence(x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> ctypes.Structure:
    spec, num_sequences = state.spec, batch.lengths.shape[0]
    if batch.states is None or batch.states.shape != batch.lengths.shape:
        raise ValueError("Expected a state for each sequence of the batch.")
    return calls.RecurrenceStruct(
        **vars(spec),
        num_states=state.recent.shape[0],
        recent=state.recent.data_ptr(),
        matrices=state.matrices.data_ptr(),
        updates=state.updates.data_ptr(),
        num_applied=state.num_applied.data_ptr() if spec.num_updates else 0,
        conv=checked_address(conv, spec.conv_width * spec.num_channels),
        conv_bias=checked_address(bias, spec.num_channels),
        num_tokens=x.shape[0],
        num_sequences=num_sequences,
        chunk_starts=batch.chunk_starts.data_ptr(),
        lengths=batch.lengths.data_ptr(),
        states=batch.states.data_ptr(),
        chunk_sizes=checked_address(batch.drafts.chunk_sizes if batch.drafts else None, num_sequences, torch.int32),
        num_drafts=checked_address(batch.drafts.counts if batch.drafts else None, num_sequences, torch.int32),
        x=x.data_ptr(),
        x_stride=row_stride(x, x.shape[0], spec.num_channels),
    )


def of_lora(lora: Lora) -> dict[str, int]:
    num_slots, num_parts, max_rank, num_inputs = lora.down.shape
    num_outputs, dtype = lora.part_ends[-1], lora.down.dtype
    if len(lora.part_ends) != num_parts or dtype not in LORA_ELEMENTS:
        raise ValueError(f"Expected float adapters in {len(lora.part_ends)} parts, not {dtype} in {num_parts}.")
    return {
        "element": LORA_ELEMENTS[dtype],
        "num_slots": num_slots,
        "num_parts": num_parts,
        "max_rank": max_rank,
        "num_inputs": num_inputs,
        "num_outputs": num_outputs,
        "down": checked_address(lora.down, lora.down.numel(), dtype),
        "up": checked_address(lora.up, num_slots * max_rank * num_outputs, dtype),
        "ranks": checked_address(lora.ranks, num_slots * num_parts, torch.int32),
        "part_ends": _lasting_part_ends(lora.part_ends).data_ptr(),
    }


@cache
def _lasting_part_ends(part_ends: tuple[int, ...]) -> Tensor:
    """A graph keeps only its address."""
    if part_ends[0] < 0 or list(part_ends) != sorted(part_ends):
        raise ValueError(f"Expected the ends of the parts in order, not {part_ends}.")
    return torch.tensor(part_ends, dtype=torch.int32, device=CPU)
