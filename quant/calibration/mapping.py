"""A family's tree laid over transformers' model of it, from the config alone. The quantizer knows no family otherwise.

The tree says which projections share an input and what each tensor is called. Its dataflow says where a factor can be
folded, and which outputs add to the residual stream. Where either is in doubt, the methods do without.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from nybble.errors import CheckpointError
from nybble.models.checkpoint.names import StoredNames
from nybble.models.checkpoint.store import TensorStore
from nybble.models.config import ModelConfig
from nybble.models.families import build_model
from nybble.models.layers.attention import Attention, PagedAttention
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.elementwise import Activate
from nybble.models.layers.linear import Gate, Linear, LMHead, PerLayerEmbedding, Router
from nybble.models.layers.mamba import Mamba2
from nybble.models.layers.mlp import GatedMlp, Mlp
from nybble.models.layers.moe import Experts, ExpertsLinear
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.short_conv import ShortConv
from nybble.models.link import Dataflow
from nybble.models.wrapped.model import WrappedModel
from nybble.models.wrapped.skeleton import make_buffers
from nybble.quant.calibration.layer import (
    ACTIVATION_POWERS,
    LinearGroup,
    Projection,
    SmoothedNorm,
    SmoothedRows,
    Sublayer,
)

HEAD = "lm_head"
Shapes = dict[str, tuple[int, int]]  # outputs and inputs, by projection
Find = Callable[[str], Any]  # one of transformers' modules by its path, in a layer that has its weights


@dataclass(frozen=True)
class Matrix:
    """Some of a linear layer's rows, as transformers and the output hold them: fused, or apart."""

    name: str  # in the output
    path: str  # in transformers' model. An expert's matrix has none
    rows: slice

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def spellings(self) -> list[str]:
        """Its name, and transformers' if that differs. Settings are matched against the latter."""
        return list(dict.fromkeys(filter(None, (self.name, self.path))))


@dataclass(frozen=True)
class MappedTensor:
    module: nn.Module  # of the family's tree
    suffix: str
    path: str  # of its module in transformers' model
    shape: tuple[int, ...]
    rows: slice | None = None  # of a linear layer's, or of those of its expert
    expert: int = 0


