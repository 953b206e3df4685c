"""What `/api/tags`, `/api/ps` and `/api/show` say of a model. None of it loads any weights."""

import json
import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from nybble.app.api.ollama.models import ListedModel
from nybble.app.api.ollama.replies import timestamp
from nybble.app.api.protocol import Json
from nybble.app.chat.chat_format import detect_chat_format
from nybble.app.hosting.hosted import HostedModel
from nybble.app.hosting.inventory import ENCODER_FILES
from nybble.app.hosting.served import ServedModel, tokenizer_of
from nybble.engine.model_files import open_model
from nybble.engine.options import EngineOptions
from nybble.errors import CheckpointError, RequestError
from nybble.models.checkpoint.file_names import PROCESSOR_FILES, gguf_parts
from nybble.models.checkpoint.gguf.header import read_header
from nybble.models.checkpoint.ollama import Modelfile, OllamaSource, find_manifest
from nybble.models.checkpoint.source import Source
from nybble.models.pooling.config import GGUF_POOLING_TYPES, has_pooling_settings, read_pooling_config
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.models.vision.families import VISION_FAMILIES

FOREVER = timedelta(days=36500)
MAX_SHOWN_VALUES = 5  # of a list, unless the request is verbose
TOWER_KEYS = (".vision.", ".audio.")  # clients would take them to mean that the model reads images or sound
CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
POOLING_CAPABILITIES = {"embed": "embedding", "score": "rerank"}
TAKES_SUFFIX = "{# This model takes a .Suffix #}"  # Continue looks for that word


def tag_card(model: ListedModel) -> Json:
    stored = model.stored
    modified = stored.modified if stored else datetime.fromtimestamp(0, UTC)
    names = {"name": model.name, "model": model.name, "modified_at": timestamp(modified)}
    return names | {"size": stored.size_bytes if stored else 0, "digest": model.digest, "details": _details(model)}


def running_card(card: Json, hosted: HostedModel) -> Json:
    """`card` is the `tag_card` of the loaded model."""
    stats = hosted.stats()
    size = stats["weight_bytes"] + stats["kv_cache_bytes"]
    left = timedelta(seconds=min(hosted.seconds_until_unload, FOREVER.total_seconds()))
    return {key: value for key, value in card.items() if key != "modified_at"} | {
        "size": size,
        "size_vram": size - stats["offloaded_bytes"] if stats["backend"] == "triton" else 0,
        "expires_at": timestamp(datetime.now(UTC) + left),
        "context_length": stats["max_model_len"],
    }


