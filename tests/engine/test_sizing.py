from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nybble import LLM, OptionError, SamplingParams
from nybble.engine import forward, loading, sizing
from nybble.engine.machine import Memory, host_memory, usable_cores
from nybble.engine.sizing import KvCacheSplit
from nybble.kernels.backend import CacheSpec
from tests.tiny import EXACT, edit_json, oracle_greedy, random_tokens, tokens_of, write_tiny

MB = 10**6
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4  # tokens, layers, keys and values, heads, their size, float32


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_cgroup_v2_limit_above_the_process_counts_and_file_cache_does_not(tmp_path):
    files = {"box/job/memory.max": "max", "box/memory.max": "900000", "box/memory.current": "500000"}
    files |= {"box/memory.stat": "anon 1\ninactive_file 100000\nactive_file 50000", "box/cpu.max": "50000 100000"}
    write_files(tmp_path / "sys/fs/cgroup", files)
    write_files(tmp_path, {"proc/self/cgroup": "0::/box/job"})
    assert (host_memory(tmp_path), usable_cores(tmp_path)) == (Memory(900000, 550000), 1)


def test_a_cgroup_v1_limit_counts_inside_a_container(tmp_path):
    files = {"memory/memory.limit_in_bytes": "800000", "memory/memory.usage_in_bytes": "300000"}
    write_files(tmp_path / "sys/fs/cgroup", files | {"cpu/cpu.cfs_quota_us": "100", "cpu/cpu.cfs_period_us": "100"})
    write_files(tmp_path, {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"})
    assert (host_memory(tmp_path), usable_cores(tmp_path)) == (Memory(800000, 500000), 1)


def test_the_cache_is_fitted_to_free_memory(folder, monkeypatch):
    edit_json(folder / "config.json", max_position_embeddings=100000)
    monkeypatch.setattr(sizing, "host_memory", lambda: Memory(100 * MB, 40 * MB))
    stats = LLM(folder, **EXACT).stats()
    assert 15 * MB < stats["num_blocks"] * BLOCK_BYTES < 30 * MB
    assert stats["max_model_len"] == 16 * stats["num_blocks"]
    assert LLM(folder, **EXACT, gpu_memory_utilization=0.2).stats()["kv_cache_bytes"] < 15 * MB
    stats = LLM(folder, **EXACT, gpu_memory_utilization=0.9, swap_space=10 * MB / 2**30).stats()
    assert 10 * MB < stats["kv_cache_bytes"] < 30 * MB
    monkeypatch.setattr(sizing, "host_memory", lambda: Memory(100 * MB, MB))
    with pytest.raises(OptionError, match=r"only 1\.0 MB of memory is free"):
        LLM(folder, **EXACT)


@pytest.mark.parametrize(
    ("free", "cache"), [(10_000, 9_000 - 500), (6_000, 5_400 - 500)], ids=["alone", "beside-others"]
)
def test_on_a_gpu_the_cache_gets_what_a_profile_run_leaves(tiny, monkeypatch, free, cache):
    steps, lay_out = [], forward.lay_out
    monkeypatch.setattr(
        forward,
        "lay_out",
        lambda runs, *rest: steps.append([len(run.token_ids) for run in runs]) or lay_out(runs, *rest),
    )
    monkeypatch.setattr(loading, "is_profiled", lambda device: True)
    monkeypatch.setattr(loading, "device_memory", lambda device: Memory(10_000 * MB, free * MB, is_host=False))
    monkeypatch.setattr(loading, "peak_bytes", lambda prepare, work, device: work(prepare()) or 500 * MB)
    llm = LLM(tiny, **EXACT, max_num_seqs=3, max_num_batched_tokens=300, preemption_mode="recompute")
    assert steps == [[256, 43, 1]]
    assert (cache - 160) * MB < llm.stats()["kv_cache_bytes"] < cache * MB
    assert tokens_of(llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=5))) == oracle_greedy(
        tiny, [[5, 6]], 5
    )


def test_a_profile_run_counts_torchs_peak_and_what_the_driver_took(monkeypatch):
    gpu = SimpleNamespace(reserved=100, peak=100, free=1000)
    answers = {"memory_reserved": lambda: gpu.reserved, "max_memory_reserved": lambda: gpu.peak}
    answers |= {
        "mem_get_info": lambda: (gpu.free, 2000),
        "get_device_properties": lambda: SimpleNamespace(is_integrated=0),
    }
    for name in ("reset_peak_memory_stats", "synchronize", "empty_cache", *answers):
        monkeypatch.setattr(torch.cuda, name, lambda *device, name=name: answers.get(name, list)())

    def work(runner):
        vars(gpu).update(reserved=300, peak=600, free=770)

    assert loading.peak_bytes(list, work, torch.device("cuda")) == 530


