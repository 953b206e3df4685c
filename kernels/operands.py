"""What the norms, activations, MoE, recurrent layers and LoRA are told. Tensors are float32, on the device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "soft_cap", "clamped_silu", "relu2", "identity")
L2_EPS = 1e-6  # under the root of a delta rule's query and key lengths


class Norm(NamedTuple):
    """An RMS norm, or with a bias a layer norm, which takes the mean off first."""

    weight: Tensor  # [width]; or [groups, width] for an RMS norm in groups, where row i takes weight[i % groups]
    eps: float
    bias: Tensor | None = None
    post_norm: Tensor | None = None  # what is added to the residual gets an RMS norm of its own
    scale: float = 1.0  # multiplies the residual after the sum
    post_eps: float | None = None  # if it is not `eps`


class Activation(NamedTuple):
    """silu is x * sigmoid(slope * x), soft_cap is limit * tanh(x / limit), and relu2 is relu(x)².

    clamped_silu is gpt-oss's: the gate is cut off at `limit`, and up becomes clamp(up, -limit, limit) + 1.
    """

    name: str = "silu"
    slope: float = 1.0
    limit: float = 0.0


class Routing(NamedTuple):
    """An expert's share is the softmax or the sigmoid of its score. The `top_k` largest are chosen."""

    top_k: int
    normalizes: bool = True  # the chosen shares are divided by their sum
    scales: Tensor | None = None  # [experts]: multiplies the shares after that
    is_sigmoid: bool = False  # the rest is only for sigmoids
    bias: Tensor | None = None  # [experts]: added to the shares for the choice alone
    num_groups: int = 1  # of neighbouring experts. A group counts by the sum of its two best
    top_groups: int = 1  # only these have experts chosen
    eps: float = 1e-20  # added to the sum that normalizes


class PackedExperts(NamedTuple):
    """MLPs, from `pack_experts`."""

    gate_up: tuple[Any, ...]  # the two as one, or each apart
    down: Any
    activation: Activation
    is_gated: bool = True  # if not, `gate_up` is one projection, and all of it goes through the activation
    # Only for an `OffloadingBackend`. [experts] int32: each one's place in the stacks. One at -1 adds nothing.
    slots: Tensor | None = None


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps for each sequence. For Mamba, keys are B, queries C and key heads groups."""

    num_key_heads: int
    num_value_heads: int  # each key head serves several in a row
    key_dim: int
    value_dim: int
    conv_width: int
    max_drafts: int = 0  # drafted tokens in a row that it can take back

    @classmethod
    def of_conv(cls, num_channels: int, conv_width: int) -> "StateSpec":
        """A convolution alone, whose matrices are empty."""
        return cls(0, 1, 0, num_channels, conv_width)

    @property
    def num_channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def num_recent(self) -> int:
        return self.conv_width + self.max_drafts

    @property
    def num_updates(self) -> int:
        """A step reads one draft's while it writes the next one's, and a verified token lies between the two."""
        return 2 * self.max_drafts + 1 if self.max_drafts and self.key_dim else 0

    @property
    def update_width(self) -> int:
        return self.num_key_heads * self.key_dim + self.num_value_heads * (self.value_dim + 1)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one sequence's part of each tensor in `LayerState`."""
        return (
            (self.num_recent, self.num_channels),
            (self.num_value_heads, self.value_dim, self.key_dim),
            (self.num_updates, self.update_width),
            (2 if self.num_updates else 0,),
        )

    @property
    def num_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class LayerState:
    """A state that was never written may hold anything.

    Drafted tokens stay out of the matrices. Each leaves its update, S = S * kept + steps keyᵀ, and the next chunk
    first applies those that lie before its own start. So its position is all that says how many were accepted.

    `recent` and `updates` are rings: a token's row is its position, modulo their length.
    """

    spec: StateSpec
    recent: Tensor  # [states, num_recent, channels]: the last inputs
    matrices: Tensor  # [states, value heads, value_dim, key_dim]
    updates: Tensor  # [states, num_updates, update_width]: all heads' keys, then their steps, then what each keeps
    # [states, 2] int32: the tokens in the matrices, before the last chunk and after it. The convolution sets both, so
    # that no part of the recurrence reads what another writes.
    num_applied: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        """Those that are not empty."""
        return [part for part in (self.recent, self.matrices, self.updates, self.num_applied) if part.numel()]


class DeltaRule(NamedTuple):
    """Each channel is convolved over its last inputs and put through silu, and q and k are brought to length 1. Then:

    S *= exp(-rate * softplus(decay + bias));  S += sigmoid(strength) * (v - S k) kᵀ;  out = S q / sqrt(key_dim)
    """

    conv: Tensor  # [conv_width, channels]: the last row is for the token itself
    rates: Tensor  # [value heads]
    biases: Tensor


class Mamba(NamedTuple):
    """Mamba-2. Each channel is convolved over its last inputs and put through silu, which gives x, B and C. Then:

    dt = clamp(softplus(step + bias));  S = S * exp(-rate * dt) + dt * x Bᵀ;  out = S C + skip * x
    """

    conv: Tensor  # [conv_width, channels]: the last row is for the token itself
    conv_bias: Tensor | None  # [channels]
    rates: Tensor  # [value heads]
    biases: Tensor
    skips: Tensor
    min_step: float = 0.0
    max_step: float = math.inf


class Lora(NamedTuple):
    """The adapters of one linear layer, each in a slot. A fused layer has a part for each of its projections.

    Both matrices are contiguous, in one float type of any width. Rows past a part's rank may hold anything.
    """

    down: Tensor  # [slots, parts, max rank, inputs]: A
    up: Tensor  # [slots, max rank, outputs]: B, transposed and scaled
    ranks: Tensor  # [slots, parts] int32. It is 0 where an adapter leaves a part alone
    part_ends: tuple[int, ...]  # among the outputs
