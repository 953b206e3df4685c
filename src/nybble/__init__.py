"""A quantization-first LLM serving appliance. The names in `__all__` are the public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble.errors import CheckpointError, EngineError, NybbleError, OptionError, RequestError

if TYPE_CHECKING:
    from nybble.app.hosting.pooling import PoolingParams
    from nybble.app.llm import LLM
    from nybble.app.quantize import quantize
    from nybble.engine.lora_request import LoRARequest
    from nybble.engine.outputs import CompletionOutput, RequestOutput
    from nybble.engine.sampling_params import SamplingParams
    from nybble.engine.structured import StructuredOutputsParams

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "EngineError",
    "LoRARequest",
    "NybbleError",
    "OptionError",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "quantize",
]

# Imported on first use: torch takes seconds, and `nybble --help` needs none of it.
_MODULES = {
    "LLM": "nybble.app.llm",
    "CompletionOutput": "nybble.engine.outputs",
    "LoRARequest": "nybble.engine.lora_request",
    "PoolingParams": "nybble.app.hosting.pooling",
    "RequestOutput": "nybble.engine.outputs",
    "SamplingParams": "nybble.engine.sampling_params",
    "StructuredOutputsParams": "nybble.engine.structured",
    "quantize": "nybble.app.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nybble' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
