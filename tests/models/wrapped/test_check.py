"""Models that a short comparison would pass. Each is OLMo 2 or Gemma 2 with one change to transformers' code."""

import logging

import pytest
import torch
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.olmo2 import modeling_olmo2 as olmo2

from nybble import LLM, CheckpointError, SamplingParams
from tests.models.wrapped.sweep import OPTIONS, compare, logits_of, tiny_config, write_model
from tests.tiny import random_tokens, relative_error, tokens_of

SMALL = {"num_hidden_layers": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
}


def patch(monkeypatch, kind, change):
    """`change` is given the module, its own `forward` and the arguments."""
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, *args, **kwargs: change(self, forward, *args, **kwargs))


def reads_the_token_before(self, forward, x):
    return forward(self, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, 0))[:, :-1])


def scales_by_cache_length(self, forward, hidden_states, **kwargs):
    cache = kwargs.get("cache") or kwargs.get("past_key_values")
    is_far = cache is not None and cache.get_seq_length() > 100
    return forward(self, hidden_states * (1.1 if is_far else 1), **kwargs)


def turns_by_row(self, forward, x, position_ids):
    return forward(self, x, torch.arange(x.shape[1]).expand(len(x), -1))


def turns_by_longest(self, forward, x, position_ids):
    return forward(self, x, position_ids / (1 + (position_ids.max() > 100)))


def biases_the_mask(self, forward, attention_mask, **kwargs):
    return forward(self, attention_mask=attention_mask - 1e-6 * torch.arange(attention_mask.shape[-1]), **kwargs)


def passes_a_bias(self, forward, **kwargs):
    return forward(self, position_bias=torch.zeros(1), **kwargs)


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        (olmo2.Olmo2MLP, reads_the_token_before, "differs at model.layers.0,"),
        (olmo2.Olmo2Attention, scales_by_cache_length, "differs at model.layers.0.self_attn"),
        (olmo2.Olmo2RotaryEmbedding, turns_by_row, "differs at model.layers.0.self_attn"),
        (olmo2.Olmo2RotaryEmbedding, turns_by_longest, "differs at model.layers.0.self_attn"),
        (olmo2.Olmo2Attention, biases_the_mask, "neither causal nor a sliding window"),
        (olmo2.Olmo2Attention, passes_a_bias, "position_bias"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_would_be_wrong_is_refused_before_any_weight_is_read(tmp_path, monkeypatch, kind, change, reason):
    tiny_config("olmo2", **SMALL).save_pretrained(tmp_path)
    patch(monkeypatch, kind, change)
    with pytest.raises(CheckpointError, match=f"'olmo2'.*{reason}"):
        LLM(tmp_path, **OPTIONS)


def test_a_soft_cap_that_only_eager_attention_knows_is_refused(tmp_path, monkeypatch):
    tiny_config("gemma2", attn_logit_softcapping=None, **SMALL).save_pretrained(tmp_path)
    eager = gemma2.eager_attention_forward
    monkeypatch.setattr(gemma2, "eager_attention_forward", lambda *args, **kw: eager(*args, **kw | {"softcap": 50.0}))
    with pytest.raises(CheckpointError, match="own attention differs"):
        LLM(tmp_path, **OPTIONS)


def test_a_clamp_that_is_rarely_reached_is_kept(tmp_path, monkeypatch):
    patch(monkeypatch, olmo2.Olmo2MLP, lambda self, forward, x: forward(self, x).clamp(-300, 300))
    model = write_model(tmp_path, tiny_config("olmo2", **SMALL))
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data *= 1000
    model.save_pretrained(tmp_path)
    compare(LLM(tmp_path, **OPTIONS), model)


def test_a_window_longer_than_the_check(tmp_path):
    model, prompt = write_model(tmp_path, tiny_config("gemma2", sliding_window=70, **SMALL)), random_tokens(100)
    llm = LLM(tmp_path, **OPTIONS | {"max_num_batched_tokens": 64})
    assert relative_error(llm.logits(prompt), logits_of(model, prompt)) < 1e-4
    assert len(llm.stats()["cache_groups"]) == 2


def test_chunked_attention_ends_the_context(tmp_path):
    write_model(tmp_path, tiny_config("llama4_text", attention_chunk_size=1024, max_position_embeddings=4096, **SMALL))
    assert LLM(tmp_path, **OPTIONS | {"num_blocks": 2048}).stats()["max_model_len"] == 1024
    with pytest.raises(CheckpointError, match="new chunk after 8 tokens"):
        LLM(tmp_path, **OPTIONS, hf_overrides={"attention_chunk_size": 8})


def test_each_sequence_of_a_batch_has_the_longrope_of_its_own_length(tmp_path):
    config = tiny_config("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=16, **SMALL)
    model, prompts = write_model(tmp_path, config), [random_tokens(3), random_tokens(14, 1), random_tokens(30, 2)]
    llm = LLM(tmp_path, **OPTIONS, model_impl="transformers")
    answers = tokens_of(llm.generate(prompts, SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == [int(logits_of(model, prompt + answer[:count])[-1].argmax()) for count in range(5)]


def test_a_model_that_reads_values_on_the_host_runs_eagerly_and_says_so(tmp_path, monkeypatch, caplog):
    def branches(self, forward, x, position_ids):
        return forward(self, x, position_ids if position_ids.flatten().tolist() else None)

    patch(monkeypatch, olmo2.Olmo2RotaryEmbedding, branches)
    model = write_model(tmp_path, tiny_config("olmo2", **SMALL))
    with caplog.at_level(logging.INFO, "nybble"):
        llm = LLM(tmp_path, **OPTIONS | {"backend": "cpu"})
    compare(llm, model)
    assert not llm.stats()["num_replayed_steps"] and "each runs eagerly" in caplog.text
