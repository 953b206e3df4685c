"""Families with convolutions, Mamba-2 or MLA, from the keys and tensor names of their published checkpoints."""

import json
import math
import re

import pytest
import torch

from nybble import LLM, CheckpointError
from tests.models.published import published_logits, random_tensors, write_published
from tests.models.test_published import HEAD, LAYERS, PROMPT, SIZES, TOKENS, attention, check, embedding_and_norms, mlp
from tests.quant.quantizing import run, tensors_of
from tests.quant.unpacking import unpacked
from tests.tiny import EXACT, VOCAB_SIZE, edit_json, edit_tensors, relative_error

EXPERTS = "experts.{0,1,2,3,4,5,6,7}"
ROUTER = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def feed_forward(prefix, size):
    return {f"{prefix}.{{w1,w3}}.weight": (size, 64), f"{prefix}.w2.weight": (64, size)}


def lfm(conv_layers, conv_width=3):
    return {
        "model.embed_tokens.weight": (VOCAB_SIZE, 64),
        "model.embedding_norm.weight": (64,),
        f"model.{LAYERS}.{{operator,ffn}}_norm.weight": (64,),
        f"model.layers.{conv_layers}.conv.in_proj.weight": (192, 64),
        f"model.layers.{conv_layers}.conv.conv.weight": (64, 1, conv_width),
        f"model.layers.{conv_layers}.conv.out_proj.weight": (64, 64),
    }


LFM2_TENSORS = lfm("{0,1,3}") | {
    "model.layers.2.self_attn.{q,out}_proj.weight": (64, 64),
    "model.layers.2.self_attn.{k,v}_proj.weight": (32, 64),
    "model.layers.2.self_attn.{q,k}_layernorm.weight": (16,),
}
LFM2_1B = json.loads("""{
  "architectures": ["Lfm2ForCausalLM"], "block_auto_adjust_ff_dim": true, "block_dim": 2048, "block_ff_dim": 12288,
  "block_ffn_dim_multiplier": 1.0, "block_mlp_init_scale": 1.0, "block_multiple_of": 256, "block_norm_eps": 1e-05,
  "block_out_init_scale": 1.0, "block_use_swiglu": true, "block_use_xavier_init": true, "bos_token_id": 1,
  "conv_L_cache": 3, "conv_bias": false, "conv_dim": 2048, "conv_dim_out": 2048, "conv_use_xavier_init": true,
  "eos_token_id": 7, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "hidden_size": 2048, "initializer_range": 0.02,
  "max_position_embeddings": 128000, "model_type": "lfm2", "norm_eps": 1e-05, "num_attention_heads": 32,
  "num_heads": 32, "num_hidden_layers": 16, "num_key_value_heads": 8, "pad_token_id": 0, "rope_theta": 1000000.0,
  "torch_dtype": "bfloat16", "use_cache": true, "use_pos_enc": true, "vocab_size": 65536
}""")


def test_lfm2(tmp_path):
    sizes = without(SIZES, "intermediate_size") | {"block_ff_dim": 200, "full_attn_idxs": [2]}
    shapes = LFM2_TENSORS | feed_forward(f"model.{LAYERS}.feed_forward", 256)
    check(write_published(tmp_path, LFM2_1B, sizes, random_tensors(shapes)))


LFM2_24B = json.loads("""{
  "architectures": ["Lfm2MoeForCausalLM"], "bos_token_id": 124894, "conv_L_cache": 3, "conv_bias": false,
  "dtype": "bfloat16", "eos_token_id": 124900, "hidden_size": 2048, "initializer_range": 0.02,
  "intermediate_size": 11776, "layer_types": ["conv", "conv", "full_attention", "conv"],
  "max_position_embeddings": 131072, "model_type": "lfm2_moe", "moe_intermediate_size": 1536, "norm_eps": 1e-05,
  "norm_topk_prob": true, "num_attention_heads": 32, "num_dense_layers": 2, "num_experts": 64,
  "num_experts_per_tok": 4, "num_hidden_layers": 40, "num_key_value_heads": 8, "pad_token_id": 124893,
  "rope_parameters": {"rope_theta": 10000000.0, "rope_type": "default"}, "routed_scaling_factor": 1.0,
  "tie_word_embeddings": true, "use_cache": true, "use_expert_bias": true, "vocab_size": 128000
}""")


