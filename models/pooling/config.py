"""What a model's sentence-transformers files, and its config, say of how to use it. It imports no torch."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, TypeVar

from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.file_names import MODULES_FILE
from nybble.models.checkpoint.source import Source

T = TypeVar("T")
SETTINGS_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Only in a config that was made from a GGUF file: a mode, or "rank".
GGUF_POOLING = "gguf_pooling"
GGUF_POOLING_TYPES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
# Older files have a flag for each mode. Several are joined in this order.
MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")  # torch's modules
# Keys of the Transformer module that are read, or that change no result.
TRANSFORMER_KEYS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "processing_kwargs"),
    *("module_output_name", "unpad_inputs", "backend"),
}
LOADING_KEYS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side", "add_pooling_layer"}
QWEN3_RERANKER = re.compile(r"qwen3.?reranker", re.IGNORECASE)
NO_LIMIT = 10**9  # tokenizers write a far larger number for none


class Module(NamedTuple):
    kind: str  # its class in sentence-transformers
    folder: str


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    task: Literal["embed", "score"]
    modes: tuple[str, ...] = ()  # none: as is usual for the family
    include_prompt: bool = True
    has_classifier: bool = False  # the checkpoint's head for sequence classification
    label_tokens: tuple[str | int, ...] = ()  # a score is the last one's logit, less the first one's if there are two
    modules: tuple[Module, ...] = ()  # after pooling, without a last Normalize
    normalize: bool | None = None  # None where the files do not say
    activation: str = "Sigmoid"  # of a score
    dimensions: int | None = None
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    uses_template: bool = False  # texts go through the chat template
    template_options: Mapping[str, Any] = field(default_factory=dict)
    is_qwen3_reranker: bool = False  # it needs a prompt that its first files do not hold


def has_pooling_settings(source: Source, stored: Mapping[str, Any]) -> bool:
    """`stored` is its config."""
    has_signs = stored.get(GGUF_POOLING) or stored.get("classifier_from_token") or _is_qwen3_reranker(source, stored)
    return bool(has_signs or _is_classifier(stored) or source.has(MODULES_FILE))


def architectures_of(stored: Mapping[str, Any]) -> list[str]:
    listed = stored.get("architectures") or []
    return list(map(str, listed if isinstance(listed, list) else [listed]))


def read_pooling_config(
    source: Source, stored: Mapping[str, Any], convert: str = "auto", overrides: Mapping[str, Any] | None = None
) -> PoolingConfig:
    """`convert` and `overrides` are the options --convert and --pooler-config."""
    modules, settings = _read_modules(source), _beside_modules(source, [SETTINGS_FILE])
    if (kind := settings.get("model_type", str, "SentenceTransformer")) not in ("SentenceTransformer", "CrossEncoder"):
        raise _unsupported(source, f"is a {kind} of sentence-transformers")
    is_classifier, is_qwen3_reranker = _is_classifier(stored), _is_qwen3_reranker(source, stored)
    if modules:
        scores = kind == "CrossEncoder" or "classifier_from_token" in stored
    else:
        scores = is_classifier or is_qwen3_reranker or "classifier_from_token" in stored
    if convert in ("embed", "classify") and scores != (convert == "classify"):
        scores, modules = not scores, []  # they are for the other task
    config = PoolingConfig(task="score" if scores else "embed", is_qwen3_reranker=scores and is_qwen3_reranker)
    if modules and modules[0].kind == "Pooling":
        config = _with_pooling(config, source, modules)
    elif scores:
        config = _with_head(config, source, stored, modules, is_classifier)
    elif modules or (source.has(MODULES_FILE) and kind == "SentenceTransformer"):
        raise _unsupported(source, f"has no Pooling module after its Transformer in {MODULES_FILE}")
    elif stored.get(GGUF_POOLING) in MODE_FLAGS:
        config = replace(config, modes=(stored[GGUF_POOLING],))
    if scores:
        config = replace(config, activation=_score_activation(source, settings, stored))
    config = _with_input_settings(config, source, settings)
    return _overridden(config, overrides or {})


def activation_named(path: str, source: Source) -> str:
    """Of a class's full name, such as torch.nn.modules.activation.Tanh. None is ever imported by it."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ACTIVATIONS:
        raise _unsupported(source, f"has the activation {path[:200]}, and nybble runs {', '.join(ACTIVATIONS)}")
    return name


