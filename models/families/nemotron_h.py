"""Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention without rope, an MLP and an MoE."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.kernels.operands import StateSpec
from nybble.models.checkpoint.gguf.architecture import DECAYS, Architecture, Change
from nybble.models.checkpoint.gguf.config import Config, expert_groups, head_size, kv_heads, outline, sigmoid_experts
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import ACTIVATIONS, ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, rms_norm
from nybble.models.layers.elementwise import SILU
from nybble.models.layers.linear import Linear
from nybble.models.layers.mamba import Mamba2
from nybble.models.layers.mlp import Mlp
from nybble.models.layers.moe import Experts, GroupedMoe
from nybble.models.layers.residual import Residual

ATTENTION_KINDS, FEED_FORWARD_KINDS = ("full_attention", "attention"), ("mlp", "moe")


class Block(nn.Module):
    def __init__(self, config: ModelConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = rms_norm(config)
        self.mixer = mixer

    def forward(self, x: Residual, batch: Batch) -> Residual:
        return x + self.mixer(self.norm(x), batch)

    def write(self, x: Residual, batch: Batch) -> None:
        """Only fills the KV cache of an attention layer."""
        self.mixer.write(self.norm(x), batch)  # type: ignore[operator]


class FeedForwardBlock(Block):
    def forward(self, x: Residual, batch: Batch) -> Residual:
        return x + self.mixer(self.norm(x))


class LatentMoe(GroupedMoe):
    """The routed experts work in a narrower space than the router and the shared one."""

    def __init__(self, config: ModelConfig, experts: Experts, shared_experts: nn.Module) -> None:
        super().__init__(config, experts, shared_experts)
        self.fc1_latent_proj = Linear(config.hidden_size, config.hf.moe_latent_size, config.hf.mlp_bias)
        self.fc2_latent_proj = Linear(config.hf.moe_latent_size, config.hidden_size, config.hf.mlp_bias)

    def routed(self, x: Tensor, scores: Tensor) -> Tensor:
        return self.fc2_latent_proj(super().routed(self.fc1_latent_proj(x), scores))


def _make_moe(config: ModelConfig) -> GroupedMoe:
    hf = config.hf
    count, top_k, size = hf.n_routed_experts, hf.num_experts_per_tok, hf.moe_intermediate_size
    experts = Experts(config, count, top_k, size, normalize=hf.norm_topk_prob, is_gated=False, width=hf.moe_latent_size)
    shared = Mlp(config, hf.mlp_bias, hf.moe_shared_expert_intermediate_size)
    return (LatentMoe if hf.moe_latent_size else GroupedMoe)(config, experts, shared)


def _make_mamba(config: ModelConfig) -> Mamba2:
    hf, limits = config.hf, config.hf.time_step_limit
    is_silu = ACTIVATIONS.get(hf.mamba_hidden_act) == SILU
    if not is_silu or hf.mamba_num_heads % hf.n_groups or len(limits) != 2 or not limits[0] <= limits[1]:
        raise CheckpointError(
            "Mamba-2 layers need silu as mamba_hidden_act, mamba_num_heads that are a multiple of n_groups, and a "
            "lower and an upper time_step_limit. Restore the config.json that came with the weights."
        )
    spec = StateSpec(hf.n_groups, hf.mamba_num_heads, hf.ssm_state_size, hf.mamba_head_dim, hf.conv_kernel)
    return Mamba2(config, spec, (limits[0], limits[1]), hf.use_bias, hf.use_conv_bias)


def _respell(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so transformers saves it as {"__float__": "Infinity"}."""

    def numbers(limits: list[Any]) -> list[float]:
        return [float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in limits]

    return settings | {key: numbers(settings[key]) for key in ("time_step_limit", "mamba_dt_limit") if key in settings}


