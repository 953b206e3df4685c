"""Activations, sums and constant factors. Torch's own would work too, but each costs a launch or a CPU's graph.

On a CPU, the last bit of torch's sigmoid and SiLU also depends on a value's place in its tensor, and so on the batch.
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
