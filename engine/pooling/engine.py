"""`Engine`'s front door, for a model that makes embeddings or scores. A request is one text, and gets one update."""

import logging
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from nybble.engine.engine import Engine
from nybble.engine.limits import EngineInfo
from nybble.engine.model_files import open_tokenizer
from nybble.engine.neighbours import Neighbour, memory_beside
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import EngineStats, ExpertStats, Update
from nybble.engine.pooling.params import PoolingInfo, PoolingSettings
from nybble.engine.pooling.runner import PoolingRunner
from nybble.engine.pooling.scheduler import PoolingScheduler, Text
from nybble.engine.pooling.startup import PendingPoolingModel
from nybble.engine.scheduler import NOT_FINITE
from nybble.engine.sizing import device_memory
from nybble.engine.startup import PoolingModelError, describe_weights
from nybble.errors import EngineError
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def start_engine(
    model: str | os.PathLike[str],
    options: EngineOptions,
    chat_template: str | None = None,
    neighbours: Sequence[Neighbour] = (),
) -> "Engine | PoolingEngine":
    """Of the kind that the model's files and --runner ask for."""
    try:
        return Engine(model, options, chat_template, neighbours)
    except PoolingModelError as error:
        checkpoint = error.checkpoint
    tokenizer = open_tokenizer(model, checkpoint.source, options, chat_template)
    return PoolingEngine(checkpoint, tokenizer, options, neighbours)


class PoolingEngine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        neighbours: Sequence[Neighbour],
    ) -> None:
        self._loaded = loaded = PendingPoolingModel(checkpoint, tokenizer, options)
        self.tokenizer, self.backend = tokenizer, loaded.model.backend
        self.memory = loaded.plan_memory(
            memory_beside(
                neighbours,
                device_memory(self.backend.device),
                lambda memory: loaded.plan_memory(memory).wanted_context,
                True,
            )
        )
        loaded.load(int(options.weights_cache_size))
        self.info = EngineInfo(
            limits=loaded.limits,
            sampling_defaults={},
            has_tokenizer=tokenizer is not None,
            weights=loaded.quantization or loaded.reader.format_name,
            bits=loaded.footprint.bits,
            end_token_ids=frozenset(),
            pooling=PoolingInfo(loaded.pooling, loaded.output_size),
        )
        self._runner, self._stats = PoolingRunner(loaded), EngineStats()
        self.clear()
        log.info("%s\n%s", describe_weights([loaded], self.memory.step_bytes), _describe(loaded))
        if options.has_disk_cache:  # a server gives it to all of its models
            log.info("This model has no prefix cache, so it keeps nothing in --prefix-cache-dir.")
        if self.backend.device.type == "cuda":
            self._runner.prepare_kernels()

    def add_request(self, request_id: int, prompt: Sequence[int], settings: PoolingSettings) -> None:
        """The caller has checked the prompt against `info.limits`."""
        self._scheduler.add(Text(request_id, array("i", prompt), settings))
        self._stats.num_prompt_tokens += len(prompt)

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)
        self._release()

    def step(self) -> list[Update]:
        plan = self._scheduler.plan()
        self._stats.num_steps += 1
        try:
            outputs = self._runner.run(plan)
        except EngineError as error:  # no room for a long text
            self.abort(plan.texts[0].request_id)
            return [Update(plan.texts[0].request_id, 0, (), "", is_last=True, error=error)]
        self._release()
        return [_update(text, output) for text, output in zip(plan.texts, outputs, strict=False)]

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.short or self._scheduler.long)

    def clear(self) -> None:
        self._scheduler = PoolingScheduler(self.info.limits, can_chunk=not self._loaded.is_two_way)
        self._release()

    def warm_up(self) -> None:
        """So that a fault in a kernel shows now and not in a request."""
        self.add_request(0, [0] * min(self.info.limits.max_model_len, 20), PoolingSettings(use_activation=True))
        while self.has_work:
            self.step()
        self._stats = EngineStats()
        self._runner.num_rows = self._runner.num_padded_rows = 0

    def block_states(self) -> bytes:
        """Between steps, none is in use."""
        return bytes(self.info.limits.num_blocks)

    def stats(self) -> dict[str, Any]:
        """With the keys of `Engine.stats`."""
        loaded, limits, scheduler = self._loaded, self.info.limits, self._scheduler
        num_running = sum(1 for text in scheduler.long.values() if text.num_computed)
        return {
            "backend": self.backend.name,
            "model_impl": loaded.model.config.impl,
            "weight_bytes": loaded.footprint.num_bytes,
            "offloaded_bytes": 0,
            "kv_cache_dtype": loaded.cache_dtype,
            "kv_cache_bytes": self.memory.cache_bytes + self._runner.num_long_tokens * loaded.bytes_per_token,
            "max_model_len": limits.max_model_len,
            "block_size": limits.block_size,
            "num_blocks": limits.num_blocks,
            "cache_groups": [{"window": None, "num_blocks": limits.num_blocks, "num_used_blocks": 0}],
            "num_states": limits.num_states,
            **dict.fromkeys(("num_used_blocks", "num_cached_blocks", "num_used_states", "disk_cache_bytes"), 0),
            **dict.fromkeys(("num_encoded_images", "num_replayed_steps", "num_adapter_loads"), 0),
            "num_running": num_running,
            "num_waiting": len(scheduler.short) + len(scheduler.long) - num_running,
            **asdict(self._stats),
            **asdict(ExpertStats()),
            "expert_hit_rate": None,
            "num_rows": self._runner.num_rows,
            "num_padded_rows": self._runner.num_padded_rows,
        }

    def _release(self) -> None:
        if not self._scheduler.long:
            self._runner.release_long_text()


def _update(text: Text, output: "array[float]") -> Update:
    if not math.isfinite(sum(output)):
        return Update(text.request_id, 0, (), "", is_last=True, error=EngineError(NOT_FINITE))
    return Update(text.request_id, 0, (), "", "stop", is_last=True, pooled=output)


def _describe(loaded: PendingPoolingModel) -> str:
    pooling, longest = loaded.pooling, f"Up to {loaded.limits.max_model_len:,} tokens"
    if pooling.task == "score":
        return f"It scores pairs of texts, with the activation {pooling.activation}. {longest} in each pair."
    guess = "" if pooling.modes else ", since no file says how (see --pooler-config)"
    size = pooling.dimensions or loaded.output_size
    return f"It makes embeddings of {size} values, pooled by {' and '.join(loaded.pooler.modes)}{guess}. {longest}."
