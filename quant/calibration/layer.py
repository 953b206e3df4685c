"""One decoder layer as the methods see it: transformers' module, and the groups of linear layers within it.

Every pass runs the layer's own `forward` from its start. A hook ends the pass where the input that it is after appears,
and a part that is finished returns its recorded output. So no matmul runs more often than it would if the layer were
cut up by hand, and the original model's activations stay right after its weights have been quantized.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from nybble.kernels.weights import Kind
from nybble.quant.calibration import hooks
from nybble.quant.calibration.activations import HIDDEN, TOKEN_IDS, State, Stream, to_device
from nybble.quant.calibration.matmuls import quick_matmul

if TYPE_CHECKING:  # each of its experts is a `Layer`
    from nybble.quant.calibration.moe import MoE


class Projection(nn.Linear):
    """A linear layer that is to be quantized. Its weight is float32, and its matmul runs in `matmul_dtype`."""

    input_kind: Kind = "dense"  # else they are rounded to 8 bits with a scale per token, as a W8A8 kernel does
    is_quick = False

    def __init__(self, in_features: int, out_features: int, bias: bool, matmul_dtype: torch.dtype) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        self.matmul_dtype = matmul_dtype

    def reset_parameters(self) -> None:
        """Drawing numbers takes time even on the meta device, and a model may have 100,000 of these."""

    def forward(self, x: Tensor) -> Tensor:
        if self.input_kind != "dense":
            is_fp8 = self.input_kind == "fp8"
            scales = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / (448 if is_fp8 else 127)
            x = ((x / scales).to(torch.float8_e4m3fn).to(x.dtype) if is_fp8 else (x / scales).round()) * scales
        bias = None if self.bias is None else self.bias.to(self.matmul_dtype)
        x, weight = x.to(self.matmul_dtype), self.weight.to(self.matmul_dtype)
        if not self.is_quick:
            return functional.linear(x, weight, bias)
        output = quick_matmul(x, weight.T)
        return output if bias is None else output + bias


# Without a gate, the activations that pass a positive factor on, and its power after them.
ACTIVATION_POWERS = {"relu": 1, "relu2": 2}


@dataclass(frozen=True)
class SmoothedNorm:
    """The norm that makes a group's input, and can take factors from its columns."""

    norm: nn.Module
    offset: float  # some families store each norm weight less one
    other_readers: Sequence[nn.Module]  # unquantized linear layers of the same input


