"""Chats on disk: a folder for each browser, which only the secret that the browser keeps leads to."""

import re
import threading
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nybble.app.ui.chat.journal import append_piece, replay_pieces
from nybble.app.ui.chat.records import CHAT_VERSION, ID_PATTERN, ChatImage, ChatTurn, SavedChat
from nybble.app.ui.chat.search import excerpt_with
from nybble.app.ui.stored import STATE_FOLDER, StoredFileError, read_record, write_record
from nybble.display import format_bytes
from nybble.files import atomic_write

MAX_BYTES = 10**9  # of all chats, so that visitors cannot fill the disk
MAX_UNSAVED = 200
MAX_UNSAVED_IMAGE_BYTES = 256 * 2**20
JOURNAL = ".journal"
UNREADABLE = "(cannot be opened)"


class ListedChat(NamedTuple):
    id: str
    title: str
    created: float
    number: int = 1  # among those of its title, from the oldest
    excerpt: str = ""  # of what a search has found


class ChatStore:
    """Its methods use the disk. A chat that cannot be saved is held in memory, so that it can go on."""

    def __init__(self, models_dir: Path | None, max_bytes: int = MAX_BYTES) -> None:
        self._root = models_dir and models_dir / STATE_FOLDER / "chats"
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._num_bytes: int | None = None
        self._unsaved: dict[tuple[str, str], SavedChat] = {}

    def listing(self, owner: str, query: str = "") -> list[ListedChat]:
        """Those that have all the query's words, from the one that changed last."""
        with self._lock:
            unsaved = [chat for key, chat in reversed(self._unsaved.items()) if key[0] == owner]
            paths = (self._root / owner).glob("*.json") if self._root else ()
            dated = sorted(((path.stat().st_mtime_ns, path) for path in paths), reverse=True)
        chats = {chat.id: ListedChat(chat.id, chat.title, chat.created) for chat in unsaved}
        chats |= {path.stem: _listed(path, changed) for changed, path in dated if path.stem not in chats}
        counts = Counter[str]()
        for listed in sorted(chats.values(), key=lambda listed: listed.created):
            counts[listed.title] += 1
            chats[listed.id] = listed._replace(number=counts[listed.title])
        if not query.strip():
            return list(chats.values())
        found = []
        for listed in chats.values():
            with suppress(StoredFileError):
                if excerpt := excerpt_with(query, self.open(owner, listed.id) or SavedChat()):
                    found.append(listed._replace(excerpt=excerpt))
        return found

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

    def save_news(self, owner: str, chat_id: str, before: ChatTurn, now: ChatTurn) -> None:
        """What the last answer of a saved chat has gained."""
        if path := self._path(owner, chat_id):
            try:
                append_piece(path.with_suffix(JOURNAL), before, now)
            except OSError as error:
                raise _unwritable(error) from None

    def delete(self, owner: str, chat_id: str) -> None:
        with self._lock:
            self._unsaved.pop((owner, chat_id), None)
            path = self._path(owner, chat_id)
            if path and (path.is_file() or path.with_suffix("").is_dir()):
                try:
                    _remove_images(path.with_suffix(""))
                    path.with_suffix(JOURNAL).unlink(missing_ok=True)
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
        folder = path.with_suffix("")
        before = sum(map(_size, [path, *folder.glob("*")]))
        try:  # in this order, a chat never names an image that is not there
            _write_images(folder, chat.images)
            write_record(path, CHAT_VERSION, chat.record())
            path.with_suffix(JOURNAL).unlink(missing_ok=True)
            _remove_images(folder, kept={image.file for image in chat.images})
        except OSError as error:
            raise _unwritable(error) from None
        finally:
            self._num_bytes += sum(map(_size, [path, *folder.glob("*")])) - before

    def _path(self, owner: str, chat_id: str) -> Path | None:
        return self._root / owner / f"{chat_id}.json" if self._root and re.fullmatch(ID_PATTERN, chat_id) else None


def _unwritable(error: OSError) -> StoredFileError:
    return StoredFileError(f"Cannot write to the models folder: {error.strerror}.")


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
    chat = read_record(path, SavedChat, CHAT_VERSION, "chat")
    chat.id = path.stem
    chat.migrate()
    if chat.exchanges and chat.exchanges[-1].ending is None:
        replay_pieces(path.with_suffix(JOURNAL), chat.exchanges[-1])
    return chat


@lru_cache(maxsize=4096)
def _listed(path: Path, changed_ns: int) -> ListedChat:
    with suppress(StoredFileError):
        return ListedChat(path.stem, (chat := _read(path)).title, chat.created)
    return ListedChat(path.stem, UNREADABLE, changed_ns / 1e9)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
