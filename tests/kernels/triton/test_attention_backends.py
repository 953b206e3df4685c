"""Attention back ends against mocks that keep each package's documented contract. Neither runs without a GPU."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from nybble import LLM, OptionError, SamplingParams
from nybble.kernels.backend import CacheSpec
from nybble.kernels.cases import CaseSizes, run_cases
from nybble.kernels.checks import OpChecker
from nybble.kernels.triton.backend import TritonBackend
from tests.kernels.inputs import activations, make_batch
from tests.tiny import oracle_greedy, random_tokens, tokens_of, write_tiny

OPTIONS = {"backend": "triton", "dtype": "float16", "kv_cache_dtype": "float16", "num_blocks": 4}
BLOCK_SIZES = {"flash-attn": 256, "flashinfer": 16}


def attend(q, pages_k, pages_v, length, scale, left, cap):
    """q: [tokens, heads, dim]; pages: [pages, slots, heads, dim]. The mask is aligned to the last key."""
    k, v = (
        pages.flatten(0, 1)[:length].float().repeat_interleave(q.shape[1] // pages.shape[2], 1)
        for pages in (pages_k, pages_v)
    )
    behind = (torch.arange(length - len(q), length)[:, None] - torch.arange(length)).to(q.device)
    hidden = (behind < 0) | (behind > (left if left >= 0 else length))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v).to(q.dtype)


def varlen(q, k, v, starts_q, starts_k, max_q, max_k, *, softmax_scale, causal, softcap, window_size, block_table):
    assert causal and k.shape[1] % 256 == 0 and k.stride(3) == 1 and starts_q.dtype == starts_k.dtype == torch.int32
    assert starts_q.diff().max() <= max_q and starts_k.diff().max() <= max_k
    rows = zip(pairwise(starts_q.tolist()), starts_k.diff().tolist(), block_table, strict=True)
    return torch.cat(
        [attend(q[a:b], k[table], v[table], n, softmax_scale, window_size[0], softcap) for (a, b), n, table in rows]
    )


class PagedWrapper:
    def __init__(self, workspace, layout):
        assert layout == "HND" and workspace.dtype == torch.uint8

    def plan(self, starts_q, starts_pages, pages, last_lengths, heads, kv_heads, dim, page_size, **options):
        assert all(tensor.dtype == torch.int32 for tensor in (starts_q, starts_pages, pages, last_lengths))
        assert options["causal"] and len(pages) == starts_pages[-1]
        lengths, self.options = (starts_pages.diff() - 1) * page_size + last_lengths, options
        self.rows = [
            *zip(pairwise(starts_q.tolist()), lengths.tolist(), pages.split(starts_pages.diff().tolist()), strict=True)
        ]

    def run(self, q, cache):
        (k, v), scale, left = (
            (part.transpose(1, 2) for part in cache),
            self.options["sm_scale"],
            self.options["window_left"],
        )
        cap = self.options["logits_soft_cap"]
        return torch.cat([attend(q[a:b], k[pages], v[pages], n, scale, left, cap) for (a, b), n, pages in self.rows])


@pytest.fixture
def packages(monkeypatch):
    flash = SimpleNamespace(flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn", flash)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=PagedWrapper))
    return flash


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    oracle_greedy(write_tiny(folder, "mistral", tokenizer=False, num_hidden_layers=1, sliding_window=7), [[5]], 1)
    return folder  # transformers has now looked for the real packages


@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_answers_equal_transformers(windowed, packages, name):
    prompts = [random_tokens(20), random_tokens(1, 1)]
    llm = LLM(windowed, **OPTIONS, attention_backend=name, block_size=BLOCK_SIZES[name], enforce_eager=True)
    assert tokens_of(llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2))) == oracle_greedy(
        windowed, prompts, 2
    )


@pytest.mark.long
@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_the_doctors_cases_use_a_cache_that_the_package_reads(windowed, packages, name):
    verdicts = dict(run_cases(TritonBackend(torch.float16, attention_backend=name), CaseSizes(token_counts=(1,))))
    assert "float16 cache, window 13: prefill" in verdicts and not any(verdict.fault for verdict in verdicts.values())


@pytest.mark.parametrize("name", BLOCK_SIZES)
@pytest.mark.parametrize(("soft_cap", "is_two_way"), [(1.5, False), (None, True)])
def test_soft_caps_and_two_way_attention_are_honoured(windowed, packages, name, soft_cap, is_two_way):
    backend = TritonBackend(torch.float16, attention_backend=name)
    cache = backend.new_cache(CacheSpec(1, 16, "float16"), 1, BLOCK_SIZES[name])
    batch = make_batch([(0, 15)], [[0]], BLOCK_SIZES[name], backend.device)
    batch = replace(batch, visible_ends=batch.slots if is_two_way else None)
    arguments = activations(backend, 15, 2, 16), cache, batch, 0.25, None, None, None, soft_cap
    assert OpChecker(backend, 1).check("attention", *arguments).fault is None


def test_latent_attention_is_refused_by_name(windowed, packages):
    with pytest.raises(OptionError, match="flashinfer cannot run latent attention"):
        TritonBackend(torch.float16, attention_backend="flashinfer").new_cache(CacheSpec(1, 8, "float16", 24), 1, 16)


def test_an_attention_backend_that_is_wrong_is_refused(windowed, packages):
    packages.flash_attn_varlen_func = lambda *args, **options: varlen(*args, **options | {"window_size": (7, 0)})
    with pytest.raises(OptionError, match="flash-attn differs from the Triton kernel"):
        LLM(windowed, **OPTIONS, attention_backend="flash-attn", block_size=256)._engine.warm_up()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "cannot read a KV cache of fp8 here. Give --kv-cache-dtype float16"),
        ({"kv_cache_dtype": "int8", "attention_backend": "flashinfer"}, "flashinfer cannot read a KV cache of int8"),
        ({"kv_cache_dtype": "int4"}, "cannot read a KV cache of int4 here"),
        ({"block_size": 16}, "Give --block-size 256"),
        ({"dtype": "float32"}, "needs 16-bit activations"),
        ({"deterministic": True}, "cannot be --deterministic"),
        ({"backend": "cpu"}, "needs the triton back end"),
    ],
    ids=str,
)
def test_what_an_attention_backend_cannot_do_is_refused_by_name(windowed, packages, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(windowed, **OPTIONS | {"attention_backend": "flash-attn", "block_size": 256} | options)


def test_a_missing_package_is_named(windowed, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(OptionError, match="pip install flashinfer-python"):
        LLM(windowed, **OPTIONS, attention_backend="flashinfer")
