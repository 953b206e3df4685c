"""Bit for bit: alone or in any batch, however the prompt was cut, cached, swapped or recomputed."""

import pytest
import torch

from nybble import LLM, SamplingParams
from tests.tiny import random_tokens, write_tiny

WAYS = [
    {"max_num_batched_tokens": 7, "threads": 3},
    {"num_blocks": 22, "preemption_mode": "swap"},
    {"num_blocks": 22, "preemption_mode": "recompute"},
    {"block_size": 5, "speculative_model": "ngram", "max_num_seqs": 3},
]


@pytest.mark.parametrize(
    ("family", "quantization", "cache"),
    [
        ("llama", "int4", "fp8"),
        ("qwen3", "fp8", "int8"),
        ("mistral", "nf4", "float16"),
        ("qwen2", None, "fp8"),
        pytest.param("llama", None, "int4", marks=pytest.mark.long),
    ],
)
def test_the_cpu_back_end(tmp_path, family, quantization, cache):
    window = {"sliding_window": 270} if family == "mistral" else {}
    folder = write_tiny(tmp_path, family, head_dim=64, max_position_embeddings=512, tokenizer=False, **window)
    options = {"backend": "cpu", "quantization": quantization, "kv_cache_dtype": cache, "threads": 1}
    prompts = [random_tokens(length, length % 3) for length in (60, 1, 250, 17, 290, 33)]
    params = SamplingParams(max_tokens=40, seed=0, top_p=0.8, temperature=0.5, logprobs=5, ignore_eos=True)
    plain = LLM(folder, **options, enable_prefix_caching=False)
    alone = [plain.generate(prompt, params)[0].outputs for prompt in prompts]
    for way in WAYS:
        llm = LLM(folder, **options | way)
        for _ in range(2):
            assert [result.outputs for result in llm.generate(prompts, params)] == alone
        assert torch.equal(llm.logits(prompts[4]), plain.logits(prompts[4]))
        assert llm.stats()["num_cached_tokens"] and bool(llm.stats()["num_preemptions"]) == ("num_blocks" in way)


@pytest.mark.long
def test_triton_when_deterministic(tmp_path):
    pytest.importorskip("triton")
    folder = write_tiny(tmp_path, "qwen3", head_dim=16, num_hidden_layers=1, tokenizer=False)
    prompts, params = [random_tokens(66), random_tokens(3, 1)], SamplingParams(max_tokens=2, seed=0, logprobs=5)

    def differs(deterministic):
        options = {"backend": "triton", "dtype": "float16", "quantization": "int4", "num_blocks": 16}
        whole = LLM(folder, **options, deterministic=deterministic)
        cut = LLM(folder, **options, deterministic=deterministic, max_num_batched_tokens=65)
        alone = [whole.generate(prompt, params)[0].outputs for prompt in prompts]
        return [result.outputs for result in cut.generate(prompts, params)] != alone

    assert differs(deterministic=False) and not differs(deterministic=True)
