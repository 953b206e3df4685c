"""The tokenizer, the template, the stop tokens and the defaults for sampling."""

import gguf
import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nybble import LLM, OptionError, quantize
from nybble.models.checkpoint.source import open_source
from nybble.models.generation_config import read_generation_config
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.models.gguf_vocabularies import AWKWARD, PROSE, trained_bpe, trained_sentencepiece
from tests.quant.gguf.cases import write_file
from tests.quant.gguf.programs import last_logits, tokenize
from tests.tiny import CHAT_TEMPLATE, EXACT, edit_json, relative_error, write_tiny

LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA_3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEXTS = [PROSE[5000:8000], *(f"a{text}" for text in AWKWARD)]


def tiny(folder):
    return write_tiny(
        folder, tokenizer=False, vocab_size=1024, num_hidden_layers=1, bos_token_id=None, eos_token_id=None
    )


def byte_level(folder, first_step, use_regex=False, normalizer=None, **options):
    backend = Tokenizer(models.BPE(*trained_bpe(), **options))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([first_step, to_bytes]), decoders.ByteLevel()
    backend.normalizer = normalizer
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tiny(folder))
    return folder


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def sentencepiece(folder, tokenizer_class, **options):
    (tiny(folder) / "tokenizer.model").write_bytes(trained_sentencepiece(**options).serialized_model_proto())
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, **roles)
    return folder


KINDS = {
    "llama-bpe": lambda folder: byte_level(folder, split(LLAMA_3), ignore_merges=True),
    "qwen2": lambda folder: byte_level(folder, split(LLAMA_3.replace("{1,3}", "")), normalizer=normalizers.NFC()),
    "smollm": lambda folder: byte_level(folder, pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "with a space": lambda folder: sentencepiece(folder, "LlamaTokenizer"),
    "without a space": lambda folder: sentencepiece(folder, "GemmaTokenizer", add_dummy_prefix=False),
}


def metadata_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_gives_the_originals_tokens(tmp_path, kind):
    folder = KINDS[kind](tmp_path / "model")
    path, _ = write_file(folder, gguf_type="F16")
    original, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(open_source(path), False)
    texts = [*TEXTS, "a<think>b"]
    assert [*map(ours.encode, texts)] == [*map(original.encode, texts)]
    assert metadata_of(path).get("tokenizer.ggml.pre") == (None if "space" in kind else kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_originals_tokens(tmp_path, kind):
    folder = KINDS[kind](tmp_path / "model")
    path, _ = write_file(folder, gguf_type="F16")
    text = " ".join(text for text in TEXTS if "\u0301" not in text)  # llama.cpp does not normalize
    assert tokenize(path, text) == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.slow
def test_smollm2_runs_alike_in_llama_cpp(tmp_path):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model.gguf"
    quantize(name, path, method="rtn", samples=1, seq_len=32)
    original = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Name three rivers."}]
    text = original.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenize(path, PROSE + text) == original.encode(PROSE + text)
    assert load_tokenizer(open_source(path), False).encode_chat(chat) == original.encode(text)
    logits, token_ids = last_logits(path, PROSE[:300])
    assert relative_error(logits, LLM(path, **EXACT).logits(token_ids)[-1]) < 0.1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: byte_level(folder, split(r"\w+")), "splits text"),
        (lambda folder: byte_level(folder, split(LLAMA_3), normalizer=normalizers.Lowercase()), "changes or merges"),
    ],
)
def test_a_tokenizer_that_a_file_cannot_record_is_refused(tmp_path, make, cause):
    with pytest.raises(OptionError, match=f"its tokenizer {cause}"):
        write_file(make(tmp_path / "model"), on_progress=pytest.fail)


def test_unused_rows_stay_unused_in_a_file_that_is_made_from_a_file(tmp_path):
    first, _ = write_file(write_tiny(tmp_path / "model", num_hidden_layers=1, vocab_size=320), gguf_type="F16")
    second, _ = write_file(first, "second.gguf", gguf_type="F16")
    before, after = (metadata_of(path)["tokenizer.ggml.token_type"] for path in (first, second))
    assert before[-1] == gguf.TokenType.UNUSED and after == before


def test_templates_stops_and_sampling_travel(tmp_path):
    folder = write_tiny(tmp_path / "my-phi3", num_hidden_layers=1)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    stops = ["User:", 'say "no"\nFROM other', 'a """ b']
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    ends = [1, 260, 261, 262]
    edit_json(folder / "generation_config.json", do_sample=True, eos_token_id=ends, stop_strings=stops, **sampling)
    path, report = write_file(folder, "my model.gguf", method="rtn")
    metadata = metadata_of(path)
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == ends[:3]
    assert (metadata["general.name"], metadata["general.license"]) == ("my-phi 3", "mit")
    served = read_generation_config(open_source(path), {"vocab_size": 288}, [])
    assert (served.end_token_ids, served.sampling) == (set(ends), sampling)
    assert (tmp_path / "Modelfile").read_text() == (
        "FROM ./my model.gguf\nPARAMETER temperature 0.6\nPARAMETER top_p 0.9\nPARAMETER top_k 20\n"
        "PARAMETER repeat_penalty 1.1\n"
        + "".join(f'PARAMETER stop "{stop}"\n' for stop in ("</s>", "ta", "tr", "td", "User:"))
        + 'PARAMETER stop """say "no"\nFROM other"""\n'
    )
    assert "llama.cpp does not stop at td" in report.notes[0] and 'a """ b' in report.notes[1]
