"""A request on its way to the engine. `LLM` and the server both prepare it here, and then submit it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nybble.app.chat.parts import Expected
from nybble.app.chat.stop_strings import ContentStops
from nybble.engine.detokenizer import Detokenizer
from nybble.engine.grammar import GrammarMatcher
from nybble.engine.limits import EngineInfo
from nybble.engine.lora_request import LoRARequest
from nybble.engine.pooling.params import PoolingSettings
from nybble.engine.reasoning_budget import BudgetedMatcher, ReasoningBudget
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.schema import Schema
from nybble.engine.structured import DistinctItems
from nybble.models.cancellation import check_cancelled

if TYPE_CHECKING:
    from nybble.engine.engine import Engine


@dataclass(frozen=True)
class EngineRequest:
    """A request that has passed the engine's checks."""

    prompt: list[int]
    params: SamplingParams
    cache_salt: str | None = None
    grammar: str | None = None  # Lark
    schema_with_sets: Mapping[str, Any] | None = None  # of an answer whose repeated items must be dropped
    shown_token_ids: frozenset[int] = frozenset()
    expected: Expected | None = None  # of an answer that has stop strings and prose, and more than prose
    budget: ReasoningBudget | None = None
    lora_request: LoRARequest | None = None
    pooling: PoolingSettings | None = None  # for a pooling engine, which reads only this and the prompt


def prepare_requests(
    info: EngineInfo, prompts: Iterable[list[int]], params: SamplingParams, cache_salt: str | None
) -> list[EngineRequest]:
    """They share their parameters and their grammar, which are built and checked once. Raises RequestError."""
    lengths_only = replace(params, logit_bias=None, stop_token_ids=None)
    checked: list[list[int]] = []
    for prompt in prompts:
        check_cancelled()
        info.check(prompt, lengths_only if checked else params)
        checked.append(prompt)
    form = params.structured_outputs
    grammar = form.lark() if form else None
    sets = form.schema_with_sets() if form else None
    params = replace(params, structured_outputs=None)
    return [EngineRequest(prompt, params, cache_salt, grammar, sets.root if sets else None) for prompt in checked]


def for_output_parser(request: EngineRequest, expected: Expected, markup_token_ids: frozenset[int]) -> EngineRequest:
    """The request of a chat whose answers will be parsed into reasoning, content and calls."""
    if not (expected.calls or expected.reasoning):
        return request
    has_prose = not (expected.must_call or expected.is_constrained)
    has_stops = request.params.stop or request.params.stop_token_ids
    return replace(request, shown_token_ids=markup_token_ids, expected=expected if has_prose and has_stops else None)


def share_settings(request: EngineRequest, previous: EngineRequest) -> EngineRequest:
    """The prompts of one body each arrive with a copy of its settings, which may be large."""
    names = "params", "grammar", "schema_with_sets"
    same = {name: getattr(previous, name) for name in names if getattr(previous, name) == getattr(request, name)}
    return replace(request, **same)


def submit(engine: Engine, request_id: int, request: EngineRequest, matcher: GrammarMatcher | None) -> None:
    """`matcher` is that of `request.grammar`."""
    params = request.params
    if request.grammar is not None and not request.expected:  # a stop would cut an answer that must be whole
        params = copy.copy(params)  # `replace` would check a long logit_bias again, and hold up every stream
        params.stop = params.stop_token_ids = None
    if request.budget and engine.tokenizer:
        matcher = BudgetedMatcher(matcher, request.budget, engine.tokenizer.token_bytes, engine.info.limits.vocab_size)
    wrap: Callable[[Detokenizer], Detokenizer] | None = None
    if request.expected and params.stop:
        wrap = partial(ContentStops, expected=request.expected)
    elif request.schema_with_sets:
        wrap = partial(DistinctItems, schema=Schema(request.schema_with_sets))
    engine.add_request(
        request_id,
        request.prompt,
        params,
        request.cache_salt,
        lora_request=request.lora_request,
        matcher=matcher,
        shown_token_ids=request.shown_token_ids,
        wrap_detokenizer=wrap,
    )
