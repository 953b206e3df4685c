"""Repairs Triton's CPU interpreter, so that it computes what a GPU would.

As shipped it treats bfloat16 as integers, misrounds casts to it, and refuses inline PTX. On Triton 3.6 it also lets
NaN through `maximum`, and fails on a loop bound that is known only at run time. Nor has it graphs.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from nybble.kernels.backend import CaptureError

# The interpreter keeps these as raw unsigned integers.
RAW_FLOATS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


class LaunchList(TorchDispatchMode):
    """What a graph is to a GPU: a replay repeats each launch and op with its scalars and tensors, and nothing else."""

    def __init__(self, step: Callable[[], Any], cuts: list | None = None) -> None:
        """While `step` runs, `cuts` ends in the function that adds the host's own work to the list."""
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        cuts = [] if cuts is None else cuts
        launch = GridExecutor.__call__

        def listed_launch(*args: Any, **kwargs: Any) -> None:
            self._calls.append(functools.partial(launch, *args, **kwargs))
            with _disable_current_modes():
                self._calls[-1]()

        def cut(work: Callable[[], None]) -> None:
            self._calls.append(work)
            with _disable_current_modes():
                work()

        cuts.append(cut)
        try:
            with mock.patch.object(GridExecutor, "__call__", listed_launch), self:
                self.result = step()
        finally:
            cuts.pop()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, only to switch it off

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise CaptureError(f"{op} waits for the device")
        call = functools.partial(op, *args, **kwargs or {})
        results = call()

        def repeat() -> None:
            for kept, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                kept.copy_(new)

        if not op.is_view and "empty" not in op.name() and op is not torch.ops.aten.promote_types.default:
            self._calls.append(repeat)
        return results

    def replay(self) -> Any:
        for call in self._calls:
            call()
        return self.result


def _widen(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar not in RAW_FLOATS:
        return x
    values = torch.from_numpy(x.data.copy()).view(RAW_FLOATS[x.dtype.scalar])
    return TensorHandle(values.float().numpy(), tl.float32)


def _convert(x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    values = _widen(x).data
    if dtype not in RAW_FLOATS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    rounded = torch.from_numpy(values.astype(np.float32)).to(RAW_FLOATS[dtype])
    return TensorHandle(rounded.view(torch.uint16 if dtype == tl.bfloat16 else torch.uint8).numpy(), dtype)


def _repair_floats() -> None:
    builder = InterpreterBuilder
    binary_op, cast, dot = builder.binary_op, builder.cast_impl, builder.create_dot

    def rounded_binary_op(self: Any, a: TensorHandle, b: TensorHandle, op: Callable) -> TensorHandle:
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(self, a, b, op)
        result = binary_op(self, _widen(a), _widen(b), op)
        return result if result.data.dtype == np.bool_ else _convert(result, tl.bfloat16)

    def rounded_cast(self: Any, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        is_raw = x.dtype.scalar in RAW_FLOATS or to.scalar in RAW_FLOATS
        return _convert(x, to.scalar) if is_raw else cast(self, x, to)

    builder.binary_op = rounded_binary_op
    builder.cast_impl = rounded_cast
    builder.create_fp_to_fp = lambda self, x, to, rounding: _convert(x, to.scalar)
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.get_bf16 = lambda self, value: _convert(self.get_fp32(value), tl.bfloat16)


def _lop3(a: np.ndarray, b: np.ndarray, c: np.ndarray, truth_table: int) -> np.ndarray:
    """Bit 4a + 2b + c of the truth table is the result for the bits a, b and c."""
    terms = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if truth_table >> row & 1
    ]
    return functools.reduce(np.bitwise_or, terms)


def _prmt(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Each of the selector's four low nibbles picks one of eight bytes, or with its top bit set that byte's sign."""
    result = np.zeros(np.broadcast(low, high, selector).shape, np.uint32)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = np.where(nibble & 4, high, low) >> 8 * (nibble & 3) & 0xFF
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _in_halves(op: Callable, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """On the two float16 of each register."""
    return op(*(np.array(operand).view(np.float16) for operand in np.broadcast_arrays(a, b))).view(np.uint32)


def _fma_bf16x2(*registers: np.ndarray) -> np.ndarray:
    a, b, c = (torch.from_numpy(np.array(register)).view(torch.bfloat16).double() for register in registers)
    return (a * b + c).bfloat16().view(torch.uint32).numpy()


PTX_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "sub.f16x2": functools.partial(_in_halves, np.subtract),
    "mul.f16x2": functools.partial(_in_halves, np.multiply),
    "fma.rn.bf16x2": _fma_bf16x2,
}


def _run_ptx(_: Any, asm: str, constraints: str, args: list, types: list, is_pure: bool, pack: int) -> Any:
    """Evaluate the text itself. Each `pack` elements of a result or an operand fill one or more 32-bit registers."""
    shape, dtypes = args[0].data.shape, [kind.scalar for kind in types]
    results = [TensorHandle(np.empty(shape, interpreter._get_np_dtype(dtype)), dtype) for dtype in dtypes]
    columns = [
        column
        for tensor in (*results, *args)
        for column in tensor.data.ravel().view(np.uint32).reshape(tensor.data.size // pack, -1).T
    ]
    if len(columns) != len(constraints.split(",")):
        raise ValueError(f"{constraints!r} does not name {len(columns)} registers")
    registers = {f"${index}": column for index, column in enumerate(columns)}
    registers["%lanemask_gt"] = np.full_like(columns[0], 0xFFFFFFFE)  # the first lane's
    for statement in filter(str.strip, re.sub(r"[{}]|\.reg[^;]*;", "", asm).split(";")):
        opcode, target, *names = statement.replace(",", " ").split()
        operands = [registers[name] if name in registers else np.uint32(int(name, 0)) for name in names]
        registers[target] = PTX_INSTRUCTIONS[opcode](*operands)
    for index in range(constraints.count("=")):
        columns[index][:] = registers[f"${index}"]
    return SimpleNamespace(get_result=results.__getitem__)


def _repair_launches() -> None:
    launch = GridExecutor.__call__
    patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    scopes: dict[str, Any] = {}

    def quiet_launch(self: GridExecutor, *args: Any, **kwargs: Any) -> None:
        scopes.clear()
        with np.errstate(all="ignore"):  # a GPU computes with infinities and masked NaNs in silence
            launch(self, *args, **kwargs)

    def patch_language_once(function: Callable) -> Any:
        """The interpreter would patch the whole language again at each call of a helper, which is most of its time."""
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def patch_tensor_as_bound(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    GridExecutor.__call__ = quiet_launch
    interpreter._patch_lang, interpreter._patch_lang_tensor = patch_language_once, patch_tensor_as_bound
    # The overflow checks triple the cost of integer arithmetic, and only debug mode looks at their results.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@functools.cache
def repair_interpreter() -> None:
    _repair_floats()
    _repair_launches()
    InterpreterBuilder.create_inline_asm = _run_ptx
