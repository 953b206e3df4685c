"""Folders that sentence-transformers saved, and published models, against what it makes of them."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from nybble import LLM
from tests.pooling import TEXTS, assert_close, embeddings_of, scores_of, write_model
from tests.quant.quantizing import TEXT
from tests.tiny import write_tiny, write_tokenizer

EXACT = {"dtype": "float32", "threads": 1}
PROMPTS = {"prompts": {"query": "find: ", "document": "text: "}, "default_prompt_name": "document", "device": "cpu"}
PAIRS = [("which one?", text) for text in TEXTS]


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_saved_embedder(tmp_path, family):
    first = modules.Transformer(str(write_model(tmp_path / "base", family)), max_seq_length=32)
    first.tokenizer.pad_token = first.tokenizer.pad_token or "</s>"
    pooling = modules.Pooling(64, ("weightedmean", "cls", "max", "lasttoken"), include_prompt=False)
    later = modules.Dense(256, 48, use_residual=True), modules.LayerNorm(48), modules.Normalize(), modules.Dense(48, 8)
    model = SentenceTransformer(modules=[first, pooling, *later], **PROMPTS)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    llm, texts = LLM(tmp_path / "saved", **EXACT), TEXTS if family == "bert" else ["a", "two words"]
    for name in (None, "query"):
        expected = model.encode(texts, prompt_name=name, convert_to_tensor=True)
        assert_close(embeddings_of(llm.embed(texts, prompt_name=name, truncate_prompt_tokens=-1)), expected)


def test_a_saved_cross_encoder(tmp_path):
    base = write_model(tmp_path / "base", auto=transformers.AutoModelForSequenceClassification)
    model = CrossEncoder(str(base), activation_fn=torch.nn.Tanh(), **PROMPTS)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    got = LLM(tmp_path / "saved", **EXACT).score(*zip(*PAIRS, strict=True))
    assert_close(scores_of(got), model.predict(PAIRS, convert_to_tensor=True))


def test_a_saved_reranker_that_scores_by_logits(tmp_path):
    base = write_tiny(tmp_path / "base", "qwen3", vocab_size=296)
    write_tokenizer(base, chat_template="{% for m in messages %}{{ m.role }}={{ m.content }}</s>{% endfor %}ok?")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>")
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(base)
    model = CrossEncoder(str(base), **PROMPTS)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    got = LLM(tmp_path / "saved", **EXACT).score(*zip(*PAIRS, strict=True))
    assert_close(scores_of(got), model.predict(PAIRS, convert_to_tensor=True))


def passages():
    words = TEXT.read_text().split()
    return [*(" ".join(words[count : 2 * count]) for count in (1, 7, 30, 120)), "", " Ça coûte 5€ — 東京 [SEP] 🙂\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"],
)
def test_a_published_embedder(name):
    expected = SentenceTransformer(name, device="cpu").encode(passages(), convert_to_tensor=True)
    assert_close(embeddings_of(LLM(name, threads=1).embed(passages())), expected)
    quantized = embeddings_of(LLM(name, quantization="int8", threads=1, weights_cache_size=0).embed(passages()))
    assert torch.cosine_similarity(quantized, expected).min() > 0.995


@pytest.mark.slow
def test_a_published_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "how does it work?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in passages()], convert_to_tensor=True)
    assert_close(scores_of(LLM(name, threads=1).score(query, passages())), expected, 1e-3)
