"""One reader per checkpoint format. Each turns a module's tensors into a weight type, without rounding again."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.errors import CheckpointError
from nybble.models.checkpoint.checkpoint import Checkpoint, Settings, method_of
from nybble.quant.formats.autoround import AutoRound
from nybble.quant.formats.awq import Awq
from nybble.quant.formats.base import Format, StoredModule, StoredWeight, unsupported
from nybble.quant.formats.bitsandbytes import BitsAndBytes
from nybble.quant.formats.compressed_tensors import CompressedTensors
from nybble.quant.formats.dense import open_dense
from nybble.quant.formats.fp4 import Mxfp4
from nybble.quant.formats.fp8 import Fp8
from nybble.quant.formats.gguf import Gguf
from nybble.quant.formats.gptq import Gptq
from nybble.quant.formats.modelopt import ModelOpt
from nybble.quant.formats.trellis import Trellis

FORMATS: dict[str, Callable[[Settings], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "gguf": Gguf,
    "trellis": Trellis,
}
# GPTQModel's and AutoRound's. The tensors look as they always do, and are right only for rotated inputs.
ROTATIONS = ("rotation", "rotation_config", "hadamard_config")


class WeightReader:
    """A checkpoint's matrices, in whichever format it has them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, settings = checkpoint, checkpoint.quantization_config
        self.format = None if settings is None else open_format(settings)

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else "plain"

    def module(self, name: str, out_features: int, in_features: int) -> StoredModule:
        return StoredModule(self.checkpoint.store, name, out_features, in_features)

    def open(self, module: StoredModule) -> StoredWeight:
        with reading_settings():
            stored = self.format.open(module) if self.format else None
        return stored or open_dense(module)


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
