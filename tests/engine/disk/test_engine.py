"""Whole engines, started again and again on one folder. The oracle is transformers, or an engine with no disk."""

import math
import os
import shutil
import threading
from dataclasses import fields

import pytest

from nybble import LLM, LoRARequest, OptionError, SamplingParams
from nybble.engine import kv_cache, sizing
from nybble.engine.disk import identity, store
from nybble.engine.disk.folder import BlockFolder
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.startup import PendingModel
from nybble.kernels.cpu.library import choose_isa
from nybble.kernels.streams import SideStream
from tests.adapters import write_lora
from tests.heads.published import write_eagle3
from tests.heads.test_heads import TAPS
from tests.models.configs import write_family
from tests.models.gguf import converting
from tests.pooling import write_model
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    load_oracle,
    oracle_greedy,
    random_tokens,
    tokens_of,
    write_tiny,
)

CPU = {"backend": "cpu", "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
PROMPT = random_tokens(70)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def answer(llm, prompt=PROMPT, **settings):
    """Its cached tokens, and its tokens with their logprobs."""
    [result] = llm.generate(prompt, GREEDY, **settings)
    return result.num_cached_tokens, result.outputs[0].logprobs


def blocks_in(cache):
    return sorted(path for path in cache.rglob("*.kv") if path.stat().st_size > 100)  # the others are notes


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def first_run(tiny, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return cache, answer(LLM(tiny, **CPU, prefix_cache_dir=cache))[1]


@pytest.fixture
def expected(first_run, cache):
    """Of a first run, whose blocks are in `cache`."""
    copy_of(first_run[0], cache)
    return first_run[1]


def test_after_a_restart_a_prompt_and_its_answer_are_hits_and_give_transformers_tokens(tiny, cache):
    first, params = LLM(tiny, **EXACT, prefix_cache_dir=cache), SamplingParams(temperature=0, max_tokens=20)
    [tokens] = tokens_of(first.generate(PROMPT, params))
    assert first.stats()["num_disk_written_blocks"] == len(blocks_in(cache)) == 5
    second, prompts = LLM(tiny, **EXACT, prefix_cache_dir=cache), [PROMPT + tokens + [7], [*PROMPT[:40], 7]]
    results = second.generate(prompts, params)
    assert tokens_of(results) == oracle_greedy(tiny, prompts, 20)
    assert [result.num_cached_tokens for result in results] == [80, 32]
    stats = second.stats()
    assert (stats["num_disk_cached_tokens"], stats["num_disk_read_blocks"], stats["num_used_blocks"]) == (80, 5, 0)
    assert stats["disk_cache_bytes"] == sum(-(-path.stat().st_size // 4096) * 4096 for path in cache.rglob("*.kv"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"kv_cache_dtype": "int8", "block_size": 1}),
        ("qwen3.5", {"async_scheduling": True}),
        long("qwen3.5", {"speculative_model": "ngram"}),
        long("gemma4", {"kv_cache_dtype": "fp8"}),
        long("qwen3.5", {"kv_cache_dtype": "int4"}),
        long("qwen3.5-no-attention", {}),
        long("lfm3", {"quantization": "int4"}),
        long("nemotron-h", {}),
        long("deepseek-v3", {}),
        long("gemma3", {"model_impl": "transformers"}),
    ],
    ids=str,
)
def test_every_kind_of_layer_comes_back_bit_for_bit(tmp_path, cache, name, options):
    folder, options = write_family(tmp_path / "model", name), CPU | options | {"prefix_cache_dir": cache}
    (_, first), (num_cached, second) = (answer(LLM(folder, **options)) for _ in range(2))
    assert num_cached >= 64
    if "model_impl" in options:  # torch's sums follow the batch
        first, second = ([list(choice) for choice in choices] for choices in (first, second))
    assert second == first


def test_a_draft_models_layers_come_back_and_another_draft_model_misses(tiny, tmp_path, cache):
    options = CPU | {"prefix_cache_dir": cache}
    first, second = (LLM(tiny, **options, speculative_model=tiny) for _ in range(2))
    _, tokens = answer(first)
    assert answer(second) == (64, tokens)
    assert second.stats()["num_accepted_tokens"] >= second.stats()["num_draft_tokens"] > 0
    assert answer(LLM(tiny, **options, speculative_model=write_tiny(tmp_path / "draft", seed=1))) == (0, tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8", "kv_cache_dtype": "float16"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "bfloat16"},
        {"block_size": 8},
        {"backend": "reference"},
        {"hf_overrides": {"rope_theta": 123.0}},
        long({"model_impl": "transformers"}),
    ],
    ids=str,
)
def test_an_option_that_changes_the_values_misses(tiny, cache, expected, options):
    assert answer(LLM(tiny, **CPU | options, prefix_cache_dir=cache))[0] == 0


def test_other_kernels_miss(tiny, cache, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_source_digest", lambda: "of the next release")
        assert answer(LLM(tiny, **CPU, prefix_cache_dir=cache))[0] == 0
    if choose_isa(None) != "portable":
        monkeypatch.setenv("NYBBLE_CPU_ISA", "portable")
        assert answer(LLM(tiny, **CPU, prefix_cache_dir=cache))[0] == 0


def test_the_code_that_decodes_an_image_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("nybble.__file__", str(tmp_path / "__init__.py"))
    before = identity._source_digest.__wrapped__()
    (tmp_path / "app/chat").mkdir(parents=True)
    (tmp_path / "app/chat/images.py").write_text("BACKGROUND = 'black'")
    assert identity._source_digest.__wrapped__() != before


@pytest.mark.long
def test_a_draft_head_counts_by_its_weights(tiny, tmp_path, cache):
    write_eagle3(head := tmp_path / "head", load_oracle(tiny), [0, 1], **{TAPS: [0, 1]})
    options = CPU | {"prefix_cache_dir": cache}
    _, tokens = answer(LLM(tiny, **options, speculative_model=head))
    assert answer(LLM(tiny, **options, speculative_model=copy_of(head, tmp_path / "copy"))) == (64, tokens)
    edit_tensors(head, lambda tensors: tensors["fc.weight"].mul_(2))
    assert answer(LLM(tiny, **options, speculative_model=head)) == (0, tokens)


def test_a_copy_of_the_model_hits_whatever_the_sizes_and_the_scheduling(folder, cache, expected):
    options = {"threads": 2, "num_blocks": 9, "max_num_batched_tokens": 7, "max_model_len": 100, "seed": 3}
    options |= {"speculative_model": "ngram", "async_scheduling": True, "kv_cache_dtype": "float16"}
    assert answer(LLM(folder, **options, prefix_cache_dir=cache, prefix_cache_size="1MB", backend="cpu")) == (
        64,
        expected,
    )


def test_every_option_that_is_left_out_of_the_identity_exists():
    assert {field.name for field in fields(EngineOptions)} > identity.LEFT_OUT


def test_the_weights_are_hashed_once_and_one_changed_value_misses(folder, cache, monkeypatch):
    hashed, file_digest = [], identity._file_digest
    monkeypatch.setattr(identity, "_file_digest", lambda *given: hashed.append(given[0]) or file_digest(*given))
    monkeypatch.setattr(identity, "SETTLED_NS", 0)
    monkeypatch.setattr(identity, "PIECE_BYTES", 100_000)
    assert [answer(LLM(folder, **CPU, prefix_cache_dir=cache))[0] for _ in range(2)] == [0, 64] and len(hashed) == 1
    before = (weights := folder / "model.safetensors").stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(LLM(folder, **CPU, prefix_cache_dir=cache))[0] == 0


def test_a_changed_config_misses(folder, cache, expected):
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert answer(LLM(folder, **CPU, prefix_cache_dir=cache))[0] == 0


def test_weights_that_are_replaced_while_they_load_keep_nothing(folder, cache, monkeypatch, caplog):
    def load_and_replace(self, *given):
        load(self, *given)
        edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].mul_(2))

    load = PendingModel.load
    monkeypatch.setattr(PendingModel, "load", load_and_replace)
    answer(LLM(folder, **CPU, prefix_cache_dir=cache))
    assert not blocks_in(cache) and "changed while it loaded" in caplog.text


