"""`--target-size`: a spec for each unit, by the KL divergence that each choice would add."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.layer import Layer, LinearGroup
from nybble.quant.calibration.moe import MoE
from nybble.quant.calibration.sensitivity import Sensitivity, pass_back
from nybble.quant.methods.best import EQUALIZING_EXPONENT, input_damping, output_damping
from nybble.quant.methods.catalog import METHODS, Method
from nybble.quant.methods.experts import has_specs
from nybble.quant.methods.folding import centred
from nybble.quant.methods.hessian import damped, feedback, second_moment
from nybble.quant.pipeline.output import Output
from nybble.quant.pipeline.plan import QuantizePlan, Specs

# Mixed bits must be predicted to beat the best uniform file by this much, since the prediction is rough.
MIXING_MARGIN = 0.95
Losses = Mapping[str, Sequence[float]]  # by unit, for each of the plan's choices
Noises = Callable[[str, Tensor], list[Tensor]]  # the same of a projection's weight, as `QuantizePlan.noise` has it


def check_target(plan: QuantizePlan, output: Output, target_bytes: int) -> None:
    smallest = output.num_bytes(plan.choices()[0])
    if target_bytes < smallest:
        head = "" if plan.table_specs else ", or add --head-bits 8"
        raise OptionError(
            f"--target-size is {target_bytes:,} bytes, and this model takes {smallest:,} with the fewest bits. "
            f"Give a larger size, such as {-(-smallest * 3 // 2 // 10**6)}MB{head}."
        )


def predict_losses(
    plan: QuantizePlan, layer: Layer, inputs: Stream[State], sensitivity: Sensitivity
) -> dict[str, Tensor]:
    """By unit, to second order, with each rounding error as independent noise."""
    choices = plan.choices()
    unit_of = {name: unit for unit, shapes in plan.units.items() for name in shapes}

    def noises(name: str, weight: Tensor) -> list[Tensor]:
        specs = [choice[unit_of[name]] for choice in choices]
        by_spec = {spec: plan.noise(weight, spec) for spec in set(specs)}
        return [by_spec[spec] for spec in specs]

    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(choices), device=inputs.device))
    layer = replace(layer, parts=[part for part in layer.parts if has_specs(part, unit_of)])
    for name, loss in _predict_projections(plan.method, noises, layer, inputs, sensitivity).items():
        losses[unit_of[name]] += loss
    return dict(losses)


def _predict_projections(
    method: Method, noises: Noises, layer: Layer, inputs: Stream[State], sensitivity: Sensitivity
) -> dict[str, Tensor]:
    num_tokens = sum(inputs.batch_tokens)

    def predict(group: LinearGroup, batches: Stream[Tensor]) -> dict[str, Tensor]:
        effects = torch.stack([sensitivity.token_weights[name] for name in group.linears]).sum(0)
        roots = (effects / effects.sum().clamp_min(1e-30)).sqrt().split(batches.batch_tokens)
        weighted = (x.flatten(0, 1) * root[:, None] for x, root in zip(batches, roots, strict=True))
        hessian = second_moment(weighted, group.first.matmul_dtype)
        columns = _costs(hessian, input_damping(group.width, num_tokens), method.feedback_sides >= 1)
        rows, weight = torch.cat([*map(row_costs, group.linears)]), group.weight()
        if method.equalizes and group.smoothing:
            factors = centred((columns / (rows @ weight.square())) ** EQUALIZING_EXPONENT)
            weight, columns = weight * factors, columns / factors.square()
        return {
            name: torch.stack([_loss(noise, rows[own], columns) for noise in noises(name, weight[own])])
            for name, own in group.rows().items()
        }

    def row_costs(name: str) -> Tensor:
        covariances = sensitivity.covariances[name]
        costs = _costs(covariances, output_damping(covariances), method.feedback_sides == 2)
        return costs.flatten() * sensitivity.token_weights[name].mean() / num_tokens

    losses: dict[str, Tensor] = {}
    for part in layer.parts:
        if isinstance(part, MoE):
            losses |= _predict_experts(method, noises, layer, part, inputs, sensitivity)
            layer.finish(part, inputs)
            continue
        for group in part.groups:
            batches = inputs.map(layer.input_of(group.first))
            losses |= predict(group, batches)
        layer.finish(part, inputs, map(part.last, batches))
    return losses


def _predict_experts(
    method: Method, noises: Noises, layer: Layer, moe: MoE, inputs: Stream[State], sensitivity: Sensitivity
) -> dict[str, Tensor]:
    """Each expert counts by its share of the tokens."""
    rows, routed = moe.route(layer, inputs)
    losses = {}
    for index, share in enumerate(routed):
        if count := len(share.tokens):
            expert, own = moe.expert(index), share.of(rows)
            of_expert = pass_back(expert, own, share.gradients(sensitivity.gradients[moe.name]))
            used = method if count >= moe.min_tokens else METHODS["rtn"]
            for name, loss in _predict_projections(used, noises, expert, own, of_expert).items():
                losses[name] = loss * count / len(rows)
    return losses


def _costs(hessians: Tensor, damping: float, has_feedback: bool) -> Tensor:
    hessians = damped(hessians, damping)
    if has_feedback:
        with suppress(torch.linalg.LinAlgError):  # where it is singular, the method too does without feedback
            return feedback(hessians)[1]
    return hessians.diagonal(0, -2, -1)


def _loss(noise: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return rows @ noise @ columns.view(noise.shape[1], -1).sum(1) / 2


def allocate_bits(plan: QuantizePlan, output: Output, losses: Losses, target_bytes: int) -> Specs:
    choices = plan.choices()
    firsts: dict[Hashable, str] = {}
    leaders = {unit: firsts.setdefault(plan.tie(unit), unit) for unit in plan.units}  # whose spec each unit takes
    sizes = _summed({unit: [output.unit_bytes(unit, choice[unit]) for choice in choices] for unit in leaders}, leaders)
    losses = _summed(losses, leaders)

    def specs(picks: Mapping[str, int]) -> Specs:
        return {unit: choices[picks[leader]][unit] for unit, leader in leaders.items()}

    def total(table: Losses, picks: Mapping[str, int]) -> float:
        return sum(table[name][pick] for name, pick in picks.items())

    uniforms = [dict.fromkeys(sizes, pick) for pick in range(len(choices))]
    fitting = [picks for picks in uniforms if output.num_bytes(specs(picks)) <= target_bytes]
    uniform = min(fitting, key=partial(total, losses))
    budget = target_bytes - (output.num_bytes(specs(uniform)) - total(sizes, uniform))
    mixed = _spend(sizes, losses, budget)
    while total(losses, mixed) < MIXING_MARGIN * total(losses, uniform):
        excess = output.num_bytes(specs(mixed)) - target_bytes
        if excess <= 0:
            return specs(mixed)
        mixed = _spend(sizes, losses, total(sizes, mixed) - excess)  # the files' headers grew
    return specs(uniform)


def _summed(table: Losses, leaders: Mapping[str, str]) -> Losses:
    rows = defaultdict(list)
    for unit, leader in leaders.items():
        rows[leader].append(table[unit])
    return {leader: [sum(column) for column in zip(*tied, strict=True)] for leader, tied in rows.items()}


def _spend(sizes: Losses, losses: Losses, budget: float) -> dict[str, int]:
    """From the smallest choices up, always the step that fits and saves the most loss per byte."""
    size, loss = (torch.tensor([table[name] for name in sizes], dtype=torch.float64) for table in (sizes, losses))
    picks = size.argmin(1, keepdim=True)
    while True:
        extra, saved = size - size.gather(1, picks), loss.gather(1, picks) - loss
        worth = (saved / extra.clamp_min(1)).where(extra <= budget - size.gather(1, picks).sum(), 0)
        if not worth.max() > 0:
            return dict(zip(sizes, picks.flatten().tolist(), strict=True))
        unit, choice = divmod(int(worth.argmax()), size.shape[1])
        picks[unit] = choice
