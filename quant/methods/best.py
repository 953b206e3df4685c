"""`best`: aims at the least KL divergence that a weight type allows. For each linear group in turn:

1. Refit it, so that the quantized model's input gives the original's output. Tokens count by their effect on the
   predictions (the idea of Kim et al., GuidedQuant, 2025).
2. Equalize its columns, into the norm or the projection before it, where there is one that can take the factors.
3. Round it with error feedback along the rows and down the columns.
4. Solve for the scales that suit the chosen levels.

The trellis type has scales of its own on both sides, which take the place of steps 2 and 4. A GGUF file skips step 2.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nybble.quant.calibration.layer import LinearGroup, Sublayer
from nybble.quant.calibration.matmuls import SecondMoment, product
from nybble.quant.methods.curvature import Columns, Curvature
from nybble.quant.methods.folding import centred, fold, shared_by_heads
from nybble.quant.methods.hessian import conditioned, damped
from nybble.quant.methods.rounding import has_group_scales, round_calibrated, round_group
from nybble.quant.methods.task import Task
from nybble.quant.methods.trellis_rounding import RotatedInputs

# Chosen on SmolLM2-135M with WikiText-2's validation text. Each leans towards caution: the error on the calibration
# text is about half of that on other text.
INPUT_DAMPING = 0.1
OUTPUT_DAMPING = 0.2
TOKENS_PER_DIMENSION = 20  # with fewer, a Hessian is noisier, and its damping rises in proportion
MAX_DAMPING_RISE = 3.5
TOKEN_EXPONENT = 0.7
EQUALIZING_EXPONENT = 0.2  # a quarter would be best if a group's range followed its mean square


class Refit:
    """Least squares that lets a group make up for the error of the layers before it.

    It gathers the Hessian of the group's inputs, and how those inputs correlate with a miss that is to be undone.
    """

    def __init__(self, token_weights: Tensor, dtype: torch.dtype) -> None:
        self._roots, self._dtype = token_weights.sqrt()[:, None], dtype
        self.hessian = SecondMoment(dtype)
        self._halves = [torch.zeros(()), torch.zeros(())]

    def add(self, x: Tensor, miss: Tensor) -> None:
        """Batches come in the stream's order."""
        roots, self._roots = self._roots.tensor_split([x.shape[0] * x.shape[1]])
        x, miss = ((values.flatten(0, 1) * roots).to(self._dtype) for values in (x, miss))
        self.hessian.add(x)
        for index, half in enumerate(zip(x.tensor_split(2), miss.tensor_split(2), strict=True)):
            self._halves[index] = product(*half, self._dtype).add_(self._halves[index])

    def solve(self, damped_hessian: Tensor) -> Tensor:
        """The matrix that takes the inputs to the miss, shrunk to the share that would hold on other text.

        What the two halves of the text agree on is signal. The rest is chance, and fitting it would add noise.
        This frees the sums, so it is called once.
        """
        root = torch.linalg.cholesky(damped_hessian)
        first, second = (torch.linalg.solve_triangular(root, self._halves.pop(), upper=False) for _ in range(2))
        both = first + second
        share = (4 * (first * second).sum() / both.square().sum().clamp_min(1e-30)).clamp(0, 1)
        return torch.linalg.solve_triangular(root.T, both * share, upper=True).T


def quantize_best(task: Task) -> None:
    layer = task.layer
    for sublayer in task.sublayers:
        *inner, last = sublayer.groups
        refits = [Refit(_token_weights(task, group), group.first.matmul_dtype) for group in sublayer.groups]
        exact_inputs = [task.exact.map(layer.input_of(group.first)) for group in inner]
        layer.finish(sublayer, task.exact)
        for group in inner:
            refit = refits.pop(0)
            for x, wanted in zip(map(layer.input_of(group.first), task.rough), exact_inputs.pop(0), strict=True):
                refit.add(x, wanted - x)
            _quantize_group(task, group, refit, is_last=False)

        refit = refits.pop()
        inputs = task.rough.map(layer.input_of(last.first))
        for x, wanted in zip(inputs, _wanted_outputs(task, sublayer), strict=True):
            refit.add(x, wanted - sublayer.last(x))
        factors = _quantize_group(task, last, refit, is_last=True)
        layer.finish(sublayer, task.rough, (sublayer.last(x / factors) for x in inputs))
        del inputs  # or they stay in memory beside the next sublayer's


def _wanted_outputs(task: Task, sublayer: Sublayer) -> Iterator[Tensor]:
    """What the last group should make. Where that is simply added, it can undo the residual stream's error too."""
    for rough, exact in zip(task.rough, task.exact, strict=True):
        output = exact[sublayer.name].float()
        if sublayer.residual:
            norm, scale = sublayer.residual
            residual = task.layer.input_of(norm)
            output = (residual(exact) + output * scale - residual(rough)) / scale
        yield output


def _token_weights(task: Task, group: LinearGroup) -> Tensor:
    effects = torch.stack([task.sensitivity.token_weights[name] for name in group.linears]).sum(0)
    return (effects / effects.mean().clamp_min(1e-30)).clamp_min(1e-3) ** TOKEN_EXPONENT


def input_damping(width: int, num_tokens: int) -> float:
    return INPUT_DAMPING * _damping_rise(width, num_tokens)


def output_damping(covariances: Tensor) -> float:
    num_tokens = float(covariances.diagonal(0, 1, 2).sum())  # each added a direction of length one
    return OUTPUT_DAMPING * _damping_rise(covariances.shape[1], num_tokens)


def _damping_rise(width: int, num_tokens: float) -> float:
    return min(max(TOKENS_PER_DIMENSION * width / max(num_tokens, 1), 1), MAX_DAMPING_RISE)


def _quantize_group(task: Task, group: LinearGroup, refit: Refit, is_last: bool) -> Tensor:
    """Returns the factors that the group's inputs are divided by from now on."""
    specs, weight = task.specs_of(group), group.weight()
    factors, columns, rotated = torch.ones_like(weight[0]), None, None
    damping = input_damping(group.width, sum(task.rough.batch_tokens))
    hessian = conditioned(task, group, refit.hessian.total(), damping)
    if hessian is None:
        round_group(task, group)
        return factors
    # The last group's miss is in its output, and another's in its input.
    change = refit.solve(hessian) if is_last else weight @ refit.solve(hessian)
    for name, rows in group.rows().items():
        groups = weight[rows].unflatten(1, (-1, specs[name].group_size or group.width))
        groups += change[rows].view(groups.shape) * groups.any(2, keepdim=True)  # what was pruned stays zero
    group.set_weight(weight)
    del change

    column_sizes = torch.cat([task.sensitivity.row_effects(name) for name in group.linears]) @ weight.square()
    if any(map(has_group_scales, specs.values())):
        columns = Columns.pivoted(hessian, column_sizes)
    else:
        rotated = RotatedInputs.of(hessian, column_sizes)
    if columns and task.may_fold:
        ratios = shared_by_heads(group, columns.pivots) / shared_by_heads(group, column_sizes)
        factors = fold(task, group, centred(ratios**EQUALIZING_EXPONENT))
        hessian, columns = hessian.div_(factors).div_(factors[:, None]), columns.scaled(factors)
    for name, linear in group.linears.items():
        covariances = task.sensitivity.covariances[name]
        outputs = damped(covariances, output_damping(covariances))
        curvature = Curvature(hessian, outputs, linear.matmul_dtype, columns, rotated)
        task.commit(name, round_calibrated(linear.weight, specs[name], curvature))
    return factors
