"""The engine options, defined once: each is a keyword of `LLM` and a flag of every command that runs a model."""

import difflib
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar, get_args

from nybble.engine.lora_request import parse_lora_modules
from nybble.errors import OptionError
from nybble.user_folders import expand_user

MEMORY_OPTIONS = ("gpu_memory_utilization", "kv_cache_memory", "num_blocks")
SIZE_OPTIONS = ("kv_cache_memory", "weights_cache_size", "prefix_cache_size")
SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
SIZE_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
COUNT_OPTIONS = ("max_model_len", "max_num_batched_tokens")
COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
JSON_OPTIONS = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "hf_overrides",
    "pooler_config",
    "override_generation_config",
    "default_chat_template_kwargs",
)
ONLINE_QUANTIZATIONS = ("int4", "int8", "fp8", "nf4")
STORED_FORMATS = (
    "awq",
    "gptq",
    "compressed-tensors",
    "modelopt",
    "bitsandbytes",
    "mxfp4",
    "auto-round",
    "gguf",
    "trellis",
)
OTHER_4_BIT_CACHES = ("nvfp4", "turboquant_4bit_nc", "q4_0")
# vLLM's and llama.cpp's names for our values, in lower case.
SPELLINGS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
    "kv_cache_dtype": {
        **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"), "fp8"),
        **dict.fromkeys(("int8_per_token_head", "q8_0"), "int8"),
        **dict.fromkeys(("int4_per_token_head", *OTHER_4_BIT_CACHES), "int4"),
        **dict.fromkeys(("half", "fp16", "f16"), "float16"),
        "bf16": "bfloat16",
    },
    "quantization": {
        **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
        **dict.fromkeys(("gptq_marlin", "gptq_bitblas", "auto_gptq", "marlin"), "gptq"),
        **dict.fromkeys(
            ("modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_int8", "modelopt_mixed"), "modelopt"
        ),
        **dict.fromkeys(("fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), "fp8"),
        "compressed_tensors": "compressed-tensors",
        "gpt_oss_mxfp4": "mxfp4",
        "inc": "auto-round",
        "int8_per_channel_weight_only": "int8",
        "none": None,
    },
    "model_impl": {"vllm": "native"},
    "attention_backend": {"flash_attn": "flash-attn", "triton_attn": "triton", "auto": "triton"},
    "speculative_model": {"[ngram]": "ngram", "none": "none", "mtp": "mtp"},
    "convert": {"none": "auto"},
    "max_model_len": {"auto": None, "-1": None},
}
DEFAULT_MAX_IMAGES = 100
DEFAULT_PREFIX_CACHE_BYTES = 20 * 10**9
T = TypeVar("T")


def option(default: Any, help: str, choices: tuple[str, ...] = (), minimum: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "minimum": minimum})


def json_option(help: str) -> Any:
    return field(default=None, hash=False, metadata={"help": help, "choices": (), "minimum": None})


