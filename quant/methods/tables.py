"""Rounding an embedding or the head, a slice of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.weights import QuantizedWeight
from nybble.quant.calibration.activations import HIDDEN, State, Stream
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.sensitivity import HEAD_TOKENS
from nybble.quant.methods.curvature import Columns, Curvature
from nybble.quant.methods.hessian import damped, second_moment
from nybble.quant.methods.rounding import round_calibrated, round_plainly
from nybble.quant.methods.task import Spec

# Feedback lowers the error in the logits, and raises it in the rows themselves, which a tied embedding looks up.
# On SmolLM2-135M this leaves 0.3 of plain rounding's KL divergence; 0.03 and 2 leave a little more.
HEAD_DAMPING = 0.3
BLOCK_ROWS = 128


def head_hessian(model: LayerwiseModel, outputs: Stream[State]) -> Tensor:
    """Of the head's inputs. `outputs` are the last layer's."""

    def head_input(hidden: Tensor) -> Tensor:
        inputs = []

        def record(x: Tensor) -> Tensor:
            inputs.append(x)
            return x[:, :1]

        model.logits(hidden, record)
        return inputs[0]

    batches = (rows for state in outputs for rows in state[HIDDEN].flatten(0, 1).split(HEAD_TOKENS))
    return second_moment(map(head_input, batches), torch.float32)


def round_table(model: LayerwiseModel, name: str, spec: Spec, hessian: Tensor | None) -> Iterator[QuantizedWeight]:
    """Slice by slice, on the model's device. With the head's Hessian, errors are passed along each row."""
    slices = (values for _, values in model.table_slices(name))
    if hessian is None:
        yield from (round_plainly(values, spec) for values in slices)
        return
    inputs = damped(hessian, HEAD_DAMPING)
    columns = Columns.pivoted(inputs, torch.ones_like(inputs[0]))
    for values in slices:
        padded = functional.pad(values, (0, 0, 0, -len(values) % BLOCK_ROWS))
        outputs = torch.eye(BLOCK_ROWS, device=values.device).expand(len(padded) // BLOCK_ROWS, -1, -1)
        yield round_calibrated(padded, spec, Curvature(inputs, outputs, model.dtype, columns)).rows(slice(len(values)))
