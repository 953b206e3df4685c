"""The second moment of a group's inputs: the Hessian of its output's squared error."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from nybble.quant.calibration.layer import LinearGroup
from nybble.quant.calibration.matmuls import SecondMoment
from nybble.quant.methods.task import Task

LEAST_DAMPINGS = (0.02, 0.1, 0.5)  # a Hessian needs the first of these whose half makes it positive definite
THIN_TEXT_DAMPING = 0.5
PIVOT_ROUNDS = 12
RANK_SAMPLE = 256  # columns


def second_moment(batches: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    moment = SecondMoment(dtype)
    for x in batches:
        moment.add(x)
    return moment.total()


def damped(hessians: Tensor, damping: float) -> Tensor:
    """In proportion to each column's own size, so that a few huge columns do not drown the others."""
    diagonal = hessians.diagonal(0, -2, -1)
    floor = (1e-4 * diagonal.median() + 1e-9 * diagonal.mean()).clamp_min(1e-20)
    result = hessians.clone()
    result.diagonal(0, -2, -1).add_(damping * diagonal + floor)
    return result


def conditioned(task: Task, group: LinearGroup, hessian: Tensor, damping: float) -> Tensor | None:
    """The damped Hessian, with more damping if it is singular. None where only RTN is left."""
    if not hessian.sum().isfinite():
        raise FloatingPointError(group.name)
    ranks = ((least, _rank(hessian, least / 2)) for least in LEAST_DAMPINGS)
    least, rank = next(((least, rank) for least, rank in ranks if rank), (damping, 0))
    if rank >= group.width / 8:
        if least > damping:
            task.notes[group.name] = f"damping raised to {least:g}, because its Hessian is nearly singular"
        return damped(hessian, max(damping, least))
    seen = f"its Hessian is singular (the text spans about {rank} of {group.width} directions)"
    if rank > group.width / 32 + 1:
        task.notes[group.name] = f"damping raised to {THIN_TEXT_DAMPING:g}, because {seen}"
        return damped(hessian, THIN_TEXT_DAMPING)
    task.notes[group.name] = f"RTN, because {seen} and more damping does not help"
    return None


def _rank(hessian: Tensor, damping: float) -> int:
    """How many directions stand out from the damping: trace(H (H + D)^-1). 0 if rounding errors outweigh it."""
    probe = damped(hessian, damping)
    factor, failure = torch.linalg.cholesky_ex(probe)
    if failure:
        return 0
    width, added = len(hessian), probe.diagonal() - hessian.diagonal()
    sample = torch.linspace(0, width - 1, min(width, RANK_SAMPLE), device=hessian.device).round().long()
    units = functional.one_hot(sample, width).T.to(factor.dtype)
    unseen = torch.linalg.solve_triangular(factor, units, upper=False).square().sum(0) * added[sample]
    return max(round(width * (1 - float(unseen.mean()))), 1)


def feedback(hessians: Tensor) -> tuple[Tensor, Tensor]:
    """H = (I + F)^T diag(pivots) (I + F), with F strictly lower triangular. Returns F and the pivots.

    Entry i makes up for F[i, j] of the error of each earlier entry j. A pivot is the cost of an entry's own rounding,
    once the later entries have made up for what they can.
    """
    lower = torch.linalg.cholesky(hessians.flip(-2, -1)).mT.flip(-2, -1)
    roots = lower.diagonal(0, -2, -1).clone()
    return lower.div_(roots[..., None]).tril_(-1).contiguous(), roots.square()


def pivoted_order(hessian: Tensor, noise: Tensor) -> Tensor:
    """An order with small pivots times `noise`. It is built from its end: each round puts the cheapest in front."""
    left, chosen = torch.arange(len(hessian), device=hessian.device), []
    step = -(-len(hessian) // PIVOT_ROUNDS)
    while len(left):
        cheapest = (hessian.diagonal() * noise[left]).argsort(stable=True)
        hessian = hessian.index_select(0, cheapest).index_select(1, cheapest)
        root = torch.linalg.cholesky(hessian[:step, :step])
        explained = torch.linalg.solve_triangular(root, hessian[:step, step:], upper=False)
        hessian = torch.addmm(hessian[step:, step:], explained.T, explained, alpha=-1)
        chosen.append(left[cheapest[:step]])
        left = left[cheapest[step:]]
    return torch.cat(chosen).flip(0)


def block_feedback(blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Of a block-diagonal Hessian. Returns each block's rows in their pivoted order, and the feedback in that order."""
    orders = [*map(pivoted_order, blocks, noise)]
    down, _ = feedback(torch.stack([block[order[:, None], order] for block, order in zip(blocks, orders, strict=True)]))
    return torch.stack([order + index * len(order) for index, order in enumerate(orders)]), down


def group_errors(errors: Tensor, hessian: Tensor) -> Tensor:
    """[N, groups, 1]: what each group of `errors` [N, groups, size] alone adds to the output's squared error."""
    _, num_groups, size = errors.shape
    own = hessian.reshape(num_groups, size, num_groups, size).diagonal(0, 0, 2).permute(2, 0, 1).contiguous()
    return ((errors.transpose(0, 1) @ own).transpose(0, 1) * errors).sum(2, keepdim=True)
