"""Keeps a client's text from becoming control tokens.

A break goes into each control token that the text spells, so that neither the template nor the tokenizer finds one
there. Breaks are taken out once the tokenizer has looked for its added tokens, and the rest is encoded as usual.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from nybble.models.cancellation import check_cancelled
from nybble.models.tokenization.messages import JoinedText, Thought

# Printable, or a template's `| string` would spell them out. In a client's own text they are quoted.
BREAK, QUOTE = "\U0001fbae", "\U0001fbad"
UNESCAPES = ((BREAK, ""), (QUOTE + "0", BREAK), (QUOTE + "1", QUOTE))
MAX_BRACKET_LENGTH = 2  # as in `<|`
UNLISTED_MARKS = ("<|tool_call_start|>", "<|tool_call_end|>")  # LFM2's templates leave these for nybble to write


class Escaper:
    def __init__(self, inner: Any, template: str, reasoning_tags: tuple[str, str] | None) -> None:
        """Control tokens are the special ones, and the other added ones that the template writes."""
        self._inner, self._tags = inner, reasoning_tags
        self._control_ids = {
            token_id: token.content
            for token_id, token in inner.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in template or token.content in UNLISTED_MARKS)
        }
        spellings = {*self._control_ids.values(), *(reasoning_tags or ())}
        signs = {sign for text in spellings for sign in (text[0], text[-1], *re.findall(r"\W", text))}
        self._signs = re.compile(f"[{re.escape(''.join({*signs, BREAK, QUOTE}))}]")  # text with none needs no break
        self._whole = re.compile(_any_of(spellings))
        # The template may write the rest of a token, as it does with `<parameter=` + key + `>`.
        self._heads = {text[:length] for text in spellings for length in range(1, len(text))}
        self._max_head_length = max(map(len, self._heads), default=0)
        self._openers = re.compile(_any_of({text[0] for text in spellings}))
        cuts = range(1, MAX_BRACKET_LENGTH + 1)
        self._tail = re.compile(_any_of({text[cut:] for text in spellings for cut in cuts if text[cut:]}))
        middles = {text[start:-end] for text in spellings for start in cuts for end in cuts}
        self._middles = {middle for middle in middles if middle and not middle.isidentifier()}

    def escape(self, value: Any) -> Any:
        """Every text in a JSON value, keys too."""
        if isinstance(value, JoinedText):
            return JoinedText.of([self.escape(part) for part in value.parts])
        if isinstance(value, Thought) and self._tags:
            return self._tags[0] + self._escape_text(value) + self._tags[1]
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """An assistant's message may begin with its reasoning, as the model wrote it. Those two tags stay."""
        escaped, content = self.escape(message), message["content"]
        if message["role"] != "assistant" or not self._tags or message.get("reasoning_content"):
            return escaped
        opening, closing = self._tags
        thought, close, answer = content.partition(closing)
        if thought.lstrip().startswith(opening):
            space, _, thought = thought.partition(opening)
            escaped["content"] = space + opening + self._escape_text(thought) + close + self._escape_text(answer)
        elif close and thought.endswith("\n") and opening not in thought:  # the prompt had opened it
            escaped["content"] = self._escape_text(thought) + close + self._escape_text(answer)
        return escaped

    def hides_tokens(self, text: str) -> bool:
        """Whether its breaks matter. If not, it encodes as `unescape(text)` does."""
        return BREAK in text and len(self._whole.findall(text)) != len(self._whole.findall(unescape(text)))

    def encode(self, text: str) -> list[int]:
        if not hasattr(self._inner, "backend_tokenizer"):  # a tokenizer in Python has no normalizer to do it
            pieces = [unescape(piece) for piece in text.split(BREAK) if piece]
            return [token_id for piece in pieces for token_id in self._inner.encode(piece, add_special_tokens=False)]
        twin, real_ids = self._twin
        [encoding] = twin.encode_batch([text], add_special_tokens=False)
        token_ids: list[int] = []
        for twin_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token_id = real_ids.get(twin_id, twin_id)
            spelling = self._control_ids.get(token_id)
            if spelling and spelling not in text[start:end] and spelling in unescape(text[start:end]):
                # The vocabulary itself merges plain text into this token.
                token_ids += [token.id for character in spelling for token in twin.model.tokenize(character)]
            else:
                token_ids.append(token_id)
        return token_ids

    def _escape_text(self, text: str) -> str:
        check_cancelled()
        if not self._signs.search(text):
            return text
        if not text.isascii():
            text = text.replace(QUOTE, QUOTE + "1").replace(BREAK, QUOTE + "0")
        text = self._whole.sub(lambda found: BREAK.join(found[0]) + BREAK, text)
        words = text.strip()  # templates trim
        if not words:
            return text
        start = len(text) - len(text.lstrip())
        before = BREAK if self._tail.match(words) else ""
        after = BREAK if words in self._middles or self._ends_in_head(words) else ""
        return text[:start] + before + words + after + text[start + len(words) :] if before or after else text

    def _ends_in_head(self, text: str) -> bool:
        start = max(len(text) - self._max_head_length, 0)
        return any(text[found.start() :] in self._heads for found in self._openers.finditer(text, start))

    @cached_property
    def _twin(self) -> tuple[Any, dict[Any, int]]:
        """The same tokenizer, sharing its vocabulary, with a normalizer that unescapes. Also its added tokens' ids."""
        from tokenizers import AddedToken, Tokenizer, normalizers

        backend = self._inner.backend_tokenizer
        twin = Tokenizer(backend.model)
        steps = [normalizers.Replace(old, new) for old, new in UNESCAPES]
        twin.normalizer = normalizers.Sequence([*steps, backend.normalizer] if backend.normalizer else steps)
        twin.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        twin.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token_id not in self._control_ids,
                )
                for token_id, token in added.items()
            ]
        )
        return twin, {twin.token_to_id(token.content): token_id for token_id, token in added.items()}


def unescape(text: str) -> str:
    for old, new in UNESCAPES:
        text = text.replace(old, new)
    return text


def with_breaks_restored(rendered: str, escaped: object) -> str:
    """A template that writes JSON in ASCII spells a break out. Text that spells one itself is left alone."""
    spelled = json.dumps(BREAK)[1:-1]
    if spelled not in rendered or spelled in repr(escaped):
        return rendered
    return rendered.replace(spelled, BREAK)


def _any_of(texts: Collection[str]) -> str:
    """A regex in the shape of a trie: Gemma has thousands of special tokens, and a plain choice would try each."""
    return _branches(sorted(texts)) if texts else "(?!)"


def _branches(texts: Iterable[str]) -> str:
    groups = [(first, [text[1:] for text in group]) for first, group in groupby(texts, lambda text: text[:1])]
    options = [re.escape(first) + _branches(rests) if first else "" for first, rests in reversed(groups)]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
