"""Chats on disk: a folder for each browser, which only the secret that the browser keeps leads to.

Later releases must open these files, so a change in their meaning needs a new version.
"""

import base64
import hashlib
import re
import secrets
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from nybble.app.api.chat_utils import joined
from nybble.app.chat.images import ImageFile
from nybble.app.ui.stored import STATE_FOLDER, StoredFileError, read_record, write_record
from nybble.display import format_bytes
from nybble.errors import RequestError
from nybble.files import atomic_write

CHAT_VERSION = 2  # a chat with no images is still written as 1, which earlier releases open
MAX_TITLE_LENGTH = 60
# A later format takes a new key, and leaves this one alone.
STORAGE_KEY = "nybble-visitor-1"
SECRET_LENGTH = 32
CHAT_ID = re.compile(r"[0-9a-f]{16}")
MAX_BYTES = 10**9  # of all chats, so that visitors cannot fill the disk
MAX_UNSAVED = 200
MAX_UNSAVED_IMAGE_BYTES = 256 * 2**20
UNREADABLE = "(cannot be opened)"


class AnswerStats(BaseModel):
    model: str
    context: int
    num_prompt_tokens: int
    num_dropped_messages: int = 0
    num_cached_tokens: int = 0
    num_tokens: int = 0
    first_token_s: float | None = None
    tokens_per_s: float | None = None
    reasoning_s: float | None = None


class ChatImage(BaseModel):
    file: str = Field(pattern=r"^[0-9a-f]{64}\.[a-z]+$")  # in the chat's own folder: its hash, and its format
    preview: str = Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")
    data: bytes = Field(b"", exclude=True, repr=False)  # empty until `ChatStore.read_images`

    @property
    def url(self) -> str:
        return f"data:image/{self.file.partition('.')[2]};base64,{base64.b64encode(self.data).decode()}"


class ChatTurn(BaseModel):
    """A message and its answer."""

    message: str
    images: list[ChatImage] = []  # they come before its text
    answer: str = ""
    reasoning: str = ""
    ending: Literal["complete", "length", "stopped", "failed"] | None = None  # None until it has one
    error: str | None = None
    figures: AnswerStats | None = None


