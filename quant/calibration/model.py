"""A checkpoint's model with no weights in memory but those of the layer that is asked for."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from nybble.errors import CheckpointError
from nybble.kernels.weights import DenseWeight, Weight
from nybble.models.checkpoint.tensor_files import StoredTensor, computed_by_rows
from nybble.models.checkpoint.views import FLOATS
from nybble.models.layers.linear import Linear
from nybble.models.layers.moe import Experts, ExpertsLinear
from nybble.quant.calibration import hooks
from nybble.quant.calibration.activations import HIDDEN, TOKEN_IDS, State, Stream
from nybble.quant.calibration.layer import ACTIVATION_POWERS, Layer, LinearGroup, Projection, SmoothedRows, Sublayer
from nybble.quant.calibration.mapping import HEAD, LayerMapping, Matrix
from nybble.quant.calibration.moe import ExpertMlp, MoE
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pending import PendingExperts
from nybble.quant.pending_heads import PendingHeads

TABLE_SLICE_ELEMENTS = 2**22


def _keep_few_cpu_kernels() -> None:
    """torch and oneDNN each keep a bfloat16 kernel for 1,024 shapes, in 300 MB, and each expert brings new shapes."""
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):  # read at the first such matmul
        os.environ.setdefault(variable, "128")


class LinearValues(NamedTuple):
    """As compact as the checkpoint has them."""

    weights: list[Weight]
    bias: Tensor | None


class LayerwiseModel:
    """It opens the weights only when it is first asked about them. `dtype` is that of the matmuls."""

    def __init__(
        self,
        source: SourceModel,
        device: torch.device,
        dtype: torch.dtype,
        rounds_inputs: bool = True,
        is_quick: bool = False,
    ) -> None:
        """`rounds_inputs`: where the checkpoint was made for that. `is_quick`: see `quick_matmul`."""
        _keep_few_cpu_kernels()
        self.source, self.device, self.dtype = source, device, dtype
        self.mapping = mapping = LayerMapping(source.original_config, source.files.name, dtype)
        self.config = mapping.native.config  # on the transformers path, with the layers and sizes that a trace found
        self.embedding = mapping.names[mapping.native.model.embed_tokens]
        self._hf_layers: Any = mapping.hf.get_submodule(mapping.paths[mapping.native.model.layers])
        self._stored_name = cache(self._find_stored_name)
        self._rounds_inputs, self._is_quick = rounds_inputs, is_quick
        # A tensor is copied in pieces, and the matrices of one linear layer in turn.
        self._last_linear = lru_cache(1)(self._read_linear)
        self._last_table = lru_cache(1)(self._table_reader)

    def layer(self, index: int) -> Layer:
        mapping, native = self.mapping, self.mapping.native.model.layers[index]
        module = self._on_device(copy.deepcopy(self._hf_layers[index]))

        def relative(path: str) -> str:
            return path.removeprefix(mapping.paths[native]).lstrip(".")

        def find(path: str) -> nn.Module:
            return module.get_submodule(relative(path))

        tensors = self._fill(native.modules(), find)
        parts: list[Sublayer | MoE] = []
        for part in mapping.parts[index]:
            if isinstance(part, Experts):
                moe = MoE(mapping.names[part], part, partial(self._expert, part, cache(self._read_linear)))
                module.set_submodule(relative(mapping.paths[part]), moe)
                parts.append(moe)
            else:
                parts.append(mapping.sublayer(part, find))
        return Layer(mapping.names[native], module, parts, tensors, self._dtype_of, self._arguments_of(index))

    def embed(self, batches: Sequence[Tensor]) -> Stream[State]:
        """The first layer's input."""
        return Stream(list(batches), self.device).map(lambda ids: {HIDDEN: self._call_of(0, ids)[0], TOKEN_IDS: ids})

    def logits(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """From the last layer's output, [tokens, hidden]. `head` is the matmul, which the model may scale or cap."""
        skipped = self._as_layer_output(hidden[:, None])
        forwards: dict[nn.Module, Any] = dict.fromkeys(self._hf_layers, lambda *args, **kwargs: skipped)
        hf_head = self._hf.get_submodule(self.mapping.paths[self.mapping.native.lm_head])
        forwards[hf_head] = lambda x: (head(x.flatten(0, 1)).float() + self._head_bias).unsqueeze(1)
        token_ids = torch.zeros(len(hidden), 1, dtype=torch.long, device=self.device)
        with hooks.replaced(forwards):
            return self._hf(input_ids=token_ids, use_cache=False).logits.squeeze(1)

    def head(self, dtype: torch.dtype) -> Tensor:
        native = self.mapping.tables[HEAD]
        head = torch.empty(native.out_features, native.in_features, dtype=dtype, device=self.device)
        for rows, values in self.table_slices(HEAD):
            head[rows] = values
        return head

    def table_slices(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """An embedding or the head in float32, a few rows at a time."""
        table, read = self.mapping.tables[name], self._table_reader(name)
        step = max(TABLE_SLICE_ELEMENTS // table.in_features, 1)
        for start in range(0, table.out_features, step):
            rows = slice(start, min(start + step, table.out_features))
            yield rows, self._parameter(f"{name}.weight", read(rows))

    def stored(self, name: str) -> StoredTensor:
        """This tensor of the output, with the source's values, in floats even where the source has it quantized."""
        tensor, loader, store = self.mapping.tensors[name], self.source.loader, self.source.checkpoint.store
        is_head_bias = name == f"{HEAD}.bias"  # which a tied head keeps under its own name
        module = loader.names[loader.model.lm_head] if is_head_bias else self._stored_name(tensor.module)
        key = f"{module}.{tensor.suffix}"
        is_floats = key in store and store[key].dtype in FLOATS
        if not tensor.rows or (is_floats and name.rpartition(".")[0] in self.mapping.tables):
            return store.claim(key, FLOATS)
        dtype = store[key].dtype if is_floats else self.stored_dtype
        return computed_by_rows(name, dtype, tensor.shape, partial(self._rows, name))

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """Going by the final norm, or else by another tensor outside the layers. A merged adapter changes neither."""
        if gguf := self.source.checkpoint.gguf:  # its norms are always float32
            embedding = gguf.tensors["token_embd.weight"].dtype
            return embedding if embedding in FLOATS and not self.source.format else torch.bfloat16
        native, tensors = self.mapping.native, self.mapping.tensors
        skipped = {*native.model.layers.modules(), *self.mapping.tables.values()}
        norms = [name for name, tensor in tensors.items() if tensor.module is native.model.norm]
        others = [name for name, tensor in tensors.items() if tensor.module not in skipped]
        return self._dtype_of([*norms, *others, f"{self.embedding}.weight"][0])

    def published_name(self, name: str) -> str:
        """In the files. Beside a vision tower, the language model stays where the source has it."""
        if self.mapping.wrapped:
            return self._name_in_source(name)
        if not isinstance(self.source.checkpoint.config.get("text_config"), dict):
            return name
        root = self.mapping.native.get_submodule(HEAD if name.startswith(HEAD) else "model")
        return self.source.loader.names[self._twins[root]] + name.removeprefix(self.mapping.names[root])

    def _name_in_source(self, name: str) -> str:
        """Of a tensor or a module, before transformers renamed it."""
        loader = self.source.loader
        if name in (HEAD, f"{HEAD}.weight", f"{HEAD}.bias"):  # other modules may be under that name
            name = loader.names[loader.model.lm_head] + name.removeprefix(HEAD)
        return loader.checkpoint.store.stored_names.get(name) or loader.reader.module(name, 0, 0).stored_name

    @cached_property
    def _head_bias(self) -> Tensor | float:
        bias = self.source.loader.linears[self.source.loader.model.lm_head].read_bias()
        return 0.0 if bias is None else bias.to(self.device)

    @cached_property
    def _twins(self) -> dict[nn.Module, Any]:
        """The loader's tree is made only once the weights are there."""
        return dict(zip(self.mapping.native.modules(), self.source.loader.model.modules(), strict=True))

    @cached_property
    def _hf(self) -> nn.Module:
        """transformers' model, with what lies outside its layers. An embedding gets only the rows that a call needs."""
        mapping, model = self.mapping, self._on_device(self.mapping.hf)
        skipped = {*mapping.native.model.layers.modules(), *mapping.tables.values()}
        self._fill((module for module in mapping.native.modules() if module not in skipped), model.get_submodule)
        for name, table in mapping.tables.items():
            module: Any = model.get_submodule(mapping.paths[table])
            module.weight = self._parameter(name, torch.empty(0))  # some models ask for its device
            if name != HEAD:
                module.register_forward_pre_hook(self._row_loader(name))
        return model

    def _row_loader(self, name: str) -> Callable[[nn.Module, tuple], Tensor]:
        read = self._table_reader(name)
        row_of = cache(lambda token_id: read(slice(token_id, token_id + 1)))

        def load_rows(embedding: nn.Module, args: tuple) -> Tensor:
            token_ids, places = args[0].unique(return_inverse=True)
            rows = torch.cat([row_of(token_id) for token_id in token_ids.tolist()])
            embedding.weight = self._parameter(f"{name}.weight", rows)
            return places

        return load_rows

    def _call_of(self, index: int, token_ids: Tensor) -> tuple[Tensor, hooks.Arguments]:
        """The embedded tokens, and what else the model passes to this layer. The layers before it are skipped."""
        embedded = []

        def skip(*args: Any, **kwargs: Any) -> Any:
            embedded.append(hooks.first_argument(*args, **kwargs))
            return self._as_layer_output(embedded[-1])

        run = partial(self._hf, input_ids=token_ids, use_cache=False)
        with torch.no_grad(), hooks.replaced(dict.fromkeys(self._hf_layers, skip)):
            args, kwargs = hooks.arguments_of(self._hf_layers[index], run)
        skip(*args, **kwargs)
        hidden = embedded[-1]
        if not torch.equal(hidden, embedded[0]):
            raise CheckpointError(
                f"{self.source.files.name} cannot be run a layer at a time: transformers' {self.config.family} model "
                "changes the hidden state between its layers."
            )
        kwargs.pop("hidden_states", None)
        return hidden, (args[1:], kwargs)

    def _as_layer_output(self, hidden: Tensor) -> Any:
        return (hidden, None) if self.mapping.wrapped and self.mapping.wrapped.layers_return_tuples else hidden

    def _arguments_of(self, index: int) -> Callable[[State], hooks.Arguments]:
        """Kept for each batch. Most are the same for batches of one shape, such as a mask, and those are kept once."""
        by_batch: dict[tuple, hooks.Arguments] = {}
        by_shape: dict[torch.Size, hooks.Arguments] = {}

        def compact(value: Any, earlier: Any = None) -> Any:
            if not isinstance(value, Tensor):
                return value
            return earlier if earlier is not None and torch.equal(value, earlier) else value.clone()

        def arguments(state: State) -> hooks.Arguments:
            token_ids = state[TOKEN_IDS]
            key = token_ids.shape, token_ids.cpu().numpy().tobytes()
            if key not in by_batch:
                earlier = [by_shape[token_ids.shape]] if token_ids.shape in by_shape else []
                by_batch[key] = tree_map(compact, self._call_of(index, token_ids)[1], *earlier)
                by_shape[token_ids.shape] = by_batch[key]
            return by_batch[key]

        return arguments

    def _expert(self, native: Experts, read: Callable[[Linear, int], LinearValues], index: int) -> Layer:
        name, groups = f"{self.mapping.names[native]}.{index}", []
        biases: dict[str, Tensor] = {}
        for linear in (native.gate_up_proj, native.down_proj):
            matrices = self.mapping.matrices(linear, index)
            projections = {
                matrix.name: Projection(linear.in_features, matrix.height, linear.has_bias, self.dtype)
                for matrix in matrices
            }
            biases |= self._fill_linear(matrices, projections.values(), read(linear, index))
            groups.append(projections)
        *_, (up_name, up) = groups[0].items()
        [(down_name, down)] = groups[1].items()
        activation = native.activation.name
        power = 1 if native.is_gated else ACTIVATION_POWERS.get(activation)
        smoothing = None
        if power and activation != "clamped_silu":
            smoothing = SmoothedRows(up_name, slice(0, up.out_features), power=power)
        mlp = ExpertMlp(groups[0].values(), down, native.activation)
        first, last = LinearGroup(f"{name}.gate_up_proj", groups[0]), LinearGroup(down_name, groups[1], smoothing)
        return Layer(name, mlp, [Sublayer([first, last], mlp, is_skippable=True)], biases, self._dtype_of)

    def _fill(self, modules: Iterable[nn.Module], find: Callable[[str], Any]) -> dict[str, Tensor]:
        """Reads these modules of the tree into transformers'. Returns the tensors that are not to be quantized."""
        mapping = self.mapping
        unquantized: dict[str, Tensor] = {}
        for module in modules:
            if isinstance(module, ExpertsLinear):
                continue
            if isinstance(module, Linear):
                matrices = mapping.matrices(module)
                targets = [find(matrix.path) for matrix in matrices]
                unquantized |= self._fill_linear(matrices, targets, self._read_linear(module))
            for name, tensor in mapping.vectors_of(module):
                values = self.stored(name).read().float()
                vector = self.source.loader.vectors.get((self._twins[module], tensor.suffix))
                if vector and vector.factors:  # equalized by --quantization
                    offset = getattr(module, "offset", 0.0)
                    values = (values + offset) * vector.factors() - offset
                unquantized[name] = self._parameter(name, values)
                setattr(find(tensor.path), tensor.suffix, unquantized[name])
        return unquantized

    def _fill_linear(self, matrices: list[Matrix], targets: Iterable[Any], values: LinearValues) -> dict[str, Tensor]:
        """A quantized one computes as its format says, with rounded inputs where it has them."""
        # Experts are filled again for every batch, so unquantized ones travel to the device as they are stored.
        parts = (part.values if isinstance(part, DenseWeight) else part.dequantize() for part in values.weights)
        whole = torch.cat([part.to(self.device) for part in parts])
        unquantized = {}
        for matrix, target in zip(matrices, targets, strict=True):
            target.weight = self._parameter(f"{matrix.name}.weight", whole[matrix.rows])
            if isinstance(target, Projection):
                target.is_quick = self._is_quick
                rounds_inputs = self._rounds_inputs and all(part.spec.eight_bit_inputs for part in values.weights)
                target.input_kind = values.weights[0].spec.kind if rounds_inputs else "dense"
            else:
                unquantized[f"{matrix.name}.weight"] = target.weight
            if values.bias is not None:
                target.bias = self._parameter(f"{matrix.name}.bias", values.bias[matrix.rows].clone())
                unquantized[f"{matrix.name}.bias"] = target.bias
        return unquantized

    def _read_linear(self, linear: Linear, expert: int = 0) -> LinearValues:
        pending = self.source.loader.linears[self._twins[linear]]
        if isinstance(pending, PendingExperts):  # in the tree's order of rows: the gate's, then up's
            pending = pending.experts[expert]
            return LinearValues([pending.read(index) for index in range(len(pending.parts))], pending.read_bias())
        if isinstance(pending, PendingHeads):
            return LinearValues([pending.read_whole()], None)
        if order := pending.linear.fused_order:  # a GGUF file has it in parts, and in another order
            whole = torch.cat([part.read().dequantize() for part in pending.parts])
            return LinearValues([DenseWeight(whole[order().argsort()])], None)
        # In the order in which they are stored, which is transformers'.
        return LinearValues([part.read() for part in pending.parts], pending.bias() if pending.bias else None)

    def _table_reader(self, name: str) -> Callable[[slice], Tensor]:
        table, reader = self.mapping.tables[name], self.source.loader.reader
        module = reader.module(self._stored_name(table), table.out_features, table.in_features)
        stored = reader.open(module)
        if stored.spec.kind == "dense":
            return module.claim("weight", FLOATS).read
        whole = stored.read()
        return lambda rows: whole.rows(rows).dequantize()

    def _rows(self, name: str, rows: slice) -> Tensor:
        """Of a linear layer's weight or bias."""
        tensor = self.mapping.tensors[name]
        assert isinstance(tensor.module, Linear) and tensor.rows
        if (table := name.removesuffix(".weight")) in self.mapping.tables:
            return self._last_table(table)(rows)
        values = self._last_linear(tensor.module, tensor.expert)
        if tensor.suffix == "weight":
            return torch.cat([part.dequantize() for part in values.weights])[tensor.rows][rows]
        assert values.bias is not None
        return values.bias[tensor.rows][rows]

    def _find_stored_name(self, module: nn.Module) -> str:
        """Of a linear layer, that of its first matrix."""
        loader, twin = self.source.loader, self._twins[module]
        if isinstance(twin, ExpertsLinear):
            return loader.names.expert_matrices(twin)[0][0][0]
        ends = loader.model.model.embed_tokens, loader.model.lm_head
        if twin in ends:  # a tied pair may be stored under either name
            return next(filter(loader.names.has_weight, (loader.names[end] for end in (twin, *ends))))
        return loader.names.matrices(twin)[0][0] if isinstance(twin, Linear) else loader.names[twin]

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.stored(name).dtype

    def _on_device(self, module: nn.Module) -> nn.Module:
        """Moves the buffers that no checkpoint holds. The other tensors are still on the meta device."""
        return module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(self.device))

    def _parameter(self, name: str, values: Tensor) -> nn.Parameter:
        values = values.to(self.device, torch.float32)
        if not values.sum().isfinite():
            raise CheckpointError(f"{name} of {self.source.files.name} holds NaN or infinity. Download it again.")
        return nn.Parameter(values, requires_grad=False)
