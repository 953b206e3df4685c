"""Has transformers load a checkpoint's tokenizer, from clean copies of its files."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import MORE_TEMPLATES
from nybble.models.checkpoint.source import Source

SETTINGS_FILES = ("special_tokens_map.json", "added_tokens.json")
OTHER_VOCABULARY_FILES = ("tekken.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt", "vocab.txt")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # multimodal models keep their template in these
CONFIG_KEYS = ("model_name", "tokenizer_class", "transformers_version")  # what transformers picks a tokenizer by
MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def load_transformers_tokenizer(source: Source, trust_remote_code: bool) -> Any:
    """None for a checkpoint without tokenizer files."""
    settings = source.read_json("tokenizer_config.json") or {}
    for key in ("model_max_length", "max_len"):  # nybble needs neither, and text there would fail every prompt
        if not isinstance(settings.get(key), int | float):
            settings.pop(key, None)
    code_files = _code_files(settings)
    vocabulary = ["tokenizer.json"] if source.has("tokenizer.json") else [*filter(source.has, OTHER_VOCABULARY_FILES)]
    vocabulary += filter(source.has, map(str, settings.get("fast_tokenizer_files") or ()))
    if "tekken.json" in vocabulary:  # it names no roles for its special tokens, and templates write these two
        settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    if code_files and not vocabulary and not trust_remote_code:
        raise _needs_remote_code(source, code_files)
    if not vocabulary and not code_files:
        return None
    if trust_remote_code and code_files:
        vocabulary += [*code_files, *(name for name in source.listing() if name.endswith((".py", ".tiktoken", ".txt")))]
    stored = source.read_json("config.json") or {}
    config = {key: stored[key] for key in CONFIG_KEYS if isinstance(stored.get(key), str)}
    if model_type := str(stored.get("model_type", "")).lower():
        config["model_type"] = model_type
    # transformers would stumble on a byte-order mark, and might go to the network.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        for name in filter(source.has, {*SETTINGS_FILES, "chat_template.jinja", *vocabulary}):
            _copy(source, name, Path(folder, Path(name).name))
        try:
            tokenizer = _load(folder, source.name, model_type, trust_remote_code, bool(code_files))
        except Exception as error:
            if code_files and not trust_remote_code:
                raise _needs_remote_code(source, code_files) from None
            if "tokenizer.model" in vocabulary and not find_spec("sentencepiece"):
                raise CheckpointError(
                    f"{source.name} has tokenizer.model and no tokenizer.json. "
                    "To read it, run `pip install sentencepiece protobuf`."
                ) from None
            reason = " ".join(str(error).replace(folder, source.name).split())
            advice = "" if isinstance(error, ImportError) else " Download it again."
            raise CheckpointError(
                f"The tokenizer of {source.name} ({', '.join(vocabulary)}) does not load: {reason}{advice}"
            ) from None
    tokenizer.chat_template = _templates(source, tokenizer.chat_template, "vision_config" in stored)
    return tokenizer


def _copy(source: Source, name: str, copy: Path) -> None:
    if name in SETTINGS_FILES:
        copy.write_text(json.dumps(source.read_json(name)))
    elif name.endswith(".model"):
        data = source.path(name).read_bytes()
        source.refuse_pointer(name, data)
        copy.write_bytes(data)
    else:
        copy.write_text(source.read_text(name), encoding="utf-8")


def _load(folder: str, name: str, model_type: str, trust_remote_code: bool, has_code: bool) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    try:
        config = AutoConfig.from_pretrained(folder)
    except ValueError:  # a type that transformers does not know
        config = PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = name  # it repairs some tokenizers by the name of their repository
    serialized = Path(folder, "tokenizer.json")
    is_byte_level = serialized.exists() and b'"ByteLevel"' in serialized.read_bytes()
    # Mistral's byte-level tokenizers were published with another model's pattern for splitting words.
    is_tekken = model_type in MISTRAL_TYPES and is_byte_level and b'"<s>"' in serialized.read_bytes()
    repairs: dict[str, Any] = {"fix_mistral_regex": True} if is_tekken else {}
    tokenizer = AutoTokenizer.from_pretrained(  # mistral-common's own class runs no template
        folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False, **repairs
    )
    if is_byte_level and not has_code and type(tokenizer).__name__ == "LlamaTokenizer":
        # That class assumes SentencePiece, and would lose every space. Older transformers know this only by name.
        return TokenizersBackend.from_pretrained(folder, **repairs)
    return tokenizer


def _templates(source: Source, own: str | dict[str, str] | None, has_tower: bool) -> str | dict[str, str] | None:
    """The tokenizer's own or else the processor's, and the one for tools if that is apart.

    In a vision model, tokenizer_config.json may still have the template of the language model that it was made from.
    """
    may_be_stale = has_tower and not source.has("chat_template.jinja")
    for name in PROCESSOR_FILES:
        if own and not may_be_stale:
            break
        processors = (source.read_json(name) or {}).get("chat_template")
        would_lose_tools = "tools" in str(own) and "tools" not in str(processors)
        own = processors if processors and not would_lose_tools else own
        if not isinstance(own, str | dict | None):
            raise CheckpointError(f"chat_template in {name} of {source.name} must be text. Download it again.")
    paths = {name: f"{MORE_TEMPLATES}/{name}.jinja" for name in ("default", "tool_use")}
    named = {name: source.read_text(path) for name, path in paths.items() if source.has(path)}
    if not named:
        return own
    return ({"default": own} if isinstance(own, str) else own or {}) | named


def _code_files(settings: Mapping[str, Any]) -> list[str]:
    classes = settings.get("auto_map") or []
    classes = classes.get("AutoTokenizer") or [] if isinstance(classes, dict) else classes
    return [Path(name.rpartition("--")[2].partition(".")[0] + ".py").name for name in classes if isinstance(name, str)]


def _needs_remote_code(source: Source, code_files: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer of {source.name} is Python code ({', '.join(code_files)}). "
        "Read it, and pass --trust-remote-code to let it run."
    )