def show_card(model: ListedModel, served: ServedModel | None, is_verbose: bool) -> Json:
    """`served` is the same model, if it is loaded or current. Only then is its context known."""
    try:
        source = open_model(model.entry.source, model.entry.options, download_weights=False)
        info, tensors = _gguf_info(source, is_verbose) if source.gguf_name else (_config_info(source), [])
        tokenizer = served.tokenizer if served and served.has_tokenizer else tokenizer_of(model.entry)
        task = _pooling_task(source, served, model.entry.options.convert)
        can_see = served.can_see if served else _has_tower(source, model.entry.options)
    except CheckpointError as error:
        raise RequestError(str(error), "model") from None
    modelfile = source.modelfile or Modelfile()
    parameters = dict(modelfile.parameters)
    if served:
        defaults = served.info.sampling_defaults
        parameters |= {name.replace("repetition", "repeat"): value for name, value in defaults.items()}
        parameters["num_ctx"] = info[f"{info['general.architecture']}.context_length"] = served.context
    settings = [
        f"{name:<30} {json.dumps(value, ensure_ascii=False)}"
        for name, values in parameters.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    instructions = [f"FROM {model.name}", *(f"PARAMETER {setting}" for setting in settings)]
    if modelfile.system:
        instructions.append(f'SYSTEM """{modelfile.system}"""')
    card = tag_card(model)
    if count := info.get("general.parameter_count"):
        card["details"]["parameter_size"] = _short_count(count)
    optional = {"system": modelfile.system, "messages": modelfile.messages, "license": modelfile.license}
    return {
        "modelfile": "\n".join(instructions),
        "parameters": "\n".join(settings),
        **({"template": "", "capabilities": [POOLING_CAPABILITIES[task]]} if task else abilities(tokenizer, can_see)),
        "details": card["details"],
        "model_info": info,
        "tensors": tensors,
        "modified_at": card["modified_at"],
        **{key: value for key, value in optional.items() if value},
    }


def _pooling_task(source: Source, served: ServedModel | None, convert: str) -> str | None:
    """None for a model that writes text."""
    if served:
        return served.info.pooling.config.task if served.info.pooling else None
    if not source.gguf_name:
        config = source.read_json("config.json") or {}
        return read_pooling_config(source, config, convert).task if has_pooling_settings(source, config) else None
    architecture = source.gguf.get("general.architecture", str, "")
    pooling = GGUF_POOLING_TYPES.get(source.gguf.get(f"{architecture}.pooling_type", int, 0))
    if pooling == "rank" or "cls.output.weight" in source.gguf.tensors:
        return "score"
    return "embed" if pooling or architecture in ENCODER_FILES else None


def _has_tower(source: Source, options: EngineOptions) -> bool:
    """By its files. Only loading shows whether the tower fits in memory."""
    if options.language_model_only or not options.max_images:
        return False
    if source.gguf_name:
        with suppress(CheckpointError):
            return bool(options.mmproj or source.mmproj(None))
        return False
    config = source.read_json("config.json") or {}
    has_processor = any(source.read_json(name) for name in PROCESSOR_FILES[:2])
    return has_processor and bool(config.get("vision_config")) and str(config.get("model_type")) in VISION_FAMILIES


def _details(model: ListedModel) -> Json:
    stored = model.stored
    family = stored.family if stored else ""
    return {
        "parent_model": "",
        "format": stored.format if stored else "",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": _stated_size(stored.name) if stored and stored.place == "ollama" else "",
        "quantization_level": (model.entry.options.quantization or (stored.quantization if stored else "")).upper(),
    }


def _stated_size(name: str) -> str:
    """Counting would read a whole header, which is too slow for a list."""
    with suppress(CheckpointError):
        if manifest := find_manifest(name):
            return str(OllamaSource(manifest).config.get("model_type") or "")
    return ""


def _short_count(count: int) -> str:
    unit, size = next(pair for pair in (("B", 1e9), ("M", 1e6), ("K", 1e3), ("", 0)) if count >= pair[1])
    return f"{count / (size or 1):.1f}{unit}"


def _gguf_info(source: Source, is_verbose: bool) -> tuple[Json, list[Json]]:
    def shown(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(shown, value)] if is_verbose or len(value) <= MAX_SHOWN_VALUES else []
        return None if isinstance(value, float) and not math.isfinite(value) else value

    headers = [source.gguf, *(read_header(source, part) for part in gguf_parts(source.gguf_name or "")[1:])]
    tensors = [tensor for header in headers for tensor in header.tensors.values()]
    info = {
        key: shown(value)
        for key, value in source.gguf.metadata.items()
        if key != "tokenizer.chat_template" and not any(word in key for word in TOWER_KEYS)
    }
    info["general.parameter_count"] = sum(math.prod(tensor.shape) for tensor in tensors)
    return info, [{"name": tensor.name, "type": tensor.type.name, "shape": tensor.shape[::-1]} for tensor in tensors]


def _config_info(source: Source) -> Json:
    """Under the names that a GGUF file would have."""
    config = source.read_json("config.json") or {}
    family = str(config.get("model_type"))
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    sizes = {f"{family}.{key}": config[name] for key, name in CONFIG_KEYS.items() if isinstance(config.get(name), int)}
    return {"general.architecture": family} | sizes


def abilities(tokenizer: Tokenizer | None, can_see: bool = False) -> Json:
    template = tokenizer.chat_template_text if tokenizer else ""
    can_infill = bool(tokenizer and tokenizer.infill)
    can = {
        "completion": True,
        "vision": can_see,
        "tools": bool(template),
        "thinking": bool(tokenizer and template and detect_chat_format(tokenizer, ()).reasoning),
        "insert": can_infill,
    }
    if can_infill and ".Suffix" not in template:
        template += TAKES_SUFFIX
    return {"template": template, "capabilities": [name for name, is_able in can.items() if is_able]}
