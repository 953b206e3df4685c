"""Everyone's chats: what can be done to one, and the answers that are being written."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from nybble.app.api.chat import render_chat
from nybble.app.api.protocol import ChatBody
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import ReasoningTags
from nybble.app.conversation import CHAT_SAMPLING, fit_conversation, fit_turns, reasoning_parser
from nybble.app.hosting.library import short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.served import ServedModel
from nybble.app.ui.background import Background
from nybble.app.ui.chat.store import AnswerStats, ChatImage, ChatStore, ChatTurn, SavedChat
from nybble.app.ui.stored import StoredFileError
from nybble.engine.outputs import Update
from nybble.errors import RequestError
from nybble.models.tokenization.messages import Message

MAX_CHARACTERS = 10**6  # a quarter of a million tokens, and still quick to tokenize and to draw
MAX_IMAGE_BYTES = 128 * 2**20  # in a chat. Each answer reads them all
USUAL_TAGS = ReasoningTags("<think>", "</think>")  # some models reason although their template never says so


def check_message(message: str, system: str, images: list[ChatImage]) -> None:
    if not (message.strip() or images):
        raise RequestError("Type a message first.")
    if len(message) + len(system) > MAX_CHARACTERS:
        raise RequestError(f"The message and the system prompt may have {MAX_CHARACTERS:,} characters together.")


class PendingAnswer:
    """It is saved however it ends."""

    def __init__(
        self, room: "ChatRoom", owner: str, tab: str | None, chat: SavedChat, settings: dict[str, Any]
    ) -> None:
        self.chat, self.tab = chat, tab
        self._room, self._owner = room, owner
        self.is_watched = True  # until its tab goes on to something else
        self.unsaved_because: str | None = None
        self.is_listed = asyncio.Event()
        self.writing = Background(_write_answer(room.manager, chat, settings, owner))
        self.whole = Background(self._keep())

    async def _keep(self) -> None:
        exchange = self.chat.exchanges[-1]
        try:
            await self._save()
            self.is_listed.set()
            await self.writing.wait()
            exchange.error = self.writing.failure
            exchange.ending = exchange.ending or ("failed" if exchange.error else "stopped")
            await self._save()
        finally:
            self.is_listed.set()
            key = self._owner, self.chat.id
            if self._room.answers.get(key) is self:
                del self._room.answers[key]

    async def _save(self) -> None:
        try:
            await asyncio.to_thread(self._room.store.save, self._owner, self.chat.model_copy(deep=True))
            self.unsaved_because = None
        except StoredFileError as error:
            self.unsaved_because = str(error)

    async def stop(self) -> None:
        await self.writing.stop()
        await self.whole.wait()


class ChatRoom:
    def __init__(self, manager: ModelManager, store: ChatStore) -> None:
        self.manager, self.store = manager, store
        self.answers: dict[tuple[str, str], PendingAnswer] = {}

    async def open(self, owner: str, chat_id: str) -> SavedChat:
        """A new one, where the owner has none with this id."""
        if answer := self.answers.get((owner, chat_id)):
            return answer.chat
        return await asyncio.to_thread(self.store.open, owner, chat_id) or SavedChat()

    async def with_images(self, owner: str, chat_id: str) -> SavedChat:
        """A copy that has its images' data."""
        chat = (await self.open(owner, chat_id)).model_copy(deep=True)
        if chat.images:
            await asyncio.to_thread(self.store.read_images, owner, chat)
        return chat

    async def titles(self, owner: str) -> dict[str, str]:
        return await asyncio.to_thread(self.store.titles, owner)

    async def stop(self, owner: str, chat_id: str) -> None:
        if answer := self.answers.get((owner, chat_id)):
            await answer.stop()

    async def stop_in_tab(self, owner: str, tab: str | None, is_left: bool = False) -> bool:
        """Whether it had an answer under way. Those that the browser's other tabs watch go on."""
        own = [answer for key, answer in self.answers.items() if (key[0], answer.tab) == (owner, tab)]
        for answer in own:
            answer.is_watched &= not is_left
            await answer.stop()
        return bool(own)

    async def delete(self, owner: str, chat_id: str) -> None:
        await self.stop(owner, chat_id)
        await asyncio.to_thread(self.store.delete, owner, chat_id)

    async def settled(self, owner: str, chat_id: str) -> SavedChat:
        """With no answer under way, and so ready for `ask`."""
        await self.stop(owner, chat_id)
        return await self.with_images(owner, chat_id)

    def ask(
        self,
        owner: str,
        tab: str | None,
        chat: SavedChat,
        turn: ChatTurn,
        settings: dict[str, Any],
        instead_of: int | None,
    ) -> PendingAnswer:
        """A message instead of an earlier one than the last starts a new chat, so that what followed is kept."""
        if (owner, chat.id) in self.answers:
            raise RequestError("This chat is being answered in another tab. Stop that answer first.")
        kept = chat.exchanges[:instead_of]
        if sum(len(image.data) for exchange in [*kept, turn] for image in exchange.images) > MAX_IMAGE_BYTES:
            raise RequestError(f"A chat's images may take {MAX_IMAGE_BYTES >> 20} MiB. Start a new chat.")
        chat = SavedChat(system=chat.system) if len(kept) < len(chat.exchanges) - 1 else chat
        chat.exchanges = [*kept, turn]
        answer = self.answers[owner, chat.id] = PendingAnswer(self, owner, tab, chat, settings)
        return answer


