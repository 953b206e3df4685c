"""Chats as files to take away. They say all that the screen does."""

import json
import re
from collections.abc import Sequence

from nybble.app.ui.chat.markdown import escaped, fenced, portable
from nybble.app.ui.chat.records import CHAT_VERSION, ChatTurn, SavedChat
from nybble.app.ui.chat.view import figures_line, notes_on, unseen_note


def file_name(chat: SavedChat) -> str:
    stem = "-".join(re.findall(r"\w+", chat.title.lower())) or "chat"
    return f"{stem}.md"


def as_markdown(chat: SavedChat) -> str:
    parts = [f"# {escaped(chat.title)}", *(["## System", fenced(chat.system)] if chat.system else [])]
    for exchange in chat.exchanges:
        parts += ["## You", *_said(exchange), *_answered(exchange)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_json(chats: Sequence[SavedChat]) -> str:
    records = [{"id": chat.id, **chat.record()} for chat in chats]
    for chat, record in zip(chats, records, strict=True):
        for exchange, written in zip(chat.exchanges, record["exchanges"], strict=True):
            written["images"] = [image.url for image in exchange.images]
    return json.dumps({"version": CHAT_VERSION, "chats": records}, indent=1)


def _said(exchange: ChatTurn) -> list[str]:
    images = [f"![Image]({image.url})" for image in exchange.images]
    files = [f"{escaped(file.name)}:\n\n{fenced(file.text)}" for file in exchange.files]
    return [*images, *files, exchange.message and fenced(exchange.message), _remark(unseen_note(exchange))]


def _answered(exchange: ChatTurn) -> list[str]:
    heading = f"## {escaped(exchange.figures.model) if exchange.figures else 'Model'}"
    reasoning = "\n".join(f"> {line}" for line in portable(exchange.reasoning).splitlines())
    remarks = map(_remark, [*notes_on(exchange, is_live=False), figures_line(exchange)])
    return [heading, reasoning, portable(exchange.answer), *remarks]


def _remark(text: str | None) -> str:
    return f"*{escaped(text)}*" if text else ""
