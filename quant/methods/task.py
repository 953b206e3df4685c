"""What a method is given for one layer, and where it leaves its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nybble.kernels.weights import QuantizedWeight
from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.layer import Layer, LinearGroup, Sublayer
from nybble.quant.calibration.sensitivity import Sensitivity
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.grid import GridSpec
from nybble.quant.methods.mxfp4 import Mxfp4Spec
from nybble.quant.methods.trellis_spec import TrellisSpec
from nybble.quant.pipeline.report import ExpertTokens

Spec = GridSpec | GgmlSpec | Mxfp4Spec | TrellisSpec  # what a projection is rounded to: see `rounding.py`


@dataclass
class Task:
    """A method commits every projection, and finishes each sublayer in `exact` before it changes its weights."""

    layer: Layer
    specs: Mapping[str, Spec]  # by projection
    generator: torch.Generator
    num_tuning_steps: int
    may_fold: bool = True  # scales into a projection's neighbours
    sublayers: Sequence[Sublayer] = ()  # those that are to be quantized now
    rough: Stream[State] = field(default_factory=Stream)  # the layer's input in the model as quantized so far
    exact: Stream[State] = field(default_factory=Stream)  # and in the original
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    weights: dict[str, QuantizedWeight] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # for the report: what was not done as usual, by group
    experts: dict[str, ExpertTokens] = field(default_factory=dict)  # by MoE
    expert_biases: dict[str, Tensor] = field(default_factory=dict)
    folded_scales: dict[str, Tensor] = field(default_factory=dict)  # see `quant.folded_scales`

    @property
    def groups(self) -> list[LinearGroup]:
        return [group for sublayer in self.sublayers for group in sublayer.groups]

    def specs_of(self, group: LinearGroup) -> dict[str, Spec]:
        return {name: self.specs[name] for name in group.linears}

    def spec(self, group: LinearGroup) -> GridSpec:
        """For the methods that know only integer grids, and give a group just one."""
        [spec] = set(self.specs_of(group).values())
        assert isinstance(spec, GridSpec)
        return spec

    def commit(self, name: str, weight: QuantizedWeight) -> None:
        """From here on the layer computes with the rounded weight."""
        self.weights[name] = weight
        self.layer.linears[name].weight.copy_(weight.dequantize())

    def commit_group(self, group: LinearGroup, weight: QuantizedWeight) -> None:
        for name, rows in group.rows().items():
            self.commit(name, weight.rows(rows))

    def adopt(self, expert: "Task") -> None:
        """Its results, in host memory: an MoE's may not fit on the device."""
        for name, weight in expert.weights.items():
            on_host: dict = {key: value.cpu() for key, value in vars(weight).items() if isinstance(value, Tensor)}
            self.weights[name] = replace(weight, **on_host)
        self.expert_biases.update(expert.layer.stored_tensors())
        self.notes.update(expert.notes)
