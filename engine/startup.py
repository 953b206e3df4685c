"""From a model's name and the options to checked, empty models. Whatever can be refused is refused before loading."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

from nybble.display import format_bytes
from nybble.engine.adapters import Adapters
from nybble.engine.machine import usable_cores
from nybble.engine.model_files import open_model
from nybble.engine.offload.split import NO_OFFLOAD, Offload
from nybble.engine.options import ONLINE_QUANTIZATIONS, EngineOptions
from nybble.engine.sizing import MemoryPlan
from nybble.errors import CheckpointError, OptionError
from nybble.kernels.backend import CACHE_SCALES, Backend, CacheSpec, GraphBackend
from nybble.kernels.select import select_backend
from nybble.models.checkpoint.checkpoint import Checkpoint, lowercase, method_of
from nybble.models.config import ModelConfig
from nybble.models.families import config_of
from nybble.models.heads.head import DraftHead
from nybble.models.layers.linear import Embedding
from nybble.models.pooling.backbone import is_pooling_model
from nybble.models.protocol import Model
from nybble.models.tokenization.tokenizer import Tokenizer, load_tokenizer
from nybble.quant.load import Loader

NGRAM = "ngram"
# E4M3 steps are 2 wide from here up: as much as a whole key varies from token to token.
MAX_KEY_BIAS_IN_8_BITS = 16.0


class PoolingModelError(CheckpointError):
    """It needs `PoolingEngine`, which can go on with the checkpoint that is already open."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(
            f"{checkpoint.source.name} makes embeddings or scores, and writes no text. Use it with `nybble serve`, "
            "`nybble batch` or `LLM`, or name a language model here."
        )
        self.checkpoint = checkpoint

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CheckpointError, (str(self),)  # another process needs only the message


class PendingModel(Loader):
    """Checked against its checkpoint and the options, and not yet loaded."""

    offload: Offload = NO_OFFLOAD

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, backend: Backend, options: EngineOptions) -> None:
        quantization = online_quantization(checkpoint, options.quantization)
        super().__init__(checkpoint, config, backend, quantization, options.threads or usable_cores())
        self.adapters = Adapters(self, options) if options.enable_lora or checkpoint.runs_adapter else None
        self.footprint.adapter_bytes = self.adapters.num_bytes if self.adapters else 0
        if config.wrapped and options.deterministic:
            raise OptionError(
                f"--deterministic cannot be used with {checkpoint.source.name}: it runs as transformers' modules, and "
                "torch's own ops give no such promise. Leave the option out."
            )
        dtype = self.footprint.cache_dtype(options.kv_cache_dtype)
        self.cache_specs = cache_specs(self.model, dtype)
        biases = self.largest_key_biases() if dtype in CACHE_SCALES else []
        widened = [index for index, bias in enumerate(biases) if bias > MAX_KEY_BIAS_IN_8_BITS]
        for index in widened:
            self.cache_specs[index] = replace(self.cache_specs[index], dtype="float16")
        if widened:
            warnings.warn(
                f"The key biases of layers {widened} are too large for a quantized KV cache, "
                "so those layers keep a 16-bit one (float16).",
                stacklevel=2,
            )


def open_checkpoint(model: str | os.PathLike[str], options: EngineOptions, download_weights: bool = True) -> Checkpoint:
    return Checkpoint(open_model(model, options, download_weights), options.hf_overrides)


def online_quantization(checkpoint: Checkpoint, asked: str | None) -> str | None:
    """What `--quantization` leaves to do. As in vLLM, it may just name the format that the checkpoint has."""
    formats = _formats_of(checkpoint)
    if asked is None or asked in formats:
        return None
    if asked in ONLINE_QUANTIZATIONS:
        return asked
    if asked == "bitsandbytes" and checkpoint.quantization_config is None:
        return "nf4"
    found = formats[0] if formats else "unquantized"
    online = "" if formats else f" To quantize it while loading, give one of {', '.join(ONLINE_QUANTIZATIONS)}."
    raise OptionError(
        f"--quantization {asked} does not fit {checkpoint.source.name}, which is {found}. "
        f"A quantized checkpoint needs no option: its format is detected.{online}"
    )


def _formats_of(checkpoint: Checkpoint) -> list[str]:
    """The values of `--quantization` that are true of it, with its own method first."""
    if checkpoint.source.gguf_name:
        return ["gguf"]
    if (settings := checkpoint.quantization_config) is None:
        return []
    method = method_of(settings)
    formats = [method]
    if method == "modelopt":
        formats.append(lowercase(settings, "quant_algo"))  # it may be fp8
    if method == "auto-round":
        formats.append("awq" if "awq" in lowercase(settings, "packing_format", "backend") else "gptq")
    return [*formats, "moe_wna16"] if {"awq", "gptq"} & set(formats) else formats


