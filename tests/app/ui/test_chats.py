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
from nybble.app.ui.chat.export import as_markdown
from nybble.app.ui.chat.markdown import MATHS_MARK, inert
from nybble.app.ui.chat.records import ChatTurn, SavedChat, TextFile
from nybble.app.ui.chat.room import ChatRoom
from nybble.app.ui.chat.store import ChatStore
from nybble.app.ui.chat.view import exchange_at, messages_of
from nybble.app.ui.stored import StoredFileError
from nybble.models.tokenization.tokenizer import Tokenizer
from tests.app.ui.talker import REASONING, RECITED

OWNER, ID = "984ca5162200734c592148f1820b7105", "0123456789abcdef"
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
    path = tmp_path / ".nybble" / "chats" / OWNER / f"{ID}.json"
    path.parent.mkdir(parents=True)
    return shutil.copy(Path(__file__).parent / "fixtures" / "chat-1.json", path)


def texts(chat):
    return [message["content"][0]["text"] for message in messages_of(chat)]


def titles(store, owner=OWNER, query=""):
    return {listed.id: listed.title for listed in store.listing(owner, query)}


def assert_nothing_is_lost_by_saving(store, chat, path):
    before = json.loads(path.read_text())
    store.save(OWNER, chat)
    after = json.loads(path.read_text())
    assert (before.pop("version"), after["version"]) == (1, 3) and store.open(OWNER, ID) == chat
    for old, new in zip(before.pop("exchanges"), after["exchanges"], strict=True):
        assert old.items() <= new.items()
    assert before.items() <= after.items()


def test_a_chat_of_version_1_opens(stored, tmp_path):
    store = ChatStore(tmp_path)
    assert titles(store) == {ID: "What is 6 × 7?"}  # noqa: RUF001
    chat = store.open(OWNER, ID)
    assert (chat.system, chat.exchanges[0].reasoning) == ("Be brief.", "Six sevens.")
    assert (
        "61.5 tokens/s · first token in 250 ms · 32 of 40 prompt tokens cached · context 52 of 8,192" in texts(chat)[3]
    )
    assert [exchange_at(chat, index) for index in (0, 1, 4, 7)] == [0, None, 1, None]
    assert_nothing_is_lost_by_saving(store, chat, stored)
    assert stored.stat().st_mode & 0o777 == 0o600


def test_a_chat_that_nybble_0_1_wrote_opens_whole(stored, tmp_path):
    """Its server, at commit 3308b37, answered one message, refused the next, and cut the last answer short."""
    shutil.copy(Path(__file__).parent / "fixtures" / "chat-1-answered.json", stored)
    store, before = ChatStore(tmp_path), stored.read_bytes()
    chat = store.open(OWNER, ID)
    assert titles(store) == {ID: "Recite it, s\u2019il vous plaît"}
    assert (chat.exchanges[0].reasoning, chat.exchanges[0].answer) == (REASONING, RECITED)
    shown = " ".join(texts(chat))
    assert all(text in shown for text in ("the prompt has 2031", "Cut short", "48 of 81 prompt tokens cached"))
    assert [exchange.is_unseen for exchange in chat.exchanges] == [False, True, False]
    assert stored.read_bytes() == before
    assert_nothing_is_lost_by_saving(store, chat, stored)


@pytest.mark.parametrize(("num_dropped", "num_unseen"), [(2, 1), (4, 4)])
def test_the_count_of_version_1_becomes_marks(stored, tmp_path, num_dropped, num_unseen):
    """It left a refused message out, and joined a stopped one to the next."""
    endings = [("b", "complete"), ("", "stopped"), ("", "stopped"), ("b", "length"), ("b", "complete"), ("", "failed")]
    exchanges = [{"message": "a", "answer": answer, "ending": ending} for answer, ending in endings]
    exchanges[4]["figures"] = {"model": "m", "context": 9, "num_prompt_tokens": 5, "num_dropped_messages": num_dropped}
    stored.write_text(json.dumps({"version": 1, "exchanges": exchanges}))
    unseen = [exchange.is_unseen for exchange in ChatStore(tmp_path).open(OWNER, ID).exchanges]
    assert unseen == [*(index < num_unseen for index in range(5)), True]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 4, "turns": 5}', "newer nybble"), ('{"version": 1, "exchanges": 5}', "damaged"), ("{", "damaged")],
)
def test_a_newer_or_damaged_chat_is_refused_and_kept(stored, tmp_path, content, message):
    stored.write_text(content)
    room = ChatRoom(None, ChatStore(tmp_path), None)
    assert list(titles(room.store)) == [ID]
    with pytest.raises(StoredFileError, match=message):
        asyncio.run(room.settled(OWNER, ID))
    assert stored.read_text() == content


