"""What is particular to short convolutions, Mamba-2 and MLA. The tests of all families cover the rest."""

import json
import re
from functools import cache

import pytest
import torch
import transformers

from nybble import LLM, CheckpointError, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from nybble.engine.startup import describe_target
from nybble.models.layers.mla import HeadsLinear
from nybble.models.link import Dataflow
from nybble.quant.equalize import equalize
from tests.models.configs import MLA_YARN, write_family
from tests.quant.formats.test_readers import PROMPT, write_case
from tests.quant.quantizing import run
from tests.tiny import (
    EOS,
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    oracle_greedy,
    oracle_logits,
    relative_error,
    tokens_of,
)

CPU = {"backend": "cpu", "threads": 1}
LATENT_AND_KEY, NUM_MLA_LAYERS = 64 + 16, 2


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name, **changes: write_family(tmp_path_factory.mktemp("hybrid"), name, **changes))


def median_error(logits, expected):
    """Rounding may send a few tokens to other experts."""
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize(("dtype", "num_heads"), [("fp8", 4), ("int8", 16)])
def test_mlas_cache_takes_the_latents_bytes_however_many_heads_there_are(folders, dtype, num_heads):
    folder = folders("deepseek-v3", num_attention_heads=num_heads, num_key_value_heads=num_heads)
    token_bytes = NUM_MLA_LAYERS * (LATENT_AND_KEY + 2 * 4)  # a byte for each value, and two float32 scales
    options = CPU | {"kv_cache_dtype": dtype, "kv_cache_memory": 1600 * token_bytes}
    llm = LLM(folder, **options)
    [tensors, _] = llm._engine._runner.cache.tensors
    assert sum(tensor[0].nbytes for tensor in tensors) == 16 * token_bytes
    assert (llm.stats()["num_blocks"], llm.stats()["kv_cache_bytes"]) == (100, 1600 * token_bytes)
    assert inspect_model(str(folder), EngineOptions(**options))["kv_cache_bytes_per_token"] == token_bytes
    assert median_error(llm.logits(PROMPT), oracle_logits(folder, PROMPT)) < {"fp8": 0.15, "int8": 0.04}[dtype]


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe-lite"])
def test_mla_takes_no_notice_of_num_key_value_heads(folders, tmp_path, name):
    edit_json(copy_of(folders(name), tmp_path) / "config.json", drop=["num_key_value_heads"])  # the default is larger
    assert relative_error(LLM(tmp_path, **EXACT).logits(PROMPT), oracle_logits(folders(name), PROMPT)) < 1e-4


def test_groups_do_not_matter_if_every_expert_is_chosen(folders):
    folder = folders("deepseek-v3", n_group=2, topk_group=1, num_experts_per_tok=8)
    assert relative_error(LLM(folder, **EXACT).logits(PROMPT), oracle_logits(folder, PROMPT)) < 1e-4


def test_a_convolutions_state_is_only_its_last_inputs(folders):
    stats = LLM(folders("lfm2"), **CPU, num_blocks=4, kv_cache_dtype="float16").stats()
    token_bytes, state_bytes = 2 * 2 * 16 * 2, 4 * 64 * 4
    assert stats["kv_cache_bytes"] == 4 * 16 * token_bytes + stats["num_states"] * state_bytes


@pytest.mark.parametrize("name", ["lfm3", "nemotron-h", "deepseek-v3"])
def test_steps_are_replayed_on_the_cpu(folders, name):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    eager, replaying = (LLM(folders(name), **CPU, quantization="int4", enforce_eager=flag) for flag in (True, False))
    assert replaying.generate(PROMPT, params) == eager.generate(PROMPT, params)
    assert replaying.stats()["num_replayed_steps"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["lfm3", "nemotron-h-dense", "deepseek-v3"])
def test_beams_equal_transformers(folders, name):
    [expected] = oracle_greedy(folders(name), [PROMPT], 12, num_beams=3, eos_token_id=EOS)
    beams = SamplingParams(use_beam_search=True, best_of=3, max_tokens=12)
    assert tokens_of(LLM(folders(name), **EXACT, block_size=4).generate(PROMPT, beams)) == [expected]


@pytest.mark.long
def test_drafts_change_nothing_with_mla(folders):
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    llm = LLM(folders("deepseek-v3"), **CPU, speculative_model=folders("glm4-moe-lite"))
    assert llm.generate(PROMPT, greedy) == LLM(folders("deepseek-v3"), **CPU).generate(PROMPT, greedy)
    assert llm.stats()["num_draft_tokens"]


@pytest.mark.long
def test_quantizing_unties_a_head_of_its_own_in_lfm2s_spelling_too(folders, tmp_path):
    source = copy_of(folders("lfm2", tie_word_embeddings=False), tmp_path / "source")
    edit_json(source / "config.json", tie_embedding=True)
    with pytest.warns(UserWarning, match="The stored head is used"):
        run(source, tmp_path / "out", samples=2, seq_len=32, method="rtn")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert not transformers.Lfm2Config(**config).tie_word_embeddings


