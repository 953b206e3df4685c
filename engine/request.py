"""A request and its sequences."""

from __future__ import annotations

import copy
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nybble.engine.detokenizer import Detokenizer
from nybble.engine.grammar import GrammarMatcher
from nybble.engine.images import PromptImages
from nybble.engine.outputs import Choice, Update
from nybble.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from nybble.models.generation_config import TokenRules
    from nybble.quant.adapters import FittedAdapter


@dataclass(eq=False, slots=True)
class Request:
    id: int
    params: SamplingParams
    num_prompt_tokens: int
    max_tokens: int  # after the context and the cache have had their say
    end_token_ids: frozenset[int]
    seed: int
    salt: bytes
    is_private: bool = False  # nobody else has its salt, so its blocks are of no use once it ends
    token_rules: TokenRules | None = None  # the model's
    adapter: FittedAdapter | None = None
    images: PromptImages | None = None
    sequences: list[Sequence] = field(default_factory=list)  # the unfinished ones
    finished: list[Sequence] = field(default_factory=list)  # held back until they can be ranked
    # This many leading prompt positions need their logits, so no prefix hit may skip them.
    num_to_score: int = 0
    scores: list[Any] = field(default_factory=list)  # a Choice for each, or its logits if `keeps_logits`
    keeps_logits: bool = False
    num_scored: int = 0  # counts those that a step is still scoring
    sampler_settings: Any = None  # kept from step to step
    is_generating: bool = False  # a step has been planned that samples its first tokens
    needs_the_host: bool = False  # its next chunk depends on its pending tokens, through beams' ranks or a draft
    has_output: bool = False
    was_preempted: bool = False
    num_cached_tokens: int = 0
    admitted_ns: int = 0  # by the wall clock: when its blocks on disk were last used
    # With their cache group, while it waits after a swap.
    host_blocks: list[tuple[int, int]] = field(default_factory=list)

    def chunk_end(self, end: int) -> int:
        """The last place up to there at which a chunk may end."""
        return self.images.chunk_end(end) if self.images else end

    def update(self, sequence: Sequence, index: int) -> Update:
        choices, sequence.unsent = sequence.unsent, []
        text = sequence.detokenizer.take() if sequence.detokenizer else ""
        reason, stop = sequence.finish_reason, sequence.stop_reason
        update = Update(self.id, index, choices, text, reason, stop, False, self.num_cached_tokens)
        if not self.has_output:
            self.has_output = True
            update.prompt_choices = None if self.params.prompt_logprobs is None else self.scores
        return update


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    token_ids: array[int]
    detokenizer: Detokenizer | None = None
    matcher: GrammarMatcher | None = None
    index: int = 0  # which of the request's samples this is
    num_computed: int = 0
    num_pending: int = 0  # tokens that follow `token_ids`, and that steps under way are sampling
    placeholder: int = 0  # stands for the last of those in a chunk
    cumulative_logprob: float = 0.0
    unsent: list[Choice] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    rope_offset: int = 0  # added to each position once the sequence has passed longrope's switch
    # The cache manager's:
    block_tables: list[array[int]] = field(default_factory=list)  # one for each cache group, as is the next
    num_released: list[int] = field(default_factory=list)  # leading blocks that fell behind the window
    block_keys: list[bytes] = field(default_factory=list)
    num_published: int = 0  # leading blocks that are in the prefix index
    state: int = 0  # of the recurrent layers
    num_shared: int = 0  # leading tokens whose blocks were cached, and whose state was not
    first_draft: int = 0  # the position of its draft, while that is under way
    num_swapped: int = 0  # its computed tokens when its state was last swapped out
    passing_snapshot: bytes | None = None  # its key; the next snapshot replaces it
    # The n-gram proposer's: the tokens as a string, which Python can search quickly.
    as_string: str = ""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.request.num_prompt_tokens

    def copy(self) -> Sequence:
        """It holds no blocks until the cache manager forks them."""
        child = copy.copy(self)
        child.token_ids, child.unsent, child.block_keys = self.token_ids[:], self.unsent[:], self.block_keys[:]
        child.block_tables, child.state = [], 0
        child.detokenizer = copy.copy(self.detokenizer)
        child.matcher = self.matcher and self.matcher.copy()
        return child

    def append(self, choice: Choice) -> None:
        request, token_id = self.request, choice.token_id
        self.token_ids.append(token_id)
        self.unsent.append(choice)
        self.cumulative_logprob += choice.logprob
        num_generated = len(self.token_ids) - request.num_prompt_tokens
        if token_id in request.end_token_ids:
            self.finish("stop", token_id if token_id in (request.params.stop_token_ids or ()) else None)
            return
        if self.matcher:
            self.matcher.advance(token_id)
        stop = self.detokenizer and self.detokenizer.append(token_id, num_generated > request.params.min_tokens)
        if stop:
            self.finish("stop", stop)
        elif self.matcher and self.matcher.is_complete:
            self.finish("stop")
        elif num_generated >= request.max_tokens:
            self.finish("length")

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.detokenizer:
            self.detokenizer.finish()