def test_lfm2_moe(tmp_path):
    sizes = SIZES | TOKENS | ROUTER | {"num_experts": 8, "pad_token_id": 0}
    shapes = LFM2_TENSORS | feed_forward("model.layers.{0,1}.feed_forward", 96)
    shapes |= feed_forward(f"model.layers.{{2,3}}.feed_forward.{EXPERTS}", 32)
    shapes |= {"model.layers.{2,3}.feed_forward.gate.weight": (8, 64)}
    bias = random_tensors({"model.layers.{2,3}.feed_forward.expert_bias": (8,)}, torch.float32)
    check(write_published(tmp_path, LFM2_24B, sizes, random_tensors(shapes) | bias))


LFM3_1B = json.loads("""{
  "architectures": ["Lfm3ForCausalLM"],
  "auto_map": {"AutoConfig": "configuration_lfm3.Lfm3Config", "AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"},
  "bos_token_id": 124894, "conv_L_cache": 7, "conv_bias": false, "dtype": "bfloat16", "eos_token_id": 124900,
  "head_dim": 128, "hidden_size": 2048, "intermediate_size": 7680,
  "layer_types": ["conv", "full_attention", "conv", "sliding_attention"], "max_position_embeddings": 262144,
  "model_type": "lfm3", "norm_eps": 1e-05, "num_attention_heads": 16, "num_hidden_layers": 24,
  "num_key_value_heads": 4, "pad_token_id": 124893,
  "rope_parameters": {
    "full_attention": {"partial_rotary_factor": 0.5, "rope_theta": 1000000.0, "rope_type": "default"},
    "sliding_attention": {"rope_theta": 10000, "rope_type": "default"}
  },
  "sliding_window": 256, "tie_word_embeddings": true, "use_cache": true, "use_sandwich_norm": true, "vocab_size": 128000
}""")


def write_lfm3(folder):
    sizes = SIZES | TOKENS | {"head_dim": 32, "sliding_window": 12, "pad_token_id": 0}
    shapes = lfm("{0,2}", 7) | attention("model.layers.{1,3}", 32) | feed_forward(f"model.{LAYERS}.feed_forward", 96)
    shapes |= {
        "model.layers.{1,3}.self_attn.gate_proj.weight": (4, 64),
        "model.layers.{1,3}.self_attn.{q,k}_norm.weight": (32,),
        f"model.{LAYERS}.post_{{operator,ffn}}_norm.weight": (64,),
    }
    return write_published(folder, LFM3_1B, sizes, random_tensors(shapes))


def lfm3_ropes(**rope):
    return {kind: {"rope_theta": own["rope_theta"]} | rope for kind, own in LFM3_1B["rope_parameters"].items()}


HALF = {"partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("spelling", "factor"),
    [
        ({"rope_parameters": lfm3_ropes(rope_type="default", **HALF)}, 1.0),
        ({"rope_parameters": lfm3_ropes(**HALF)}, 1.0),
        ({"rope_parameters": lfm3_ropes(rope_type="default"), **HALF}, 1.0),
        ({"rope_scaling": lfm3_ropes(rope_type="linear", factor=4.0, **HALF)}, 4.0),
    ],
)
def test_lfm3_whose_own_code_means_a_proportional_rope(tmp_path, spelling, factor):
    config = write_lfm3(tmp_path) / "config.json"
    edit_json(config, rope_parameters=lfm3_ropes(rope_type="proportional", factor=factor, **HALF))
    expected = published_logits(tmp_path, PROMPT)
    edit_json(config, **spelling)
    check(tmp_path, expected)