def from_keywords(options_class: type[T], keywords: dict[str, Any]) -> T:
    known = [spec.name for spec in fields(options_class)]  # type: ignore[arg-type]
    for name in keywords:
        if name not in known:
            guess = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {guess[0]}?" if guess else f"The options are {', '.join(known)}."
            raise OptionError(f"There is no option {name}. {hint}")
    return options_class(**keywords)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    backend: str = option("auto", "Whose kernels run.", ("auto", "triton", "cpu", "reference"))
    model_impl: str = option(
        "auto",
        "Whose modules run the model. Default: nybble's own where it has the family, and else transformers'.",
        ("auto", "native", "transformers"),
    )
    dtype: str = option("auto", "The type of activations.", ("auto", "float32", "float16", "bfloat16"))
    quantization: str | None = option(
        None,
        "The first four quantize an unquantized checkpoint while loading; the others only check its format.",
        (*ONLINE_QUANTIZATIONS, *STORED_FORMATS, "moe_wna16"),
    )
    weights_cache_size: int | str = option(
        "20GB",
        "Disk space for weights quantized while loading, which make the next start quicker. 0 keeps none.",
        minimum=0,
    )
    kv_cache_dtype: str = option(
        "auto",
        "The type of the KV cache. int4 holds 1.6 times the tokens of 8 bits. "
        "Default: 16 bits for unquantized weights, int8 for INT8 and GGUF, and else fp8.",
        ("auto", "fp8", "int8", "int4", "float16", "bfloat16", "float32"),
    )
    max_model_len: int | None = option(
        None, "Tokens in a prompt and its answer, such as 32K. Default: the model's, or the most that fit.", minimum=2
    )
    max_num_seqs: int | None = option(
        None, "Sequences that run at once. Default: 256 on a GPU, 64 on a CPU.", minimum=1
    )
    max_num_batched_tokens: int | None = option(
        None, "Tokens in one step. Default: 2048 on a GPU, 256 on a CPU.", minimum=1
    )
    block_size: int = option(16, "Tokens in one block of the KV cache.", minimum=1)
    gpu_memory_utilization: float | None = option(
        None, "The share of the device's memory for weights and cache together. Default on a GPU: 0.9.", minimum=0
    )
    kv_cache_memory: int | str | None = option(None, "The size of the KV cache: bytes, or such as 512MB or 2GiB.")
    num_blocks: int | None = option(None, "The size of the KV cache, in blocks.", minimum=1)
    cpu_offload_gb: float | None = option(
        None,
        "GiB of weights to keep off the GPU, in host memory: experts first, then whole layers. "
        "Default: as much as is needed to fit. 0 refuses a model that does not.",
        minimum=0,
    )
    preemption_mode: str = option(
        "auto", "How a request that lost its blocks gets them back.", ("auto", "recompute", "swap")
    )
    swap_space: float | None = option(
        None, "GiB of host memory for swapped blocks. Default: the cache's size, up to 4.", minimum=0
    )
    enable_prefix_caching: bool = option(True, "Reuse the blocks of earlier prompts that start the same.")
    prefix_cache_dir: str | None = option(
        None, "Keep the prefix cache in this folder too, for after a restart. It holds what people wrote."
    )
    prefix_cache_size: int | str | None = option(
        None, "Disk space for that folder, of all models together. Default: 20GB. 0 turns it off.", minimum=0
    )
    speculative_model: str | None = option(
        None,
        "Draft tokens with `ngram`, with the model's own `mtp` layer, or with this draft head or smaller model. "
        "Default: `mtp` if the model has one and it fits, and else `none`.",
    )
    num_speculative_tokens: int | None = option(
        None, "The longest draft. Default: 8 for n-grams, 4 for a model or a head.", minimum=1
    )
    enable_lora: bool = option(False, "Let each request choose a LoRA adapter. --lora-modules implies it.")
    lora_modules: tuple | None = option(None, "Adapters that requests may name as their model: NAME=PATH, or several.")
    max_loras: int | None = option(
        None, "Adapters in one step. Default: those of --lora-modules, up to 16, or else 4.", minimum=1
    )
    max_lora_rank: int | None = option(
        None, "The highest rank of an adapter. Default: that of --lora-modules, or else 16.", minimum=1
    )
    deterministic: bool = option(False, "On a GPU, make results independent of the batch, at some cost.")
    enforce_eager: bool = option(False, "Run every step op by op, and never capture a graph.")
    async_scheduling: bool | None = option(None, "Plan the next step while this one runs. Default: on a GPU.")
    attention_backend: str = option(
        "triton", "On a GPU, whose attention kernel runs.", ("triton", "flash-attn", "flashinfer")
    )
    threads: int | None = option(None, "CPU threads. Default: the cores that this process may use.", minimum=1)
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own.")
    generation_config: str = option(
        "auto", "Whose generation_config.json gives the defaults: the model's, a folder's, or with `vllm` none."
    )
    override_generation_config: Mapping | None = json_option('Other sampling defaults, such as {"temperature": 0.6}.')
    default_chat_template_kwargs: Mapping | None = json_option('For every chat, such as {"enable_thinking": false}.')
    hf_overrides: Mapping | None = json_option("Changes to the model's config.json, such as its rope_scaling.")
    runner: str = option(
        "auto",
        "`pooling` makes embeddings or scores. Default: as the model's files say.",
        ("auto", "generate", "pooling"),
    )
    convert: str = option(
        "auto",
        "Make embeddings, or scores, with a model that was saved for another task.",
        ("auto", "embed", "classify"),
    )
    pooler_config: Mapping | None = json_option('Changes to how a model pools, such as {"pooling_type": "CLS"}.')
    limit_mm_per_prompt: Mapping | None = json_option('Images in a prompt, as {"image": 4}. Default: 100.')
    mm_processor_kwargs: Mapping | None = json_option('For the image processor, such as {"max_pixels": 1003520}.')
    language_model_only: bool = option(False, "Leave the vision tower out, and take no images.")
    mmproj: str | None = option(None, "The file with a GGUF model's vision tower. Default: the one beside it.")
    allowed_media_domains: tuple | None = option(None, "Hosts from which images may be fetched. Default: none.")
    allowed_local_media_path: str | None = option(None, "A folder whose images requests may name by file:// URLs.")
    revision: str | None = option(None, "A branch, tag or commit of a Hugging Face model.")
    tokenizer: str | None = option(None, "Take the tokenizer and its chat template from this folder or model.")
    tokenizer_revision: str | None = option(None, "A branch, tag or commit for the tokenizer alone.")
    download_dir: str | None = option(None, "Where downloads are kept. Default: Hugging Face's cache.")
    trust_remote_code: bool = option(False, "Let a checkpoint's own tokenizer code run.")

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)

    @property
    def has_disk_cache(self) -> bool:
        return bool(self.prefix_cache_dir) and self.prefix_cache_size != 0

    @property
    def max_drafts(self) -> int:
        """The tokens of the longest draft."""
        if self.speculative_model in (None, "none"):
            return 0
        return self.num_speculative_tokens or (8 if self.speculative_model == "ngram" else 4)

    def overlaps_on(self, device_type: str) -> bool:
        return device_type == "cuda" if self.async_scheduling is None else self.async_scheduling

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, _normalized(spec.name, getattr(self, spec.name), spec.metadata))
            _check_field(spec.name, getattr(self, spec.name), spec.type, **spec.metadata)
        object.__setattr__(self, "enable_lora", self.enable_lora or bool(self.lora_modules))
        given = [flag(name) for name in MEMORY_OPTIONS if getattr(self, name) is not None]
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} each size the KV cache. Give only one of them.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise OptionError(
                f"--gpu-memory-utilization is a share between 0 and 1, not {self.gpu_memory_utilization}."
            )
        if (self.max_num_seqs or 0) > (self.max_num_batched_tokens or math.inf):
            raise OptionError(
                f"--max-num-seqs {self.max_num_seqs} needs a token for each sequence in a step, but "
                f"--max-num-batched-tokens is {self.max_num_batched_tokens}. Change one of them."
            )
        if self.num_speculative_tokens and not self.max_drafts:
            raise OptionError("--num-speculative-tokens needs --speculative-model: ngram, mtp, or a folder.")
        if self.speculative_model in ("eagle", "eagle3"):
            raise OptionError(f"--speculative-model takes the folder of an EAGLE-3 head, not {self.speculative_model}.")
        if self.runner == "generate" and self.convert != "auto":
            raise OptionError(f"--convert {self.convert} makes a pooling model. Leave --runner generate out.")
        if self.mmproj and (self.language_model_only or not self.max_images):
            raise OptionError("--mmproj is for images, which another option turns off. Leave one of them out.")
        if self.preemption_mode == "swap" and self.swap_space == 0:
            raise OptionError("--preemption-mode swap needs a --swap-space above 0.")
        if self.preemption_mode == "recompute" and self.swap_space:
            raise OptionError("--preemption-mode recompute never swaps. Leave --swap-space out.")
        if self.prefix_cache_size and not self.prefix_cache_dir:
            raise OptionError("--prefix-cache-size sizes the prefix cache on disk, which needs --prefix-cache-dir.")
        if self.has_disk_cache and not self.enable_prefix_caching:
            raise OptionError(
                "--prefix-cache-dir keeps what --no-enable-prefix-caching forgets. Leave one of them out."
            )

    def without_adapters(self) -> "EngineOptions":
        """For another model than the one that they were trained on."""
        return replace(self, enable_lora=False, lora_modules=None)

    def without_disk_cache(self) -> "EngineOptions":
        """For timing a prompt, which an earlier run may have left there."""
        return replace(self, prefix_cache_dir=None, prefix_cache_size=None)


