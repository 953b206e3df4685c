"""The adapters that an engine has read. They wait in host memory, and each step has its own copied into slots."""

import os
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary, proxy

import torch

from nybble.display import format_bytes
from nybble.engine.lora_request import LoRARequest
from nybble.engine.options import EngineOptions
from nybble.engine.sizing import batch_limits
from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.adapter import Adapter
from nybble.models.checkpoint.adapter_source import open_adapter
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG
from nybble.models.checkpoint.gguf.adapter import read_gguf_adapter
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.unmerged import read_unmerged
from nybble.models.layers.lora import LoraSlots, values_per_rank
from nybble.quant.adapters import AdapterFitter, FittedAdapter
from nybble.quant.load import Loader

# Where --lora-modules names no adapter, so that nothing is known of those to come.
DEFAULT_SLOTS, DEFAULT_RANK = 4, 16
MAX_DEFAULT_SLOTS = 16
MAX_IDLE_ADAPTERS = 16  # that stay in host memory, beside those of --lora-modules
Stamps = list[tuple[Path, int, int, int]]


class Adapters:
    slots: LoraSlots  # once the model is loaded

    def __init__(self, loader: Loader, options: EngineOptions) -> None:
        """Reads and checks those that are named, before any of the model's weights."""
        self._loader, self._options = proxy(loader), options  # a cycle would keep the model after its last use
        self.fitter = AdapterFitter(self._loader)
        self._open: WeakValueDictionary[str, FittedAdapter] = WeakValueDictionary()  # by path
        self._stamps: WeakKeyDictionary[FittedAdapter, Stamps] = WeakKeyDictionary()
        self._recent: deque[FittedAdapter] = deque(maxlen=MAX_IDLE_ADAPTERS)
        self.own = self._read_own()
        paths = dict.fromkeys(module.lora_path for module in options.lora_modules or ())
        self._named = {path: self._read(open_adapter(path, options.download_dir))[0] for path in paths}
        known = [self.own] if self.own else list(self._named.values())
        self.num_slots = options.max_loras or min(len(known), MAX_DEFAULT_SLOTS) or DEFAULT_SLOTS
        self.max_rank = options.max_lora_rank or max((adapter.rank for adapter in known), default=0) or DEFAULT_RANK
        for adapter in known:
            self._check_rank(adapter)
        backend = loader.model.backend
        specs = {spec for specs in loader.footprint.specs.values() for spec in specs}
        # Beside inputs that are rounded to 8 bits, float32 would only double what a step reads.
        is_rounded = any(backend.choose_kernel(spec).quantizes_inputs for spec in specs)
        self._dtype = torch.float16 if is_rounded and backend.dtype == torch.float32 else backend.dtype
        self.num_bytes = self.num_slots * self.max_rank * values_per_rank(self.fitter.linears) * self._dtype.itemsize

    def describe(self) -> str:
        if self.own:
            return f"Of that, {format_bytes(self.num_bytes)} are its adapter, which runs unmerged."
        return f"Of that, {format_bytes(self.num_bytes)} hold LoRA adapters: {self.num_slots} of rank {self.max_rank}."

    def allocate_slots(self) -> None:
        model = self._loader.model
        _, max_tokens = batch_limits(self._options, model.backend.device)
        self.slots = LoraSlots(model, self.fitter.linears, self.num_slots, self.max_rank, max_tokens, self._dtype)

    def open(self, request: LoRARequest) -> FittedAdapter:
        """One of --lora-modules stays as it was at the start. Any other is read again if its files have changed."""
        path = request.lora_path
        if request in (self._options.lora_modules or ()):
            return self._named[path]
        adapter = self._open.get(path)
        if adapter is None or _have_changed(self._stamps[adapter]):
            adapter, stamps = self._read(open_adapter(path, self._options.download_dir))
            self._check_rank(adapter)
            self._open[path], self._stamps[adapter] = adapter, stamps
        with suppress(ValueError):
            self._recent.remove(adapter)
        self._recent.append(adapter)
        return adapter

    def _read_own(self) -> FittedAdapter | None:
        """That of a model which is an adapter on weights into which it cannot be merged."""
        checkpoint = self._loader.checkpoint
        if not checkpoint.runs_adapter:
            return None
        if self._options.enable_lora:
            raise OptionError(
                f"{checkpoint.source.name} is itself an adapter on quantized weights, so it takes no others. "
                "Serve its base model, and name it among the others in --lora-modules."
            )
        if checkpoint.adapter:
            return self.fitter.fit(read_unmerged(checkpoint.adapter))
        assert checkpoint.source.adapter
        return self._read(checkpoint.source.adapter)[0]

    def _read(self, source: Source) -> tuple[FittedAdapter, Stamps]:
        if source.gguf_name:
            stamps = _stamps_of([source.path(source.gguf_name)])
            unmerged = read_gguf_adapter(source, self._loader.model, self._loader.names)
        elif (settings := source.read_json(ADAPTER_CONFIG)) is not None:
            adapter = Adapter(source, settings)
            stamps = _stamps_of([source.path(ADAPTER_CONFIG), source.path(adapter.file_name)])
            unmerged = read_unmerged(adapter)
            self._warn_of_template(source)
        else:
            raise CheckpointError(f"{source.name} has no {ADAPTER_CONFIG}. Give the folder that peft saved.")
        return self.fitter.fit(unmerged), stamps

    def _check_rank(self, adapter: FittedAdapter) -> None:
        if adapter.rank > self.max_rank:
            raise OptionError(
                f"The adapter {adapter.name} has rank {adapter.rank}, and the slots hold up to {self.max_rank}. "
                f"Start with --max-lora-rank {adapter.rank}."
            )

    def _warn_of_template(self, source: Source) -> None:
        if _template_of(source) not in (None, _template_of(self._loader.checkpoint.source)):
            warnings.warn(
                f"The adapter {source.name} has a chat template of its own, and chats use the model's for all "
                "adapters. Choose the adapter's with --chat-template, or give the adapter itself as the model.",
                stacklevel=2,
            )


def _template_of(source: Source) -> object:
    if source.gguf_name:
        return source.gguf.metadata.get("tokenizer.chat_template")
    if source.has("chat_template.jinja"):
        return source.read_text("chat_template.jinja")
    return (source.read_json("tokenizer_config.json") or {}).get("chat_template")


def _have_changed(stamps: Stamps) -> bool:
    return not stamps or _stamps_of([file for file, *_ in stamps]) != stamps


def _stamps_of(files: Sequence[Path]) -> Stamps:
    """ctime also catches a copy that keeps the mtime."""
    try:
        stats = list(map(os.stat, files))
    except OSError:
        return []
    return [(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in zip(files, stats, strict=True)]
