"""Everyone's chats: what can be done to one, and the answers that are being written."""

import asyncio
from contextlib import suppress

from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.background import Background
from nybble.app.ui.chat.answer import write_answer
from nybble.app.ui.chat.picker import Picker
from nybble.app.ui.chat.prompt import AnswerOptions
from nybble.app.ui.chat.records import ChatTurn, SavedChat
from nybble.app.ui.chat.store import ChatStore, ListedChat
from nybble.app.ui.stored import StoredFileError
from nybble.errors import RequestError

MAX_CHARACTERS = 10**6  # a quarter of a million tokens, and still quick to tokenize and to draw
MAX_IMAGE_BYTES = 128 * 2**20  # in a chat. Each answer reads them all
NEWS_S = 0.1  # between two looks at an answer. The browser often shares its cores with the engine


def check_message(turn: ChatTurn, system: str) -> None:
    if not (turn.message.strip() or turn.images or turn.files):
        raise RequestError("Type a message first.")
    if len(turn.message) + sum(len(file.text) for file in turn.files) + len(system) > MAX_CHARACTERS:
        raise RequestError(
            f"The message, its files and the system prompt may have {MAX_CHARACTERS:,} characters together."
        )


class PendingAnswer:
    """It is saved however it ends. `saved` and `shown` are copies of what is on disk, so a crash loses none of them."""

    def __init__(
        self,
        room: "ChatRoom",
        owner: str,
        tab: str | None,
        chat: SavedChat,
        options: AnswerOptions,
        replaces: SavedChat | None,
    ) -> None:
        """`replaces` is the chat before an edit or a retry. It comes back if that is refused."""
        self.chat, self.tab = chat, tab
        self._room, self._owner, self._replaces = room, owner, replaces
        self.saved, self.shown = chat, chat.exchanges[-1]
        self.is_watched = True  # until its tab goes on to something else
        self.unsaved_because: str | None = None
        self.refusal: str | None = None  # why `replaces` has come back
        self._has_news = asyncio.Event()
        self._writing = Background(write_answer(room.manager, room.picker, chat, options, owner))
        self.whole = Background(self._keep())

    async def wait_for_news(self, timeout_s: float | None) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), timeout_s if self.whole.is_running else 0)
        self._has_news.clear()

    async def stop(self) -> None:
        await self._writing.stop()
        await self.whole.wait()

    async def _keep(self) -> None:
        exchange = self.chat.exchanges[-1]
        try:
            await self._save(self.chat)
            while self._writing.is_running:
                await self._writing.wait(NEWS_S)
                if exchange.figures and not self.shown.figures:  # with the marks of what its prompt leaves out
                    await self._save(self.chat)
                elif exchange.figures != self.shown.figures:
                    await self._save_news(exchange.model_copy(deep=True))
            exchange.error = self._writing.failure
            exchange.ending = exchange.ending or ("failed" if exchange.error else "stopped")
            if self._replaces and exchange.is_refused:
                await self._undo(self._replaces, exchange.error)
            else:
                await self._save(self.chat)
        finally:
            self._has_news.set()
            key = self._owner, self.chat.id
            if self._room.answers.get(key) is self:
                del self._room.answers[key]

    async def _save(self, chat: SavedChat) -> None:
        chat = chat.model_copy(deep=True)
        try:
            await asyncio.to_thread(self._room.store.save, self._owner, chat)
            self.unsaved_because = None
        except StoredFileError as error:
            self.unsaved_because = str(error)
        self.saved, self.shown = chat, chat.exchanges[-1]
        self._has_news.set()

    async def _save_news(self, now: ChatTurn) -> None:
        if not self.unsaved_because:
            try:
                await asyncio.to_thread(self._room.store.save_news, self._owner, self.chat.id, self.shown, now)
            except StoredFileError as error:
                self.unsaved_because = str(error)
        self.shown = now
        self._has_news.set()

    async def _undo(self, before: SavedChat, refusal: str | None) -> None:
        if before.id != self.chat.id:
            with suppress(StoredFileError):  # it then stays in the list
                await asyncio.to_thread(self._room.store.delete, self._owner, self.chat.id)
            self.saved = before
        else:
            await self._save(before)
        self.refusal = refusal


class ChatRoom:
    def __init__(self, manager: ModelManager, store: ChatStore, picker: Picker) -> None:
        self.manager, self.store, self.picker = manager, store, picker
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

    async def listing(self, owner: str, query: str = "") -> list[ListedChat]:
        return await asyncio.to_thread(self.store.listing, owner, query)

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
        options: AnswerOptions,
        instead_of: int | None,
    ) -> PendingAnswer:
        """A message instead of an earlier one than the last starts a new chat, so that what followed is kept."""
        if (owner, chat.id) in self.answers:
            raise RequestError("This chat is being answered in another tab. Stop that answer first.")
        kept = [exchange.model_copy() for exchange in chat.exchanges[:instead_of]]
        if sum(len(image.data) for exchange in [*kept, turn] for image in exchange.images) > MAX_IMAGE_BYTES:
            raise RequestError(f"A chat's images may take {MAX_IMAGE_BYTES >> 20} MiB. Start a new chat.")
        asked = SavedChat(system=chat.system) if len(kept) < len(chat.exchanges) - 1 else chat.model_copy()
        asked.exchanges = [*kept, turn]
        replaces = None if instead_of is None else chat
        answer = self.answers[owner, asked.id] = PendingAnswer(self, owner, tab, asked, options, replaces)
        return answer
