"""Tokenizes the texts, and the pairs of texts, that a model embeds or scores. A cut keeps the special tokens."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import Tokenizer, check_encodable

PAIR_ROLES = ("query", "document")
TEXTS_AT_ONCE = 64  # a request that is refused or cancelled stops between two such runs
CHARACTERS_PER_TOKEN = 8  # more than natural text has
SEAM_TOKENS = 64  # more than cutting a text can change


class Cut(NamedTuple):
    max_tokens: int
    is_allowed: bool  # if not, what is too long comes back longer than `max_tokens`, though perhaps not whole
    keeps_end: bool = False
    max_document_tokens: int | None = None

    def kept(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[max(len(token_ids) - count, 0) :] if self.keeps_end else token_ids[:count]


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

    def singles(self, texts: Sequence[str], cut: Cut) -> Iterator[list[int]]:
        (before, after), room = self._single_frame.runs, self._single_frame.room(cut)
        for token_ids in self._bare(texts, cut):
            yield before + (cut.kept(token_ids, room) if cut.is_allowed else token_ids) + after

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], cut: Cut
    ) -> Iterator[tuple[list[int], int | None]]:
        """One query for all, or one for each. With each pair's tokens comes the place where their type turns 1."""
        frame, firsts = self._pair_frame, list(self._bare(queries, cut))
        (before, between, after), room = frame.runs, frame.room(cut)
        for index, document in enumerate(self._bare(documents, cut)):
            query = firsts[index % len(firsts)]
            if cut.is_allowed:
                query, document = _fitted(query, document, room, cut)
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
            parts = (
                _fitted(originals[0], originals[-1], room, cut) if len(texts) == 2 else [cut.kept(originals[0], room)]
            )
            shown = [
                text if part == original else self._inner.decode(part)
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

    def _bare(self, texts: Sequence[str], cut: Cut) -> Iterator[list[int]]:
        """Without special tokens. Of a text that is far too long, only enough: all of it would take seconds."""
        enough = cut.max_tokens + SEAM_TOKENS

        def part(text: str, length: int) -> str:
            return text[-length:] if cut.keeps_end else text[:length]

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


def _fitted(query: list[int], document: list[int], room: int, cut: Cut) -> list[list[int]]:
    """The longer gives way first, as in transformers."""
    document = cut.kept(document, cut.max_document_tokens or len(document))
    half = (room + (len(query) > len(document))) // 2
    num_query_tokens = min(len(query), max(room - len(document), half))
    return [cut.kept(query, num_query_tokens), cut.kept(document, room - num_query_tokens)]


def _no_room(cut: Cut) -> RequestError:
    message = f"{cut.max_tokens} tokens leave no room for text beside the model's own. Allow more."
    return RequestError(message, "truncate_prompt_tokens")
