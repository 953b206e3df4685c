"""The options of `nybble quantize`. None leaves a choice to the plan. No torch here: `--help` reads this file."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from nybble.errors import OptionError
from nybble.quant.pipeline.engines import ENGINES

INTEGER_METHODS = ("best", "rtn", "gptq", "awq", "autoround")
FIXED_BITS = {"int8": 8, "w8a8": 8, "fp8": 8, "nf4": 4}
METHOD_NAMES = (*INTEGER_METHODS, *FIXED_BITS)
FORMAT_NAMES = ("compressed-tensors", "gptq", "awq", "bitsandbytes", "mxfp4", "gguf", "trellis")
GGUF_RECIPES = ("Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
GGUF_BLOCKS = ("Q3_K", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0")
GGUF_FLOATS = ("F16", "BF16", "F32")
GGUF_TYPES = (*GGUF_RECIPES, *GGUF_BLOCKS, *GGUF_FLOATS)
DEFAULT_GGUF_TYPE = "Q4_K_M"
GGUF_METHODS = ("best", "rtn")
BIT_WIDTHS = (2, 3, 4, 8)
DEVICES = ("auto", "cpu", "cuda")
CHOICES = {
    "method": METHOD_NAMES,
    "format": FORMAT_NAMES,
    "for_engine": tuple(ENGINES),
    "gguf_type": GGUF_TYPES,
    "bits": BIT_WIDTHS,
    "head_bits": (8, 16),
    "device": DEVICES,
}
PER_ROW = -1  # as a group size
BUNDLED_KEYWORD = "bundled"  # as --calibration
DEFAULT_SAMPLES = {"cpu": 64, "cuda": 256}
DEFAULT_SEQ_LEN = 512
REPORT_FILE = "quantization_report.json"
REPORT_VERSION = 1
GGUF_COMPANIONS = (REPORT_FILE, "calibration_hashes.json", "Modelfile")  # see `companion_name`


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    model: str
    out: str
    method: str = "best"
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    format: str | None = None
    for_engine: str | None = None  # --for
    gguf_type: str | None = None
    target_size: int | None = None  # in bytes, as is the shard size
    head_bits: int | None = None
    tuning_steps: int | None = None
    calibration: str | None = None
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
    max_shard_size: int = 4 * 10**9
    device: str = "auto"
    threads: int | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_field(field.name, getattr(self, field.name), field.type)
        if self.group_size not in (None, PER_ROW) and (self.group_size < 16 or self.group_size % 16):
            raise OptionError(f"--group-size must be a multiple of 16, or -1 for whole rows, not {self.group_size}.")
        if not 0 <= self.seed < 2**32:
            raise OptionError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if self.writes_gguf or self.gguf_type:
            self._check_gguf()
        if self.target_size and self.bits:
            raise OptionError("--target-size chooses the bits of each layer. Leave out either it or --bits.")
        if self.tuning_steps and self.method != "autoround":
            raise OptionError(f"--tuning-steps is for --method autoround, and {self.method} tunes nothing.")
        if self.method in FIXED_BITS:
            self._check_fixed_method()
        if self.format == "trellis":
            self._check_trellis()

    def _check_trellis(self) -> None:
        if self.method not in ("best", "rtn"):
            raise OptionError(f"--format trellis is rounded by --method best or rtn, not by {self.method}.")
        if self.bits == 8:
            raise OptionError("--format trellis has 2, 3 or 4 bits. For 8, leave --format out.")
        if self.group_size is not None or self.sym is not None:
            flag = "--group-size" if self.group_size else "--sym" if self.sym else "--asym"
            raise OptionError(f"--format trellis has no groups and no zero points. Leave {flag} out.")

    @property
    def writes_gguf(self) -> bool:
        is_implied = not self.format and self.for_engine and ENGINES[self.for_engine].formats == ("gguf",)
        return bool(is_implied) or self.format == "gguf" or self.out.lower().endswith(".gguf")

    @property
    def rounds(self) -> bool:
        return self.gguf_type not in GGUF_FLOATS

    def _check_gguf(self) -> None:
        if self.format not in (None, "gguf"):
            raise OptionError(f"--format {self.format} writes a folder, and not a GGUF file. Leave it out.")
        if not self.out.lower().endswith(".gguf"):
            raise OptionError(f"A GGUF model is one file. Give the output a name that ends in .gguf, not {self.out}.")
        if self.method not in GGUF_METHODS:
            raise OptionError(f"--method {self.method} cannot write GGUF's types. Use {' or '.join(GGUF_METHODS)}.")
        for name in ("bits", "group_size", "sym", "head_bits"):
            if getattr(self, name) is not None:
                flag = "--asym" if name == "sym" and not self.sym else _flag(name)
                raise OptionError(f"In GGUF, a tensor's type settles {flag}. Leave it out, and see --gguf-type.")
        if self.max_shard_size != QuantizeOptions.max_shard_size:
            raise OptionError("A GGUF model is one file. Leave --max-shard-size out, and cut it with llama-gguf-split.")
        if self.gguf_type and self.target_size:
            raise OptionError("--target-size chooses the type of each tensor. Leave out either it or --gguf-type.")
        if not self.rounds and self.method != QuantizeOptions.method:
            raise OptionError(f"--gguf-type {self.gguf_type} quantizes nothing. Leave --method out.")

    def _check_fixed_method(self) -> None:
        method, bits = f"--method {self.method}", FIXED_BITS[self.method]
        if self.target_size or self.bits not in (None, bits):
            flag = "--target-size" if self.target_size else f"--bits {self.bits}"
            raise OptionError(f"{method} always has {bits} bits. For {flag}, use one of {', '.join(INTEGER_METHODS)}.")
        if self.method in ("w8a8", "fp8") and self.group_size not in (None, PER_ROW):
            raise OptionError(f"{method} has one scale per row. Leave --group-size out.")
        if self.method != "int8" and self.sym is False:
            raise OptionError(f"{method} has no zero points. Leave --asym out.")

    def recipe(self) -> dict[str, Any]:
        """The options about the weights, as the report and the key of a saved run spell them."""
        same = ("method", "bits", "group_size", "format", "head_bits", "tuning_steps", "seed")
        renamed: dict[str, Any] = {"symmetric": self.sym, "target_bytes": self.target_size}
        renamed["max_shard_bytes"] = self.max_shard_size
        later = {"for_engine": self.for_engine} if self.for_engine else {}  # unset, it leaves 0.1's keys as they were
        if self.writes_gguf:
            gguf_type = None if self.target_size else self.gguf_type or DEFAULT_GGUF_TYPE
            renamed |= {"format": "gguf", "gguf_type": gguf_type}
        return {name: getattr(self, name) for name in same} | renamed | later

    def command(self, model_name: str) -> str:
        """For the model card: the options that shape the result, and no paths."""
        words = ["nybble", "quantize", model_name, "OUT"]
        of_weights = ("method", "bits", "group_size", "format", "target_size", "head_bits", "tuning_steps")
        for name in ("for_engine", *of_weights, "calibration", "samples", "seq_len", "seed"):
            if value := getattr(self, name):
                words += [_flag(name), Path(value).name if name == "calibration" else str(value)]
        if self.sym is not None:
            words.append("--sym" if self.sym else "--asym")
        return shlex.join(words)


def _check_field(name: str, value: Any, kind: Any) -> None:
    flag = _flag(name)
    is_stray_bool = isinstance(value, bool) and isinstance(1, kind)
    if not isinstance(value, kind) or is_stray_bool:
        raise OptionError(f"{name} must be {getattr(kind, '__name__', kind)}, not {value!r}.")
    if value is None:
        return
    if name in CHOICES and value not in CHOICES[name]:
        hint = " That is a type of GGUF: give it to --gguf-type." if str(value).upper() in GGUF_TYPES else ""
        raise OptionError(f"{flag} must be one of {', '.join(map(str, CHOICES[name]))}, not {value!r}.{hint}")
    if name in ("target_size", "max_shard_size") and value < 1:
        raise OptionError(f"{flag} must be above 0, not {value}.")
    if name in ("tuning_steps", "samples", "threads") and value < 1:
        raise OptionError(f"{flag} must be at least 1, not {value}.")


def _flag(name: str) -> str:
    return "--" + name.removesuffix("_engine").replace("_", "-")
