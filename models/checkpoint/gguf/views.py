"""Shows a GGUF file's tensors as transformers' checkpoint of the model would have them, still in their ggml types.

The model's tree says which tensors there must be. Each is checked under the file's name for it, and becomes a view
under the usual name, so that loading goes on as it does for safetensors.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nybble.models.checkpoint.gguf.architecture import TENSOR_NAMES, Architecture, Change
from nybble.models.checkpoint.gguf.store import BlockTensor, GgufStore
from nybble.models.checkpoint.names import StoredNames
from nybble.models.checkpoint.store import Shape, TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.checkpoint.views import FLOATS
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Gate, Linear
from nybble.models.layers.mla import HeadsLinear
from nybble.models.layers.moe import ExpertsLinear

LAYER_PATH = re.compile(r"model\.layers\.(\d+)\.(.*)")
SCALED_TYPES = ("NVFP4", "F8_E4M3")  # a matrix may have a factor of its own, in NAME.scale
NOT_FOR_WEIGHTS = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")
Decode = Callable[[BlockTensor], Tensor]


def add_views(model: CausalLM, store: GgufStore, architecture: Architecture, decode: Decode) -> None:
    """`decode` reads a quantized matrix as floats, for the small ones that stay unquantized."""
    views = _Views(model, store, architecture, decode)
    for module, path in views.paths.items():
        views.add(path, module)
    store.refuse_leftovers(store.unclaimed & store.tensors.keys())


class _Views:
    def __init__(self, model: CausalLM, store: GgufStore, architecture: Architecture, decode: Decode) -> None:
        self._model, self._store, self._decode = model, store, decode
        self._usual_names = StoredNames(model, TensorStore(store.name, {}))
        self._tensor_names = {**TENSOR_NAMES, **architecture.tensor_names}
        self._changes = architecture.changes(model.config)
        self._parameters: set[str] = set()  # the names in the file
        self.paths = tree_paths(model)
        self._module_at = {path: module for module, path in self.paths.items()}

    def add(self, path: str, module: nn.Module) -> None:
        for attribute, parameter in module.named_parameters(recurse=False):
            if vars(parameter)["fill"] is None:
                view = self._parameter(path, attribute, tuple(parameter.shape), getattr(module, "offset", 0.0))
                self._store.add_view(f"{self._usual_names[module]}.{vars(parameter)['stored_as'] or attribute}", view)
        for unused in getattr(module, "unused_names", ()):
            for stem in self._names_of(f"{path}.{unused}"):
                self._store.unclaimed -= {f"{stem}.{suffix}" for suffix in ("weight", "bias", "scale")}
        is_tied_head = module is self._model.lm_head and self._model.config.tied_head
        if isinstance(module, HeadsLinear):
            self._add_heads(path, module)
        elif isinstance(module, Linear) and not is_tied_head:
            self._add_linear(path, module)

    def _parameter(self, path: str, attribute: str, shape: Shape, offset: float) -> StoredTensor:
        """A file has each norm weight as it multiplies, where the original may have it less an `offset`."""
        names = parameter_names(path, attribute, self._tensor_names)
        name = next((name for name in names if name in self._store.tensors), names[0])
        self._parameters.add(name)
        change = self._change_of(f"{path}.{attribute}")
        stored_shape = change.shape or shape
        stored = self._floats(_rows_of(self._take(name, stored_shape), 0, math.prod(stored_shape[:-1])))

        def read() -> Tensor:
            values = stored.read().float().view(shape)
            values = values if change.rows is None else values[change.rows]
            return (change.values(values) if change.values else values) - offset

        return _computed(stored, shape, read)

    def _add_linear(self, path: str, linear: Linear) -> None:
        """Projections of one input may be fused in the file. Only experts stay so, since their rows may alternate."""
        parent, stem, height = path.rpartition(".")[0], self._stem(path), linear.out_features
        is_fused = f"{stem}.weight" in self._store.tensors
        if not linear.parts or (is_fused and isinstance(linear, ExpertsLinear)):
            own = self._usual_names[linear].rpartition(".")[2]
            self._add_matrix(linear, own, stem, height, range(height), self._change_of(path))
            return
        stems = {part: self._stem(f"{parent}.{part}") for part, _ in linear.parts}
        # A gate may lie beside fused queries, keys and values. Phi-3's fused MLP has the name of its last part.
        beside = {part for part in stems if stems[part] != stem and f"{stems[part]}.weight" in self._store.tensors}
        apart = beside if is_fused else set(stems)
        height -= sum(size for part, size in linear.parts if part in apart)
        unused_names = getattr(self._module_at.get(parent), "unused_names", ())
        if is_fused and unused_names:  # their rows may follow
            height = max(height, math.prod(self._store.shape_of(f"{stem}.weight")[:-1]))
        start = 0
        for part, size in linear.parts:
            change = self._change_of(f"{parent}.{part}")
            if part in apart:
                self._add_matrix(linear, part, stems[part], size, range(size), change)
            else:
                self._add_matrix(linear, part, stem, height, range(start, start + size), change)
                start += size

    def _add_heads(self, path: str, linear: HeadsLinear) -> None:
        """A file has the whole matrix, or a stack of the heads' key matrices and one of their value matrices."""
        stacks = {half: f"{self._stem(f'{path}.{half}')}.weight" for half in linear.head_shapes}
        if f"{self._stem(path)}.weight" in self._store.tensors:
            self._store.unclaimed -= set(stacks.values())  # some files have both
            self._add_linear(path, linear)
            return
        for half, (height, width) in linear.head_shapes.items():
            stack = self._take(stacks[half], (linear.num_heads, height, width))
            name = f"{self._usual_names[linear]}.{half}.weight"
            self._store.add_view(name, _rows_of(stack, 0, linear.num_heads * height))

    def _add_matrix(self, linear: Linear, own: str, stem: str, height: int, rows: range, change: Change) -> None:
        """Shows these `rows` of the file's matrix `stem`, or of each expert's, as the projection named `own`."""
        parent = self._usual_names[linear].rpartition(".")[0]
        store, width = self._store, linear.in_features
        stacking = (linear.num_experts,) if isinstance(linear, ExpertsLinear) else ()
        weight = self._take(f"{stem}.weight", (*stacking, height, width))
        bias = scales = None
        if linear.has_bias or f"{stem}.bias" in store.tensors:  # the loader allows a needless one that is all 0
            bias = self._small(f"{stem}.bias", (*stacking, height))
        is_scaled = store.infos[weight.name].type.name in SCALED_TYPES
        if is_scaled:
            scales = self._scales(f"{stem}.scale", weight, math.prod(stacking))
        for index in range(math.prod(stacking)):
            view_name = f"{parent}.{index}.{own}" if stacking else f"{parent}.{own}".lstrip(".")
            start = index * height + rows.start
            matrix = _reordered(_rows_of(weight, start, len(rows)), change.rows)
            if isinstance(linear, Gate) and not is_scaled:
                matrix = self._floats(matrix)
            store.add_view(f"{view_name}.weight", _with_columns(matrix, change.columns))
            if bias:
                values = _reordered(_rows_of(bias, start, len(rows)), change.rows)
                store.add_view(f"{view_name}.bias", replace(values, shape=(len(rows),)))
            if scales:
                store.add_view(f"{view_name}.weight_scale", replace(_rows_of(scales, index, 1), shape=(1,)))

    def _small(self, name: str, shape: Shape) -> StoredTensor:
        """As floats, one in each row."""
        tensor = self._floats(_rows_of(self._take(name, shape), 0, math.prod(shape[:-1])))
        return replace(tensor, shape=(math.prod(shape), 1))

    def _scales(self, name: str, weight: StoredTensor, count: int) -> StoredTensor:
        """The converter leaves out factors of 1. Gemma 4 has its experts' among its parameters."""
        if name not in self._store.tensors or name in self._parameters:
            return _computed(weight, (count, 1), lambda: torch.ones(count))
        return self._small(name, (count,))

    def _take(self, name: str, shape: Shape) -> StoredTensor:
        self._store.check_shape(name, shape)
        tensor, tensor_type = self._store.claim(name, None), self._store.infos[name].type
        if tensor_type.name in NOT_FOR_WEIGHTS:
            raise self._store.damaged(tensor, f"has the type {tensor_type.name}, in which no weights are stored")
        return tensor

    def _floats(self, matrix: StoredTensor) -> StoredTensor:
        if isinstance(matrix, BlockTensor):
            return _computed(matrix, (matrix.shape[0], matrix.width), lambda: self._decode(matrix))
        return matrix if matrix.dtype in FLOATS else _computed(matrix, matrix.shape, matrix.read)

    def _names_of(self, path: str) -> list[str]:
        return names_in_file(path, self._tensor_names)

    def _stem(self, path: str) -> str:
        """A matrix's name without .weight."""
        stems = self._names_of(path)
        return next((stem for stem in stems if f"{stem}.weight" in self._store.tensors), stems[0])

    def _change_of(self, path: str) -> Change:
        return self._changes.get(within_layer(path), Change())


