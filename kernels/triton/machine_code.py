"""Reads what the compiler made of a kernel: SASS for NVIDIA, and AMDGCN for AMD."""

import functools
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import triton
from triton.runtime.cache import get_cache_manager

TENSOR_CORES = r"(UTC)?[HIQ]G?MMA|v_mfma|v_wmma"
MULTIPLYING_KERNELS = {
    f"{name}_kernel"
    for name in ("linear", "decode", "prefill", "long_chunk", "experts", "heads", "lora_down", "lora_up")
}


class Instruction(NamedTuple):
    opcode: str
    operands: str
    loops_to: int | None  # the index of an earlier instruction that it may jump to


@dataclass(frozen=True)
class MachineCode:
    kernel: str
    key: str  # Triton's, for this specialization
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    loop: Counter[str]  # the opcodes of the main loop
    uses_tensor_cores: bool
    leaves_dot_running: bool

    def count(self, pattern: str = "") -> int:
        """The main loop's instructions whose opcode starts with this pattern."""
        return sum(count for opcode, count in self.loop.items() if re.match(pattern, opcode))

    def faults(self, max_shared_bytes: int, may_spill: bool = True) -> list[str]:
        found = {
            "needs too much shared memory": self.shared_bytes > max_shared_bytes,
            "uses no tensor cores": self.kernel in MULTIPLYING_KERNELS and not self.uses_tensor_cores,
            "leaves a dot running": self.leaves_dot_running,
            "spills registers": self.spill_bytes > 0 and not may_spill,
        }
        return [fault for fault, is_there in found.items() if is_there]


@functools.cache
def read_machine_code(name: str, key: str, threads: int, shared_bytes: int, is_amd: bool) -> MachineCode:
    path = get_cache_manager(key).get_file(f"{name}.{'amdgcn' if is_amd else 'cubin'}")
    if is_amd:
        text, fields = Path(path).read_text(), (r"\.vgpr_count", r"\.private_segment_fixed_size")
    else:
        # Disassembling takes half a second, and tells nothing of a kernel that has no dot.
        flags = ["-res-usage", "-sass"] if "mma" in Path(path).with_suffix(".ptx").read_text() else ["-res-usage"]
        command, fields = [triton.knobs.nvidia.cuobjdump.path, *flags, path], ("REG", "STACK")
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spill_bytes = (int(re.findall(rf"{field}:\s*(\d+)", text)[0]) for field in fields)
    code = parse_amdgcn(text) if is_amd else parse_sass(text)
    uses_tensor_cores = any(re.match(TENSOR_CORES, instruction.opcode) for instruction in code)
    loop, is_running = main_loop(code), leaves_dot_running(code)
    return MachineCode(name, key, threads, registers, spill_bytes, shared_bytes, loop, uses_tensor_cores, is_running)


def parse_sass(text: str) -> list[Instruction]:
    code: list[Instruction] = []
    index_of: dict[int, int] = {}
    for address, opcode, operands in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([\w.]+)(.*?);", text):
        target = int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16) if opcode.startswith("BRA") else -1
        code.append(Instruction(opcode, operands, index_of.get(target)))
        index_of[int(address, 16)] = len(code) - 1
    return code


def parse_amdgcn(text: str) -> list[Instruction]:
    code: list[Instruction] = []
    index_of: dict[str, int] = {}
    for label, opcode, operands in re.findall(r"^(?:(\.LBB\w+):|\t([a-z]+_\w+)(.*))", text, re.MULTILINE):
        if label:
            index_of[label] = len(code)
        else:
            code.append(Instruction(opcode, operands, index_of.get(operands.strip())))
    return code


def main_loop(code: list[Instruction]) -> Counter[str]:
    """The tightest loop round the most tensor-core instructions."""
    loops = [
        Counter(instruction.opcode for instruction in code[jump.loops_to : end])
        for end, jump in enumerate(code, 1)
        if jump.loops_to is not None
    ]

    def rank(loop: Counter[str]) -> tuple[int, int]:
        return sum(count for opcode, count in loop.items() if re.match(TENSOR_CORES, opcode)), -loop.total()

    return max(loops, key=rank, default=Counter())


def leaves_dot_running(code: list[Instruction]) -> bool:
    """Whether a Hopper dot that reads registers may still run when a loop comes round and overwrites them."""
    running = False
    for opcode, operands, loops_to in code:
        if "GMMA" in opcode and re.match(r"\s*R\d+, R\d+", operands):
            running = True
        elif opcode.startswith("WARPGROUP.DEPBAR") and operands.strip().endswith("0x0"):
            running = False
        elif running and loops_to is not None:
            return True
    return False
