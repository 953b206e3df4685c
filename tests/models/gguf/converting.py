"""Stands in for llama.cpp's converter where that is not installed. The `gguf` package names the tensors."""

import math
import re
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
import torch

from nybble import LLM
from tests.gguf_files import write_gguf
from tests.models.gguf import converting_hybrids
from tests.tiny import EXACT, load_oracle, random_tokens

PROMPT = random_tokens(70)
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), "llama"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "muse_glimmer_text": "muse-glimmer",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    **converting_hybrids.ARCHITECTURES,
}
KEYS = {  # by the attribute of transformers' config
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "output_multiplier": "logit_scale",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
SPECIAL_NAMES = {  # which the package's map lacks
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.gate_proj.weight": "attn_gate.weight",
}
NAMED_AS = {"muse-glimmer": "gemma3"}  # architectures that the package lacks


@dataclass
class Converted:
    architecture: str
    settings: dict  # the architecture's keys, without its name
    tensors: dict

    def changed(self, settings=None, tensors=None, architecture=None):
        """A value of None removes its key."""
        merged = (self.settings | (settings or {}), self.tensors | (tensors or {}))
        kept = ({key: value for key, value in part.items() if value is not None} for part in merged)
        return Converted(architecture or self.architecture, *kept)

    def write(self, path, general=None, **writer_options):
        metadata = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        return write_gguf(path, metadata | (general or {}), self.tensors, self.architecture, **writer_options)


def logits_of(path, prompt=PROMPT, **options):
    return LLM(path, **EXACT | options).logits(prompt)


def convert(folder):
    """Also returns transformers' logits for `PROMPT`."""
    model = load_oracle(folder).requires_grad_(False)
    config = model.config.get_text_config()
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    converted = Converted(architecture, {}, {})
    _add_settings(converted, config)
    if architecture not in ("gpt2", "nemotron_h_moe"):
        _add_rope(converted, model)
    logits = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
    if config.model_type in converting_hybrids.ARCHITECTURES:
        converting_hybrids.add_hybrid(converted, config, folder)
        return converted, logits
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == NAMED_AS.get(architecture, architecture))
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if ".vis" not in name and (name != "lm_head.weight" or not config.tie_word_embeddings):
            name = name.replace(".language_model", "")
            converted.tensors |= _tensors(architecture, config, names, name, tensor.numpy())
    return converted, logits