def tree_paths(model: CausalLM) -> dict[nn.Module, str]:
    paths: dict[nn.Module, str] = {model: ""}
    for parent in model.modules():
        for name, child in parent.named_children():
            paths.setdefault(child, vars(child).get("path") or f"{paths[parent]}.{name}".lstrip("."))
    return paths


def parameter_names(path: str, attribute: str, tensor_names: Mapping[str, str | Sequence[str]]) -> list[str]:
    """A family names the parameter itself, or its module."""
    if within_layer(own_path := f"{path}.{attribute}") in tensor_names:
        return names_in_file(own_path, tensor_names)
    return [f"{stem}.{attribute}" for stem in names_in_file(path, tensor_names)]


def names_in_file(path: str, tensor_names: Mapping[str, str | Sequence[str]]) -> list[str]:
    """What the family gives no name keeps its own."""
    names = tensor_names.get(within_layer(path), within_layer(path))
    in_layer = LAYER_PATH.fullmatch(path)
    prefix = f"blk.{in_layer[1]}." if in_layer else ""
    return [prefix + name for name in ([names] if isinstance(names, str) else names)]


def within_layer(path: str) -> str:
    in_layer = LAYER_PATH.fullmatch(path)
    return in_layer[2] if in_layer else path


def _rows_of(tensor: StoredTensor, start: int, count: int) -> StoredTensor:
    """As a matrix. The rows of a stack are counted through all of its matrices."""
    offset, width = start * tensor.shape[-1], tensor.shape[-1]
    return replace(tensor, shape=(count, width), fill=lambda out, first: tensor.fill(out, offset + first))


