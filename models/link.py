"""Links each op to the linear layer that it feeds, so that neither end of a GEMM needs a launch of its own.

The model's own `forward` shows what feeds what. It runs once on meta tensors, with every op replaced by a stub.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nybble.kernels.backend import Backend, Batch
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Linear, Router
from nybble.models.layers.op import Op
from nybble.models.layers.residual import Residual


class Flow:
    """Who reads each op's output."""

    def __init__(self) -> None:
        self.readers: dict[Op, list[Op | None]] = defaultdict(list)  # None is torch, or the model's caller
        self.sources: dict[Op, Op] = {}  # the op whose whole output is an op's only input
        self.order: list[Op] = []  # as they are called
        self.reshaped: set[Op] = set()  # those whose input has other rows than one for each token
        # For an output that is added to the residual stream: the norm that last read that, and the output's scale.
        self.residual_sums: dict[Op, tuple[Op, float]] = {}


class Dataflow(Flow, TorchFunctionMode):
    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self._sliced: set[Op] = set()
        self._made: dict[int, tuple[Tensor, Op]] = {}  # by id, which the reference keeps from being reused
        self._scaled: dict[int, tuple[Op, float]] = {}  # of those, what is an op's output times a constant
        self._totals: dict[int, tuple[Tensor, Op]] = {}  # the residual stream as each norm summed it
        self._is_in_stub = False
        if model.flow:
            vars(self).update(vars(model.flow))
            return
        ids, ops = torch.empty(1, dtype=torch.int32, device="meta"), model.find(Op)
        for op in ops:
            vars(op)["forward"] = partial(self._stub, op)
        try:
            with self:
                outputs = model.trace(Batch(ids, ids, ids, ids, ids, ids, ids, 1, 1, 1))
            self._read(tensors_in(outputs), None)
        finally:
            for op in ops:
                del op.forward

    def sole_reader(self, op: Op) -> Linear | None:
        """The linear layer that takes all of an op's output, if nothing else reads it."""
        readers = self.readers[op]
        if len(readers) == 1 and isinstance(readers[0], Linear) and op not in self._sliced:
            return readers[0]
        return None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_in_stub:
            return result
        if func is Tensor.__getitem__ and id(args[0]) in self._made and _is_column_slice(args[1]):
            _, op = self._made[id(args[0])]
            self._sliced.add(op)
            self._made[id(result)] = result, op
            return result
        self._read(tensors_in([args, kwargs]), None)
        return result

    def _stub(self, op: Op, *args: Any, **kwargs: Any) -> Tensor:
        self._is_in_stub = True
        inputs = tensors_in([arg.update if isinstance(arg, Residual) else arg for arg in (*args, *kwargs.values())])
        self._read(inputs, op)
        shape = len(inputs[0]), op.output_width or [tensor for tensor in inputs if tensor.ndim == 2][-1].shape[1]
        for arg in args:
            if isinstance(arg, Residual):
                self._settle(arg, op, torch.empty(shape, device="meta"))
        output = torch.empty(shape, device="meta")
        self._made[id(output)] = output, op
        self._scaled[id(output)] = op, 1.0
        self.order.append(op)
        if len(inputs[0]) != 1:
            self.reshaped.add(op)
        if len(inputs) == 1 and id(inputs[0]) in self._scaled:
            self.sources[op] = self._made[id(inputs[0])][1]
            if isinstance(op, Add):
                origin, scale = self._scaled[id(inputs[0])]
                self._scaled[id(output)] = origin, scale * op.x_scale
        self._is_in_stub = False
        return output

    def _settle(self, stream: Residual, norm: Op, total: Tensor) -> None:
        if stream.post_norm is None and id(stream.update) in self._scaled and id(stream.total) in self._totals:
            origin, scale = self._scaled[id(stream.update)]
            self.residual_sums[origin] = self._totals[id(stream.total)][1], scale
        stream.settle(total)
        self._totals[id(total)] = total, norm

    def _read(self, tensors: list[Tensor], reader: Op | None) -> None:
        for tensor in tensors:
            if id(tensor) in self._made:
                self.readers[self._made[id(tensor)][1]].append(reader)


def bind(model: CausalLM, backend: Backend) -> None:
    model.backend = backend
    for op in model.find(Op):
        op.backend = backend


def link(model: CausalLM, dataflow: Dataflow) -> None:
    """Once the weights are packed."""
    for linear in model.find(Linear):
        readers = dataflow.readers[linear]
        all_take_partials = bool(readers) and all(reader and reader.takes_partials for reader in readers)
        linear.leaves_partials = all_take_partials and linear.weight is not None and not isinstance(linear, Router)
    for op in model.find(Op):
        reader = dataflow.sole_reader(op)
        if op.prepares_input and reader and reader.leaves_partials:
            op.next_weight = reader.weight


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_column_slice(index: Any) -> bool:
    """`[..., start:end]`, which split-K partials allow as any tensor does."""
    return isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)
