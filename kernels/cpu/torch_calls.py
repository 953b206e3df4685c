"""Torch's own ops within a CPU graph. Each becomes calls that write where the captured run did."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

aten = torch.ops.aten
Call = Callable[[], object]
# Weights have pushed all code out of the caches by the time these run, and numpy has far less of it than torch.
# The results are the same, bit for bit.
UFUNCS = {
    aten.add.Tensor: numpy.add,
    aten.sub.Tensor: numpy.subtract,
    aten.mul.Tensor: numpy.multiply,
    aten.neg.default: numpy.negative,
    aten.clone.default: numpy.positive,
}
# These take `out`, which saves an allocation and a copy.
WITH_OUT: dict[Any, Callable[..., Any]] = {
    getattr(aten, name): getattr(torch, name) for name in ("div", "pow", "rsqrt", "sigmoid", "tanh", "cos", "sin", "mm")
}


def replaying(func: Any, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor]) -> list[Call]:
    """`outputs` are the tensors that the op returns. One that works in place has none."""
    if not outputs:
        return [partial(func, *args, **kwargs)]
    out = outputs[0]
    if func in UFUNCS and "alpha" not in kwargs and _are_floats(out, *args):
        operands = [arg.numpy() if isinstance(arg, Tensor) else numpy.float32(arg) for arg in args]
        return [partial(UFUNCS[func], *operands, out.numpy())]
    if func is aten.cat.default and _are_floats(out, *args[0]) and all(part.numel() for part in args[0]):
        parts, axis = args[0], args[1] if len(args) > 1 else 0
        targets = out.split([part.shape[axis] for part in parts], axis)
        return [partial(to.numpy().__setitem__, ..., part.numpy()) for to, part in zip(targets, parts, strict=True)]
    if func in (aten._to_copy.default, aten.clone.default):
        return [partial(out.copy_, args[0])]
    if func.overloadpacket in WITH_OUT:
        return [partial(WITH_OUT[func.overloadpacket], *args, **kwargs, out=out)]

    def call() -> None:
        results = func(*args, **kwargs)
        for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            output.copy_(result)

    return [call]


def _are_floats(*operands: Any) -> bool:
    return all(operand.dtype == torch.float32 for operand in operands if isinstance(operand, Tensor))