def test_nobody_reaches_the_chat_of_another(stored, tmp_path):
    store, other = ChatStore(tmp_path), "0" * 32
    store.save(other, mine := SavedChat(exchanges=[ChatTurn(message="Mine")]))
    for chat_id in (ID, f"../{OWNER}/{ID}", str(stored.with_suffix(""))):
        assert store.open(other, chat_id) is None
        store.delete(other, chat_id)
    assert titles(store, other) == {mine.id: "Mine"} and not titles(store, other, "sevens 42") and stored.exists()


@pytest.mark.parametrize("trouble", ["no room", "no folder"])
def test_a_chat_that_cannot_be_saved_says_why_and_goes_on(stored, tmp_path, trouble):
    store = ChatStore(tmp_path, max_bytes=10) if trouble == "no room" else ChatStore(stored)
    with pytest.raises(StoredFileError, match="have reached" if trouble == "no room" else "Cannot write"):
        store.save(OWNER, chat := SavedChat(exchanges=[ChatTurn(message="Hello")]))
    assert store.open(OWNER, chat.id) == chat and chat.id in titles(store, query="hello")


def test_an_answer_that_a_crash_cut_off_is_read_from_its_journal(tmp_path):
    store, chat = ChatStore(tmp_path), SavedChat(exchanges=[turn := ChatTurn(id="a", message="Hi")])
    store.save(OWNER, chat)
    for answer in ("", "Ça\u2028\n", "Ça\u2028\nva"):
        before, turn = turn, turn.model_copy(update={"reasoning": "Hm", "answer": answer})
        store.save_news(OWNER, chat.id, before, turn)
    [journal] = tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes() + b'{"version":1,"turn":"a","answer":"\xc3')
    assert ChatStore(tmp_path).open(OWNER, chat.id).exchanges == [turn] and journal.stat().st_mode & 0o777 == 0o600
    store.delete(OWNER, chat.id)
    assert not list(journal.parent.iterdir())


@pytest.mark.parametrize(
    ("query", "excerpt"),
    [
        ("STRASSE cafe", "… two three the Straße four Café plan.txt: 東京の会議"),
        ("会議", "… four Café plan.txt: 東京の会議"),
        ("straße tea", None),
        (".*", None),
    ],
)
def test_a_search_finds_the_chats_with_all_its_words(tmp_path, query, excerpt):
    file = TextFile(name="plan.txt", text="東京の会議")
    turn = ChatTurn(message="one two\nthree the Straße four", answer="Café", files=[file])
    (store := ChatStore(tmp_path)).save(OWNER, SavedChat(exchanges=[turn]))
    assert [listed.excerpt for listed in store.listing(OWNER, query)] == ([excerpt] if excerpt else [])


@given(st.lists(st.sampled_from([*PIECES, "*", "#", "~~~"]), min_size=1, max_size=8).map("".join))
def test_an_export_shows_a_message_as_typed_and_no_answer_hides_what_follows(text):
    turn = ChatTurn(message=text, answer=text, reasoning=text, ending="stopped")
    exported = as_markdown(SavedChat(exchanges=[turn]))
    parser = MarkdownIt("commonmark")
    blocks = parser.parse(exported)
    assert next(block.content for block in blocks if block.type == "fence") == text.removesuffix("\n") + "\n"
    assert parser.render(exported).endswith("<p><em>Stopped.</em></p>\n")
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    assert not kinds & {"html_block", "html_inline", "image"}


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
    assert re.sub(r"&#00000(\d\d);", lambda found: chr(int(found[1])), inert(text).replace(MATHS_MARK, "")) == text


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
