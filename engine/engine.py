"""The engine: `add_request`, `abort` and `step`, over a scheduler and a runner that nothing else reaches."""

import gc
import logging
import os
import random
import warnings
from array import array
from collections import abc
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nybble.engine.cost_model import CostModel
from nybble.engine.detokenizer import Detokenizer
from nybble.engine.disk.startup import PendingStore
from nybble.engine.disk.store import DiskStore
from nybble.engine.draft_choice import DefaultHeadError, DraftChoice, PendingHead
from nybble.engine.generation_overrides import with_generation_overrides
from nybble.engine.grammar import GrammarCompiler, GrammarMatcher
from nybble.engine.grammar_trial import check_grammar
from nybble.engine.images import ImagePrompt
from nybble.engine.limits import EngineInfo
from nybble.engine.loading import load
from nybble.engine.lora_request import LoRARequest
from nybble.engine.model_files import open_tokenizer
from nybble.engine.neighbours import Neighbour, memory_alone
from nybble.engine.offload.choice import LargerStepError
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import ExpertStats, Update, expert_hit_rate
from nybble.engine.proposer import HeadProposer, ModelProposer, NgramProposer, Proposer
from nybble.engine.request import Request, Sequence
from nybble.engine.runner import Launch
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.scheduler import NOT_FINITE, Scheduler
from nybble.engine.sizing import device_memory
from nybble.engine.startup import NGRAM, PendingModel, check_same_tokens, describe_target, summarize
from nybble.engine.structured import PARAM
from nybble.engine.vision import PendingVision
from nybble.engine.warm_up import capture_graphs, prepare_kernels
from nybble.errors import CheckpointError, EngineError, KernelError, RequestError
from nybble.kernels.backend import GraphBackend
from nybble.models.config import text_settings
from nybble.models.generation_config import GenerationConfig, read_generation_config, turn_end_ids
from nybble.models.tokenization.tokenizer import NO_TOKENIZER, Tokenizer
from nybble.quant.adapters import FittedAdapter

log = logging.getLogger(__name__)

FIXED_COST_TOKENS = {"cpu": 8, "cuda": 64}


