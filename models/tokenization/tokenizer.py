"""Text to tokens and back, and the chat template."""

import re
from collections.abc import Callable, Container, Sequence
from functools import cache, cached_property, partial
from typing import Any

from nybble.errors import RequestError
from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.checkpoint.source import Source
from nybble.models.tokenization.chat_template import ChatTemplate, reasoning_tags
from nybble.models.tokenization.escaping import Escaper, unescape, with_breaks_restored
from nybble.models.tokenization.files import load_transformers_tokenizer
from nybble.models.tokenization.gguf.vocabulary import Vocabulary, has_vocabulary
from nybble.models.tokenization.infill import NO_INFILL, InfillTokens, find_infill_tokens
from nybble.models.tokenization.messages import Message, normalize_messages
from nybble.models.tokenization.ollama.go_chat import GoChatTemplate
from nybble.models.tokenization.ollama.go_template import GoTemplate
from nybble.models.tokenization.ollama.modelfile import TemplateChoice, choose_template, with_preset

NO_TOKENIZER = "This model has no tokenizer files, so it takes only token ids."
NO_CHAT_TEMPLATE = (
    "This model has no chat template, so it cannot chat. Use an instruction-tuned model, give a template "
    "with --chat-template, or send plain text as a completion."
)
UNMERGED_CHARACTER = "\0"  # no vocabulary joins it to the next

# Byte-level vocabularies write a visible byte as itself, and the others as the characters from 256 on.
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in VISIBLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(VISIBLE_BYTES)))
}


class _TokenTexts(dict[tuple[int, ...], str]):
    """Keeps the texts of single tokens, which the vocabulary bounds. Longer windows seldom recur."""

    def __init__(self, decode: Callable[[tuple[int, ...]], str]) -> None:
        self._decode = decode

    def __missing__(self, token_ids: tuple[int, ...]) -> str:
        text = self._decode(token_ids)
        if len(token_ids) <= 1:
            self[token_ids] = text
        return text