def _reordered(matrix: StoredTensor, order: Tensor | None) -> StoredTensor:
    """It is read by whole rows, and each run of rows that are neighbours in the file at once."""
    if order is None:
        return matrix
    width = matrix.shape[1]

    def fill(out: Tensor, first: int) -> None:
        wanted, places = order[first // width :][: len(out) // width].sort()
        rows = out.view(torch.uint8).view(len(wanted), -1)
        ends = [*(wanted.diff() != 1).nonzero().flatten().add(1).tolist(), len(wanted)]
        for start, end in zip([0, *ends], ends, strict=False):
            run = matrix.read(slice(int(wanted[start]), int(wanted[start]) + end - start))
            rows.numpy()[places[start:end].numpy()] = run.view(torch.uint8).numpy()  # torch would go byte by byte

    return replace(matrix, fill=fill)


def _with_columns(matrix: StoredTensor, order: Tensor | None) -> StoredTensor:
    """Quantized columns share their scales, so they stay in place, and the kernels reorder the inputs."""
    if order is None:
        return matrix
    if isinstance(matrix, BlockTensor):
        return replace(matrix, column_order=order.argsort())
    width = matrix.shape[1]

    def fill(out: Tensor, first: int) -> None:
        rows = matrix.read(slice(first // width, (first + len(out)) // width))
        out.copy_(rows[:, order].flatten())

    return replace(matrix, fill=fill)


def _computed(origin: StoredTensor, shape: Shape, read: Callable[[], Tensor]) -> StoredTensor:
    def fill(out: Tensor, first: int) -> None:
        out.copy_(read().flatten()[first : first + len(out)])

    return StoredTensor(origin.name, origin.file_name, torch.float32, shape, fill)
