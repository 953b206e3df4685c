"""A chat as the messages of Gradio's chat box, and the list of chats."""

import re
from collections.abc import Sequence
from typing import Any

from nybble.app.ui.chat.markdown import MATHS_MARK, inert
from nybble.app.ui.chat.records import ChatTurn, SavedChat
from nybble.app.ui.chat.store import ListedChat
from nybble.app.ui.formatting import format_duration
from nybble.app.ui.markup import Html, tag
from nybble.display import format_count

Message = dict[str, Any]
# Gradio copies a bubble whole. web_ui.js keeps what lies between this and the figures.
ANSWER_MARK = "<!--answer-->\n\n"
# Within HTML, Gradio would still take a blank line for its end, and look for formulas and diagrams.
MEANINGFUL = re.compile(f"[\r\n`{MATHS_MARK}]")
MAX_SHOWN_CHARACTERS = 5000  # of a file
OUTGROWN = "The chat has outgrown the context. Each message that the model no longer sees is marked."


def chat_list(chats: Sequence[ListedChat], open_id: str, query: str) -> Html:
    def item(chat: ListedChat) -> Html:
        number = tag("span.ny-dim", f" ({chat.number})") if chat.number > 1 else None
        excerpt = tag("span.ny-dim.ny-excerpt", chat.excerpt) if chat.excerpt else None
        state = {"data_action": "open", "data_name": chat.id, "aria_current": "true" if chat.id == open_id else None}
        return tag("li", tag("button", tag("span.ny-chat-title", chat.title), number, excerpt, type="button", **state))

    if not chats:
        return tag("p.ny-dim", "No chat has these words." if query.strip() else "Your chats will be listed here.")
    return tag("nav", tag("ul", map(item, chats)), aria_label="Chats")


def messages_of(chat: SavedChat, with_last_answer: bool = True) -> list[Message]:
    messages = []
    for exchange in chat.exchanges:
        messages.append(_message("user", _said(exchange)))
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


def unseen_note(exchange: ChatTurn) -> str | None:
    if not exchange.is_unseen:
        return None
    what = "this message or its answer" if exchange.answer else "this message"
    return f"The model does not see {what}."


def notes_on(exchange: ChatTurn, is_live: bool) -> list[str]:
    """Whatever is amiss with an answer."""
    has_outgrown = exchange.figures and exchange.figures.num_dropped_messages
    return [*filter(None, [OUTGROWN if has_outgrown else None, _ending(exchange, is_live)])]


def figures_line(exchange: ChatTurn) -> str | None:
    measured = exchange.figures
    if not measured or measured.first_token_s is None:
        return None
    speed = measured.tokens_per_s
    decimals = 1 if speed and speed < 100 else 0
    figures = [
        *([f"{speed:,.{decimals}f} tokens/s"] if speed else []),
        f"first token in {format_duration(measured.first_token_s)}",
        f"{measured.num_cached_tokens:,} of {measured.num_prompt_tokens:,} prompt tokens cached",
        f"context {measured.num_prompt_tokens + measured.num_tokens:,} of {measured.context:,}",
        measured.model,
    ]
    return " · ".join(figures)


def _said(exchange: ChatTurn) -> str:
    """As typed, and not as Markdown. web_ui.js takes the typed text out of it, to copy or to edit."""
    images = [tag("img", src=image.preview, alt=f"Image {number}") for number, image in enumerate(exchange.images, 1)]
    files = [
        tag("details.ny-file", tag("summary", file.name, " ", _length(file.text)), tag("div", _start_of(file.text)))
        for file in exchange.files
    ]
    note = unseen_note(exchange)
    parts = [images and tag("div.ny-images", images), files, tag("div.ny-typed", exchange.message)]
    said = tag("div.ny-said", parts, note and tag("div.ny-unseen", note))
    return MEANINGFUL.sub(lambda found: f"&#{ord(found[0])};", said)


def _length(text: str) -> Html:
    return tag("span.ny-dim", format_count(len(text.splitlines()), "line"))


def _start_of(text: str) -> str:
    return text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}\n… and more."


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}  # a bare string would lose its indentation


def _footer(exchange: ChatTurn, waiting_for: str | None) -> str:
    notes = notes_on(exchange, is_live=waiting_for is not None)
    lines = [tag("div.ny-bad" if note == exchange.error else "div.ny-warn", note) for note in notes]
    if figures := figures_line(exchange):
        lines.append(tag("div", figures))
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