def test_lfm3_without_its_own_code_is_refused_with_an_override_that_works(tmp_path):
    published = LLM(write_lfm3(tmp_path), **EXACT).logits(PROMPT)
    edit_json(tmp_path / "config.json", drop=["auto_map"])
    with pytest.raises(CheckpointError, match="transformers ignores it") as refusal:
        LLM(tmp_path, **EXACT)
    overrides = json.loads(re.search(r"--hf-overrides '(.*)'", str(refusal.value))[1])
    assert torch.equal(LLM(tmp_path, **EXACT, hf_overrides=overrides).logits(PROMPT), published)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn", "factor": 4.0}}}, "only as linear"),
        ({"rope_parameters": {"full_attention": {"factor": 4.0}}}, "only as linear"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "one rope for all layers"),
    ],
)
def test_lfm3_refuses_a_scaling_that_would_differ_from_its_own_codes(tmp_path, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        LLM(write_lfm3(tmp_path), **EXACT, hf_overrides=overrides)


NEMOTRON_3_SUPER = json.loads("""{
  "architectures": ["NemotronHForCausalLM"], "attention_bias": false, "attention_dropout": 0.0,
  "auto_map": {
    "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
    "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"
  },
  "bos_token_id": 1, "chunk_size": 128, "conv_kernel": 4, "dtype": "bfloat16", "eos_token_id": 2, "expand": 2,
  "head_dim": 128, "hidden_dropout": 0.0, "hidden_size": 4096, "hybrid_override_pattern": "ME*E",
  "initializer_range": 0.02, "intermediate_size": 2688, "layer_norm_epsilon": 1e-05, "mamba_head_dim": 64,
  "mamba_hidden_act": "silu", "mamba_num_heads": 128, "mamba_proj_bias": false, "mamba_ssm_cache_dtype": "float32",
  "max_position_embeddings": 262144, "mlp_bias": false, "mlp_hidden_act": "relu2", "model_type": "nemotron_h",
  "moe_intermediate_size": 2688, "moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376,
  "moe_shared_expert_overlap": false, "mtp_hybrid_override_pattern": "*E", "n_group": 1, "n_groups": 8,
  "n_routed_experts": 512, "n_shared_experts": 1, "norm_eps": 1e-05, "norm_topk_prob": true,
  "num_attention_heads": 32, "num_experts_per_tok": 22, "num_hidden_layers": 88, "num_key_value_heads": 2,
  "num_logits_to_keep": 1, "num_nextn_predict_layers": 1, "pad_token_id": 0, "partial_rotary_factor": 1.0,
  "rescale_prenorm_residual": true, "residual_in_fp32": false, "rope_theta": 10000, "routed_scaling_factor": 5.0,
  "sliding_window": null, "ssm_state_size": 128, "tie_word_embeddings": false, "time_step_floor": 0.0001,
  "time_step_limit": [0.0, Infinity], "time_step_max": 0.1, "time_step_min": 0.001, "topk_group": 1,
  "use_bias": false, "use_cache": true, "use_conv_bias": true, "use_mamba_kernels": true, "vocab_size": 131072
}""")
ONLY_SUPER = ("moe_latent_size", "moe_shared_expert_overlap", "mtp_hybrid_override_pattern", "num_nextn_predict_layers")
NEMOTRON_3_NANO = without(NEMOTRON_3_SUPER, *ONLY_SUPER, "time_step_limit")
NEMOTRON_NANO_9B = json.loads("""{
  "architectures": ["NemotronHForCausalLM"], "attention_bias": false, "chunk_size": 128, "conv_kernel": 4,
  "head_dim": 128, "hidden_size": 4480, "hybrid_override_pattern": "M-*-", "intermediate_size": 15680,
  "mamba_head_dim": 80, "mamba_num_groups": 8, "mamba_num_heads": 128, "mamba_proj_bias": false,
  "mamba_state_dim": 128, "max_position_embeddings": 131072, "mlp_bias": false, "model_type": "nemotron_h",
  "n_groups": 8, "num_attention_heads": 40, "num_hidden_layers": 56, "num_key_value_heads": 8, "ssm_state_size": 128,
  "tie_word_embeddings": false, "time_step_limit": [0.0, Infinity], "torch_dtype": "bfloat16", "use_bias": false,
  "use_conv_bias": true, "vocab_size": 131072
}""")


def write_nemotron(folder, config):
    def ungated(prefix, size, width=64):
        return {f"{prefix}.up_proj.weight": (size, width), f"{prefix}.down_proj.weight": (width, size)}

    sizes = SIZES | {"head_dim": 32, "mamba_num_heads": 16, "mamba_head_dim": 8, "ssm_state_size": 4}
    shapes = HEAD | {
        "backbone.embeddings.weight": (VOCAB_SIZE, 64),
        "backbone.norm_f.weight": (64,),
        f"backbone.{LAYERS}.norm.weight": (64,),
        "backbone.layers.0.mixer.in_proj.weight": (128 + 192 + 16, 64),
        "backbone.layers.0.mixer.conv1d.weight": (192, 1, 4),
        "backbone.layers.0.mixer.conv1d.bias": (192,),
        "backbone.layers.0.mixer.{A_log,D,dt_bias}": (16,),
        "backbone.layers.0.mixer.norm.weight": (128,),
        "backbone.layers.0.mixer.out_proj.weight": (64, 128),
    }
    shapes |= {name.replace("self_attn", "mixer"): shape for name, shape in attention("backbone.layers.2", 32).items()}
    mixers, width = "backbone.layers.{1,3}.mixer", 32 if "moe_latent_size" in config else 64
    if "n_routed_experts" in config:
        sizes |= ROUTER | {"n_routed_experts": 8, "moe_shared_expert_intermediate_size": 96}
        shapes |= ungated(f"{mixers}.{EXPERTS}", 32, width) | ungated(f"{mixers}.shared_experts", 96)
        shapes |= {f"{mixers}.gate.weight": (8, 64), f"{mixers}.gate.e_score_correction_bias": (8,)}
    else:
        shapes |= ungated(mixers, 96)
    if "moe_latent_size" in config:
        sizes["moe_latent_size"] = 32
        shapes |= {f"{mixers}.fc1_latent_proj.weight": (32, 64), f"{mixers}.fc2_latent_proj.weight": (64, 32)}
        shapes["mtp.layers.0.eh_proj.weight"] = (64, 128)
    return write_published(folder, config, sizes, random_tensors(shapes))


@pytest.mark.parametrize("config", [NEMOTRON_NANO_9B, NEMOTRON_3_NANO, NEMOTRON_3_SUPER], ids=["9B", "Nano", "Super"])
def test_nemotron_h(tmp_path, config):
    check(write_nemotron(tmp_path, config))


def test_nemotron_h_with_a_list_of_layers_and_scales_for_the_cache(tmp_path):
    expected = published_logits(write_nemotron(tmp_path, NEMOTRON_3_NANO), PROMPT)
    dropped = ["hybrid_override_pattern", "num_hidden_layers"]
    edit_json(tmp_path / "config.json", dropped, layers_block_type=["mamba", "moe", "attention", "moe"])
    edit_tensors(tmp_path, lambda tensors: tensors.update({"backbone.layers.2.mixer.k_proj.k_scale": torch.ones(())}))
    check(tmp_path, expected)


@pytest.mark.long
def test_a_quantized_nemotron_keeps_its_names_and_its_infinity(tmp_path):
    run(
        source := write_nemotron(tmp_path / "source", NEMOTRON_3_SUPER),
        out := tmp_path / "out",
        method="rtn",
        samples=1,
    )
    assert json.loads((out / "config.json").read_text())["time_step_limit"] == [0, math.inf]
    before, after = tensors_of(source), tensors_of(out)
    assert all(name in after or f"{name}_packed" in after for name in before)
    check(out, unpacked(out, tmp_path / "plain")(torch.tensor([PROMPT])).logits[0].detach())


DEEPSEEK_V3 = json.loads("""{
  "architectures": ["DeepseekV3ForCausalLM"], "attention_bias": false, "attention_dropout": 0.0,
  "auto_map": {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"
  },
  "bos_token_id": 0, "eos_token_id": 1, "ep_size": 1, "first_k_dense_replace": 3, "hidden_act": "silu",
  "hidden_size": 7168, "initializer_range": 0.02, "intermediate_size": 18432, "kv_lora_rank": 512,
  "max_position_embeddings": 163840, "model_type": "deepseek_v3", "moe_intermediate_size": 2048, "moe_layer_freq": 1,
  "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": true, "num_attention_heads": 128,
  "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_key_value_heads": 128, "num_nextn_predict_layers": 1,
  "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06,
  "rope_scaling": {
    "beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096, "type": "yarn"
  },
  "rope_theta": 10000, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "tie_word_embeddings": false,
  "topk_group": 4, "topk_method": "noaux_tc", "torch_dtype": "bfloat16", "use_cache": true, "v_head_dim": 128,
  "vocab_size": 129280
}""")
BLOCK_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
GLM_FLASH = json.loads("""{
  "architectures": ["Glm4MoeLiteForCausalLM"], "attention_bias": false, "pad_token_id": 154820,
  "eos_token_id": [154820, 154827, 154829], "hidden_act": "silu", "hidden_size": 2048, "intermediate_size": 10240,
  "max_position_embeddings": 202752, "model_type": "glm4_moe_lite", "moe_intermediate_size": 1536,
  "topk_method": "noaux_tc", "norm_topk_prob": true, "num_attention_heads": 20, "n_group": 1, "topk_group": 1,
  "n_routed_experts": 64, "n_shared_experts": 1, "routed_scaling_factor": 1.8, "num_experts_per_tok": 4,
  "first_k_dense_replace": 1, "num_hidden_layers": 47, "num_key_value_heads": 20, "num_nextn_predict_layers": 1,
  "partial_rotary_factor": 1.0, "rms_norm_eps": 1e-05, "rope_scaling": null, "rope_theta": 1000000,
  "tie_word_embeddings": false, "dtype": "bfloat16", "q_lora_rank": 768, "kv_lora_rank": 512,
  "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "vocab_size": 154880
}""")
PREDICTION_LAYER = {
    "model.layers.4.{enorm,hnorm,input_layernorm,shared_head.norm}.weight": (64,),
    "model.layers.4.eh_proj.weight": (64, 128),
    "model.layers.4.{embed_tokens,shared_head.head}.weight": (VOCAB_SIZE, 64),
    **mlp(f"model.layers.4.mlp.{EXPERTS}", 32),
}


def write_mla(folder, config, dense, sparse, **sizes):
    """With two heads of the published size."""
    key_dim, value_dim, layer = config["qk_nope_head_dim"], config["v_head_dim"], f"model.{LAYERS}.self_attn"
    sizes |= SIZES | ROUTER | {"num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 8}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 256}
    shapes = embedding_and_norms("model") | HEAD | mlp(f"model.layers.{dense}.mlp")
    shapes |= mlp(f"model.layers.{sparse}.mlp.{EXPERTS}", 32) | mlp(f"model.layers.{sparse}.mlp.shared_experts", 32)
    shapes |= {
        f"model.layers.{sparse}.mlp.gate.weight": (8, 64),
        f"model.layers.{sparse}.mlp.gate.e_score_correction_bias": (8,),
        f"{layer}.q_a_proj.weight": (32, 64),
        f"{layer}.q_a_layernorm.weight": (32,),
        f"{layer}.q_b_proj.weight": (2 * (key_dim + 64), 32),
        f"{layer}.kv_a_proj_with_mqa.weight": (256 + 64, 64),
        f"{layer}.kv_a_layernorm.weight": (256,),
        f"{layer}.kv_b_proj.weight": (2 * (key_dim + value_dim), 256),
        f"{layer}.o_proj.weight": (64, 2 * value_dim),
    }
    return write_published(folder, config, sizes, random_tensors(shapes))


def write_glm(folder):
    return write_mla(folder, GLM_FLASH, "0", "{1,2,3}", pad_token_id=0, eos_token_id=[1])


def write_deepseek(folder):
    return write_mla(folder, DEEPSEEK_V3, "{0,1,2}", "3", n_group=4, topk_group=2)


def add_prediction_layer(tensors):
    tensors |= random_tensors(PREDICTION_LAYER)


def to_block_fp8(tensors):
    for name in [name for name in tensors if "_proj" in name]:
        height, width = tensors[name].shape
        blocks = torch.nn.functional.pad(tensors[name].float(), (0, -width % 128, 0, -height % 128))
        scales = blocks.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).abs().amax((1, 3)) / 448
        tensors[name] = (tensors[name] / per_weight(scales, height, width)).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales


def from_block_fp8(tensors):
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        tensors[name] = tensors[name].float() * per_weight(tensors.pop(f"{name}_scale_inv"), *tensors[name].shape)


def per_weight(scales, height, width):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:height, :width]


