"""What a family says about its GGUF files, and what holds for all that say nothing else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nybble.models.checkpoint.gguf.config import Config, llama_like
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.config import ModelConfig

# By the path of a module or of a parameter in the tree: within its layer, which a file calls blk.N, or else whole.
TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


@dataclass(frozen=True)
class Change:
    """How to undo what the converter did to a tensor. An order has the file's place of each original row or column."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    values: Callable[[Tensor], Tensor] | None = None  # of a parameter
    to_file: Callable[[Tensor], Tensor] | None = None  # the inverse of that
    shape: tuple[int, ...] | None = None  # a parameter's in the file


DECAYS = Change(values=lambda decay: decay.neg().log(), to_file=lambda log: log.exp().neg())  # of A_log


@dataclass(frozen=True)
class Architecture:
    names: tuple[str, ...]  # as general.architecture has them
    config: Callable[[Metadata], Config] = llama_like  # its model_type is the family's first, unless it gives one
    # Beside TENSOR_NAMES. Of several, the first that a file has is taken.
    tensor_names: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    changes: Callable[[ModelConfig], Mapping[str, Change]] = lambda config: {}  # by the same paths
    # The config for transformers' modules, where `config` describes something that only the file has.
    as_original: Callable[[Config, GgufStore], Config] = lambda config, store: config


def interleaved_rope(config: ModelConfig) -> dict[str, Change]:
    """The two values that rope turns together are neighbours in the file, and half a head apart here."""

    def order(num_heads: int) -> Tensor:
        return torch.arange(num_heads * config.head_dim).view(num_heads, -1, 2).transpose(1, 2).flatten()

    return {
        "self_attn.q_proj": Change(rows=order(config.num_heads)),
        "self_attn.k_proj": Change(rows=order(config.num_kv_heads)),
    }
