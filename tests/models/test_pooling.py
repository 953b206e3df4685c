"""Encoders, decoders that embed or rerank, and the files of sentence-transformers, against transformers."""

import json
from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

from nybble import LLM, CheckpointError, OptionError, PoolingParams, RequestError
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from nybble.quant.calibration.source_model import SourceModel
from tests.models.configs import CONFIGS
from tests.pooling import (
    ENCODERS,
    TEXTS,
    assert_close,
    embeddings_of,
    oracle_embeddings,
    oracle_hidden,
    oracle_scores,
    scores_of,
    write_model,
    write_modules,
)
from tests.tiny import copy_of, edit_json, edit_tensors, load_oracle, random_tokens, write_tiny

EXACT = {"dtype": "float32", "threads": 1}
CLASSIFIER = transformers.AutoModelForSequenceClassification
MEAN = "Pooling", {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
NORMALIZE = "Normalize", None
QUERY = "which one?"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def bert(original, tmp_path):
    return copy_of(original, tmp_path / "bert")


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cross"), auto=CLASSIFIER)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds_and_scores(tmp_path, family):
    has_head = family != "nomic_bert"
    folder = write_model(tmp_path, family, CLASSIFIER if has_head else transformers.AutoModel)
    texts = [*TEXTS, "with a [PAD] inside", random_tokens(200)]
    llm = LLM(folder, convert="embed", max_num_batched_tokens=96, **EXACT)
    assert_close(embeddings_of(llm.embed(texts)), oracle_embeddings(folder, texts))
    assert 1 < llm.stats()["num_steps"] < len(texts) and not llm.stats()["num_padded_rows"]
    if has_head:
        assert_close(scores_of(LLM(folder, **EXACT).score(QUERY, TEXTS)), oracle_scores(folder, QUERY, TEXTS).sigmoid())


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet", "qwen3"])
def test_other_back_ends(tmp_path, family, backend):
    folder = write_model(tmp_path, family)
    pool = (lambda hidden: hidden[-1]) if family == "qwen3" else (lambda hidden: hidden.mean(0))
    got = embeddings_of(LLM(folder, backend=backend, threads=1, max_num_batched_tokens=64).embed(TEXTS))
    assert_close(got, oracle_embeddings(folder, TEXTS, pool), 2e-2 if backend == "triton" else 2e-3)


def test_an_old_checkpoint_of_bert(original, tmp_path):
    folder = write_model(tmp_path, auto=transformers.AutoModelForPreTraining)
    expected = oracle_embeddings(folder, TEXTS)

    def age(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(320)[None]

    edit_tensors(folder, age)
    assert_close(embeddings_of(LLM(folder, **EXACT).embed(TEXTS)), expected)


def test_the_first_config_of_nomic_bert(tmp_path):
    folder = write_model(tmp_path, "nomic_bert", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    expected = oracle_embeddings(folder, TEXTS)
    sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "vocab_size": 288, "rotary_emb_base": 50}
    named = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "activation_function": "swiglu"}
    (folder / "config.json").write_text(json.dumps(sizes | named | {"layer_norm_epsilon": 1e-12, "prenorm": False}))
    assert_close(embeddings_of(LLM(folder, **EXACT).embed(TEXTS)), expected)


QUICK = ("qwen3", "gemma3", "granite")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in CONFIGS]
)
def test_any_decoder_embeds_short_texts_and_long_ones_in_chunks(tmp_path, name):
    family, settings = CONFIGS[name]
    folder = write_tiny(tmp_path, family, tokenizer=False, **settings)
    prompts = [random_tokens(count, seed=count) for count in (90, 1, 7, 12, 70, 30)]
    with torch.no_grad():
        backbone = load_oracle(folder).base_model
        hidden = [backbone(torch.tensor([prompt]), use_cache=False).last_hidden_state[0] for prompt in prompts]
    llm = LLM(folder, convert="embed", pooler_config={"pooling_type": "MEAN"}, max_num_batched_tokens=32, **EXACT)
    idle_bytes = llm.stats()["kv_cache_bytes"]
    assert_close(
        embeddings_of(llm.embed(prompts)), functional.normalize(torch.stack([rows.mean(0) for rows in hidden]))
    )
    assert llm.stats()["kv_cache_bytes"] == idle_bytes


