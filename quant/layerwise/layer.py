"""One decoder layer as the methods see it: two halves, each with two stages of projections that share an input."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Positions = Callable[[Tensor], dict]  # a batch's rotary embedding and mask, as arguments of the attention module


@dataclass(frozen=True)
class Stage:
    """Projections of one input. Engines fuse them, so they get the same bits."""

    name: str
    linears: dict[str, nn.Linear]  # by their names in the checkpoint

    @property
    def width(self) -> int:
        return next(iter(self.linears.values())).in_features

    def weight(self) -> Tensor:
        return torch.cat([linear.weight for linear in self.linears.values()])

    def rows(self) -> dict[str, slice]:
        """Where each projection is in `weight`."""
        ends = [0, *accumulate(linear.out_features for linear in self.linears.values())]
        return {name: slice(*bounds) for name, bounds in zip(self.linears, pairwise(ends), strict=True)}

    def set_weight(self, weight: Tensor) -> None:
        for name, rows in self.rows().items():
            self.linears[name].weight.copy_(weight[rows])


@dataclass(frozen=True)
class Half:
    """x + last(mix(norm(x))), where `mix` starts with the projections of `first`."""

    norm: nn.Module
    module: nn.Module
    first: Stage
    last: Stage
    # Rows of a projection in `first` that `last` takes in linearly: the values, or the MLP's up projection.
    carrier: tuple[str, slice]
    positions: Positions | None  # None for the MLP
    head_dim: int  # 1 for the MLP
    dtype: torch.dtype  # of the matmuls

    @property
    def projection(self) -> nn.Linear:
        return next(iter(self.last.linears.values()))

    @property
    def carrier_linear(self) -> nn.Linear:
        return self.first.linears[self.carrier[0]]

    def by_carrier_row(self, columns: Tensor) -> Tensor:
        """The last axis, the columns of `last`, as [kv heads, query heads that share one, head_dim]."""
        num_rows = self.carrier[1].stop - self.carrier[1].start
        return columns.unflatten(-1, (num_rows // self.head_dim, -1, self.head_dim))

    def mix(self, normed: Tensor) -> Tensor:
        """The input of `last`."""
        name, projection = next(iter(self.last.linears)).rpartition(".")[2], self.projection
        setattr(self.module, name, nn.Identity())
        try:
            with self._autocast(normed):
                if self.positions is None:
                    return self.module(normed)
                # A GPU's fused attention sums its gradients in any order, and a rerun must give the same tensors.
                with sdpa_kernel(SDPBackend.MATH) if normed.is_cuda and torch.is_grad_enabled() else nullcontext():
                    return self.module(normed, **self.positions(normed))[0]
        finally:
            setattr(self.module, name, projection)

    def mixed(self, x: Tensor) -> Tensor:
        return self.mix(self.norm(x))

    def project(self, mixed: Tensor) -> Tensor:
        with self._autocast(mixed):
            return self.projection(mixed)

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.project(self.mixed(x))

    def _autocast(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)


@dataclass(frozen=True)
class Layer:
    """Its parameters are float32, and methods change them in place."""

    index: int
    name: str
    module: nn.Module
    attention: Half
    mlp: Half
    stored_dtypes: dict[str, torch.dtype] = field(repr=False)  # of each parameter, by its name in the checkpoint

    @property
    def halves(self) -> tuple[Half, Half]:
        return self.attention, self.mlp

    @property
    def stages(self) -> list[Stage]:
        return [stage for half in self.halves for stage in (half.first, half.last)]

    @property
    def linears(self) -> dict[str, nn.Linear]:
        return {name: linear for stage in self.stages for name, linear in stage.linears.items()}

    def vectors(self) -> Iterator[tuple[str, Tensor]]:
        """The norms and biases, in the types that the checkpoint has them in."""
        for name, parameter in self.module.named_parameters(self.name):
            if parameter.ndim == 1:
                yield name, parameter.detach().to("cpu", self.stored_dtypes[name])

    def as_stored(self, parameter: Tensor, values: Tensor) -> Tensor:
        """`values` as they would come back from the file, were they saved as `parameter`."""
        name = next(name for name, each in self.module.named_parameters(self.name) if each is parameter)
        return values.to(self.stored_dtypes[name]).float()

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.attention(x))


def split_layer(module: nn.Module, name: str, positions: Positions, dtype: torch.dtype) -> tuple[Half, Half]:
    def half(norm: str, part: str, last: str, carriers: tuple[str, str], positions: Positions | None) -> Half:
        inner, prefix = module.get_submodule(part), f"{name}.{part}"
        first = {f"{prefix}.{key}": child for key, child in inner.named_children() if isinstance(child, nn.Linear)}
        projection = first.pop(f"{prefix}.{last}")
        carrier = next(f"{prefix}.{key}" for key in carriers if hasattr(inner, key))
        # In a fused projection the carrier's rows come last.
        stop = first[carrier].out_features
        rows = slice(stop - projection.in_features // getattr(inner, "num_key_value_groups", 1), stop)
        stages = Stage(f"{prefix}.{carriers[1]}", first), Stage(f"{prefix}.{last}", {f"{prefix}.{last}": projection})
        head_dim = getattr(inner, "head_dim", 1)
        return Half(module.get_submodule(norm), inner, *stages, (carrier, rows), positions, head_dim, dtype)

    return (
        half("input_layernorm", "self_attn", "o_proj", ("v_proj", "qkv_proj"), positions),
        half("post_attention_layernorm", "mlp", "down_proj", ("up_proj", "gate_up_proj"), None),
    )
