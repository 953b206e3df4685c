"""Torch's own ops within a CPU graph. Each becomes one call that writes where the captured run did."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Call = Callable[[], object]
# These take `out`, which saves an allocation and a copy. torch's own functions are quicker to call than aten's.
WITH_OUT: dict[Any, Callable[..., Any]] = {
    getattr(aten, name): getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "neg", "cat", "pow", "rsqrt", "sigmoid", "tanh", "cos", "sin", "mm")
}
COPIES = (aten.clone, aten._to_copy)


def replaying(func: Any, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor]) -> Call:
    """`outputs` are the tensors that the op returns. One that works in place has none."""
    if not outputs:
        return partial(func, *args, **kwargs)
    if func.overloadpacket in COPIES:
        return partial(outputs[0].copy_, args[0])
    if func.overloadpacket in WITH_OUT:
        return partial(WITH_OUT[func.overloadpacket], *args, **kwargs, out=outputs[0])

    def call() -> None:
        results = func(*args, **kwargs)
        for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            output.copy_(result)

    return call
