import pytest
import torch

from nybble import LLM, CheckpointError, EngineError, SamplingParams
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    mean_kl,
    oracle_logits,
    random_tokens,
    relative_error,
    tokens_of,
    write_tiny,
)

SLIDING = {"use_sliding_window": True, "sliding_window": 12}
FAMILIES = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 12, "head_dim": 24}),
    "qwen2": ("qwen2", {"sliding_window": 12}),
    "qwen2-sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "phi3": ("phi3", {"sliding_window": 20, "partial_rotary_factor": 0.75}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3-sliding": ("smollm3", SLIDING | {"no_rope_layer_interval": 2}),
}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 256, "beta_fast": 8.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(tmp_path, name):
    family, config = FAMILIES[name]
    folder, prompt = write_tiny(tmp_path, family, **config), random_tokens(70)
    for backend in ("reference", "cpu"):
        llm = LLM(folder, **EXACT | {"backend": backend}, max_num_batched_tokens=23, block_size=8)
        assert relative_error(llm.logits(prompt), oracle_logits(folder, prompt)) < 1e-4


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling_in_both_spellings_over_a_long_text(tiny, folder, tmp_path, scaling):
    prompt, old = random_tokens(1000), copy_of(folder, tmp_path / "old")
    new_keys = {"rope_parameters": {"rope_type": scaling, "rope_theta": 500.0, **SCALINGS[scaling]}}
    old_keys = {"rope_theta": 500.0, "rope_scaling": {"type": scaling, **SCALINGS[scaling]}, "torch_dtype": "float32"}
    edit_json(folder / "config.json", max_position_embeddings=1024, **new_keys)
    edit_json(old / "config.json", ["rope_parameters", "dtype", "head_dim"], max_position_embeddings=1024, **old_keys)
    expected = oracle_logits(folder, prompt)
    assert relative_error(oracle_logits(tiny, prompt), expected) > 0.1
    assert all(relative_error(LLM(each, **EXACT).logits(prompt), expected) < 1e-4 for each in (folder, old))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [({"rope_type": "invented"}, "invented"), ({"factor": 2.0}, "no rope_type"), ({"rope_type": "llama3"}, "factor")],
)
def test_an_unusable_scaling_is_refused(folder, scaling, message):
    edit_json(folder / "config.json", ["rope_parameters"], rope_scaling=scaling)
    with pytest.raises(CheckpointError, match=message):
        LLM(folder, **EXACT)


def test_a_scaling_added_in_the_old_spelling_keeps_the_base_of_the_new(folder, tmp_path):
    """Model cards say to add rope_scaling, to files that may now hold rope_parameters."""
    prompt, mixed = random_tokens(200), copy_of(folder, tmp_path / "mixed")
    scaling, base = {"rope_type": "yarn", **SCALINGS["yarn"]}, {"rope_type": "default", "rope_theta": 500.0}
    edit_json(folder / "config.json", rope_parameters=base | scaling)
    edit_json(mixed / "config.json", rope_parameters=base, rope_scaling=scaling)
    assert relative_error(LLM(mixed, **EXACT).logits(prompt), oracle_logits(folder, prompt)) < 1e-4


def test_two_bases_that_disagree_earn_a_warning(folder):
    edit_json(folder / "config.json", rope_theta=500.0)
    with pytest.warns(UserWarning, match=r"rope_theta.* 10000\.0 is used"):
        LLM(folder, **EXACT)


def test_a_window_of_minus_one_is_no_window(tmp_path):
    folder, prompt = write_tiny(tmp_path, "mistral", sliding_window=None), random_tokens(40)
    expected = oracle_logits(folder, prompt)
    edit_json(folder / "config.json", sliding_window=-1)
    assert relative_error(LLM(folder, **EXACT).logits(prompt), expected) < 1e-4


def test_a_list_with_too_few_layers_is_refused(tmp_path):
    edit_json(write_tiny(tmp_path, "smollm3") / "config.json", no_rope_layers=[1])
    with pytest.raises(CheckpointError, match="no_rope_layers"):
        LLM(tmp_path, **EXACT)


def greedy_without_a_cache(folder, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle_logits(folder, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_longrope_switches_for_each_sequence_as_it_grows(tmp_path):
    factors = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
    scaling = {"original_max_position_embeddings": 32, "rope_parameters": {"rope_type": "longrope", **factors}}
    folder, tokens = write_tiny(tmp_path, "phi3", **scaling), random_tokens(60)
    llm = LLM(folder, **EXACT)
    for length in (32, 33):
        assert relative_error(llm.logits(tokens[:length]), oracle_logits(folder, tokens[:length])) < 1e-4
    prompts = [tokens[:17], tokens[:28], tokens]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=9, ignore_eos=True))
    assert tokens_of(results) == [greedy_without_a_cache(folder, prompt, 9) for prompt in prompts]


def test_blocks_behind_the_window_are_released_and_a_prefix_still_hits(tmp_path):
    folder, prompt = write_tiny(tmp_path, "mistral", sliding_window=16), random_tokens(150)
    llm, params = LLM(folder, **EXACT, num_blocks=4), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    first, second = (llm.generate(prompt, params)[0] for _ in range(2))
    assert tokens_of([first, second]) == [greedy_without_a_cache(folder, prompt, 8)] * 2
    assert second.num_cached_tokens == 144


@pytest.mark.parametrize("cache", ["fp8", "int4"])
def test_large_key_biases_do_not_spoil_a_quantized_cache(tmp_path, cache):
    def added_kl():
        exact, llm = oracle_logits(folder, prompt), LLM(folder, **EXACT | {"kv_cache_dtype": cache})
        return mean_kl(exact, llm.logits(prompt))

    def add_biases(tensors):
        for layer in (0, 3):  # in the slowest-turning dimensions, where Qwen2 has them
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][[7, 15, 23]] = torch.tensor([300.0, -450, 600])

    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    folder, prompt = write_tiny(tmp_path, "qwen2", num_hidden_layers=4, **rope), random_tokens(200)
    without = added_kl()
    edit_tensors(folder, add_biases)
    with pytest.warns(UserWarning, match=r"layers \[0, 3\].*16-bit"):
        assert added_kl() < 2 * without
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nybble.engine.startup.MAX_KEY_BIAS_IN_8_BITS", 1e9)
        assert added_kl() > 10 * without


def test_activations_beyond_float16_run_in_bfloat16_and_fail_loudly_in_float16(tmp_path):
    def inflate(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 2**17
        tensors["model.layers.0.mlp.down_proj.weight"] /= 2**17

    folder, prompt = write_tiny(tmp_path, dtype=torch.bfloat16), random_tokens(20)
    edit_tensors(folder, inflate)
    expected = LLM(folder, **EXACT, quantization="int4").logits(prompt)
    for options in ({"dtype": "bfloat16"}, {"backend": "cpu", "dtype": "auto"}):
        assert relative_error(LLM(folder, **EXACT | options, quantization="int4").logits(prompt), expected) < 0.05
    with pytest.raises(EngineError, match="non-finite"):
        LLM(folder, **EXACT | {"dtype": "float16"}, quantization="int4").generate(prompt)
