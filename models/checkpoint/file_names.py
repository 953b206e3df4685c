"""The files that transformers looks for in a model's folder."""

import re

ADAPTER_CONFIG = "adapter_config.json"
MODULES_FILE = "modules.json"  # of sentence-transformers
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Before config.json had a quantization_config, each tool kept its settings in a file of its own.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt")
NOT_THE_MODEL = re.compile(r"(adapter_|training_args|optimizer|scheduler|scaler|rng_state).*|.*/.*")  # a trainer's
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")  # for images
MORE_TEMPLATES = "additional_chat_templates"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json")
USUAL_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
# Versioned tokenizers, other vocabularies, named templates, and a tokenizer's own code.
OTHER_TOKENIZER_FILES = re.compile(
    rf"tokenizer\.[\w.]+|vocab\.txt|[^/]*tekken[^/]*\.json|[^/]+\.(model|tiktoken|py)|{MORE_TEMPLATES}/[^/]+\.jinja"
)
# What tokenizer.json makes needless, or what the tokenizer cannot load without and so is never missed silently.
SPARE_TOKENIZER_FILES = re.compile(r"vocab\.\w+|merges\.txt|.*tekken.*|.+\.(model[\w.]*|tiktoken|py)")
GGUF_MAGIC = b"GGUF"
GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def is_tokenizer_file(file_name: str) -> bool:
    """Chat templates included."""
    return file_name in USUAL_TOKENIZER_FILES or bool(OTHER_TOKENIZER_FILES.fullmatch(file_name))


def is_model_weights(file_name: str) -> bool:
    return file_name.endswith(WEIGHTS_SUFFIXES) and not NOT_THE_MODEL.fullmatch(file_name)


def companion_name(gguf_name: str, file_name: str) -> str:
    """Of a file that a model's folder would hold, beside a GGUF file."""
    return f"{gguf_name.rpartition('.')[0]}.{file_name}"


def gguf_parts(file_name: str) -> list[str]:
    """Of any part of a split GGUF model, the names of all its parts in order. Of another file, its own name."""
    match = GGUF_PART.fullmatch(file_name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [file_name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]
