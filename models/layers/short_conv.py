"""A gated short convolution. Its state is only a sequence's last few inputs."""

from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.kernels.operands import Activation, StateSpec
from nybble.models.config import ModelConfig
from nybble.models.layers.delta_net import Recurrence
from nybble.models.layers.elementwise import Activate
from nybble.models.layers.linear import Linear
from nybble.models.layers.op import parameter


class CausalConv(Recurrence):
    """Each channel over its own last inputs."""

    takes_partials = False

    def __init__(self, spec: StateSpec, bias: bool) -> None:
        super().__init__(spec)
        self.weight = parameter(spec.num_channels, 1, spec.conv_width, convert=lambda kernel: kernel[:, 0].T)
        self.bias = parameter(spec.num_channels) if bias else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        return self.backend.short_conv(x, self.weight, self.bias, self.state, batch)


class ShortConv(nn.Module):
    """C * conv(B * x), where all three are projections of the input."""

    def __init__(self, config: ModelConfig, conv_width: int, bias: bool) -> None:
        super().__init__()
        size = config.hidden_size
        self.b_rows, self.c_rows, self.x_rows = (slice(start, start + size) for start in (0, size, 2 * size))
        self.in_proj = Linear(size, 3 * size, bias)
        self.conv = CausalConv(StateSpec.of_conv(size, conv_width), bias)
        self.out_proj = Linear(size, size, bias)
        self.input_gate = Activate(Activation("identity"))
        self.output_gate = Activate(Activation("identity"))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.in_proj(x)
        gated = self.input_gate(projected[..., self.b_rows], projected[..., self.x_rows])
        return self.out_proj(self.output_gate(projected[..., self.c_rows], self.conv(gated, batch)))
