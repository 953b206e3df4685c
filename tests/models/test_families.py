import pytest
import torch
import transformers

from nybble import LLM, CheckpointError, OptionError, RequestError, SamplingParams
from tests.models.configs import CONFIGS, GEMMA3, GEMMA4, KINDS, QWEN35, QWEN35_MOE, SECTIONS, VARIANTS, write_family
from tests.tiny import (
    EOS,
    EXACT,
    QWEN_TOWER,
    VOCAB_SIZE,
    edit_json,
    edit_tensors,
    oracle_greedy,
    oracle_logits,
    random_tokens,
    randomize,
    relative_error,
    tokens_of,
    write_tokenizer,
)

CPU = {"backend": "cpu", "threads": 1}
ONLY_IN_CI = ("lfm2-moe", "lfm3", "nemotron-h", "deepseek-v3")
SERVED = [pytest.param(name, marks=pytest.mark.long if name in ONLY_IN_CI else ()) for name in CONFIGS]
SLOWER = sorted(set(CONFIGS) - {"qwen3.5-moe"})
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, name):
            return self.setdefault(name, write_family(tmp_path_factory.mktemp("family"), name))

    return Folders()


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_logits_match_transformers(folders, name):
    prompt = random_tokens(70)
    expected = oracle_logits(folders[name], prompt)
    for backend in ("reference", "cpu"):
        llm = LLM(folders[name], **EXACT | {"backend": backend}, max_num_batched_tokens=23, block_size=8)
        assert relative_error(llm.logits(prompt), expected) < 1e-4


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "opt-350m", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOWER)]
)
def test_triton_matches_transformers_on_a_prompt_and_a_decode(folders, name):
    pytest.importorskip("triton")
    prompt, options = random_tokens(21), {"dtype": "float16", "kv_cache_dtype": "float16", "max_num_batched_tokens": 20}
    llm = LLM(folders[name], backend="triton", num_blocks=4, **options)
    assert relative_error(llm.logits(prompt), oracle_logits(folders[name], prompt)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "gemma4"])
def test_triton_replays_padded_steps_as_it_runs_them(folders, name):
    pytest.importorskip("triton")
    prompts, params = [[5, 6], [7], [8, 9, 10]], SamplingParams(seed=0, n=2, max_tokens=5, ignore_eos=True, logprobs=0)
    eager, replaying = (
        LLM(folders[name], backend="triton", num_blocks=8, enforce_eager=each) for each in (True, False)
    )
    assert replaying.generate(prompts, params) == eager.generate(prompts, params)
    assert replaying.stats()["num_replayed_steps"]


@pytest.mark.parametrize("name", CONFIGS)
def test_converting_on_load(folders, name):
    """By the median token, since rounding may send a few to other experts."""
    expected = oracle_logits(folders[name], prompt := random_tokens(30))
    for quantization, most_error in [("int8", 0.04), ("int4", 0.6)]:
        logits = LLM(folders[name], **EXACT, quantization=quantization).logits(prompt)
        assert 0 < ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < most_error


@pytest.mark.parametrize("name", SERVED)
def test_an_answer_is_the_same_alone_batched_chunked_preempted_and_on_a_prefix_hit(folders, name):
    prompts = [random_tokens(30) + random_tokens(3 + 5 * seed, seed) for seed in range(1, 5)]
    params = [SamplingParams(seed=0, n=1 + seed % 2, max_tokens=40, ignore_eos=True, logprobs=0) for seed in range(4)]
    plain = LLM(folders[name], **CPU, enable_prefix_caching=False, enforce_eager=True)
    expected = [plain.generate(*each)[0].outputs for each in zip(prompts, params, strict=True)]
    for mode in ("swap", "recompute"):
        tight = {"block_size": 4, "num_blocks": 16 if name == "mixtral" else 48, "max_num_batched_tokens": 13}
        llm = LLM(folders[name], **CPU, **tight, preemption_mode=mode, async_scheduling=mode == "swap")
        assert [each.outputs for each in llm.generate(prompts, params)] == expected
        stats = llm.stats()
        assert stats["num_preemptions"] and bool(stats["num_swapped_blocks"]) == (mode == "swap")
        assert not any(each["num_used_blocks"] for each in stats["cache_groups"]) and not stats["num_used_states"]
    llm = LLM(folders[name], **CPU)
    first, again = (llm.generate(prompts[3], params[3])[0] for _ in range(2))
    assert first.outputs == again.outputs == expected[3] and again.num_cached_tokens == 48


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
def test_beams_equal_transformers(folders, name):
    [expected] = oracle_greedy(folders[name], [prompt := random_tokens(20)], 16, num_beams=3, eos_token_id=EOS)
    beams = SamplingParams(use_beam_search=True, best_of=3, max_tokens=16)
    assert tokens_of(LLM(folders[name], **EXACT, block_size=4).generate(prompt, beams)) == [expected]


