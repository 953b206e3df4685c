"""A gated delta-net layer: attention's stand-in, with a state of fixed size in place of keys and values."""

from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch, Handoff
from nybble.kernels.operands import Activation, DeltaRule, LayerState, Norm, StateSpec
from nybble.models.config import ModelConfig
from nybble.models.loader import Loader

SILU = Activation("silu")


class DeltaNet:
    first_weight = None  # two weights read its input

    def __init__(self, loader: Loader, name: str, config: ModelConfig, spec: StateSpec) -> None:
        if config.activation != SILU or spec.num_value_heads % spec.num_key_heads:
            raise CheckpointError(
                "Delta-net layers need the activation silu, and linear_num_value_heads must be a multiple of "
                "linear_num_key_heads. Restore the config.json that came with the weights."
            )
        self.backend, self.spec, self._eps = loader.backend, spec, config.norm_eps
        heads, values = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        parts = [("in_proj_qkv", spec.num_channels), ("in_proj_z", values)]
        self.in_proj = loader.fused(name, "in_proj", parts, config.hidden_size, bias=False)
        parts = [("in_proj_b", heads), ("in_proj_a", heads)]
        self.gates = loader.fused(name, "in_proj_gates", parts, config.hidden_size, bias=False, converts=False)
        self.out_proj = loader.linear(f"{name}.out_proj", config.hidden_size, values, bias=False)
        self._gain = loader.vector(f"{name}.norm", spec.value_dim)
        self._rule_parts = (
            loader.tensor(f"{name}.conv1d.weight", (spec.num_channels, 1, spec.conv_width), _by_step),
            loader.tensor(f"{name}.A_log", (heads,), Tensor.exp),
            loader.tensor(f"{name}.dt_bias", (heads,)),
        )

    def attach(self, state: LayerState) -> None:
        self.state, self._rule = state, DeltaRule(*(each.values for each in self._rule_parts))

    def __call__(self, x: Tensor, batch: Batch) -> Handoff:
        backend, channels, heads = self.backend, self.spec.num_channels, self.spec.num_value_heads
        both, gates = self.in_proj.project(x), self.gates.project(x)
        x = backend.delta_net(
            both[..., :channels], gates[..., :heads], gates[..., heads:], self._rule, self.state, batch
        )
        normed, _ = backend.add_norm(x.view(-1, self.spec.value_dim), None, Norm(self._gain.values, self._eps))
        return self.out_proj.project(
            backend.activate(both[..., channels:], normed.view(x.shape), SILU, self.out_proj.whole)
        )


def _by_step(kernel: Tensor) -> Tensor:
    return kernel[:, 0].T.contiguous()
