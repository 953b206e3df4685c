"""AutoRound (Cheng et al., 2023): signed gradient descent on how each weight rounds and where each group clips.

The loss compares the whole layer, fed by the model as quantized so far, with the original's output.
"""

import torch
from torch import Tensor, nn

from nybble.quant.calibration.activations import HIDDEN, to_device
from nybble.quant.methods.grid import Grid, GridSpec, extremes, reciprocal
from nybble.quant.methods.task import Task


class Tuning:
    """One projection's parameters. Their gradients are written out, at a fraction of autograd's memory and time."""

    def __init__(self, linear: nn.Linear, spec: GridSpec) -> None:
        self.linear, self.spec = linear, spec
        self.weight = spec.groups(linear.weight.clone())
        self.ends = torch.stack(extremes(spec.groups(linear.weight)))  # [2, N, groups, 1]: lowest and highest
        self.clips = torch.ones_like(self.ends)  # the share of each end that the grid reaches
        self.offsets = torch.zeros_like(self.weight)  # within half a level, added before rounding

    def round(self) -> tuple[Grid, Tensor, Tensor]:
        """The grid, the levels, and how far from each level its weight was before the offset."""
        grid = Grid.spanning(self.spec, *(self.ends * self.clips))
        exact = self.weight * reciprocal(grid.scales)
        levels = (exact + self.offsets).round_().clamp_(-grid.zeros, self.spec.largest - grid.zeros)
        return grid, levels, exact.sub_(levels)

    def descend(self, gradient: Tensor, grid: Grid, levels: Tensor, misses: Tensor, rate: float) -> None:
        """Rounding passes gradients straight through, and clamping stops them."""
        gradient = self.spec.groups(gradient)
        inside = gradient * ((misses + self.offsets).abs_() <= 0.5)
        outside = gradient - inside
        # Inside the grid a value moves with the scale by its rounding error; outside, it moves with the grid's end.
        by_scale = (outside * levels).addcmul_(inside, misses, value=-1).sum(2, keepdim=True)
        if self.spec.symmetric:
            by_ends = torch.stack([-by_scale, by_scale])
        else:
            clamped = outside.sum(2, keepdim=True)
            by_high = (by_scale + clamped * grid.zeros) / self.spec.largest
            by_ends = torch.stack([clamped - by_high, by_high])
        # A step moves an end by no more levels than at 4 bits, or its noise would outweigh a finer grid's rounding.
        clip_rate = rate * min(1, 15 / self.spec.largest)
        self.clips.sub_((by_ends * self.ends).sign_(), alpha=clip_rate).clamp_(0.1, 1)
        self.offsets.sub_(inside.sign_(), alpha=rate).clamp_(-0.499, 0.499)


def quantize_autoround(task: Task) -> None:
    layer, num_steps, bundles = task.layer, task.num_tuning_steps, task.rough.bundles()
    for sublayer in task.sublayers:
        layer.finish(sublayer, task.exact)
    for moe in layer.moes:
        layer.finish(moe, task.exact)
    targets = task.exact.map(lambda state: layer(state)[HIDDEN])
    tunings = {
        name: Tuning(linear, task.spec(group)) for group in task.groups for name, linear in group.linears.items()
    }
    weights = [tuning.linear.weight.requires_grad_() for tuning in tunings.values()]
    for step, index in enumerate(_shuffled(len(bundles), num_steps, task.generator)):
        rounded = [tuning.round() for tuning in tunings.values()]
        for weight, (grid, levels, _) in zip(weights, rounded, strict=True):
            weight.copy_(grid.values(levels.flatten(1)))
        with torch.enable_grad():
            loss = torch.stack([_loss(task, batch, targets.batches[batch]) for batch in bundles[index]]).sum()
        if not loss.isfinite():
            raise FloatingPointError(layer.name)
        # The rates add up to a half: just enough to reach the other neighbouring level.
        rate = (1 - step / num_steps) / num_steps
        for tuning, gradient, state in zip(tunings.values(), torch.autograd.grad(loss, weights), rounded, strict=True):
            tuning.descend(gradient, *state, rate)
    for name, tuning in tunings.items():
        grid, levels, _ = tuning.round()
        task.commit(name, grid.encode(levels.flatten(1)))
    for weight in weights:
        weight.requires_grad_(False)
    for sublayer in task.sublayers:
        layer.finish(sublayer, task.rough)


def _loss(task: Task, batch: int, target: Tensor) -> Tensor:
    """Relative to each token's size, or the few huge tokens that attention rests on would set every sign."""
    # Experts that are not quantized yet give the original's output, so that no step has to run them.
    experts = {moe.name: task.exact.batches[batch][moe.name] for moe in task.layer.moes}
    state = to_device(experts | task.rough.batches[batch], task.rough.device)
    target = target.to(task.rough.device)
    return ((task.layer(state)[HIDDEN] - target).square().sum(2) / target.square().sum(2).clamp_min(1e-12)).sum()


def _shuffled(num_bundles: int, num_steps: int, generator: torch.Generator) -> list[int]:
    """Every bundle comes once before any comes again."""
    rounds = [torch.randperm(num_bundles, generator=generator) for _ in range(-(-num_steps // num_bundles))]
    return torch.cat(rounds)[:num_steps].tolist()
