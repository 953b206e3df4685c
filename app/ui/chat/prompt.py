"""What the model sees of a chat: the latest of it that fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nybble.app.api.chat import render_chat
from nybble.app.api.chat_utils import joined
from nybble.app.api.protocol import ChatBody
from nybble.app.chat.images import ImageFile
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import ReasoningTags
from nybble.app.chat.reasoning import reasoning_budget
from nybble.app.conversation import CHAT_SAMPLING, fit_turns, reasoning_parser
from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.served import ServedModel
from nybble.app.ui.chat.markdown import fenced
from nybble.app.ui.chat.records import ChatTurn, SavedChat
from nybble.models.tokenization.messages import Message

USUAL_TAGS = ReasoningTags("<think>", "</think>")  # some models reason although their template never says so


@dataclass(frozen=True)
class AnswerOptions:
    sampling: dict[str, Any]  # fields of SamplingParams
    model: str = ""  # a model or an adapter. Empty for the current model
    thinking: bool | None = None  # None leaves it to the model


class PreparedAnswer(NamedTuple):
    request: EngineRequest
    parser: OutputParser
    dropped: set[int]  # the indices of the exchanges for which there was no room


def prepare_answer(model: ServedModel, chat: SavedChat, options: AnswerOptions, cache_salt: str) -> PreparedAnswer:
    system = [{"role": "system", "content": chat.system}] if chat.system.strip() else []

    def body_of(turns: Sequence[Message]) -> ChatBody:
        messages = [*system, *_alternating(turns)]
        return ChatBody.model_validate({"messages": messages, "enable_thinking": options.thinking})

    kept = {index: exchange for index, exchange in enumerate(chat.exchanges) if not exchange.is_refused}
    candidates = set(kept)
    while True:
        indexed = [(index, turn) for index, exchange in kept.items() for turn in _turns_of(exchange)]
        turns = [turn for _, turn in indexed]
        prompt, start = fit_turns(lambda some: render_chat(model, body_of(some))[1], turns, model.context)
        if start == 0 or turns[start - 1]["role"] == "assistant":
            break
        del kept[indexed[start - 1][0]]  # a message that got no answer does not push out all that came before it

    sampling = options.sampling if model.info.sampling_defaults else CHAT_SAMPLING | options.sampling
    request = model.prepare(prompt, sampling, cache_salt)
    if options.thinking is False and model.chat_format.reasoning:  # not every template has a switch
        expected = render_chat(model, body_of(turns[start:]))[2]
        request = replace(request, budget=reasoning_budget(0, expected, model.tokenizer))
    chat_format = replace(model.chat_format, reasoning=model.chat_format.reasoning or USUAL_TAGS)
    parser, shown = reasoning_parser(model.tokenizer, chat_format, prompt)
    seen = {index for index, _ in indexed[start:]}
    return PreparedAnswer(replace(request, shown_token_ids=shown), parser, candidates - seen)


def _turns_of(exchange: ChatTurn) -> list[Message]:
    images = [{"type": "image", "image": ImageFile(image.data, "An image")} for image in exchange.images]
    files = [f"{file.name}:\n{fenced(file.text)}" for file in exchange.files]
    said = {"role": "user", "content": joined(filter(None, [images, *files, exchange.message]), "\n\n")}
    return [said, {"role": "assistant", "content": exchange.answer}] if exchange.answer else [said]


def _alternating(turns: Sequence[Message]) -> list[Message]:
    """Many templates insist on that."""
    merged: list[Message] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"]:
            turn = {**turn, "content": joined([merged.pop()["content"], turn["content"]], "\n\n")}
        merged.append(turn)
    return merged
