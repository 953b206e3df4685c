"""An MoE's experts. Each is a small layer of its own, which is in float32 only while it is in use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nybble.kernels.operands import Activation
from nybble.kernels.reference.backend import activate
from nybble.models.layers.moe import Experts
from nybble.quant.calibration.activations import BATCH_TOKENS, HIDDEN, State, Stream
from nybble.quant.calibration.hooks import Forwards
from nybble.quant.calibration.layer import Layer, Projection, returning

# With fewer tokens a method learns their accidents. A Hessian needs about a thirtieth of its width to be of any use.
MIN_TOKENS = 32
INPUTS_PER_TOKEN = 16


class ExpertMlp(nn.Module):
    def __init__(self, gate_up: Iterable[Projection], down: Projection, activation: Activation) -> None:
        """`gate_up` is the two, or only the up projection."""
        super().__init__()
        self.gate_up, self.down = nn.ModuleList(gate_up), down
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, *up = (projection(x) for projection in self.gate_up)
        return self.down(activate(gate, up[0] if up else None, self.activation))


@dataclass(frozen=True)
class RoutedTokens:
    """Those of one expert."""

    tokens: Tensor  # their places in the stream
    weights: Tensor  # [tokens, 1]: of the expert's output
    device: torch.device

    def of(self, rows: Tensor) -> Stream[State]:
        """`rows` has one for each token of the stream."""
        return self._stream(rows[self.tokens].float())

    def gradients(self, of_moe: Tensor) -> Stream[State]:
        return self._stream(of_moe[self.tokens] * self.weights)

    def add(self, outputs: Stream[State], total: Tensor) -> None:
        if len(self.tokens):
            total.index_add_(0, self.tokens, outputs.rows() * self.weights)

    def _stream(self, rows: Tensor) -> Stream[State]:
        batches = rows.split(BATCH_TOKENS[self.device.type])
        return Stream([{HIDDEN: batch[None]} for batch in batches if len(batch)], self.device)


class MoE(nn.Module):
    """Stands in for transformers' experts, which hold all their weights in one tensor."""

    def __init__(self, name: str, native: Experts, expert: Callable[[int], Layer]) -> None:
        """`expert` gives one as the checkpoint has it, whatever a method did to an earlier copy."""
        super().__init__()
        self.name = name
        self.expert = expert
        self.num_experts = native.num_experts
        width = max(native.gate_up_proj.in_features, native.down_proj.in_features)
        self.min_tokens = max(MIN_TOKENS, width // INPUTS_PER_TOKEN)  # that an expert can be calibrated on

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            tokens, ranks = (top_k_index == index).nonzero(as_tuple=True)
            rows, run = hidden_states[tokens], partial(self._run_expert, index)
            # A backward pass opens the expert again. Otherwise the graph would hold every one of them in float32.
            output = checkpoint(run, rows, use_reentrant=False) if rows.requires_grad else run(rows)
            total.index_add_(0, tokens, output * top_k_weights[tokens, ranks, None])
        return total

    def replay(self, output: Tensor) -> Forwards:
        return {self: returning(output)}

    def route(self, layer: Layer, stream: Stream[State]) -> tuple[Tensor, list[RoutedTokens]]:
        """The experts' input for every token of the stream, and the tokens of each expert."""
        batches = [[tensor.flatten(0, 1).cpu() for tensor in layer.arguments_of(self, state)] for state in stream]
        rows, chosen, weights = map(torch.cat, zip(*batches, strict=True))
        places = ((chosen == index).nonzero(as_tuple=True) for index in range(self.num_experts))
        return rows, [RoutedTokens(tokens, weights[tokens, ranks, None], stream.device) for tokens, ranks in places]

    def _run_expert(self, index: int, rows: Tensor) -> Tensor:
        return self.expert(index).module(rows)
