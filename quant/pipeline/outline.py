"""A model as the choice of a format sees it."""

from collections.abc import Iterator

from nybble.models.layers.linear import Linear
from nybble.models.layers.moe import Experts, ExpertsLinear
from nybble.quant.calibration.mapping import HEAD, LayerMapping
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.pipeline.engines import Role, Traits
from nybble.quant.pipeline.format_choice import Module, Outline


def outline_of(model: LayerwiseModel) -> Outline:
    """From the config alone."""
    native, head = model.mapping.native, model.mapping.tables[HEAD]
    experts = next(iter(native.find(Experts)), None)
    traits = Traits(
        family=model.config.family,
        has_conv1d=any(each.is_transposed and not isinstance(each, ExpertsLinear) for each in native.find(Linear)),
        lacks_tower=not model.mapping.class_name and "text_config" not in model.source.checkpoint.config,
        expert_width=experts.gate_up_proj.in_features if experts else 0,
        expert_activation=experts.activation.name if experts else "silu",
        has_gated_experts=experts.is_gated if experts else True,
        transformers_stacks_experts=native.transformers_stacks_experts,
    )
    role: Role = "embedding" if model.config.tied_head else "head"
    may_keep_experts = bool(experts) and not native.transformers_stacks_experts and not model.mapping.wrapped
    return Outline(traits, list(_modules(model.mapping)), _module(HEAD, role, None, head), may_keep_experts)


def _modules(mapping: LayerMapping) -> Iterator[Module]:
    for layer, parts in enumerate(mapping.parts):
        for part in parts:
            if isinstance(part, Experts):
                linears = part.gate_up_proj, part.down_proj
                yield from (_module(mapping.names[part], "experts", layer, linear) for linear in linears)
                continue
            for linear in part:
                unit = mapping.names[linear]
                yield _module(unit, "shared expert" if ".shared_expert" in unit else "projection", layer, linear)


def _module(unit: str, role: Role, layer: int | None, linear: Linear) -> Module:
    heights = tuple(height for _, height in linear.parts) or (linear.out_features,)
    return Module(unit, role, layer, heights, linear.in_features)
