"""Runs a method on a layer that may have an MoE. Each expert is a task of its own, on the tokens routed to it."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby, product

import torch

from nybble.quant.calibration.layer import Sublayer
from nybble.quant.calibration.moe import MoE
from nybble.quant.calibration.sensitivity import pass_back
from nybble.quant.methods.catalog import Method
from nybble.quant.methods.rounding import round_plainly
from nybble.quant.methods.task import Task
from nybble.quant.pipeline.report import ExpertTokens


def quantize_layer(method: Method, task: Task) -> None:
    """And moves the streams that the method uses to the end of the layer."""
    for (_, is_quantized), run in groupby(task.layer.parts, lambda part: (type(part), has_specs(part, task.specs))):
        parts = list(run)
        if not is_quantized:
            for part, name in product(parts, method.streams):
                task.layer.finish(part, getattr(task, name))
            continue
        if sublayers := [part for part in parts if isinstance(part, Sublayer)]:
            method.quantize(replace(task, sublayers=sublayers))
        for part in parts:
            if isinstance(part, MoE):
                (_calibrate_experts if method.streams else _round_experts)(method, task, part)
    for name in method.streams:
        getattr(task, name).advance(task.layer)


def has_specs(part: Sublayer | MoE, projections: Collection[str]) -> bool:
    """A plan may leave the experts unquantized, or all but them."""
    if isinstance(part, Sublayer):
        return all(name in projections for group in part.groups for name in group.linears)
    return any(name.startswith(f"{part.name}.") for name in projections)


def _round_experts(method: Method, task: Task, moe: MoE) -> None:
    for index in range(moe.num_experts):
        own = _task_of(task, moe, index)
        quantize_layer(method, own)
        task.adopt(own)


def _calibrate_experts(method: Method, task: Task, moe: MoE) -> None:
    """Tokens go where the quantized model sends them, if the method runs that model."""
    layer, (leading, *others) = task.layer, method.streams
    stream = getattr(task, leading)
    rows, routed = moe.route(layer, stream)
    inputs = {leading: rows} | {name: getattr(task, name).map(layer.input_of(moe)).rows() for name in others}
    total = torch.zeros_like(rows)
    for index, share in enumerate(routed):
        own = _task_of(task, moe, index)
        for name, values in inputs.items():
            setattr(own, name, share.of(values))
        if len(share.tokens) < moe.min_tokens:
            _fall_back_to_rtn(method, own)
            seen = f"{len(share.tokens)} calibration tokens"
            task.notes[own.layer.name] = f"RTN, because it saw {seen} and needs {moe.min_tokens}"
        else:
            if method.needs_sensitivity:
                gradients = share.gradients(task.sensitivity.gradients[moe.name])
                own.sensitivity = pass_back(own.layer, own.exact, gradients)
            quantize_layer(method, own)
        share.add(getattr(own, leading), total)
        task.adopt(own)
    task.experts[moe.name] = ExpertTokens([len(share.tokens) for share in routed], moe.min_tokens)
    for name in others:  # the original has its own routing
        layer.finish(moe, getattr(task, name))
    layer.finish(moe, stream, stream.batches_of(total).batches)


def _task_of(task: Task, moe: MoE, index: int) -> Task:
    return Task(moe.expert(index), task.specs, task.generator, task.num_tuning_steps, task.may_fold)


def _fall_back_to_rtn(method: Method, task: Task) -> None:
    task.exact.advance(task.layer)
    for name, linear in task.layer.linears.items():
        weight = round_plainly(linear.weight, task.specs[name])
        task.commit(name, replace(weight, eight_bit_inputs=method.eight_bit_inputs))
    task.rough.advance(task.layer)