class LayerMapping:
    """Both models are on the meta device."""

    def __init__(self, config: ModelConfig, model_name: str, matmul_dtype: torch.dtype) -> None:
        self.native = native = build_model(config)
        for path, module in native.model.layers.named_modules():
            if isinstance(module, PerLayerEmbedding):
                raise CheckpointError(
                    f"{model_name} cannot be quantized ahead of time: layers.{path} is an embedding table, and the "
                    "quantizer holds a whole layer in float32. Serve it with --quantization int4."
                )
        self.wrapped = native if isinstance(native, WrappedModel) else None
        self.hf = self.wrapped.unchanged() if self.wrapped else _build_transformers_model(native, model_name)
        self._hf_paths = {path for path, _ in self.hf.named_modules()}
        self._dataflow = Dataflow(native)
        self._parents = {child: parent for parent in native.modules() for child in parent.children()}
        keys: dict[str, Any] = dict.fromkeys(self.hf.state_dict())
        self.paths = StoredNames(native, TensorStore(model_name, keys))  # as if transformers' model were a checkpoint
        self.names = StoredNames(native, TensorStore(model_name, {}))  # the usual ones: the first of each alias
        self.names[native.lm_head] = HEAD
        self.tensors = {name: tensor for module in native.modules() for name, tensor in self.tensors_of(module)}
        self._check_tensors(list(keys), model_name)
        self.tables: dict[str, Linear] = {  # with a row for each token
            self.names[table]: table
            for table in (native.model.embed_tokens, native.lm_head, *native.find(PerLayerEmbedding))
        }
        attentions = native.find(PagedAttention)
        shared = {attn.kv_layer for attn in attentions if attn.kv_layer != attn.index}
        self.shared_kv = {attn.index: attn.spec for attn in attentions if attn.index in shared}  # by its own layer
        # Each layer's sublayers and MoEs, in the order in which they run.
        self.parts = [self._find_parts(layer, model_name) for layer in native.model.layers]
        self.units: dict[str, Shapes] = {}  # what gets its bits as one: a group, or an MoE, which is one kernel
        for parts in self.parts:
            for part in parts:
                self._add_part(part, matmul_dtype)

    @property
    def class_name(self) -> str | None:
        """transformers' for the model with its head, unless it has that only beside a vision tower."""
        return None if isinstance(self.hf, _WithHead) else type(self.hf).__name__

    def matrices(self, linear: Linear, expert: int = 0) -> list[Matrix]:
        parent, _, own = self.names[linear].rpartition(".")
        if isinstance(linear, ExpertsLinear):
            parts = linear.parts or [(own, linear.out_features)]
            found = [(f"{expert}.{self.native.expert_names.get(name, name)}", "", size) for name, size in parts]
        else:
            found = [
                (own if path == self.paths[linear] else path.rpartition(".")[2], path, size)
                for path, size in self.paths.matrices(linear)
            ]
        matrices: dict[str, Matrix] = {}
        start = 0
        for name, path, size in found:  # Gemma 4 lists k_proj twice where its keys are also its values
            matrices.setdefault(name, Matrix(f"{parent}.{name}".lstrip("."), path, slice(start, start + size)))
            start += size
        return list(matrices.values())

    def vectors_of(self, module: nn.Module) -> Iterator[tuple[str, MappedTensor]]:
        """Its own parameters, by their names in the output."""
        for attribute, parameter in module.named_parameters(recurse=False):
            if vars(parameter)["fill"] is None:
                suffix = vars(parameter)["stored_as"] or attribute
                mapped = MappedTensor(module, suffix, self.paths[module], tuple(parameter.shape))
                yield f"{self.names[module]}.{suffix}", mapped

    def tensors_of(self, module: nn.Module) -> Iterator[tuple[str, MappedTensor]]:
        """Those, and a linear layer's weights and biases."""
        yield from self.vectors_of(module)
        if not isinstance(module, Linear):
            return
        for expert in range(module.num_experts if isinstance(module, ExpertsLinear) else 1):
            for matrix in self.matrices(module, expert):
                shape = matrix.height, module.in_features
                yield f"{matrix.name}.weight", MappedTensor(module, "weight", matrix.path, shape, matrix.rows, expert)
                if module.has_bias:
                    yield (
                        f"{matrix.name}.bias",
                        MappedTensor(module, "bias", matrix.path, shape[:1], matrix.rows, expert),
                    )

    def sublayer(self, linears: list[Linear], find: Find) -> Sublayer:
        groups = [
            LinearGroup(
                self.names[linear],
                {matrix.name: find(matrix.path) for matrix in self.matrices(linear)},
                (earlier and self._smoothed_rows(earlier, linear)) or self._smoothed_norm(linear, find),
            )
            for earlier, linear in zip([None, *linears], linears, strict=False)
        ]
        last = linears[-1]
        holder = self._holder(last)
        sublayer = Sublayer(groups, find(holder) if holder else groups[-1].first)
        if last in self._dataflow.residual_sums:
            norm, scale = self._dataflow.residual_sums[last]
            if self.paths[norm] in self._hf_paths and not self.paths[norm].startswith(f"{holder}."):
                sublayer.residual = find(self.paths[norm]), scale
        return sublayer

    def _find_parts(self, layer: nn.Module, model_name: str) -> list[list[Linear] | Experts]:
        parts: list[list[Linear] | Experts] = []
        own = set(layer.modules())
        for op in filter(own.__contains__, dict.fromkeys(self._dataflow.order)):
            if isinstance(op, Experts):
                parts.append(op)
            elif isinstance(op, Linear) and not self._stays_unquantized(op):
                if parts and isinstance(parts[-1], list) and self._continues(parts[-1][-1], op):
                    parts[-1].append(op)
                else:
                    parts.append([op])
        for part in parts:
            if isinstance(part, list) and len(self.matrices(part[-1])) > 1:
                raise CheckpointError(
                    f"{model_name} cannot be quantized ahead of time: {self.names[part[-1]]} is several projections, "
                    "and no linear layer of the same module follows it. Serve it with --quantization int4."
                )
        return parts

    def _stays_unquantized(self, linear: Linear) -> bool:
        """Besides gates, what only experts read: it is small, and no gradient reaches it while they are replayed."""
        readers = self._dataflow.readers[linear]
        return isinstance(linear, Gate) or (len(readers) == 1 and isinstance(readers[0], Experts))

    def _continues(self, earlier: Linear, linear: Linear) -> bool:
        if self._holder(linear):
            return self._holder(earlier) == self._holder(linear)
        return self._feeds_through_activation(earlier, linear)

    def _holder(self, linear: Linear) -> str | None:
        """The path of the module around it, unless that is the layer or holds more sublayers."""
        parent = self._parents[linear]
        path = self.paths[parent]
        is_layer = path.rpartition(".")[0] == self.paths[self.native.model.layers]
        nested = {module for child in parent.children() for module in child.modules() if module is not child}
        holds_more = any(isinstance(module, Linear) and module in self._dataflow.order for module in nested)
        return None if is_layer or holds_more else path

    def _add_part(self, part: list[Linear] | Experts, matmul_dtype: torch.dtype) -> None:
        if isinstance(part, Experts):
            self.hf.set_submodule(self.paths[part], nn.Identity())
            self.units[self.names[part]] = {
                matrix.name: (matrix.height, linear.in_features)
                for expert in range(part.num_experts)
                for linear in (part.gate_up_proj, part.down_proj)
                for matrix in self.matrices(linear, expert)
            }
            return
        for linear in part:
            matrices = self.matrices(linear)
            self.units[self.names[linear]] = {matrix.name: (matrix.height, linear.in_features) for matrix in matrices}
            for matrix in matrices:  # also for GPT-2's Conv1D: every quantized format keeps outputs by inputs
                projection = Projection(linear.in_features, matrix.height, linear.has_bias, matmul_dtype)
                self.hf.set_submodule(matrix.path, projection)

    def _smoothed_norm(self, linear: Linear, find: Find) -> SmoothedNorm | None:
        """Not one that a router reads too: it would choose other experts in a near tie."""
        norm, parent = self._dataflow.sources.get(linear), self._parents[linear]
        if isinstance(parent, Mamba2) and linear is parent.out_proj:
            return SmoothedNorm(find(self.paths[parent.norm]), 0.0, [])
        if not isinstance(norm, RMSNorm) or vars(norm.weight)["fill"] is not None:
            return None
        others = [reader for reader in self._dataflow.readers[norm] if reader is not linear]
        gates = [reader for reader in others if isinstance(reader, Gate) and not isinstance(reader, Router)]
        convert = vars(norm.weight)["convert"]
        offset, one = convert(torch.tensor([0.0, 1.0])).tolist()
        if gates != others or one != offset + 1 or len(norm.weight) != linear.in_features:
            return None
        readers = [find(matrix.path) for gate in gates for matrix in self.matrices(gate)]
        return SmoothedNorm(find(self.paths[norm]), offset, readers)

    def _smoothed_rows(self, earlier: Linear, linear: Linear) -> SmoothedRows | None:
        parent, matrices = self._parents[linear], self.matrices(earlier)
        if earlier.row_order and len(matrices) == 1:  # the rows that are last in the tree are elsewhere in the matrix
            return None
        last = matrices[-1]
        if isinstance(parent, Attention) and self._passes_values_linearly(parent):
            return SmoothedRows(last.name, slice(last.height - parent.kv_size, last.height), parent.head_dim)
        if isinstance(parent, ShortConv):
            return SmoothedRows(last.name, parent.c_rows)
        if not isinstance(parent, GatedMlp | Mlp) or not self._feeds_through_activation(earlier, linear):
            return None
        power = 1 if isinstance(parent, GatedMlp) else ACTIVATION_POWERS.get(parent.act_fn.activation.name)
        rows = slice(last.height - linear.in_features, last.height)
        return SmoothedRows(last.name, rows, power=power) if power else None

    def _passes_values_linearly(self, attention: Attention) -> bool:
        """From v_proj to o_proj, with at most a gate on the way, and to nowhere else."""
        attn, flow = attention.attn, self._dataflow
        if attention.v_norm or attn.kv_layer in self.shared_kv or attention.qkv_proj.parts[-1][0] != "v_proj":
            return False
        path: list[Any] = [attn]
        if [type(reader) for reader in flow.readers[attn]] == [Activate]:
            path += flow.readers[attn]
        return set(flow.readers[attention.qkv_proj]) == set(path) and flow.sole_reader(path[-1]) is attention.o_proj

    def _feeds_through_activation(self, earlier: Linear, linear: Linear) -> bool:
        activation, flow = self._dataflow.sources.get(linear), self._dataflow
        if not isinstance(activation, Activate) or activation.activation.name == "clamped_silu":
            return False
        return set(flow.readers[earlier]) == {activation} and flow.sole_reader(activation) is linear

    def _check_tensors(self, keys: list[str], model_name: str) -> None:
        stacks = tuple(f"{self.paths[experts]}." for experts in self.native.find(Experts))
        unused = self.paths.unused_prefixes()
        theirs = {key for key in keys if not f"{key}.".startswith(stacks + unused)}
        theirs -= self.wrapped.conversion.unused if self.wrapped else set()
        ours = {f"{tensor.path}.{tensor.suffix}" for tensor in self.tensors.values() if tensor.path}
        lost = [path for path in stacks if path.removesuffix(".") not in self._hf_paths]
        if odd := sorted(theirs ^ ours) + lost:
            owner = "transformers' model" if odd[0] in theirs else f"nybble's {type(self.native).__name__}"
            raise CheckpointError(
                f"{model_name} cannot be quantized: only {owner} has {odd[0]}, and the quantizer runs transformers' "
                "modules. If they differ in name only, list both names in the family's `aliases`."
            )


