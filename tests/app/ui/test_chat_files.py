"""A chat's images and text files."""

import asyncio
import io
import json

import pytest
from PIL import Image

from nybble.app.ui.chat import attachments
from nybble.app.ui.chat.attachments import chat_image, text_file
from nybble.app.ui.chat.records import ChatTurn, SavedChat
from nybble.app.ui.chat.room import ChatRoom
from nybble.app.ui.chat.store import ChatStore
from nybble.app.ui.stored import StoredFileError
from nybble.errors import RequestError

OWNER = "0" * 32


def png(colour, size=(60, 40)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat_of(*colours):
    return SavedChat(exchanges=[ChatTurn(message="", images=[chat_image(png(colour), "a")]) for colour in colours])


def files(folder):
    return sorted(path.read_bytes() for path in folder.rglob("*.png"))


def test_images_are_kept_for_as_long_as_a_chat_has_them(tmp_path):
    store, chat = ChatStore(tmp_path), chat_of("red", "blue")
    store.save(OWNER, chat)
    [path] = tmp_path.rglob("*.json")
    assert json.loads(path.read_text())["version"] == 3  # an earlier release would save it without them
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.png")} == {0o600}
    assert asyncio.run(ChatRoom(None, ChatStore(tmp_path), None).settled(OWNER, chat.id)) == chat
    first = chat.exchanges[0].images
    store.save(OWNER, copy := SavedChat(exchanges=[ChatTurn(message="An edit", images=first)]))
    del chat.exchanges[1]
    store.save(OWNER, chat)
    assert files(tmp_path) == [png("red")] * 2
    store.delete(OWNER, chat.id)
    assert files(tmp_path) == [png("red")] and [listed.id for listed in store.listing(OWNER)] == [copy.id]


def test_images_count_towards_the_stores_size_and_an_unsaved_chat_keeps_its_own(tmp_path):
    large = chat_image(png("red") + bytes(10**5), "a")
    ChatStore(tmp_path).save(OWNER, SavedChat(exchanges=[ChatTurn(message="", images=[large])]))
    store, chat = ChatStore(tmp_path, max_bytes=10**5), chat_of("blue")
    with pytest.raises(StoredFileError, match="have reached"):
        store.save(OWNER, chat)
    assert store.open(OWNER, chat.id).images[0].data == png("blue")


def test_a_large_file_is_kept_as_an_upright_jpeg(monkeypatch):
    monkeypatch.setattr(attachments, "MAX_KEPT_BYTES", 10)
    monkeypatch.setattr(attachments, "MAX_KEPT_PIXELS", 600)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(file := io.BytesIO(), "PNG", exif=exif)
    kept = Image.open(io.BytesIO(chat_image(file.getvalue(), "a").data))
    assert (kept.format, kept.size, dict(kept.getexif())) == ("JPEG", (20, 30), {})


def test_a_files_comment_stays_out_of_its_preview():
    Image.new("RGB", (60, 40)).save(file := io.BytesIO(), "GIF", comment=b"a" * 2**17)
    assert len(chat_image(file.getvalue(), "a").preview) < 2**12


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_reads_the_same_however_it_was_saved(encoding, newline):
    text = "name;price\nCafé 東京;5 €\n\x1b[31m\tlog\x0c\n"
    assert text_file(text.replace("\n", newline).encode(encoding), "a.csv").text == text


REFUSED = {
    "a.txt is not UTF-8 at byte 3": "Café noir".encode("cp1252"),
    "a.txt is empty": b"\xef\xbb\xbf\r\n",
    "may take 1 MiB": b"a" * (2**20 + 1),
    "neither plain text": b"PK\x03\x04\x14\x00\x06\x00\xff" * 2**17,
    "plain text nor": b"%PDF-1.4\n1 0 obj",
    "Save it as text": rb"{\rtf1\ansi Hello}",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_text_file_is_refused_by_name(message):
    with pytest.raises(RequestError, match=message):
        text_file(REFUSED[message], "a.txt")
