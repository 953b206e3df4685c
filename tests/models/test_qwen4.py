"""Qwen4 asks the most of the protocol: three states in a layer, one of token ids, and several residual streams."""

import pytest
import torch

from nybble import LLM, CheckpointError, OptionError, RequestError, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from nybble.models.families.llama import Llama
from nybble.models.layers.attention import Attention, PagedAttention
from nybble.models.layers.elementwise import Add
from nybble.models.protocol import AttentionSpec
from tests.models.configs import QWEN4_EXP
from tests.quant.quantizing import run
from tests.tiny import (
    EOS,
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    oracle_greedy,
    oracle_logits,
    random_tokens,
    relative_error,
    tokens_of,
    write_tiny,
)

LONGEST = 67  # the indexer's budget, and an unfinished group
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
TIGHT = {"block_size": 4, "num_blocks": 14, "max_num_batched_tokens": 13}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"split_ngram_parts": 3, "indexer_budget": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("qwen4"), "qwen4_exp_text", **QWEN4_EXP | NGRAMS)


@pytest.fixture(scope="module")
def prompts():
    return [[*random_tokens(9), EOS, 287, *random_tokens(10 + seed, seed)] for seed in range(3)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_logits_match_transformers_up_to_where_the_indexer_drops_a_token(folder, backend, caplog):
    prompt = [EOS, *random_tokens(20), EOS, 256, EOS, EOS, *random_tokens(LONGEST - 26, 1)]
    llm = LLM(folder, **EXACT | {"backend": backend}, max_num_batched_tokens=23)
    assert relative_error(llm.logits(prompt), oracle_logits(folder, prompt)) < 1e-4
    assert llm.stats()["max_model_len"] == LONGEST and caplog.text.count("sparse attention") == 1
    with pytest.raises(RequestError, match=f"Beyond {LONGEST} tokens .* sparse attention"):
        llm.generate([*prompt, 5], GREEDY)


def test_a_longer_context_is_refused(folder):
    with pytest.raises(OptionError, match=f"beyond {LONGEST} tokens .* sparse attention"):
        LLM(folder, **EXACT, max_model_len=LONGEST + 1)


def test_inspect_gives_the_models_own_context_and_why_less_runs(folder):
    facts = inspect_model(str(folder), EngineOptions(backend="cpu"))
    assert (facts["max_model_len"], facts["context_length"]) == (LONGEST, 256)
    assert "sparse attention" in facts["context_note"]


def test_a_model_without_attention_needs_no_indexer_and_has_its_whole_context(tmp_path):
    config = {key: value for key, value in QWEN4_EXP.items() if not key.startswith(("indexer", "layer_types"))}
    llm, prompt = LLM(write_tiny(tmp_path, "qwen4_exp_text", **config), **EXACT), random_tokens(9)
    assert relative_error(llm.logits(prompt), oracle_logits(tmp_path, prompt)) < 1e-4
    assert llm.stats()["max_model_len"] == 256


def test_the_cpus_bits_are_the_same_in_any_chunks_and_batch(folder, prompts):
    whole, cut = (LLM(folder, backend="cpu", max_num_batched_tokens=count, max_num_seqs=3) for count in (64, 7))
    assert torch.equal(whole.logits(prompt := random_tokens(60)), cut.logits(prompt))
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
    alone = [whole.generate(prompt, params)[0].outputs for prompt in prompts]
    assert [result.outputs for result in cut.generate(prompts, params)] == alone


def test_steps_are_replayed_on_the_cpu(folder, prompts):
    llm = LLM(folder, **EXACT | {"backend": "cpu"})
    assert tokens_of(llm.generate(prompts, GREEDY)) == oracle_greedy(folder, prompts, 12, eos_token_id=None)
    assert llm.stats()["num_replayed_steps"]


@pytest.mark.parametrize("mode", ["swap", "recompute"])
def test_states_survive_batching_and_preemption(folder, prompts, mode):
    llm = LLM(folder, **EXACT, **TIGHT, preemption_mode=mode, enable_prefix_caching=False)
    assert tokens_of(llm.generate(prompts, GREEDY)) == oracle_greedy(folder, prompts, 12, eos_token_id=None)
    assert llm.stats()["num_preemptions"]


def test_states_are_forked_and_snapshotted(folder, prompts):
    beams = SamplingParams(use_beam_search=True, best_of=3, max_tokens=8)
    llm = LLM(folder, **EXACT, block_size=4)
    first, again = (llm.generate(prompts[0], beams) for _ in range(2))
    assert tokens_of(first) == tokens_of(again) == oracle_greedy(folder, prompts[:1], 8, num_beams=3, eos_token_id=EOS)
    assert again[0].num_cached_tokens


@pytest.mark.slow
def test_triton_matches_transformers_in_16_bits(folder, prompts):
    pytest.importorskip("triton")
    llm = LLM(folder, backend="triton", num_blocks=4, dtype="float16", max_num_batched_tokens=20)
    assert relative_error(llm.logits(prompts[0]), oracle_logits(folder, prompts[0])) < 0.02


def test_the_table_is_converted_on_load_and_refused_by_the_quantizer(folder, prompts, tmp_path):
    logits, expected = LLM(folder, **EXACT, quantization="int8").logits(prompts[0]), oracle_logits(folder, prompts[0])
    assert 0 < ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04
    with pytest.raises(CheckpointError, match=r"ngram_embedding.*--quantization"):
        run(folder, tmp_path / "out")


TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8_shard(rows):
    codes = (rows * 64).to(torch.float8_e4m3fn)
    return {"weight": codes}, codes.float() / 64


def nvfp4_shard(rows):
    scales = (rows.abs().amax(1, keepdim=True) * 64 / 6).to(torch.float8_e4m3fn)
    steps = scales.float() / 64
    codes = ((rows / steps)[..., None] - E2M1).abs().argmin(2)
    return {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": scales}, E2M1[codes] * steps


@pytest.mark.parametrize(
    ("settings", "encode", "shared_suffix"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_shard, "weight_scale"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, fp8_shard, "weight_scale"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4_shard, "weight_scale_2"),
    ],
)
def test_a_quantized_tables_shards_share_one_scale(folder, prompts, tmp_path, settings, encode, shared_suffix):
    stored = {f"{TABLE}.{shared_suffix}": torch.tensor([1 / 64])}

    def round_shards(tensors):
        for shard in (f"{TABLE}.shard_{index}" for index in range(3)):
            own, tensors[f"{shard}.weight"] = encode(tensors[f"{shard}.weight"].float())
            stored.update({f"{shard}.{suffix}": tensor for suffix, tensor in own.items()})

    edit_tensors(copy_of(folder, tmp_path), round_shards)
    expected = oracle_logits(tmp_path, prompts[0])
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert relative_error(LLM(tmp_path, **EXACT).logits(prompts[0]), expected) < 1e-4


def test_heads_that_would_reach_outside_the_table_are_refused(folder, tmp_path):
    edit_tensors(
        copy_of(folder, tmp_path),
        lambda tensors: tensors["model.layers.0.ple.ple_embedding.ngram_heads_offsets"].add_(10**6),
    )
    with pytest.raises(CheckpointError, match="ngram_vocab_size_base"):
        LLM(tmp_path, **EXACT)


class AttentionWithIndexKeys(Attention):
    """Beside its keys and values it caches one narrow head, as an indexer would, and its output depends on both."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.index_attn = PagedAttention(config.num_layers + index, 8, AttentionSpec(1, 8, None), 0.3, None)
        self.add = Add()

    def attend(self, qkv, batch):
        return self.add(super().attend(qkv, batch), self.index_attn(qkv[..., :80], [None] * 3, None, batch))


def test_a_layer_may_keep_a_second_cache(tiny, prompts, monkeypatch):
    def with_index_keys(model, index):
        layer = make_layer(model, index)
        layer.self_attn = AttentionWithIndexKeys(model.config, index)
        return layer

    plain, make_layer = LLM(tiny, **EXACT), Llama.make_layer
    monkeypatch.setattr(Llama, "make_layer", with_index_keys)
    alone = LLM(tiny, **EXACT, enable_prefix_caching=False)
    assert not torch.allclose(alone.logits(prompts[0]), plain.logits(prompts[0]))
    llm = LLM(tiny, **EXACT, **TIGHT, preemption_mode="swap")
    assert tokens_of(llm.generate(prompts, GREEDY)) == [tokens_of(alone.generate(one, GREEDY))[0] for one in prompts]
    assert llm.stats()["num_swapped_blocks"]
