"""What a quantize job was asked for."""

import re
from pathlib import Path, PurePath

from pydantic import BaseModel, Field

from nybble.app.hosting.unusable import PARTIAL
from nybble.app.quantize import checked_options
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError
from nybble.models.checkpoint.gguf_choice import is_gguf_name, stem_of
from nybble.quant.pipeline.engines import ENGINES
from nybble.quant.pipeline.options import BUNDLED_KEYWORD, FIXED_BITS, QuantizeOptions

# Version 1 named a `format`, and had nothing from `for_engine` on. Those fields' defaults mean what it did.
JOB_VERSION = 2
RESULT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,119}")


class JobSettings(BaseModel):
    """As they are stored until the job is done."""

    model: str  # a name to look up, never a path to open
    method: str
    bits: int | None = None
    target_bytes: int | None = None
    format: str | None = None
    samples: int | None = None
    uses_bundled_text: bool = False
    for_engine: str | None = None
    gguf_type: str | None = None
    group_size: int | None = None
    head_bits: int | None = None
    seq_len: int | None = None
    uses_cpu: bool = False
    calibration_file: str | None = Field(default=None, pattern=r"^[0-9a-f]+/[^/.][^/]*$")  # among the uploaded ones

    def quantize_options(self, source: str, out: Path, options: EngineOptions, texts: Path) -> QuantizeOptions:
        """Raises for what is impossible with any model. `texts` has the uploaded files."""
        same = {"method", "bits", "format", "samples", "for_engine", "gguf_type", "group_size", "head_bits", "seq_len"}
        own_text = self.calibration_file and texts / self.calibration_file
        return checked_options(
            source,
            out,
            target_size=self.target_bytes,
            calibration=BUNDLED_KEYWORD if self.uses_bundled_text else own_text,
            device="cpu" if self.uses_cpu or options.backend == "cpu" else "auto",
            threads=options.threads,
            trust_remote_code=options.trust_remote_code,
            **self.model_dump(include=same),
        )

    def result_name(self, typed: str) -> str:
        """Of its folder or its GGUF file."""
        name = typed or f"{_stem(self.model)}-{self._goal}"
        if writes_gguf(self.for_engine):
            name = name if is_gguf_name(name) else f"{name}.gguf"
        elif is_gguf_name(name):
            raise OptionError("The name must not end in .gguf, unless the result is for llama.cpp and Ollama.")
        check_name(name)
        return name

    @property
    def _goal(self) -> str:
        size = f"{self.target_bytes / 1e6:g}MB" if self.target_bytes else self.gguf_type or f"{self.bits or 4}bit"
        if writes_gguf(self.for_engine):
            return f"{self.method}-{size}"  # other programs look for the type at the end
        goal = self.method if self.method in FIXED_BITS else f"{size}-{self.method}"
        return goal if self.for_engine in (None, "nybble") else f"{goal}-{self.for_engine}"


class StoredJob(JobSettings):
    problem: str | None = None  # why its last run failed


def writes_gguf(engine: object) -> bool:
    return isinstance(engine, str) and engine in ENGINES and ENGINES[engine].formats == ("gguf",)


def check_name(name: str) -> None:
    if not RESULT_NAME.fullmatch(name) or name.lower().endswith(PARTIAL):
        raise OptionError(
            "The name must start with a letter or a digit, have up to 120 letters, digits, dots, hyphens and "
            f"underscores, and not end in {PARTIAL}."
        )


def _stem(model: str) -> str:
    name = PurePath(stem_of(model) if is_gguf_name(model) else model).name
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:80] or "model"
