"""What vLLM's options do to a model and its answers."""

import json
import logging
import warnings

import pytest
import torch
from huggingface_hub import constants

from nybble import LLM, OptionError, SamplingParams
from nybble.app.batch.identity import model_key
from nybble.app.chat.chat_format import detect_chat_format
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.library import Library
from nybble.app.hosting.served import tokenizer_of
from nybble.app.vllm_options.parsers import check_parsers
from nybble.engine.options import EngineOptions
from nybble.models.checkpoint.overrides import with_overrides
from nybble.models.checkpoint.source import open_source
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.app.chat.channel_templates import HARMONY, gemma_template
from tests.app.chat.templates import SAMPLES
from tests.app.serving import KEY, running_server
from tests.quant.formats.test_readers import write_case
from tests.tiny import (
    CHAT_TEMPLATE,
    EXACT,
    copy_of,
    edit_json,
    oracle_logits,
    random_tokens,
    relative_error,
    write_tokenizer,
)

ASK = [{"role": "user", "content": "Hi"}]
MOODY = "{{ mood }}, {{ pace }}. " + CHAT_TEMPLATE
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PROMPT = random_tokens(40)


def prompt_of(llm, **options):
    [result] = llm.chat(ASK, SamplingParams(max_tokens=1, temperature=0), **options)
    return llm.get_tokenizer().decode(result.prompt_token_ids)


@pytest.fixture(scope="module")
def moody_tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), chat_template=MOODY)
    return folder


