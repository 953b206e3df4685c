"""Hyper-connections: several residual streams side by side, [tokens, streams * hidden], in float32."""

from torch import Tensor, nn

from nybble.models.config import ModelConfig
from nybble.models.layers.elementwise import SIGMOID, SILU, Activate
from nybble.models.layers.linear import Gate
from nybble.models.layers.norm import GroupedRMSNorm


def stream_norm(config: ModelConfig, num_streams: int) -> GroupedRMSNorm:
    """An RMSNorm of each stream, with weights of its own."""
    return GroupedRMSNorm(num_streams * config.hidden_size, num_streams, config.norm_eps, config.norm_offset)


class StreamMixer(nn.Module):
    """Reads the streams as one input, each value weighted by a gate of low rank."""

    def __init__(self, config: ModelConfig, num_streams: int, rank: int) -> None:
        super().__init__()
        self.num_streams, self.width = num_streams, num_streams * config.hidden_size
        self.hc_norm = stream_norm(config, num_streams)
        self.input_mix_weight_down = Gate(self.width, rank)
        self.input_mix_weight_up = Gate(rank, self.width)
        self.act_fn, self.mix_gate = Activate(SILU), Activate(SIGMOID)

    def mix(self, normed: Tensor) -> Tensor:
        low_rank = self.act_fn(self.input_mix_weight_down(normed) / self.num_streams)
        weighted = self.mix_gate(self.input_mix_weight_up(low_rank), normed)
        return weighted.unflatten(1, (self.num_streams, -1)).mean(1)

    def forward(self, streams: Tensor) -> Tensor:
        return self.mix(self.hc_norm(streams))


class HyperConnection(StreamMixer):
    """Runs a sublayer on the mix, and adds its output to each stream with a gain of the stream's own."""

    def __init__(self, config: ModelConfig, num_streams: int, rank: int) -> None:
        super().__init__(config, num_streams, rank)
        self.block_inject_weight = Gate(self.width, num_streams)
        self.inject_gate = Activate(SIGMOID)

    def around(self, sublayer: nn.Module, streams: Tensor, *arguments: object) -> Tensor:
        normed = self.hc_norm(streams)
        gains = 2 * self.inject_gate(self.block_inject_weight(normed) / self.num_streams).float()
        output = sublayer(self.mix(normed), *arguments)
        return streams + (gains[:, :, None] * output[:, None]).flatten(1)
