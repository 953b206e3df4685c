"""Tensors that have been checked against a checkpoint, and are not yet read. `load` reads each into its module."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Backend
from nybble.kernels.memory import allocate_to_fill
from nybble.kernels.weights import DenseWeight, TrellisWeight, Weight, WeightSpec, can_stack, stack
from nybble.models.layers.linear import Linear
from nybble.quant.formats.base import StoredWeight
from nybble.quant.online import OnlineWeight


class PendingVector:
    """A norm weight, or any other `parameter` of the tree."""

    def __init__(self, module: nn.Module, attribute: str, read: Callable[[], Tensor]) -> None:
        self._module, self._attribute, self._read = module, attribute, read
        self._convert = vars(getattr(module, attribute)).get("convert")
        self.factors: Callable[[], Tensor] | None = None  # from equalization

    def load(self, backend: Backend) -> None:
        values = self._convert(self._read()) if self._convert else self._read()
        if self.factors:
            values = values * self.factors()
        delattr(self._module, self._attribute)
        if isinstance(values, Tensor):
            self._module.register_buffer(self._attribute, values.contiguous().to(backend.device))
        else:
            setattr(self._module, self._attribute, values)


class PendingLinear:
    """The matrices of a linear layer. Those whose types agree are stacked, and share one kernel call."""

    def __init__(
        self, linear: Linear, parts: Sequence[StoredWeight | OnlineWeight], bias: Callable[[], Tensor] | None
    ) -> None:
        self.linear, self.parts, self.bias = linear, parts, bias
        self.specs = [part.spec for part in parts]
        self.row_order = linear.row_order

    def read(self, index: int) -> Weight:
        weight = self.parts[index].read()
        return weight.rows(self.row_order()) if index == 0 and self.row_order else weight

    def read_bias(self) -> Tensor | None:
        bias = self.bias() if self.bias else None
        if bias is None or self.row_order is None:
            return bias
        rows = self.row_order()
        return torch.cat([bias[rows], bias[len(rows) :]])

    def read_runs(self) -> list[Weight]:
        """The matrices, with neighbours of one type stacked."""
        runs: list[list[Weight]] = []
        for index in range(len(self.parts)):
            weight = self.read(index)
            if runs and can_stack(runs[-1][0], weight):
                runs[-1].append(weight)
            else:
                runs.append([weight])
        return [stack(runs.pop(0), _concatenate) for _ in range(len(runs))]  # each run is freed once it is stacked

    def load(self, backend: Backend, runs: list[Weight]) -> None:
        bias, start = self.read_bias(), 0
        self.specs = []
        for weight in runs:
            outputs = slice(start, start + weight.spec.out_features)
            self.linear.weights.append((outputs, backend.pack(weight, None if bias is None else bias[outputs].clone())))
            self.specs.append(weight.spec)
            start = outputs.stop


class PendingExperts(PendingLinear):
    """The same projections of every expert."""

    def __init__(self, name: str, experts: Sequence[PendingLinear]) -> None:
        super().__init__(experts[0].linear, [part for expert in experts for part in expert.parts], None)
        self._name, self.experts = name, experts
        for expert in experts:
            if len(expert.parts) > 1:  # only a fused matrix interleaves its rows
                expert.row_order = None
        columns = zip(*(expert.specs for expert in experts), strict=True)
        self._wanted = [self._shared_spec(specs) for specs in columns]
        self.specs = self._wanted * len(experts)

    def read_runs(self) -> list[Weight]:
        """None: all experts at once would take too much memory, so `load` reads them in turn."""
        return []

    def load(self, backend: Backend, runs: list[Weight]) -> None:
        first, indices = self._wanted[0], range(len(self._wanted))
        is_fused = not first.reordered and len(set(self._wanted)) == 1 and self._parts_can_stack()
        for run in [indices] if is_fused else [range(index, index + 1) for index in indices]:
            outputs = slice(run.start * first.out_features, run.stop * first.out_features)
            spec = replace(self._wanted[run.start], out_features=first.out_features * len(run))
            packed = backend.pack_experts(spec, len(self.experts), self._weights(run, outputs))
            self.linear.weights.append((outputs, packed))

    def _parts_can_stack(self) -> bool:
        """Equal specs may hide different codebooks, or different 16-bit floats."""
        first, *others = (_fitted(self.experts[0].read(index), wanted) for index, wanted in enumerate(self._wanted))
        return all(can_stack(first, other) for other in others)

    def _shared_spec(self, specs: Sequence[WeightSpec]) -> WeightSpec:
        """With act-order, inputs stay in 16 bits: each expert takes them in an order of its own."""
        is_reordered = any(spec.reordered for spec in specs)
        is_w8a8 = all(spec.eight_bit_inputs for spec in specs) and not is_reordered
        [spec, *others] = {replace(spec, reordered=is_reordered, eight_bit_inputs=is_w8a8) for spec in set(specs)}
        if others:
            raise self._mixed(spec, others[0])
        return spec

    def _weights(self, run: range, outputs: slice) -> Iterator[tuple[Weight, Tensor | None]]:
        wanted, first_sample = self._wanted[run.start], None
        for expert in self.experts:
            weights, bias = [_fitted(expert.read(index), wanted) for index in run], expert.read_bias()
            for weight in weights:
                sample = _shared_by_experts(weight)
                first_sample = first_sample or sample
                if weight.spec != wanted or not (can_stack(first_sample, sample) and can_stack(weights[0], weight)):
                    raise self._mixed(wanted, weight.spec)
            yield stack(weights, _concatenate), None if bias is None else bias[outputs]

    def _mixed(self, one: WeightSpec, other: WeightSpec) -> CheckpointError:
        return CheckpointError(
            f"The experts of {self._name} are not all stored alike ({one}; {other}), and nybble needs one type for a "
            "layer's experts. Use another quantized version of the model, or the original with --quantization int4."
        )


def _concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, out=allocate_to_fill((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype))


def _shared_by_experts(weight: Weight) -> Weight:
    """Its first rows, without what each expert may have of its own."""
    sample = weight.rows(torch.arange(weight.spec.row_multiple))
    if isinstance(sample, TrellisWeight):
        return replace(sample, input_scales=torch.ones_like(sample.input_scales))
    return sample if isinstance(sample, DenseWeight) else replace(sample, column_order=None)


def _fitted(weight: Weight, wanted: WeightSpec) -> Weight:
    if isinstance(weight, DenseWeight):
        return weight
    order = torch.arange(wanted.in_features) if wanted.reordered and not weight.spec.reordered else weight.column_order
    return replace(weight, column_order=order, eight_bit_inputs=wanted.eight_bit_inputs)
