"""What a started engine can hold, and the check of each request against it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nybble.engine.images import ImagePrompt
from nybble.engine.pooling.params import PoolingInfo
from nybble.engine.sampling_params import DEFAULT_MAX_TOKENS, SamplingParams
from nybble.errors import RequestError

if TYPE_CHECKING:
    from nybble.models.vision.processing import VisionInfo

NO_TOWER = "It has no vision tower."


class CacheGroup(NamedTuple):
    """The layers that look back equally far. They share a pool of blocks, and a block table for each sequence."""

    window: int | None  # older blocks are released
    num_blocks: int
    num_host_blocks: int = 0


@dataclass(frozen=True, kw_only=True)
class Limits:
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    groups: tuple[CacheGroup, ...]  # the one that looks back furthest comes first
    num_states: int = 0  # for recurrent layers: more than `max_num_seqs`, so that none ever waits for one
    num_host_states: int = 0
    max_drafts: int = 0  # the tokens of the longest draft
    rope_switch: int | None = None  # a sequence that outgrows this is computed again: see `Rope.switch`
    context_note: str = ""  # for a prompt that is too long: see `ModelConfig.context_note`

    @property
    def num_blocks(self) -> int:
        return self.groups[0].num_blocks

    def group_of(self, window: int | None) -> int:
        """A window that is as long as the context has no cache group of its own."""
        return next((index for index, group in enumerate(self.groups) if group.window == window), 0)

    def check(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """Refuses a request that could not run even alone. Returns the most tokens that it may generate."""
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.", "prompt")
        room = self.max_model_len - len(prompt)
        if room < (0 if params.max_tokens == 0 else 1):
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has "
                f"{len(prompt)}, which leaves no room for an answer. Shorten it. {self.context_note}".strip(),
                "prompt",
                "context_length_exceeded",
            )
        self.check_token_ids("prompt", prompt)
        self.check_token_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_token_ids("logit_bias", params.logit_bias or ())
        width = params.width
        width_name = "best_of" if params.best_of else "n"
        if width > self.max_num_seqs:
            raise RequestError(
                f"{width_name} is {width}, but {self.max_num_seqs} sequences can run at once (--max-num-seqs).",
                width_name,
            )
        wanted = room if params.max_tokens is None else min(params.max_tokens, room)
        fitting = min(self._max_new_tokens(group, len(prompt), width) for group in self.groups) if width > 1 else room
        if fitting < (1 if params.max_tokens is None else wanted):
            raise RequestError(
                f"The KV cache holds {self.num_blocks * self.block_size} tokens: with this prompt, enough for {width} "
                f"sequences of {fitting} new tokens each. Lower {width_name} or max_tokens, "
                "or raise --kv-cache-memory.",
                width_name,
            )
        if isinstance(prompt, ImagePrompt) and prompt.images.is_two_way:
            self._check_windows(prompt, len(prompt) + min(wanted, fitting), width)
        return min(wanted, fitting)

    def check_token_ids(self, name: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"The token id {token_id} in {name} is out of range: this model's are 0 to {self.vocab_size - 1}.",
                    name,
                )

    def _check_windows(self, prompt: ImagePrompt, length: int, width: int) -> None:
        """A two-way run is one chunk, so a window's pool must hold it beside all that each sequence attends to."""
        size = self.block_size
        run_blocks = -(-max(run.end - run.start for run in prompt.images.runs) // size)
        for window, num_blocks, _ in self.groups:
            whole = width * -(-length // size)
            if window and num_blocks < min(whole, width * window_blocks(window, size) + run_blocks):
                raise RequestError("The KV cache is too small for an image. Raise --kv-cache-memory.", "prompt")

    def _max_new_tokens(self, group: CacheGroup, num_prompt_tokens: int, width: int) -> int:
        """That each of several sequences can generate, if they share only the prompt's full blocks."""
        if group.window and group.num_blocks // width >= window_blocks(group.window, self.block_size):
            return self.max_model_len
        # Behind a window, across the rope switch or with no snapshot, the next sequence may not get to share a block.
        has_window = any(other.window for other in self.groups)
        can_share = not (has_window or self.num_states or num_prompt_tokens <= (self.rope_switch or 0))
        shared = (num_prompt_tokens - 1) // self.block_size if can_share else 0
        num_blocks = shared + (group.num_blocks - shared) // width
        return max(num_blocks * self.block_size - num_prompt_tokens, 0)


@dataclass(frozen=True)
class EngineInfo:
    """All that a caller in another process needs to build requests that the engine will take."""

    limits: Limits
    sampling_defaults: dict[str, Any]
    has_tokenizer: bool
    weights: str  # their format or online quantization, for people
    end_token_ids: frozenset[int]
    length_defaults: dict[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None  # in --override-generation-config it is a limit, as in vLLM
    vision: "VisionInfo | None" = None  # of a model that can see
    why_blind: str = NO_TOWER
    pooling: PoolingInfo | None = None
    bits: float = 16  # of the weights' codes, on average

    @property
    def generates(self) -> bool:
        """Or it embeds or reranks."""
        return self.pooling is None

    def require_generation(self) -> None:
        if self.pooling:
            does = "makes embeddings (/v1/embeddings, LLM.embed)"
            if self.pooling.config.task == "score":
                does = "scores pairs of texts (/v1/rerank, LLM.score)"
            message = f"This model only {does}, and writes no text. Name a language model."
            raise RequestError(message, "model", "unsupported_model")

    def sampling_params(self, **settings: Any) -> SamplingParams:
        """The model's defaults fill what is not given. Beams do without those for sampling."""
        given = {
            name: value for name, value in settings.items() if value is not None or name not in self.length_defaults
        }
        filled = self.length_defaults | ({} if settings.get("use_beam_search") else self.sampling_defaults) | given
        if self.max_new_tokens is not None and isinstance(filled["max_tokens"], int):
            filled["max_tokens"] = min(filled["max_tokens"], self.max_new_tokens)
        max_tokens = filled.get("max_tokens", DEFAULT_MAX_TOKENS)
        if "min_tokens" in filled and "min_tokens" not in given and max_tokens is not None:
            filled["min_tokens"] = min(filled["min_tokens"], max_tokens)
        return SamplingParams(**filled)

    def check(self, prompt: Sequence[int], params: SamplingParams) -> int:
        self.require_generation()
        if params.stop and not self.has_tokenizer:
            raise RequestError("stop needs a tokenizer, and this model has none. Use stop_token_ids.", "stop")
        if params.structured_outputs and not self.has_tokenizer:
            raise RequestError("Structured output needs a tokenizer, and this model has none.", "structured_outputs")
        if isinstance(prompt, ImagePrompt) and not self.vision:
            raise takes_only_text(self.why_blind, "prompt")
        return self.limits.check(prompt, params)


def takes_only_text(reason: str, param: str) -> RequestError:
    return RequestError(f"This model takes only text, not an image. {reason}", param)


def window_blocks(window: int, block_size: int) -> int:
    """The most blocks that one token attends to."""
    return -(-(window - 1) // block_size) + 1
