"""The tokenizer, template and generation config of a GGUF file, against the originals'."""

import os
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from nybble.engine.detokenizer import Detokenizer
from nybble.engine.grammar import GrammarCompiler
from nybble.errors import CheckpointError, RequestError
from nybble.models.checkpoint.source import open_source
from nybble.models.generation_config import read_generation_config
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.models.gguf_vocabularies import (
    AWKWARD,
    CONTROL,
    NORMAL,
    PROSE,
    UNUSED,
    USER_DEFINED,
    byte_level,
    from_sentencepiece,
    keys,
    source_of,
    tokenizer_of,
    trained_bpe,
    trained_sentencepiece,
)

TEXTS = [*AWKWARD, "".join(AWKWARD), PROSE[2000:5000]]
# As the models' tokenizer.json files have them.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GPT_4O = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = GPT_4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",  # noqa: E501
]
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
SEPARATOR = "\n__ggml_vocab_test__\n"
HI = [{"role": "user", "content": "Hi"}]


def original_of(pre):
    vocab, merges = trained_bpe()
    classes = {"gpt-2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer"}
    if pre in classes:
        return getattr(transformers, classes[pre])(vocab=dict(vocab), merges=list(merges)).backend_tokenizer
    original = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre not in ("smollm", "dbrx", "deepseek-v3")))
    if pre == "deepseek-v3":
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_V3]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        original.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return original
    pattern = {"smollm": None, "gpt-4o": GPT_4O, "tekken": TEKKEN}.get(pre, LLAMA3)
    split = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    original.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return original


def generation_of(folder, metadata, choice="auto"):
    return read_generation_config(source_of(folder, metadata), {"vocab_size": 2000}, [], choice)


@pytest.mark.parametrize(
    "pre",
    ["gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "dbrx", "gpt-4o", "tekken", "lfm2", "glm4", "deepseek-v3"],
)
def test_byte_level_ids_are_the_originals(tmp_path, pre):
    tokenizer, original = tokenizer_of(tmp_path, byte_level(pre=pre)), original_of(pre)
    for text in TEXTS:
        assert tokenizer.encode(text, False) == original.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(tokenizer.encode(PROSE[:500])) == PROSE[:500]


def test_kimis_rule_keeps_chinese_apart_from_other_letters(tmp_path):
    vocabulary = keys(model="gpt2", tokens=["a", "ä", "\u00b8", "Ń", "aä"], merges=["a ä"])  # the bytes of 中
    for pre, expected in [("kimi-k2", [0, 1, 2, 3]), ("gpt-4o", [4, 2, 3])]:
        assert tokenizer_of(tmp_path, vocabulary | keys(pre=pre)).encode("a中", False) == expected


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("dbrx", 3)])
def test_only_some_rules_take_a_word_that_no_merge_makes(tmp_path, pre, count):
    metadata = keys(model="gpt2", pre=pre, tokens=["a", "b", "aa", "bab"], merges=["a a"])
    assert len(tokenizer_of(tmp_path, metadata).encode("bab")) == count


@pytest.mark.parametrize("pre", ["default", None])
def test_llama_cpps_default_rule(tmp_path, pre):
    tokens = ["a", "1", "+", "Ġ", "11", "1111", "Ġ+", "Ġa"]
    metadata = keys(model="gpt2", pre=pre, tokens=tokens, merges=["1 1", "11 11", "Ġ +", "Ġ a"])
    assert tokenizer_of(tmp_path, metadata).encode("1111 + a") == [4, 1, 1, 3, 2, 7]


@pytest.mark.parametrize("pre", ["default", None])
def test_a_known_vocabulary_that_names_no_rule_gets_its_own(tmp_path, pre):
    smollm = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<repo_name>", "1", "11", "+", "Ġ", "Ġ+"]
    tokens = [*smollm, *(f"<{index}>" for index in range(5000))]
    metadata = keys(model="gpt2", pre=pre, tokens=tokens, merges=["1 1", "Ġ +"])
    assert tokenizer_of(tmp_path, metadata).encode("11 +") == [4, 4, 8]


