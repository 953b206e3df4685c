"""The Chat tab's components and events. The message box is the page's own: composer.js moves it here."""

import asyncio
import html
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from typing import Any

import gradio as gr

from nybble.app.ui.chat.export import as_json, as_markdown, file_name
from nybble.app.ui.chat.markdown import DELIMITERS
from nybble.app.ui.chat.prompt import AnswerOptions
from nybble.app.ui.chat.records import ChatTurn, SavedChat, new_id
from nybble.app.ui.chat.room import PendingAnswer, check_message
from nybble.app.ui.chat.settings import ChatSettings, read_settings
from nybble.app.ui.chat.view import answer_messages, chat_list, exchange_at, messages_of
from nybble.app.ui.chat.visitor import SentMessage, Visitor
from nybble.app.ui.formatting import format_progress
from nybble.app.ui.services import Services
from nybble.app.ui.stored import StoredFileError
from nybble.app.ui.wiring import ERROR_S, listen, panel, pressed
from nybble.errors import NybbleError, RequestError

Changes = dict[Any, Any]
Stream = AsyncGenerator[Changes, None]
DRAWING_SHARE = 0.25  # of the time: many long chats redraw less often, and leave the event loop to the API
DRAWN_CHARACTERS_PER_S = 10_000  # a browser lays the whole answer out each time, and a slow one must keep up
QUIET_S = 1  # between two yields with no news. Only at a yield does Gradio notice a closed tab
OLD_STORAGE_KEY = "nybble-visitor-1"  # where earlier releases had a browser keep its secret, and what encrypts it
EXAMPLES = (
    "Explain quantization to a ten-year-old.",
    "Write a Python function that checks whether a number is prime.",
    "Suggest three names for a small bakery.",
)
WELCOME = "## What can I help with?\nThe model runs on this server, and other visitors cannot see your chats."
CHANGED_ELSEWHERE = "This chat has changed in another tab. It now shows as it is."
SLOT = "nybble.composerSlot = { element, trigger };"
AS_VISITOR = "(_, ...others) => [nybble.visitor(), ...others]"
ARRIVING = "(old) => (nybble.arrive(old), [nybble.visitor()])"
LEAVING = "() => (nybble.leaveChat(), [nybble.visitor()])"
DELETING = "() => [confirm('Delete this chat?') ? (nybble.forgetSystem(), nybble.leaveChat(), nybble.visitor()) : null]"
TOGGLE_LIST = "() => { document.getElementById('chat').classList.toggle('ny-listing'); }"


@dataclass(frozen=True)
class ChatState:
    """For composer.js."""

    chat: str  # the id of the open one. Empty for a new one
    is_answering: bool = False
    message: str = ""  # the id of one that is now taken, or else refused
    refusal: str = ""