class SettingsFile:
    """A JSON file that may be missing. Each value's type is checked as it is read."""

    def __init__(self, source: Source, name: str | None, is_required: bool = False) -> None:
        values = source.read_json(name) if name else None
        if values is None and is_required:
            raise source.lacks(f"{name}, which {MODULES_FILE} needs")
        self.values, self.origin = values or {}, source.describe(name or MODULES_FILE)

    def get(self, key: str, kind: type[T], default: T) -> T:
        value = self.values.get(key)
        if value is not None and (type(value) is not kind or (isinstance(value, int) and value < 0)):
            raise self.invalid(key)
        return default if value is None else value

    def invalid(self, key: str) -> CheckpointError:
        return CheckpointError(f"{key} in {self.origin} cannot be {self.values.get(key)!r:.200}. Correct it.")


def module_settings(source: Source, module: Module) -> SettingsFile:
    settings = SettingsFile(source, f"{module.folder}/config.json", is_required=module.kind != "Normalize")
    read = settings.get("module_input_name", str, "sentence_embedding")
    if read not in ("sentence_embedding", "causal_logits"):
        raise _unsupported(source, f"has a {module.kind} module that reads {read[:200]}")
    return settings


def _beside_modules(source: Source, names: list[str]) -> SettingsFile:
    """As in sentence-transformers, such a file counts only where the modules are listed."""
    return SettingsFile(source, source.first_of(names) if source.has(MODULES_FILE) else None)


def _read_modules(source: Source) -> list[Module]:
    """Those after the Transformer."""
    if not source.has(MODULES_FILE):
        return []
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(source.read_text(MODULES_FILE))]
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(
            f"{source.describe(MODULES_FILE)} must be a JSON list of modules, each with a type and a path. "
            "Repair it, or download it again."
        ) from None
    modules = []
    for index, (path, folder) in enumerate(entries):
        kind, place = path.rpartition(".")[2], PurePosixPath(folder)
        known = [("Transformer",), ("Pooling", "LogitScore"), AFTER_POOLING][min(index, 2)]
        if not path.startswith("sentence_transformers.") or kind not in known:
            raise _unsupported(source, f"has the module {path[:200]} at place {index} of {MODULES_FILE}")
        if place.is_absolute() or ".." in place.parts or (kind == "Transformer" and place.parts):
            raise _unsupported(source, f"keeps its {kind} module in {folder[:200]}")
        modules.append(Module(kind, place.as_posix()))
    return [module for module in modules[1:] if module.kind != "Dropout"]


def _with_pooling(config: PoolingConfig, source: Source, modules: list[Module]) -> PoolingConfig:
    pooling, later = module_settings(source, modules[0]), modules[1:]
    flagged = [mode for mode, key in MODE_FLAGS.items() if pooling.get(key, bool, False)]
    stated = pooling.values.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated]))
    if not set(modes) <= MODE_FLAGS.keys():
        raise pooling.invalid("pooling_mode")
    normalize = bool(later) and later[-1].kind == "Normalize"
    return replace(
        config,
        modes=modes,
        include_prompt=pooling.get("include_prompt", bool, True),
        modules=tuple(later[:-1] if normalize else later),
        normalize=normalize,
    )


def _with_head(
    config: PoolingConfig, source: Source, stored: Mapping[str, Any], modules: list[Module], is_classifier: bool
) -> PoolingConfig:
    """A model that scores by its classifier, or by the logits of "yes" and "no"."""
    tokens = stored.get("classifier_from_token")
    if tokens is not None and not (isinstance(tokens, list) and len(tokens) in (1, 2)):
        raise CheckpointError('classifier_from_token must list one token or two, as in ["no", "yes"].')
    if modules and not tokens:
        settings = module_settings(source, modules[0])
        if (true_id := settings.get("true_token_id", int, -1)) < 0:
            raise settings.invalid("true_token_id")
        false_id = settings.get("false_token_id", int, -1)
        tokens = [true_id] if false_id < 0 else [false_id, true_id]
    if not tokens and not is_classifier:
        tokens = ["no", "yes"]
    return replace(config, label_tokens=tuple(tokens or ()), has_classifier=is_classifier, modules=tuple(modules[1:]))


