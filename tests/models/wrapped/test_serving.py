"""The choice of modules, and what the transformers path shares with the native one."""

import gc
import json
import logging
import weakref

import pytest
import torch

from nybble import LLM, CheckpointError, LoRARequest, OptionError, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from tests.adapters import write_lora
from tests.models.wrapped.sweep import OPTIONS, PROMPTS, compare, logits_of, tiny_config, write_model
from tests.quant.formats.test_readers import error_of, write_case
from tests.quant.quantizing import TEXT, run, tensors_of
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    oracle_logits,
    relative_error,
    tokens_of,
    write_tiny,
    write_tokenizer,
)

PROMPT = PROMPTS[0]
long = pytest.mark.long


def write(folder, model_type, **changes):
    model = write_model(folder, tiny_config(model_type, **{"num_hidden_layers": 2} | changes))
    write_tokenizer(folder)
    return model


def typical_error(got, expected):
    """Of a token. A router that chooses otherwise changes a few of them by much."""
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.fixture(scope="module")
def olmo2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    return folder, write(folder, "olmo2")


def test_start_up_and_stats_say_whose_modules_run(tiny, olmo2, caplog):
    with caplog.at_level(logging.INFO, "nybble"):
        impls = [LLM(folder, **EXACT).stats()["model_impl"] for folder in (tiny, olmo2[0])]
    assert impls == ["native", "transformers"]
    assert "Model: llama, native." in caplog.text and "olmo2, as transformers' modules" in caplog.text
    with pytest.raises(CheckpointError, match=r"Olmo2ForCausalLM.*--model-impl native.*llama"):
        LLM(olmo2[0], **EXACT, model_impl="native")
    with pytest.raises(OptionError, match="--deterministic"):
        LLM(olmo2[0], **EXACT, deterministic=True)


def test_a_variant_that_its_family_refuses_runs_as_transformers_modules(tiny, tmp_path, caplog):
    edit_json(copy_of(tiny, tmp_path) / "config.json", hidden_act="mish")
    with caplog.at_level(logging.INFO, "nybble"):
        llm = LLM(tmp_path, **EXACT)
    assert relative_error(llm.logits(PROMPT), oracle_logits(tmp_path, PROMPT)) < 1e-4
    assert "native family refuses it" in caplog.text and "mish" in caplog.text
    with pytest.raises(CheckpointError, match="mish"):
        LLM(tmp_path, **EXACT, model_impl="native")


def test_a_checkpoints_own_code_never_runs(olmo2, tmp_path):
    folder, marker = copy_of(olmo2[0], tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=own, attn_implementation="someone/kernel")
    assert LLM(folder, **EXACT, trust_remote_code=True).stats()["model_impl"] == "transformers"
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"])
    with pytest.raises(CheckpointError, match=r"OwnForCausalLM.*own code is never run"):
        LLM(folder, **EXACT, trust_remote_code=True)
    assert not marker.exists()


def test_an_invalid_config_is_refused_with_transformers_reason(olmo2, tmp_path):
    edit_json(copy_of(olmo2[0], tmp_path) / "config.json", rms_norm_eps="small")
    with pytest.raises(CheckpointError, match=r"not valid for olmo2.*rms_norm_eps.*small"):
        LLM(tmp_path, **EXACT)


def test_missing_and_stray_tensors_are_refused(olmo2, tmp_path):
    name = "model.layers.1.self_attn.k_norm.weight"
    edit_tensors(copy_of(olmo2[0], tmp_path), lambda tensors: tensors.update({"model.extra": tensors[name].clone()}))
    with pytest.raises(CheckpointError, match=r"model\.extra.*no part of the model"):
        LLM(tmp_path, **EXACT)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(CheckpointError, match=f"lacks the tensor {name}"):
        LLM(tmp_path, **EXACT)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("glm4_moe", {}),
        pytest.param("phi", {"hidden_size": 48, "tie_word_embeddings": True}, marks=long),
        pytest.param("minicpm3", {"v_head_dim": 6, "qk_nope_head_dim": 5}, marks=long),
        pytest.param("youtu", {"v_head_dim": 40}, marks=long),
        pytest.param("llama4_text", {}, marks=long),
        pytest.param("diffllama", {"head_dim": 64}, marks=long),
        # Its router gives a token one expert several times, in place of those that do nothing.
        ("longcat_flash", {"n_routed_experts": 2, "moe_topk": 3}),
    ],
)
def test_the_cpu_replays_its_steps_and_shares_prefixes(tmp_path, model_type, changes):
    model = write(tmp_path, model_type, **changes)
    llm = LLM(tmp_path, **OPTIONS | {"backend": "cpu"})
    compare(llm, model)
    assert llm.stats()["num_replayed_steps"] and llm.stats()["num_cached_tokens"]


