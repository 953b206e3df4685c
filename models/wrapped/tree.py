"""Our ops for all the weights that a trace has shown, under transformers' paths, with its modules rerouted to them.

The result is a tree like a native family's, so loading, sizing and quantizing need no code of their own.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from nybble.models.config import ModelConfig
from nybble.models.layers.linear import Embedding, Linear, LMHead, PerLayerEmbedding, Router
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op, parameter
from nybble.models.wrapped import bridges, recognition
from nybble.models.wrapped.config import CannotRunError
from nybble.models.wrapped.skeleton import Run, is_experts, is_linear, is_transposed, reroute, stored_tensors
from nybble.models.wrapped.stand_ins import MAX_VALUES, StandIns, matrix_shape
from nybble.models.wrapped.trace import Trace

ROUTER = re.compile(r"(.*\.)?(router|gate|wg)(\..*)?")
# Within a layer, what may go unused: projections for another layer's keys, and attention to an encoder or an image.
MAY_BE_UNUSED = re.compile(r".*\b([kv]_(proj|norm)|cross_?attention|cross_attn\w*|ln_cross_attn|encoder_attn\w*)\b.*")


class Node(nn.Module):
    """It only holds other modules, and the small tensors of one of transformers'."""


class Tree:
    def __init__(self, hf: Any, trace: Trace, stand_ins: StandIns, config: ModelConfig, step: bridges.Step) -> None:
        self._trace, self._stand_ins, self._config, self._step = trace, stand_ins, config, step
        self.paths = {module: path for path, module in hf.named_modules()}
        self.ops: dict[nn.Module, Op] = {}  # for each of transformers' modules that one replaces
        self.parts: dict[Linear, list[nn.Module]] = defaultdict(list)  # and for each linear layer, those modules
        self.tensors: list[tuple[nn.Module, nn.Module, str]] = []  # that stay theirs: our holder, their module, a name
        self.runs: dict[nn.Module, Run] = {}
        self._placed: dict[str, nn.Module] = {}
        self.hf_layers = self._find_layers(hf)
        self._in_layers = {module for layer in self.hf_layers for module in layer.modules()}
        self.decoder: Any = self._named(Node(), "")
        self.head = self._add_ends(hf.get_input_embeddings(), hf.get_output_embeddings())
        layers = [self._named(Node(), self.paths[layer]) for layer in self.hf_layers]
        self.decoder.layers = nn.ModuleList(layers)
        vars(self.decoder.layers)["path"] = self.paths[self.hf_layers[0]].rpartition(".")[0]
        self.decoder.norm, self.decoder.others = None, self._named(Node(), "")
        for module in self.paths:
            if module not in self.ops:
                self._add(module)
            self._add_tensors(module)
        self.attentions = list(self._make_attentions())
        self.plain_attentions: dict[Op, bridges.PlainAttention] = {}
        if all(attention.kv_layer == attention.index for attention in self.attentions):  # or others need their keys
            for attention, call in zip(self.attentions, trace.attentions, strict=True):
                if plain := recognition.plain_attention(call, trace, self.ops):
                    self.plain_attentions[attention] = plain
                    self.runs[call.module] = partial(plain.run, attention, step)

    def reroute(self) -> None:
        for module, run in self.runs.items():
            reroute(module, run)

    def _make_attentions(self) -> Iterator[bridges.InterfaceAttention]:
        owners: dict[tuple, int] = {}  # a layer that is given another's very keys and values reads that one's cache
        for index, call in enumerate(self._trace.attentions):
            attention = bridges.InterfaceAttention(index, call.num_heads, call.spec, call.scale, None)
            attention.kv_layer = owners.setdefault((id(call.key), id(call.value), call.spec), index)
            attention.soft_cap = call.soft_cap
            yield attention

    def _find_layers(self, hf: nn.Module) -> list[nn.Module]:
        attending = {call.module for call in self._trace.attentions}
        lists = [module for module in hf.modules() if isinstance(module, nn.ModuleList)]
        lists = [layers for layers in lists if attending.intersection(layers.modules())]
        nested = {module for layers in lists for layer in layers for module in layer.modules()}
        if not lists:
            raise CannotRunError("it has no list of layers")
        return [layer for layers in lists if layers not in nested for layer in layers]

    def _add_ends(self, embedding: nn.Module, head: Any) -> LMHead:
        if embedding not in self._trace.matrices or head not in self._trace.matrices or not is_linear(head):
            raise CannotRunError("its embedding or its head is no plain matrix")
        self.decoder.embed_tokens = table = self._named(Embedding(*matrix_shape(embedding)), self.paths[embedding])
        self._replace(embedding, table, partial(bridges.embed_tokens, table, self._step))
        vocab_size, width = matrix_shape(head)
        ours = self._named(LMHead(width, vocab_size), self.paths[head])
        ours.has_bias = head.bias is not None
        self._replace(head, ours, partial(bridges.keep_hidden, self._step))
        return ours

    def _add(self, module: Any) -> None:
        path, trace = self.paths[module], self._trace
        if module in trace.matrices and is_experts(module):
            self._add_experts(module)
        elif module in trace.matrices and is_linear(module):
            self._add_linear(module)
        elif module in trace.matrices:
            is_per_layer = "per_layer" in path
            kind, run = (PerLayerEmbedding, bridges.embed_per_layer) if is_per_layer else (Embedding, bridges.embed)
            table = self._place(kind(*matrix_shape(module)), path)
            self._replace(module, table, partial(run, table))
        elif settings := recognition.norm_settings(module, trace, self._stand_ins):
            norm = self._place(RMSNorm(len(module.weight), *settings), path)
            norm.prepares_input = False  # transformers' code may read its output
            self._replace(module, norm, partial(bridges.by_rows, norm, self._step))
        elif activation := recognition.mlp_activation(module, trace, self._stand_ins):
            size, width = matrix_shape(module.gate_proj)
            config = replace(self._config, hidden_size=width, activation=activation)
            mlp = self._place(GatedMlp(config, module.gate_proj.bias is not None, size), path)
            self.runs[module] = partial(bridges.by_rows, mlp, self._step)
            for name in recognition.MLP_PARTS:
                self._replace(getattr(module, name), mlp.down_proj if name == "down_proj" else mlp.gate_up_proj)

    def _add_linear(self, module: Any) -> None:
        path, group = self.paths[module], self._same_input(module)
        size, width = matrix_shape(module)
        if len(group) == 1:
            kind = Router if self._steers(module) else Linear
            linear = self._place(kind(width, size, module.bias is not None), path)
            linear.is_transposed = is_transposed(module)
            self._replace(module, linear, partial(bridges.by_rows, linear, self._step))
            return
        parts = [(self.paths[part].rpartition(".")[2], matrix_shape(part)[0]) for part in group]
        name = "_".join(name.removesuffix("_proj") for name, _ in parts).replace("q_k_v", "qkv") + "_proj"
        linear = self._place(Linear(width, parts, module.bias is not None), f"{path.rpartition('.')[0]}.{name}")
        fused = bridges.FusedParts(linear, self._step)
        for index, part in enumerate(group):
            self._replace(part, linear, partial(fused.part, index))

    def _same_input(self, module: nn.Module) -> list[nn.Module]:
        """It and its siblings that are always given the same tensor, in the order of their calls."""

        def likeness(linear: Any) -> tuple:
            inputs = [id(call.inputs[0]) for call in self._trace.matrices[linear]]
            return inputs, self.paths[linear].rpartition(".")[0], linear.bias is None

        def can_fuse(linear: Any) -> bool:
            return type(linear) is nn.Linear and linear in self._in_layers and not self._steers(linear)

        readers = self._trace.readers[id(self._trace.matrices[module][0].inputs[0])]
        linears = [reader for reader in dict.fromkeys(readers) if reader in self._trace.matrices and can_fuse(reader)]
        return [linear for linear in linears if likeness(linear) == likeness(module)] if can_fuse(module) else [module]

    def _steers(self, linear: nn.Module) -> bool:
        return matrix_shape(linear)[0] == 1 or bool(ROUTER.fullmatch(self.paths[linear]))

    def _add_experts(self, module: Any) -> None:
        activation = recognition.experts_activation(module, self._stand_ins)
        names = {name.removesuffix("_bias") for name, _ in stored_tensors(module)}
        has_more = names - {"gate_up_proj", "up_proj", "down_proj"} or getattr(module, "has_post_expert_norm", False)
        if activation is None or has_more:
            raise CannotRunError("its experts have an activation or a norm that the MoE kernels lack")
        count, width, size = module.down_proj.mT.shape if module.is_transposed else module.down_proj.shape
        choices = [call.inputs[1] for call in self._trace.matrices[module]]
        top_k, bias = min(choices[0].shape[-1], count), module.has_bias
        experts = bridges.RoutedExperts(
            self._config, count, top_k, size, activation=activation, bias=bias, is_gated=module.has_gate, width=width
        )
        experts.may_repeat = not all(map(self._trace.are_distinct, choices))
        if module.has_gate and not module.is_concatenated:
            experts.stored_interleaved()
        if not module.has_gate:
            vars(experts.gate_up_proj)["path"] = f"{self.paths[module]}.up_proj"
        experts.gate_up_proj.is_transposed = experts.down_proj.is_transposed = module.is_transposed
        self._replace(module, self._place(experts, self.paths[module]), experts)

    def _add_tensors(self, module: nn.Module) -> None:
        path = self.paths[module]
        for name, tensor in stored_tensors(module):
            if module in self.ops and (name in ("weight", "bias") or is_experts(module)):
                continue
            if (module, name) not in self._trace.used:
                if module in self._in_layers and self._is_in_called_layer(path) and not MAY_BE_UNUSED.match(path):
                    raise CannotRunError(f"a short input does not reach {path}.{name}, so that cannot be checked")
                continue
            if tensor.numel() > MAX_VALUES or (tensor.ndim > 1 and "Expert" in type(module).__name__):
                raise CannotRunError(f"{path}.{name} is neither a linear layer nor experts that can be packed")
            if not tensor.is_floating_point():
                raise CannotRunError(f"{path}.{name} holds integers, so that its use cannot be checked")
            holder = self._node(path)
            holder.register_parameter(name, parameter(*tensor.shape))
            self.tensors.append((holder, module, name))

    def _is_in_called_layer(self, path: str) -> bool:
        called = (layer for layer in self.hf_layers if layer in self._trace.calls)
        return any(f"{path}.".startswith(f"{self.paths[layer]}.") for layer in called)

    def _replace(self, module: nn.Module, op: Op, run: Run | None = None) -> None:
        self.ops[module] = op
        if isinstance(op, Linear):
            self.parts[op].append(module)
        if run:
            self.runs[module] = run

    def _node(self, path: str) -> nn.Module:
        return self._placed[path] if path in self._placed else self._place(Node(), path)

    def _place(self, module: Any, path: str) -> Any:
        parent, _, name = path.rpartition(".")
        self._node(parent).add_module(name, module)
        return self._named(module, path)

    def _named(self, module: Any, path: str) -> Any:
        vars(module)["path"] = path
        self._placed[path] = module
        return module
