"""A checkpoint as the 16-bit GGUF file that llama.cpp quantizes. It is for timing: it has no tokenizer."""

from pathlib import Path

import torch

from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pipeline.file_destination import WORKING_NAME
from nybble.quant.pipeline.gguf_output import GgufOutput
from nybble.quant.pipeline.gguf_plan import GgufPlan, check_family
from nybble.quant.pipeline.options import QuantizeOptions


def write_gguf(checkpoint: Checkpoint, folder: Path) -> Path:
    source, path = SourceModel(checkpoint), folder / WORKING_NAME
    check_family(source.config, source.files.name)
    options = QuantizeOptions(model=source.files.name, out=str(path), gguf_type="F16")
    plan = GgufPlan(options, LayerwiseModel(source, torch.device("cpu"), torch.float32), None)
    plan.is_tied = source.loader.is_tied
    GgufOutput(plan).write({}, {}, folder)
    return path
