"""What the user asks for. None leaves a choice to `Plan`. No torch here: the command line reads it at start-up."""

from dataclasses import dataclass

from nybble.errors import OptionError

INTEGER_METHODS = ("best", "rtn", "gptq", "awq", "autoround")
FIXED_BITS = {"int8": 8, "w8a8": 8, "fp8": 8, "nf4": 4}
METHOD_NAMES = (*INTEGER_METHODS, *FIXED_BITS)
FORMAT_NAMES = ("compressed-tensors", "gptq", "awq", "bitsandbytes")
BIT_WIDTHS = (2, 3, 4, 8)
PER_ROW = -1  # as a group size


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str = "best"
    bits: int | None = None
    group_size: int | None = None
    symmetric: bool | None = None
    format: str | None = None
    target_bytes: int | None = None
    head_bits: int | None = None
    tuning_steps: int | None = None
    seed: int = 0
    max_shard_bytes: int = 4 * 10**9

    def __post_init__(self) -> None:
        _check_choice("--method", self.method, METHOD_NAMES)
        _check_choice("--format", self.format, FORMAT_NAMES)
        _check_choice("--bits", self.bits, BIT_WIDTHS)
        _check_choice("--head-bits", self.head_bits, (8, 16))
        if self.group_size not in (None, PER_ROW) and (self.group_size < 16 or self.group_size % 16):
            raise OptionError(f"--group-size must be a multiple of 16, or -1 for whole rows, not {self.group_size}.")
        positive = {
            "--target-size": self.target_bytes,
            "--tuning-steps": self.tuning_steps,
            "--max-shard-size": self.max_shard_bytes,
        }
        for flag, value in positive.items():
            if value is not None and value < 1:
                raise OptionError(f"{flag} must be above 0, not {value}.")
        if not 0 <= self.seed < 2**32:
            raise OptionError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if self.target_bytes and self.bits:
            raise OptionError("--target-size chooses the bits of each layer. Leave out either it or --bits.")
        if self.tuning_steps and self.method != "autoround":
            raise OptionError(f"--tuning-steps is for --method autoround, and {self.method} tunes nothing.")
        if self.method in FIXED_BITS:
            self._check_fixed_method()

    def _check_fixed_method(self) -> None:
        method, bits = f"--method {self.method}", FIXED_BITS[self.method]
        if self.target_bytes or self.bits not in (None, bits):
            flag = "--target-size" if self.target_bytes else f"--bits {self.bits}"
            raise OptionError(f"{method} always has {bits} bits. For {flag}, use one of {', '.join(INTEGER_METHODS)}.")
        if self.method in ("w8a8", "fp8") and self.group_size not in (None, PER_ROW):
            raise OptionError(f"{method} has one scale per row. Leave --group-size out.")
        if self.method != "int8" and self.symmetric is False:
            raise OptionError(f"{method} has no zero points. Leave --asym out.")


def _check_choice(flag: str, value: object, choices: tuple) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"{flag} must be one of {', '.join(map(str, choices))}, not {value!r}.")