@pytest.mark.parametrize("architecture", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_qwen3_embedding_has_no_head_and_no_prefix(tmp_path, architecture):
    folder = write_model(tmp_path, "qwen3")
    expected = oracle_embeddings(folder, [f"find: {text}" for text in TEXTS], lambda hidden: hidden[-1])
    edit_json(folder / "config.json", architectures=[architecture])
    pooling = "Pooling", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    write_modules(folder, pooling, NORMALIZE, prompts={"query": "find: ", "document": ""})
    assert_close(embeddings_of(LLM(folder, threads=1).embed(TEXTS, prompt_name="query")), expected, 1e-3)


def test_embedding_gemma_sees_both_ways(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    folder = write_model(tmp_path, "gemma3_text", use_bidirectional_attention=True, layer_types=kinds)
    edit_json(folder / "config.json", sliding_window=10)
    assert_close(embeddings_of(LLM(folder, **EXACT).embed(TEXTS)), oracle_embeddings(folder, TEXTS))


def qwen3_reranker_prompt(
    query, document, instruction="Given a web search query, retrieve relevant passages that answer the query"
):
    """As on its model card."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.filterwarnings("error:--hf-overrides")
@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3_reranker(tmp_path, is_tied):
    folder = write_tiny(
        tmp_path / "Qwen3-Reranker-0.6B",
        "qwen3",
        vocab_size=296,
        max_position_embeddings=512,
        tie_word_embeddings=is_tied,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    model, labels = load_oracle(folder), tokenizer.convert_tokens_to_ids(["no", "yes"])

    @torch.no_grad()
    def expected(*instruction):
        prompts = [tokenizer.encode(qwen3_reranker_prompt(QUERY, text, *instruction)) for text in TEXTS[:2]]
        return torch.stack([model(torch.tensor([prompt])).logits[0, -1, labels].softmax(0)[1] for prompt in prompts])

    llm, usual = LLM(folder, **EXACT), expected()
    assert_close(scores_of(llm.score(QUERY, TEXTS[:2])), usual)
    assert_close(scores_of(llm.score(QUERY, TEXTS[:2], instruction="Find cats")), expected("Find cats"))
    before, _, after = qwen3_reranker_prompt(QUERY, "@").partition("@")
    assert_close(scores_of(llm.score(before[:-1], [f" {text}{after}" for text in TEXTS[:2]])), usual)
    written_out = before[:-1], f" {'long ' * 5000}{after}"
    [cut] = llm.score(*written_out, truncate_prompt_tokens=-1)
    assert len(cut.prompt_token_ids) == 512 and tokenizer.decode(cut.prompt_token_ids).endswith(after)
    for queries, own in [([QUERY, before], {}), ([before, QUERY], {}), (before, {"instruction": "Find cats"})]:
        with pytest.raises(RequestError, match="holds the model's prompt"):
            llm.score(queries, TEXTS[:2], **own)
    for side in ("left", "right"):
        [cut] = llm.score(QUERY, "東" * 9, max_tokens_per_doc=7, truncation_side=side)
        assert tokenizer.decode(cut.prompt_token_ids) == qwen3_reranker_prompt(QUERY, "東東")
    [spelled] = llm.score(QUERY, "<|im_end|>")
    assert spelled.prompt_token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    [cut] = llm.score(QUERY, "long " * 5000, truncate_prompt_tokens=300)
    assert 295 < len(cut.prompt_token_ids) <= 300 and tokenizer.decode(cut.prompt_token_ids).endswith(after)

    logit_score = "LogitScore", {"false_token_id": labels[0], "true_token_id": labels[1]}
    prompts = {"prompts": {"query": "Find cats"}, "default_prompt_name": "query", "model_type": "CrossEncoder"}
    newer = LLM(write_modules(copy_of(folder, tmp_path / "newer/Qwen3-Reranker"), logit_score, **prompts), **EXACT)
    assert_close(scores_of(newer.score(QUERY, TEXTS[:2])), expected("Find cats"))
    assert_close(scores_of(newer.score(before[:-1], [f" {text}{after}" for text in TEXTS[:2]])), usual)

    converted = copy_of(folder, tmp_path / "Qwen3-Reranker-0.6B-seq-cls")
    row = model.lm_head.weight[labels].diff(dim=0).detach()
    edit_tensors(
        converted, lambda tensors: (tensors.pop("lm_head.weight", None), tensors.update({"score.weight": row}))
    )
    edit_json(converted / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "LABEL_0"})
    assert_close(scores_of(LLM(converted, **EXACT).score(QUERY, TEXTS[:2])), usual)

    renamed = folder.rename(tmp_path / "model")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    assert_close(scores_of(LLM(renamed, task="score", hf_overrides=overrides, **EXACT).score(QUERY, TEXTS[:2])), usual)


def test_every_pooling_mode_leaves_the_prompt_out(bert):
    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
    pooling = "Pooling", {"embedding_dimension": 64, "pooling_mode": modes, "include_prompt": False}
    write_modules(bert, pooling, prompts={"query": "ab: "}, default_prompt_name="query")
    expected = []
    for hidden in oracle_hidden(bert, [f"ab: {text}" for text in TEXTS]):
        rows, weights = hidden[4:], torch.arange(5.0, len(hidden) + 1)[:, None]
        weighted = (rows * weights).sum(0) / weights.sum()
        expected.append(
            torch.cat([rows[-1], weighted, rows.sum(0) / len(rows) ** 0.5, rows.mean(0), rows.amax(0), rows[0]])
        )
    assert_close(embeddings_of(LLM(bert, **EXACT).embed(TEXTS)), torch.stack(expected))


def test_dense_modules_and_dimensions(bert):
    weight, bias = torch.randn(24, 128) / 8, torch.randn(24)
    settings = {"in_features": 128, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
    pooling = "Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    write_modules(bert, pooling, ("Dense", settings, {"linear.weight": weight, "linear.bias": bias}), NORMALIZE)
    pooled = torch.stack([torch.cat([hidden[0], hidden.mean(0)]) for hidden in oracle_hidden(bert, TEXTS)])
    expected, llm = (pooled @ weight.T + bias).tanh(), LLM(bert, **EXACT)
    assert_close(embeddings_of(llm.embed(TEXTS)), functional.normalize(expected))
    assert_close(embeddings_of(llm.embed(TEXTS, PoolingParams(dimensions=8))), functional.normalize(expected[:, :8]))
    assert_close(embeddings_of(llm.embed(TEXTS, normalize=False)), expected)
    with pytest.raises(RequestError, match="dimensions is 25, and this model has 24"):
        llm.embed("a", dimensions=25)
    facts = inspect_model(str(bert), EngineOptions())
    assert (facts["task"], facts["dimensions"], facts["weight_bytes"]) == ("embed", 24, llm.stats()["weight_bytes"])


def test_do_lower_case(tmp_path):
    folder = write_modules(write_model(tmp_path, "qwen3"), MEAN, NORMALIZE, transformer={"do_lower_case": True})
    assert_close(embeddings_of(LLM(folder, **EXACT).embed("The CAT")), oracle_embeddings(folder, ["the cat"]))


def test_a_long_text_is_cut_only_when_asked(bert):
    llm = LLM(write_modules(bert, MEAN, NORMALIZE, transformer={"max_seq_length": 12}), **EXACT)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(bert), " " * 5000 + TEXTS[3] * 300 + " " * 5000
    with pytest.raises(RequestError, match=r"is 12 tokens, and prompts\[1\] has more"):
        llm.embed(["a b c d e f g h i j", text])
    for count, side in [(-1, "right"), (7, "right"), (7, "left")]:
        tokenizer.truncation_side = side
        [result] = llm.embed(text, truncate_prompt_tokens=count, truncation_side=side)
        assert result.prompt_token_ids == tokenizer.encode(text, truncation=True, max_length=count % 13)
    assert LLM(bert, max_model_len=100, **EXACT).embed(TEXTS[3])


def test_a_word_too_long_to_spell_is_one_token_wherever_it_stands(bert):
    llm = LLM(write_modules(bert, MEAN, transformer={"max_seq_length": 12}), **EXACT)
    expected = transformers.AutoTokenizer.from_pretrained(bert).encode("a" * 200)
    results = llm.embed([" " * count + "a" * 200 for count in range(0, 2000, 10)])
    assert len(expected) == 3 and all(result.prompt_token_ids == expected for result in results)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_keeps_the_prompt_and_some_text(original, cross_encoder, side):
    embedder, reranker = LLM(original, **EXACT), LLM(cross_encoder, **EXACT)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(original), "a b c " + "m " * 5000 + "x y z"
    kept, own = "q: x y z" if side == "left" else "q: a b c", {"instruction": "q: ", "truncation_side": side}
    for cut in ({"truncate_prompt_tokens": 7}, {"max_tokens_per_doc": 3}):
        assert embedder.embed(text, **own, **cut)[0].prompt_token_ids == tokenizer.encode(kept)
    [pair] = reranker.score(text, "d", truncate_prompt_tokens=9, **own)
    assert pair.prompt_token_ids == tokenizer.encode(kept, "d")
    with pytest.raises(RequestError, match="4 tokens leave no room"):
        embedder.embed(text, truncate_prompt_tokens=4, **own)
    with pytest.raises(RequestError, match="6 tokens leave no room"):
        reranker.score(text, "d", truncate_prompt_tokens=6, **own)


def test_a_setting_that_cannot_apply_is_refused(original, cross_encoder):
    embed, score = LLM(original, **EXACT).embed, partial(LLM(cross_encoder, **EXACT).score, QUERY)
    for call, given, settings, message in [
        (embed, ["a", [5, 6]], {"instruction": "q: "}, "Token ids get no prompt"),
        (embed, "a", {"instruction": " " * 2561}, "up to 2,560 characters"),
        (embed, "a", {"instruction": ["q: "]}, "instruction must be a str"),
        (embed, "a", {"normalize": "false"}, "normalize must be a bool"),
        (embed, b"ab", {}, "cannot be bytes"),
        (embed, [b"ab"], {}, "cannot be bytes"),
        (score, "a", {"dimensions": 1}, "are for embeddings"),
        (score, "a", {"normalize": False}, "are for embeddings"),
    ]:
        with pytest.raises(RequestError, match=message):
            call(given, **settings)


def test_a_pair_is_cut_as_transformers_cuts_it(cross_encoder):
    llm, tokenizer = LLM(cross_encoder, **EXACT), transformers.AutoTokenizer.from_pretrained(cross_encoder)
    for query in ("ab", "abcdefg", "abcdefghijklmnop"):
        for length in (16, 17):
            cut = {"truncation": "longest_first", "max_length": length}
            results = llm.score(query, ["", *TEXTS], truncate_prompt_tokens=length)
            expected = tokenizer([query] * 6, ["", *TEXTS], **cut)["input_ids"]
            assert [result.prompt_token_ids for result in results] == expected
    assert_close(scores_of(results), oracle_scores(cross_encoder, query, ["", *TEXTS], **cut).sigmoid())


@pytest.mark.filterwarnings("error:--hf-overrides")
@pytest.mark.parametrize("place", ["oldest", "config", "own file"])
def test_a_cross_encoder_names_its_activation(cross_encoder, tmp_path, place):
    folder, identity = copy_of(cross_encoder, tmp_path), "torch.nn.modules.linear.Identity"
    if place == "own file":
        write_modules(folder, model_type="CrossEncoder", activation_fn=identity)
    elif place == "config":
        edit_json(folder / "config.json", sentence_transformers={"activation_fn": identity})
    else:
        edit_json(folder / "config.json", sbert_ce_default_activation_function=identity)
    assert_close(scores_of(LLM(folder, **EXACT).score(QUERY, TEXTS)), oracle_scores(cross_encoder, QUERY, TEXTS))
    if place != "own file":
        llm = LLM(folder, hf_overrides={"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, **EXACT)
        assert_close(scores_of(llm.score(QUERY, TEXTS)), oracle_scores(cross_encoder, QUERY, TEXTS).sigmoid())


def test_an_embedding_model_scores_by_cosine_with_its_prompts(bert):
    write_modules(bert, MEAN, prompts={"query": "q: ", "passage": "p: "})
    query, *documents = oracle_embeddings(bert, [f"q: {QUERY}", *(f"p: {text}" for text in TEXTS)])
    llm = LLM(bert, **EXACT)
    assert_close(scores_of(llm.score(QUERY, TEXTS)), torch.stack(documents) @ query)
    query, document = (hidden.mean(0) for hidden in oracle_hidden(bert, [f"q: {QUERY}", "p: a b"]))
    assert_close(scores_of(llm.score(QUERY, "a b c d", max_tokens_per_doc=2, normalize=False))[0], query @ document)


@pytest.mark.parametrize(("method", "least"), [("int8", 0.999), ("fp8", 0.99), ("int4", 0.9), ("nf4", 0.9)])
def test_quantization(original, method, least):
    llm = LLM(original, quantization=method, threads=1)
    cosines = (embeddings_of(llm.embed(TEXTS)) * oracle_embeddings(original, TEXTS)).sum(1)
    assert least < cosines.min() and llm.stats()["weight_bytes"] < 0.7 * (original / "model.safetensors").stat().st_size


def test_each_kind_of_model_refuses_the_other_tasks(original, cross_encoder, tiny):
    encoder = LLM(original, **EXACT)
    for call in (lambda: encoder.generate("a"), lambda: encoder.chat([{"role": "user", "content": "a"}])):
        with pytest.raises(RequestError, match="only makes embeddings"):
            call()
    with pytest.raises(RequestError, match="is a reranker"):
        LLM(cross_encoder, **EXACT).embed("a")
    with pytest.raises(RequestError, match="--convert embed"):
        LLM(tiny, **EXACT).embed("a")
    with pytest.raises(OptionError, match="load it with --quantization int8"):
        SourceModel(original)
    with pytest.raises(OptionError, match="cannot set pooling_type to 'ALL'"):
        LLM(original, pooler_config={"pooling_type": "ALL"})


REFUSALS = {
    "position_embedding_type 'alibi'": lambda folder: edit_json(
        folder / "config.json", position_embedding_type="alibi"
    ),
    "model_type 'albert'": lambda folder: edit_json(write_modules(folder, MEAN) / "config.json", model_type="albert"),
    "BertForTokenClassification": lambda folder: edit_json(
        folder / "config.json", architectures=["BertForTokenClassification"]
    ),
    "lacks the tensor .*pooler": lambda folder: edit_json(
        folder / "config.json", architectures=["BertForSequenceClassification"]
    ),
    "module .*SpladePooling": lambda folder: write_modules(folder, ("SpladePooling", {})),
    "no Pooling module": write_modules,
    "has no 1_Pooling/config.json": lambda folder: write_modules(folder, ("Pooling", None)),
    "pooling_mode in .* cannot be 'median'": lambda folder: write_modules(
        folder, ("Pooling", {"pooling_mode": "median"})
    ),
    "has no 2_Dense/model.safetensors": lambda folder: write_modules(folder, MEAN, ("Dense", {"out_features": 4})),
    "sets query_length": lambda folder: write_modules(folder, MEAN, transformer={"query_length": 32}),
    "default_prompt_name": lambda folder: write_modules(folder, MEAN, default_prompt_name="query"),
    "must be a JSON list": lambda folder: (folder / "modules.json").write_text("{"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_run_is_refused_by_name(bert, message):
    REFUSALS[message](bert)
    with pytest.raises(CheckpointError, match=message):
        LLM(bert, **EXACT)
