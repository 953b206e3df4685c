"""The Chat tab's components and events."""

import asyncio
import html
import json
import re
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import gradio as gr

from nybble.app.conversation import chat_params
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.chat.markdown import DELIMITERS, original
from nybble.app.ui.chat.room import PendingAnswer, check_message
from nybble.app.ui.chat.store import STORAGE_KEY, ChatTurn, SavedChat, Visitor
from nybble.app.ui.chat.view import answer_messages, exchange_at, messages_of
from nybble.app.ui.markup import Html, tag
from nybble.app.ui.services import Services
from nybble.app.ui.stored import StoredFileError
from nybble.app.ui.wiring import listen, whole_number
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import RequestError

SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
MAX_TOKENS = 10**7
Changes = dict[Any, Any]
Stream = AsyncGenerator[Changes, None]
REDRAW_S = 0.1  # the browser often shares its cores with the engine
DRAWING_SHARE = 0.25  # of the time: many long chats redraw less often, and leave the event loop to the API
EXAMPLES = (
    "Explain quantization to a ten-year-old.",
    "Write a Python function that checks whether a number is prime.",
    "Suggest three names for a small bakery.",
)
WELCOME = "## What can I help with?\nThe model runs on this server, and other visitors cannot see your chats."
CHANGED_ELSEWHERE = "This chat has changed in another tab. Reload the page."


class ChatSettings:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self.system = gr.Textbox(label="System prompt", lines=2, placeholder="The model's own, if it has one")
        longest = gr.Number(4096, label="Longest answer", info="In tokens", minimum=1, step=1)
        is_own = gr.Checkbox(False, label="Set the sampling myself")
        with gr.Group(visible=False) as group:
            sliders = [
                gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", info="0 is the likeliest token", buttons=[]),
                gr.Slider(0, 1, 0.9, step=0.01, label="Top-p", buttons=[]),
                gr.Slider(0, 200, 0, step=1, label="Top-k", info="0 is no limit", buttons=[]),
                gr.Slider(1, 2, 1, step=0.01, label="Repetition penalty", buttons=[]),
            ]
        self.inputs = [self.system, longest, is_own, *sliders]
        listen([is_own.input], self.show_sampling, is_own, [group, *sliders])

    async def show_sampling(self, is_own: bool) -> list[Any]:
        """Starting from what the model would use."""
        model = self._manager.current.model
        usual = chat_params(model.info) if model else SamplingParams()
        return [gr.update(visible=bool(is_own)), *(max(getattr(usual, name), 0) for name in SAMPLING)]


def read_settings(system: object, longest: object, is_own: object, *sampling: object) -> tuple[str, dict[str, Any]]:
    """The system prompt, and fields of SamplingParams."""
    chosen: dict[str, Any] = dict(zip(SAMPLING, sampling, strict=True)) if is_own else {}
    chosen["max_tokens"] = whole_number(longest, "Longest answer", 1, MAX_TOKENS)
    SamplingParams(**chosen)  # refused now, the message is still in its box
    return str(system or ""), chosen


