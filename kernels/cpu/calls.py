"""The Python side of csrc/calls.h: each op's arguments as one struct, and the threads that run them."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import LayerCache
from nybble.kernels.cpu.library import load_library
from nybble.kernels.operands import ACTIVATIONS, Activation

KINDS = {"dense": 0, "integer": 1, "fp8": 2, "codebook": 3, "trellis": 4}
ELEMENTS = {"fp8": 0, "int8": 1, "float16": 2, "bfloat16": 3, "float32": 4, "int4": 5}
ZERO_POINTS = {"stored": 0, "middle": 1, "offset": 2}
WEIGHT_PARTS = "codes scales zeros offsets records factors codebook column_order bias input_scales output_scales"


def _struct(
    name: str, /, ints: str = "", pointers: str = "", doubles: str = "", **structs: type[ctypes.Structure]
) -> type[ctypes.Structure]:
    """It has no attributes but its fields, so that a misspelt one raises."""
    scalars = {ctypes.c_int64: ints, ctypes.c_void_p: pointers, ctypes.c_double: doubles}
    fields = [*structs.items(), *((field, kind) for kind, names in scalars.items() for field in names.split())]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


WeightStruct = _struct(
    "weight",
    ints="kind bits zero_point scale_bits element round_inputs "
    "out_features in_features num_columns group_size num_groups",
    pointers=WEIGHT_PARTS,
)
StackStruct = _struct("stack", first=WeightStruct, ints=WEIGHT_PARTS)
SearchStruct = _struct(  # in csrc/trellis_search.c
    "search", ints="num_rows run bits beam multiplier", pointers="levels wanted passed costs carries indices"
)
CacheStruct = _struct(
    "cache",
    ints="element num_blocks block_size num_kv_heads head_dim latent_dim",
    pointers="keys values key_scales value_scales",
)
ActivationStruct = _struct("activation", ints="function", doubles="slope limit")
RecurrenceStruct = _struct(
    "recurrence",
    ints="num_key_heads num_value_heads key_dim value_dim conv_width max_drafts num_states "
    "num_tokens num_sequences x_stride",
    pointers="recent matrices updates num_applied conv conv_bias chunk_starts lengths states chunk_sizes num_drafts x",
)

Pack = _struct("pack_call", weight=WeightStruct, pointers="codes scales offsets super_scales super_offsets")
Fp8ToInt8 = _struct("fp8_to_int8_call", ints="num_rows width group_size", pointers="fp8 codes steps")
Embed = _struct("embed_call", weight=WeightStruct, ints="num_tokens", pointers="token_ids out")
Linear = _struct("linear_call", weight=WeightStruct, ints="num_tokens x_stride out_stride", pointers="x out")
AddNorm = _struct(
    "add_norm_call",
    ints="num_tokens width x_stride residual_stride first num_groups",
    pointers="x residual norm_weight bias post_norm out",
    doubles="eps post_eps scale",
)
Add = _struct("add_call", ints="num_tokens width x_stride y_stride", pointers="x y out", doubles="x_scale y_scale")
RopeWrite = _struct(
    "rope_write_call",
    cache=CacheStruct,
    ints="num_tokens num_heads qkv_stride num_positions rotary_dim only_queries num_query_scales",
    pointers="qkv positions slots rope_table query_norm key_norm value_norm query_scales queries",
    doubles="eps",
)
LatentWrite = _struct(
    "latent_write_call",
    cache=CacheStruct,
    ints="num_tokens num_heads queries_stride head_stride kv_stride num_positions is_interleaved",
    pointers="queries kv positions slots rope_table norm out",
    doubles="eps",
)
Attention = _struct(
    "attention_call",
    cache=CacheStruct,
    ints="num_tokens num_heads num_sequences num_table_entries window",
    pointers="queries latent_queries chunk_starts lengths table_starts block_tables visible_ends sinks out",
    doubles="scale soft_cap",
)
Activate = _struct(
    "activate_call",
    activation=ActivationStruct,
    ints="num_tokens width gate_stride up_stride has_one_gate",
    pointers="gate up out",
)
LinearHeads = _struct(
    "linear_heads_call", weights=StackStruct, ints="num_tokens num_heads x_stride head_stride", pointers="x out"
)
Route = _struct(
    "route_call",
    ints="num_tokens num_experts top_k normalizes is_sigmoid num_groups top_groups",
    pointers="scores scales bias chosen shares",
    doubles="eps",
)
Moe = _struct(
    "moe_call",
    gate=StackStruct,
    up=StackStruct,
    down=StackStruct,
    activation=ActivationStruct,
    ints="num_tokens num_experts top_k is_gated x_stride",
    pointers="x chosen shares rows gate_up hidden out",
)
ShortConv = _struct("short_conv_call", layer=RecurrenceStruct, pointers="out")
DeltaNet = _struct(
    "delta_net_call",
    layer=RecurrenceStruct,
    ints="strengths_stride decays_stride",
    pointers="rates biases strengths decays out",
    doubles="eps",
)
Mamba = _struct(
    "mamba_call",
    layer=RecurrenceStruct,
    ints="steps_stride",
    pointers="rates biases skips steps out",
    doubles="min_step max_step",
)
AddLora = _struct(
    "add_lora_call",
    ints="element num_slots num_parts max_rank num_inputs num_outputs num_tokens x_stride y_stride",
    pointers="down up ranks part_ends slots x y",
)
LogSumExp = _struct("log_sum_exp_call", ints="num_rows width stride", pointers="logits out")
Sample = _struct("sample_call", ints="num_rows width stride", pointers="logits settings keys token_ids")
Read = _struct("read_call", ints="num_rows width num_runs", pointers="rows sums")

# In the order of `enum op`.
OPS = (
    Pack,
    Embed,
    Linear,
    AddNorm,
    RopeWrite,
    Attention,
    Activate,
    LogSumExp,
    Sample,
    Read,
    Add,
    Moe,
    DeltaNet,
    Fp8ToInt8,
    Route,
    AddLora,
    ShortConv,
    Mamba,
    LatentWrite,
    LinearHeads,
)
OP_NUMBERS = {call: number for number, call in enumerate(OPS)}

FAILURES = {
    1: (MemoryError, "The cpu back end ran out of working memory. Use a smaller batch or a smaller cache."),
    2: (IndexError, "A token id, position, slot, block, expert or adapter of this batch is out of range."),
    3: (OptionError, "The system refused to start the cpu back end's threads. Ask for fewer with --threads."),
}


def _failure(status: int) -> Exception:
    error, message = FAILURES[status]
    return error(message)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe_cache(cache: LayerCache) -> ctypes.Structure:
    return CacheStruct(
        element=ELEMENTS[cache.spec.dtype],
        num_blocks=cache.keys.shape[0],
        block_size=cache.block_size,
        num_kv_heads=cache.spec.num_kv_heads,
        head_dim=cache.spec.head_dim,
        latent_dim=cache.spec.latent_dim,
        keys=cache.keys.data_ptr(),
        values=cache.values.data_ptr(),
        key_scales=address(cache.key_scales),
        value_scales=address(cache.value_scales),
    )


def describe_activation(activation: Activation) -> ctypes.Structure:
    return ActivationStruct(function=ACTIVATIONS.index(activation.name), slope=activation.slope, limit=activation.limit)


class Native:
    """One instruction set's ops on a pool of threads. Calls release the interpreter lock, and take turns."""

    def __init__(self, isa: str, threads: int) -> None:
        self._library, self._threads = load_library(), threads
        self._isa = ctypes.c_void_p(self._library.nybble_find_isa(isa.encode()))
        self._run = self._library.nybble_run
        self.panel_outputs: int = self._library.nybble_panel_outputs(self._isa)
        self._captured: list[tuple[int, bytes]] | None = None
        self._new_pool()
        _instances.add(self)

    def run(self, call: ctypes.Structure) -> None:
        op, arguments = OP_NUMBERS[type(call)], bytes(call)
        if self._captured is not None:
            self._captured.append((op, arguments))
        if status := self._run(self._isa, self._pool, op, arguments):
            raise _failure(status)

    def search_trellis(self, search: ctypes.Structure) -> None:
        if status := self._library.nybble_search_trellis(self._pool, ctypes.byref(search)):
            raise _failure(status)

    def run_all(self, ops: ctypes.Array, calls: ctypes.Array) -> None:
        if status := self._library.nybble_run_all(self._isa, self._pool, len(ops), ops, calls):
            raise _failure(status)

    @contextmanager
    def capturing(self) -> Iterator[list[tuple[int, bytes]]]:
        """The calls that are made meanwhile."""
        self._captured = []
        try:
            yield self._captured
        finally:
            self._captured = None

    def _new_pool(self) -> None:
        self._pool = ctypes.c_void_p(self._library.nybble_new_pool(self._threads))
        if not self._pool:
            raise MemoryError(f"There is no memory for a pool of {self._threads} threads.")
        self._free_pool = weakref.finalize(self, self._library.nybble_free_pool, self._pool)
        self._free_pool.atexit = False  # a daemon thread may still be inside an op


_instances: weakref.WeakSet[Native] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked child has none of a pool's threads, and its locks may be held for ever."""
    for native in _instances:
        native._free_pool.detach()
        native._new_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
