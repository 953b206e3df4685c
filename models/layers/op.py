"""The leaves of a model's tree. Only these call the back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Backend


class Op(nn.Module):
    """Loading gives it its back end, and `models.link` its neighbour."""

    backend: Backend
    output_width: int | None = None  # None: that of its last input
    takes_partials = True  # it can add up the split-K partials of the linear layer before it
    prepares_input = False  # it can write its output as the linear layer after it wants it: reordered, or in 8 bits
    next_weight: Any = None  # that layer's packed weight


def parameter(
    *shape: int,
    convert: Callable[[Tensor], Any] | None = None,
    fill: float | None = None,
    stored_as: str | None = None,
    is_integer: bool = False,
) -> Any:
    """A small tensor, which loading reads in float32, or with `is_integer` in int64, and passes through `convert`.

    With `fill` it is a constant, and no checkpoint has it. `stored_as` is its name, if not the attribute's.
    """
    empty = nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
    vars(empty).update(convert=convert, fill=fill, stored_as=stored_as, is_integer=is_integer)
    return empty
