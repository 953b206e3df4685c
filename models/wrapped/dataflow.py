"""What a trace says about the neighbours of each op, for equalization and for the quantizer."""

from torch import nn

from nybble.models.layers.linear import Linear
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op
from nybble.models.link import Flow, tensors_in
from nybble.models.wrapped.skeleton import is_experts, is_plain
from nybble.models.wrapped.trace import NUM_TOKENS, Trace
from nybble.models.wrapped.tree import Tree


def flow_of(tree: Tree, trace: Trace) -> Flow:
    """An output that goes back to transformers' code has torch as a reader, so it stays a plain tensor."""
    flow = Flow()
    flow.order = list(dict.fromkeys(tree.ops[module] for module in trace.matrices))
    for module, calls in trace.matrices.items():
        if any(call.inputs[0].shape[:-1].numel() != NUM_TOKENS for call in calls):
            flow.reshaped.add(tree.ops[module])
    norm_of: dict[int, Op] = {}  # by the id of its input
    for module, op in tree.ops.items():
        flow.readers[op] = [None]
        if isinstance(op, RMSNorm) and len(trace.calls[module]) == 1:
            [call] = trace.calls[module]
            norm_of[id(call.args[0])] = op
            readers = dict.fromkeys(
                tree.ops.get(reader) if reader else None for reader in trace.readers[id(call.output)]
            )
            linears = [reader for reader in readers if isinstance(reader, Linear) and _runs_once(reader, tree, trace)]
            flow.readers[op] = [reader if reader in linears else None for reader in readers]
            flow.sources |= dict.fromkeys(linears, op)
    for mlp in tree.decoder.modules():
        if isinstance(mlp, GatedMlp):
            flow.readers[mlp.gate_up_proj], flow.readers[mlp.act_fn] = [mlp.act_fn], [mlp.down_proj]
            flow.sources[mlp.down_proj] = mlp.act_fn
    for attention, plain in tree.plain_attentions.items():
        flow.readers[plain.qkv_proj] = [attention]
    makers = {id(calls[0].output): tree.ops[module] for module, calls in trace.matrices.items() if len(calls) == 1}
    for terms in trace.sums:
        for stream, update in (terms, terms[::-1]):
            if id(stream) in norm_of and id(update) in makers:
                flow.residual_sums[makers[id(update)]] = norm_of[id(stream)], 1.0
    return flow


def _runs_once(linear: Linear, tree: Tree, trace: Trace) -> bool:
    return all(len(trace.matrices[part]) == 1 for part in tree.parts[linear])


def why_not_layerwise(tree: Tree, trace: Trace) -> str | None:
    """The quantizer runs one layer at a time, and passes on only the hidden state."""
    calls = [trace.calls.get(layer, []) for layer in tree.hf_layers]
    if any(len(own) != 1 for own in calls):
        return "its layers do not each run once"
    projections = [part for linear, parts in tree.parts.items() if type(linear) is Linear for part in parts]
    if not all(map(is_plain, projections)):
        return "its linear layers have code of their own"
    routed = [own[0].inputs[0] for module, own in trace.matrices.items() if is_experts(module)]
    if any(rows.shape[:-1].numel() != NUM_TOKENS for rows in routed):
        return "its experts take several inputs for each token"
    hidden = calls[0][0].inputs[0]
    if hidden.shape[:-1] != (1, NUM_TOKENS):
        return "it has several residual streams"
    made: set[int] = set()  # by the layers so far
    for layer, [call] in zip(tree.hf_layers, calls, strict=True):
        if call.inputs[0] is not hidden or made.intersection(map(id, call.inputs[1:])):
            return "its layers pass more than the hidden state to each other"
        hidden = tensors_in(call.output)[0]
        made |= _outputs_within(layer, trace)
    return None


def _outputs_within(layer: nn.Module, trace: Trace) -> set[int]:
    calls = [call for module in layer.modules() for call in trace.calls.get(module, [])]
    return {id(tensor) for call in calls for tensor in tensors_in(call.output)}
