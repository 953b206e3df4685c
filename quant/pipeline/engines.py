"""What each engine loads. This table is behind `--for`, the default formats, the model card and the docs.

vLLM's and SGLang's limits are those on NVIDIA GPUs. tests/oracles holds them against the engines' own code.
No torch here: the web UI asks.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["projection", "experts", "unquantized experts", "shared expert", "head", "embedding"]
CT = "compressed-tensors"
INTEGER_FORMATS = (CT, "gptq", "awq")
MXFP4_FAMILY = "gpt_oss"
MARLIN_GROUP_SIZES = (32, 64, 128, None)
SGLANG_BITSANDBYTES = ("llama", "mistral", "ministral3", "phi3", "qwen2", "qwen3", "gemma3_text", "gemma4_text")


@dataclass(frozen=True)
class Traits:
    """Of a model. The defaults meet no limit, so they stand for one that has not been opened yet."""

    family: str = "llama"
    has_conv1d: bool = False
    lacks_tower: bool = False  # and has a head only beside one
    expert_width: int = 0  # of the experts' input
    expert_activation: str = "silu"
    has_gated_experts: bool = True
    transformers_stacks_experts: bool = True  # as it loads them, from one module for each


@dataclass(frozen=True)
class Stored:
    """Quantized weights that an engine loads as one module, such as q, k and v, or a layer's experts."""

    traits: Traits
    role: Role
    layer: int | None
    heights: tuple[int, ...]  # of its matrices
    width: int
    kind: str
    bits: int
    group_size: int | None
    symmetric: bool
    rounds_inputs: bool

    @property
    def grid(self) -> Hashable:
        return self.kind, self.bits, self.group_size, self.symmetric

    @property
    def is_experts(self) -> bool:
        return self.role == "experts"

    @property
    def is_packed(self) -> bool:
        """Integers for 16-bit activations."""
        return self.kind == "integer" and not self.rounds_inputs


@dataclass(frozen=True)
class Limit:
    formats: tuple[str, ...]
    cause: str  # follows the engine's name
    is_hit: Callable[[Stored], bool]


@dataclass(frozen=True)
class Tie:
    """Weights with the same key, other than None, must have the same bits and groups."""

    cause: str
    key: Callable[[Stored], Hashable]


@dataclass(frozen=True)
class Engine:
    label: str
    formats: tuple[str, ...]  # the best first
    version: str = ""  # whose loaders were read
    limits: tuple[Limit, ...] = ()
    ties: Mapping[str, Tie] = field(default_factory=dict)  # by format
    partly: Mapping[str, str] = field(default_factory=dict)  # formats that it cannot be relied on to load, and why

    @property
    def title(self) -> str:
        return f"{self.label} {self.version}".strip()

    def objection(self, format_name: str, weights: Iterable[Stored] = ()) -> str | None:
        """Why it does not load them, as a sentence without its full stop."""
        if format_name not in self.formats:
            return f"{self.label} {self.partly.get(format_name, f'does not load the {format_name} format')}"
        limits, tie = [limit for limit in self.limits if format_name in limit.formats], self.ties.get(format_name)
        grids: dict[Hashable, Hashable] = {}
        for stored in weights if limits or tie else ():
            if limit := next((limit for limit in limits if limit.is_hit(stored)), None):
                return f"{self.label} {limit.cause}"
            if tie and (key := tie.key(stored)) is not None and grids.setdefault(key, stored.grid) != stored.grid:
                return f"{self.label} {tie.cause}"
        return None


