"""The residual stream. A layer writes `x + y`, and the next norm's kernel does the sum, in float32."""

from typing import NamedTuple

from torch import Tensor


class PostNormed(NamedTuple):
    """A sublayer's output, and the RMSNorm that it passes before it is added."""

    values: Tensor
    weight: Tensor
    eps: float | None = None


class Residual:
    """Stands for (total + post_norm(update)) * scale. The sum is made in place, so `x + y` uses x up."""

    def __init__(self, update: Tensor | PostNormed, total: Tensor | None = None, scale: float = 1.0) -> None:
        self.update = update.values if isinstance(update, PostNormed) else update
        self.post_norm = update.weight if isinstance(update, PostNormed) else None
        self.post_eps = update.eps if isinstance(update, PostNormed) else None
        self.total, self.scale = total, scale
        self._is_summed = self._is_used_up = False

    def __add__(self, update: Tensor | PostNormed) -> "Residual":
        if not self._is_summed or self._is_used_up:
            raise TypeError("A norm must read the residual stream between two sums. Join the updates with `Add`.")
        self._is_used_up = True
        return Residual(update, self.update)

    def __mul__(self, scale: float) -> "Residual":
        update = self.update if self.post_norm is None else PostNormed(self.update, self.post_norm, self.post_eps)
        return Residual(update, self.total, scale if self.scale == 1 else self.scale * scale)

    def settle(self, total: Tensor) -> None:
        """For the norm that has made the sum."""
        if self._is_used_up:
            raise TypeError("This residual stream has been added to since. Read it before the sum.")
        self.update, self.post_norm, self.total, self.scale = total, None, None, 1.0
        self._is_summed = True
