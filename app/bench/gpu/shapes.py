"""The sizes of what is checked, timed and compiled."""

from dataclasses import dataclass, field
from typing import Any

from nybble.kernels.backend import CacheSpec
from nybble.kernels.cases import CaseSizes
from nybble.kernels.examples import GGUF_TYPES, INT4, INT8, sized
from nybble.kernels.operands import StateSpec
from nybble.kernels.weights import WeightSpec

WINDOW_THEN_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_E2B = {"vocab_size": 262144, "hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8}
Named = tuple[str, dict[str, Any]]  # the name in a report, and the config

UNTIED = {"dtype": "float16", "tie_word_embeddings": False, "max_position_embeddings": 8192}
QWEN3_MOE: Named = (
    "Qwen3-30B-A3B",
    UNTIED
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
)
QWEN35: Named = (
    "Qwen3.5-9B",
    UNTIED
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
)
QWEN35_MOE: Named = (
    "Qwen3.5-35B-A3B",
    UNTIED
    | {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "max_position_embeddings": 32768}
    | {"num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
)
TINY_SIZES = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TINY_EXPERTS = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
TINY_DELTA_NET = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
TINY_MOE: Named = "a tiny Qwen3", QWEN3_MOE[1] | TINY_SIZES | TINY_EXPERTS
TINY_HYBRID: Named = "a tiny Qwen3.5", QWEN35[1] | TINY_SIZES | TINY_DELTA_NET | {"intermediate_size": 128}
TINY_OFFLOADED: Named = (
    "a tiny Qwen3.5 MoE",
    QWEN35_MOE[1] | TINY_SIZES | TINY_EXPERTS | TINY_DELTA_NET | {"shared_expert_intermediate_size": 128},
)

# Cut to one layer of each kind, for compiling. By the name on the command line.
OTHER_SHAPES: dict[str, Named] = {
    "gpt-oss": (
        "gpt-oss-20b",
        WINDOW_THEN_FULL
        | {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
        | {"num_attention_heads": 64, "num_local_experts": 32},
    ),
    "qwen3.5": (
        "Qwen3.5-35B-A3B",
        {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gemma4": (
        "Gemma 4 E2B",
        WINDOW_THEN_FULL
        | GEMMA4_E2B
        | {"model_type": "gemma4_text", "num_key_value_heads": 1, "final_logit_softcapping": 30.0},
    ),
}


def head_type(weight_type: WeightSpec) -> WeightSpec:
    """As `llama-quantize` or `--quantization` would choose it."""
    return GGUF_TYPES["q6_k"] if weight_type in GGUF_TYPES.values() else INT8


@dataclass(frozen=True)
class ModelShape:
    name: str
    hidden: int
    mlp: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    num_layers: int

    @property
    def num_heads(self) -> int:
        return self.hidden // self.head_dim

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.num_kv_heads, self.head_dim, "fp8")

    @property
    def weights(self) -> dict[str, WeightSpec]:
        return self.weights_in(INT4)

    def weights_in(self, weight_type: WeightSpec) -> dict[str, WeightSpec]:
        """By module: layers with their projections fused, and the head."""
        qkv_rows = self.hidden + 2 * self.num_kv_heads * self.head_dim
        return {
            "self_attn.qkv_proj": sized(weight_type, qkv_rows, self.hidden),
            "self_attn.o_proj": sized(weight_type, self.hidden, self.hidden),
            "mlp.gate_up_proj": sized(weight_type, 2 * self.mlp, self.hidden),
            "mlp.down_proj": sized(weight_type, self.hidden, self.mlp),
            "lm_head": sized(head_type(weight_type), self.vocab_size, self.hidden),
        }

    @property
    def config(self) -> dict[str, Any]:
        return UNTIED | {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "vocab_size": self.vocab_size,
            "num_hidden_layers": self.num_layers,
        }


LLAMA_1B = ModelShape("Llama-3.2-1B", 2048, 8192, 8, 64, 128256, 16)
LLAMA_8B = ModelShape("Llama-3.1-8B", 4096, 14336, 8, 128, 128256, 32)
SHAPES = {"1b": LLAMA_1B, "8b": LLAMA_8B}


@dataclass(frozen=True)
class OpSizes:
    """Of the ops that Llama does not have."""

    latent_cache: CacheSpec
    latent_heads: tuple[int, ...]
    key_dim: int  # of MLA, without the part that turns
    mamba: StateSpec
    conv_channels: int
    num_experts: int
    lora_ends: tuple[int, ...]
    lora_ranks: tuple[int, ...]
    attention_cache: CacheSpec
    int4_head_dims: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    depth: int


REAL_OPS = OpSizes(
    latent_cache=CacheSpec(1, 64, "fp8", 512),
    latent_heads=(20, 128),  # GLM-4.7-Flash and DeepSeek-V3
    key_dim=192,
    mamba=StateSpec(8, 64, 128, 64, 4),  # Nemotron-3-Nano
    conv_channels=2048,  # LFM2
    num_experts=256,  # DeepSeek-V3
    lora_ends=(4096, 5120, 6144),  # Llama-3.1-8B
    lora_ranks=(16, 256),
    attention_cache=LLAMA_8B.cache_spec,
    int4_head_dims=(64, 128, 256, 512),  # gpt-oss, Llama, Qwen3.5 and Gemma 4
    batch_sizes=(1, 64),
    depth=2048,
)
TINY_OPS = OpSizes(
    latent_cache=CacheSpec(1, 8, "fp8", 24),
    latent_heads=(3,),
    key_dim=12,
    mamba=StateSpec(1, 3, 6, 8, 4),
    conv_channels=24,
    num_experts=24,
    lora_ends=(24, 30, 36),
    lora_ranks=(3,),
    attention_cache=CacheSpec(1, 16, "fp8"),
    int4_head_dims=(16,),
    batch_sizes=(2,),
    depth=20,
)


@dataclass(frozen=True)
class Scale:
    model: ModelShape  # is timed
    small_model: ModelShape  # is compared with the reference, and run in several ways
    token_counts: tuple[int, ...]  # one for each regime of the GEMM
    batch_sizes: tuple[int, ...]
    depth: int
    num_steps: int
    num_repeats: int
    prompt_lengths: tuple[int, ...] = (32, 128, 512, 2048, 4096, 8000)
    gguf_types: tuple[str, ...] = (*GGUF_TYPES,)  # are checked
    timed_types: tuple[str, ...] = ("int4", "q4_k", "q6_k", "trellis3")  # of the linear layers
    num_requests: int = 1000
    longest: int = 1024  # of their prompts, and of their answers
    moe: Named = QWEN3_MOE
    hybrid: Named = QWEN35
    offloaded: Named = QWEN35_MOE
    ops: OpSizes = REAL_OPS
    unquantized: ModelShape = LLAMA_1B
    options: dict[str, Any] = field(default_factory=dict)  # of the engine
    is_timed: bool = True  # on a GPU, and not in the interpreter

    @property
    def case_sizes(self) -> CaseSizes:
        model = self.model
        return CaseSizes(
            weights=tuple(model.weights.values()),
            gguf_types=self.gguf_types,
            hidden=model.hidden,
            mlp=model.mlp,
            expert_width=self.small_model.hidden,
            num_heads=model.num_heads,
            num_kv_heads=model.num_kv_heads,
            head_dim=model.head_dim,
            vocab_size=model.vocab_size,
            token_counts=self.token_counts,
            batch_sizes=self.batch_sizes,
            depth=self.depth,
            num_runs=1 + self.num_repeats,
        )


TINY = ModelShape("a tiny Llama", 128, 128, 1, 64, 256, 1)
FULL = Scale(
    model=LLAMA_8B,
    small_model=ModelShape("a small Llama", 1024, 2048, 2, 128, 8192, 2),
    token_counts=(1, 16, 64, 128, 512, 2048),
    batch_sizes=(1, 16, 64),
    depth=1024,
    num_steps=128,
    num_repeats=100,
)
SMOKE = Scale(
    model=TINY,
    small_model=TINY,
    token_counts=(2,),
    batch_sizes=(2,),
    depth=20,
    num_steps=1,
    num_repeats=1,
    prompt_lengths=(16,),
    gguf_types=CaseSizes.gguf_types,
    timed_types=("int4", "q4_k"),
    num_requests=2,
    longest=2,
    moe=TINY_MOE,
    hybrid=TINY_HYBRID,
    offloaded=TINY_OFFLOADED,
    ops=TINY_OPS,
    unquantized=TINY,
    options={"max_model_len": 32, "max_num_seqs": 2, "num_blocks": 8, "async_scheduling": True},
    is_timed=False,
)
