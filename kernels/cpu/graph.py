"""A step as a list of calls. C replays each run of native ones in one go, with the interpreter lock released."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nybble.kernels.backend import CaptureError
from nybble.kernels.cpu.arena import CACHE_LINE_BYTES
from nybble.kernels.cpu.calls import Native
from nybble.kernels.cpu.torch_calls import Call, replaying


class GraphPool:
    """The memory of every graph's temporaries. They share it, so a result lasts only until the next replay."""

    def __init__(self) -> None:
        self._free: dict[int, list[numpy.ndarray]] = defaultdict(list)  # by size; a buffer is never given back
        self._storages: dict[int, torch.UntypedStorage] = {}  # of each whole buffer, by its address

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        size = 1 << max(num_bytes - 1, 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else self._new_buffer(size)
        lent = buffer[:num_bytes]
        # The tensor and its views keep `lent` alive. After them, the next layer gets the same, still cached, bytes.
        weakref.finalize(lent, free.append, buffer)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def _new_buffer(self, size: int) -> numpy.ndarray:
        whole = numpy.zeros(size + CACHE_LINE_BYTES, numpy.uint8)
        buffer = whole[-whole.ctypes.data % CACHE_LINE_BYTES :]
        self._storages[buffer.ctypes.data] = torch.from_numpy(buffer[:size]).untyped_storage()
        return buffer

    def copy(self, tensor: Tensor) -> Tensor:
        """With the same strides."""
        room = self.empty((tensor.untyped_storage().nbytes() // tensor.itemsize,), tensor.dtype)
        return room.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, with no claim on it: a graph's later ops may use it again."""
        storage = self._storages.get(_address(tensor))
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Recorder(TorchDispatchMode):
    def __init__(self, native: Native, native_calls: list[tuple[int, bytes]], pool: GraphPool) -> None:
        super().__init__()
        self._native, self._native_calls, self._graph_pool = native, native_calls, pool
        self.calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, only to switch it off

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, pool = kwargs or {}, self._graph_pool
        if func is torch.ops.aten.new_empty.default:
            return pool.empty(args[1], kwargs.get("dtype") or args[0].dtype)
        if func is torch.ops.aten.empty.memory_format:
            return pool.empty(args[0], kwargs.get("dtype") or torch.float32)
        if func is torch.ops.aten.lift_fresh.default:  # `torch.tensor`, whose memory would go with this run
            func = torch.ops.aten.clone.default
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        if torch.Tag.data_dependent_output in func.tags:
            raise CaptureError(f"{func} reads a tensor's values, which a replay would not do again")
        outputs = []
        if not func._schema.is_mutable:
            inputs = {_address(arg) for arg in args if isinstance(arg, Tensor)}
            if all(not output.numel() or _address(output) in inputs for output in _listed(result)):
                return result
            result = _map_tensors(pool.copy, result)
            outputs = _listed(result)
        self.end_native_run()
        self.calls += replaying(func, *_map_tensors(pool.alias, (args, kwargs, outputs)))
        return result

    def end_native_run(self) -> None:
        if run := self._native_calls:
            ops = (ctypes.c_int * len(run))(*(op for op, _ in run))
            arguments = (ctypes.c_char_p * len(run))(*(call for _, call in run))
            self.calls.append(partial(self._native.run_all, ops, arguments))
            run.clear()


class CpuGraph:
    def __init__(self, native: Native, pool: GraphPool, step: Callable[[], Tensor]) -> None:
        """Runs `step` once. Whatever it reads must stay where it is, and `step` is kept to see to that."""
        self._step = step
        with native.capturing() as native_calls, _Recorder(native, native_calls, pool) as recorder:
            self.result = step()
        recorder.end_native_run()
        self._calls = recorder.calls

    def replay(self) -> Tensor:
        with numpy.errstate(all="ignore"):  # as torch is silent about infinities
            for call in self._calls:
                call()
        return self.result


def _listed(result: Any) -> list[Tensor]:
    return [value for value in (result if isinstance(result, tuple | list) else [result]) if isinstance(value, Tensor)]


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """torch's `tree_map` would take most of a capture's time."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map_tensors(function, item) for item in value)
    return value


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
