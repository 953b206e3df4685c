"""A chat as the messages of Gradio's chat box."""

from typing import Any

from nybble.app.conversation import dropped_note
from nybble.app.ui.chat.markdown import inert
from nybble.app.ui.chat.store import AnswerStats, ChatTurn, SavedChat
from nybble.app.ui.formatting import format_duration
from nybble.app.ui.markup import tag

Message = dict[str, Any]
# Gradio copies a bubble whole. web_ui.js keeps what lies between this and the figures.
ANSWER_MARK = "<!--answer-->\n\n"


def messages_of(chat: SavedChat, with_last_answer: bool = True) -> list[Message]:
    messages = []
    for exchange in chat.exchanges:
        messages.append(_message("user", _previews(exchange) + inert(exchange.message)))
        if with_last_answer or exchange is not chat.exchanges[-1]:
            messages += answer_messages(exchange)
    return messages


def exchange_at(chat: SavedChat, message_index: object) -> int | None:
    """The exchange that begins with this message of `messages_of`."""
    start = 0
    for number, exchange in enumerate(chat.exchanges):
        if start == message_index:
            return number
        start += 3 + bool(exchange.reasoning)  # the message, any reasoning, the answer and its footer
    return None


def answer_messages(exchange: ChatTurn, waiting_for: str | None = None) -> list[Message]:
    """`waiting_for` is given while the answer is being written, and shows until its first token."""
    messages = []
    if exchange.reasoning:
        is_thinking = waiting_for is not None and not exchange.answer
        spent_s = exchange.figures and exchange.figures.reasoning_s
        title = f"Thought for {format_duration(spent_s)}" if spent_s else "Thought"
        folded = {"title": "Thinking…", "status": "pending"} if is_thinking else {"title": title, "status": "done"}
        messages.append(_message("assistant", inert(exchange.reasoning)) | {"metadata": folded})
    answer = _message("assistant", ANSWER_MARK + inert(exchange.answer))
    return [*messages, answer, _message("assistant", _footer(exchange, waiting_for))]


def _previews(exchange: ChatTurn) -> str:
    """web_ui.js leaves them out of what is copied or edited."""
    images = [tag("img", src=image.preview, alt=f"Image {number}") for number, image in enumerate(exchange.images, 1)]
    return f"{tag('div.ny-images', images)}\n\n" if images else ""


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}  # a bare string would lose its indentation


def _footer(exchange: ChatTurn, waiting_for: str | None) -> str:
    measured = exchange.figures
    lines = []
    if measured and measured.num_dropped_messages:
        lines.append(tag("div.ny-warn", dropped_note(measured.num_dropped_messages)))
    if ending := _ending(exchange, is_live=waiting_for is not None):
        lines.append(tag("div.ny-bad" if exchange.error else "div.ny-warn", ending))
    if measured and measured.first_token_s is not None:
        lines.append(tag("div", " · ".join(_figures(measured, measured.first_token_s))))
    elif waiting_for:
        lines.append(tag("div.ny-waiting", waiting_for))
    return " ".join(tag("div.ny-footer", lines).split())  # after a blank line it would be read as Markdown


def _ending(exchange: ChatTurn, is_live: bool) -> str | None:
    if exchange.ending == "length" and (measured := exchange.figures):
        is_full = measured.num_prompt_tokens + measured.num_tokens >= measured.context
        return "Cut short: the context is full." if is_full else "Cut short by the setting Longest answer."
    if exchange.ending is None and not is_live:
        return "This answer was not finished."
    return "Stopped." if exchange.ending == "stopped" else exchange.error


def _figures(measured: AnswerStats, first_token_s: float) -> list[str]:
    speed = measured.tokens_per_s
    decimals = 1 if speed and speed < 100 else 0
    used = measured.num_prompt_tokens + measured.num_tokens
    return [
        *([f"{speed:,.{decimals}f} tokens/s"] if speed else []),
        f"first token in {format_duration(first_token_s)}",
        f"{measured.num_cached_tokens:,} of {measured.num_prompt_tokens:,} prompt tokens cached",
        f"context {used:,} of {measured.context:,}",
        measured.model,
    ]
