"""Pools a text's hidden states, and runs the few small layers after that. All of it is in float32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    # Of the rows that are pooled, and the position of the first.
    "cls": lambda rows, start: rows[0],
    "lasttoken": lambda rows, start: rows[-1],
    "max": lambda rows, start: rows.amax(0),
    "mean": lambda rows, start: rows.mean(0, dtype=torch.float32),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(0, dtype=torch.float32) * len(rows) ** -0.5,
    "weightedmean": lambda rows, start: _weighted_mean(rows, start),
}


class Dense(nn.Module):
    """activation(linear(x)), and with a `residual`, plus that of x."""

    def __init__(self, linear: nn.Module, activation: nn.Module, residual: nn.Module | None = None) -> None:
        super().__init__()
        self.linear, self.activation, self.residual = linear, activation, residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Pooler(nn.Module):
    def __init__(self, modes: Sequence[str], layers: Sequence[nn.Module], activation: nn.Module) -> None:
        """`activation` normalizes an embedding, or is that of a score. A request may turn it off."""
        super().__init__()
        self.modes, self.layers, self.activation = modes, nn.Sequential(*layers), activation

    def pool(self, hidden: Tensor, start: int) -> Tensor:
        """Of one text, from the token at `start` on."""
        return torch.cat([MODES[mode](hidden[start:], start).float() for mode in self.modes])

    def forward(self, pooled: Tensor, dimensions: int | None, use_activation: bool) -> Tensor:
        output = self.layers(pooled)[:, :dimensions]
        return self.activation(output) if use_activation else output


def _weighted_mean(rows: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + len(rows) + 1, dtype=torch.float32, device=rows.device)
    return weights @ rows.float() / weights.sum()
