"""What comes out of the engine: updates step by step, the whole outputs that they add up to, and counters."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from nybble.engine.sampling_params import SamplingParams
from nybble.errors import NybbleError


class Choice(NamedTuple):
    """A token and its logprob, before penalties and temperature."""

    token_id: int
    logprob: float  # NaN if the model's logits were not finite
    rank: int | None = None  # 1 is the likeliest; this and `top` only where logprobs were asked for
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Update:
    """What one sequence gained since its last update."""

    request_id: int
    index: int
    choices: Sequence[Choice]
    text: str
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None
    is_last: bool = False  # of the whole request
    num_cached_tokens: int = 0
    prompt_choices: Sequence[Choice] | None = None  # for each prompt token after the first, in the first update
    error: NybbleError | None = None
    pooled: "array[float] | None" = None  # a pooling model's embedding, or its one score


@dataclass
class Logprob:
    logprob: float
    rank: int | None
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, then the likeliest
    finish_reason: str | None
    stop_reason: int | str | None  # the stop string or stop token that ended it
    # A chat's `text`, in its parts:
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    num_cached_tokens: int


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput


class Collector:
    """Adds a request's updates up."""

    def __init__(
        self, prompt: str | None, token_ids: list[int], params: SamplingParams, decode: Callable[[int], str | None]
    ) -> None:
        self._decode = decode
        outputs = [
            CompletionOutput(index, "", [], 0.0, None if params.logprobs is None else [], None, None)
            for index in range(params.n)
        ]
        self.result = RequestOutput(prompt, token_ids, None, outputs, 0)

    def add(self, update: Update) -> None:
        if update.error:
            raise update.error
        self.result.num_cached_tokens = update.num_cached_tokens
        if update.prompt_choices is not None:
            self.result.prompt_logprobs = [None, *map(self._logprobs, update.prompt_choices)]
        output = self.result.outputs[update.index]
        output.text += update.text
        output.finish_reason, output.stop_reason = update.finish_reason, update.stop_reason
        for choice in update.choices:
            output.token_ids.append(choice.token_id)
            output.cumulative_logprob += choice.logprob
            if output.logprobs is not None:
                output.logprobs.append(self._logprobs(choice))

    def _logprobs(self, choice: Choice) -> dict[int, Logprob]:
        logprobs = {choice.token_id: Logprob(choice.logprob, choice.rank, self._decode(choice.token_id))}
        for rank, (token_id, logprob) in enumerate(choice.top, 1):
            logprobs.setdefault(token_id, Logprob(logprob, rank, self._decode(token_id)))
        return logprobs


@dataclass(slots=True)
class ExpertStats:
    """The counters of `stats()` for experts in host memory. An expert counts once in a step, for all its tokens."""

    num_expert_hits: int = 0
    num_expert_misses: int = 0
    num_cpu_experts: int = 0  # the misses that ran on the CPU. The others were copied
    num_streamed_experts: int = 0  # of those others, the ones that a large step did not leave in the LRU
    num_expert_evictions: int = 0

    def reset(self) -> None:
        for counter in fields(self):
            setattr(self, counter.name, 0)


def expert_hit_rate(stats: Mapping[str, Any]) -> float | None:
    """None until an expert has been looked up."""
    num_lookups = stats["num_expert_hits"] + stats["num_expert_misses"]
    return stats["num_expert_hits"] / num_lookups if num_lookups else None


@dataclass(slots=True)
class EngineStats:
    """The counters of `stats()`, since the engine started."""

    peak_used_blocks: int = 0
    num_steps: int = 0
    num_overlapped_steps: int = 0  # launched, or drafted for, before the step before them was read
    num_preemptions: int = 0
    num_swapped_blocks: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    # Of the prefix cache on disk. A block is one cache group's, or a snapshot of a recurrent state.
    num_disk_cached_tokens: int = 0  # those of `num_cached_tokens` that memory did not have
    num_disk_read_blocks: int = 0
    num_disk_failed_reads: int = 0  # of a file that was damaged, or had gone since it was looked up
    num_disk_written_blocks: int = 0
    num_disk_dropped_blocks: int = 0  # not written: there was no room, or the disk was too slow or failed