def _add_settings(converted, config):
    settings, architecture = converted.settings, converted.architecture
    layers = list(config.per_layer_config) if architecture == "gemma4" else [config]
    for attribute, key in KEYS.items():
        if value := getattr(layers[0], attribute, None):
            settings[key] = value
    if architecture == "gpt2":
        settings["feed_forward_length"] = 4 * config.n_embd
        settings["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        del settings["attention.head_count_kv"]
    if architecture == "smollm3":
        settings["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    if architecture == "muse-glimmer":
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
        for index in range(config.num_hidden_layers):
            converted.tensors[f"blk.{index}.attn_q_norm.weight"] = np.full(config.head_dim, config.qk_scale_factor, "f")
            converted.tensors[f"blk.{index}.attn_k_norm.weight"] = np.ones(config.head_dim, "f")
    if architecture.startswith(("qwen35", "qwen3next")):
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config.layer_types]
    if architecture == "gemma4":
        first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
        settings["feed_forward_length"] = [config.intermediate_size << (at >= first_wide) for at in range(len(layers))]
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
        settings["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        settings["attention.key_length_swa"], settings["attention.key_length"] = layers[0].head_dim, layers[-1].head_dim


def _add_rope(converted, model):
    settings, config = converted.settings, model.config.get_text_config()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, head_dim = rope["rope_type"], settings.get("attention.key_length") or config.hidden_size // 4
    width = int(head_dim * rope.get("partial_rotary_factor", 1))
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings["rope.dimension_count"] = head_dim if kind == "proportional" else width
    if "sliding_attention" in config.rope_parameters:
        settings["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        settings |= {key: rope[name] for name, key in YARN_KEYS.items() if name in rope}
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        converted.tensors["rope_freqs.weight"] = (unscaled / model.model.rotary_emb.inv_freq).numpy()
    if kind == "proportional":
        converted.tensors["rope_freqs.weight"] = np.where(np.arange(0, head_dim, 2) < width, 1, 1e30).astype("f")
    if kind == "longrope":
        original = settings["rope.scaling.original_context_length"] = config.original_max_position_embeddings
        settings["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, original) ** 0.5
        for length in ("short", "long"):
            converted.tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"], "f")


def _tensors(architecture, config, names, name, values):
    layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    if layer and "experts." in name:
        return _experts(architecture, f"blk.{layer[1]}", name, values)
    if architecture in ("llama", "mistral3", "smollm3", "granite", "muse-glimmer") and re.search(r"[qk]_proj", name):
        num_heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        values = swap_rows(values, num_heads, 2, -1)
    if architecture.startswith(("gemma3", "qwen35", "qwen3next")) and re.search(r"(?<!attn\.)norm\.weight", name):
        values = values + 1
    if architecture == "muse-glimmer" and name.endswith("layernorm.weight"):
        values = values + 1
    if "in_proj_qkvz" in name:
        return _split_in_proj(config, f"blk.{layer[1]}", values)
    if "linear_attn" in name:
        values = _recurrent(config, name, values)
    if ".c_" in name:
        values = values.T
    if layer and layer[2] in SPECIAL_NAMES:
        return {f"blk.{layer[1]}.{SPECIAL_NAMES[layer[2]]}": values}
    return {names.get_name(name, (".weight", ".bias")): values}


def _experts(architecture, layer, name, values):
    suffix = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and suffix == "weight":
        values = values.swapaxes(1, 2)
    if "down_proj" in name:
        return {f"{layer}.ffn_down_exps.{suffix}": values}
    if architecture == "gemma4":
        return {f"{layer}.ffn_gate_up_exps.weight": values}
    gate, up = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, axis=1)
    return {f"{layer}.ffn_gate_exps.{suffix}": gate, f"{layer}.ffn_up_exps.{suffix}": up}


def _split_in_proj(config, layer, values):
    key_dim, by_head = config.linear_key_head_dim, np.stack(np.split(values, config.linear_num_key_heads))
    queries, keys, rest = np.split(by_head, [key_dim, 2 * key_dim], 1)
    *qkv, z = (np.concatenate(part) for part in (queries, keys, *np.split(rest, 2, 1)))
    return {f"{layer}.attn_qkv.weight": np.concatenate(qkv), f"{layer}.attn_gate.weight": z}


def _recurrent(config, name, values):
    def tiled(rows):
        if config.model_type == "qwen3_next":
            return rows
        key_heads = config.linear_num_key_heads
        return swap_rows(rows, 1, key_heads, config.linear_num_value_heads // key_heads, -1)

    if "in_proj_qkv" in name or "conv1d" in name:
        start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return np.concatenate([values[:start], tiled(values[start:])]).squeeze()
    if "out_proj" in name:
        return tiled(values.T).T
    if "norm" in name:
        return values
    return tiled(-np.exp(values) if "A_log" in name else values)


def swap_rows(values, *sizes):
    """With the rows seen as an array of these sizes, swaps its second and third dimension."""
    return values[np.arange(len(values)).reshape(sizes).swapaxes(1, 2).flatten()]


def decode(tensor):
    """By the `gguf` package."""
    return gguf.dequantize(tensor[0], gguf.GGMLQuantizationType[tensor[1]]) if isinstance(tensor, tuple) else tensor


def decoded_llama_logits(folder, tensors):
    """Of transformers' Llama in this folder, with a file's matrices in place of its own."""
    model = load_oracle(folder).requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = decode(tensors[names.get_name(name, (".weight", ".bias"))])
        if re.search(r"[qk]_proj", name):
            values = swap_rows(values, len(values) // model.config.head_dim, -1, 2)
        parameter.copy_(torch.tensor(values))
    return model(torch.tensor([PROMPT]), use_cache=False).logits[0]


@cache
def _sound_blocks(type_name):
    """The package cannot quantize to most types. These are the random blocks whose values have a usual size."""
    _, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, num_bytes), np.uint8)
    if type_name == "NVFP4":
        blocks[:, :4] %= 24
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(decode((blocks, type_name))).mean(1))
    return blocks[(sizes > 0.01) & (sizes < 0.12)]


def random_blocks(type_name, shape, seed):
    block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = _sound_blocks(type_name)
    chosen = np.random.default_rng(seed).integers(0, len(blocks), math.prod(shape) // block_size)
    return blocks[chosen].reshape(*shape[:-1], -1), type_name


def quantized(converted, type_names):
    """Random matrices take the place of all whose rows are whole blocks, in each of these types in turn."""
    names = [name for name, values in converted.tensors.items() if values.ndim > 1 and values.shape[-1] % 256 == 0]
    return converted.changed(
        tensors={
            name: random_blocks(type_names[index % len(type_names)], converted.tensors[name].shape, index)
            for index, name in enumerate(names)
        }
    )


def set_type_id(path, name, type_id):
    """For the types that the package's writer does not know."""
    data = bytearray(path.read_bytes())
    stored_name = len(name).to_bytes(8, "little") + name.encode()
    start = data.index(stored_name) + len(stored_name)
    start += 4 + 8 * data[start]
    data[start : start + 4] = type_id.to_bytes(4, "little")
    path.write_bytes(data)