class ChatTab:
    def __init__(self, services: Services, blocks: gr.Blocks) -> None:
        self._manager, self._room, self._attachments = services.manager, services.chats, services.attachments
        with gr.Row(elem_id="chat"):
            with gr.Row(elem_id="chat-bar"):
                show_list, new = gr.Button("Chats", size="md", elem_id="show-list"), gr.Button("New chat", size="md")
            with gr.Column(elem_id="chat-side"):
                search = gr.Textbox(
                    label="Search chats", placeholder="Search chats", max_lines=1, container=False, elem_id="search"
                )
                self._list = panel(elem_id="chats")
                with gr.Row(elem_id="chat-actions"):
                    export, export_all, delete = (
                        gr.Button(label, size="sm", min_width=60) for label in ("Export", "Export all", "Delete")
                    )
                self._settings = settings = ChatSettings(services.manager)
            with gr.Column(elem_id="chat-main"):
                self._history = history = _history()
                box = gr.HTML(js_on_load=SLOT, apply_default_css=False, elem_id="composer-slot")
        visitor, file, self._state = (gr.JSON(visible="hidden") for _ in range(3))
        old = gr.BrowserState(None, storage_key=OLD_STORAGE_KEY, secret=OLD_STORAGE_KEY)
        inputs, outputs = [visitor, *settings.inputs], [self._state, history, self._list, settings.system]

        self._state.change(None, self._state, js="state => nybble.follow(state)")
        settings.label_on([self._state.change])
        settings.restore_on(blocks.load)
        listen([blocks.load], self.arrive, old, outputs, js=ARRIVING)
        sent = listen([box.submit], self.send, inputs, outputs, js=AS_VISITOR, trigger_mode="multiple")
        sent.failure(None, js="() => nybble.noteFailure()")
        listen([history.example_select], self.send_example, inputs, outputs, js=AS_VISITOR)
        listen([history.retry], self.retry, inputs, outputs, js=AS_VISITOR)
        listen([history.edit], self.edit, inputs, outputs, js=AS_VISITOR, trigger_mode="multiple")
        listen([box.stop], self.stop, visitor, self._state, js=AS_VISITOR)
        listen([search.change], self.search, visitor, self._list, js=AS_VISITOR, trigger_mode="always_last")
        listen([self._list.click], self.turn_to, visitor, outputs, js=LEAVING, trigger_mode="always_last")
        listen([new.click], self.start_anew, visitor, outputs, js=LEAVING)
        listen([delete.click], self.delete, visitor, outputs, js=DELETING)
        show_list.click(None, js=TOGGLE_LIST)
        for source, handler in ((export, self.export), (export_all, self.export_all)):
            exported = listen([source.click], handler, visitor, file, js=AS_VISITOR)
            exported.success(None, file, js="file => nybble.save(file)")

    async def arrive(self, kept: object) -> Changes:
        visitor = Visitor.of(kept)
        return await self._opened(visitor, visitor.chat)

    async def turn_to(self, request: gr.Request, event: gr.EventData, kept: object) -> Changes:
        return await self._opened(await self._leave(request, kept), pressed(event)[1])

    async def start_anew(self, request: gr.Request, kept: object) -> Changes:
        return await self._opened(await self._leave(request, kept), "")

    async def delete(self, request: gr.Request, kept: object) -> Any:
        if kept is None:
            return gr.skip()
        visitor = await self._leave(request, kept)
        await self._room.delete(visitor.owner, visitor.chat)
        return await self._opened(visitor, "")

    async def search(self, kept: object) -> str:
        visitor = Visitor.of(kept)
        return await self._listed(visitor, visitor.chat)

    async def stop(self, request: gr.Request, kept: object) -> Any:
        """An answer's last drawing brings the send button back, unless the connection broke before it."""
        visitor = Visitor.of(kept)
        was_answering = await self._room.stop_in_tab(visitor.owner, request.session_hash)
        return gr.skip() if was_answering else asdict(ChatState(visitor.chat))

    async def send(self, request: gr.Request, event: gr.EventData, kept: object, *settings: object) -> Stream:
        visitor = Visitor.of(kept)
        message = SentMessage.of({"id": event.id, "text": event.text, "uploads": event.uploads})
        try:
            answer = await self._ask_anew(request.session_hash, visitor, settings, message)
        except NybbleError as error:
            yield {self._state: asdict(ChatState(visitor.chat, message=message.id, refusal=str(error)))}
            return
        if answer is None:
            yield await self._opened(visitor, visitor.chat or message.id, message.id)
            return
        async with aclosing(self._drawings(visitor, answer)) as drawings:
            async for changes in drawings:
                yield changes

    def send_example(self, request: gr.Request, event: gr.SelectData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, Visitor.of(kept), settings, None, str(event.value["text"]))

    def retry(self, request: gr.Request, event: gr.RetryData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, Visitor.of(kept), settings, event.index, None)

    def edit(self, request: gr.Request, event: gr.EditData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, Visitor.of(kept), settings, event.index, str(event.value))

    async def export(self, kept: object) -> dict[str, str]:
        visitor = Visitor.of(kept)
        chat = await self._room.with_images(visitor.owner, visitor.chat)
        if not chat.exchanges:
            raise RequestError("This chat is empty, so there is nothing to export.")
        return {"name": file_name(chat), "text": await asyncio.to_thread(as_markdown, chat)}

    async def export_all(self, kept: object) -> dict[str, str]:
        owner = Visitor.of(kept).owner
        chats = []
        for listed in await self._room.listing(owner):
            try:
                chats.append(await self._room.with_images(owner, listed.id))
            except StoredFileError as error:
                gr.Warning(html.escape(f"One chat is left out. {error}"))
        return {"name": "nybble-chats.json", "text": await asyncio.to_thread(as_json, chats)}

    async def _leave(self, request: gr.Request, kept: object) -> Visitor:
        visitor = Visitor.of(kept)
        await self._room.stop_in_tab(visitor.owner, request.session_hash, is_left=True)
        return visitor

    async def _opened(self, visitor: Visitor, chat_id: str, taken: str = "") -> Changes:
        try:
            chat = await self._room.open(visitor.owner, chat_id)
        except StoredFileError as error:
            gr.Warning(html.escape(str(error)), duration=None)
            chat = SavedChat()
        chat_id = chat.id if chat.exchanges else ""
        return {
            self._state: asdict(ChatState(chat_id, message=taken)),
            self._history: await asyncio.to_thread(messages_of, chat),
            self._list: await self._listed(visitor, chat_id),
            self._settings.system: visitor.systems.get(chat_id, chat.system),
        }

    async def _listed(self, visitor: Visitor, open_id: str) -> str:
        return chat_list(await self._room.listing(visitor.owner, visitor.query), open_id, visitor.query)

    async def _ask_anew(
        self, tab: str | None, visitor: Visitor, settings: Sequence[object], message: SentMessage
    ) -> PendingAnswer | None:
        """None if the message has come before. A new chat takes the id of its first message, to be found again."""
        chat_id = visitor.chat or message.id
        if any(turn.id == message.id for turn in (await self._room.open(visitor.owner, chat_id)).exchanges):
            return None
        images, files = self._attachments.find(message.uploads, visitor.model)
        turn = ChatTurn(id=message.id, message=message.text, images=images, files=files)
        answer = await self._ask(tab, visitor, settings, chat_id, turn, None)
        self._attachments.forget(message.uploads)
        return answer

    async def _ask(
        self,
        tab: str | None,
        visitor: Visitor,
        settings: Sequence[object],
        chat_id: str,
        turn: ChatTurn,
        instead_of: int | None,
    ) -> PendingAnswer:
        system, sampling = read_settings(*settings)
        check_message(turn, system)  # before it stops an answer
        await self._room.stop_in_tab(visitor.owner, tab, is_left=True)
        chat = await self._room.settled(visitor.owner, chat_id)
        chat.id, chat.system = chat.id if chat.exchanges else turn.id, system
        options = AnswerOptions(sampling, visitor.model, visitor.thinking)
        return self._room.ask(visitor.owner, tab, chat, turn, options, instead_of)

    async def _answer(
        self, tab: str | None, visitor: Visitor, settings: Sequence[object], replaced: object, text: str | None
    ) -> Stream:
        """`replaced` is the index of a message on the screen, whose files stay. With no `text` it is sent again."""
        try:
            chat = await self._room.with_images(visitor.owner, visitor.chat)
            instead_of = exchange_at(chat, replaced)
            if instead_of is None and replaced is not None:
                raise RequestError(CHANGED_ELSEWHERE)
            old = ChatTurn(message="") if instead_of is None else chat.exchanges[instead_of]
            turn = ChatTurn(id=new_id(), message=old.message if text is None else text, images=old.images)
            turn.files = old.files
            answer = await self._ask(tab, visitor, settings, visitor.chat, turn, instead_of)
        except NybbleError as error:
            gr.Warning(html.escape(str(error)), ERROR_S)
            yield {
                self._history: (await self._opened(visitor, visitor.chat))[self._history]
            }  # it shows an edit at once
            return
        async with aclosing(self._drawings(visitor, answer)) as drawings:
            async for changes in drawings:
                yield changes

    async def _drawings(self, visitor: Visitor, answer: PendingAnswer) -> Stream:
        """Gradio sends the browser only what differs from the yield before."""
        state = ChatState(answer.chat.id, is_answering=True, message=answer.chat.exchanges[-1].id)
        try:
            await answer.wait_for_news(None)
            changes: Changes = {self._list: await self._listed(visitor, state.chat), self._state: asdict(state)}
            saved, earlier = None, []
            while answer.whole.is_running:
                start_s = time.monotonic()
                if saved is not answer.saved:
                    earlier = await asyncio.to_thread(messages_of, saved := answer.saved, with_last_answer=False)
                latest = await asyncio.to_thread(answer_messages, answer.shown, self._waiting_for(answer))
                if answer.is_watched:
                    yield changes | {self._history: earlier + latest}
                num_characters = len(answer.shown.answer or answer.shown.reasoning)
                pause_s = max((time.monotonic() - start_s) / DRAWING_SHARE, num_characters / DRAWN_CHARACTERS_PER_S)
                await answer.whole.wait(min(pause_s, QUIET_S))
                await answer.wait_for_news(QUIET_S)
            if answer.unsaved_because:
                gr.Warning(html.escape(f"This chat is not saved, and a restart will lose it. {answer.unsaved_because}"))
            if answer.refusal:
                gr.Warning(html.escape(f"The chat is as it was. {answer.refusal}"), ERROR_S)
            state = replace(state, chat=answer.saved.id, is_answering=False)
            changes = {self._list: await self._listed(visitor, state.chat), self._state: asdict(state)}
            changes[self._history] = await asyncio.to_thread(messages_of, answer.saved)
            if answer.is_watched:
                yield changes
            yield {self._state: gr.skip()}  # Gradio sends the last yield again, which would undo what has come since
        finally:
            await answer.stop()

    def _waiting_for(self, answer: PendingAnswer) -> str:
        if answer.shown.figures:
            return "Reading the chat…"
        progress = (hosted := self._manager.being_loaded()) and hosted.loading
        return format_progress(progress) if progress else "Waiting for the model…"


def _history() -> gr.Chatbot:
    return gr.Chatbot(
        label="Conversation",
        show_label=False,
        height="100%",
        editable="user",
        buttons=["copy"],
        feedback_options=None,
        latex_delimiters=DELIMITERS,  # type: ignore[arg-type]
        placeholder=WELCOME,
        examples=[{"text": example} for example in EXAMPLES],
        elem_id="history",
    )
