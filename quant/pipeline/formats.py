"""The plan and the output that the options ask for."""

from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.pipeline.checkpoint_output import CheckpointOutput
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.output import Output
from nybble.quant.pipeline.plan import QuantizePlan


def open_format(options: QuantizeOptions, model: LayerwiseModel) -> tuple[QuantizePlan, Output]:
    plan = CheckpointPlan(options, model)
    return plan, CheckpointOutput(plan)
