"""Activations, sums and constant factors.

Each of torch's own costs a launch or a CPU's graph, and its activations round a value by its place in the batch.
"""

from torch import Tensor

from nybble.kernels.operands import Activation
from nybble.models.layers.op import Op

SIGMOID, SILU = Activation("sigmoid"), Activation("silu")


class Activate(Op):
    """activation(gate), or activation(gate) * up."""

    prepares_input = True

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return self.backend.activate(gate, up, self.activation, self.next_weight)


class Add(Op):
    """x * x_scale + y * y_scale. With one input it only scales."""

    def __init__(self, x_scale: float = 1.0, y_scale: float = 1.0) -> None:
        super().__init__()
        self.x_scale, self.y_scale = x_scale, y_scale

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return self.backend.add(x, y, self.x_scale, self.y_scale)
