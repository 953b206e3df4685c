"""`--kv-cache-dtype int4` through whole models. The op tests check its codes."""

import pytest
import torch
import transformers

from nybble import LLM, OptionError, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from tests.kernels.test_attention import as_cached, spread
from tests.models.configs import CONFIGS, write_family
from tests.tiny import EXACT, edit_tensors, oracle_logits, random_tokens, write_tiny

INT4 = EXACT | {"kv_cache_dtype": "int4"}
ON_CPU = INT4 | {"backend": "cpu"}
QUICK = ("gemma4", "gpt-oss")


def typical_error(got, expected):
    """Of a token. A code on a rounding boundary, or a router that chooses otherwise, changes a few of them by much."""
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).median())


def attend_to_rounded(module, queries, keys, values, mask, scaling, **_):
    keys = spread(as_cached(spread(keys.double()), "int4", are_keys=True)).float()
    values = as_cached(values.double(), "int4").float()
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
    )
    return attended.transpose(1, 2), None


@pytest.mark.parametrize(
    ("family", "head_dim", "impl"),
    [
        ("llama", 64, "native"),
        ("qwen3", 80, "native"),
        pytest.param("llama", 96, "transformers", marks=pytest.mark.long),
    ],
)
def test_logits_are_those_of_transformers_with_rounded_keys_and_values(tmp_path, family, head_dim, impl):
    folder, prompt = write_tiny(tmp_path, family, head_dim=head_dim, tokenizer=False), random_tokens(40)
    transformers.AttentionInterface.register("rounded", attend_to_rounded)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounded")
    with torch.no_grad():
        expected = model(torch.tensor([prompt]), use_cache=False).logits[0]
    assert typical_error(oracle_logits(folder, prompt), expected) > 0.01
    for options in (INT4, ON_CPU):
        llm = LLM(folder, **options, model_impl=impl, max_num_batched_tokens=13)
        assert typical_error(llm.logits(prompt), expected) < 1e-3


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in CONFIGS]
)
def test_every_family_stays_near_transformers_and_swaps_without_a_change(tmp_path, name):
    folder, prompt = write_family(tmp_path, name), random_tokens(30)
    plain = LLM(folder, **ON_CPU)
    assert 1e-4 < typical_error(plain.logits(prompt), oracle_logits(folder, prompt)) < 0.3
    prompts = [random_tokens(20, seed) for seed in range(3)]
    params = SamplingParams(seed=0, n=2, max_tokens=14, ignore_eos=True, logprobs=0)
    tight = LLM(folder, **ON_CPU, block_size=3, num_blocks=24, preemption_mode="swap")
    expected = [result.outputs for result in plain.generate(prompts, params)]
    assert [result.outputs for result in tight.generate(prompts, params)] == expected
    assert tight.stats()["num_swapped_blocks"]


@pytest.mark.parametrize(("head_dim", "bits"), [(32, 5.5), (64, 5.25), (80, 5.2), (128, 5.125), (512, 5.03125)])
def test_the_plan_and_the_tensors_agree_on_its_size(tmp_path, head_dim, bits):
    folder = write_tiny(tmp_path, head_dim=head_dim, num_hidden_layers=1, tokenizer=False)
    token_bytes = round(2 * 2 * head_dim * bits / 8)
    assert inspect_model(folder, EngineOptions(**ON_CPU))["kv_cache_bytes_per_token"] == token_bytes
    llm = LLM(folder, **ON_CPU, num_blocks=5)
    assert sum(tensor[0].nbytes for tensor in llm._engine._runner.cache.tensors[0]) == 16 * token_bytes


def test_one_large_channel_does_not_drown_a_value(tmp_path):
    """The output projection shrinks to match, so the model is the same. Unrotated, the others would all round to 0."""
    folder, prompt = write_tiny(tmp_path, head_dim=128, num_hidden_layers=1, tokenizer=False), random_tokens(30)

    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"][5::128] *= 40
        tensors["model.layers.0.self_attn.o_proj.weight"][:, 5::128] /= 40

    edit_tensors(folder, enlarge)
    assert typical_error(LLM(folder, **ON_CPU).logits(prompt), oracle_logits(folder, prompt)) < 0.25


def test_a_draft_model_has_the_same_type_and_changes_no_answer(tiny, tmp_path):
    draft = write_tiny(tmp_path, seed=1, head_dim=64, num_hidden_layers=1)
    prompt, params = random_tokens(20), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    llm = LLM(tiny, **ON_CPU, speculative_model=draft, num_speculative_tokens=3)
    assert llm.generate(prompt, params) == LLM(tiny, **ON_CPU).generate(prompt, params)
    assert llm.stats()["num_draft_tokens"]
    assert {tensor.dtype for tensor in llm._engine._runner.cache.tensors[0]} == {torch.int8, torch.bfloat16}


def test_its_blocks_come_back_from_disk(tiny, tmp_path):
    prompt, params = random_tokens(40), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    first, again = (LLM(tiny, **ON_CPU, prefix_cache_dir=tmp_path).generate(prompt, params)[0] for _ in range(2))
    assert again.outputs == first.outputs and again.num_cached_tokens == 32


def test_a_head_that_it_cannot_pack_is_refused_before_loading(tmp_path):
    folder = write_tiny(tmp_path, head_dim=10, tokenizer=False)
    with pytest.raises(OptionError, match=r"--kv-cache-dtype int4 .* have 10\. Use int8 or fp8"):
        inspect_model(folder, EngineOptions(**ON_CPU))


def test_other_engines_names():
    names = {"int4_per_token_head": "int4", "q8_0": "int8", "f16": "float16"}
    assert {name: EngineOptions(kv_cache_dtype=name).kv_cache_dtype for name in names} == names
    for name in ("nvfp4", "turboquant_4bit_nc", "Q4_0"):
        with pytest.warns(UserWarning, match=f"{name.lower()} runs as int4"):
            assert EngineOptions(kv_cache_dtype=name).kv_cache_dtype == "int4"
