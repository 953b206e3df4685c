"""From `--speculative-model` to a checked, empty draft model or draft head. By default, that is a model's own head."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from nybble.engine.machine import Memory, usable_cores
from nybble.engine.neighbours import Neighbour, NoRoomError
from nybble.engine.offload.choice import SizedModel, choose_offload
from nybble.engine.options import ONLINE_QUANTIZATIONS, EngineOptions
from nybble.engine.sizing import MemoryPlan, TowerBytes, plan_memory
from nybble.engine.startup import NGRAM, PendingModel, cache_specs, online_quantization
from nybble.engine.vision import PendingVision
from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.source import open_source
from nybble.models.families import config_of
from nybble.models.heads.head import DraftHead
from nybble.quant.load_head import HeadLoader, open_draft_checkpoint, open_head, open_own_mtp

log = logging.getLogger(__name__)

MTP = "mtp"
MIN_CONTEXT = 2**15  # a head that nobody asked for may shorten the context to this, and no further
LEFT_OUT = "The model's MTP layer is left out, so nothing is drafted."


class DefaultHeadError(Exception):
    """The engine should start again without the head that it chose for itself."""


class PendingHead(HeadLoader, PendingModel):
    def __init__(self, checkpoint: Checkpoint, head: DraftHead, target: PendingModel, options: EngineOptions) -> None:
        quantization = online_quantization(checkpoint, options.quantization)
        super().__init__(checkpoint, head, target, quantization, options.threads or usable_cores())
        self.adapters = None
        self.cache_specs = cache_specs(head, target.footprint.cache_dtype(options.kv_cache_dtype))


class DraftChoice:
    """`models` are the target and any draft. In `options`, a `speculative_model` of None now means no drafts."""

    def __init__(
        self,
        target: PendingModel,
        vision: PendingVision,
        options: EngineOptions,
        memory: Memory,
        download_weights: bool = True,
    ) -> None:
        self.models, self.options = [target], replace(options, speculative_model=None, num_speculative_tokens=None)
        self._vision, self.is_default, self._needed_context = vision, False, 0
        if options.speculative_model is None:
            self._add_own_head(memory)
        elif options.max_drafts:
            self.models += filter(None, [describe_draft(target, options, download_weights)])
            is_own = any(draft.checkpoint is target.checkpoint for draft in self.models[1:])
            self.options = replace(options, speculative_model=MTP) if is_own else options
        self._could_see = vision.info is not None

    def offload(self, memory: Memory, neighbours: Sequence[Neighbour] = (), step_bytes: int | None = None) -> None:
        """Splits the target, if it does not fit or the options say so."""
        sized = [SizedModel(pending.model, pending.footprint, pending.cache_specs) for pending in self.models]
        offload = choose_offload(sized, self.options, memory, self._vision, neighbours, step_bytes)
        self.models[0].offload, self.options = offload, offload.defaults(self.options)

    def plan(self, memory: Memory, tower: TowerBytes) -> MemoryPlan:
        """By formula."""
        return _plan(self.models, self.options, memory, tower)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OptionError) as error:
            if self.is_default and not isinstance(error, NoRoomError):
                raise DefaultHeadError(f"Starting again without the model's MTP layer. {error}") from None
            raise

    def check(self, plan: MemoryPlan) -> None:
        """A profile run may leave less memory than the formula did."""
        is_blinded = self._could_see and self._vision.info is None
        if self.is_default and (is_blinded or plan.limits.max_model_len < self._needed_context):
            raise OptionError("Too little memory is left beside it.")

    def _add_own_head(self, memory: Memory) -> None:
        """Only beside all that fits without it. Whether a step then drafts is for the cost model."""
        [target], options = self.models, replace(self.options, speculative_model=MTP)
        try:
            if not (head := open_own_mtp(target)) or not (alone := self._context_alone(memory)):
                return
            models = [target, PendingHead(target.checkpoint, head, target, options)]
            fitting = _plan(models, options, memory, self._vision.num_bytes).limits.max_model_len
        except (CheckpointError, OptionError) as error:
            log.warning("%s %s", LEFT_OUT, error)
            target.checkpoint.store.unclaimed.clear()  # or the next model of this checkpoint would find leftovers
            return
        needed = min(alone, options.max_model_len or MIN_CONTEXT)
        if fitting < needed:
            log.info(f"{LEFT_OUT} It would shorten the context to {fitting:,} tokens. --speculative-model mtp uses it.")
            return
        self.models, self.options, self.is_default, self._needed_context = models, options, True, needed

    def _context_alone(self, memory: Memory) -> int:
        try:
            return self._vision.fit(partial(self.plan, memory)).limits.max_model_len
        except OptionError:  # it is offloaded, or loading will refuse it
            if not memory.is_host:
                log.info(f"{LEFT_OUT} The GPU has no room for all of the model. --speculative-model mtp uses it.")
            return 0


def _plan(models: list[PendingModel], options: EngineOptions, memory: Memory, tower: TowerBytes) -> MemoryPlan:
    weight_bytes = sum(pending.footprint.num_bytes for pending in models)
    specs = [spec for pending in models for spec in pending.cache_specs]
    trees = [pending.model for pending in models]
    return plan_memory(trees, weight_bytes, specs, options, memory, None, tower, models[0].offload)


def describe_draft(target: PendingModel, options: EngineOptions, download_weights: bool = True) -> PendingModel | None:
    """The one that was asked for. If unquantized, it gets its target's `--quantization`."""
    if options.speculative_model is None or options.speculative_model in (NGRAM, "none"):
        return None
    if options.speculative_model == MTP:
        return _describe_mtp(target, options)
    source = open_source(options.speculative_model, download_weights, download_dir=options.download_dir)
    if source.name == target.checkpoint.source.name and open_own_mtp(target):
        return _describe_mtp(target, options)  # as vLLM may be told to use it
    checkpoint = open_draft_checkpoint(source)
    is_online = options.quantization in (*ONLINE_QUANTIZATIONS, "bitsandbytes")
    if checkpoint.quantization_config is not None or not is_online:
        options = replace(options, quantization=None)
    if head := open_head(checkpoint, target):
        return PendingHead(checkpoint, head, target, options)
    config = config_of(checkpoint.config, checkpoint.source.name)
    return PendingModel(checkpoint, config, target.model.backend, options.without_adapters())


def _describe_mtp(target: PendingModel, options: EngineOptions) -> PendingHead:
    if head := open_own_mtp(target):
        return PendingHead(target.checkpoint, head, target, options)
    name, config = target.checkpoint.source.name, target.model.config
    why = f"{name} has no MTP layer that nybble reads"
    if not target.model.make_mtp_layers():
        why = f"nybble runs no MTP layer for {config.family} models (--model-impl {config.impl})"
    raise OptionError(
        f"Cannot use --speculative-model mtp: {why}. Name the folder of a draft head, such as Gemma 4's assistant or "
        "an EAGLE-3 head, or use --speculative-model ngram."
    )
