"""A model's config as a file's metadata. A key that llama.cpp would ignore is left out, unless a note says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nybble.models.checkpoint.gguf.config import SIGMOID_GATING, UNTURNED
from nybble.models.config import ModelConfig, heads_of
from nybble.models.families.muse_glimmer import QK_NORM_WEIGHTS
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.moe import Experts

USUAL_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


@dataclass
class Settings:
    architecture: str
    keys: dict[str, Any]  # without the architecture's name before them. Those that are None are left out
    constants: dict[str, Tensor] = field(default_factory=dict)  # tensors that follow from the config
    notes: list[str] = field(default_factory=list)
    # What the reader's config needs in order to have the original's modules, and not the constants.
    as_original: dict[str, Any] = field(default_factory=dict)

    def add(self, keys: dict[str, Any]) -> "Settings":
        self.keys |= keys
        return self

    def metadata(self) -> dict[str, Any]:
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        return {"general.architecture": self.architecture, **own}


def _outline(model: CausalLM, architecture: str) -> Settings:
    config = model.config
    keys = {
        "block_count": config.num_layers,
        "context_length": config.rope.context_length,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.hf.intermediate_size if config.wrapped else config.intermediate_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }
    for experts in model.find(Experts)[:1]:
        keys["expert_count"], keys["expert_used_count"] = experts.num_experts, experts.routing.top_k
        keys["expert_feed_forward_length"] = experts.down_proj.in_features
    return Settings(architecture, keys)


def _llama_like(model: CausalLM, architecture: str) -> Settings:
    settings, hf = _outline(model, architecture), model.config.hf
    _add_rope(settings, model.config, hf.rope_parameters.get("full_attention", hf.rope_parameters))
    return settings.add(
        {
            "rope.freq_base_swa": _number(hf.rope_parameters.get("sliding_attention", {}).get("rope_theta")),
            "attention.layer_norm_rms_epsilon": float(getattr(hf, "rms_norm_eps", model.config.norm_eps)),
        }
    )


def _add_rope(settings: Settings, config: ModelConfig, stated: dict[str, Any]) -> None:
    rope, kind, base = config.rope, stated["rope_type"], float(stated["rope_theta"])
    width = 2 * len(rope.frequencies) or int(config.head_dim * stated.get("partial_rotary_factor", 1))
    original = stated.get("original_max_position_embeddings") or config.hf.max_position_embeddings
    settings.add({"rope.freq_base": base, "rope.dimension_count": width})
    if kind == "linear":
        settings.add({"rope.scaling.type": kind, "rope.scaling.factor": float(stated["factor"])})
    elif kind == "yarn":
        _add_yarn(settings, config, stated, original)
    elif kind == "longrope":
        scaling = {"type": kind, "original_context_length": original, "attn_factor": float(rope.magnitude)}
        settings.add({f"rope.scaling.{key}": value for key, value in scaling.items()})
        for length in ("short", "long"):
            settings.constants[f"rope_factors_{length}.weight"] = torch.tensor(stated[f"{length}_factor"]).float()
    elif kind in ("llama3", "proportional") and len(rope.frequencies):
        unscaled = 1.0 / base ** (torch.arange(0, width, 2).float() / width)
        divisors = (unscaled / rope.frequencies).clamp_max(10 * UNTURNED)
        settings.constants["rope_freqs.weight"] = divisors.where((divisors - 1).abs() > 1e-6, 1)


def _add_yarn(settings: Settings, config: ModelConfig, stated: dict[str, Any], original: int) -> None:
    factor = float(stated.get("factor") or config.hf.max_position_embeddings / original)
    is_mla, is_mistral = (settings.architecture == name for name in ("deepseek2", "mistral3"))
    rate = float(stated.get("mscale_all_dim") or 0) if is_mla or is_mistral else 0.0
    usual = (1 + 0.1 * math.log(factor)) / (1 + 0.1 * rate * math.log(factor))
    # llama.cpp ignores yarn_attn_factor, so what differs from its own magnitude goes into attn_factor.
    magnitude = config.rope.magnitude / usual if len(config.rope.frequencies) and not is_mla else 1.0
    betas = {name: float(stated.get(name) or beta) for name, beta in USUAL_YARN_BETAS.items()}
    scaling = {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original,
        "attn_factor": None if math.isclose(magnitude, 1, rel_tol=1e-6) else magnitude,
        "yarn_log_multiplier": (0.1 * rate if is_mla else rate) or None,
        "yarn_truncate": bool(stated.get("truncate", True)),
        **{f"yarn_{name}": beta for name, beta in betas.items()},
    }
    settings.add({f"rope.scaling.{key}": value for key, value in scaling.items()})
    if betas != USUAL_YARN_BETAS and not is_mistral:
        flags = " ".join(f"--yarn-{name.replace('_', '-')} {beta:g}" for name, beta in betas.items())
        settings.notes.append(f"llama.cpp does not read this model's YaRN settings from a file. Give it {flags}.")


def _windowless(model: CausalLM, architecture: str) -> Settings:
    """llama.cpp has no window for these. nybble has one, if it is on every layer of some architectures."""
    settings, config = _llama_like(model, architecture), model.config
    windows = {spec.window for spec in model.attention_specs}
    window = min(filter(None, windows), default=config.rope.context_length)
    if window >= config.rope.context_length:
        return settings
    if len(windows) == 1 and architecture in ("llama", "mistral3", "phi3"):
        settings.notes.append(
            f"llama.cpp ignores this model's sliding window, so its answers differ beyond {window:,} tokens."
        )
        return settings.add({"attention.sliding_window": window})
    settings.notes.append(f"The file cannot hold this model's sliding window, so its context is {window:,} tokens.")
    return settings.add({"context_length": window})


def _windowed(model: CausalLM, architecture: str, lists_layers: bool = False) -> Settings:
    """Unless it `lists_layers`, an architecture has its own period of layers with a window."""
    hf = model.config.hf
    pattern = [kind == "sliding_attention" for kind in hf.layer_types] if lists_layers else None
    keys = {"attention.sliding_window": hf.sliding_window, "attention.sliding_window_pattern": pattern}
    soft_cap = _number(getattr(hf, "final_logit_softcapping", None))
    return _llama_like(model, architecture).add(keys | {"final_logit_softcapping": soft_cap})


def _ministral3(model: CausalLM, architecture: str) -> Settings:
    rope = model.config.hf.rope_parameters
    return _windowless(model, architecture).add(
        {
            "attention.temperature_scale": _number(rope.get("llama_4_scaling_beta")),
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        }
    )


def _granite(model: CausalLM, architecture: str) -> Settings:
    hf = model.config.hf
    return _llama_like(model, architecture).add(
        {
            "embedding_scale": float(hf.embedding_multiplier),
            "attention.scale": float(hf.attention_multiplier),
            "residual_scale": float(hf.residual_multiplier),
            "logit_scale": float(hf.logits_scaling),
        }
    )


def _qwen(model: CausalLM, architecture: str) -> Settings:
    hf = model.config.hf
    shared_size = getattr(hf, "shared_expert_intermediate_size", None)
    return _windowless(model, architecture).add({"expert_shared_feed_forward_length": shared_size})


def _qwen_vl(model: CausalLM, architecture: str) -> Settings:
    """The sections say which pairs of a head turn with an image's rows and columns. For text all turn alike."""
    settings = _qwen(model, architecture)
    usual = {"qwen2vl": [16, 24, 24], "qwen35": [11, 11, 10], "qwen35moe": [11, 11, 10]}.get(architecture, [24, 20, 20])
    sections = model.config.hf.rope_parameters.get("mrope_section") or usual
    return settings.add({"rope.dimension_sections": [*sections, 0][:4]})