@pytest.mark.parametrize("write", [pytest.param(write_deepseek, marks=pytest.mark.long), write_glm])
def test_mla_in_block_fp8_is_exact_and_its_prediction_layer_is_passed_over(tmp_path, write):
    edit_tensors(write(tmp_path), to_block_fp8)
    edit_tensors(tmp_path, from_block_fp8)
    expected = published_logits(tmp_path, PROMPT)
    edit_tensors(tmp_path, add_prediction_layer)
    check(tmp_path, expected)
    edit_tensors(write(tmp_path), add_prediction_layer)
    edit_tensors(tmp_path, to_block_fp8)
    edit_json(tmp_path / "config.json", quantization_config=BLOCK_FP8 | {"scale_fmt": "ue8m0"})
    check(tmp_path, expected)


def test_an_ordinary_layer_is_not_taken_for_the_prediction_layer(tmp_path):
    edit_json(write_glm(tmp_path) / "config.json", num_hidden_layers=3)
    with pytest.raises(CheckpointError, match=r"model\.layers\.3\..* is no part of the model"):
        LLM(tmp_path, **EXACT)


@pytest.mark.long
def test_a_quantized_glm_keeps_its_prediction_layer_and_lists_it_as_unquantized(tmp_path):
    edit_tensors(source := write_glm(tmp_path / "source"), add_prediction_layer)
    run(source, out := tmp_path / "out", method="rtn", samples=1)
    config, before, after = json.loads((out / "config.json").read_text()), tensors_of(source), tensors_of(out)
    assert config["num_nextn_predict_layers"] == 1
    kept = [name for name in before if ".layers.4." in name]
    assert kept and all(torch.equal(after[name], before[name]) for name in kept)
    patterns = [rule[3:] for rule in config["quantization_config"]["ignore"] if rule.startswith("re:")]
    for layer, is_ignored in ((4, True), (3, False)):
        assert any(re.match(rule, f"model.layers.{layer}.self_attn.o_proj") for rule in patterns) == is_ignored
    got = LLM(out, **EXACT).logits(PROMPT)
    edit_tensors(out, lambda tensors: [tensors.pop(name) for name in kept])  # transformers knows it by its number
    assert relative_error(got, unpacked(out, tmp_path / "plain")(torch.tensor([PROMPT])).logits[0].detach()) < 1e-4