@long
@pytest.mark.parametrize("mode", ["swap", "recompute"])
def test_preemption_with_drafts_and_a_window(tmp_path, mode):
    model, options = write(tmp_path, "gemma2"), {"backend": "cpu", "num_blocks": 10, "preemption_mode": mode}
    llm, prompts = (
        LLM(tmp_path, **OPTIONS | options, speculative_model=tmp_path),
        [PROMPT[:5], PROMPT[5:11], PROMPT[11:18]],
    )
    answers = tokens_of(llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == logits_of(model, prompt + answer[:-1])[-20:].argmax(1).tolist()
    assert llm.stats()["num_preemptions"] and llm.stats()["num_draft_tokens"]


@long
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("gpt_neox", ("query_key_value", "dense", "dense_h_to_4h", "lm_head")),
        ("gptj", ("q_proj", "v_proj", "fc_in")),
        ("gemma2", ("q_proj", "up_proj", "embed_tokens", "lm_head")),
        ("deepseek_v2", ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")),
    ],
)
def test_an_adapter(tmp_path, model_type, targets):
    write(tmp_path / "base", model_type, tie_word_embeddings=False)
    tuned, request = (
        write_lora(tmp_path / "lora", tmp_path / "base", 0, targets),
        LoRARequest("a", 1, tmp_path / "lora"),
    )
    tuned.set_attn_implementation("eager")  # which alone has soft caps
    llm = LLM(tmp_path / "base", **OPTIONS | {"backend": "cpu"}, enable_lora=True)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    answer, plain = tokens_of(llm.generate([PROMPT] * 2, params, lora_request=[request, None]))
    assert plain != answer == logits_of(tuned, PROMPT + answer[:-1])[-8:].argmax(1).tolist()


@pytest.mark.parametrize("model_type", ["codegen", "gpt_bigcode"])
def test_the_causal_masks_that_old_checkpoints_hold(tmp_path, model_type):
    model, masks = (
        write(tmp_path, model_type),
        {"bias": torch.ones(1, 1, 8, 8).tril(), "masked_bias": torch.tensor(-1e9)},
    )
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"transformer.h.0.attn.{key}": masks[key] for key in masks}))
    assert relative_error(LLM(tmp_path, **EXACT).logits(PROMPT), logits_of(model, PROMPT)) < 1e-4


def test_a_model_whose_tensors_were_rearranged_is_freed(tmp_path):
    model = write(tmp_path, "hrm_text", prefix_lm=False)
    llm = LLM(tmp_path, **OPTIONS)
    compare(llm, model)
    embedding = weakref.ref(llm._engine.model.model.embed_tokens)
    del llm
    gc.collect()
    assert embedding() is None


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "qwen2_moe", "gpt_neox", "longcat_flash"])
def test_triton_replays_its_steps(tmp_path, model_type):
    model, params = write(tmp_path, model_type), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    llm = LLM(tmp_path, backend="triton", num_blocks=8, kv_cache_dtype="float16", dtype="float16")
    assert typical_error(llm.logits(PROMPT), logits_of(model, PROMPT)) < 0.02
    assert len(llm.generate([[5, 6], [7]], params)) == 2


@pytest.mark.parametrize("model_type", ["olmo2", pytest.param("glm4_moe", marks=long)])
def test_16_bit_activations(tmp_path, model_type):
    model = write(tmp_path, model_type)
    assert typical_error(LLM(tmp_path, **EXACT | {"dtype": "bfloat16"}).logits(PROMPT), logits_of(model, PROMPT)) < 0.05