def backend_for(config: ModelConfig, options: EngineOptions, coarse_inputs: bool = False) -> Backend:
    threads = options.threads or usable_cores()
    return select_backend(
        options.backend,
        options.dtype,
        config.stored_dtype,
        threads,
        options.deterministic,
        options.attention_backend,
        coarse_inputs,
    )


def describe_target(
    model: str | os.PathLike[str], options: EngineOptions, download_weights: bool = True
) -> PendingModel:
    checkpoint = open_checkpoint(model, options, download_weights)
    if is_for_pooling(checkpoint, options):
        if options.model_impl == "transformers":
            raise OptionError("Only native families make embeddings and scores. Leave --model-impl out.")
        raise PoolingModelError(checkpoint)
    config = config_of(checkpoint.config, checkpoint.source.name, options.model_impl)
    return PendingModel(checkpoint, config, backend_for(config, options), options)


def is_for_pooling(checkpoint: Checkpoint, options: EngineOptions) -> bool:
    if options.runner == "pooling" or options.convert != "auto":
        return True
    is_pooling = options.runner == "auto" and is_pooling_model(checkpoint.source, checkpoint.config)
    if options.pooler_config and not is_pooling:
        raise OptionError(f"{checkpoint.source.name} writes text, so --pooler-config needs --convert embed.")
    return is_pooling


def cache_specs(model: Model, dtype: str) -> list[CacheSpec]:
    return [CacheSpec(spec.num_kv_heads, spec.head_dim, dtype, spec.latent_dim) for spec in model.attention_specs]


def check_same_tokens(target: PendingModel, tokenizer: Tokenizer | None, draft: PendingModel, trust_code: bool) -> None:
    other = load_tokenizer(draft.checkpoint.source, trust_code)
    if tokenizer and other:
        ours, theirs = tokenizer.inner.get_vocab(), other.inner.get_vocab()
        # Sister models differ in a few added tokens, which costs a few drafts at most.
        same = sum(theirs.get(token) == token_id for token, token_id in ours.items()) > 0.98 * len(ours)
    else:
        same = target.model.config.vocab_size == draft.model.config.vocab_size
    if not same:
        raise OptionError(
            f"The draft model {draft.checkpoint.source.name} has other tokens than {target.checkpoint.source.name}. "
            "Use a smaller model of the same family, or --speculative-model ngram."
        )


def describe_weights(models: Sequence[Loader], step_bytes: int) -> str:
    """What was loaded, and on which kernels: a line each."""
    target = models[0]
    backend = target.model.backend
    stored = target.reader.format_name if target.reader.format else "unquantized"
    weights = f"quantized to {target.quantization}" if target.quantization else stored
    drafts = "".join(f" {_describe_draft(draft)}: {format_bytes(draft.footprint.num_bytes)}." for draft in models[1:])
    multiplied = [specs for linear, specs in target.footprint.specs.items() if not isinstance(linear, Embedding)]
    kernels = dict.fromkeys(backend.choose_kernel(spec).name for specs in multiplied for spec in specs)
    adapters = f" {target.adapters.describe()}" if isinstance(target, PendingModel) and target.adapters else ""
    return (
        f"Model: {describe_impl(target.model.config)}.\n"
        f"Weights: {format_bytes(target.footprint.num_bytes)}, {weights}.{adapters}{drafts} "
        f"A step takes up to {format_bytes(step_bytes)} more.\n"
        f"Back end: {backend.name} ({backend.describe()}). Kernels: {'; '.join(kernels)}."
    )


def _describe_draft(draft: Loader) -> str:
    return f"Draft head ({draft.model.kind})" if isinstance(draft.model, DraftHead) else "Draft model"


def describe_impl(config: ModelConfig) -> str:
    if not config.wrapped:
        return f"{config.family}, native"
    return f"{config.family}, as transformers' modules ({config.wrapped.class_name}), because {config.wrapped.why}"


def _describe_offload(target: PendingModel, options: EngineOptions) -> str:
    if not target.offload:
        return ""
    is_eager = options.enforce_eager or target.model.eager_reason
    has_graphs = isinstance(target.model.backend, GraphBackend) and not is_eager
    return f"Offloaded: {target.offload.describe()}. {target.offload.describe_steps(has_graphs)}".rstrip() + "\n"


def summarize(models: Sequence[PendingModel], memory: MemoryPlan, options: EngineOptions) -> str:
    """That, and what fits."""
    limits = memory.limits
    swap = f", and up to {format_bytes(memory.swap_bytes)} of swap" if memory.swap_bytes else ""
    states = f" Recurrent states: {limits.num_states}, for {limits.max_num_seqs} sequences at once."
    return (
        f"{describe_weights(models, memory.step_bytes)}\n"
        f"{_describe_offload(models[0], options)}"
        f"Context: {limits.max_model_len:,} tokens. KV cache: {options.kv_cache_dtype}, "
        f"{limits.num_blocks * limits.block_size:,} tokens in up to {format_bytes(memory.cache_bytes)}{swap}."
        f"{states if limits.num_states else ''}"
    )
