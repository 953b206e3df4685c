"""The stand-in converter's part for short convolutions, Mamba-2 and MLA. It reads the tensors as they are published."""

import re
from collections import defaultdict

import gguf
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "lfm3": "lfm3",
    "nemotron_h": "nemotron_h_moe",
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek2"),
}
KEYS = {  # by the attribute of transformers' config
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "n_shared_experts": "expert_shared_count",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "v_head_dim": "attention.value_length_mla",
    "qk_head_dim": "attention.key_length_mla",
}
SPECIAL_NAMES = {  # which the package's map lacks
    "model.embedding_norm.weight": "token_embd_norm.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.fc1_latent_proj.weight": "ffn_latent_down.weight",
    "mixer.fc2_latent_proj.weight": "ffn_latent_up.weight",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}
EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


def add_hybrid(converted, config, folder):
    """After the settings that all families have."""
    converted.settings |= {key: value for name, key in KEYS.items() if (value := getattr(config, name, None))}
    converted.tensors |= _tensors(converted.architecture, config, load_file(folder / "model.safetensors"))
    if converted.architecture == "deepseek2":
        _add_mla_settings(converted, config)
        return
    settings, kinds = converted.settings, config.layer_types
    attends = [kind in ("full_attention", "sliding_attention") for kind in kinds]
    settings["attention.head_count_kv"] = [config.num_key_value_heads if flag else 0 for flag in attends]
    if converted.architecture == "nemotron_h_moe":
        sizes = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        settings["feed_forward_length"] = [sizes.get(kind, 0) for kind in kinds]
        settings["ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim
        return
    settings["feed_forward_length"] = len(converted.tensors["blk.0.ffn_up.weight"])
    if converted.architecture == "lfm2moe":
        settings["expert_gating_func"] = 2
    if converted.architecture == "lfm3":
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
        converted.tensors["output_norm.weight"] = converted.tensors.pop("token_embd_norm.weight")


def _add_mla_settings(converted, config):
    settings = converted.settings
    settings["leading_dense_block_count"] = sum(name.endswith("ffn_up.weight") for name in converted.tensors)
    settings["attention.head_count_kv"] = 1
    settings["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
    settings["attention.value_length"] = config.kv_lora_rank
    if "rope.scaling.yarn_log_multiplier" in settings:
        settings["rope.scaling.yarn_log_multiplier"] *= 0.1


def _tensors(architecture, config, stored):
    nearest = {"lfm3": "lfm2"}.get(architecture, architecture)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == nearest)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors, experts = {}, defaultdict(dict)
    for name, values in stored.items():
        layer = re.fullmatch(r"\w+\.layers\.(\d+)\.(.*)", name)
        prefix, own = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        if expert := re.search(r"\.experts\.(\d+)\.(\w+)", own):
            experts[f"{prefix}ffn_{EXPERT_PARTS[expert[2]]}_exps.weight"][int(expert[1])] = values
        elif "kv_b_proj" in own:
            heads = values.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            tensors[f"{prefix}attn_k_b.weight"] = heads[:, : config.qk_nope_head_dim].swapaxes(1, 2)
            tensors[f"{prefix}attn_v_b.weight"] = heads[:, config.qk_nope_head_dim :]
        else:
            new = prefix + SPECIAL_NAMES[own] if own in SPECIAL_NAMES else names.get_name(name, (".weight", ".bias"))
            assert new, name
            tensors[new] = _changed(config, own, values)
    return tensors | {name: np.stack([stack[index] for index in sorted(stack)]) for name, stack in experts.items()}


def _changed(config, name, values):
    if name in ("mixer.A_log", "mixer.D"):
        return (-np.exp(values) if "A_log" in name else values)[:, None]
    return values.reshape(config.n_groups, -1) if name == "mixer.norm.weight" else values.squeeze()