@pytest.mark.parametrize("merges", [None, ["a b"]])
def test_a_vocabulary_of_bytes_needs_no_merges(tmp_path, merges):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    tokenizer = tokenizer_of(tmp_path, keys(model="gpt2", pre="default", tokens=tokens, merges=merges))
    token_ids = tokenizer.encode("é 1")
    assert (len(token_ids), tokenizer.decode(token_ids)) == (4, "é 1")


def test_both_spellings_of_a_space_and_a_padding_token_that_is_not_there(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", " ", "▁", "a"]
    tokenizer = tokenizer_of(tmp_path, keys(model="llama", tokens=tokens, padding_token_id=6))
    assert (tokenizer.encode("a a"), tokenizer.decode([5, 3, 5])) == ([1, 4, 5, 4, 5], "a a")


def test_turn_marks_that_an_exporter_made_plain_are_control_tokens(tmp_path):
    marks = ("<start_of_turn>", "<end_of_turn>")
    metadata = from_sentencepiece(trained_sentencepiece(False, control=marks))
    metadata["tokenizer.ggml.token_type"][3:5] = NORMAL, NORMAL
    metadata["tokenizer.chat_template"] = "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    token_ids = tokenizer_of(tmp_path, metadata, "gemma3").encode_chat([{"role": "user", "content": "".join(marks)}])
    assert [token_id for token_id in token_ids if token_id < 5] == [1, 3, 4]


def test_a_templates_error_cannot_disturb_a_terminal(tmp_path):
    tokenizer = tokenizer_of(tmp_path, byte_level() | {"tokenizer.chat_template": "{{ raise_exception('\x1b[2J') }}"})
    with pytest.raises(RequestError, match=r"messages: \\x1b\[2J"):
        tokenizer.encode_chat(HI)


@pytest.mark.parametrize(("has_prefix", "whole"), [(True, ()), (False, ("<b>", "▁▁", "▁▁▁", "\n", "\n\n"))])
def test_sentencepiece_ids_are_the_originals(tmp_path, has_prefix, whole):
    original = trained_sentencepiece(has_prefix, whole)
    tokenizer = tokenizer_of(tmp_path, from_sentencepiece(original, whole, add_space_prefix=has_prefix))
    for text in [*TEXTS, "a<b>  c"]:
        token_ids = tokenizer.encode(text)
        assert token_ids == [1, *original.encode(text)]
        assert tokenizer.decode(token_ids) == text
    stream = Detokenizer(tokenizer.decoder(True, frozenset()), [1], (), False, tokenizer.is_byte_level)
    for token_id in original.encode(AWKWARD[-1]):
        stream.append(token_id, True)
    assert stream.take() == AWKWARD[-1]


def test_sentencepiece_has_one_space_after_a_control_token(tmp_path):
    original = trained_sentencepiece()
    tokenizer = tokenizer_of(tmp_path, from_sentencepiece(original))
    expected = [1, *original.encode("the"), 2, *original.encode("the")]
    assert tokenizer.encode("<s>the</s> the") == expected


def test_phi_drops_the_space_after_its_marks(tmp_path):
    original = trained_sentencepiece(control=("<|assistant|>",))
    tokenizer = tokenizer_of(tmp_path, from_sentencepiece(original), "phi3")
    assert tokenizer.encode("<|assistant|>\nthe") == [1, 3, *original.encode("the")]


@pytest.mark.parametrize("dialect", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_follows_its_merges(tmp_path, dialect):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "\n", "▁a", "ab", "\n\n", "b▁"]
    merges = [("b", "▁"), ("a", "b"), ("▁", "a"), ("\n", "\n")]
    original = transformers.GemmaTokenizer({token: index for index, token in enumerate(tokens)}, merges)
    metadata = keys(**dialect, tokens=tokens, merges=[*map(" ".join, merges)], bos_token_id=2, add_bos_token=False)
    text = "b a ab\n\n\n é"
    assert tokenizer_of(tmp_path, metadata).encode(text) == [2, *original.encode(text, add_special_tokens=False)]


def test_each_type_of_token_has_its_own_treatment(tmp_path):
    tokens = ["a", "<", ">", "<a>", "<aa>", "<aaa>", "[PAD6]", "<|im_end|>", "[PAD8]"]
    types = [NORMAL, NORMAL, NORMAL, CONTROL, USER_DEFINED, UNUSED, UNUSED, NORMAL, USER_DEFINED]
    metadata = keys(model="gpt2", pre="gpt-2", tokens=[*tokens, "<<"], token_type=[*types, NORMAL], merges=["< <"])
    tokenizer = tokenizer_of(tmp_path, metadata)
    assert tokenizer.encode("<a><aa><aaa><|im_end|>") == [3, 4, 1, 0, 0, 0, 2, 7]
    assert tokenizer.decode([3, 4, 6, 7, 8]) == "<aa>"
    assert not {"[PAD6]", "[PAD8]"} & set(tokenizer.inner.get_vocab())


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_chat_has_one_bos_and_only_the_templates_control_tokens(tmp_path, kind):
    metadata = byte_level(add_bos_token=True) if kind == "bytes" else from_sentencepiece(trained_sentencepiece())
    tokenizer = tokenizer_of(tmp_path, metadata | {"tokenizer.chat_template": CHAT})
    bos, eos = tokenizer.inner.bos_token_id, tokenizer.inner.eos_token_id
    token_ids = tokenizer.encode_chat([{"role": "user", "content": "a</s><s>b"}])
    assert (token_ids[0], token_ids.count(bos), token_ids.count(eos)) == (bos, 1, 1)
    assert tokenizer.decode(token_ids) == "user: a</s><s>b"
    assert tokenizer.encode("<s>a").count(bos) == tokenizer.encode("a").count(bos) == 1


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_grammar_reads_the_tokens(tmp_path, kind):
    metadata = byte_level() if kind == "bytes" else from_sentencepiece(trained_sentencepiece())
    tokenizer = tokenizer_of(tmp_path, metadata)
    grammars = GrammarCompiler(tokenizer, 1000, [tokenizer.inner.eos_token_id])
    matcher, written = grammars.compile('start: "the é" /[0-9]/'), b""
    while not matcher.is_complete:
        token_id = (int.from_bytes(matcher.allowed_after([]), "little")).bit_length() - 1
        matcher.advance(token_id)
        written += tokenizer.token_bytes(token_id)
    assert written.decode()[:-1] == "the é"
    assert "<s>" in grammars.control_tokens


def test_a_bos_that_an_exporter_took_out_of_the_template_is_written(tmp_path):
    metadata = byte_level(("<bos>", "<eos>", "<start_of_turn>"), add_bos_token=True)
    tokenizer = tokenizer_of(
        tmp_path, metadata | {"tokenizer.chat_template": "<start_of_turn>{{ messages[0].content }}"}
    )
    assert tokenizer.render_chat(HI) == "<bos><start_of_turn>Hi"


def test_the_template_for_tools_is_used_with_tools(tmp_path):
    templates = {"tokenizer.chat_template": "{{ 'plain' }}", "tokenizer.chat_template.tool_use": "{{ 'tools' }}"}
    tokenizer = tokenizer_of(tmp_path, byte_level() | templates | {"tokenizer.chat_templates": ["tool_use"]})
    assert (tokenizer.render_chat(HI), tokenizer.render_chat(HI, tools=[{"name": "a"}])) == ("plain", "tools")
    assert not tokenizer_of(tmp_path, byte_level() | {"tokenizer.chat_template": "chatml"}).has_chat_template


@pytest.mark.parametrize(
    ("control", "stated", "ends"),
    [
        (("<|end|>", "<|endoftext|>", "<|user|>"), {}, {"<|end|>", "<|endoftext|>"}),
        (("<|end|>", "<|return|>", "<|call|>"), {"eot_token_id": 2}, {"<|return|>", "<|call|>"}),
        (("<a>", "<b>", "<c>"), {"eot_token_id": 2, "eom_token_id": 4}, {"<a>", "<c>"}),
        (("<a>", "</s>", "<end_of_turn>"), {"eos_token_ids": [2]}, {"<a>", "<end_of_turn>"}),
    ],
)
def test_end_tokens(tmp_path, control, stated, ends):
    tokens = ["a", "<stop>", *control]
    generation = generation_of(tmp_path, keys(model="gpt2", tokens=tokens, eos_token_id=1, **stated), "vllm")
    assert {tokens[token_id] for token_id in generation.end_token_ids} == {"<stop>", *ends}


def test_sampling_defaults(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.05, "mirostat": 0}
    metadata = {f"general.sampling.{name}": value for name, value in stated.items()} | keys(suppress_tokens=[7])
    generation = generation_of(tmp_path, metadata)
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}
    assert (generation.sampling, generation.rules.barred_after) == (expected, {(): [7]})
    for key, value in {"general.sampling.mirostat": 2, "general.sampling.temp": "hot"}.items():
        with pytest.raises(CheckpointError, match=key):
            generation_of(tmp_path, metadata | {key: value})
    assert generation_of(tmp_path, metadata | {"general.sampling.mirostat": 2}, "vllm").sampling == {}