def _gated_delta_net(model: CausalLM, architecture: str) -> Settings:
    hf = model.config.hf
    is_recurrent = [kind == "linear_attention" for kind in hf.layer_types]
    return (_qwen if architecture == "qwen3next" else _qwen_vl)(model, architecture).add(
        {
            "attention.recurrent_layers": is_recurrent,
            "full_attention_interval": [*is_recurrent, False].index(False) + 1,  # for older versions of llama.cpp
            "ssm.conv_kernel": hf.linear_conv_kernel_dim,
            "ssm.state_size": hf.linear_key_head_dim,
            "ssm.group_count": hf.linear_num_key_heads,
            "ssm.time_step_rank": hf.linear_num_value_heads,
            "ssm.inner_size": hf.linear_num_value_heads * hf.linear_value_head_dim,
        }
    )


def _gemma2(model: CausalLM, architecture: str) -> Settings:
    soft_cap = _number(model.config.hf.attn_logit_softcapping)
    return _windowed(model, architecture).add({"attn_logit_softcapping": soft_cap})


def _gemma4(model: CausalLM, architecture: str) -> Settings:
    hf = model.config.hf
    heads = [heads_of(hf, index) for index in range(model.config.num_layers)]
    sizes = {kind: size for kind, (_, size) in zip(hf.layer_types, heads, strict=False)}
    full = heads[-1][1]
    window = sizes.get("sliding_attention", full)
    return _windowed(model, architecture, lists_layers=True).add(
        {
            "feed_forward_length": [mlp.down_proj.in_features for mlp in model.find(GatedMlp)],
            "embedding_length_per_layer_input": getattr(hf, "hidden_size_per_layer_input", 0) or 0,
            "attention.head_count_kv": [count for count, _ in heads],
            "attention.shared_kv_layers": hf.num_kv_shared_layers,
            **{f"attention.{part}_length": full for part in ("key", "value")},
            **{f"attention.{part}_length_swa": window for part in ("key", "value")},
            "rope.dimension_count_swa": window,
        }
    )


