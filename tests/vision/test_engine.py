"""Images with each of the engine's features. Gemma 3 attends both ways, and Qwen has three-part positions."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from nybble import LLM, LoRARequest, RequestError, SamplingParams
from nybble.app.hosting.worker import Worker
from nybble.engine.warm_up import every_step
from nybble.models.vision.processing import ImageCache, ImageProcessor
from nybble.models.vision.tower import Tower
from tests.tiny import EOS, EXACT, copy_of, edit_json, edit_tensors, relative_error, tokens_of
from tests.vision.test_families import CHAT, GREEDY, assert_answers
from tests.vision.tiny import oracle, oracle_answer, oracle_inputs, picture, processor, question

BOTH = pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3-vl", marks=pytest.mark.long)])
ALL_LONG = [pytest.param(name, marks=pytest.mark.long) for name in ("gemma3", "qwen3-vl", "qwen3.5")]
LONGER = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
CHATS = [question("See ", picture(seed), " well") for seed in range(3)]


def assert_all_answer(llm, folder, name, chats, params):
    results = llm.chat(chats, params)
    for result, chat in zip(results, chats, strict=True):
        assert_answers(result, oracle_answer(folder, name, chat, params.max_tokens))
    return results


@BOTH
def test_blocks_are_shared_only_by_the_same_image_and_it_is_encoded_once(seeing, name):
    llm = LLM(seeing(name), **EXACT, block_size=4)
    first, other = (llm.chat(chat, GREEDY)[0] for chat in CHATS[:2])
    start = first.prompt_token_ids.index(oracle(seeing(name)).config.image_token_id)
    assert first.prompt_token_ids == other.prompt_token_ids and other.num_cached_tokens == start // 4 * 4
    assert_answers(other, oracle_answer(seeing(name), name, CHATS[1], GREEDY.max_tokens))
    chats = [question("See ", picture(0), " well"), question("Elsewhere ", picture(0))]
    again, elsewhere = assert_all_answer(llm, seeing(name), name, chats, GREEDY)
    assert again.num_cached_tokens == (len(first.prompt_token_ids) - 1) // 4 * 4
    assert elsewhere.num_cached_tokens < start
    assert llm.stats()["num_encoded_images"] == llm._image_prompts.processor.cache.num_misses == 2


@pytest.mark.long
def test_a_prefix_hit_may_end_within_an_image_that_attends_both_ways(seeing):
    folder, chats = seeing("gemma3"), [question(picture(0), text) for text in ("a", "b")]
    llm = LLM(folder, **EXACT, block_size=16)
    prompt = llm.chat(chats[0], GREEDY)[0].prompt_token_ids
    [result] = assert_all_answer(llm, folder, "gemma3", chats[1:], GREEDY)
    assert result.num_cached_tokens == 16 and prompt[15] == prompt[16] == oracle(folder).config.image_token_id


@pytest.mark.parametrize("mode", ["swap", "recompute"])
@pytest.mark.parametrize("name", ALL_LONG)
def test_preemption_and_overlap_do_not_change_the_answers(seeing, name, mode):
    options = {"num_blocks": 25, "block_size": 4, "preemption_mode": mode, "async_scheduling": True}
    llm = LLM(seeing(name), **EXACT | {"backend": "cpu"}, **options, max_num_batched_tokens=24, max_num_seqs=3)
    assert_all_answer(llm, seeing(name), name, CHATS, LONGER)
    stats = llm.stats()
    assert stats["num_preemptions"] and stats["num_overlapped_steps"] and stats["num_replayed_steps"]
    assert bool(stats["num_swapped_blocks"]) == (mode == "swap") and stats["num_encoded_images"] == 3


@pytest.mark.parametrize("name", ALL_LONG)
def test_drafts_do_not_change_the_answers(seeing, name):
    llm = LLM(seeing(name), **EXACT, speculative_model=seeing(name), max_num_batched_tokens=24, max_num_seqs=3)
    assert_all_answer(llm, seeing(name), name, CHATS[:2], LONGER)
    assert llm.stats()["num_draft_tokens"]


@pytest.mark.parametrize("name", ALL_LONG[:2])
def test_beams_fork_after_an_image(seeing, name):
    params = SamplingParams(n=3, use_beam_search=True, temperature=0, max_tokens=6, ignore_eos=True)
    [result] = LLM(seeing(name), **EXACT, block_size=4).chat(CHATS[0], params)
    inputs = oracle_inputs(seeing(name), name, CHATS[0])
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "max_new_tokens": 6,
        "eos_token_id": None,
        "pad_token_id": EOS,
    }
    expected = oracle(seeing(name)).generate(**inputs, **options)[:, -6:].tolist()
    assert [output.token_ids for output in result.outputs] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3-vl"])
def test_padded_steps_on_triton(seeing, name):
    options = {"speculative_model": "ngram", "max_num_batched_tokens": 20, "max_num_seqs": 2, "max_model_len": 64}
    llm = LLM(seeing(name), **EXACT | {"backend": "triton"}, **options)
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0)
    assert_all_answer(llm, seeing(name), name, [question(picture(0))], params)
    assert llm.stats()["num_padded_rows"]
    two_way_steps = [step for label, step in every_step(llm._engine._runner).items() if "two-way" in label]
    assert bool(two_way_steps) == (name == "gemma3")
    with torch.no_grad():
        for step in two_way_steps[-1:]:
            step()


@BOTH
def test_generate_takes_multi_modal_data(seeing, name):
    llm, inputs = LLM(seeing(name), **EXACT), oracle_inputs(seeing(name), name, CHAT)
    tokenizer = processor(seeing(name), name).tokenizer
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    data = {"multi_modal_data": {"image": [picture(0), picture(1, 20, 44), picture(0).convert("RGBA")]}}
    with torch.no_grad():
        expected = oracle(seeing(name))(**inputs).logits[0]
    assert relative_error(llm.logits({"prompt": text, **data}), expected) < 1e-4
    by_ids = llm.generate({"prompt_token_ids": tokenizer.encode(text), **data}, GREEDY)
    assert tokens_of(by_ids) == [oracle_answer(seeing(name), name, CHAT, GREEDY.max_tokens)[1]]
    with pytest.raises(RequestError, match=r"one <.*> for each image: it has 3, and needs 1"):
        llm.generate({"prompt": text, "multi_modal_data": {"image": picture(0)}})
    with pytest.raises(RequestError, match="multi_modal_data must be"):
        llm.generate({"prompt": text, "multi_modal_data": {"video": []}})


def test_the_cache_drops_the_least_recently_used():
    cache = ImageCache(5, len)
    for key in (b"aa", b"bb", b"aa", b"cc", b"aa"):
        cache.get(key, key.upper)
    assert cache.num_misses == 3
    assert cache.get(b"bb", lambda: b"made again") == b"made again"
    assert cache.get(b"bb", bytes) == b"made again" and cache.get(b"aa", bytes) == b""


@pytest.mark.long
def test_a_long_list_of_chats_holds_no_more_pixels_or_outputs_than_the_caches_do(seeing, monkeypatch):
    pixels, outputs, counts = [], [], []
    process, encode = ImageProcessor._process, Tower.encode

    def watched_process(*arguments):
        pixels.append(weakref.ref((made := process(*arguments)).inputs["pixel_values"]))
        return made

    def watched_encode(*arguments):
        counts.append(max(sum(ref() is not None for ref in refs) for refs in (pixels, outputs)))
        outputs.append(weakref.ref(made := encode(*arguments)))
        return made

    monkeypatch.setattr(ImageProcessor, "_process", watched_process)
    monkeypatch.setattr(Tower, "encode", watched_encode)
    monkeypatch.setattr("nybble.models.vision.processing.MAX_CACHED_BYTES", 1)
    monkeypatch.setattr("nybble.engine.vision.MIN_CACHED_TOKENS", 1)
    chats = [question(picture(seed)) for seed in range(4)]
    assert_all_answer(LLM(seeing("gemma3"), **EXACT), seeing("gemma3"), "gemma3", chats, GREEDY)
    assert counts == [1] * 4


def test_the_worker_reports_while_the_tower_runs(seeing):
    llm, reports = LLM(seeing("gemma3"), **EXACT), []
    Worker(llm._engine, SimpleNamespace(send=reports.append), None)
    llm.chat(CHATS[0], GREEDY)
    assert reports[0].updates == [] and reports[0].stats["num_steps"] == 0


@pytest.mark.long
def test_an_adapter_answers_about_an_image_as_the_merged_model_does(seeing, tmp_path):
    base, module = seeing("qwen3-vl"), "model.language_model.layers.0.self_attn.q_proj"
    down, up = torch.randn(4, 64) / 8, torch.randn(64, 4)
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"base_model.model.{module}.lora_{name}.weight": factor for name, factor in (("A", down), ("B", up))}
    save_file(factors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_type="LORA", r=4, lora_alpha=4, target_modules=["q_proj"])
    merged = copy_of(base, tmp_path / "merged")
    edit_tensors(merged, lambda tensors: tensors[f"{module}.weight"].add_(up @ down))
    llm = LLM(base, **EXACT, enable_lora=True)
    results = llm.chat([CHATS[0]] * 2, GREEDY, lora_request=[LoRARequest("a", 1, str(adapter)), None])
    for result, folder in zip(results, (merged, base), strict=True):
        assert_answers(result, oracle_answer(folder, "qwen3-vl", CHATS[0], GREEDY.max_tokens))