GGUF_NAMES = {
    "norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",  # only in the MTP layer's block
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.A_log": "ssm_a",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.D": "ssm_d",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
    **{f"mixer.{part}_proj": f"attn_{part}" for part in ("qkv", "q", "k", "v")},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.experts.gate_up_proj": "ffn_up_exps",
    "mixer.experts.down_proj": "ffn_down_exps",
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
GGUF_LAYERS = {"ssm_in": "M", "ffn_gate_inp": "E", "ffn_up": "-"}  # by a tensor that only this kind has


def _gguf_config(metadata: Metadata) -> Config:
    """Layers and the MLP's size go by the tensors, since the converter may take a dense model for an MoE."""
    store, config = metadata.store, outline(metadata)
    pattern = "".join(
        next((kind for name, kind in GGUF_LAYERS.items() if f"blk.{index}.{name}.weight" in store.tensors), "*")
        for index in range(metadata.num_layers)
    )
    metadata.sizes("feed_forward_length", 0)
    if "-" in pattern:
        config["intermediate_size"] = store.shape_of(f"blk.{pattern.index('-')}.ffn_up.weight")[0]
    if "E" in pattern:
        config |= sigmoid_experts(metadata) | expert_groups(metadata)
        config["moe_shared_expert_intermediate_size"] = metadata.size("expert_shared_feed_forward_length")
        config["moe_latent_size"] = metadata.size("moe_latent_size", 0) or None
    metadata.pass_over("expert_shared_count" if "E" in pattern else "expert_")
    heads = metadata.size("ssm.time_step_rank", limit=MAX_SMALL_SIZE)
    return config | {
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": kv_heads(metadata, metadata.sizes("attention.head_count_kv", 0)),
        "head_dim": head_size(metadata, default=config["hidden_size"] // config["num_attention_heads"]),
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon", 0)
        or metadata.number("attention.layer_norm_rms_epsilon"),
        "mamba_num_heads": heads,
        "mamba_head_dim": metadata.size("ssm.inner_size", limit=heads * MAX_SMALL_SIZE) // heads,
        "n_groups": metadata.size("ssm.group_count", limit=heads),
        "ssm_state_size": metadata.size("ssm.state_size", limit=MAX_SMALL_SIZE),
        "conv_kernel": metadata.size("ssm.conv_kernel", limit=MAX_SMALL_SIZE),
        "use_bias": metadata.has_tensor("ssm_in.bias"),
        "use_conv_bias": metadata.has_tensor("ssm_conv1d.bias"),
        "mlp_bias": config["mlp_bias"] or metadata.has_tensor("ffn_down_shexp.bias"),
    }


def _gguf_changes(config: ModelConfig) -> dict[str, Change]:
    """The converter also reorders queries and keys for rope. Without rope, that changes no score."""
    heads, groups = config.hf.mamba_num_heads, config.hf.n_groups
    return {
        "mixer.A_log": replace(DECAYS, shape=(heads, 1)),
        "mixer.D": Change(shape=(heads, 1)),
        "mixer.norm.weight": Change(shape=(groups, heads * config.hf.mamba_head_dim // groups)),
    }


class NemotronH(CausalLM):
    model_types = ("nemotron_h",)
    config_keys = ConfigKeys(
        sizes=("vocab_size", "hidden_size", "num_attention_heads"),
        other_sizes=(
            *("intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
            *("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"),
        ),
        activation="mlp_hidden_act",
        norm_eps="layer_norm_epsilon",
        positions="none",
        respell=_respell,
    )
    aliases: ClassVar = {
        "model": ("backbone", "model"),
        "embed_tokens": ("embeddings", "embedding"),
        "model.norm": ("norm_f",),
        "experts.gate_up_proj": ("up_proj",),
    }
    gguf = Architecture(("nemotron_h", "nemotron_h_moe"), _gguf_config, GGUF_NAMES, _gguf_changes)

    def make_layer(self, index: int) -> nn.Module:
        return self._make_block(self.config.hf.layers_block_type[index], index)

    def make_mtp_layers(self) -> list[nn.Module]:
        kinds = getattr(self.config.hf, "mtp_layers_block_type", None) or []
        is_usual = kinds and kinds[0] in ATTENTION_KINDS and set(kinds[1:]) <= set(FEED_FORWARD_KINDS)
        return [self._make_block(kind, 0) for kind in kinds] if is_usual else []

    def _make_block(self, kind: str, index: int) -> Block:
        config = self.config
        if kind in FEED_FORWARD_KINDS:
            return FeedForwardBlock(config, _make_moe(config) if kind == "moe" else Mlp(config, config.hf.mlp_bias))
        return Block(config, Attention(config, index, rope=False) if kind in ATTENTION_KINDS else _make_mamba(config))
