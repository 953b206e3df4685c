"""The plan and the output that the options ask for."""

from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.pipeline.checkpoint_output import CheckpointOutput
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.format_choice import choose_defaults
from nybble.quant.pipeline.gguf_output import GgufOutput
from nybble.quant.pipeline.gguf_plan import GgufPlan
from nybble.quant.pipeline.mxfp4_plan import Mxfp4Plan
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.outline import outline_of
from nybble.quant.pipeline.output import Output
from nybble.quant.pipeline.plan import QuantizePlan
from nybble.quant.pipeline.trellis_plan import trellis_plan


def open_format(
    options: QuantizeOptions, model: LayerwiseModel, tokenizer: Tokenizer | None
) -> tuple[QuantizePlan, Output]:
    if options.writes_gguf:
        file_plan = GgufPlan(options, model, tokenizer)
        return file_plan, GgufOutput(file_plan)
    plan: CheckpointPlan
    if choose_defaults(options, outline_of(model)).format == "mxfp4":
        plan = Mxfp4Plan(options, model)
    else:
        plan = trellis_plan(options, model) or CheckpointPlan(options, model)
    return plan, CheckpointOutput(plan, tokenizer)
