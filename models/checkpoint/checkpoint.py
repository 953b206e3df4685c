"""A checkpoint's config and tensors, brought together."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter import Adapter
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG, QUANTIZATION_FILES
from nybble.models.checkpoint.gguf.checkpoint import read_gguf_config
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.overrides import with_overrides
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.store import TensorStore, checked_name, open_weights

log = logging.getLogger(__name__)

OTHER_SPELLINGS = {"autoround": "auto-round", "intel/auto-round": "auto-round", "bits-and-bytes": "bitsandbytes"}
Settings = Mapping[str, Any]  # a quantization_config


class Checkpoint:
    def __init__(self, source: Source, overrides: Mapping[str, Any] | None = None) -> None:
        self.source = source
        self.gguf = GgufStore(source) if source.gguf_name else None
        stored = read_gguf_config(self.gguf) if self.gguf else _read_config(source)
        self.config = with_overrides(stored, overrides) if overrides else stored
        self.quantization_config = (
            self.config.get("quantization_config") if self.gguf else _quantization_settings(source, self.config)
        )
        adapter_settings = source.read_json(ADAPTER_CONFIG)
        self.adapter = None if adapter_settings is None else Adapter(source.adapter or source, adapter_settings)
        # Quantized weights cannot take the sum, so whoever runs them must add the adapter in each step.
        self.runs_adapter = bool(self.adapter or source.adapter) and bool(self.gguf or self.quantization_config)

    @cached_property
    def store(self) -> TensorStore:
        """Opened on first use, so that a model is refused before its weights are downloaded."""
        if self.gguf:
            return self.gguf
        tensors = open_weights(self.source, self.config.get("transformers_weights"), self._other_stems())
        if self.adapter and self.runs_adapter:
            self.adapter.merge_tables(tensors, self.config)
        elif self.adapter:
            log.info("Merging the adapter %s of %s into its weights.", self.adapter.file_name, self.source.name)
            self.adapter.merge(tensors, self.config)
        return TensorStore(self.source.name, tensors)

    @property
    def weight_files(self) -> set[str]:
        """All that decide the tensors' values."""
        names = set(self.gguf.parts) if self.gguf else {tensor.file_name for tensor in self.store.tensors.values()}
        return names | {ADAPTER_CONFIG, self.adapter.file_name} if self.adapter else names

    def _other_stems(self) -> list[str]:
        settings = self.quantization_config
        if settings is None or method_of(settings) != "gptq":
            return []
        default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        stated = settings.get("model_file_base_name")
        is_plain_name = isinstance(stated, str) and stated and "/" not in stated
        return [str(stated), default] if is_plain_name else [default]


def lowercase(settings: Settings, *keys: str, default: str = "") -> str:
    """The first of these settings that is present. Tools and people spell names in either case."""
    return next((str(settings[key]).strip().lower() for key in keys if settings.get(key) is not None), default)


def method_of(settings: Settings) -> str:
    method = lowercase(settings, "quant_method", "method").replace("_", "-").removeprefix("quantizationmethod.")
    if not method and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        return "bitsandbytes"
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return "modelopt"
    return OTHER_SPELLINGS.get(method, method)


def _read_config(source: Source) -> dict[str, Any]:
    """config.json may name others, each for the versions of transformers from some version on."""
    config, file_name = source.read_json("config.json"), "config.json"
    if config and (listed := config.get("configuration_files")):
        from transformers.configuration_utils import get_configuration_file

        try:
            file_name = checked_name(source, "config.json", get_configuration_file(listed))
        except (ValueError, TypeError, AttributeError):
            raise CheckpointError(
                f"configuration_files in config.json of {source.name} must list names such as config.5.0.0.json."
            ) from None
        config = source.read_json(file_name)
    if config is None:
        raise source.lacks(file_name)
    return config


def _quantization_settings(source: Source, config: dict[str, Any]) -> Settings | None:
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings if settings is not None else text_config.get("quantization_config")
    if settings is not None and not isinstance(settings, dict):
        raise CheckpointError(f"quantization_config in config.json of {source.name} must be a JSON object.")
    settings = _flattened(settings or {})
    if method_of(settings) not in ("", "gptq"):
        return settings
    file_name = source.first_of(list(QUANTIZATION_FILES))
    if file_name is None:
        return settings or None
    # Some GPTQ folders give the version and the writer only in that file.
    stated = {key: value for key, value in settings.items() if value is not None}
    return {"quant_method": QUANTIZATION_FILES[file_name], **_flattened(source.read_json(file_name) or {}), **stated}


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own layout keeps all but the producer under `quantization`."""
    nested = settings.get("quantization")
    return settings | nested if isinstance(nested, dict) else settings
