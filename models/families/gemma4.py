"""Gemma 4: Gemma 3 with larger heads where there is no window, and by size any of: last layers that share earlier keys
and values, an embedding for each layer, and experts beside the MLP."""

from typing import ClassVar

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import (
    Config,
    experts,
    head_size,
    kv_heads,
    outline,
    rope_parameters,
    two_ropes,
    windows,
)
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.families.gemma3 import Gemma3, GemmaLayer
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import Decoder, MakeLayer, rms_norm
from nybble.models.layers.elementwise import Activate, Add
from nybble.models.layers.linear import Linear, PerLayerEmbedding, Router
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.moe import Experts
from nybble.models.layers.norm import PostNorm, ResidualSum, RMSNorm
from nybble.models.layers.op import parameter
from nybble.models.layers.residual import Residual
from nybble.models.layers.rope import LAYER_KINDS


def _shares_kv(config: ModelConfig, index: int) -> bool:
    return index >= config.num_layers - config.hf.num_kv_shared_layers


def _per_layer_size(config: ModelConfig) -> int:
    return getattr(config.hf, "hidden_size_per_layer_input", 0) or 0


class Gemma4Attention(Attention):
    def __init__(self, config: ModelConfig, index: int) -> None:
        bias, kinds, window = config.hf.attention_bias, config.hf.layer_types, config.window_of(index)
        super().__init__(config, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, scale=1.0)
        self.v_norm = RMSNorm(self.head_dim, config.norm_eps, affine=False)
        queries, keys = ("q_proj", self.q_size), ("k_proj", self.kv_size)
        if _shares_kv(config, index):
            alike = [at for at in range(index) if kinds[at] == kinds[index] and not _shares_kv(config, at)]
            if not alike:
                raise CheckpointError(
                    f"Layer {index} has no earlier layer whose keys it could reuse, as in a draft head."
                )
            self.attn.kv_layer, self.k_norm = alike[-1], None
            self.qkv_proj = Linear(config.hidden_size, [queries], bias)
            self.unused_names = ("k_proj", "v_proj", "k_norm")  # the published files have them
        elif config.hf.attention_k_eq_v and kinds[index] != "sliding_attention":
            self.qkv_proj = Linear(config.hidden_size, [queries, keys, keys], bias)


class Gemma4Router(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.per_expert_scale = parameter(config.hf.num_experts)
        self.router_norm = RMSNorm(size, config.norm_eps)
        self.router_norm.weight = parameter(size, convert=lambda scale: scale * size**-0.5, stored_as="scale")
        self.proj = Router(size, config.hf.num_experts)

    def forward(self, x: Residual) -> Tensor:
        return self.proj(self.router_norm(x))


class Gemma4Layer(GemmaLayer):
    def __init__(self, config: ModelConfig, index: int, self_attn: Attention) -> None:
        hf, hidden_size = config.hf, config.hidden_size
        is_wide = hf.use_double_wide_mlp and _shares_kv(config, index)
        mlp = GatedMlp(config, size=config.intermediate_size * (2 if is_wide else 1))
        super().__init__(config, self_attn, mlp)
        self.has_experts = getattr(hf, "enable_moe_block", False)
        if self.has_experts:
            experts = Experts(config, hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
            self.router, self.experts, self.add = Gemma4Router(config), experts, Add()
            self.pre_feedforward_layernorm_2 = rms_norm(config)
            self.post_feedforward_layernorm_1 = rms_norm(config)
            self.post_feedforward_layernorm_2 = rms_norm(config)
        if size := _per_layer_size(config):
            self.residual_sum = ResidualSum(hidden_size, config.norm_eps)
            self.per_layer_input_gate = Linear(hidden_size, size)
            self.act_fn = Activate(config.activation)
            self.per_layer_projection = Linear(size, hidden_size)
            self.post_per_layer_input_norm = PostNorm(hidden_size)
        self.layer_scalar = parameter(1, convert=float)

    def forward(self, x: Residual, batch: Batch, per_layer_input: Tensor | None = None) -> Residual:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch))
        y = self.mlp(self.pre_feedforward_layernorm(x))
        if self.has_experts:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x), self.router.per_expert_scale)
            y = self.add(self.post_feedforward_layernorm_1(y), self.post_feedforward_layernorm_2(routed))
        x = x + self.post_feedforward_layernorm(y)
        if per_layer_input is not None:
            gated = self.act_fn(self.per_layer_input_gate(self.residual_sum(x)), per_layer_input)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar


class PerLayerInputDecoder(Decoder):
    def __init__(self, config: ModelConfig, make_layer: MakeLayer) -> None:
        super().__init__(config, make_layer, embedding_scale=config.hidden_size**0.5)
        if config.hf.vocab_size_per_layer_input < config.vocab_size:
            raise CheckpointError("config.json has a vocab_size_per_layer_input below its vocab_size. Restore it.")
        self.size = _per_layer_size(config)
        width = config.num_layers * self.size
        self.embed_tokens_per_layer = PerLayerEmbedding(config.hf.vocab_size_per_layer_input, width)
        self.per_layer_model_projection = Linear(config.hidden_size, width)
        self.per_layer_projection_norm = RMSNorm(self.size, config.norm_eps)
        self.add = Add(0.5**0.5, (self.size / 2) ** 0.5)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        projected = self.per_layer_model_projection(embedded)  # the embedding's scale and the projection's cancel
        normed = self.per_layer_projection_norm(projected.view(-1, self.size)).view(projected.shape)
        inputs = self.add(normed, self.embed_tokens_per_layer(batch.token_ids)).split(self.size, 1)
        x = Residual(embedded) * self.embedding_scale
        for layer, per_layer_input in zip(self.layers, inputs, strict=True):
            x = layer(x, batch, per_layer_input)
        return self.norm(x)


GGUF_NAMES = {
    **Gemma3.gguf.tensor_names,
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": ("layer_output_scale.weight", "layer_scalar"),
    "router.proj": "ffn_gate_inp",
    "router.router_norm.weight": "ffn_gate_inp.scale",
    "router.per_expert_scale": ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "gate", "up", "down")},
}


def _gguf_config(metadata: Metadata) -> Config:
    config = outline(metadata) | windows(metadata, 6)
    config |= _gguf_attention(metadata, config["layer_types"])
    if metadata.size("expert_count", 0):
        count, top_k, size = experts(metadata)
        config |= {
            "enable_moe_block": True,
            "num_experts": count,
            "top_k_experts": top_k,
            "moe_intermediate_size": size,
        }
    sizes = metadata.sizes("feed_forward_length")
    return config | {
        "intermediate_size": sizes[0] or max(sizes),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
    }


def _gguf_attention(metadata: Metadata, kinds: list[str]) -> Config:
    num_shared = metadata.size("attention.shared_kv_layers", 0, limit=len(kinds))
    if set(kinds[: len(kinds) - num_shared]) != set(kinds):
        raise metadata.unsupported("attention.shared_kv_layers", "leaves layers with no keys to reuse")
    if kinds[-1] != "full_attention":
        raise metadata.unsupported("attention.sliding_window_pattern", "gives the last layer a window")
    full_dim, window_dim = head_size(metadata), head_size(metadata, suffix="_swa")
    metadata.expect("rope.dimension_count_swa", window_dim)
    counts = list(zip(metadata.sizes("attention.head_count_kv"), kinds, strict=True))
    full_heads, window_heads = (
        kv_heads(metadata, [count for count, kind in counts if kind == wanted]) for wanted in LAYER_KINDS
    )
    first_full, tensors = f"blk.{kinds.index('full_attention')}", metadata.store.tensors
    keys_are_values = not any(f"{first_full}.{name}.weight" in tensors for name in ("attn_v", "attn_qkv"))
    return {
        "head_dim": window_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": window_heads if "sliding_attention" in kinds else full_heads,
        "num_global_key_value_heads": full_heads,
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": num_shared,
        "rope_parameters": two_ropes(metadata, rope_parameters(metadata, full_dim)),
    }


class Gemma4(Gemma3):
    model_types = ("gemma4_text", "gemma4_unified_text")
    config_keys = ConfigKeys(activation="hidden_activation")
    aliases: ClassVar = {"router_norm": ("",)}
    transformers_stacks_experts = False
    gguf = Architecture(("gemma4",), _gguf_config, GGUF_NAMES)

    def make_layer(self, index: int) -> nn.Module:
        return Gemma4Layer(self.config, index, Gemma4Attention(self.config, index))

    def make_decoder(self) -> Decoder:
        if _per_layer_size(self.config):
            return PerLayerInputDecoder(self.config, self.make_layer)
        return super().make_decoder()