def test_llm_takes_vllms_keywords(tiny, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nybble"), "propagate", True)
    caplog.set_level(logging.INFO, "nybble")
    keywords = {"tensor_parallel_size": 1, "enable_lora": False, "offload_group_size": 0, "enforce_eager": None}
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    llm = LLM(model=tiny, **EXACT | {"dtype": torch.float32}, **keywords, max_model_len=-1, speculative_config=drafts)
    assert "anyway: --tensor-parallel-size 1, --offload-group-size 0." in caplog.text
    assert llm._engine.options == EngineOptions(**EXACT, speculative_model="ngram", num_speculative_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "one device"),
        ({"enable_mm_embeds": True}, "no video, sound or embeddings"),
        ({"tensor_paralel_size": 1}, "Did you mean tensor_parallel_size"),
        ({"hf_overrides": lambda config: config}, "must be a JSON object"),
        ({"quantization": "awq"}, "which is unquantized"),
        ({"override_generation_config": {"temprature": 1}}, "cannot set temprature"),
        ({"override_generation_config": {"top_p": 2}}, "In --override-generation-config, top_p"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_llm_refuses(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny, **EXACT, **options)


@pytest.mark.parametrize(
    ("case", "fitting", "wrong"),
    [
        ("awq-gemm", "awq_marlin", "gptq"),
        ("fp8-tensor", "fp8", "bitsandbytes"),
        ("modelopt-nvfp4", "modelopt_fp4", "awq"),
    ],
)
def test_quantization_may_name_the_stored_format(tiny, tmp_path, case, fitting, wrong):
    quantized, decoded = write_case(tiny, tmp_path, case)
    logits = LLM(quantized, **EXACT, quantization=fitting).logits(PROMPT)
    assert relative_error(logits, oracle_logits(decoded, PROMPT)) < 1e-3
    entry = ModelEntry("model", str(quantized), EngineOptions(quantization=fitting))
    assert Library(Catalog(entry), False).find("model").precision_in(entry) == "stored"
    with pytest.raises(OptionError, match=f"{wrong} does not fit .* which is {case.partition('-')[0]}"):
        LLM(quantized, **EXACT, quantization=wrong)


def test_bitsandbytes_quantizes_an_unquantized_model_to_nf4(tiny):
    first, second = (LLM(tiny, **EXACT, quantization=name).logits(PROMPT) for name in ("bitsandbytes", "nf4"))
    assert torch.equal(first, second)


@pytest.mark.parametrize("is_old_spelling", [False, True])
@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"hf_overrides": {"rope_parameters": YARN}}, YARN),
        ({"hf_overrides": {"text_config": {"rope_parameters": YARN | {"rope_theta": 50}}}}, YARN | {"rope_theta": 50}),
        ({"rope_theta": 50}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 50}),
        ({"hf_overrides": {"rope_scaling": None}}, {"rope_type": "default"}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_overridden_rope_is_that_of_an_edited_config(folder, tmp_path, is_old_spelling, options, rope):
    edited = copy_of(folder, tmp_path / "edited")
    edit_json(edited / "config.json", rope_parameters={"rope_theta": 500} | rope)
    linear = {"rope_type": "linear", "factor": 2.0}
    old, new = {"rope_scaling": linear, "rope_theta": 500}, {"rope_parameters": linear | {"rope_theta": 500}}
    edit_json(folder / "config.json", drop=["rope_parameters"], **old if is_old_spelling else new)
    llm = LLM(folder, **EXACT, **options)
    assert relative_error(llm.logits(PROMPT), oracle_logits(edited, PROMPT)) < 1e-4
    assert llm.stats()["max_model_len"] == 256 * rope.get("factor", 1)


def test_an_override_reaches_the_language_model_beside_a_tower():
    config = {"vision_config": {"depth": 1}, "text_config": {"model_type": "llama", "vocab_size": 9}}
    changed = with_overrides(config, {"max_position_embeddings": 5, "vision_config": {"width": 2}})
    assert changed["text_config"] == {"model_type": "llama", "vocab_size": 9, "max_position_embeddings": 5}
    assert changed["vision_config"] == {"depth": 1, "width": 2}
    with pytest.warns(UserWarning, match="sets rope_scalling, which"):
        with_overrides(config, {"rope_scalling": YARN})


def test_another_rope_scaling_inherits_only_the_base():
    config = {"rope_parameters": {"rope_type": "longrope", "attention_factor": 1.2, "rope_theta": 9}}
    assert with_overrides(config, {"rope_parameters": YARN})["rope_parameters"] == YARN | {"rope_theta": 9}


def test_generation_overrides_come_before_the_models_defaults(folder):
    edit_json(folder / "generation_config.json", do_sample=False, top_k=7)
    overrides = {"temperature": 0.6, "presence_penalty": 1.5, "max_new_tokens": 5}
    params = LLM(folder, **EXACT, override_generation_config=overrides).get_default_sampling_params()
    assert params == SamplingParams(temperature=0.6, top_k=7, presence_penalty=1.5, max_tokens=5)


def test_another_tokenizer_and_template_and_their_defaults(tiny, moody_tokenizer, tmp_path):
    defaults = {"mood": "calm", "pace": "slow"}
    llm = LLM(tiny, **EXACT, tokenizer=moody_tokenizer, default_chat_template_kwargs=defaults)
    assert prompt_of(llm) == "calm, slow. user: Hi</s>assistant:"
    assert prompt_of(llm, chat_template_kwargs={"pace": "fast"}).startswith("calm, fast. ")
    assert prompt_of(llm, chat_template="{{ pace }} " + CHAT_TEMPLATE).startswith("slow user")
    (file := tmp_path / "own.jinja").write_text("Own. " + CHAT_TEMPLATE)
    assert prompt_of(LLM(tiny, **EXACT, chat_template=file)).startswith("Own. user")
    with pytest.raises(OptionError, match="has no tokenizer files"):
        LLM(tiny, **EXACT, tokenizer=tmp_path)


def test_a_batch_is_outdated_by_its_tokenizer_and_overrides(tiny, tmp_path):
    def key(**options):
        return model_key(ModelEntry("tiny", str(tiny), EngineOptions(**options)), ())

    write_tokenizer(tmp_path)
    keys = [key(), key(tokenizer=tmp_path), key(hf_overrides={"rope_theta": 5})]
    write_tokenizer(tmp_path, chat_template=MOODY)
    assert len({*keys, key(tokenizer=tmp_path)}) == 4
    assert key(download_dir=tmp_path) == key()


def test_every_reader_takes_the_revision_from_the_download_dir(tiny, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write_tokenizer(folder, chat_template=MOODY)
    repository = tmp_path / "downloads/models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, files in (("main", "a" * 40, tiny), ("v1", "b" * 40, folder)):
        copy_of(files, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    pinned = {"revision": "v1", "download_dir": repository.parent}
    assert prompt_of(LLM("org/tiny", **EXACT, **pinned)).startswith(", . user")
    entry = ModelEntry("tiny", "org/tiny", EngineOptions(**pinned))
    assert tokenizer_of(entry).chat_template_text == MOODY and "b" * 40 in model_key(entry, ())
    entry = ModelEntry("tiny", "org/tiny", EngineOptions(**pinned, tokenizer_revision="main"))
    assert tokenizer_of(entry).chat_template_text == CHAT_TEMPLATE and "a" * 40 in model_key(entry, ())


def test_other_models_do_not_get_the_first_ones_files():
    options = EngineOptions(revision="v1", tokenizer="org/words", hf_overrides={"a": 1}, download_dir="/data")
    catalog = Catalog(ModelEntry("first", "org/first", options), allowed=["org/second"])
    assert catalog.find("org/second").options == EngineOptions(download_dir="/data")
    assert catalog.entry("again", "org/first").options == options


@pytest.mark.parametrize(
    ("template", "tool_parser", "reasoning_parser"),
    [
        (SAMPLES["thinking"].template, "hermes", "qwen3"),
        (SAMPLES["no-tools"].template, "hermes", None),
        (SAMPLES["qwen-xml"].template, "qwen3_coder", None),
        (SAMPLES["llama"].template, "llama3_json", None),
        (SAMPLES["mistral-list"].template, "mistral", None),
        (SAMPLES["mistral-args"].template, "mistral", None),
        (HARMONY, "openai", "openai_gptoss"),
        (gemma_template(), "gemma4", "gemma4"),
    ],
    ids=range(8),
)
def test_only_the_templates_own_parsers_pass_silently(tiny, template, tool_parser, reasoning_parser):
    chat_format = detect_chat_format(load_tokenizer(open_source(tiny), False, template), [1])

    def is_silent(*parsers):
        with warnings.catch_warnings(record=True, action="always") as caught:
            check_parsers(chat_format, *parsers)
        return not caught

    tool_parsers = ("hermes", "qwen3_coder", "llama3_json", "mistral", "openai", "gemma4", "pythonic")
    assert [name for name in tool_parsers if is_silent(name, None)] == [tool_parser]
    silent = [name for name in ("qwen3", "openai_gptoss", "gemma4", "mistral") if is_silent(None, name)]
    assert silent == ([reasoning_parser] if reasoning_parser else [])


@pytest.mark.long
def test_a_pasted_line_from_start_to_answer(tiny, moody_tokenizer, tmp_path):
    flags = [
        *("--served-model-name", "first", "second", "--api-key", KEY, "other-key", "--no-ui", "-tp", "1"),
        *("--tokenizer", moody_tokenizer, "--default-chat-template-kwargs", json.dumps({"mood": "calm", "pace": "a"})),
        *("--override-generation-config.max_new_tokens", "3", "--override-generation-config.temperature", "0"),
        *("--rope_scaling", json.dumps(YARN), "--max-model-len", "1K", "--tool-call-parser", "mistral"),
    ]
    with running_server(tiny, tmp_path, *flags) as server:
        cards = server.http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("first", 1024), ("second", 1024)]
        body = {"model": "second", "messages": ASK, "chat_template_kwargs": {"pace": "b"}}
        for key, status in (("wrong", 401), (KEY, 200), ("other-key", 200)):
            asked = body | {"max_tokens": 9, "ignore_eos": True}
            reply = server.http.post("/v1/chat/completions", json=asked, headers={"Authorization": f"Bearer {key}"})
            assert reply.status_code == status
        assert (reply.json()["model"], reply.json()["usage"]["completion_tokens"]) == ("first", 3)
        tokens = server.http.post("/tokenize", json=body).json()["tokens"]
        assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].startswith("calm, b. user")
        log = server.log.read_text()
    assert "anyway: --tensor-parallel-size 1." in log and "Warning: --tool-call-parser mistral is not" in log
