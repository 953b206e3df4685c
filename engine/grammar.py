"""Which tokens a grammar allows next. llguidance does the work."""

from __future__ import annotations

from collections.abc import Collection
from collections.abc import Sequence as Items
from functools import lru_cache
from typing import TYPE_CHECKING

from nybble.engine.grammar_trial import refusal
from nybble.engine.structured import PARAM
from nybble.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from nybble.models.tokenizer import Tokenizer

NUM_KEPT_GRAMMARS = 32


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy())

    @property
    def error(self) -> str:
        """Some grammars prove too complex only on the way."""
        return self._matcher.get_error()

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def allowed_after(self, draft: Items[int]) -> bytes | None:
        """A bit for each token. None after a draft that breaks or ends the grammar: no such row is ever read."""
        matcher = self._matcher
        if not draft:
            return matcher.compute_bitmask()
        num_taken = matcher.try_consume_tokens(list(draft))
        allowed = matcher.compute_bitmask() if num_taken == len(draft) and not matcher.is_stopped() else None
        matcher.rollback(num_taken)
        return allowed


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer

        inner, self._compile = tokenizer.inner, lru_cache(NUM_KEPT_GRAMMARS)(self._compile_anew)
        try:
            self._tokens = LLTokenizer(
                inner.backend_tokenizer.to_str(), max(vocab_size, len(inner)), sorted(end_token_ids) or None
            )
        except (AttributeError, ValueError) as error:
            raise RequestError(f"This model's tokenizer cannot guide structured output: {error}", PARAM) from None
        # No text in a grammar matches one of these. It has to name them by id.
        self.control_tokens: dict[str, int] = {
            text: token_id
            for text, token_id in inner.get_added_vocab().items()
            if token_id < vocab_size and self._tokens.is_special_token(token_id)
        }

    def guide(self, lark: str) -> Guide:
        """For a grammar that has passed its trial. Other threads run while it compiles."""
        return Guide(self._compile(lark).deep_copy())

    def _compile_anew(self, lark: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask builds much of the lexer
        if matcher.is_error():
            raise refusal(matcher.get_error(), PARAM)
        return matcher
