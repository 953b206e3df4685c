"""Which of transformers' modules compute just what one of our ops does. Names prove nothing, so each is tried."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble.kernels.backend import Batch, CacheSpec, HeadTransform
from nybble.kernels.operands import Activation
from nybble.kernels.reference.backend import ReferenceBackend, activate
from nybble.models.config import ACTIVATIONS
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op
from nybble.models.protocol import AttentionSpec
from nybble.models.wrapped.bridges import PlainAttention, rope_table_of
from nybble.models.wrapped.skeleton import stored_tensors
from nybble.models.wrapped.stand_ins import StandIns, matrix_shape
from nybble.models.wrapped.trace import AttentionCall, Trace

MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION_PARTS = ({*QKV, "o_proj"}, {*QKV, "o_proj", "q_norm", "k_norm"})
# None of these can hide a clamp, or a step at some position, from a trial.
ATTENTION_FUNCTIONS = {
    "view",
    "reshape",
    "transpose",
    "unsqueeze",
    "contiguous",
    "__getitem__",
    "mul",
    "add",
    "neg",
    "cat",
}
EPS_NAMES = ("variance_epsilon", "eps")
SIZES = torch.tensor([1e-3, 0.3, 3.0, 1e3])  # of the trial rows: the small show an eps, and the large a clamp
TOLERANCE = 2e-5


def norm_settings(module: nn.Module, trace: Trace, stand_ins: StandIns) -> tuple[float, float] | None:
    """If it is an RMSNorm with a weight: its eps, and what it adds to that weight."""
    tensors = dict(stored_tensors(module))
    eps = next((getattr(module, name) for name in EPS_NAMES if hasattr(module, name)), None)
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1 or not isinstance(eps, float):
        return None
    weight = tensors["weight"]
    if any(module.children()) or not _maps_rows(module, trace, len(weight)):
        return None
    x = _trial_rows(module, trace, stand_ins)
    normed = functional.rms_norm(x, weight.shape, None, eps)
    offset = _first_match(module(x), (0.0, 1.0), lambda offset: normed * (weight + offset))
    return None if offset is None else (eps, offset)


def mlp_activation(module: nn.Module, trace: Trace, stand_ins: StandIns) -> Activation | None:
    """If it is down_proj(activation(gate_proj(x)) * up_proj(x))."""
    parts: list[Any] = [getattr(module, name, None) for name in MLP_PARTS]
    if not all(type(part) is nn.Linear and part in trace.matrices for part in parts):
        return None
    gate, up, down = parts
    size, width = matrix_shape(gate)
    has_more = any(next(stored_tensors(other), None) for other in module.modules() if other not in parts)
    is_alike = (matrix_shape(up), matrix_shape(down)) == ((size, width), (width, size))
    if has_more or not is_alike or len({part.bias is None for part in parts}) > 1:
        return None
    if not _maps_rows(module, trace, width):
        return None
    x = _trial_rows(module, trace, stand_ins)
    gates, ups = gate(x), up(x)
    return _first_match(module(x), _activations(module), lambda activation: down(activate(gates, ups, activation)))


def plain_attention(call: AttentionCall, trace: Trace, ops: Mapping[nn.Module, Op]) -> PlainAttention | None:
    """If its module only projects, perhaps norms each head, perhaps turns it, attends, and projects again."""
    module: Any = call.module
    children = {name: child for name, child in module.named_children() if child in trace.calls}
    qkv_proj, o_proj = ops.get(getattr(module, "q_proj", module)), ops.get(getattr(module, "o_proj", module))
    if not (isinstance(qkv_proj, Linear) and type(o_proj) is Linear and children.keys() in ATTENTION_PARTS):
        return None
    norms: Any = tuple(ops.get(children[name]) for name in ("q_norm", "k_norm") if name in children)
    head_dim, [own, *again] = call.spec.head_dim, trace.calls[module]
    if again or call.has_sinks or not trace.functions[module] <= ATTENTION_FUNCTIONS:
        return None
    if not all(
        isinstance(norm, RMSNorm) and (len(norm.weight), norm.eps) == (head_dim, norms[0].eps) for norm in norms
    ):
        return None
    if [name for name, _ in qkv_proj.parts] != list(QKV) or call.key.shape != call.value.shape:
        return None
    first, last = trace.matrices[module.q_proj][0], trace.matrices[module.o_proj][0]
    x = own.args[0] if own.args else own.kwargs.get("hidden_states")
    is_bare = isinstance(own.output, tuple) and list(map(id, own.output)) == [id(last.output), id(None)]
    if not is_bare or first.inputs[0] is not x or not last.inputs[0].flatten().equal(call.output.flatten()):
        return None
    qkv = torch.cat([trace.matrices[children[name]][0].output[0] for name in QKV], 1)
    weights: Any = [
        children[name].weight + norm.offset for name, norm in zip(("q_norm", "k_norm"), norms, strict=False)
    ]
    transform = HeadTransform(None, weights[0], weights[1], norms[0].eps) if norms else HeadTransform()
    angles = own.kwargs.get("position_embeddings")
    candidates = [transform]
    if isinstance(angles, tuple) and len(angles) == 2 and angles[0].shape[:-1] == (1, len(qkv)):
        candidates.append(replace(transform, rope_table=rope_table_of(*angles)))
    expected = torch.cat([call.query, call.key, call.value], 1)[0]
    found = _first_match(expected, candidates, partial(_transformed, qkv, call.spec))
    return found and PlainAttention(qkv_proj, o_proj, norms, turns=found.rope_table is not None)


def _transformed(qkv: Tensor, spec: AttentionSpec, transform: HeadTransform) -> Tensor:
    """[heads of queries, keys and values, tokens, head_dim], as our kernel makes them."""
    backend, rows = ReferenceBackend(), torch.arange(len(qkv))
    cache = backend.new_cache(CacheSpec(spec.num_kv_heads, spec.head_dim, "float32"), 1, len(qkv))
    queries = backend.rope_write(qkv, transform, cache, Batch(rows, rows, rows, rows, rows, rows, rows, 1, 1, 1))
    return torch.cat([queries.transpose(0, 1), cache.keys[0], cache.values[0]])


def experts_activation(module: Any, stand_ins: StandIns) -> Activation | None:
    rows = stand_ins.normal(len(SIZES), 64) * SIZES[:, None]
    if not module.has_gate:
        return _first_match(module.act_fn(rows), _activations(module), lambda known: activate(rows, None, known))
    gate, up = rows.chunk(2, 1) if module.is_concatenated else (rows[:, ::2], rows[:, 1::2])
    gated = module._apply_gate(rows) if hasattr(module, "_apply_gate") else module.act_fn(gate) * up
    return _first_match(gated, _activations(module), lambda known: activate(gate, up, known))


def _activations(module: nn.Module) -> Iterable[Activation]:
    yield from dict.fromkeys(ACTIVATIONS.values())
    slope = getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None)
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    if isinstance(slope, int | float) and isinstance(limit, int | float):
        yield Activation("clamped_silu", float(slope), float(limit))


def _maps_rows(module: nn.Module, trace: Trace, width: int) -> bool:
    """It is always given one tensor and nothing else, and returns one of that shape."""
    calls = trace.calls.get(module, [])
    return bool(calls) and all(
        len(call.args) == len(call.inputs) == 1
        and not call.kwargs
        and isinstance(call.output, Tensor)
        and call.args[0].shape == call.output.shape == (*call.output.shape[:-1], width)
        for call in calls
    )


def _trial_rows(module: nn.Module, trace: Trace, stand_ins: StandIns) -> Tensor:
    """Shaped as the module's input is, with a sequence for each size."""
    shape = trace.calls[module][0].args[0].shape
    return torch.cat([stand_ins.normal(*shape) * size for size in SIZES])


def _first_match(expected: Tensor, candidates: Iterable[Any], compute: Callable[[Any], Tensor]) -> Any:
    limits = TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return next((known for known in candidates if ((compute(known) - expected).abs() <= limits).all()), None)