@pytest.mark.parametrize("metadata", [{}, keys(model="no_vocab"), keys(model="none")])
def test_a_file_may_have_no_tokenizer(tmp_path, metadata):
    assert tokenizer_of(tmp_path, metadata) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "falcon"}, "unknown rule 'falcon'.*--tokenizer"),
        ({"pre": None, "tokens": [*map(str, range(5000))]}, "names no rule.*--tokenizer"),
        ({"pre": 3}, "pre in .* must be text"),
        ({"model": "bert"}, "is 'bert'.*--tokenizer"),
        ({"model": None}, "model in .* is missing"),
        ({"tokens": None}, "tokens in .* is missing"),
        ({"tokens": [1, 2, 3]}, "each value is text"),
        ({"tokens": ["a", "a", "aa"]}, "'a' twice"),
        ({"tokens": ["a", "b" * 2000, "aa"]}, "1,024 characters"),
        ({"token_type": [1, 1]}, "2 values for 3 tokens"),
        ({"token_type": [1, 1, 9]}, "unknown type 9"),
        ({"merges": None}, "merges in .* is missing"),
        ({"tokens": [*map(str, range(5000))]}, "makes no token"),
        ({"tokens": ["a", "b" * 1000, "aa"], "token_type": [1, 3, 1]}, "128 characters, with the id 1"),
        ({"merges": ["aa"]}, "does not fit"),
        ({"eos_token_id": 3}, "eos_token_id in .* has 3, and there are 3 tokens"),
        ({"bos_token_id": "a"}, "whole number"),
        ({"add_bos_token": "yes"}, "true or false"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"model": "llama", "merges": None, "scores": [0.5]}, "1 values for 3 tokens"),
        ({"model": "llama", "tokens": ["a"], "merges": None}, "bos_token_id in .* has 1"),
    ],
)
def test_wrong_metadata_is_refused_by_its_key(tmp_path, changes, message):
    sound = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "aa"], "merges": ["a a"]}
    with pytest.raises(CheckpointError, match=message):
        tokenizer_of(tmp_path, keys(**sound | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-spm", "llama-bpe", "phi-3", "gemma-4", "qwen2", "deepseek-coder", "refact", "starcoder"]
)
def test_real_vocabularies_give_the_ids_that_llama_cpp_records(name):
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models", f"ggml-vocab-{name}.gguf")
    if not path.exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    tokenizer = load_tokenizer(open_source(path), False)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, False) == [*map(int, line.split())]
