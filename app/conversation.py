"""What the web UI and the terminal do for a chat, and the API never does: choose its sampling, and cut it to fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from nybble.app.chat.chat_format import ChatFormat
from nybble.app.chat.image_prompts import TOO_LONG
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import Expected
from nybble.app.chat.reasoning import reasoning_of
from nybble.engine.limits import EngineInfo
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import RequestError
from nybble.models.tokenization.messages import Message
from nybble.models.tokenization.tokenizer import Tokenizer

PROMPT_END_TOKENS = 16  # enough to show whether the template has opened the reasoning
ANSWER_SHARE = 8  # old turns go until this fraction of the context is left for the answer
# For a model that gives no sampling defaults. The API's 1.0 makes a small model ramble.
CHAT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}


def chat_params(info: EngineInfo, **settings: Any) -> SamplingParams:
    return info.sampling_params(**settings if info.sampling_defaults else CHAT_SAMPLING | settings)


def fit_conversation(
    tokenizer: Tokenizer, system: str, turns: Sequence[Message], max_model_len: int, takes_system: bool = True
) -> tuple[list[int], int]:
    """For a template that takes no system message, its text leads the first message that stays."""

    def encode(kept: Sequence[Message]) -> list[int]:
        head = [{"role": "system", "content": system}] if system.strip() else []
        messages = tokenizer.with_preset([*head, *map(dict, kept)])
        if messages[0]["role"] == "system" and not takes_system:
            instruction, first, *others = messages
            messages = [first | {"content": f"{instruction['content']}\n\n{first['content']}"}, *others]
        return tokenizer.encode_chat(messages)

    return fit_turns(encode, turns, max_model_len)


def fit_turns(
    encode: Callable[[Sequence[Message]], list[int]], turns: Sequence[Message], max_model_len: int
) -> tuple[list[int], int]:
    """The prompt, and how many of the oldest messages it leaves out. The last message always stays."""

    @cache
    def prompt_from(start: int) -> list[int]:
        return encode(turns[start:])

    def fits(start: int) -> bool:
        try:
            return len(prompt_from(start)) < max_model_len - max_model_len // ANSWER_SHARE
        except RequestError as error:
            if error.code != TOO_LONG:
                raise
            return False

    starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    start = starts[0 if fits(starts[0]) else bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    return prompt_from(start), start


def reasoning_parser(
    tokenizer: Tokenizer, chat_format: ChatFormat, prompt: list[int]
) -> tuple[OutputParser, frozenset[int]]:
    """It tells reasoning from the answer, and needs to be shown these special tokens."""
    prompt_end = tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
    tags, is_open = reasoning_of(chat_format, prompt_end)
    shown = frozenset(token_id for token_id, text in tokenizer.special_tokens.items() if text in (tags or ()))
    return OutputParser(Expected(reasoning=tags, starts_in_reasoning=is_open)), shown


def dropped_note(num_dropped: int) -> str:
    return f"The chat has outgrown the context, so the model no longer sees its first {num_dropped} messages."