def _misses_marlin_tiles(stored: Stored) -> bool:
    """Outputs are padded to a multiple of 64."""
    num_tiles = -(-sum(stored.heights) // 64)
    return bool(stored.width % 64 or (stored.width % 128 and num_tiles % 2))


def _misses_gptq_tiles(stored: Stored) -> bool:
    """A head's outputs are padded."""
    has_odd_outputs = stored.role != "head" and sum(stored.heights) % 64
    return bool(has_odd_outputs or stored.width % (64 if stored.is_experts else 128))


def _has_split_zero_words(stored: Stored) -> bool:
    """Zero points are packed along the outputs, where the matrices of a fused module are then joined."""
    is_fused = len(stored.heights) > 1 or stored.is_experts
    return is_fused and not stored.symmetric and any(height * stored.bits % 32 for height in stored.heights)


def _needs_marlin_experts(stored: Stored) -> bool:
    return stored.is_experts and stored.is_packed and stored.group_size is None


COMMON_LIMITS = (
    Limit(
        INTEGER_FORMATS, "loads no quantized embedding that is also the head", lambda stored: stored.role == "embedding"
    ),
    Limit(
        (*INTEGER_FORMATS, "bitsandbytes"),
        "runs this family only with its vision tower, which the source lacks",
        lambda stored: stored.traits.lacks_tower,
    ),
)
SERVER_LIMITS = (
    *COMMON_LIMITS,
    Limit(
        (*INTEGER_FORMATS, "bitsandbytes"),
        "loads gpt-oss's experts only as MXFP4",
        lambda stored: stored.is_experts and stored.traits.family == MXFP4_FAMILY,
    ),
    Limit(
        (*INTEGER_FORMATS, "bitsandbytes"),
        "takes Qwen3-VL's unquantized experts in another layout",
        lambda stored: stored.role == "unquantized experts" and stored.traits.family == "qwen3_vl_moe_text",
    ),
    Limit(
        ("gptq", "awq", "bitsandbytes"),
        "leaves experts unquantized only in compressed-tensors",
        lambda stored: stored.role == "unquantized experts",
    ),
    Limit(("gptq",), "loads GPTQ's format only at 4 and 8 bits", lambda stored: stored.bits not in (4, 8)),
    Limit(("gptq",), "loads GPTQ's format only without zero points", lambda stored: not stored.symmetric),
    Limit(
        ("gptq", "awq"),
        "loads this format only with groups of 32, 64 or 128, or whole rows",
        lambda stored: stored.group_size not in MARLIN_GROUP_SIZES,
    ),
    Limit((CT,), "needs the zero points of each fused projection to fill whole words", _has_split_zero_words),
    Limit(
        (CT,),
        "loads FP8 experts only with FP8 activations",
        lambda stored: stored.is_experts and stored.kind == "fp8" and not stored.rounds_inputs,
    ),
)
VLLM_LIMITS = (
    *SERVER_LIMITS,
    Limit(
        INTEGER_FORMATS,
        "loads experts with one scale per row only at 4 bits or symmetric at 8",
        lambda stored: _needs_marlin_experts(stored) and stored.bits != 4 and (stored.bits < 8 or not stored.symmetric),
    ),
    Limit(
        INTEGER_FORMATS,
        "loads experts with one scale per row only where 128 divides the model's width",
        lambda stored: _needs_marlin_experts(stored) and stored.traits.expert_width % 128 != 0,
    ),
)
SGLANG_LIMITS = (
    *SERVER_LIMITS,
    Limit((CT,), "loads integers only at 4 and 8 bits", lambda stored: stored.bits not in (4, 8)),
    Limit((CT,), "loads 8 bits only without zero points", lambda stored: stored.bits == 8 and not stored.symmetric),
    Limit(
        (CT,),
        "loads integers only with groups of 32, 64 or 128, or whole rows",
        lambda stored: stored.group_size not in MARLIN_GROUP_SIZES,
    ),
    Limit(
        (CT,),
        "has no W8A8 kernel for INT8 experts",
        lambda stored: stored.is_experts and stored.kind == "integer" and stored.rounds_inputs,
    ),
    Limit(
        INTEGER_FORMATS,
        "loads integer experts only if they have a gate projection",
        lambda stored: stored.is_experts and stored.kind == "integer" and not stored.traits.has_gated_experts,
    ),
    Limit(
        ("awq",),
        "loads experts in AWQ's format only with SiLU",
        lambda stored: stored.is_experts and stored.traits.expert_activation != "silu",
    ),
    Limit(
        (CT,),
        "needs each matrix's inputs in multiples of 64, and its inputs or outputs in multiples of 128",
        lambda stored: stored.is_packed and _misses_marlin_tiles(stored),
    ),
    Limit(
        ("gptq",),
        "loads GPTQ's format only with inputs in multiples of 128, and outputs in multiples of 64",
        _misses_gptq_tiles,
    ),
    Limit(
        ("awq",),
        "loads experts in AWQ's format only with groups",
        lambda stored: stored.is_experts and stored.group_size is None,
    ),
    Limit(
        ("bitsandbytes",),
        "loads bitsandbytes only for dense Llama, Mistral, Phi-3, Qwen2, Qwen3 and Gemma models",
        lambda stored: stored.is_experts or stored.traits.family not in SGLANG_BITSANDBYTES,
    ),
)
TRANSFORMERS_LIMITS = (
    *COMMON_LIMITS,
    Limit(
        (*INTEGER_FORMATS, "bitsandbytes"),
        "does not read this family's experts one by one, and would run with random ones",
        lambda stored: stored.is_experts and not stored.traits.transformers_stacks_experts,
    ),
    Limit(
        ("gptq", "awq", "bitsandbytes"),
        "loads quantized experts only from compressed-tensors",
        lambda stored: stored.is_experts,
    ),
    Limit((CT,), "loads experts only without zero points", lambda stored: stored.is_experts and not stored.symmetric),
    Limit(
        (CT,),
        "does not load W8A8 experts in INT8",
        lambda stored: stored.is_experts and stored.kind == "integer" and stored.rounds_inputs,
    ),
    Limit((CT, "awq"), "does not load GPT-2's Conv1D layers from this format", lambda stored: stored.traits.has_conv1d),
    Limit(("gptq",), "loads no quantized head in GPTQ's format", lambda stored: stored.role == "head"),
)
ALL_EXPERTS = Tie("takes one setting for the experts of all layers", lambda stored: stored.is_experts or None)
SHARED_AS_ROUTED = Tie(
    "runs a shared expert among the routed ones, so they need the same settings",
    lambda stored: stored.layer if stored.role in ("experts", "shared expert") else None,
)
SHARED_AS_ALL_EXPERTS = Tie(ALL_EXPERTS.cause, lambda stored: stored.role in ("experts", "shared expert") or None)
SOME_GGUF = {"gguf": "reads GGUF files of only some families and types"}

ENGINES = {
    "nybble": Engine("nybble", (CT, "gptq", "awq", "bitsandbytes", "mxfp4", "gguf", "trellis")),
    "llama.cpp": Engine("llama.cpp", ("gguf",)),
    "ollama": Engine("Ollama", ("gguf",)),
    "vllm": Engine(
        "vLLM",
        (CT, "awq", "gptq", "mxfp4"),
        "0.36",
        VLLM_LIMITS,
        partly={"gguf": "reads GGUF only through a plugin", "bitsandbytes": "has no loader for bitsandbytes built in"},
    ),
    "sglang": Engine(
        "SGLang",
        (CT, "awq", "gptq", "mxfp4", "bitsandbytes"),
        "1.0",
        SGLANG_LIMITS,
        {CT: SHARED_AS_ROUTED, "gptq": SHARED_AS_ALL_EXPERTS},
        SOME_GGUF,
    ),
    "transformers": Engine(
        "transformers",
        (CT, "mxfp4", "bitsandbytes", "gptq", "awq"),
        "5.27",
        TRANSFORMERS_LIMITS,
        {CT: ALL_EXPERTS, "gptq": Tie("takes one setting for all of a GPTQ checkpoint", lambda stored: True)},
        SOME_GGUF,
    ),
}


def titles(names: Iterable[str]) -> str:
    return ", ".join(ENGINES[name].title if name in ENGINES else name for name in names)