class SavedChat(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    created: float = Field(default_factory=time.time)
    system: str = ""
    exchanges: list[ChatTurn] = []

    @property
    def title(self) -> str:
        words = " ".join(self.exchanges[0].message[: 10 * MAX_TITLE_LENGTH].split()) if self.exchanges else "New chat"
        words = words or "Image"
        return words if len(words) <= MAX_TITLE_LENGTH else words[: MAX_TITLE_LENGTH - 1] + "…"

    @property
    def images(self) -> list[ChatImage]:
        return [image for exchange in self.exchanges for image in exchange.images]

    @property
    def version(self) -> int:
        return CHAT_VERSION if self.images else 1

    def record(self, with_urls: bool = False) -> dict[str, Any]:
        """`with_urls` puts the whole images into it."""
        record = self.model_dump()
        for exchange, written in zip(self.exchanges, record["exchanges"], strict=True):
            if not exchange.images:
                del written["images"]
            elif with_urls:
                written["images"] = [image.url for image in exchange.images]
        return record

    def turns(self) -> list[dict[str, Any]]:
        """As the model sees it: in roles that alternate, since many templates insist on that."""
        turns: list[dict[str, Any]] = []
        for exchange in self.exchanges:
            if exchange.ending == "failed" and not exchange.answer:
                continue  # the message may be why, and would fail every later one
            before = [turns.pop()["content"]] if turns and turns[-1]["role"] == "user" else []
            images = [{"type": "image", "image": ImageFile(image.data, "An image")} for image in exchange.images]
            turns.append({"role": "user", "content": joined(filter(None, [*before, images, exchange.message]), "\n\n")})
            if exchange.answer:
                turns.append({"role": "assistant", "content": exchange.answer})
        return turns

    def as_markdown(self) -> str:
        parts = [f"# {self.title}", *(["## System", self.system] if self.system else [])]
        for exchange in self.exchanges:
            quoted = "\n".join(f"> {line}" for line in exchange.reasoning.splitlines())
            said = [*(f"![Image]({image.url})" for image in exchange.images), exchange.message]
            heading = f"## {exchange.figures.model if exchange.figures else 'Model'}"
            parts += filter(None, ["## You", *said, heading, quoted, exchange.answer])
        return "\n\n".join(parts) + "\n"


@dataclass(frozen=True)
class Visitor:
    """What a browser keeps between visits: the secret that leads to its chats, and which of them is open."""

    secret: str
    chat_id: str = ""

    @classmethod
    def arriving(cls, kept: object) -> Self:
        try:
            return cls.of(kept)
        except RequestError:
            return cls(secrets.token_hex(SECRET_LENGTH // 2))

    @classmethod
    def of(cls, kept: object) -> Self:
        stored = kept if isinstance(kept, dict) else {}
        secret = stored.get("secret")
        if not isinstance(secret, str) or len(secret) < SECRET_LENGTH:
            raise RequestError("The web UI has not finished loading. Try again, or reload it.")
        return cls(secret, str(stored.get("chat", "")))

    @property
    def owner(self) -> str:
        return hashlib.sha256(self.secret.encode(errors="replace")).hexdigest()[:32]

    def kept_with(self, chat_id: str) -> dict[str, Any]:
        return {"secret": self.secret, "chat": chat_id}


class ChatStore:
    """Its methods use the disk. A chat that cannot be saved is held in memory, so that it can go on."""

    def __init__(self, models_dir: Path | None, max_bytes: int = MAX_BYTES) -> None:
        self._root = models_dir and models_dir / STATE_FOLDER / "chats"
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._num_bytes: int | None = None
        self._unsaved: dict[tuple[str, str], SavedChat] = {}

    def titles(self, owner: str) -> dict[str, str]:
        """By id, from the chat that changed last."""
        with self._lock:
            unsaved = {key[1]: chat.title for key, chat in reversed(self._unsaved.items()) if key[0] == owner}
            paths = (self._root / owner).glob("*.json") if self._root else ()
            dated = sorted(((path.stat().st_mtime_ns, path) for path in paths), reverse=True)
        return unsaved | {path.stem: _title(path, changed) for changed, path in dated if path.stem not in unsaved}

    def open(self, owner: str, chat_id: str) -> SavedChat | None:
        if unsaved := self._unsaved.get((owner, chat_id)):
            return unsaved.model_copy(deep=True)
        path = self._path(owner, chat_id)
        return _read(path) if path and path.is_file() else None

    def read_images(self, owner: str, chat: SavedChat) -> None:
        """Fills their data in."""
        for image in chat.images:
            if not image.data and (path := self._path(owner, chat.id)):
                try:
                    image.data = (path.with_suffix("") / image.file).read_bytes()
                except OSError as error:
                    raise StoredFileError(f"Cannot read an image of this chat: {error.strerror}.") from None

    def save(self, owner: str, chat: SavedChat) -> None:
        with self._lock:
            self._unsaved.pop((owner, chat.id), None)
            try:
                self._write(owner, chat)
            except StoredFileError:
                self._unsaved[owner, chat.id] = chat
                while len(self._unsaved) > MAX_UNSAVED or self._unsaved_image_bytes() > MAX_UNSAVED_IMAGE_BYTES:
                    del self._unsaved[next(iter(self._unsaved))]
                raise

    def delete(self, owner: str, chat_id: str) -> None:
        with self._lock:
            self._unsaved.pop((owner, chat_id), None)
            path = self._path(owner, chat_id)
            if path and (path.is_file() or path.with_suffix("").is_dir()):
                try:
                    _remove_images(path.with_suffix(""))
                    path.unlink(missing_ok=True)
                except OSError as error:
                    raise StoredFileError(f"Cannot delete this chat: {error.strerror}.") from None
                self._num_bytes = None

    def _unsaved_image_bytes(self) -> int:
        return sum(len(image.data) for chat in self._unsaved.values() for image in chat.images)

    def _write(self, owner: str, chat: SavedChat) -> None:
        path = self._path(owner, chat.id)
        if not self._root or not path:
            raise StoredFileError("This server has no models folder.")
        if self._num_bytes is None:
            self._num_bytes = sum(map(_size, [*self._root.glob("*/*.json"), *self._root.glob("*/*/*")]))
        if self._num_bytes >= self._max_bytes:
            raise StoredFileError(f"This server's chats have reached {format_bytes(self._max_bytes)}. Delete some.")
        folder, record = path.with_suffix(""), chat.record()
        del record["id"]
        before = sum(map(_size, [path, *folder.glob("*")]))
        try:  # in this order, a chat never names an image that is not there
            _write_images(folder, chat.images)
            write_record(path, chat.version, record)
            _remove_images(folder, kept={image.file for image in chat.images})
        except OSError as error:
            raise StoredFileError(f"Cannot write to the models folder: {error.strerror}.") from None
        finally:
            self._num_bytes += sum(map(_size, [path, *folder.glob("*")])) - before

    def _path(self, owner: str, chat_id: str) -> Path | None:
        return self._root / owner / f"{chat_id}.json" if self._root and CHAT_ID.fullmatch(chat_id) else None


def _write_images(folder: Path, images: list[ChatImage]) -> None:
    for image in images:
        if not (folder / image.file).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / image.file, is_private=True) as file:
                file.write(image.data)


def _remove_images(folder: Path, kept: Collection[str] = ()) -> None:
    for path in list(folder.glob("*")):
        if path.name not in kept:
            path.unlink()
    if folder.is_dir() and not kept:
        folder.rmdir()


def _read(path: Path) -> SavedChat:
    return read_record(path, SavedChat, CHAT_VERSION, "chat").model_copy(update={"id": path.stem})


@lru_cache(maxsize=4096)
def _title(path: Path, changed_ns: int) -> str:
    with suppress(StoredFileError):
        return _read(path).title
    return UNREADABLE


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
