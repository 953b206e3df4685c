"""Which of a model's weights are in host memory. Deciding it reads none of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from nybble.display import format_bytes
from nybble.engine.graph_cache import MAX_CAPTURED_TOKENS
from nybble.engine.options import EngineOptions
from nybble.kernels.backend import Backend
from nybble.models.layers.moe import Experts


class ExpertPool(NamedTuple):
    """MoE layers whose experts are stored alike, and so share slots on the GPU. Any one layer's fit there."""

    ops: tuple[Experts, ...]
    num_slots: int


@dataclass(frozen=True)
class Offload:
    layers: tuple[nn.Module, ...] = ()  # they run on the CPU, and their KV caches and states are there too
    layer_indexes: tuple[int, ...] = ()
    pools: tuple[ExpertPool, ...] = ()
    num_bytes: int = 0  # of the weights, by which the GPU holds less
    host_bytes: int = 0  # what they take on the host, which also has the experts that are in slots
    host_spare_bytes: int = 0  # beside those
    host: Backend | None = None  # if the CPU computes anything
    why_only_copies: str = ""  # if the CPU runs no expert, and so needs none in its own layout
    # Of the model's `attention_specs` and `state_specs`, those of `layers`.
    cache_indexes: frozenset[int] = frozenset()
    state_indexes: frozenset[int] = frozenset()
    step_tokens: int | None = None  # the default, if it is not the GPU's

    def __bool__(self) -> bool:
        return bool(self.layers or self.pools)

    @property
    def runs_experts_on_cpu(self) -> bool:
        return bool(self.pools) and not self.why_only_copies

    @property
    def cached_share(self) -> float:
        """Of the experts in host memory, those that the GPU has too."""
        num_experts = sum(op.num_experts for pool in self.pools for op in pool.ops)
        return sum(pool.num_slots for pool in self.pools) / (num_experts or 1)

    def defaults(self, options: EngineOptions) -> EngineOptions:
        """The host is busy within such a step, so launching the next one early would only hold its tokens back."""
        if not self:
            return options
        num_tokens = options.max_num_batched_tokens or self.step_tokens
        return replace(options, async_scheduling=bool(options.async_scheduling), max_num_batched_tokens=num_tokens)

    def describe(self) -> str:
        """For people."""
        parts = []
        if self.layers:
            parts.append(f"{_count(len(self.layers), 'layer')} on the CPU")
        if ops := [op for pool in self.pools for op in pool.ops]:
            num_slots, num_experts = sum(pool.num_slots for pool in self.pools), sum(op.num_experts for op in ops)
            layers = _count(len(ops), "layer")
            parts.append(f"the {num_experts:,} experts of {layers}, of which the GPU keeps {num_slots:,}")
        return f"{format_bytes(self.num_bytes)}, in {format_bytes(self.host_bytes)} of host memory: {'; '.join(parts)}"

    def describe_steps(self, has_graphs: bool) -> str:
        sentences = []
        if self.pools and self.why_only_copies:
            sentences.append(f"An expert that the GPU lacks is copied there, because {self.why_only_copies}.")
        elif self.pools:
            sentences.append("An expert that the GPU lacks is copied there or runs on the CPU, whichever is quicker.")
        if has_graphs:
            sentences.append(
                f"Graphs are cut wherever a step goes to the host, and steps of over {MAX_CAPTURED_TOKENS} tokens "
                "have none."
            )
        return " ".join(sentences)


NO_OFFLOAD = Offload()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
