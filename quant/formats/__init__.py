"""One reader per checkpoint format. Each turns a module's tensors into a weight type, without rounding again."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.errors import CheckpointError
from nybble.quant.formats.autoround import AutoRound
from nybble.quant.formats.awq import Awq
from nybble.quant.formats.base import Format, Settings, lowercase, unsupported
from nybble.quant.formats.bitsandbytes import BitsAndBytes
from nybble.quant.formats.compressed_tensors import CompressedTensors
from nybble.quant.formats.fp4 import Mxfp4
from nybble.quant.formats.fp8 import Fp8
from nybble.quant.formats.gptq import Gptq

FORMATS: dict[str, Callable[[Settings], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
OTHER_SPELLINGS = {"autoround": "auto-round", "intel/auto-round": "auto-round", "bits-and-bytes": "bitsandbytes"}
# GPTQModel's and AutoRound's. The tensors look as they always do, and are right only for rotated inputs.
ROTATIONS = ("rotation", "rotation_config", "hadamard_config")


def method_of(settings: Settings) -> str:
    method = lowercase(settings, "quant_method", "method").replace("_", "-").removeprefix("quantizationmethod.")
    if not method and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        return "bitsandbytes"
    return OTHER_SPELLINGS.get(method, method)


def open_format(settings: Settings) -> Format:
    method = method_of(settings)
    if method not in FORMATS:
        what = f"the unknown quant_method {settings.get('quant_method')!r}" if method else "no quant_method, as in MLX"
        raise CheckpointError(
            f"The checkpoint's quantization_config has {what}. nybble reads {', '.join(FORMATS)}. "
            "Use a version of the model in one of those, or the original with --quantization int4."
        )
    if rotation := next(filter(settings.get, ROTATIONS), None):
        raise unsupported(f"a rotation of activations ({rotation} in its quantization_config)")
    with reading_settings():
        return FORMATS[method](settings)


@contextmanager
def reading_settings() -> Iterator[None]:
    """A setting of the wrong type is the checkpoint's fault, wherever a reader comes upon it."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, IndexError, re.error) as error:
        raise CheckpointError(f"The checkpoint's quantization_config is malformed ({error}). Restore it.") from None
