"""Samples as windows of tokens."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nybble.app.quantize.text_files import Sample
from nybble.errors import OptionError, RequestError
from nybble.models.tokenizer import Tokenizer

MOST_CHARACTERS_PER_TOKEN = 16  # a long text is tokenized only as far as it could be needed
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Cutter:
    tokenizer: Tokenizer | None
    vocab_size: int
    length: int
    restarts: bool  # whether every window gets the start token that the tokenizer gives a text

    def windows(self, samples: Sequence[Sample], name: str, most_tokens: int) -> Iterator[tuple[int, list[int]]]:
        """Each with its sample's index: the first window of every sample, then every second one, and so on.

        So however long some samples are, they all count. A window of one token teaches nothing, and is left out.
        """
        cuts: Iterable[tuple[int, Iterator[list[int]]]] = (
            (index, self._cut(self.tokens(sample, f"Sample {index + 1} of {name}", most_tokens)))
            for index, sample in enumerate(samples)
        )
        while cuts:
            unfinished = []
            for index, cut in cuts:
                if len(window := next(cut, [])) > 1:
                    unfinished.append((index, cut))
                    yield index, window
            cuts = unfinished

    def _cut(self, token_ids: list[int]) -> Iterator[list[int]]:
        start = self.tokenizer.encode("")[:1] if self.tokenizer and self.restarts else []
        start = start if start == token_ids[:1] else []
        step = self.length - len(start)
        return (start + token_ids[first : first + step] for first in range(len(start), len(token_ids), step))

    def tokens(self, sample: Sample, place: str, most_tokens: int) -> list[int]:
        if not isinstance(sample, str) and isinstance(sample[0], int):
            token_ids = sample
        elif self.tokenizer is None:
            raise OptionError('The model has no tokenizer files, so it takes only JSONL of {"input_ids": [...]}.')
        else:
            try:
                token_ids = _encode(self.tokenizer, sample, most_tokens)
            except RequestError as error:
                raise OptionError(f"{place}: {error}") from None
        if strays := [each for each in token_ids if not 0 <= each < self.vocab_size]:
            raise OptionError(
                f"{place} has the token id {strays[0]}, and the model has {self.vocab_size} tokens. "
                "Use the tokenizer that belongs to the model."
            )
        return token_ids


def _encode(tokenizer: Tokenizer, sample: Any, most_tokens: int) -> list[int]:
    if not isinstance(sample, str):
        if tokenizer.has_chat_template:
            return tokenizer.encode_chat(sample, add_generation_prompt=sample[-1]["role"] != "assistant")
        warnings.warn("The model has no chat template, so conversations are used as plain text.", stacklevel=1)
        sample = "\n\n".join(_text_of(message["content"]) for message in sample)
    return tokenizer.encode(LONE_SURROGATE.sub("\ufffd", sample[: MOST_CHARACTERS_PER_TOKEN * most_tokens]))


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_text_of(part.get("text") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else str(content)


def take(windows: Iterator[tuple[int, list[int]]], num_tokens: int) -> list[tuple[int, list[int]]]:
    """The next windows, the last one cut to fit."""
    taken = []
    while num_tokens > 1 and (item := next(windows, None)):
        taken.append((item[0], item[1][:num_tokens]))
        num_tokens -= len(item[1])
    return taken
