"""The plan for gpt-oss in the format that it was published in, which is the one that other engines load."""

from typing import Any

from nybble.errors import OptionError
from nybble.kernels.weights import WeightSpec
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.formats.fp4 import Mxfp4
from nybble.quant.methods.mxfp4 import Mxfp4Spec
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.engines import MXFP4_FAMILY
from nybble.quant.pipeline.format_choice import Grid
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.writers.base import Storage

SPEC = Mxfp4Spec()


class Mxfp4Plan(CheckpointPlan):
    def __init__(self, options: QuantizeOptions, model: LayerwiseModel) -> None:
        name = model.source.files.name
        if model.config.family != MXFP4_FAMILY:
            raise OptionError(f"Engines load the mxfp4 format only for gpt-oss, and {name} is not. Leave --format out.")
        if isinstance(model.source.format, Mxfp4):
            raise OptionError(
                f"{name} is MXFP4 already, which is what vLLM, SGLang and transformers load of gpt-oss, so the result "
                "would be a copy. Serve it as it is."
            )
        super().__init__(options, model)

    def describe(self, spec: Any) -> dict[str, Any]:
        return {"bits": SPEC.bits, "group_size": SPEC.group_size, "symmetric": True}

    def _group_size(self) -> int:
        return SPEC.group_size

    def _spec(self, grid: Grid) -> Any:
        return SPEC

    def _storage(self, height: int, width: int, spec: Any) -> Storage:
        return Storage(WeightSpec("codebook", height, width, SPEC.bits, SPEC.group_size), True, SPEC.group_size)