class ChatTab:
    def __init__(self, services: Services, blocks: gr.Blocks) -> None:
        self._manager, self._room, self._attachments = services.manager, services.chats, services.attachments
        # Gradio's default secret is new at each start, which would lock every browser out of what it had stored.
        self._kept = kept = gr.BrowserState(None, storage_key=STORAGE_KEY, secret=STORAGE_KEY)
        with gr.Row(elem_id="chat"):
            with gr.Column(scale=0, min_width=260, elem_id="chat-side"):
                new = gr.Button("New chat", size="md")
                self._titles = titles = gr.Radio([], label="Chats", show_label=False, container=False, elem_id="chats")
                with gr.Row(elem_id="chat-actions"):
                    export, export_all, delete = (
                        gr.Button(label, size="sm", min_width=60) for label in ("Export", "Export all", "Delete")
                    )
                with gr.Accordion("Settings", open=False):
                    self._settings = settings = ChatSettings(services.manager)
            with gr.Column(scale=1, min_width=300, elem_id="chat-main"):
                self._history, self._box = history, box = _history(), _box()
                gr.HTML(_attachments(), apply_default_css=False, elem_id="attachments")
        file = gr.JSON(visible="hidden")
        self._upload_ids = upload_ids = gr.JSON(visible="hidden")  # of a message that is sent, and then of one taken
        inputs = [kept, *settings.inputs]
        outputs = [kept, history, box, titles, settings.system]
        listen([blocks.load], self.arrive, kept, outputs)
        with_ids = f"async (...values) => [...values.slice(0, {1 + len(inputs)}), await nybble.attached()]"
        listen([box.submit], self.send, [box, *inputs, upload_ids], [*outputs, upload_ids], js=with_ids)
        upload_ids.change(None, upload_ids, js="ids => nybble.detach(ids)")
        listen([history.example_select], self.send_example, inputs, outputs)
        listen([history.retry], self.retry, inputs, outputs)
        listen([history.edit], self.edit, inputs, outputs)
        listen([box.stop], self.stop, kept, box)
        listen([titles.input], self.turn_to, [kept, titles], outputs, trigger_mode="always_last")
        listen([new.click], self.turn_to, kept, outputs)
        listen([delete.click], self.delete, kept, outputs, js="kept => confirm('Delete this chat?') ? kept : null")
        for source, handler in ((export, self.export), (export_all, self.export_all)):
            listen([source.click], handler, kept, file).success(None, file, js="file => nybble.save(file)")

    async def arrive(self, kept: object) -> Changes:
        visitor = Visitor.arriving(kept)
        return await self._opened(visitor, visitor.chat_id)

    async def turn_to(self, request: gr.Request, kept: object, chat_id: str = "") -> Changes:
        visitor = Visitor.of(kept)
        await self._room.stop_in_tab(visitor.owner, request.session_hash, is_left=True)
        return await self._opened(visitor, str(chat_id))

    async def delete(self, request: gr.Request, kept: object) -> Any:
        if kept is None:
            return gr.skip()
        visitor = Visitor.of(kept)
        await self._room.stop_in_tab(visitor.owner, request.session_hash, is_left=True)
        await self._room.delete(visitor.owner, visitor.chat_id)
        return await self._opened(visitor, "")

    async def stop(self, request: gr.Request, kept: object) -> Any:
        """An answer's last drawing brings the send button back, unless the connection broke before it."""
        was_answering = await self._room.stop_in_tab(Visitor.of(kept).owner, request.session_hash)
        return gr.skip() if was_answering else _buttons(is_answering=False)

    def send(self, request: gr.Request, message: object, kept: object, *values: object) -> Stream:
        *settings, given = values
        upload_ids = [*map(str, given)] if isinstance(given, list) else []
        return self._answer(request.session_hash, kept, settings, str(message or ""), None, {"value": ""}, upload_ids)

    def send_example(self, request: gr.Request, event: gr.SelectData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, kept, settings, str(event.value["text"]))

    def retry(self, request: gr.Request, event: gr.RetryData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, kept, settings, None, event.index)

    def edit(self, request: gr.Request, event: gr.EditData, kept: object, *settings: object) -> Stream:
        return self._answer(request.session_hash, kept, settings, original(str(event.value)), event.index)

    async def export(self, kept: object) -> dict[str, str]:
        visitor = Visitor.of(kept)
        chat = await self._room.with_images(visitor.owner, visitor.chat_id)
        if not chat.exchanges:
            raise RequestError("This chat is empty, so there is nothing to export.")
        stem = "-".join(re.findall(r"\w+", chat.title.lower())) or "chat"
        return {"name": f"{stem}.md", "text": await asyncio.to_thread(chat.as_markdown)}

    async def export_all(self, kept: object) -> dict[str, str]:
        owner = Visitor.of(kept).owner
        chats = []
        for chat_id in await self._room.titles(owner):
            try:
                chats.append(await self._room.with_images(owner, chat_id))
            except StoredFileError as error:
                gr.Warning(html.escape(f"One chat is left out. {error}"))
        return {"name": "nybble-chats.json", "text": await asyncio.to_thread(_as_json, chats)}

    async def _opened(self, visitor: Visitor, chat_id: str) -> Changes:
        try:
            chat = await self._room.open(visitor.owner, chat_id)
        except StoredFileError as error:
            gr.Warning(html.escape(str(error)), duration=None)
            chat = SavedChat()
        changes = {self._history: await asyncio.to_thread(messages_of, chat), self._box: _buttons(is_answering=False)}
        system = {self._settings.system: chat.system} if chat.exchanges else {}  # a new chat keeps the last one's
        return changes | system | await self._listed(visitor, chat)

    async def _listed(self, visitor: Visitor, chat: SavedChat) -> Changes:
        titles = await self._room.titles(visitor.owner)
        choices = [(title, chat_id) for chat_id, title in titles.items()]
        chosen = gr.update(choices=choices, value=chat.id if chat.id in titles else None)
        return {self._kept: visitor.kept_with(chat.id), self._titles: chosen}

    async def _answer(
        self,
        tab: str | None,
        kept: object,
        settings: Sequence[object],
        message: str | None,
        replaced: object = None,
        box: Changes | None = None,
        upload_ids: Sequence[str] = (),
    ) -> Stream:
        """`replaced` is the index of a message on the screen. With no `message`, that one is sent again.

        Either way it keeps its images.
        """
        visitor = Visitor.of(kept)
        system, sampling = read_settings(*settings)
        images = self._attachments.find(upload_ids)
        if message is not None:  # before it stops an answer
            earlier_chat = await self._room.open(visitor.owner, visitor.chat_id)
            edited = exchange_at(earlier_chat, replaced)
            check_message(message, system, images if edited is None else earlier_chat.exchanges[edited].images)
        if images and (model := self._manager.current.model):
            model.image_prompts.check_count(len(images))
        await self._room.stop_in_tab(visitor.owner, tab, is_left=True)
        chat = await self._room.settled(visitor.owner, visitor.chat_id)
        instead_of = exchange_at(chat, replaced)
        if instead_of is None and replaced is not None:
            raise RequestError(CHANGED_ELSEWHERE)
        message = chat.exchanges[instead_of or 0].message if message is None else message
        chat.system = system
        turn = ChatTurn(message=message, images=images if instead_of is None else chat.exchanges[instead_of].images)
        answer = self._room.ask(visitor.owner, tab, chat, turn, sampling, instead_of)
        self._attachments.forget(upload_ids)
        try:
            await answer.is_listed.wait()
            earlier = await asyncio.to_thread(messages_of, answer.chat, with_last_answer=False)

            async def drawn(waiting_for: str | None) -> Changes:
                latest = await asyncio.to_thread(answer_messages, answer.chat.exchanges[-1], waiting_for)
                return {self._history: earlier + latest}

            started: Changes = {self._box: _buttons(is_answering=True) | (box or {})}
            started |= {self._upload_ids: list(upload_ids)} if upload_ids else {}
            changes = started | await self._listed(visitor, answer.chat)
            while answer.writing.is_running:  # Gradio notices a closed tab only between two yields
                start_s = time.monotonic()
                changes |= await drawn(self._waiting_for(answer))
                if answer.is_watched:
                    yield changes
                changes = {}
                pause_s = max(REDRAW_S, (time.monotonic() - start_s) / DRAWING_SHARE)
                await answer.writing.wait(min(pause_s, 1))
            await answer.whole.wait()
            if answer.unsaved_because:
                gr.Warning(html.escape(f"This chat is not saved, and a restart will lose it. {answer.unsaved_because}"))
            changes[self._box] = changes.get(self._box, {}) | _buttons(is_answering=False)
            changes |= await drawn(None)
            # Gradio sends the last yield once more at the end, where it would undo what the tab has gone on to.
            yield changes if answer.is_watched else {self._box: gr.skip()}
        finally:
            await answer.stop()

    def _waiting_for(self, answer: PendingAnswer) -> str:
        if answer.chat.exchanges[-1].figures:
            return "Reading the chat…"
        return "Loading the model…" if self._manager.current.state == "loading" else "Waiting for the model…"