class Engine:
    def __init__(
        self,
        model: str | os.PathLike[str],
        options: EngineOptions,
        chat_template: str | None = None,
        neighbours: abc.Sequence[Neighbour] = (),
    ) -> None:
        step_bytes = None
        while True:
            try:
                self._start(model, options, chat_template, neighbours, step_bytes)
                return
            except KernelError as error:
                if options.backend != "auto" or options.deterministic or options.attention_backend != "triton":
                    raise KernelError(f"{error} Use --backend reference, or another version of Triton.") from None
                warnings.warn(f"Running on the slow reference back end. {error}", stacklevel=2)
                options = replace(options, backend="reference")
            except DefaultHeadError as error:
                log.warning("%s", error)
                options = replace(options, speculative_model="none")
            except LargerStepError as error:
                log.warning("Starting again, with more of the weights in host memory. %s", error)
                step_bytes = error.step_bytes
            vars(self).clear()
            gc.collect()  # the weights are loaded again

    def _start(
        self,
        model: str | os.PathLike[str],
        options: EngineOptions,
        chat_template: str | None,
        neighbours: abc.Sequence[Neighbour],
        step_bytes: int | None,
    ) -> None:
        target = describe_target(model, options)
        self.model = target.model
        self.backend = target.model.backend
        self.footprint = target.footprint
        self.cache_specs = target.cache_specs
        self._adapters = target.adapters
        self._target = target if target.adapters else None  # adapters are fitted to it
        self.tokenizer = open_tokenizer(model, target.checkpoint.source, options, chat_template)
        overrides = options.override_generation_config or {}
        generation = with_generation_overrides(_generation_config(target, self.tokenizer, options), overrides)
        vision = PendingVision(target, lambda: self.tokenizer, options)
        memory = device_memory(self.backend.device)
        drafts = DraftChoice(target, vision, vision.with_room(options), memory_alone(neighbours, memory))
        with drafts.loading():
            drafts.offload(memory, neighbours, step_bytes)
        models, self._has_head = drafts.models, isinstance(drafts.models[-1], PendingHead)
        if len(models) > 1 and not self._has_head:
            check_same_tokens(target, self.tokenizer, models[1], options.trust_remote_code)
        self.options = replace(drafts.options, kv_cache_dtype=target.footprint.cache_dtype(options.kv_cache_dtype))
        self.offload = target.offload
        disk = PendingStore(models, vision, self.options) if options.has_disk_cache else None
        # A head that nobody asked for goes before any weight does, and so do the other models.
        is_alone = not (drafts.is_default or any(other.is_loaded for other in neighbours))
        may_offload = options.cpu_offload_gb is None and not memory.is_host and is_alone and step_bytes is None
        with drafts.loading():
            self.memory, self._runner = load(models, self.options, vision, neighbours, drafts.check, may_offload)
        self._disk = disk.open(self._runner.cache, self.memory.limits) if disk else None
        self.info = EngineInfo(
            limits=self.memory.limits,
            sampling_defaults=generation.sampling,
            has_tokenizer=self.tokenizer is not None,
            weights=target.quantization or target.reader.format_name,
            bits=target.footprint.bits,
            end_token_ids=generation.end_token_ids,
            length_defaults=generation.lengths,
            max_new_tokens=overrides.get("max_new_tokens"),
            vision=vision.info,
            why_blind=vision.why_blind,
        )
        self._scheduler = self._new_scheduler(self._disk)
        self._overlaps = self.options.overlaps_on(self.backend.device.type)
        self._ahead: Launch | None = None  # the next step, if it is already under way
        self._token_rules = generation.rules
        self._seeds = random.Random(options.seed)
        log.info(summarize(models, self.memory, self.options))
        if self.tokenizer and self.tokenizer.template_note:
            log.info(self.tokenizer.template_note)
        if self.backend.device.type == "cuda":
            self.prepare_steps()

    def add_request(
        self,
        request_id: int,
        prompt: abc.Sequence[int],
        params: SamplingParams,
        cache_salt: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        matcher: GrammarMatcher | None = None,
        shown_token_ids: frozenset[int] = frozenset(),
        wrap_detokenizer: Callable[[Detokenizer], Detokenizer] | None = None,
    ) -> None:
        """Queues a request, or raises RequestError for one that cannot run. `params` must not change until it ends.

        The prompt may be an `ImagePrompt`.
        `matcher` takes the place of `params.structured_outputs`. `shown_token_ids` are special tokens that stay in
        the text. `wrap_detokenizer` changes where the text stops, and what is held back.
        """
        if request_id in self._scheduler:
            raise ValueError(f"Request {request_id} has not ended, so its id cannot be used again.")
        request = self._new_request(request_id, prompt, params, cache_salt)
        request.adapter = self.open_adapter(lora_request)
        [sequence] = request.sequences
        if params.structured_outputs and not matcher:
            lark = params.structured_outputs.lark()
            check_grammar(lark, PARAM)
            matcher = self.grammars.compile(lark)
        sequence.matcher = matcher
        if self.tokenizer:
            decode = self.tokenizer.decoder(params.skip_special_tokens, shown_token_ids)
            detokenizer = Detokenizer(
                decode, prompt, params.stop_strings, params.include_stop_str_in_output, self.tokenizer.is_byte_level
            )
            sequence.detokenizer = wrap_detokenizer(detokenizer) if wrap_detokenizer else detokenizer
        self._scheduler.add(request)

    def open_adapter(self, lora_request: LoRARequest | None) -> FittedAdapter | None:
        """Reads and checks it, unless that has been done. It stays in memory while the result is held."""
        if lora_request is None:
            return self._adapters.own if self._adapters else None
        if not (self._adapters and self.options.enable_lora):
            raise RequestError("lora_request needs a model that was loaded with enable_lora=True.", "lora_request")
        return self._adapters.open(lora_request)

    def abort(self, request_id: int) -> None:
        """Frees the request's blocks, and gives no more updates for it. One that has ended is ignored."""
        self._scheduler.abort(request_id)

    def step(self) -> list[Update]:
        """With overlap, the device runs the next step's forward pass while the host commits this one."""
        scheduler, runner = self._scheduler, self._runner
        launch, self._ahead = self._ahead, None
        if launch is None:
            launch = runner.launch(scheduler.plan())
            runner.sample(launch)
        plan = scheduler.plan(is_ahead=True) if self._overlaps else None
        ahead = runner.launch(plan) if plan and (plan.chunks or plan.moves) else None
        updates = scheduler.commit(launch.plan, runner.wait(launch))
        if ahead and scheduler.has_work:
            runner.sample(ahead)
            self._ahead = ahead
        return updates

    @property
    def has_work(self) -> bool:
        """Requests, or blocks that have yet to reach the disk."""
        return self._scheduler.has_work

    def clear(self) -> None:
        """Forget every request and every block that is cached in memory."""
        self._ahead = None
        self._scheduler.clear()

    def logits(
        self,
        prompt: abc.Sequence[int],
        start: int = 0,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Tensor:
        """float32 [tokens from `start` on, vocabulary], on the CPU. It takes its own steps: the engine must be idle."""
        if self._scheduler.has_requests:
            raise ValueError("Logits cannot be computed while requests are under way.")
        request = self._new_request(0, prompt, SamplingParams(max_tokens=0), cache_salt)
        request.adapter, request.keeps_logits = self.open_adapter(lora_request), True
        request.num_scored, request.num_to_score = start, len(prompt)
        self._scheduler.add(request)
        while self.has_work:
            self.step()
        logits = torch.stack(request.scores)
        request.scores.clear()
        if not logits.sum().isfinite():
            raise EngineError(NOT_FINITE)
        return logits

    @cached_property
    def grammars(self) -> GrammarCompiler:
        if self.tokenizer is None:
            raise RequestError(NO_TOKENIZER, PARAM)
        return GrammarCompiler(self.tokenizer, self.info.limits.vocab_size, self.info.end_token_ids)

    def prepare_steps(self) -> None:
        """Compiles and checks every kernel, and captures the common graphs. On a GPU, starting does this."""
        forward = self._runner.forward
        if forward.buckets and not forward.graphs.is_warm:
            log.info("Compiling kernels and capturing graphs. Later starts find the kernels in Triton's cache.")
            prepare_kernels(self._runner)
            capture_graphs(self._runner)

    def warm_up(self) -> None:
        """Run the kernels of a prompt and of decoding, so that a fault in one shows now and not in a request."""
        if isinstance(self.backend, GraphBackend) and not self.backend.is_interpreted:
            self.prepare_steps()
        num_tokens = min(self.info.limits.max_model_len - 1, 20)
        self._scheduler = self._new_scheduler(disk=None)
        self.add_request(0, [0] * num_tokens, SamplingParams(max_tokens=2, seed=0, ignore_eos=True))
        while self.has_work:
            self.step()
        self._scheduler = self._new_scheduler(self._disk)  # first steps are slow, and would mislead its cost model
        forward = self._runner.forward
        forward.graphs.num_replays = forward.num_rows = forward.num_padded_rows = 0
        if forward.offloader:
            forward.offloader.stats.reset()

    def report_progress_to(self, callback: Callable[[], object]) -> None:
        """It is called again and again while a vision tower runs, which may take far longer than any other step."""
        if self._runner.image_encoder:
            self._runner.image_encoder.on_progress = callback

    def block_states(self) -> bytes:
        """FREE, USED, SHARED or CACHED for each block of the first cache group."""
        return self._scheduler.cache.pool.states()

    def stats(self) -> dict[str, Any]:
        scheduler, cache = self._scheduler, self._scheduler.cache
        limits, forward = self.info.limits, self._runner.forward
        experts = asdict(forward.offloader.stats if forward.offloader else ExpertStats())
        return {
            "backend": self.backend.name,
            "model_impl": self.model.config.impl,
            "speculative_model": self.options.speculative_model or "none",
            "weight_bytes": self.memory.weight_bytes,
            "offloaded_bytes": self.memory.offloaded_bytes,
            "kv_cache_dtype": self.options.kv_cache_dtype,
            "kv_cache_bytes": self.memory.cache_bytes,
            "max_model_len": limits.max_model_len,
            "block_size": limits.block_size,
            "num_blocks": limits.num_blocks,
            "num_used_blocks": cache.pool.num_used,
            "num_cached_blocks": cache.pool.num_evictable,
            "cache_groups": [
                {"window": group.window, "num_blocks": group.pool.num_blocks, "num_used_blocks": group.pool.num_used}
                for group in cache.groups
            ],
            "num_states": limits.num_states,
            "num_used_states": cache.states.pool.num_used if cache.states else 0,
            "disk_cache_bytes": self._disk.folder.num_bytes if self._disk else 0,
            "num_running": len(scheduler.running),
            "num_waiting": len(scheduler.waiting),
            **asdict(scheduler.stats),
            **experts,
            "expert_hit_rate": expert_hit_rate(experts),
            "num_encoded_images": encoder.cache.num_misses if (encoder := self._runner.image_encoder) else 0,
            "num_replayed_steps": forward.graphs.num_replays,
            "num_adapter_loads": forward.adapters.num_loads,
            "num_rows": forward.num_rows,
            "num_padded_rows": forward.num_padded_rows,
        }

    def _new_scheduler(self, disk: DiskStore | None) -> Scheduler:
        options, cost_model = self.options, CostModel(FIXED_COST_TOKENS[self.backend.device.type])
        proposer: Proposer | None = None
        if options.speculative_model == NGRAM:
            proposer = NgramProposer(options.max_drafts, cost_model)
        elif self._has_head:
            proposer = HeadProposer(self.info.limits.max_drafts, cost_model)
        elif options.speculative_model is not None:
            proposer = ModelProposer(options.max_drafts, cost_model)
        max_adapters = self._adapters.num_slots if self._adapters else 0
        return Scheduler(self.info.limits, cost_model, options.preemption_mode, proposer, max_adapters, disk)

    def _new_request(
        self, request_id: int, prompt: abc.Sequence[int], params: SamplingParams, cache_salt: str | None
    ) -> Request:
        max_tokens = self.info.check(prompt, params)
        end_token_ids = frozenset(params.stop_token_ids or ())
        is_private = not self.options.enable_prefix_caching
        request = Request(
            id=request_id,
            params=params,
            num_prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            end_token_ids=end_token_ids if params.ignore_eos else end_token_ids | self.info.end_token_ids,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            salt=os.urandom(16) if is_private else (cache_salt or "").encode(errors="surrogatepass"),
            is_private=is_private,
            token_rules=self._token_rules,
            images=prompt.images if isinstance(prompt, ImagePrompt) else None,
            num_to_score=0 if params.prompt_logprobs is None else len(prompt) - 1,
        )
        request.sequences.append(Sequence(request, array("i", prompt)))
        return request


def _generation_config(target: PendingModel, tokenizer: Tokenizer | None, options: EngineOptions) -> GenerationConfig:
    source, stored = target.checkpoint.source, target.checkpoint.config
    listed = text_settings(stored).get("eos_token_id")  # beside a vision tower, it may differ from the top level's
    end_ids = [tokenizer.inner.eos_token_id if tokenizer else None, *turn_end_ids(tokenizer)]
    end_ids += listed if isinstance(listed, list) else [listed]
    settings = stored | {"vocab_size": target.model.config.vocab_size}
    generation = read_generation_config(source, settings, end_ids, options.generation_config)
    defaults: dict[str, Any] = {"max_tokens": None, **generation.sampling, **generation.lengths}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"In {generation.origin}, {error} Correct it.") from None
    if "stop" in generation.lengths and not tokenizer:
        raise CheckpointError(f"stop_strings in {generation.origin} needs a tokenizer.")
    return generation
