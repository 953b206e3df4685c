"""A model of transformers that meets the same protocol as a native family."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import NybbleError, UnsupportedError
from nybble.kernels.backend import Batch, CacheSpec, LayerCache
from nybble.kernels.operands import LayerState
from nybble.kernels.threads import torch_threads
from nybble.models.config import ModelConfig
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op
from nybble.models.link import bind
from nybble.models.wrapped import bridges, check
from nybble.models.wrapped.config import CannotRunError, in_short, refusal
from nybble.models.wrapped.conversion import Conversion
from nybble.models.wrapped.dataflow import flow_of, why_not_layerwise
from nybble.models.wrapped.skeleton import INTERFACE, build_skeleton, set_attention, set_tensor, stored_tensors
from nybble.models.wrapped.stand_ins import StandInBackend, StandIns, poison
from nybble.models.wrapped.trace import Trace
from nybble.models.wrapped.tree import Tree

KEY_PROJECTION = re.compile(r"k_proj|key|.*(qkv|query_key_value|c_attn).*")


class WrappedModel(CausalLM):
    """Its tree holds the weights. transformers' model is no part of that tree, and calls into it."""

    hf: Any

    def __init__(self, config: ModelConfig) -> None:
        assert config.wrapped
        nn.Module.__init__(self)
        self.config, self._step = config, bridges.Step()
        self._switch: int | None = None
        try:
            with torch.no_grad(), torch_threads(1), _quiet():
                self._build(build_skeleton(config))
        except CannotRunError as reason:
            raise refusal(config.wrapped.name, config.wrapped.class_name, config.family, reason) from None
        except NybbleError:
            raise
        except Exception as error:  # the model's code is not ours, and may fail in any way
            reason_text = f"a trial run of {config.wrapped.class_name} failed ({in_short(error)})"
            raise refusal(config.wrapped.name, config.wrapped.class_name, config.family, reason_text) from error

    def _build(self, hf: Any) -> None:
        vars(self)["hf"] = hf  # not as a child
        stand_ins, step, config = StandIns(), self._step, self.config
        self.conversion = Conversion(hf)
        trace = Trace(hf, stand_ins, config.rope.context_length)
        tree = Tree(hf, trace, stand_ins, config, step)
        oracle = check.Oracle(hf, {*tree.hf_layers, *(call.module for call in trace.attentions)}, config.rope)
        self.model, self.lm_head = tree.decoder, tree.head
        self.attentions = nn.ModuleList(tree.attentions)
        self.flow, self.not_layerwise = flow_of(tree, trace), why_not_layerwise(tree, trace)
        self.layers_return_tuples = any(
            isinstance(call.output, tuple) for layer in tree.hf_layers for call in trace.calls[layer]
        )
        self._tensors, self._after_head = tree.tensors, trace.after_head
        self._key_projections = [_key_projection(call.module, tree) for call in trace.attentions]
        self.conversion.keep(tree)
        self.expert_names, self.transformers_stacks_experts = self.conversion.expert_names()  # type: ignore[misc]
        widest = max(trace.attentions, key=lambda call: call.num_heads * call.spec.head_dim)
        self.config = replace(
            config,
            vocab_size=min(tree.head.out_features, tree.decoder.embed_tokens.out_features),
            num_layers=len(tree.hf_layers),
            num_heads=widest.num_heads,
            num_kv_heads=widest.spec.num_kv_heads,
            head_dim=widest.spec.head_dim,
            tied_head=self.conversion.is_tied(tree.paths[hf.get_output_embeddings()]),
        )
        if tree.head.out_features > self.config.vocab_size:
            raise CannotRunError("its head has tokens that its embedding lacks")
        tree.reroute()
        set_attention(hf, INTERFACE, partial(bridges.attend, tree.attentions, step))
        _untie_rope_from_batch(hf, step, config.rope.short_length)
        self._check(oracle, tree, stand_ins)

    def _check(self, oracle: check.Oracle, tree: Tree, stand_ins: StandIns) -> None:
        bind(self, StandInBackend())
        for linear, parts in tree.parts.items():
            linear.weights = [(slice(None), [stand_ins.of(part) for part in parts])]
        for module, op in tree.ops.items():
            if isinstance(op, RMSNorm):
                vars(op)["weight"] = module.weight + op.offset  # type: ignore[operator]
        self._poison_moved_tensors()
        specs = [CacheSpec(spec.num_kv_heads, spec.head_dim, "float32") for spec in self.attention_specs]
        caches = [self.backend.new_cache(spec, check.NUM_BLOCKS, check.BLOCK_SIZE) for spec in specs]
        self.attach(caches, [], self.config.rope.context_length)
        batch, watch = oracle.batch(), check.HostWatch()

        def run() -> Tensor:
            with watch.watching(exempt=list(self.attentions)):
                hidden = self(batch)
            return self.logits(hidden)

        oracle.compare(run)
        self._host_reads, self._uploads = watch.reads, watch.uploads
        for op in self.find(Op):
            vars(op).pop("weight", None)
        for linear in tree.parts:
            linear.weights = []

    def _poison_moved_tensors(self) -> None:
        kept = {(module, name) for _, module, name in self._tensors}
        for module in self.hf.modules():
            for name, tensor in list(stored_tensors(module)):
                if (module, name) not in kept:
                    set_tensor(module, name, poison(tensor, self.backend.dtype, self.backend.device))

    def finish_loading(self) -> None:
        """transformers' modules get their small tensors, in the types that from_pretrained would give them."""
        backend = self.backend
        self.conversion.forget_values()
        self._poison_moved_tensors()
        for holder, module, name in self._tensors:
            is_float32 = self.conversion.stays_float32(f"{holder.path}.{name}".lstrip("."))
            set_tensor(module, name, getattr(holder, name).to(torch.float32 if is_float32 else backend.dtype))
        for module in self.hf.modules():
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = buffer.to(backend.device)

    def unchanged(self) -> nn.Module:
        """Another of transformers' model, with no weights, for the quantizer. Only eager attention has soft caps."""
        assert self.config.wrapped
        if self.not_layerwise:
            raise UnsupportedError(
                f"{self.config.wrapped.name} cannot be quantized ahead of time, which goes one layer at a time: "
                f"{self.not_layerwise}. Serve it with --quantization int4."
            )
        has_soft_cap = any(attention.soft_cap for attention in self.attentions)
        return build_skeleton(self.config, "eager" if has_soft_cap else "sdpa")

    @property
    def eager_reason(self) -> str | None:
        if self._host_reads:
            return f"transformers' code for it reads a tensor's values on the host ({self._host_reads[0]})"
        if self._uploads and self.backend.device.type != "cpu":
            return "transformers' code for it copies a tensor from the host"
        return None

    def key_projections(self) -> list[tuple[Linear, slice] | None]:
        pairs = zip(self.attentions, self._key_projections, strict=True)
        return [projection for attention, projection in pairs if attention.kv_layer == attention.index]

    def attach(
        self,
        caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_model_len: int,
        group_of: Callable[[int | None], int] = lambda window: 0,
    ) -> None:
        super().attach(caches, states, max_model_len, group_of)
        self._switch, self._step.dtype = self.config.rope.switch(max_model_len), self.backend.dtype

    def forward(self, batch: Batch, inputs_embeds: Tensor | None = None) -> Tensor:
        positions, is_long = batch.positions[:, None].long(), None
        if self._switch:
            is_long = positions >= self._switch
            positions = positions - is_long * self._switch
        self._step.start(batch, inputs_embeds, is_long)
        self.hf(input_ids=batch.token_ids[:, None].long(), position_ids=positions, use_cache=False)
        return self._step.finish()

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits = out = self.lm_head(hidden, out)
        for change in self._after_head:
            logits = change(logits)
        return out.copy_(logits) if self._after_head else out


def _key_projection(attention: nn.Module, tree: Tree) -> tuple[Linear, slice] | None:
    """Of a projection that makes queries and values too, all outputs count."""
    children = dict(attention.named_children())
    name = next(filter(KEY_PROJECTION.fullmatch, children), "")
    linear = tree.ops.get(children[name]) if name else None
    if not isinstance(linear, Linear) or "k_norm" in children:
        return None
    start = 0
    for part, size in linear.parts:
        if part == name:
            return linear, slice(start, start + size)
        start += size
    return linear, slice(None)


def _untie_rope_from_batch(hf: nn.Module, step: bridges.Step, switch: int | None) -> None:
    """Two scalings go by the largest position in the batch. `dynamic` changes nothing within the model's context."""
    for module in hf.modules():
        scaling = getattr(module, "rope_type", None)
        if scaling == "dynamic":
            vars(module)["rope_type"] = "default"
        elif scaling == "longrope" and switch:
            vars(module)["forward"] = partial(bridges.turn_by_own_length, module.forward, step, switch)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' remarks on a trial run would mean nothing to a user."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