@dataclass(frozen=True)
class SmoothedRows:
    """Rows of an earlier projection whose scale a group's input follows, such as the values or an MLP's up rows."""

    name: str
    rows: slice
    head_dim: int = 1
    power: int = 1  # of that scale

    def by_row(self, columns: Tensor) -> Tensor:
        """The last axis, the group's columns, as [kv heads, query heads that share one, head_dim]."""
        return columns.unflatten(-1, ((self.rows.stop - self.rows.start) // self.head_dim, -1, self.head_dim))


@dataclass(frozen=True)
class LinearGroup:
    """Projections of one input. Engines fuse them, so they get the same bits."""

    name: str
    linears: dict[str, Projection]  # by their names in the output
    smoothing: SmoothedNorm | SmoothedRows | None = None  # None where folding a factor would change the model

    @property
    def first(self) -> Projection:
        return next(iter(self.linears.values()))

    @property
    def width(self) -> int:
        return self.first.in_features

    def weight(self) -> Tensor:
        return torch.cat([linear.weight for linear in self.linears.values()])

    def rows(self) -> dict[str, slice]:
        """Where each projection is in `weight`."""
        ends = [0, *accumulate(linear.out_features for linear in self.linears.values())]
        return {name: slice(*bounds) for name, bounds in zip(self.linears, pairwise(ends), strict=True)}

    def set_weight(self, weight: Tensor) -> None:
        for name, rows in self.rows().items():
            self.linears[name].weight.copy_(weight[rows])


@dataclass
class Sublayer:
    """Groups that reach the rest of the layer only through the last one, such as an attention's or an MLP's."""

    groups: list[LinearGroup]
    module: nn.Module  # that holds them. Where only the layer does, the last projection
    # If the output is simply added to the residual stream: the norm whose input that stream is, and the output's scale.
    residual: tuple[nn.Module, float] | None = None
    is_skippable: bool = False  # `module` is known to return that output, and to leave nothing for later layers
    tuple_size: int = 0  # of what `module` returns, if that is a tuple

    @property
    def name(self) -> str:
        return self.groups[-1].name

    @property
    def last(self) -> Projection:
        return self.groups[-1].first

    def replay(self, output: Tensor) -> hooks.Forwards:
        """Stand-ins for the modules whose work the recorded output makes needless."""
        forwards: dict[nn.Module, Callable[..., Any]] = {self.last: returning(output)}
        if self.module is self.last:
            forwards |= {
                linear: partial(_zeros, linear) for group in self.groups[:-1] for linear in group.linears.values()
            }
        elif self.is_skippable:
            forwards = {self.module: returning(output, self.tuple_size)}
            smoothing = self.groups[0].smoothing
            if isinstance(smoothing, SmoothedNorm) and not smoothing.other_readers:
                forwards[smoothing.norm] = hooks.first_argument
        return forwards


@dataclass(frozen=True)
class Layer:
    """Its parameters are float32, and methods change them in place. Those of an MoE's experts are not among them."""

    name: str
    module: nn.Module
    parts: Sequence["Sublayer | MoE"]
    unquantized: dict[str, Tensor]  # norm weights, biases, routers and the like, by their names in the output
    stored_dtype: Callable[[str], torch.dtype]  # of each of those
    # What the model passes to the layer beside the hidden state, such as the mask.
    arguments: Callable[[State], hooks.Arguments] = lambda state: ((), {})

    @property
    def sublayers(self) -> list[Sublayer]:
        return [part for part in self.parts if isinstance(part, Sublayer)]

    @property
    def moes(self) -> list["MoE"]:
        return [part for part in self.parts if not isinstance(part, Sublayer)]

    @property
    def groups(self) -> list[LinearGroup]:
        return [group for sublayer in self.sublayers for group in sublayer.groups]

    @property
    def linears(self) -> dict[str, Projection]:
        return {name: linear for group in self.groups for name, linear in group.linears.items()}

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The unquantized ones, in the types that the checkpoint has them in."""
        for name, tensor in self.unquantized.items():
            yield name, tensor.detach().to("cpu", self.stored_dtype(name), copy=True)

    def as_stored(self, parameter: Tensor, values: Tensor) -> Tensor:
        """`values` as they would come back from the file, were they saved as `parameter`."""
        name = next(name for name, tensor in self.unquantized.items() if tensor is parameter)
        return values.to(self.stored_dtype(name)).float()

    def __call__(self, state: State) -> State:
        """The next layer's input."""
        output, shared = self._run(state, lambda run: run())
        token_ids = {TOKEN_IDS: state[TOKEN_IDS]} if TOKEN_IDS in state else {}
        output = output[0] if isinstance(output, tuple) else output
        return {HIDDEN: output.float(), **token_ids, **shared}

    def arguments_of(self, module: nn.Module, state: State) -> list[Tensor]:
        """Each as [windows, length, width]."""
        (args, kwargs), _ = self._run(state, partial(hooks.arguments_of, module))
        return [_by_token(tensor, state) for tensor in (*args, *kwargs.values())]

    def input_of(self, module: nn.Module) -> Callable[[State], Tensor]:
        return lambda state: self.arguments_of(module, state)[0]

    def output_of(self, part: "Sublayer | MoE") -> Callable[[State], Tensor]:
        """Of an MoE, or of a sublayer's last projection."""
        module = part.last if isinstance(part, Sublayer) else part
        return lambda state: _by_token(self._run(state, partial(hooks.output_of, module))[0], state)

    def finish(self, part: "Sublayer | MoE", stream: Stream[State], outputs: Iterable[Tensor] | None = None) -> None:
        """Records the part's outputs: these, or those that it computes now. Later passes over the stream use them."""
        outputs = map(self.output_of(part), stream) if outputs is None else outputs
        for index, output in enumerate(outputs):
            added = {part.name: output}
            if isinstance(part, Sublayer) and not part.is_skippable:
                added |= self._probe(part, to_device(stream.batches[index], stream.device) | added)
            stream.batches[index] = stream.batches[index] | to_device(added, "cpu")

    def _probe(self, sublayer: Sublayer, state: State) -> State:
        """Runs its module once more, to see whether that can be skipped. Returns what it leaves for later layers."""
        result, shared = self._run(state, partial(hooks.output_of, sublayer.module))
        sublayer.tuple_size = len(result) if isinstance(result, tuple) else 0
        returned = result[0] if sublayer.tuple_size else result
        is_unchanged = torch.equal(returned.flatten(), state[sublayer.name].flatten())
        sublayer.is_skippable = is_unchanged and shared.keys() <= state.keys()
        return shared

    def _run(self, state: State, how: Callable[[Callable[[], Any]], Any]) -> tuple[Any, State]:
        """`how` calls the layer. Returns its result, and all that is shared between layers."""
        hidden = state[HIDDEN]
        args, kwargs = self.arguments(state)
        shared = {key: tensor for key, tensor in state.items() if "/" in key}
        mappings = {
            argument: type(value)(_unflatten(shared, argument))  # type: ignore[call-arg]
            for argument, value in kwargs.items()
            if isinstance(value, MutableMapping)
        }
        forwards = {}
        for sublayer in self.sublayers:  # routers and the norms between sublayers stay in float32
            if sublayer.last.matmul_dtype == torch.bfloat16:
                autocast = torch.autocast(hidden.device.type, torch.bfloat16, cache_enabled=False)
                forwards[sublayer.module] = autocast(sublayer.module.forward)
        for part in self.parts:
            if part.name in state:
                forwards.update(part.replay(state[part.name]))
        # A GPU's fused attention sums its gradients in any order, and a rerun must give the same tensors.
        is_exact = hidden.is_cuda and torch.is_grad_enabled()
        with hooks.replaced(forwards), sdpa_kernel(SDPBackend.MATH) if is_exact else nullcontext():
            result = how(partial(self.module, hidden, *args, **kwargs | mappings))
        return result, _flatten(mappings) | shared  # what was recorded stands, though the weights may have changed


def returning(output: Tensor, tuple_size: int = 0) -> Callable[..., Any]:
    """A `forward` that returns a recorded output. It is a copy, since the caller may add to it in place."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        shaped = output.reshape(*hooks.first_argument(*args, **kwargs).shape[:-1], -1).clone()
        return (shaped, *[None] * (tuple_size - 1)) if tuple_size else shaped

    return forward


def _zeros(linear: Projection, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], linear.out_features)


def _by_token(tensor: Tensor, state: State) -> Tensor:
    return tensor.reshape(*state[HIDDEN].shape[:2], -1)


def _flatten(mappings: dict[str, Any]) -> State:
    """transformers' layers share tensors through an argument that maps names to tuples of them."""
    return {
        f"{argument}/{name}/{position}": tensor
        for argument, mapping in mappings.items()
        for name, tensors in mapping.items()
        for position, tensor in enumerate(tensors)
    }


def _unflatten(shared: State, argument: str) -> dict[str, tuple[Tensor, ...]]:
    mapping: dict[str, tuple[Tensor, ...]] = {}
    for key in sorted(shared):
        owner, name, _ = key.split("/")
        if owner == argument:
            mapping[name] = (*mapping.get(name, ()), shared[key])
    return mapping
