"""Feed-forward sublayers."""

from torch import Tensor, nn

from nybble.models.config import ModelConfig
from nybble.models.layers.elementwise import Activate
from nybble.models.layers.linear import Linear


class GatedMlp(nn.Module):
    def __init__(self, config: ModelConfig, bias: bool = False, size: int | None = None) -> None:
        super().__init__()
        self.size = size or config.intermediate_size
        self.gate_up_proj = Linear(config.hidden_size, [("gate_proj", self.size), ("up_proj", self.size)], bias)
        self.act_fn = Activate(config.activation)
        self.down_proj = Linear(self.size, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj(x)
        return self.down_proj(self.act_fn(gate_up[..., : self.size], gate_up[..., self.size :]))


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, bias: bool, size: int | None = None) -> None:
        super().__init__()
        self.size = size or config.intermediate_size
        self.up_proj = Linear(config.hidden_size, self.size, bias)
        self.act_fn = Activate(config.activation)
        self.down_proj = Linear(self.size, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.up_proj(x)))