def _muse_glimmer(model: CausalLM, architecture: str) -> Settings:
    """Norms of the queries and keys, which have no weights in the original, hold the scale of the scores."""
    config, settings = model.config, _windowed(model, architecture, lists_layers=True)
    scale = float(config.hf.qk_scale_factor)
    for index in range(config.num_layers):
        for part, value in (("q", scale), ("k", 1.0)):
            settings.constants[f"blk.{index}.attn_{part}_norm.weight"] = torch.full((config.head_dim,), value)
    settings.as_original = {QK_NORM_WEIGHTS: False, "qk_scale_factor": scale}
    return settings.add({"logit_scale": float(config.hf.output_multiplier)})


def _gpt2(model: CausalLM, architecture: str) -> Settings:
    return _outline(model, architecture).add({"attention.layer_norm_epsilon": float(model.config.norm_eps)})


def _lfm(model: CausalLM, architecture: str) -> Settings:
    config, hf = model.config, model.config.hf
    settings = _windowed(model, architecture, True) if architecture == "lfm3" else _llama_like(model, architecture)
    if architecture == "lfm2moe":
        settings.add({"leading_dense_block_count": hf.num_dense_layers, "expert_gating_func": SIGMOID_GATING})
    for mlp in model.find(GatedMlp)[:1]:  # the config may have its size from before it was adjusted
        settings.add({"feed_forward_length": mlp.down_proj.in_features})
    kv_heads = [0 if kind == "conv" else config.num_kv_heads for kind in hf.layer_types]
    return settings.add({"attention.head_count_kv": kv_heads, "shortconv.l_cache": hf.conv_L_cache})


def _sigmoid_experts(model: CausalLM) -> dict[str, Any]:
    hf = model.config.hf
    return {
        "expert_gating_func": SIGMOID_GATING,
        "expert_weights_norm": bool(hf.norm_topk_prob),
        "expert_weights_scale": float(hf.routed_scaling_factor),
        "expert_group_count": hf.n_group or 1,
        "expert_group_used_count": hf.topk_group or 1,
        "expert_shared_count": hf.n_shared_experts,
    }


def _after_dense_layers(model: CausalLM, architecture: str) -> Settings:
    has_experts = [any(isinstance(module, Experts) for module in layer.modules()) for layer in model.model.layers]
    return _llama_like(model, architecture).add(
        {
            **_sigmoid_experts(model),
            "leading_dense_block_count": [*has_experts, True].index(True),
            "expert_feed_forward_length": model.config.hf.moe_intermediate_size,
        }
    )


