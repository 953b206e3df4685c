"""The reference back end. Ops compute in float32 and round their results to `dtype`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.backend import CacheSpec, KernelChoice, LayerCache
from nybble.kernels.memory import CPU, allocate_cache, copy_blocks
from nybble.kernels.operands import Activation, Lora, Norm, PackedExperts, Routing
from nybble.kernels.reference import attention, linear, recurrent, sampling
from nybble.kernels.reference.linear import ReferenceWeight
from nybble.kernels.threads import torch_threads
from nybble.kernels.weights import Weight, WeightSpec, check_embedding


def activate(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """In float32."""
    name, slope, limit = activation
    gate = gate.float()
    if name == "clamped_silu" and up is not None:
        gate, up = gate.clamp_max(limit), up.float().clamp(-limit, limit) + 1
    match name:
        case "silu" | "clamped_silu":
            values = gate * (slope * gate).sigmoid()
        case "gelu" | "gelu_tanh":
            values = functional.gelu(gate, approximate="tanh" if name == "gelu_tanh" else "none")
        case "soft_cap":
            values = limit * (gate / limit).tanh()
        case "relu2":
            values = gate.relu().square()
        case _:
            values = {"relu": Tensor.relu, "sigmoid": Tensor.sigmoid, "identity": Tensor.clone}[name](gate)
    return values if up is None else values * up.float()


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


class ReferenceStack(list[ReferenceWeight]):
    device: torch.device


class ReferenceBackend:
    name = "reference"
    needs_float_cache = False

    def __init__(
        self, dtype: torch.dtype = torch.float32, device: torch.device = CPU, threads: int | None = None
    ) -> None:
        self.dtype, self.device, self._threads = dtype, device, threads

    def describe(self) -> str:
        return f"plain PyTorch on {self.device}"

    def stepping(self) -> AbstractContextManager[object]:
        return torch_threads(self._threads) if self._threads else nullcontext()

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        return KernelChoice("PyTorch, a few rows at a time", linear.count_bytes(spec))

    def pack(self, weight: Weight, bias: Tensor | None = None) -> ReferenceWeight:
        return linear.pack(weight, bias, self.device)

    def pack_experts(
        self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Tensor | None]]
    ) -> list[ReferenceWeight]:
        return [self.pack(*expert) for expert in experts]

    def between_graphs(self, work: Callable[[], None]) -> None:
        work()

    def experts_layout(self, stack: list[ReferenceWeight]) -> Hashable:
        return stack[0].spec

    def new_experts(self, like: list[ReferenceWeight], count: int, on_host: bool) -> ReferenceStack:
        stack = ReferenceStack([like[0]] * count)
        stack.device = CPU if on_host else self.device
        return stack

    def copy_experts(
        self, source: list[ReferenceWeight], target: ReferenceStack, pairs: Sequence[tuple[int, int]]
    ) -> None:
        for index, to_index in pairs:
            target[to_index] = source[index].to(target.device)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        return allocate_cache(spec, num_blocks, block_size, self.device)

    copy_blocks = staticmethod(copy_blocks)

    def embed(self, token_ids: Tensor, weight: ReferenceWeight) -> Tensor:
        check_embedding(weight.spec.kind)
        return weight.rows(token_ids).to(self.dtype)

    linear = project = staticmethod(linear.linear)

    def linear_heads(self, x: Tensor, weights: list[ReferenceWeight]) -> Tensor:
        return torch.stack([linear.linear(x[:, head], weight) for head, weight in enumerate(weights)], 1)

    def add(self, x: Tensor, y: Tensor | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return (x.float() * x_scale + (0 if y is None else y.float() * y_scale)).to(self.dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, next_weight: object = None
    ) -> tuple[Tensor, Tensor]:
        x, shape = x.float(), x.shape[1:]
        if norm.post_norm is not None:
            x = functional.rms_norm(x, shape, norm.post_norm, norm.post_eps or norm.eps)
        residual = (x.clone() if residual is None else residual.add_(x)).mul_(norm.scale)
        if norm.weight.ndim == 2:
            normed = functional.rms_norm(residual, shape, None, norm.eps).view(-1, *norm.weight.shape) * norm.weight
            normed = normed.flatten(0, 1)
        elif norm.bias is None:
            normed = functional.rms_norm(residual, shape, norm.weight, norm.eps)
        else:
            normed = functional.layer_norm(residual, shape, norm.weight, norm.bias, norm.eps)
        return normed.to(self.dtype), residual

    rope_write = staticmethod(attention.rope_write)
    latent_write = staticmethod(attention.latent_write)
    latent_attention = staticmethod(attention.latent_attention)
    attention = staticmethod(attention.attention)

    def activate(
        self,
        gate: Tensor,
        up: Tensor | None,
        activation: Activation,
        next_weight: object = None,
        in_place: bool = False,
    ) -> Tensor:
        values = activate(gate, up, activation)
        return gate.copy_(values) if in_place else values.to(self.dtype)

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        shares = scores.sigmoid() if routing.is_sigmoid else scores.softmax(1)
        merits = shares if routing.is_sigmoid else scores
        if routing.bias is not None:
            merits = merits + routing.bias
        if routing.num_groups > 1:
            groups = merits.unflatten(1, (routing.num_groups, -1))
            places = _best_first(groups.topk(2).values.sum(2)).argsort(1)
            merits = groups.masked_fill(places[..., None] >= routing.top_groups, -torch.inf).flatten(1)
        chosen = _best_first(merits)[:, : routing.top_k]
        shares = shares.gather(1, chosen)
        if routing.normalizes:
            shares /= shares.sum(1, keepdim=True) + routing.eps
        if routing.scales is not None:
            shares *= routing.scales[chosen]
        return chosen.int(), shares

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            index = expert if experts.slots is None else int(experts.slots[expert])
            if index < 0:
                continue
            tokens, ranks = (chosen == expert).nonzero().unbind(1)
            gate_up = torch.cat([linear.linear(x[tokens].float(), weights[index]) for weights in experts.gate_up], 1)
            gate, up = gate_up.chunk(2, 1) if experts.is_gated else (gate_up, None)
            out = linear.linear(activate(gate, up, experts.activation), experts.down[index])
            total[tokens] += out * shares[tokens, ranks, None]
        return total.to(x.dtype)

    delta_net = staticmethod(recurrent.delta_net)
    mamba = staticmethod(recurrent.mamba)
    short_conv = staticmethod(recurrent.short_conv)

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, slots: Tensor) -> Tensor:
        parts = [slice(start, end) for start, end in pairwise((0, *lora.part_ends))]
        for slot in slots[slots >= 0].unique().tolist():
            rows = slots == slot
            for outputs, down, rank in zip(parts, lora.down[slot], lora.ranks[slot].tolist(), strict=True):
                update = x[rows].float() @ down[:rank].float().T @ lora.up[slot, :rank, outputs].float()
                y[rows, outputs] = (y[rows, outputs] + update).to(y.dtype)
        return y

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        peaks = logits.amax(1)
        return peaks + (logits - peaks[:, None]).exp_().sum(1).log_()

    adjust = staticmethod(sampling.adjust)
    sample = staticmethod(sampling.sample)