async def _write_answer(manager: ModelManager, chat: SavedChat, settings: dict[str, Any], cache_salt: str) -> None:
    """Fills the last exchange in as tokens come. The salt keeps cache hits from telling what others have sent."""
    exchange = chat.exchanges[-1]
    manager.admit()
    async with manager.use() as model:
        start_s = time.monotonic()
        request, parser, stats = await asyncio.to_thread(_prepare, model, chat, settings, cache_salt)
        exchange.figures = stats
        try:
            await _receive(manager.generate(model, [request]), parser, exchange, stats, start_s)
        finally:
            if exchange.ending is None:  # the parser holds back what might begin a marker
                _add(exchange, parser, "", "stop")


def _prepare(
    model: ServedModel, chat: SavedChat, settings: dict[str, Any], salt: str
) -> tuple[EngineRequest, OutputParser, AnswerStats]:
    chat_format = replace(model.chat_format, reasoning=model.chat_format.reasoning or USUAL_TAGS)
    turns = chat.turns()
    if any(isinstance(turn["content"], list) for turn in turns):
        prompt, num_dropped = fit_turns(partial(_prompt_with_images, model, chat.system), turns, model.context)
    else:
        prompt, num_dropped = fit_conversation(
            model.tokenizer, chat.system, turns, model.context, chat_format.takes_system
        )
    request = model.prepare(prompt, settings if model.info.sampling_defaults else CHAT_SAMPLING | settings, salt)
    parser, shown = reasoning_parser(model.tokenizer, chat_format, prompt)
    stats = AnswerStats(
        model=short_name(model.name),
        context=model.context,
        num_prompt_tokens=len(prompt),
        num_dropped_messages=num_dropped,
    )
    return replace(request, shown_token_ids=shown), parser, stats


def _prompt_with_images(model: ServedModel, system: str, turns: Sequence[Message]) -> list[int]:
    head = [{"role": "system", "content": system}] if system.strip() else []
    return render_chat(model, ChatBody.model_validate({"messages": [*head, *turns]}))[1]


async def _receive(
    news: AsyncGenerator[list[tuple[int, Update]], None],
    parser: OutputParser,
    exchange: ChatTurn,
    stats: AnswerStats,
    start_s: float,
) -> None:
    num_first = 0
    async with aclosing(news):
        async for updates in news:
            elapsed_s = time.monotonic() - start_s
            last = updates[-1][1]
            stats.num_tokens += sum(len(update.choices) for _, update in updates)
            stats.num_cached_tokens = last.num_cached_tokens
            if stats.first_token_s is None:
                stats.first_token_s = elapsed_s
                num_first = stats.num_tokens
            else:
                stats.tokens_per_s = (stats.num_tokens - num_first) / (elapsed_s - stats.first_token_s)
            if not exchange.answer:
                stats.reasoning_s = elapsed_s - stats.first_token_s
            _add(exchange, parser, "".join(update.text for _, update in updates), last.finish_reason)
            if last.finish_reason:
                exchange.ending = "length" if last.finish_reason == "length" else "complete"


def _add(exchange: ChatTurn, parser: OutputParser, text: str, finish_reason: str | None) -> None:
    for part in parser.feed(text, finish_reason):
        if part.kind == "reasoning":
            exchange.reasoning += part.text
        else:
            exchange.answer += part.text