class _WithHead(nn.Module):
    """For the text models of which transformers has a head only beside a vision tower."""

    def __init__(self, model: nn.Module, native: CausalLM) -> None:
        super().__init__()
        head, scaling = native.lm_head, native.model.scale_logits
        self.model = model
        self._scale, self._soft_cap = scaling.x_scale if scaling else 1.0, head.soft_cap
        self.lm_head = nn.Linear(head.in_features, head.out_features, bias=False)

    def forward(self, **inputs: Any) -> SimpleNamespace:
        logits = self.lm_head(self.model(**inputs).last_hidden_state)
        if self._scale != 1:
            logits = logits * self._scale
        if self._soft_cap:
            logits = (logits / self._soft_cap.limit).tanh() * self._soft_cap.limit
        return SimpleNamespace(logits=logits)


def _build_transformers_model(native: CausalLM, model_name: str) -> nn.Module:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

    config = copy.deepcopy(native.config.hf)
    config.pad_token_id = None  # nothing is padded, and torch asserts on one that is outside the vocabulary
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = config.output_router_logits = False
    has_head = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_head and (type(native.lm_head) is not LMHead or type(native).logits is not CausalLM.logits):
        raise CheckpointError(f"{model_name} cannot be quantized: transformers has no LM head for {config.model_type}.")
    kind: Any = (MODEL_FOR_CAUSAL_LM_MAPPING if has_head else MODEL_MAPPING)[type(config)]
    try:
        with torch.device("meta"):
            model = kind._from_config(config, attn_implementation="sdpa" if kind._supports_sdpa else "eager")
            whole = model if has_head else _WithHead(model, native)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"config.json of {model_name} describes no valid {config.model_type} model "
            f"({str(error).splitlines()[0]}). Restore the one that came with the weights."
        ) from None
    make_buffers(model, model)
    return whole.eval()
