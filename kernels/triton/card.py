"""What the kernels need to know about the GPU. A test describes one that is not there."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from nybble.errors import OptionError
from nybble.kernels.memory import CPU

KIB = 1024


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 86 for sm_86
    num_multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may ask for
    device: torch.device = CPU

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


A100 = Card("A100", 80, 108, 163 * KIB)


def find_card() -> Card:
    """The current CUDA device. The interpreter runs on the CPU, and takes the paths of an A100."""
    if triton.knobs.runtime.interpret:
        return A100
    if not torch.cuda.is_available():
        raise OptionError(
            f"The triton back end needs an NVIDIA GPU, and torch {torch.__version__} sees none. Check the driver and "
            "that torch is a CUDA build, or use --backend cpu. TRITON_INTERPRET=1 runs the kernels slowly on the CPU."
        )
    if torch.version.hip:
        raise OptionError(
            "The triton back end uses NVIDIA's instructions, and this GPU is AMD's. Use --backend reference."
        )
    device = torch.device("cuda", torch.cuda.current_device())
    found: Any = torch.cuda.get_device_properties(device)  # torch's stubs leave out the opt-in limit
    capability = 10 * found.major + found.minor
    return Card(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin, device)