def _as_json(chats: list[SavedChat]) -> str:
    version = max((chat.version for chat in chats), default=1)
    return json.dumps({"version": version, "chats": [chat.record(with_urls=True) for chat in chats]}, indent=1)


def _attachments() -> Html:
    """attachments.js fills it in. Its button shows while the header says that the model can see."""
    return tag(
        "div.ny-attachments",
        tag("button.ny-button", "Add images", type="button"),
        tag("input.ny-files", type="file", accept="image/*", multiple="", hidden=""),
        tag("ul.ny-previews", aria_label="Images of this message"),
        tag("div.ny-refusals", role="alert"),
    )


def _history() -> gr.Chatbot:
    return gr.Chatbot(
        label="Conversation",
        show_label=False,
        height="var(--ny-chat-height)",
        editable="user",
        buttons=["copy"],
        feedback_options=None,
        latex_delimiters=DELIMITERS,  # type: ignore[arg-type]
        placeholder=WELCOME,
        examples=[{"text": example} for example in EXAMPLES],
        elem_id="history",
    )


def _box() -> gr.Textbox:
    return gr.Textbox(
        label="Message",
        show_label=False,
        placeholder="Send a message",
        max_lines=8,
        submit_btn=True,
        autofocus=True,
        elem_id="message",
    )


def _buttons(is_answering: bool) -> Changes:
    return gr.update(submit_btn=not is_answering, stop_btn=is_answering)
