"""Stored chats, and what becomes of them on the way to the model and to the screen."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nybble.app.conversation import fit_conversation
from nybble.app.ui.chat.markdown import MATHS_MARK, inert, original
from nybble.app.ui.chat.room import ChatRoom
from nybble.app.ui.chat.store import ChatStore, ChatTurn, SavedChat, Visitor
from nybble.app.ui.chat.view import exchange_at, messages_of
from nybble.app.ui.stored import StoredFileError
from nybble.models.tokenization.tokenizer import Tokenizer
from tests.app.ui.talker import REASONING, RECITED

OWNER, ID = Visitor("a secret").owner, "0123456789abcdef"
PIECES = [
    "<b>",
    "<script>",
    "</div>",
    "<!--",
    "![a](b)",
    "&lt;",
    "`",
    "``",
    "```",
    "\n",
    "\n\n",
    "    ",
    "> ",
    "- ",
    "$$",
    "\\(",
    "\\)",
    "a",
]


@pytest.fixture
def stored(tmp_path):
    """Where version 1 keeps the chat of this secret."""
    path = tmp_path / ".nybble" / "chats" / "984ca5162200734c592148f1820b7105" / f"{ID}.json"
    path.parent.mkdir(parents=True)
    return shutil.copy(Path(__file__).parent / "fixtures" / "chat-1.json", path)


def texts(chat):
    return [message["content"][0]["text"] for message in messages_of(chat)]


def test_a_chat_of_version_1_opens(stored, tmp_path):
    store = ChatStore(tmp_path)
    assert store.titles(OWNER) == {ID: "What is 6 × 7?"}  # noqa: RUF001
    chat = store.open(OWNER, ID)
    assert (chat.system, chat.exchanges[0].reasoning) == ("Be brief.", "Six sevens.")
    assert (
        "61.5 tokens/s · first token in 250 ms · 32 of 40 prompt tokens cached · context 52 of 8,192" in texts(chat)[3]
    )
    assert [exchange_at(chat, index) for index in (0, 1, 4, 7)] == [0, None, 1, None]
    before = json.loads(stored.read_text())
    store.save(OWNER, chat)
    assert json.loads(stored.read_text()) == before
    assert stored.stat().st_mode & 0o777 == 0o600


def test_a_chat_that_nybble_0_1_wrote_opens_whole(stored, tmp_path):
    """Its server, at commit 3308b37, answered one message, refused the next, and cut the last answer short."""
    shutil.copy(Path(__file__).parent / "fixtures" / "chat-1-answered.json", stored)
    store, before = ChatStore(tmp_path), stored.read_bytes()
    chat = store.open(OWNER, ID)
    assert store.titles(OWNER) == {ID: "Recite it, s\u2019il vous plaît"}
    assert (chat.exchanges[0].reasoning, chat.exchanges[0].answer) == (REASONING, RECITED)
    shown = " ".join(texts(chat))
    assert all(text in shown for text in ("the prompt has 2031", "Cut short", "48 of 81 prompt tokens cached"))
    store.save(OWNER, chat)
    assert stored.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 3, "turns": 5}', "newer nybble"), ('{"version": 1, "exchanges": 5}', "damaged"), ("{", "damaged")],
)
def test_a_newer_or_damaged_chat_is_refused_and_kept(stored, tmp_path, content, message):
    stored.write_text(content)
    room = ChatRoom(None, ChatStore(tmp_path))
    assert list(room.store.titles(OWNER)) == [ID]
    with pytest.raises(StoredFileError, match=message):
        asyncio.run(room.settled(OWNER, ID))
    assert stored.read_text() == content


def test_nobody_reaches_the_chat_of_another(stored, tmp_path):
    store, other = ChatStore(tmp_path), Visitor("another secret").owner
    store.save(other, mine := SavedChat(exchanges=[ChatTurn(message="Mine")]))
    for chat_id in (ID, f"../{OWNER}/{ID}", str(stored.with_suffix(""))):
        assert store.open(other, chat_id) is None
        store.delete(other, chat_id)
    assert store.titles(other) == {mine.id: "Mine"} and stored.exists()


@pytest.mark.parametrize("trouble", ["no room", "no folder"])
def test_a_chat_that_cannot_be_saved_says_why_and_goes_on(stored, tmp_path, trouble):
    store = ChatStore(tmp_path, max_bytes=10) if trouble == "no room" else ChatStore(stored)
    with pytest.raises(StoredFileError, match="have reached" if trouble == "no room" else "Cannot write"):
        store.save(OWNER, chat := SavedChat(exchanges=[ChatTurn(message="Hello")]))
    assert store.open(OWNER, chat.id) == chat and chat.id in store.titles(OWNER)


def test_roles_alternate_after_a_stop_and_a_refused_message_is_left_out():
    endings = [("a", "b", "complete"), ("too long", "", "failed"), ("c", "", "stopped"), ("d", "", None)]
    chat = SavedChat(exchanges=[ChatTurn(message=m, answer=a, reasoning="hm", ending=e) for m, a, e in endings])
    assert [tuple(turn.values()) for turn in chat.turns()] == [("user", "a"), ("assistant", "b"), ("user", "c\n\nd")]


@pytest.mark.parametrize("context", [20, 100, 150, 256, 4000])
def test_only_as_many_old_turns_go_as_must(tiny, context):
    inner = transformers.AutoTokenizer.from_pretrained(tiny)
    turns = [{"role": ("user", "assistant")[index % 2], "content": f"Turn {index}"} for index in range(21)]
    system = [{"role": "system", "content": "Hm"}]
    prompts = {
        start: inner.apply_chat_template(system + turns[start:], add_generation_prompt=True)["input_ids"]
        for start in range(0, 21, 2)
    }
    start = next((start for start, prompt in prompts.items() if len(prompt) < context - context // 8), 20)
    assert fit_conversation(Tokenizer(inner), "Hm", turns, context) == (prompts[start], start)
    folded = fit_conversation(Tokenizer(inner), "Hm", turns, context, takes_system=False)[0]
    assert inner.decode(folded).startswith("user: Hm\n\nTurn")


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@example("`\n</div><img src=a>`")
def test_markdown_shows_no_tag_or_image_and_code_is_untouched(text):
    def kinds(source, html):
        blocks = MarkdownIt("commonmark", {"html": html}).parse(source)
        return [token for block in blocks for token in (block, *(block.children or ()))]

    def code(tokens):
        return [token.content for token in tokens if token.type in ("fence", "code_block", "code_inline")]

    drawn = kinds(inert(text), html=True)
    assert not {token.type for token in drawn} & {"html_block", "html_inline", "image"}
    if not re.search(r"`.*\n[ >]*<", text, re.DOTALL):  # there the backticks are shown as text
        assert code(drawn) == code(kinds(text, html=False))
    assert original(inert(text)) == text


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        ("$a$ and $ \\frac{1}{2} $ and $ x $", ["$a$", "$ \\frac{1}{2} $", "$ x $"]),
        ("From $5 to $10, or 5 $ or 10 $, or $5-$10", []),
        ("`$a$` and $$b$$ and $HOME/$USER and \\$c$", ["$$b$$"]),
        (
            "\\(a\\)\\(b\\)\n\\[\nc \\\\[2pt]\n- \\text{$d$}\n\\]",
            ["\\(a\\)", "\\(b\\)", "\\[\nc \\\\[2pt]\n- \\text{$d$}\n\\]"],
        ),
        ("It costs $$ a lot.\n\nThen $$\n\na\n\n$$", ["$$\n\na\n\n$$"]),
        ("`$$` or $$ is the id:\n```sh\necho $$ | sed 's/\\(a\\)//'\n```\nUse `\\(` and `\\)`.", []),
    ],
)
def test_maths_is_told_from_prices_and_code(text, formulas):
    assert inert(text).split(MATHS_MARK)[1::2] == formulas