def _deepseek(model: CausalLM, architecture: str) -> Settings:
    """Attention has the sizes of the one head that is cached."""
    hf = model.config.hf
    return _after_dense_layers(model, architecture).add(
        {
            "attention.head_count_kv": 1,
            "attention.key_length": hf.kv_lora_rank + hf.qk_rope_head_dim,
            "attention.value_length": hf.kv_lora_rank,
            "attention.key_length_mla": hf.qk_nope_head_dim + hf.qk_rope_head_dim,
            "attention.value_length_mla": hf.v_head_dim,
            "attention.q_lora_rank": hf.q_lora_rank or 0,
            "attention.kv_lora_rank": hf.kv_lora_rank,
        }
    )


def _nemotron_h(model: CausalLM, architecture: str) -> Settings:
    """llama.cpp tells the kinds of layers apart by which of their sizes are 0."""
    config, hf = model.config, model.config.hf
    settings, sizes = _outline(model, architecture), {"mlp": config.intermediate_size}
    if "expert_count" in settings.keys:
        settings.architecture, sizes["moe"] = "nemotron_h_moe", hf.moe_intermediate_size
        shared = {"expert_shared_feed_forward_length": hf.moe_shared_expert_intermediate_size}
        settings.add(_sigmoid_experts(model) | shared | {"moe_latent_size": hf.moe_latent_size})
    kv_heads = [config.num_kv_heads if kind == "full_attention" else 0 for kind in hf.layer_types]
    return settings.add(
        {
            "feed_forward_length": [sizes.get(kind, 0) for kind in hf.layer_types],
            "attention.head_count_kv": kv_heads,
            **{f"attention.layer_norm_{name}": float(config.norm_eps) for name in ("epsilon", "rms_epsilon")},
            "ssm.conv_kernel": hf.conv_kernel,
            "ssm.state_size": hf.ssm_state_size,
            "ssm.group_count": hf.n_groups,
            "ssm.time_step_rank": hf.mamba_num_heads,
            "ssm.inner_size": hf.mamba_num_heads * hf.mamba_head_dim,
        }
    )


def _number(value: float | None) -> float | None:
    return float(value) if value else None


# By model_type: the architecture, and what makes its settings.
FAMILIES: dict[str, tuple[str, Callable[[CausalLM, str], Settings]]] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), ("llama", _windowless)),
    "ministral3": ("mistral3", _ministral3),
    "smollm3": ("smollm3", _windowless),
    "phi3": ("phi3", _windowless),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "qwen2": ("qwen2", _qwen),
    "qwen2_moe": ("qwen2moe", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3_moe": ("qwen3moe", _qwen),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), ("qwen2vl", _qwen_vl)),
    "qwen3_vl_text": ("qwen3vl", _qwen_vl),
    "qwen3_vl_moe_text": ("qwen3vlmoe", _qwen_vl),
    "qwen3_next": ("qwen3next", _gated_delta_net),
    "qwen3_5_text": ("qwen35", _gated_delta_net),
    "qwen3_5_moe_text": ("qwen35moe", _gated_delta_net),
    "gemma2": ("gemma2", _gemma2),
    "gemma3_text": ("gemma3", _windowed),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), ("gemma4", _gemma4)),
    "muse_glimmer_text": ("muse-glimmer", _muse_glimmer),
    "gpt_oss": ("gpt-oss", _windowed),
    "gpt2": ("gpt2", _gpt2),
    "olmo2": ("olmo2", _llama_like),
    "olmo3": ("olmo2", lambda model, architecture: _windowed(model, architecture, lists_layers=True)),
    "lfm2": ("lfm2", _lfm),
    "lfm2_moe": ("lfm2moe", _lfm),
    "lfm3": ("lfm3", _lfm),
    "nemotron_h": ("nemotron_h", _nemotron_h),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), ("deepseek2", _deepseek)),
    "glm4": ("glm4", _llama_like),
    "glm4_moe": ("glm4moe", _after_dense_layers),
}


def settings_of(model: CausalLM, stored: dict[str, Any]) -> Settings:
    """`stored` is the whole config.json."""
    architecture, make = FAMILIES[model.config.family]
    settings = make(model, architecture)
    if architecture.startswith("qwen3vl"):  # an mmproj file's features go into this many layers
        layers = (stored.get("vision_config") or {}).get("deepstack_visual_indexes") or ()
        settings.add({"n_deepstack_layers": len(layers)})
    settings.keys = {key: value for key, value in settings.keys.items() if value is not None}
    return settings
