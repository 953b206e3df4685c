"""A source that is quantized already: which of those are taken, and what their rounding has lost."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from nybble.errors import CheckpointError, OptionError
from nybble.kernels.weights import CodebookWeight, Fp8Weight, QuantizedWeight
from nybble.models.checkpoint.gguf.checkpoint import TOWERS
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.formats.fp4 import Mxfp4
from nybble.quant.formats.fp8 import Fp8
from nybble.quant.formats.gguf import Gguf

# A model may be published only in these. What is in another format was made from one that can be had.
TAKEN_FORMATS = (Gguf, Mxfp4, Fp8)
NUM_SAMPLED_MATRICES = 7
NUM_SAMPLED_ROWS = 256
MAX_NAMED_TYPES = 4


def check_source(source: SourceModel) -> None:
    if source.format and not isinstance(source.format, TAKEN_FORMATS):
        raise OptionError(
            f"{source.files.name} is already quantized ({source.format.name}), and rounding it again would add to its "
            "error. Give the model that it was made from: unquantized, or in GGUF, MXFP4 or FP8."
        )


def source_loss(source: SourceModel) -> str | None:
    """For people. None if nothing was lost."""
    if not source.format:
        return None
    error = _rounding_error(source)
    how_much = f"Going by a sample's step sizes, its rounding changed weights by about {error:.1%}. " if error else ""
    return (
        f"The source is already quantized: {_types(source)}, at {source.size().bits_per_weight:.2f} bits per weight. "
        f"{how_much}That stays lost, and this result's error adds to it. The figures compare with the source and not "
        "with the original model, which would give a better result."
    )


def left_out(source: SourceModel) -> Iterator[str]:
    """Of a GGUF model, only the language model is read."""
    if not (store := source.checkpoint.gguf):
        return
    if any(name.startswith(TOWERS) for name in store.tensors) or _may_have_mmproj(source):
        yield "The result takes only text: any vision or audio tower of the source is left out."
    if any(name.startswith("mtp.") or ".nextn." in name for name in store.tensors):
        yield "The source's MTP layer is left out. It only drafts, so no answer changes."


def _may_have_mmproj(source: SourceModel) -> bool:
    try:
        return source.files.mmproj() is not None
    except CheckpointError:  # one that may be another model's, or that is not cached. It is not needed
        return True


def _rounding_error(source: SourceModel) -> float:
    """Relative to the weights, in a sample of them. It takes each error to be spread evenly over its step."""
    loader = source.loader
    parts = [part for linear in loader.footprint.projections for part in loader.linears[linear].parts]
    parts = [part for part in parts if part.spec.kind != "dense"]
    shares = []
    for index in torch.linspace(0, len(parts) - 1, min(len(parts), NUM_SAMPLED_MATRICES)).int().tolist():
        weight = parts[index].read().rows(slice(NUM_SAMPLED_ROWS))
        assert isinstance(weight, QuantizedWeight)
        scales = weight.float_scales().repeat_interleave(weight.spec.group_size, 1)[:, : weight.spec.in_features]
        noise = (_gaps(weight)[weight.codes.int()] * scales).square().sum() / 12
        shares.append(float(noise / weight.dequantize().square().sum().clamp_min(1e-30)))
    return (sum(shares) / max(len(shares), 1)) ** 0.5


def _gaps(weight: QuantizedWeight) -> Tensor:
    """By code: the width of the range that rounds to it, in units of the scale."""
    if isinstance(weight, CodebookWeight):
        levels = weight.codebook
    elif isinstance(weight, Fp8Weight):
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    else:
        return torch.ones(256)
    distinct, places = levels.unique(return_inverse=True)
    return torch.gradient(distinct)[0][places]


def _types(source: SourceModel) -> str:
    assert source.format
    if not source.checkpoint.gguf:
        return "its experts are MXFP4" if isinstance(source.format, Mxfp4) else source.format.name
    counts: Counter[str] = Counter()
    for info in source.checkpoint.gguf.infos.values():
        counts[info.type.name] += torch.Size(info.shape).numel()
    shares = {name: count / counts.total() for name, count in counts.most_common(MAX_NAMED_TYPES)}
    return f"GGUF with {', '.join(f'{share:.0%} in {name}' for name, share in shares.items() if share >= 0.005)}"