def test_drafts_work_across_cache_groups(folders):
    prompt, llm = random_tokens(30), LLM(folders["gemma3"], **CPU, speculative_model=folders["mixtral"])
    assert [each["window"] for each in llm.stats()["cache_groups"]] == [None, 20, 12]
    assert llm.generate(prompt, GREEDY) == LLM(folders["gemma3"], **CPU).generate(prompt, GREEDY)
    assert llm.stats()["num_draft_tokens"]


def test_a_window_layers_blocks_stay_bounded(folders):
    engine, used = LLM(folders["gemma3"], **CPU, block_size=4)._engine, []
    engine.add_request(0, [5], SamplingParams(max_tokens=200, ignore_eos=True))
    while engine.has_work:
        used.append([each["num_used_blocks"] for each in engine.stats()["cache_groups"]])
        engine.step()
    assert [max(each) for each in zip(*used, strict=True)] == [50, 4]


def test_windows_leave_memory_for_a_longer_context(tmp_path):
    kinds = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    folder, token_bytes = write_family(tmp_path, "gemma3", **kinds, max_position_embeddings=9000), 2 * 2 * (24 + 4)
    stats = LLM(folder, **CPU, kv_cache_dtype="fp8", kv_cache_memory=6000 * token_bytes).stats()
    assert 4000 < stats["max_model_len"] < 6000 and stats["kv_cache_bytes"] <= 6000 * token_bytes  # one pool: 1,000


def test_snapshots_serve_the_next_turn_and_a_shared_system_prompt(folders):
    def cached(prompt):
        [result], [cold] = (each.generate(prompt, long) for each in (llm, plain))
        assert result.outputs == cold.outputs
        return result.num_cached_tokens, result.outputs[0].token_ids

    llm, plain = (LLM(folders["qwen3.5"], **CPU, enable_prefix_caching=each) for each in (True, False))
    long, system, question = (
        SamplingParams(seed=0, max_tokens=40, ignore_eos=True),
        random_tokens(40),
        random_tokens(42, 1),
    )
    _, answer = cached(system + question)
    assert cached(system + question + answer + [7, 8])[0] == 112
    assert cached(system + question[:-4] + random_tokens(30, 2))[0] == 64  # as when a template drops <think>
    assert [cached(system + random_tokens(40, seed))[0] for seed in (3, 4)] == [0, 32]


