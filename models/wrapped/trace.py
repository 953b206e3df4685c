"""One run of transformers' model on stand-in weights, which shows what it calls, with what, and in which order."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nybble.models.link import tensors_in
from nybble.models.protocol import AttentionSpec
from nybble.models.wrapped.config import CannotRunError
from nybble.models.wrapped.skeleton import (
    is_experts,
    is_linear,
    reroute,
    restore,
    set_attention,
    set_tensor,
    stored_tensors,
)
from nybble.models.wrapped.stand_ins import StandIns, poison

INTERFACE = "nybble_trace"
NUM_TOKENS = 3
FAR = 2**30  # a position beyond any context
HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "position_embeddings"}
NO_INTERFACE = "it does not use transformers' attention interface"
CASTS = {"to", "float", "contiguous", "type", "type_as"}


class Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    output: Any

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in([self.args, self.kwargs])


@dataclass(frozen=True)
class AttentionCall:
    module: nn.Module
    num_heads: int
    spec: AttentionSpec
    scale: float
    soft_cap: float | None
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    has_sinks: bool


class Trace(TorchFunctionMode):
    def __init__(self, model: Any, stand_ins: StandIns, context_length: int) -> None:
        """Leaves the model with its stand-ins."""
        super().__init__()
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self.matrices: dict[nn.Module, list[Call]] = {}  # what can be packed, in the order of first use
        self.readers: dict[int, list[nn.Module | None]] = defaultdict(list)  # by a tensor's id. None is torch
        self.functions: dict[nn.Module, set[str]] = defaultdict(set)  # of torch's, that a module itself calls
        self.sums: list[tuple[Tensor, Tensor]] = []
        self.attentions: list[AttentionCall] = []
        self.used: set[tuple[nn.Module, str]] = set()  # the stored tensors that transformers' own code reads
        self.after_head: list[Callable[[Tensor], Tensor]] = []
        self._head, self._logits = model.get_output_embeddings(), torch.empty(0)
        self._context_length, self._stand_ins = context_length, stand_ins
        self._owners: dict[int, tuple[nn.Module, str]] = {}
        self._kept: list[Tensor] = []  # so that no id is used again
        self._top_indices: list[Tensor] = []  # as `topk` gave them
        self._running: list[nn.Module] = []  # the innermost is last
        self._is_paused = False
        self._run(model)

    def _run(self, model: Any) -> None:
        from transformers import AttentionMaskInterface

        files = {sys.modules[type(module).__module__] for module in model.modules()}
        if not any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files):
            raise CannotRunError(NO_INTERFACE)
        AttentionMaskInterface.register(INTERFACE, _described_mask)
        set_attention(model, INTERFACE, self._attend)
        packable = [module for module in model.modules() if _can_pack(module)]
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda called, _: self._running.append(called)))
                hooks.enter_context(module.register_forward_hook(self._note_call, with_kwargs=True))
                for name, tensor in list(stored_tensors(module)):
                    is_packed = _can_pack(module) and (name == "weight" or tensor.ndim > 1)
                    values = poison(tensor) if is_packed else self._stand_ins.tensor(name, tensor)
                    self._owners[id(set_tensor(module, name, values))] = module, name
            for module in packable:
                reroute(module, partial(self._multiply, module))
            input_ids = token_ids(model, NUM_TOKENS)
            with self:
                logits = model(input_ids=input_ids, use_cache=False).logits
        if not self.attentions:
            raise CannotRunError(NO_INTERFACE)
        if logits is not self._logits or len(self.matrices[self._head]) != 1:
            raise CannotRunError("its logits are no plain function of one linear head")
        for module in packable:
            if (module, "weight") in self.used:  # as some routers are
                self._leave_unpacked(module)
            else:
                reroute(module, self._stand_ins.of(module) if module in self.matrices else _never_called)

    def are_distinct(self, chosen: Tensor) -> bool:
        """Whether no row of these indices can hold one twice, whatever the input."""
        is_top_k = any(chosen is indices for indices in self._top_indices) and not chosen._version
        return is_top_k or chosen.shape[-1] == 1

    def _leave_unpacked(self, module: nn.Module) -> None:
        restore(module)
        self.matrices.pop(module, None)
        for name, tensor in list(stored_tensors(module)):
            set_tensor(module, name, self._stand_ins.tensor(name, tensor))
            self.used.add((module, name))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if self._is_paused or not (tensors_in(result) or name in ("item", "tolist", "__setitem__")):
            return result
        inputs = tensors_in([args, kwargs])
        self.used.update(self._owners[id(tensor)] for tensor in inputs if id(tensor) in self._owners)
        if name in (*CASTS, "dropout") and result is inputs[0]:
            return result
        if name == "__getitem__" and hasattr(args[0], "pattern") and result.equal(args[0]):  # all rows of a mask
            result.pattern = args[0].pattern
        self._read(inputs, None)
        self.functions[self._running[-1]].add(name)
        if name == "add" and len(inputs) == 2:
            self.sums.append((inputs[0], inputs[1]))
        if name == "topk":
            self._top_indices.append(result[1])
        if any(tensor is self._logits for tensor in inputs):
            self._follow_logits(func, args, kwargs, result)
        return result

    def _follow_logits(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """Scales and soft caps, which are then done again on the rows that are sampled."""
        if len(tensors_in([args, kwargs])) > 1 or getattr(result, "shape", None) != self._logits.shape:
            raise CannotRunError("its logits are no plain function of one linear head")
        place = next(index for index, arg in enumerate(args) if arg is self._logits)
        before, after = args[:place], args[place + 1 :]
        self.after_head.append(lambda logits: func(*before, logits, *after, **kwargs))
        self._logits = result

    def _read(self, tensors: list[Tensor], reader: nn.Module | None) -> None:
        self._kept += tensors
        for tensor in tensors:
            self.readers[id(tensor)].append(reader)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        yield
        self._is_paused = False

    def _note_call(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        self._running.pop()
        self.calls[module].append(Call(args, kwargs, output))

    def _multiply(self, module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        with self._paused():
            output = self._stand_ins.of(module)(*args, **kwargs)
        call = Call(args, kwargs, output)
        self.matrices.setdefault(module, []).append(call)
        self._read(call.inputs, module)
        if module is self._head:
            self._logits = output
        return output

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if odd := [name for name, given in others.items() if tensors_in(given) and name not in HARMLESS_ARGUMENTS]:
            raise CannotRunError(f"its attention takes a tensor, {odd[0]}, that the paged kernels do not")
        window = self._window_of(attention_mask)
        (_, num_heads, length, key_dim), (_, num_kv_heads, num_keys, value_dim) = query.shape, value.shape
        if {length, num_keys} != {NUM_TOKENS} or key.shape[1] != num_kv_heads or num_heads % num_kv_heads:
            raise CannotRunError("its attention does not have one key and one value for each token and head")
        self.used.update(self._owners[id(given)] for given in (s_aux, sinks) if id(given) in self._owners)
        spec = AttentionSpec(num_kv_heads, max(key_dim, value_dim), window)
        scale = key_dim**-0.5 if scaling is None else float(scaling)
        with self._paused():
            output = self._stand_ins.normal(len(query), length, num_heads, value_dim)
        tensors, has_sinks = (query, key, value, output), s_aux is not None or sinks is not None
        self.attentions.append(AttentionCall(module, num_heads, spec, scale, softcap, *tensors, has_sinks))
        return output

    def _window_of(self, mask: Tensor | None) -> int | None:
        pattern, size = getattr(mask, "pattern", (None, 0))
        if pattern == "causal" or (pattern == "chunks" and size >= self._context_length):
            return None
        if pattern != "window":
            raise CannotRunError("its attention has a mask or a bias that is neither causal nor a sliding window")
        return size


def token_ids(model: Any, count: int) -> Tensor:
    """[1, count], from the middle of the vocabulary, where no token is special."""
    size = len(model.get_input_embeddings().weight)
    return (size // 3 + torch.arange(count)[None] * 5) % size


def _can_pack(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(module, nn.Embedding) or is_experts(module)


def _never_called(*args: Any, **kwargs: Any) -> Tensor:
    raise CannotRunError("which of its layers run depends on the input")


class _UniformAtAnyLength(TorchFunctionMode):
    """A mask's rule may look up each token's kind, such as text or image. Here all are of one kind."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_lookup = func is Tensor.__getitem__ and isinstance(args[1], tuple) and len(tensors_in(args[1])) == 2
        if is_lookup and len(args[0].unique()) == 1:
            args = args[0], tuple(torch.zeros_like(index) for index in args[1])
        return func(*args, **(kwargs or {}))


def _described_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **arguments: Any) -> Any:
    """The eager mask, marked with the rule that it follows at any length."""
    from transformers.masking_utils import eager_mask

    mask = eager_mask(mask_function=mask_function, local_size=local_size, **arguments)
    if mask is None:  # every token sees every other
        return None
    size = local_size if local_size and local_size > 0 else FAR
    steps = torch.tensor([0, 1, 2, size - 1, size, size + 1, *(2**power + 1 for power in range(30))])
    queries, keys = torch.cat([steps, steps + size])[:, None], steps[None]
    first = torch.zeros(1, 1, dtype=torch.long)
    try:
        with _UniformAtAnyLength():
            visible, causal = mask_function(first, first, queries, keys), keys <= queries
    except IndexError:  # the rule looks up something about this very input
        return mask
    patterns = {
        "causal": causal,
        "window": causal & (queries - keys < size),
        "chunks": causal & (queries // size == keys // size),
    }
    vars(mask)["pattern"] = next((name for name, rule in patterns.items() if (visible == rule).all()), None), size
    return mask
