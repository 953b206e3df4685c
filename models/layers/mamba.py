"""Mamba-2 (Dao and Gu, 2024): a state-space layer, with a state of fixed size in place of keys and values."""

from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.kernels.operands import Mamba, StateSpec
from nybble.models.config import ModelConfig
from nybble.models.layers.elementwise import SILU, Activate
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import GroupedRMSNorm
from nybble.models.layers.op import parameter
from nybble.models.layers.short_conv import CausalConv


class ConvAndScan(CausalConv):
    """One kernel runs the convolution and the recurrence after it."""

    def forward(self, xbc: Tensor, steps: Tensor, rule: Mamba, batch: Batch) -> Tensor:  # type: ignore[override]
        return self.backend.mamba(xbc, steps, rule, self.state, batch)


class Mamba2(nn.Module):
    def __init__(
        self, config: ModelConfig, spec: StateSpec, step_limits: tuple[float, float], bias: bool, conv_bias: bool
    ) -> None:
        super().__init__()
        heads, size = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        self.step_limits, self.xbc_rows = step_limits, slice(size, size + spec.num_channels)
        self.in_proj = Linear(config.hidden_size, size + spec.num_channels + heads, bias)
        self.conv1d = ConvAndScan(spec, conv_bias)
        self.A_log = parameter(heads, convert=Tensor.exp)
        self.dt_bias = parameter(heads)
        self.D = parameter(heads)
        self.act_fn = Activate(SILU)
        self.norm = GroupedRMSNorm(size, spec.num_key_heads, config.norm_eps)
        self.out_proj = Linear(size, config.hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        projected, rows = self.in_proj(x), self.xbc_rows
        gate, xbc, steps = projected[..., : rows.start], projected[..., rows], projected[..., rows.stop :]
        rule = Mamba(self.conv1d.weight, self.conv1d.bias, self.A_log, self.dt_bias, self.D, *self.step_limits)
        return self.out_proj(self.norm(self.act_fn(gate, self.conv1d(xbc, steps, rule, batch))))
