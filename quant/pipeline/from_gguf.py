"""The files that a folder needs beside its weights, made from a GGUF model's metadata and its Modelfile."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nybble.errors import OptionError
from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.checkpoint.source import Source
from nybble.models.config import GGUF_ORIGIN
from nybble.models.generation_config import (
    FILE_NAME,
    LENGTH_KEYS,
    SAMPLING_KEYS,
    gguf_generation_settings,
    turn_end_ids,
)
from nybble.models.tokenization.ollama.go_template import GoTemplate
from nybble.models.tokenization.ollama.modelfile import choose_template
from nybble.models.tokenization.tokenizer import Tokenizer, load_tokenizer
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.gguf.vocabulary import PROBE
from nybble.quant.writers.shards import write_durably, write_json

TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
GENERATION_KEYS = (*SAMPLING_KEYS, *LENGTH_KEYS, "eos_token_id", "suppress_tokens")


def check_tokenizer(model: LayerwiseModel, tokenizer: Tokenizer) -> None:
    """transformers gives some families a tokenizer class of their own, whatever the files say."""
    model_type = model.source.checkpoint.config["model_type"]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.inner.save_pretrained(folder)
        write_json(Path(folder, "config.json"), {"model_type": model_type})
        saved = load_tokenizer(Source(folder), trust_remote_code=False)
    if saved is None or saved.encode(PROBE) != tokenizer.encode(PROBE):
        raise OptionError(
            f"{model.source.files.name} cannot become a folder: its tokenizer is not the usual one of {model_type} "
            "models, which transformers would put in its place. Give the output a name that ends in .gguf."
        )


def write_files(files: Source, tokenizer: Tokenizer | None, folder: Path) -> None:
    if files.modelfile and files.modelfile.license:
        write_durably(folder / "LICENSE", [files.modelfile.license.encode()])
    stated = gguf_generation_settings(files)
    end_ids = {*stated["eos_token_id"], *turn_end_ids(tokenizer), tokenizer.inner.eos_token_id if tokenizer else None}
    stated["eos_token_id"] = sorted(end_ids - {None})
    settings = {key: stated[key] for key in GENERATION_KEYS if stated.get(key) not in (None, [])}
    if settings.keys() & SAMPLING_KEYS:
        settings["do_sample"] = settings.get("temperature") != 0
    write_json(folder / FILE_NAME, settings)
    if tokenizer:
        inner, template = tokenizer.inner, tokenizer.inner.chat_template
        inner.chat_template = _with_preset(template, files.modelfile) if files.modelfile else template
        try:
            inner.save_pretrained(folder)
        finally:
            inner.chat_template = template


def config_of(model: LayerwiseModel, tokenizer: Tokenizer | None) -> dict[str, Any]:
    config = {key: value for key, value in model.source.original_settings.items() if key != GGUF_ORIGIN}
    if tokenizer:
        config |= {key: getattr(tokenizer.inner, key) for key in TOKEN_ID_KEYS}
    if model.mapping.class_name:
        config["architectures"] = [model.mapping.class_name]
    return config | {"dtype": str(model.stored_dtype).removeprefix("torch.")}


def left_out(files: Source, tokenizer: Tokenizer | None) -> Iterator[str]:
    """A sentence for each part of the source that the folder cannot hold."""
    stated = gguf_generation_settings(files).items()
    if lost := [key for key, value in stated if value and key not in (*GENERATION_KEYS, "do_sample", "repeat_last_n")]:
        yield f"{FILE_NAME} has no place for these settings of the source, which are left out: {', '.join(lost)}."
    if files.modelfile and tokenizer and isinstance(choose_template(files.modelfile, files.gguf).template, GoTemplate):
        instead = "It has the GGUF file's own" if tokenizer.inner.chat_template else "Serve it with --chat-template"
        yield f"A folder cannot hold the Modelfile's TEMPLATE, which is in Go's syntax. {instead}."


def _with_preset(template: str | dict[str, str] | None, modelfile: Modelfile) -> str | dict[str, str] | None:
    """The template then starts each chat with the Modelfile's SYSTEM and MESSAGE lines, as Ollama does."""
    if not template or not (modelfile.system or modelfile.messages):
        return template
    system = [{"role": "system", "content": modelfile.system}] if modelfile.system else []
    # Jinja reads Python's literals.
    start = (
        "{%- set has_system = messages and messages[0]['role'] == 'system' %}"
        f"{{%- set messages = (messages[:1] if has_system else {system!r}) + {modelfile.messages!r}"
        " + (messages[1:] if has_system else messages) %}"
    )
    return start + template if isinstance(template, str) else {name: start + text for name, text in template.items()}
