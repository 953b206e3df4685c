"""Tokenizes the texts, and the pairs of texts, that a model embeds or scores. A cut keeps all but the text."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat, takewhile
from operator import eq
from typing import Any, NamedTuple

from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import Tokenizer, check_encodable

PAIR_ROLES = ("query", "document")
TEXTS_AT_ONCE = 64  # a request that is refused or cancelled stops between two such runs
CHARACTERS_PER_TOKEN = 8  # more than natural text has
SEAM_TOKENS = 64  # more than cutting a text can change
MAX_WORD_TOKENS = 100  # but WordPiece spells out this much of a word that, whole, is one unknown token


class Cut(NamedTuple):
    max_tokens: int
    is_allowed: bool  # if not, what is too long comes back longer than `max_tokens`, though perhaps not whole
    keeps_end: bool = False
    max_document_tokens: int | None = None

    def kept(self, token_ids: list[int], count: int, num_fixed: int = 0) -> list[int]:
        """`count` of them. The first `num_fixed` are a prompt, which stays."""
        if len(token_ids) <= count:
            return token_ids
        if num_fixed and num_fixed >= count:
            raise _no_room(self)
        start = len(token_ids) - count + num_fixed if self.keeps_end else num_fixed
        return token_ids[:num_fixed] + token_ids[start : start + count - num_fixed]

    def kept_of_document(self, token_ids: list[int], count: int, num_fixed: int = 0) -> list[int]:
        return self.kept(token_ids, min(count, num_fixed + (self.max_document_tokens or count)), num_fixed)


class Frame(NamedTuple):
    """The special tokens before, between and after the texts."""

    runs: list[list[int]]
    second_offset: int | None  # the token type turns 1 this far after the first text

    def room(self, cut: Cut) -> int:
        num_special = sum(map(len, self.runs))
        if cut.max_tokens <= num_special:
            raise _no_room(cut)
        return cut.max_tokens - num_special


class PairEncoder:
    """transformers keeps a cut's settings in the tokenizer, which threads share. So texts are cut and framed here."""

    def __init__(self, inner: Any, lowercases: bool, template: Tokenizer | None, options: Mapping[str, Any]) -> None:
        """`template` has the chat template that `templated` renders, with these `options`."""
        self._inner, self._lowercases, self._template = inner, lowercases, template
        self._options = {"add_generation_prompt": False, **options}
        self.has_template = template is not None

    def singles(self, prompt: str, texts: Sequence[str], cut: Cut) -> Iterator[list[int]]:
        (before, after), room = self._single_frame.runs, self._single_frame.room(cut)
        for token_ids, num_fixed in self._prompted(prompt, texts, cut):
            yield before + (cut.kept_of_document(token_ids, room, num_fixed) if cut.is_allowed else token_ids) + after

    def pairs(
        self, prompt: str, queries: Sequence[str], documents: Sequence[str], cut: Cut, ending: str = ""
    ) -> Iterator[tuple[list[int], int | None]]:
        """One query for all, or one for each. With each pair's tokens comes the place where their type turns 1.

        `prompt` comes before each query, and `ending` after each document.
        """
        before, between, after = self._pair_frame.runs
        after = self._encode([ending])[0] + after
        frame = self._pair_frame._replace(runs=[before, between, after])
        room, firsts = frame.room(cut), self._prompted(prompt, queries, cut)
        if len(queries) == 1:
            firsts = repeat(next(firsts))
        for (whole_query, num_fixed), whole in zip(firsts, self._bare(documents, cut), strict=False):
            query, document = whole_query, whole
            if cut.is_allowed:
                query, document = _fitted(query, document, room, cut, num_fixed)
            second_start = None if frame.second_offset is None else len(before) + len(query) + frame.second_offset
            yield before + query + between + document + after, second_start

    def templated(self, prompt: str, texts: Sequence[str], cut: Cut) -> list[int]:
        """Of one text, or of a query and a document. The prompt is the system message."""
        originals = list(self._bare(texts, cut))
        room = min(sum(map(len, originals)), cut.max_tokens)
        if not cut.is_allowed:
            is_too_long = sum(map(len, originals)) > cut.max_tokens + SEAM_TOKENS
            return [*chain(*originals)] if is_too_long else self._render(prompt, texts)
        while True:
            if len(texts) == 2:
                parts = _fitted(originals[0], originals[1], room, cut)
            else:
                parts = [cut.kept_of_document(originals[0], room)]
            shown = [
                text if part == original else self._decode(part)
                for text, part, original in zip(texts, parts, originals, strict=True)
            ]
            token_ids = self._render(prompt, shown)
            if len(token_ids) <= cut.max_tokens:
                return token_ids
            room = sum(map(len, parts)) - (len(token_ids) - cut.max_tokens)
            if room < 1:
                raise _no_room(cut)

    def shows_pairs(self) -> bool:
        """Whether the template's prompt changes with the query, and with the document."""
        try:
            return len({tuple(self._render("", pair)) for pair in ("aa", "ab", "ba")}) == 3
        except RequestError:
            return False

    def count_prompt(self, prompt: str) -> int:
        """With the special tokens before it."""
        return len(self._single_frame.runs[0]) + len(self._encode([prompt])[0])

    def _render(self, prompt: str, texts: Sequence[str]) -> list[int]:
        assert self._template is not None
        roles = PAIR_ROLES if len(texts) == 2 else ("user",)
        messages = [{"role": role, "content": self._cased(text)} for role, text in zip(roles, texts, strict=True)]
        system = [{"role": "system", "content": prompt}] if prompt else []
        return self._template.encode_chat(system + messages, **self._options)

    def _prompted(self, prompt: str, texts: Sequence[str], cut: Cut) -> Iterator[tuple[list[int], int]]:
        """The tokens of the prompt with each text, and how many are the prompt's. Its last may merge with the text."""
        [prompt_ids] = self._encode([prompt])
        for token_ids in self._bare(texts, cut, prompt):
            yield token_ids, sum(takewhile(bool, map(eq, prompt_ids, token_ids)))

    def _bare(self, texts: Sequence[str], cut: Cut, prompt: str = "") -> Iterator[list[int]]:
        """Without special tokens. Of a text that is far too long, only enough: all of it would take seconds."""
        enough = cut.max_tokens + SEAM_TOKENS + MAX_WORD_TOKENS

        def part(text: str, length: int) -> str:
            return prompt + (text[-length:] if cut.keeps_end else text[:length])

        for start in range(0, len(texts), TEXTS_AT_ONCE):
            run, first_length = texts[start : start + TEXTS_AT_ONCE], CHARACTERS_PER_TOKEN * enough
            for text, token_ids in zip(run, self._encode([part(text, first_length) for text in run]), strict=True):
                length = first_length
                while length < len(text) and len(token_ids) <= enough:
                    length *= 4
                    [token_ids] = self._encode([part(text, length)])
                yield token_ids

    def _encode(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            check_encodable(text, "input")
        unwanted = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return self._inner([*map(self._cased, texts)], add_special_tokens=False, **unwanted)["input_ids"]

    def _decode(self, token_ids: list[int]) -> str:
        """Without the part of a character that a cut may leave."""
        return self._inner.decode(token_ids, clean_up_tokenization_spaces=False).strip("\ufffd")

    def _cased(self, text: str) -> str:
        return text.lower() if self._lowercases else text

    @cached_property
    def _single_frame(self) -> Frame:
        return self._frame_of("a")

    @cached_property
    def _pair_frame(self) -> Frame:
        return self._frame_of("a", "b")

    def _frame_of(self, *texts: str) -> Frame:
        encoded = self._inner(*texts, return_special_tokens_mask=True)
        token_ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
        runs, ends = [], [0]
        for bare in self._encode(list(texts)):
            start = is_special.index(0, ends[-1])
            runs.append(token_ids[ends[-1] : start])
            ends.append(start + len(bare))
        token_types = encoded.get("token_type_ids") or []
        second_offset = token_types.index(1) - ends[1] if 1 in token_types else None
        return Frame([*runs, token_ids[ends[-1] :]], second_offset)


def _fitted(query: list[int], document: list[int], room: int, cut: Cut, num_fixed: int = 0) -> list[list[int]]:
    """The longer gives way first, as in transformers."""
    document = cut.kept_of_document(document, len(document))
    half = (room + (len(query) > len(document))) // 2
    num_query_tokens = min(len(query), max(room - len(document), half))
    return [cut.kept(query, num_query_tokens, num_fixed), cut.kept(document, room - num_query_tokens)]


def _no_room(cut: Cut) -> RequestError:
    message = f"{cut.max_tokens} tokens leave no room for text beside the prompt and the model's own. Allow more."
    return RequestError(message, "truncate_prompt_tokens")