def test_a_jetson_has_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(sizing, "host_memory", lambda: Memory(800, 500))
    assert sizing.device_memory(torch.device("cuda")) == Memory(800, 500, is_host=True)


def test_cache_pages_are_touched_only_when_used(tiny):
    LLM(tiny, **EXACT).generate([5])
    before = psutil.Process().memory_info().rss
    llm = LLM(tiny, **EXACT, kv_cache_memory="1GB")
    llm.generate([5], SamplingParams(max_tokens=40))
    assert llm.stats()["num_blocks"] == 10**9 // BLOCK_BYTES
    assert psutil.Process().memory_info().rss - before < 100 * MB


def test_a_cache_size_may_be_a_float(tiny):
    assert LLM(tiny, **EXACT, kv_cache_memory=1e6).stats()["num_blocks"] == MB // BLOCK_BYTES


def test_an_explicit_context_that_does_not_fit_is_lowered_with_a_warning(tiny):
    with pytest.warns(UserWarning, match="holds 64 tokens"):
        assert LLM(tiny, **EXACT, num_blocks=4, max_model_len=200).stats()["max_model_len"] == 64


@pytest.mark.parametrize(
    ("options", "limits"), [({"max_num_seqs": 999}, (999, 999)), ({"max_num_batched_tokens": 5}, (5, 5))]
)
def test_a_default_gives_way_to_an_explicit_value(tiny, options, limits):
    got = LLM(tiny, **EXACT, **options)._engine.info.limits
    assert (got.max_num_seqs, got.max_num_batched_tokens) == limits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "Did you mean max_model_len"),
        ({"backend": "cuda"}, "one of auto, triton, cpu, reference"),
        ({"quantization": "gptq"}, "its format is detected"),
        ({"block_size": 0}, "at least 1"),
        ({"threads": "two"}, "of type int"),
        ({"max_model_len": 257}, "made for 256"),
        ({"num_blocks": 4, "kv_cache_memory": "1GB"}, "only one"),
        ({"kv_cache_memory": "lots"}, "such as 512MB"),
        ({"kv_cache_memory": 10}, "at least one block"),
        ({"kv_cache_memory": "99999GB"}, "is free beside the weights"),
        ({"gpu_memory_utilization": 90}, "between 0 and 1"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 4}, "Change one"),
        ({"num_speculative_tokens": 3}, "needs --speculative-model"),
        ({"preemption_mode": "swap", "swap_space": 0}, "above 0"),
        ({"swap_space": 99999}, "is free"),
        ({"deterministic": True}, "reference back end cannot"),
    ],
    ids=str,
)
def test_bad_options_are_refused(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny, **EXACT | options)


@pytest.mark.long
def test_scoring_long_prompts_stays_within_the_planned_memory(tmp_path):
    """Whole, the logits of these four prompts would take 400 MB each."""
    folder = write_tiny(tmp_path, vocab_size=49152, max_position_embeddings=2048, num_hidden_layers=1, tokenizer=False)
    llm = LLM(folder, backend="cpu", threads=1, max_num_batched_tokens=2048, num_blocks=512)
    process, plan, peak = psutil.Process(), llm._engine.memory, 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal peak
            peak = max(peak, process.memory_info().rss)
            return func(*args, **kwargs or {})

    with Watch():
        llm.generate([5])
        before = process.memory_info().rss
        results = llm.generate([random_tokens(2000, seed) for seed in range(4)], SamplingParams(prompt_logprobs=5))
    assert all(len(result.prompt_logprobs) == 2000 for result in results)
    assert peak - before < plan.step_bytes + plan.cache_bytes < 200 * MB


def gemma_shares(num_seqs):
    return KvCacheSplit([CacheSpec(4, 256, "fp8")] * 6, [1024] * 5 + [None], 16, 131072, num_seqs, 256)


@pytest.mark.parametrize("num_bytes", range(100 * MB, 1500 * MB, 200 * MB))
def test_windows_get_the_memory_that_a_whole_context_leaves(num_bytes):
    shares = gemma_shares(64)
    assert num_bytes - sum(shares.block_bytes) < shares.num_bytes(shares.fit(num_bytes)) <= num_bytes


def test_with_one_sequence_a_windows_pool_still_keeps_a_long_prompt():
    assert gemma_shares(1).fit(1000 * MB)[1] * 16 == 16384
