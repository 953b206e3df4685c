"""Every method by name, with what the pipeline must know about it."""

from collections.abc import Callable
from dataclasses import dataclass

from nybble.kernels.weights import Kind
from nybble.quant.methods.autoround import quantize_autoround
from nybble.quant.methods.awq import quantize_awq
from nybble.quant.methods.best import quantize_best
from nybble.quant.methods.gptq import quantize_gptq
from nybble.quant.methods.rounding import quantize_rtn
from nybble.quant.methods.rtn import quantize_fp8, quantize_nf4
from nybble.quant.methods.smoothquant import quantize_w8a8
from nybble.quant.methods.task import Task


@dataclass(frozen=True)
class Method:
    quantize: Callable[[Task], None]
    num_passes: float = 0  # its work on a layer, roughly, in forward passes over the calibration text
    streams: tuple[str, ...] = ()  # those of `Task` that it uses
    needs_sensitivity: bool = False
    kind: Kind = "integer"
    eight_bit_inputs: bool = False
    equalizes: bool = False  # by folding scales into a projection's neighbours
    feedback_sides: int = 0  # on which it passes rounding errors on


BOTH = ("rough", "exact")
METHODS = {
    "best": Method(quantize_best, 5, BOTH, needs_sensitivity=True, equalizes=True, feedback_sides=2),
    "rtn": Method(quantize_rtn),
    "gptq": Method(quantize_gptq, 3, ("rough",), feedback_sides=1),
    "awq": Method(quantize_awq, 5, ("exact",), equalizes=True),
    "autoround": Method(quantize_autoround, 11, BOTH, feedback_sides=1),
    "int8": Method(quantize_rtn),
    "w8a8": Method(quantize_w8a8, 1.5, ("exact",), eight_bit_inputs=True, equalizes=True),
    "fp8": Method(quantize_fp8, kind="fp8"),
    "nf4": Method(quantize_nf4, kind="codebook"),
}
