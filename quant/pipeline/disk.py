"""How much disk a run takes."""

from nybble.models.layers.linear import Linear
from nybble.models.layers.moe import Experts
from nybble.quant.calibration.sensitivity import MAX_BLOCK
from nybble.quant.pipeline.output import Output
from nybble.quant.pipeline.plan import QuantizePlan


def disk_bytes(plan: QuantizePlan, output: Output, num_tokens: int) -> int:
    """About the most that the workspace ever holds."""
    mapping, config = plan.model.mapping, plan.model.config
    target = plan.options.target_size
    size = min(target, output.num_bytes(plan.choices()[-1])) if target else output.num_bytes(plan.default_specs())
    peak = 2 * size if plan.units else size  # quantized layers are saved until they are written
    shared_width = sum(2 * spec.num_kv_heads * spec.head_dim for spec in mapping.shared_kv.values())
    stream = 4 * (config.residual_size + shared_width) * num_tokens

    def sensitivity(part: list[Linear] | Experts) -> int:
        if isinstance(part, Experts):
            return stream // 2
        heights = [matrix.height for linear in part for matrix in mapping.matrices(linear)]
        return sum(4 * height * min(height, MAX_BLOCK) for height in heights)

    if plan.needs_sensitivity:
        per_layer = (sum(map(sensitivity, parts)) for parts in mapping.parts)
        peak = max(peak, config.num_layers * max(stream // 2, *per_layer))
    return peak + 2 * len(plan.method.streams) * stream