def _score_activation(source: Source, settings: SettingsFile, stored: Mapping[str, Any]) -> str:
    """It has had three places."""
    nested = stored.get("sentence_transformers")
    older = nested.get("activation_fn") if isinstance(nested, dict) else None
    path = settings.get("activation_fn", str, "") or older or stored.get("sbert_ce_default_activation_function")
    return activation_named(str(path), source) if path else "Sigmoid"


def _with_input_settings(config: PoolingConfig, source: Source, settings: SettingsFile) -> PoolingConfig:
    own = _beside_modules(source, TRANSFORMER_FILES)
    for key, value in own.values.items():
        only_loads = isinstance(value, dict) and value.keys() <= LOADING_KEYS
        if key not in TRANSFORMER_KEYS and value and not only_loads:
            raise _unsupported(source, f"sets {key[:200]} in {own.origin}")
    processing, modalities = own.get("processing_kwargs", dict, {}), own.get("modality_config", dict, {})
    if unknown := processing.keys() & {"text", "common"}:
        raise _unsupported(source, f"sets processing_kwargs.{min(unknown)} in {own.origin}")
    text = modalities.get("text")
    if isinstance(text, dict) and text.get("method_output_name") not in ("last_hidden_state", "logits"):
        raise _unsupported(source, f"reads the model's {text.get('method_output_name')} by {own.origin}")
    prompts = {name: prompt or "" for name, prompt in settings.get("prompts", dict, {}).items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise settings.invalid("prompts")
    default_name = settings.get("default_prompt_name", str, "")
    if default_name and default_name not in prompts:
        raise settings.invalid("default_prompt_name")
    # Newer files leave the length to the tokenizer.
    stated = own.get("max_seq_length", int, 0) or SettingsFile(source, "tokenizer_config.json").values.get(
        "model_max_length"
    )
    return replace(
        config,
        max_length=int(stated) if isinstance(stated, int | float) and 0 < stated < NO_LIMIT else None,
        lowercases=own.get("do_lower_case", bool, False),
        uses_template="message" in modalities,
        template_options=dict(processing.get("chat_template") or {}),
        prompts=prompts,
        default_prompt=prompts.get(default_name, ""),
        dimensions=settings.get("truncate_dim", int, 0) or None,
    )


def _overridden(config: PoolingConfig, overrides: Mapping[str, Any]) -> PoolingConfig:
    """By --pooler-config, whose keys are vLLM's."""
    for key, value in overrides.items():
        mode = "lasttoken" if str(value).lower() == "last" else str(value).lower()
        if value is None:
            continue
        if key in ("pooling_type", "seq_pooling_type") and mode in MODE_FLAGS:
            config = replace(config, modes=(mode,))
        elif key in ("normalize", "use_activation", "activation", "softmax") and isinstance(value, bool):
            if config.task == "embed" and key in ("normalize", "use_activation"):
                config = replace(config, normalize=value)
            elif config.task == "score" and key != "normalize" and not value:
                config = replace(config, activation="Identity")
        elif key == "dimensions" and type(value) is int and value > 0:
            config = replace(config, dimensions=value)
        else:
            raise OptionError(
                f"--pooler-config cannot set {key} to {value!r:.200}. It takes pooling_type (CLS, MEAN, LAST or MAX), "
                "normalize and use_activation (true or false), and dimensions."
            )
    return config


def _is_classifier(stored: Mapping[str, Any]) -> bool:
    is_named = any(name.endswith("ForSequenceClassification") for name in architectures_of(stored))
    return is_named or stored.get(GGUF_POOLING) == "rank"


def _is_qwen3_reranker(source: Source, stored: Mapping[str, Any]) -> bool:
    """Its first files are those of a chat model, and only its name tells."""
    if stored.get("model_type") != "qwen3":
        return False
    is_named = QWEN3_RERANKER.search(f"{source.name} {stored.get('_name_or_path')}")
    has_its_labels = stored.get("classifier_from_token") == ["no", "yes"] or stored.get(GGUF_POOLING) == "rank"
    return bool(is_named or has_its_labels or stored.get("is_original_qwen3_reranker"))


def _unsupported(source: Source, what: str) -> CheckpointError:
    return CheckpointError(
        f"{source.name} {what}. nybble cannot run that: it makes one dense vector for a text, or one score for a "
        "pair. Use another model."
    )
