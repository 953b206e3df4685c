"""Embedders and rerankers as GGUF files, against the models that they were made from."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from nybble import LLM, CheckpointError
from tests.gguf_files import write_gguf
from tests.models.gguf.converting import convert
from tests.pooling import (
    PIECES,
    TEXTS,
    assert_close,
    embeddings_of,
    oracle_embeddings,
    oracle_scores,
    scores_of,
    write_model,
)
from tests.tiny import VOCAB_SIZE, load_oracle, random_tokens, write_tiny

EXACT = {"dtype": "float32", "threads": 1}
NAMES = {
    r"^(bert|roberta)\.": "",
    r"embeddings.word_embeddings": "token_embd",
    r"embeddings.position_embeddings": "position_embd",
    r"embeddings.token_type_embeddings": "token_types",
    r"embeddings.LayerNorm|emb_ln": "token_embd_norm",
    r"encoder.layers?": "blk",
    r"attention.self.(q|k|v)\w+": r"attn_\1",
    r"attn.Wqkv": "attn_qkv",
    r"attention.output.dense|attn.out_proj": "attn_output",
    r"attention.output.LayerNorm|norm1": "attn_output_norm",
    r"intermediate.dense|mlp.fc11": "ffn_up",
    r"mlp.fc12": "ffn_gate",
    r"output.dense|mlp.fc2": "ffn_down",
    r"output.LayerNorm|norm2": "layer_output_norm",
    r"classifier.dense": "cls",
    r"classifier(.out_proj)?": "cls.output",
}


def write_encoder(folder, architecture, settings, vocabulary, skipped_positions=0):
    """As llama.cpp's converter does."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith("pooler"):
            tensors[name] = tensor[skipped_positions if name.startswith("position") else 0 :].squeeze(0).numpy()
    tensors |= {name: values.reshape(1) for name, values in tensors.items() if not values.ndim}
    sizes = {"block_count": 2, "embedding_length": 64, "feed_forward_length": 96, "attention.head_count": 4}
    usual = {
        "context_length": 320 - skipped_positions,
        "attention.layer_norm_epsilon": 1e-12,
        "attention.causal": False,
    }
    metadata = {f"{architecture}.{key}": value for key, value in (sizes | usual | settings).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return write_gguf(folder / "model.gguf", metadata, tensors, architecture)


def wordpiece():
    tokens = [piece if piece[0] == "[" else piece[2:] if piece[0] == "#" else f"\u2581{piece}" for piece in PIECES]
    tokens += [f"[PAD{index}]" for index in range(len(tokens), VOCAB_SIZE)]
    return {
        "model": "bert",
        "tokens": tokens,
        "token_type": [3] * 5 + [1] * (VOCAB_SIZE - 5),
        "normalizer.lowercase": True,
    }


@pytest.mark.parametrize(
    ("family", "settings", "pool"),
    [
        ("bert", {"pooling_type": 2}, lambda rows: rows[0]),
        ("nomic_bert", {"pooling_type": 1, "rope.freq_base": 1000.0}, lambda rows: rows.mean(0)),
    ],
)
def test_an_encoder(tmp_path, family, settings, pool):
    folder, texts = write_model(tmp_path, family), [*TEXTS, "A Café [SEP] 9"]
    path = write_encoder(folder, family.replace("_", "-"), settings, wordpiece())
    assert_close(embeddings_of(LLM(path, **EXACT).embed(texts)), oracle_embeddings(folder, texts, pool))


def test_a_reranker_of_xlm_roberta(tmp_path):
    folder = write_model(tmp_path, "xlm-roberta", transformers.AutoModelForSequenceClassification)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "\u2581the", "at", *"abcdefghijklmnopqrstuvwxyz"]
    scores = [-1 - index / 10 for index in range(len(tokens))]
    original = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), 3))
    original.pre_tokenizer, original.post_processor = (
        pre_tokenizers.Metaspace(),
        processors.RobertaProcessing(("</s>", 2), ("<s>", 0)),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=original).save_pretrained(folder)
    path = write_encoder(
        folder,
        "bert",
        {"classifier.output_labels": ["LABEL_0"]},
        {"model": "t5", "tokens": tokens, "scores": scores},
        2,
    )
    assert_close(
        scores_of(LLM(path, **EXACT).score("the hat", TEXTS)), oracle_scores(folder, "the hat", TEXTS).sigmoid()
    )


def test_a_reranker_of_bert_has_lost_a_layer(tmp_path):
    folder = write_model(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    with pytest.raises(CheckpointError, match=r"lacks cls\.weight"):
        LLM(write_encoder(folder, "bert", {}, wordpiece()))


def test_a_decoder_with_a_pooling_type(tmp_path):
    folder, prompt = write_tiny(tmp_path / "model", "qwen3", head_dim=16), random_tokens(20)
    path = convert(folder)[0].changed({"pooling_type": 3}).write(tmp_path / "model.gguf")
    with torch.no_grad():
        expected = load_oracle(folder).model(torch.tensor([prompt])).last_hidden_state[:, -1]
    assert_close(embeddings_of(LLM(path, **EXACT).embed(prompt, normalize=False)), expected)


def test_qwen3_reranker_has_two_rows_of_its_head(tmp_path):
    folder = write_tiny(tmp_path / "model", "qwen3", head_dim=16, max_position_embeddings=512)
    model, stored = load_oracle(folder), json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(stored["vocab"]),
        "merges": [*map(" ".join, stored["merges"])],
    }
    settings = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    converted = convert(folder)[0].changed(settings, {"cls.output.weight": model.lm_head.weight[5:7].detach().numpy()})
    path = converted.write(
        tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )
    llm = LLM(path, **EXACT)
    [result] = llm.score("who?", "a cat")
    assert "<Query>: who?\n<Document>: a cat<|im_end|>" in llm.get_tokenizer().decode(result.prompt_token_ids)
    with torch.no_grad():
        assert_close(
            result.outputs.score, model(torch.tensor([result.prompt_token_ids])).logits[0, -1, 5:7].softmax(0)[0]
        )