def _normalized(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    """In nybble's own spelling and type."""
    text = str(value).strip().lower().removeprefix("torch.")
    if value is None:
        return None
    if name == "lora_modules":
        return parse_lora_modules(value) or None
    if name == "allowed_media_domains":
        return _parse_hosts(value, flag(name)) or None
    if name == "allowed_local_media_path":
        return _parse_folder(value, flag(name)) if text else None
    if name == "prefix_cache_dir" and isinstance(value, str | os.PathLike):
        if "\0" in text:
            raise OptionError(f"{flag(name)} must be a folder's path, not {value!r}.")
        return str(expand_user(value).absolute()) if text else None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if text == "fp8_e5m2":
        warnings.warn(f"{flag(name)} fp8_e5m2 runs as fp8: E4M3 with scales, which cannot overflow.", stacklevel=4)
    if name == "kv_cache_dtype" and text in OTHER_4_BIT_CACHES:
        warnings.warn(f"{flag(name)} {text} runs as int4, whose keys have 6 bits and values 4.", stacklevel=4)
    if text in SPELLINGS.get(name, ()):
        return SPELLINGS[name][text]
    if text in rules["choices"]:
        return text
    if name in SIZE_OPTIONS and isinstance(value, str | float):  # 2GB, 2e9
        return parse_size(str(value), flag(name))
    if name in COUNT_OPTIONS and isinstance(value, str):
        return parse_count(value, flag(name))
    if name == "limit_mm_per_prompt":
        return parse_media_limits(value, flag(name)) or None
    if name in JSON_OPTIONS:
        return parse_object(value, flag(name)) or None
    return value


def _check_field(name: str, value: Any, annotation: Any, **rules: Any) -> None:
    types = get_args(annotation) or (annotation,)
    if value is None and type(None) in types:
        return
    if rules["choices"] and value not in rules["choices"]:
        hint = " A quantized checkpoint needs no option: its format is detected." if name == "quantization" else ""
        raise OptionError(f"{flag(name)} must be one of {', '.join(rules['choices'])}, not {value!r}.{hint}")
    accepted = (*types, int) if float in types else types
    if not isinstance(value, accepted) or isinstance(value, bool) != (bool in types):
        raise OptionError(f"{flag(name)} must be of type {types[0].__name__}, not {value!r}.")
    if rules["minimum"] is not None and not rules["minimum"] <= value < math.inf:
        raise OptionError(f"{flag(name)} must be at least {rules['minimum']}, not {value}.")


def _parse_hosts(value: Any, flag_name: str) -> tuple[str, ...]:
    """Of a list, or of text that holds several, also as JSON."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    hosts = re.sub(r'\[\s*["\]]|"\s*\]|[",]', " ", text).lower().split()
    for host in hosts:
        if set(host) & set("/*@?#"):
            raise OptionError(f"{flag_name} takes hosts with no scheme or pattern, such as example.org, not {host!r}.")
    return tuple(sorted(set(hosts)))


def _parse_folder(value: Any, flag_name: str) -> str:
    folder = expand_user(str(value))
    if not folder.is_dir():
        raise OptionError(f"{flag_name} must be a folder, and {folder} is none.")
    return str(folder.resolve())


def parse_size(text: str, flag_name: str) -> int:
    number = text.strip().rstrip("kKmMgGtTiIbB ")
    unit = text.strip().removeprefix(number).strip().lower().removesuffix("b")
    with suppress(ValueError, KeyError, OverflowError):
        if not 0 < abs(num_bytes := float(number) * SIZE_UNITS[unit]) < 1:  # it would become 0, which may mean off
            return int(num_bytes)
    raise OptionError(f"{flag_name} must be bytes, or a size such as 512MB or 2GiB, not {text!r}.")


def parse_count(text: str, flag_name: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if found := re.fullmatch(r"(-?\d{1,18}(?:\.\d{1,9}(?=[kmg]))?)([kmgKMG]?)", text.strip()):
        return round(float(found[1]) * COUNT_UNITS[found[2]])
    raise OptionError(f"{flag_name} must be a whole number, or such as 32k (32,000) or 32K (32,768), not {text!r}.")


def parse_media_limits(value: object, flag_name: str) -> dict[str, int]:
    """vLLM's forms: {"image": 4}, {"image": {"count": 4}}, and the older image=4,video=0."""
    limits: dict[str, Any]
    if isinstance(value, str) and "=" in value:
        limits = {kind.strip(): count.strip() for kind, _, count in (pair.partition("=") for pair in value.split(","))}
    else:
        limits = parse_object(value, flag_name)
    # The sizes beside a count are only for vLLM's profile run.
    counts = {
        kind: limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, dict) else limit
        for kind, limit in limits.items()
    }
    if counts.keys() - {"image", "video", "audio"} or not all(str(count).isdecimal() for count in counts.values()):
        raise OptionError(
            f"""{flag_name} must give a count of 0 or more, as in '{{"image": 4}}', not {value!r:.200}."""
        )
    return {kind: int(count) for kind, count in counts.items()}


def parse_object(value: object, flag_name: str) -> dict[str, Any]:
    """A copy of a dict, or its JSON."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(parsed := json.loads(value if isinstance(value, str) else json.dumps(value)), dict):
            return parsed
    raise OptionError(f"""{flag_name} must be a JSON object, such as '{{"key": true}}', not {value!r:.200}.""")