def test_the_default_batch_gives_way_to_the_states(folders):
    stats = (llm := LLM(folders["qwen3.5"], **CPU, kv_cache_memory=200_000)).stats()
    assert 2 < stats["num_states"] < 64 and stats["kv_cache_bytes"] <= 200_000
    assert len(llm.generate([[5, seed] for seed in range(20)], GREEDY)) == 20
    with pytest.raises(OptionError, match="recurrent states"):
        LLM(folders["qwen3.5"], **CPU, kv_cache_memory=200_000, max_num_seqs=64)


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": 9}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
TOWERS = {
    "gemma3": (GEMMA3, TOWER | {"image_size": 28, "patch_size": 14}),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2}),
    "qwen3_5": (QWEN35, QWEN_TOWER),
    "qwen3_5_moe": (QWEN35_MOE, QWEN_TOWER),
    "qwen2_vl": (SECTIONS, {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 64}),
    "qwen2_5_vl": (SECTIONS, QWEN_TOWER),
    "qwen3_vl": (SECTIONS | {"head_dim": 16}, QWEN_TOWER),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
    "idefics3": ({"model_type": "llama"}, TOWER),
    "smolvlm": ({"model_type": "llama"}, TOWER),
    "llava": ({"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
}


@pytest.mark.parametrize("family", TOWERS)
def test_a_checkpoint_with_a_vision_tower_runs_its_text_model(tmp_path, family):
    text, vision = TOWERS[family]
    config = transformers.AutoConfig.for_model(family, text_config=SIZES | text, vision_config=vision)
    randomize(model := transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    write_tokenizer(tmp_path)
    llm, prompt = LLM(tmp_path, **EXACT), random_tokens(30)
    with torch.no_grad():
        assert relative_error(llm.logits(prompt), model(torch.tensor([prompt])).logits[0]) < 1e-4
    assert 9 in llm._engine.info.end_token_ids
    with pytest.raises(RequestError, match=r"only text, not an image"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gemma3", {"rope_theta": 5000.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}),
        ("gpt-oss", {"rope_theta": 150000, "experts_per_token": 2, "initial_context_length": 4096}),
        ("gemma4", {"global_head_dim": 48, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}),
    ],
)
def test_configs_as_the_published_ones_spell_them(tmp_path, name, spelling):
    expected = oracle_logits(folder := write_family(tmp_path, name), prompt := random_tokens(40))
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    scaling = {"gemma3": {"rope_type": "linear", "factor": 8.0}, "gpt-oss": yarn}.get(name)
    dropped = ["rope_parameters", "layer_types", "_sliding_window_pattern"] if scaling else ["per_layer_config"]
    edit_json(folder / "config.json", dropped, **spelling, **{"rope_scaling": scaling} if scaling else {})
    assert relative_error(LLM(folder, **EXACT).logits(prompt), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "stray"),
    [
        ("gpt2", {"head_dim": 8, "hidden_act": "silu", "add_cross_attention": True}),
        ("opt", {"head_dim": 8, "hidden_act": "silu"}),
        ("gemma3", {"rope_parameters": dict.fromkeys(KINDS, YARN)}),
        ("mixtral", {"layer_types": KINDS}),
        ("qwen3-moe-window", {"layer_types": KINDS}),
    ],
)
def test_settings_that_change_nothing_in_transformers_change_nothing_here(tmp_path, name, stray):
    expected = oracle_logits(write_family(tmp_path, name, **stray), prompt := random_tokens(24))
    assert relative_error(LLM(tmp_path, **EXACT).logits(prompt), expected) < 1e-4


def test_gpt2_as_it_was_published(tmp_path):
    def old_names(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()

    expected = oracle_logits(folder := write_family(tmp_path, "gpt2"), prompt := random_tokens(20))
    edit_tensors(folder, old_names)
    assert relative_error(LLM(folder, **EXACT).logits(prompt), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "9 of 4 experts"),
        ("mixtral", {"num_local_experts": 3}, "gate.weight"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ("gpt2", {"activation_function": "mish"}, "mish"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, name, change, message):
    edit_json(write_family(tmp_path, name) / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path, model_impl="native" if message == "mish" else "auto", **EXACT)  # transformers' modules run that


@pytest.mark.slow
def test_the_real_gpt2():
    name = "openai-community/gpt2"
    llm = LLM(name, **EXACT | CPU)
    prompt = llm.get_tokenizer().encode("The PagedAttention paper measured its gains on OPT, and not on")
    assert relative_error(llm.logits(prompt), oracle_logits(name, prompt)) < 1e-4
    assert tokens_of(llm.generate(prompt, GREEDY)) == oracle_greedy(name, [prompt], 8)