def test_online_quantization_gives_the_native_familys_layers(tiny):
    native, wrapped = (LLM(tiny, **EXACT, quantization="int4", model_impl=impl) for impl in ("native", "transformers"))
    assert wrapped.stats()["weight_bytes"] == native.stats()["weight_bytes"]
    assert relative_error(wrapped.logits(PROMPT), native.logits(PROMPT)) < 0.02  # only their 8-bit heads differ
    assert relative_error(wrapped.logits(PROMPT), oracle_logits(tiny, PROMPT)) > 0.05


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("olmo2", "gptq-act-order"),
        *(pytest.param("olmo2", name, marks=long) for name in ("awq-gemm", "packed-asymmetric", "fp8-block", "nf4")),
        *(pytest.param("olmoe", name, marks=long) for name in ("gptq-4", "fp8-block", "nvfp4")),
        pytest.param("minimax_m2", "awq-gemm", marks=long),  # transformers renames its block_sparse_moe
    ],
)
def test_a_quantized_checkpoint(tmp_path, model_type, name):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16} if model_type != "olmo2" else {}
    plain = write_tiny(tmp_path / "plain", model_type, num_key_value_heads=4, **experts)
    assert error_of(*write_case(plain, tmp_path / "case", name)) < 1e-4


def test_large_key_biases_get_a_16_bit_cache(tmp_path):
    write(tmp_path, "starcoder2")
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.1.self_attn.k_proj.bias"].fill_(100))
    with pytest.warns(UserWarning, match=r"layers \[1\]"):
        LLM(tmp_path, **EXACT | {"kv_cache_dtype": "fp8"})


def test_inspect_plans_what_loading_takes(olmo2):
    options = EXACT | {"quantization": "int4"}
    facts = inspect_model(str(olmo2[0]), EngineOptions(**options))
    assert (facts["family"], facts["model_impl"]) == ("olmo2", "transformers")
    assert facts["num_weights"] == sum(tensor.numel() for tensor in olmo2[1].parameters() if tensor.ndim == 2)
    assert facts["kv_cache_bytes_per_token"] == 2 * 2 * 2 * 16 * 4
    assert facts["weight_bytes"] == LLM(olmo2[0], **options).stats()["weight_bytes"]


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("gpt_neox", "gptq"),
        *(pytest.param(name, "best", marks=long) for name in ("gemma2", "qwen2_moe")),
        *(pytest.param(name, "rtn", marks=long) for name in ("gptj", "phimoe", "fuyu", "llama4_text")),
        # A tied head with a bias; other modules under lm_head; fewer layers than its config counts.
        *(pytest.param(name, "rtn", marks=long) for name in ("ctrl", "modernbert-decoder", "longcat_flash")),
    ],
)
def test_quantizing_keeps_the_model_and_its_names(tmp_path, model_type, method):
    changes = {"fuyu": {"num_hidden_layers": 4}, "longcat_flash": {"zero_expert_num": 2, "moe_topk": 10}}
    model = write(tmp_path / "base", model_type, **changes.get(model_type, {}))
    report = run(tmp_path / "base", tmp_path / "out", method=method, bits=8, samples=2, seq_len=32)
    assert 0 < typical_error(LLM(tmp_path / "out", **EXACT).logits(PROMPT), logits_of(model, PROMPT)) < 0.06
    assert report.divergence.kl.mean < 0.1
    before, after = ({name.rpartition(".")[0] for name in tensors_of(tmp_path / each)} for each in ("base", "out"))
    assert before == after or model_type == "llama4_text"  # its stacks of experts are written one by one


@long
def test_a_model_that_cannot_go_layer_by_layer_is_still_measured(tmp_path):
    write(tmp_path / "base", "gemma3n_text", num_hidden_layers=4)
    with pytest.raises(CheckpointError, match=r"several residual streams.*--quantization int4"):
        run(tmp_path / "base", tmp_path / "out", method="rtn")
    base, options = str(tmp_path / "base"), EngineOptions(**EXACT, quantization="int8")
    report = evaluate(base, base, TEXT, options, samples=1, seq_len=32)
    assert 0 < report.divergence.kl.mean < 0.05 and "no error per layer" in json.dumps(report.notes)


@long
def test_eval_gives_the_error_of_each_layer(olmo2):
    base, options = str(olmo2[0]), EngineOptions(**EXACT, quantization="int4")
    assert len(evaluate(base, base, TEXT, options, samples=1, seq_len=32).layers) == 2