def test_a_family_that_the_installed_transformers_lacks_asks_for_an_upgrade(folders, monkeypatch):
    folder = folders("lfm3")
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, "lfm3")
    with pytest.raises(CheckpointError, match="pip install --upgrade transformers"):
        LLM(folder, **EXACT)


@pytest.mark.parametrize(
    "format",
    [
        "awq-gemm",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in (
                "gptq-act-order",
                "packed-asymmetric",
                "w8a8",
                "fp8-tensor",
                "fp8-block",
                "nvfp4",
                "nf4",
                "llm-int8",
            )
        ),
    ],
)
def test_a_quantized_kv_b_proj_is_held_in_at_most_8_bits(folders, tmp_path, format):
    plain = folders("deepseek-v3", first_k_dense_replace=2)
    quantized, twin = write_case(plain, tmp_path, format, skip=lambda name: "kv_b_proj" not in name)
    expected = oracle_logits(twin, PROMPT)
    for backend in ("reference", "cpu"):
        logits = LLM(quantized, **EXACT | {"backend": backend}).logits(PROMPT)
        assert relative_error(logits, expected) < (1e-4 if format == "fp8-tensor" else 0.03)
    pending = describe_target(quantized, EngineOptions(**EXACT))
    heads = pending.model.find(HeadsLinear)
    planned = pending.footprint.bytes_of(heads)
    pending.load()
    assert max(spec.bits for linear in heads for spec in pending.footprint.specs[linear]) == 8
    assert pending.footprint.bytes_of(heads) == pytest.approx(planned, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "layer", "producer", "rows", "power", "consumer"),
    [
        ("lfm2", "model.layers.0.conv", "in_proj", slice(64, 128), 1, "out_proj"),
        ("nemotron-h-dense", "backbone.layers.0.mixer", "norm", slice(None), 1, "out_proj"),
        ("nemotron-h-dense", "backbone.layers.1.mixer", "up_proj", slice(None), 2, "down_proj"),
        ("deepseek-v3", "model.layers.0.self_attn", "q_a_layernorm", slice(None), 1, "q_b_proj"),
        ("glm4-moe-lite", "model.layers.0", "input_layernorm", slice(None), 1, "self_attn.(q|kv_a)_proj.*"),
    ],
)
def test_quantizing_on_load_evens_out_large_columns(folders, tmp_path, name, layer, producer, rows, power, consumer):
    def widen_columns(tensors):
        """The model stays the same, but every eighth column of the consumers is far larger than the rest."""
        made = tensors[f"{layer}.{producer}.weight"][rows]
        factors = torch.ones(len(made)).index_fill(0, torch.arange(0, len(made), 8), 8)
        made.view(len(made), -1).div_(factors[:, None] ** (1 / power))
        for key in filter(re.compile(rf"{layer}.{consumer}.weight").fullmatch, tensors):
            tensors[key] *= factors

    edit_tensors(folder := copy_of(folders(name), tmp_path), widen_columns)
    options = EXACT | {"quantization": "int8"}
    assert median_error(LLM(folder, **options).logits(PROMPT), oracle_logits(folders(name), PROMPT)) < 0.04
    pending = describe_target(folder, EngineOptions(**options))
    equalize(pending.model, Dataflow(pending.model), pending.linears, pending.vectors)
    consumers = [
        own for linear, own in pending.linears.items() if re.fullmatch(f"{layer}.{consumer}", pending.names[linear])
    ]
    sizes = torch.cat([own.read(0).dequantize() for own in consumers]).norm(dim=0)
    assert sizes.max() < 2 * sizes.min()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "'sliding_attention' for layer 1"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of"),
        ("lfm2-moe", {"layer_types": None}, "layer_types"),
        ("nemotron-h", {"n_groups": 5}, "multiple of n_groups"),
        ("nemotron-h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("nemotron-h", {"time_step_limit": [1.0]}, "time_step_limit"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "M?E"}, "not valid for nemotron_h"),
        ("deepseek-v3", {"n_group": 3}, "3 equal groups"),
        ("deepseek-v3", {"topk_group": 1}, "3 of 8 experts, within 1"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"kv_lora_rank": 0}, "kv_lora_rank"),
        ("deepseek-v3", {"v_head_dim": None}, "v_head_dim"),
        ("deepseek-v3", {"rope_parameters": MLA_YARN | {"partial_rotary_factor": 0.5}}, "all of qk_rope_head_dim"),
        ("glm4-moe-lite", {"partial_rotary_factor": 0.5}, "all of qk_rope_head_dim"),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folders, tmp_path, name, change, message):
    edit_json(copy_of(folders(name), tmp_path) / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path, **EXACT)