class Tokenizer:
    def __init__(self, inner: Any, chat_template: str | GoTemplate | None = None) -> None:
        self.inner = inner
        self._template: ChatTemplate | GoChatTemplate
        if isinstance(chat_template, GoTemplate):
            self._template = GoChatTemplate(chat_template, inner.bos_token if self.start_ids() else "")
        else:
            self._template = ChatTemplate(inner, chat_template)
        self._chat_template = chat_template.text if isinstance(chat_template, GoTemplate) else chat_template
        self.may_hide_tools = isinstance(chat_template, GoTemplate)  # many list them only with the newest question
        self.template_note = ""  # where a model has several templates: which is used, or why none can be
        self.infill: InfillTokens | None = None
        self.modelfile: Modelfile | None = None
        self.template_defaults: dict[str, Any] = {}  # options for every chat, under a request's own
        # The Rust tokenizer itself is several times quicker, and never tidies spaces.
        self._decoder = getattr(inner, "backend_tokenizer", inner)
        self.is_byte_level = type(getattr(self._decoder, "decoder", None)).__name__ == "ByteLevel"
        added = getattr(inner, "added_tokens_decoder", {})
        self.special_tokens: dict[int, str] = {key: token.content for key, token in added.items() if token.special}
        self.token_bytes = cache(self._token_bytes)  # logprobs ask very often
        self.decoder = cache(self._cached_decoder)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template or self.inner.chat_template)

    @property
    def chat_template_text(self) -> str:
        """Some models have one template for chat and another for tools. The second is meant."""
        own, given = self.inner.chat_template or "", self._chat_template
        if isinstance(own, dict):  # then a template may be given by its name
            return own.get(given, given) if given else own.get("tool_use") or own.get("default", "")
        return given or own

    def require_chat_template(self) -> None:
        if not self.has_chat_template:
            raise RequestError(self.template_note or NO_CHAT_TEMPLATE, "messages")

    def with_preset(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With the system prompt and the messages that a model of Ollama's starts every chat with."""
        return with_preset(self.modelfile, messages) if self.modelfile else messages

    def encode(self, text: str, add_special_tokens: bool = True, param: str = "prompt") -> list[int]:
        check_encodable(text, param)
        token_ids = self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A prompt that was formatted by hand may already start with the token that the tokenizer adds.
        bos = self.inner.bos_token_id
        doubled = add_special_tokens and token_ids[:2] == [bos, bos] and self.start_ids()
        return token_ids[1:] if doubled else token_ids

    def encode_infill(self, prefix: str, suffix: str, add_special_tokens: bool = True) -> list[int]:
        """Both are a file's text, so what spells a control token in them stays text."""
        if self.infill is None:
            raise RequestError(NO_INFILL, "suffix", "unsupported_parameter")
        # SentencePiece puts a space before a text. Models were trained with none before the suffix.
        lead = "" if self.is_byte_level else UNMERGED_CHARACTER
        suffix_ids = self._encode_code(lead + suffix, "suffix")[len(self.encode(lead, False)) :]
        start = self.start_ids() if add_special_tokens else []
        return start + self.infill.prompt(self._encode_code(prefix, "prompt"), suffix_ids)

    def start_ids(self) -> list[int]:
        """The BOS, if the tokenizer adds one."""
        return [token_id for token_id in self.inner.encode("")[:1] if token_id == self.inner.bos_token_id]

    def _encode_code(self, text: str, param: str) -> list[int]:
        check_encodable(text, param)
        escaper = self._code_escaper
        escaped = escaper.escape(text)
        return escaper.encode(escaped) if escaper.hides_tokens(escaped) else self.encode(text, False)

    @cached_property
    def _code_escaper(self) -> Escaper:
        marks = self.inner.convert_ids_to_tokens(sorted(self.infill.end_ids if self.infill else ()))
        return Escaper(self.inner, "\n".join(filter(None, marks)), None)  # Qwen's are not marked as special

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._decoder.decode(list(token_ids), skip_special_tokens=skip_special_tokens)

    def _cached_decoder(self, skip_special_tokens: bool, shown: frozenset[int]) -> Callable[[tuple[int, ...]], str]:
        """For streams, which ask after every token. A hit in its cache runs no Python."""
        skipping, keeping = partial(self.decode_showing, shown), partial(self.decode, skip_special_tokens=False)
        return _TokenTexts(skipping if skip_special_tokens else keeping).__getitem__

    def decode_showing(self, shown: Container[int], token_ids: Sequence[int]) -> str:
        """Skips the special tokens but these."""
        kept = [token_id for token_id in token_ids if token_id in shown or token_id not in self.special_tokens]
        return self.decode(kept, False)

    def _token_bytes(self, token_id: int) -> bytes:
        """Exact, also for a token that is only a part of a character."""
        text = self.decode([token_id], False)
        piece = self.inner.convert_ids_to_tokens(token_id) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if "\ufffd" in text and all(character in BYTE_OF_CHARACTER for character in piece):
            return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        # SentencePiece drops the space that starts a text.
        return (piece.replace("\u2581", " ") if piece.startswith("\u2581") else text).encode()

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """Only the template makes control tokens. What spells one in the messages or the options stays text."""
        escaped = [self.escaper.escape_message(message) for message in normalize_messages(messages)]
        text = self.render_chat(escaped, **self.escaper.escape(self.template_defaults | options))
        if not self.escaper.hides_tokens(text):
            return self.encode(unescape(text), add_special_tokens=False, param="messages")
        check_encodable(text, "messages")
        return self.escaper.encode(text)

    def render_chat(self, messages: Sequence[Message], **options: Any) -> str:
        """It escapes nothing."""
        self.require_chat_template()
        opens_turn = options.pop("add_generation_prompt", True) and not options.get("continue_final_message")
        text = self._template.render(normalize_messages(messages), add_generation_prompt=opens_turn, **options)
        return with_breaks_restored(text, (messages, options))

    @cached_property
    def escaper(self) -> Escaper:
        own = self.inner.chat_template
        texts = [self.chat_template_text, *(own.values() if isinstance(own, dict) else ())]
        return Escaper(self.inner, "\n".join(texts), reasoning_tags(self.chat_template_text))


def import_transformers() -> Any:
    """Gives AutoTokenizer. It takes seconds, so a caller may choose when to spend them."""
    from transformers import AutoTokenizer

    return AutoTokenizer


def load_tokenizer(source: Source, trust_remote_code: bool, chat_template: str | None = None) -> Tokenizer | None:
    """None for a checkpoint without tokenizer files."""
    inner = _load_from_gguf(source) if source.gguf_name else load_transformers_tokenizer(source, trust_remote_code)
    if inner is None:
        return None
    if source.modelfile and not chat_template:
        tokenizer = _with_chosen_template(inner, choose_template(source.modelfile, source.gguf))
    else:
        tokenizer = Tokenizer(inner, chat_template)
    tokenizer.infill = find_infill_tokens(partial(_id_of, inner), Vocabulary(source.gguf) if source.gguf_name else None)
    tokenizer.modelfile = source.modelfile
    return tokenizer


def _with_chosen_template(inner: Any, choice: TemplateChoice) -> Tokenizer:
    if isinstance(choice.template, GoTemplate):
        tokenizer = Tokenizer(inner, choice.template)
    else:
        inner.chat_template = None if choice.is_refusal else choice.template or inner.chat_template
        tokenizer = Tokenizer(inner)
    tokenizer.template_note = choice.note
    return tokenizer


def _id_of(inner: Any, token: str) -> int | None:
    token_id = inner.convert_tokens_to_ids(token)
    return None if token_id == inner.unk_token_id else token_id


def _load_from_gguf(source: Source) -> Any:
    from nybble.models.tokenization.gguf.build import build_tokenizer

    return build_tokenizer(source.gguf) if has_vocabulary(source.gguf) else None


def check_encodable(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text has half of a surrogate pair at character {error.start}.", param) from None
