"""Gated DeltaNet: linear attention, with a state of fixed size in place of keys and values."""

from typing import Any

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.kernels.operands import Activation, DeltaRule, LayerState, StateSpec
from nybble.models.config import ModelConfig
from nybble.models.layers.elementwise import SILU, Activate
from nybble.models.layers.linear import Gate, Linear
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op, parameter


class Recurrence(Op):
    state: LayerState  # set by `CausalLM.attach`

    def __init__(self, spec: StateSpec) -> None:
        super().__init__()
        self.spec, self.output_width = spec, spec.num_value_heads * spec.value_dim

    def forward(self, qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        return self.backend.delta_net(qkv, strengths, decays, rule, self.state, batch)


class GatedDeltaNet(nn.Module):
    def __init__(self, config: ModelConfig, spec: StateSpec, output_gate: Activation = SILU) -> None:
        super().__init__()
        if config.activation != SILU or spec.num_value_heads % spec.num_key_heads:
            raise CheckpointError(
                "Delta-net layers need the activation silu, and linear_num_value_heads must be a multiple of "
                "linear_num_key_heads. Restore the config.json that came with the weights."
            )
        self.spec = spec
        heads, values = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        self.in_proj = Linear(config.hidden_size, [("in_proj_qkv", spec.num_channels), ("in_proj_z", values)])
        self.in_proj_gates = Gate(config.hidden_size, [("in_proj_b", heads), ("in_proj_a", heads)])
        self.out_proj = Linear(values, config.hidden_size)
        self.norm = RMSNorm(spec.value_dim, config.norm_eps)
        self.conv1d: Any = nn.Module()
        self.conv1d.weight = parameter(spec.num_channels, 1, spec.conv_width, convert=lambda kernel: kernel[:, 0].T)
        self.A_log = parameter(heads, convert=Tensor.exp)
        self.dt_bias = parameter(heads)
        self.recurrence = Recurrence(spec)
        self.act_fn = Activate(output_gate)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        channels, heads = self.spec.num_channels, self.spec.num_value_heads
        qkv_z, gates = self.in_proj(x), self.in_proj_gates(x)
        rule = DeltaRule(self.conv1d.weight, self.A_log, self.dt_bias)
        x = self.recurrence(qkv_z[..., :channels], gates[..., :heads], gates[..., heads:], rule, batch)
        normed = self.norm(x.view(-1, self.spec.value_dim)).view(x.shape)
        return self.out_proj(self.act_fn(qkv_z[..., channels:], normed))
