"""The tensors of a model's file, and which of the original's each is made from. It inverts the reader's views."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from nybble.models.checkpoint.gguf.architecture import TENSOR_NAMES, Architecture, Change
from nybble.models.checkpoint.gguf.views import LAYER_PATH, names_in_file, parameter_names, tree_paths, within_layer
from nybble.models.layers.linear import Linear
from nybble.models.layers.mla import HeadsLinear
from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.calibration.mapping import HEAD, LayerMapping


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A `projection` or a `table` is rounded by the method. Another `matrix` may be rounded as it is written."""

    name: str
    role: Literal["projection", "table", "matrix", "parameter"]
    shape: tuple[int, ...]
    sources: tuple[str, ...]  # as the `LayerMapping` names its tensors. Those of experts are stacked
    layer: int | None
    rows: Tensor | None = None  # the source's row for each of the file's, as is the next for the columns
    columns: Tensor | None = None
    to_file: Callable[[Tensor], Tensor] | None = None
    offset: float = 0.0  # that the original has taken off a norm's weight
    is_transposed: bool = False  # each matrix of the stack

    @property
    def modules(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.sources]

    @property
    def num_weights(self) -> int:
        return math.prod(self.shape)

    def ordered(self, source: Tensor) -> Tensor:
        """Blocks run along a row, so this serves for their bytes too."""
        return source if self.rows is None else source[self.rows]

    def values(self, sources: Mapping[str, Tensor]) -> Tensor:
        """In float32, from the original's."""
        values = torch.cat([self.ordered(sources[name].detach().cpu()) for name in self.sources]).float() + self.offset
        if self.columns is not None:
            values = values[:, self.columns]
        if self.is_transposed:
            values = values.view(self.shape[0], -1, values.shape[-1]).mT
        return (self.to_file(values) if self.to_file else values).reshape(self.shape)


class Layout:
    def __init__(self, mapping: LayerMapping, architecture: Architecture, is_tied: bool) -> None:
        self._mapping = mapping
        self._names = {**TENSOR_NAMES, **architecture.tensor_names}
        self._changes = architecture.changes(mapping.native.config)
        self._projections = {name for shapes in mapping.units.values() for name in shapes}
        paths = tree_paths(mapping.native)
        if is_tied:
            del paths[mapping.tables[HEAD]]
        tensors = [tensor for module, path in paths.items() for tensor in self._tensors_of(module, path)]
        self.tensors = sorted(tensors, key=lambda tensor: -1 if tensor.layer is None else tensor.layer)

    def _tensors_of(self, module: nn.Module, path: str) -> Iterator[FileTensor]:
        in_layer = LAYER_PATH.fullmatch(f"{path}.")
        layer = int(in_layer[1]) if in_layer else None
        own = [name for name, tensor in module.named_parameters(recurse=False) if vars(tensor)["fill"] is None]
        for attribute, (source, mapped) in zip(own, self._mapping.vectors_of(module), strict=True):
            name, change = parameter_names(path, attribute, self._names)[0], self._change_of(f"{path}.{attribute}")
            # A convolution has a dimension of 1 between its channels and its taps.
            shape = change.shape or (mapped.shape[::2] if len(mapped.shape) == 3 else mapped.shape)
            tensor = FileTensor(name, "parameter", shape, (source,), layer, _inverse(change.rows))
            yield replace(tensor, to_file=change.to_file, offset=getattr(module, "offset", 0.0))
        if isinstance(module, HeadsLinear):
            yield from self._heads(module, path, layer)
        elif isinstance(module, Linear):
            yield from self._matrices(module, path, layer)

    def _matrices(self, linear: Linear, path: str, layer: int | None) -> Iterator[FileTensor]:
        """Projections are fused where transformers has them so. Experts' never are."""
        stacking = (linear.num_experts,) if isinstance(linear, ExpertsLinear) else ()
        by_expert = [self._mapping.matrices(linear, expert) for expert in range(math.prod(stacking))]
        parts = dict(linear.parts)
        is_apart = bool(parts) and (len(by_expert[0]) > 1 or by_expert[0][0].name.rpartition(".")[2] in parts)
        paths = [f"{path.rpartition('.')[0]}.{part}" for part in parts] if is_apart else [path]
        for own_path, matrices in zip(paths, zip(*by_expert, strict=True), strict=True):
            stem, change, first = names_in_file(own_path, self._names)[0], self._change_of(own_path), matrices[0]
            shape = *stacking, first.height, linear.in_features
            sources = tuple(f"{matrix.name}.weight" for matrix in matrices)
            orders = _inverse(change.rows), _inverse(change.columns)
            weight = FileTensor(f"{stem}.weight", self._role(first.name), shape, sources, layer, *orders)
            yield weight
            if linear.has_bias:
                biases = tuple(f"{matrix.name}.bias" for matrix in matrices)
                yield FileTensor(f"{stem}.bias", "parameter", shape[:-1], biases, layer, weight.rows)

    def _heads(self, linear: HeadsLinear, path: str, layer: int | None) -> Iterator[FileTensor]:
        """A stack of the heads' key matrices, each transposed, and one of their value matrices."""
        [whole] = self._matrices(linear, path, layer)
        halves = torch.arange(linear.out_features).view(linear.num_heads, -1).tensor_split([linear.key_dim], 1)
        for (half, shape), rows in zip(linear.head_shapes.items(), halves, strict=True):
            name = f"{names_in_file(f'{path}.{half}', self._names)[0]}.weight"
            stack = replace(whole, name=name, role="matrix", shape=(linear.num_heads, *shape), rows=rows.flatten())
            yield replace(stack, is_transposed=half == "keys")

    def _role(self, name: str) -> Literal["projection", "table", "matrix"]:
        return "projection" if name in self._projections else "table" if name in self._mapping.tables else "matrix"

    def _change_of(self, path: str) -> Change:
        return self._changes.get(within_layer(path), Change())


def _inverse(order: Tensor | None) -> Tensor | None:
    return None if order is None else order.argsort()
