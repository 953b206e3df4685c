"""Text to tokens and back, and the chat template."""

import json
import re
import tempfile
from collections.abc import Container, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nybble.errors import CheckpointError, RequestError
from nybble.models.messages import Message, plain_message
from nybble.quant.checkpoint.source import Source

SETTINGS_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
OLD_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
NO_TOKENIZER = "This model has no tokenizer files, so it takes only token ids."

# Byte-level vocabularies write a visible byte as itself, and the others as the characters from 256 on.
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in VISIBLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(VISIBLE_BYTES)))
}


class Tokenizer:
    def __init__(self, inner: Any, chat_template: str | None = None) -> None:
        self.inner, self._chat_template = inner, chat_template
        # The Rust tokenizer itself is several times quicker, and never tidies spaces.
        self._decoder = getattr(inner, "backend_tokenizer", inner)
        self.is_byte_level = type(getattr(self._decoder, "decoder", None)).__name__ == "ByteLevel"
        added = getattr(inner, "added_tokens_decoder", {})
        self.special_tokens: dict[int, str] = {key: each.content for key, each in added.items() if each.special}
        self._token_bytes: dict[int, bytes] = {}
        self._lone_texts: dict[tuple[int, bool], str] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template or self.inner.chat_template)

    @property
    def chat_template_text(self) -> str:
        """Some models have one template for chat and another for tools. The second is meant."""
        template = self._chat_template or self.inner.chat_template or ""
        return template.get("tool_use") or template.get("default", "") if isinstance(template, dict) else template

    def require_chat_template(self) -> None:
        if not self.has_chat_template:
            raise RequestError(
                "This model has no chat template, so it cannot chat. Use an instruction-tuned model, give a template "
                "with --chat-template, or send plain text as a completion.",
                "messages",
            )

    def encode(self, text: str, add_special_tokens: bool = True, param: str = "prompt") -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text has half of a surrogate pair at character {error.start}.", param) from None
        token_ids = self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A prompt that was formatted by hand may already start with the token that the tokenizer adds.
        bos = self.inner.bos_token_id
        doubled = add_special_tokens and token_ids[:2] == [bos, bos] and self.inner.encode("")[:1] == [bos]
        return token_ids[1:] if doubled else token_ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if len(token_ids) != 1:
            return self._decoder.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        if (key := (token_ids[0], skip_special_tokens)) not in self._lone_texts:  # a stream asks after every token
            self._lone_texts[key] = self._decoder.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return self._lone_texts[key]

    def decode_showing(self, shown: Container[int], token_ids: Sequence[int]) -> str:
        """Skips the special tokens but these."""
        return self.decode([each for each in token_ids if each in shown or each not in self.special_tokens], False)

    def token_bytes(self, token_id: int) -> bytes:
        """Exact, also for a token that is only a part of a character. Remembered: logprobs ask very often."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._find_bytes(token_id)
        return self._token_bytes[token_id]

    def _find_bytes(self, token_id: int) -> bytes:
        text, piece = self.decode([token_id], False), self.inner.convert_ids_to_tokens(token_id) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if "\ufffd" in text and all(each in BYTE_OF_CHARACTER for each in piece):
            return bytes(BYTE_OF_CHARACTER[each] for each in piece)
        # SentencePiece drops the space that starts a text.
        return (piece.replace("\u2581", " ") if piece.startswith("\u2581") else text).encode()

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The template writes every special token itself."""
        return self.encode(self.render_chat(messages, **options), add_special_tokens=False, param="messages")

    def render_chat(self, messages: Sequence[Message], **options: Any) -> str:
        """transformers runs the template in Jinja's sandbox."""
        if not options.get("chat_template"):
            self.require_chat_template()
            options["chat_template"] = self._chat_template
        if isinstance(messages, str | Mapping) or not messages:
            raise RequestError("messages must be a list with at least one message.", "messages")
        conversation = [plain_message(message) for message in messages]
        opens_turn = options.pop("add_generation_prompt", True) and not options.get("continue_final_message")
        try:
            return self.inner.apply_chat_template(
                conversation, add_generation_prompt=opens_turn, tokenize=False, **options
            )
        except Exception as error:  # a template may raise anything
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None


def import_transformers() -> Any:
    """Gives AutoTokenizer. It takes seconds, so a caller may choose when to spend them."""
    from transformers import AutoTokenizer

    return AutoTokenizer


def load_tokenizer(source: Source, trust_remote_code: bool, chat_template: str | None = None) -> Tokenizer | None:
    """None for a checkpoint without tokenizer files."""
    settings = source.read_json("tokenizer_config.json") or {}
    for key in ("model_max_length", "max_len"):  # nybble needs neither, and text there would fail every prompt
        if not isinstance(settings.get(key), int | float):
            settings.pop(key, None)
    code_files = _code_files(settings)
    vocabulary = ["tokenizer.json"] if source.has("tokenizer.json") else [*filter(source.has, OLD_VOCABULARY_FILES)]
    if code_files and not vocabulary and not trust_remote_code:
        raise _needs_remote_code(source, code_files)
    if not vocabulary and not code_files:
        return None
    if trust_remote_code and code_files:
        vocabulary += [*code_files, *(each for each in source.listing() if each.endswith((".py", ".tiktoken", ".txt")))]
    auto = import_transformers()
    # transformers gets clean copies: it would stumble on a byte-order mark, and might go to the network.
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(source.has, {*SETTINGS_FILES, "chat_template.jinja", *vocabulary}):
            copy = Path(folder, name)
            if name == "config.json":
                model_type = str((source.read_json(name) or {}).get("model_type", "")).lower()
                copy.write_text(json.dumps({"model_type": model_type} if model_type else {}))
            elif name == "tokenizer_config.json":
                copy.write_text(json.dumps(settings))
            elif name in SETTINGS_FILES:
                copy.write_text(json.dumps(source.read_json(name)))
            elif name.endswith(".model"):
                copy.write_bytes(data := source.path(name).read_bytes())
                source.refuse_pointer(name, data)
            else:
                copy.write_text(source.read_text(name), encoding="utf-8")
        try:
            return Tokenizer(auto.from_pretrained(folder, trust_remote_code=trust_remote_code), chat_template)
        except Exception as error:
            if code_files and not trust_remote_code:
                raise _needs_remote_code(source, code_files) from None
            if "tokenizer.model" in vocabulary and not find_spec("sentencepiece"):
                raise CheckpointError(
                    f"{source.name} has tokenizer.model and no tokenizer.json. "
                    "To read it, run `pip install sentencepiece protobuf`."
                ) from None
            reason = " ".join(str(error).replace(folder, source.name).split())
            raise CheckpointError(
                f"The tokenizer of {source.name} ({', '.join(vocabulary)}) does not load: {reason} Download it again."
            ) from None


def _code_files(settings: Mapping[str, Any]) -> list[str]:
    classes = settings.get("auto_map") or []
    classes = classes.get("AutoTokenizer") or [] if isinstance(classes, dict) else classes
    return [Path(each.rpartition("--")[2].partition(".")[0] + ".py").name for each in classes if isinstance(each, str)]


def _needs_remote_code(source: Source, code_files: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer of {source.name} is Python code ({', '.join(code_files)}). "
        "Read it, and pass --trust-remote-code to let it run."
    )
