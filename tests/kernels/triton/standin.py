"""A stand-in for the GPU driver: launches compile to machine code for a card that is not there, and nothing runs."""

import functools
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([\w.]+)(.*?);")
TENSOR_CORES = r"[HIQ]G?MMA"


@dataclass(frozen=True)
class Compiled:
    """What the compiler made of one launch."""

    kernel: str
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    loop: Counter  # the opcodes of the main loop
    uses_tensor_cores: bool
    leaves_dot_running: bool

    def count(self, pattern=""):
        """The main loop's instructions whose opcode starts with this pattern."""
        return sum(count for opcode, count in self.loop.items() if re.match(pattern, opcode))


def parse(sass):
    return [(int(address, 16), opcode, operands) for address, opcode, operands in INSTRUCTION.findall(sass)]


def backward_target(address, opcode, operands):
    target = int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16) if opcode.startswith("BRA") else address
    return target if target < address else None


def main_loop(instructions):
    """The tightest loop round the most tensor-core instructions."""
    loops = [
        Counter(opcode for address, opcode, _ in instructions if start <= address <= jump[0])
        for jump in instructions
        if (start := backward_target(*jump)) is not None
    ]

    def rank(loop):
        return sum(count for opcode, count in loop.items() if re.match(TENSOR_CORES, opcode)), -loop.total()

    return max(loops, key=rank, default=Counter())


def leaves_dot_running(instructions):
    """Whether a Hopper dot that reads registers may still run when a loop comes round and overwrites them."""
    running = False
    for address, opcode, operands in instructions:
        if "GMMA" in opcode and re.match(r"\s*R\d+, R\d+", operands):
            running = True
        elif opcode.startswith("WARPGROUP.DEPBAR") and operands.strip().endswith("0x0"):
            running = False
        elif running and backward_target(address, opcode, operands) is not None:
            return True
    return False


@functools.cache
def disassemble(name, cache_key, threads, shared_bytes):
    cubin = get_cache_manager(cache_key).get_file(f"{name}.cubin")
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spill_bytes = (int(re.search(rf"{field}:(\d+)", text)[1]) for field in ("REG", "STACK"))
    code = parse(text)
    uses_tensor_cores = any(re.match(TENSOR_CORES, opcode) for _, opcode, _ in code)
    return Compiled(
        name,
        threads,
        registers,
        spill_bytes,
        shared_bytes,
        main_loop(code),
        uses_tensor_cores,
        leaves_dot_running(code),
    )


def assert_sound(launches, card):
    """What must hold for every launch, whatever its shape."""
    assert launches
    for launch in launches:
        multiplies = launch.kernel in ("linear_kernel", "decode_kernel", "prefill_kernel")
        assert launch.shared_bytes <= card.shared_bytes, (card.name, launch)
        assert launch.uses_tensor_cores == multiplies, (card.name, launch)
        assert not launch.leaves_dot_running, (card.name, launch)


class StandIn:
    """The few driver calls that a launch makes."""

    def __init__(self, card):
        self.card, self.utils, self.launches = card, self, []

    def get_current_device(self):
        return 1000 + self.card.capability  # Triton keeps kernels by device, so each card needs its own number

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.card.shared_bytes}  # past this Triton raises OutOfResources, as on the card

    def load_binary(self, *_):
        return None, None, 0, 0, 1024

    def launcher_cls(self, source, meta):
        # A launcher outlives this object, so it reports to whichever stand-in is active.
        return lambda *_: driver.active.launches.append(
            disassemble(meta.name, meta.hash, 32 * meta.num_warps, meta.shared)
        )


@contextmanager
def compile_for(card):
    """Inside the block, each launch is compiled for the card and appended to the list."""
    assert not triton.knobs.runtime.interpret, "interpreted kernels are never compiled"
    previous, stand_in = driver._active, StandIn(card)
    driver.set_active(stand_in)
    try:
        yield stand_in.launches
    finally:
        driver.set_active(previous)
