"""What the server knows of a model: enough to build requests that its engine will take."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from nybble.app.chat.chat_format import ChatFormat, detect_chat_format
from nybble.app.chat.image_prompts import ImagePrompts
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.pooling import PoolingInputs
from nybble.app.hosting.requests import EngineRequest, prepare_requests
from nybble.app.hosting.worker import Ready
from nybble.engine.lora_request import LoRARequest
from nybble.engine.model_files import open_model, open_tokenizer
from nybble.errors import RequestError
from nybble.models.cancellation import check_cancelled
from nybble.models.tokenization.infill import NO_INFILL
from nybble.models.tokenization.pairs import CHARACTERS_PER_TOKEN, SEAM_TOKENS
from nybble.models.tokenization.tokenizer import NO_TOKENIZER, Tokenizer

PIECE_CHARACTERS = 2**14
MAX_POOLED_TOKENS = 2**22  # in one request


def tokenizer_of(entry: ModelEntry) -> Tokenizer | None:
    return open_tokenizer(entry.source, open_model(entry.source, entry.options), entry.options, entry.chat_template)


class ServedModel:
    """It outlives its engine, so tokenizing needs no loaded weights."""

    lora_request: LoRARequest | None = None

    def __init__(self, entry: ModelEntry, ready: Ready, tokenizer: Tokenizer | None) -> None:
        self.entry, self.name, self._tokenizer = entry, entry.name, tokenizer
        self.info, self.control_tokens, self.families = ready.info, ready.control_tokens, ready.families
        self.context, self._context_note = ready.info.limits.max_model_len, ready.info.limits.context_note
        self.has_tokenizer = tokenizer is not None
        self.can_chat = self.info.generates and tokenizer is not None and tokenizer.has_chat_template
        self.can_see, self.image_prompts = ready.info.vision is not None, ImagePrompts(ready.info)
        self.can_infill = tokenizer is not None and tokenizer.infill is not None
        self.chat_format = (
            detect_chat_format(self.tokenizer, self.info.end_token_ids) if self.can_chat else ChatFormat()
        )
        special = tokenizer.special_tokens if tokenizer else {}
        self.markup_token_ids = self.chat_format.markup_token_ids(special)

    def as_called(self, name: str | None) -> "ServedModel":
        """With the adapter that has this name, if one has."""
        if (adapter := self.entry.adapter_called(name)) is None:
            return self
        adapted = copy.copy(self)
        adapted.name, adapted.lora_request = adapter.lora_name, adapter
        return adapted

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(NO_TOKENIZER, "prompt")
        return self._tokenizer

    @cached_property
    def pooling(self) -> PoolingInputs:
        """Raises RequestError for a model that writes text."""
        return PoolingInputs(self.info, self._tokenizer, bool(self.entry.chat_template), MAX_POOLED_TOKENS)

    def encode(self, text: str, add_special_tokens: bool, max_tokens: int | None = None) -> list[int]:
        self._refuse_far_too_long(text, max_tokens)
        return self.tokenizer.encode(text, add_special_tokens)

    def encode_infill(
        self, prefix: str | list[int], suffix: str, add_special_tokens: bool = True, max_tokens: int | None = None
    ) -> list[int]:
        if not self.can_infill:
            raise RequestError(NO_INFILL, "suffix", "unsupported_parameter")
        if not isinstance(prefix, str):
            raise RequestError("With a suffix, prompt must be text and not token ids.", "suffix")
        self._refuse_far_too_long(prefix + suffix, max_tokens)
        return self.tokenizer.encode_infill(prefix, suffix, add_special_tokens)

    def _refuse_far_too_long(self, text: str, max_tokens: int | None) -> None:
        """A text far beyond `max_tokens`, by default the context, is refused by its start: all would take seconds."""
        limit = max_tokens or self.context
        if len(text) > CHARACTERS_PER_TOKEN * limit:  # such as a run of dashes: one word, and slow to split
            limit = self.context
        if len(text) > max(CHARACTERS_PER_TOKEN * limit // 2, PIECE_CHARACTERS) and self._has_more_tokens(text, limit):
            raise RequestError(
                f"This model's maximum context length is {self.context} tokens, and the prompt has more than "
                f"{limit}, in {len(text):,} characters. Shorten it. {self._context_note}".strip(),
                "prompt",
                "context_length_exceeded",
            )

    def _has_more_tokens(self, text: str, max_tokens: int) -> bool:
        num_tokens = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            check_cancelled()
            num_tokens += len(self.tokenizer.encode(text[start : start + PIECE_CHARACTERS], False)) - SEAM_TOKENS
            if num_tokens > max_tokens:
                return True
        return False

    def prepare(self, prompt: list[int], settings: dict[str, Any], cache_salt: str | None = None) -> EngineRequest:
        """`settings` are fields of SamplingParams, and the model's defaults fill the gaps. Raises RequestError."""
        return self.prepare_many([prompt], settings, cache_salt)[0]

    def with_infill_stops(self, settings: dict[str, Any]) -> dict[str, Any]:
        infill = self.tokenizer.infill if self.can_infill and not settings.get("ignore_eos") else None
        ends = [token_id for token_id in infill.end_ids if token_id < self.info.limits.vocab_size] if infill else []
        return settings | {"stop_token_ids": [*(settings.get("stop_token_ids") or ()), *ends]}

    def prepare_many(
        self, prompts: Iterable[list[int]], settings: dict[str, Any], cache_salt: str | None
    ) -> list[EngineRequest]:
        requests = prepare_requests(self.info, prompts, self.info.sampling_params(**settings), cache_salt)
        return (
            [replace(request, lora_request=self.lora_request) for request in requests]
            if self.lora_request
            else requests
        )