def test_a_gguf_file_hits_under_another_name(tiny, tmp_path, cache):
    converting.convert(tiny)[0].write(tmp_path / "a.gguf")
    _, first = answer(LLM(tmp_path / "a.gguf", **CPU, prefix_cache_dir=cache))
    assert answer(LLM(shutil.move(tmp_path / "a.gguf", tmp_path / "b.gguf"), **CPU, prefix_cache_dir=cache)) == (
        64,
        first,
    )


def test_salts_and_adapters_keep_their_blocks_apart(tiny, tmp_path, cache):
    write_lora(tmp_path / "lora", tiny)
    adapter = LoRARequest("a", 1, tmp_path / "lora")
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"lora_request": adapter}]
    first, second = (LLM(tiny, **CPU, enable_lora=True, prefix_cache_dir=cache) for _ in range(2))
    answers = [answer(first, **kind) for kind in kinds]
    assert [num_cached for num_cached, _ in answers] == [0] * 4
    assert [answer(second, **kind) for kind in kinds] == [(64, tokens) for _, tokens in answers]
    write_lora(tmp_path / "lora", tiny, seed=1)
    assert answer(second, lora_request=adapter)[0] == 0


DAMAGES = {
    "a bit": lambda data, _: data[:999] + bytes([data[999] ^ 64]) + data[1000:],
    "cut short": lambda data, _: data[:999],
    "too long": lambda data, _: data + b"\n",
    "zeros after a power cut": lambda data, _: data[:999].ljust(len(data), b"\0"),
    "another block": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damaged_files_are_a_miss_and_are_replaced(tiny, cache, expected, damage):
    contents = [path.read_bytes() for path in blocks_in(cache)]
    for index, path in enumerate(blocks_in(cache)):
        path.write_bytes(damage(contents[index], contents[index - 1]))
    llm = LLM(tiny, **CPU, prefix_cache_dir=cache)
    assert answer(llm) == (0, expected)
    llm._engine.clear()
    assert answer(llm) == (64, expected)


def test_a_hit_in_memory_replaces_files_that_were_cut_short(tiny, cache):
    llm = LLM(tiny, **CPU, prefix_cache_dir=cache)
    _, tokens = answer(llm)
    for path in blocks_in(cache):
        os.truncate(path, 999)
    answer(llm)
    assert answer(LLM(tiny, **CPU, prefix_cache_dir=cache)) == (64, tokens)


def test_a_prompt_that_is_larger_than_the_limit_keeps_its_start_until_another_comes(tiny, cache):
    llm = LLM(tiny, **CPU, prefix_cache_dir=cache, prefix_cache_size=3 * 8192)

    def num_cached(prompt):
        llm._engine.clear()
        return answer(llm, prompt)[0]

    assert [num_cached(prompt) for prompt in (PROMPT, PROMPT, PROMPT[::-1], PROMPT[::-1], PROMPT)] == [0, 48, 0, 48, 0]
    assert sum(path.stat().st_size for path in cache.rglob("*.kv")) <= 3 * 8192


class LateStream(SideStream):
    """As on a GPU, but its work is done only when somebody waits for it."""

    queue = ()

    def run(self, work):
        self.queue = (*self.queue, work)
        return lambda: None if work in self.queue else 1.0

    @property
    def is_idle(self):
        return not self.queue

    def finish(self):
        queue, self.queue = self.queue, ()
        for work in queue:
            work()

    join = finish


@pytest.mark.parametrize("name", ["gemma3", long("qwen3.5")])
def test_with_late_copies_overlap_and_preemption_no_answer_changes(tmp_path, cache, monkeypatch, name):
    folder, prompts = write_family(tmp_path / "model", name), [random_tokens(30 + seed, seed % 3) for seed in range(6)]
    expected = [result.outputs[0].logprobs for result in LLM(folder, **CPU).generate(prompts, GREEDY)]
    monkeypatch.setattr(kv_cache, "SideStream", LateStream)
    monkeypatch.setattr(sizing, "MAX_STAGED_BLOCKS", 3)
    options = {"block_size": 4, "num_blocks": 20, "async_scheduling": True, "max_num_batched_tokens": 16}
    for _ in range(2):
        llm = LLM(folder, **CPU, **options, prefix_cache_dir=cache)
        assert [result.outputs[0].logprobs for result in llm.generate(prompts, GREEDY)] == expected
    assert llm.stats()["num_disk_cached_tokens"] > 0


@pytest.mark.parametrize(("overlaps", "max_tokens"), [(False, 9), (True, 9), (True, 1)])
def test_a_passing_fault_that_gives_nan_does_not_outlive_the_engine(tiny, cache, first_run, overlaps, max_tokens):
    llm = LLM(tiny, **CPU, prefix_cache_dir=cache, async_scheduling=overlaps, max_num_batched_tokens=32)
    engine = llm._engine
    engine.add_request(0, PROMPT, SamplingParams(max_tokens=max_tokens))
    engine.step()
    engine._runner.cache.tensors[0][0][1] = math.nan
    errors = []
    while engine.has_work:
        errors += [update.error for update in engine.step()]
    assert len(errors) == 1 and "non-finite" in str(errors[0])
    assert answer(LLM(tiny, **CPU, prefix_cache_dir=cache)) == (0, first_run[1])


def test_a_disk_that_hangs_does_not_hold_up_the_prompt_after_ctrl_c(tiny, cache, expected, monkeypatch):
    def hanging_read(folder, file):
        assert is_back.wait(60)
        return read(folder, file)

    llm, is_back, read = LLM(tiny, **CPU, prefix_cache_dir=cache), threading.Event(), BlockFolder.read
    engine = llm._engine
    monkeypatch.setattr(BlockFolder, "read", hanging_read)
    engine.add_request(0, PROMPT, GREEDY)
    while not engine.stats()["num_running"]:
        engine.step()
    engine.clear()
    with monkeypatch.context() as patch:
        patch.setattr(store, "PATIENCE_S", 0)
        assert answer(llm) == (0, expected) and engine._disk.is_stalled
    is_back.set()
    engine._disk.wait(60)
    engine.clear()
    assert answer(llm) == (64, expected)


@pytest.mark.parametrize("name", ["gemma3", long("qwen3.5")])
def test_the_memory_plan_counts_the_buffers(tmp_path, cache, name):
    folder = write_family(tmp_path / "model", name)
    without, engine = (LLM(folder, **CPU, num_blocks=9, prefix_cache_dir=given)._engine for given in (None, cache))
    allocated = sum(len(buffer) for buffers in engine._disk._buffers for buffer in buffers)
    assert engine.memory.device_bytes - without.memory.device_bytes == allocated > 0


def test_neither_the_warm_up_nor_logits_are_kept(tiny, cache):
    engine = Engine(tiny, EngineOptions(**CPU, prefix_cache_dir=cache))
    engine.warm_up()
    engine.logits(PROMPT)
    assert not blocks_in(cache)


def test_without_a_folder_or_with_a_size_of_0_nothing_is_written(tiny, cache):
    llm = LLM(tiny, **CPU, prefix_cache_dir=cache, prefix_cache_size=0)
    answer(llm)
    assert not cache.exists() and not EngineOptions(prefix_cache_dir="").has_disk_cache


def test_a_pooling_model_says_that_it_keeps_nothing(tmp_path, cache, caplog):
    caplog.set_level("INFO", "nybble")
    llm = LLM(write_model(tmp_path / "model"), **CPU, prefix_cache_dir=cache)
    assert llm.embed("text " * 9) and not cache.exists() and "keeps nothing in --prefix-cache-dir" in caplog.text


@pytest.mark.parametrize(
    ("size", "num_bytes"),
    [("1TB", 10**12), ("0.5 tib", 2**39), ("2T", 2 * 10**12), ("1.5GiB", 3 * 2**29), (2e9, 2 * 10**9), ("0GB", 0)],
)
def test_a_size_is_written_as_for_any_disk(cache, size, num_bytes):
    assert EngineOptions(prefix_cache_dir=cache, prefix_cache_size=size).prefix_cache_size == num_bytes


def test_a_relative_folder_stays_where_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {EngineOptions(prefix_cache_dir=name).prefix_cache_dir for name in ("a/", "~/a")} == {str(tmp_path / "a")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_cache_dir": None, "prefix_cache_size": "1GB"}, "needs --prefix-cache-dir"),
        ({"enable_prefix_caching": False}, "Leave one of them out"),
        ({"prefix_cache_size": 20}, "is 20 bytes, and this model's shortest prefix takes"),
        ({"prefix_cache_size": "much"}, "a size such as"),
        ({"prefix_cache_size": 0.5}, "a size such as"),
        ({"prefix_cache_size": "-0.5"}, "a size such as"),
        ({"prefix_cache_size": -1}, "at least 0"),
        ({"prefix_cache_dir": True}, "must be of type str"),
        ({"prefix_cache_dir": "a\0"}, "must be a folder's path"),
        ({"prefix_cache_dir": __file__}, "Not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_before_any_weight_is_read(tiny, cache, monkeypatch, options, message):
    monkeypatch.setattr(PendingModel, "load", None)
    with pytest.raises(OptionError, match=message):
        LLM(tiny, **CPU, **{"prefix_cache_dir": cache} | options)
