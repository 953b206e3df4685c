"""The Chat tab and the page around it, on one real server."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from pprint import pformat

import psutil
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.adapters import write_lora
from tests.app.serving import KEY, running_server, wait_for
from tests.app.ui.browsing import Person
from tests.app.ui.events import Session
from tests.app.ui.talker import CONTEXT, CUE, REASONING, RECITED, write_thinker
from tests.quant.test_hub import COMMIT
from tests.tiny import oracle_greedy

pytestmark = pytest.mark.long

NAME, THINKER, ENDLESS = "org/talker", "org/thinker", 50000
SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 640}}
# What commit 3308b37 left in a browser: a secret and the open chat, as Gradio encrypts them. And that secret's folder.
OLD_VISITOR = (
    "AAAAAAAAAAAAAAAAAAAAAA==:U2FsdGVkX18vSdL5JrmWw4mvZ2L5HJ+RtoHzAYm1kuoKh82g8I"
    "gYFxXZ5UtfP3+nPljAHqy4No/rz1b+CPb93jiv6FGU4KWUxvYgXYWZRuDi/mVnw5UqcTfqUoe2ehB2"
)
OLD_CHAT = "5947d7c33d783f94b3b4c1a96ebc8991/0123456789abcdef.json"


@pytest.fixture(scope="module")
def adapted(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_lora(folder, talker)


@pytest.fixture(scope="module")
def start(talker, adapted, tmp_path_factory):
    """Starts a server, always on the same folders. Its hub cache has a second model."""
    home = tmp_path_factory.mktemp("home")
    cached = home / "cache" / "models--org--thinker"
    write_thinker(talker, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    flags = "--api-key", KEY, "--served-model-name", NAME, "--enable-lora", "--lora-modules", f"tuned={adapted[0]}"

    def start(*more):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("HF_HUB_CACHE", "OLLAMA_MODELS", "XDG_CACHE_HOME"):
                patch.setenv(name, str(home / "cache"))
            patch.setenv("HF_HUB_OFFLINE", "1")
            return servers.enter_context(running_server(talker, home, *flags, *more))

    with ExitStack() as servers:
        yield start


@pytest.fixture(scope="module")
def server(start):
    return start()


@pytest.fixture
def person(regular, server):
    regular.page.set_viewport_size({"width": 800, "height": 600})
    regular.go_to("Chat")
    if regular.messages.count():  # in an empty chat, nothing would show that the press has been answered
        regular.press("New chat")
    expect(regular.messages).to_have_count(0)
    regular.box.fill("")
    regular.set("System prompt", "")
    regular.set("Longest answer", 4)
    regular.page.get_by_label("Set the sampling myself").uncheck()
    pick(regular, NAME)
    yield regular
    # A failed test may leave an endless answer. One step, since a short one may end between a look and a click.
    regular.page.get_by_label("Stop", exact=True).filter(visible=True).evaluate_all("all => all[0]?.click()")
    assert not regular.foreign and not regular.errors and "Traceback" not in server.log.read_text()


@contextmanager
def engines_held(server):
    """Meanwhile no token comes."""
    children = psutil.Process(server.process.pid).children()
    for child in children:
        child.suspend()
    try:
        yield
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.resume()


@contextmanager
def in_mid_answer(person, server, text):
    """The model is held there, or it would write for as long as the browser is slow."""

    def num_generated():
        stats = server.stats()
        return sum(model["num_generated_tokens"] for model in (stats, *stats["other_models"]))

    person.set("Longest answer", ENDLESS)
    before = num_generated()
    person.send(text)
    wait_for(lambda: num_generated() > before + 50)
    with engines_held(server):
        expect(person.footers.last).to_have_text(re.compile(r"^(?!Cut short).*tokens/s"))
        yield


def pick(person, name):
    person.page.get_by_label("Chat with").select_option(name)


def say(person, text):
    """Waits until the message is answered, or refused."""
    number = person.footers.count() + 1
    person.send(text)
    expect(person.footers).to_have_count(number)
    expect(person.footers.last).to_contain_text(re.compile("first token|maximum context"))
    expect(person.page.get_by_label("Send", exact=True)).to_be_visible()


def edit(person, index, text):
    page = person.page
    typed = person.messages.nth(index).text_content()
    page.get_by_label("Edit", exact=True).nth(index).click()
    expect(box := page.get_by_label("Edited message")).to_have_value(typed)
    box.fill(text)
    page.locator("#history").get_by_label("Submit").click()


def unseen(person):
    return person.page.locator(".ny-said").evaluate_all("all => all.map(said => !!said.querySelector('.ny-unseen'))")


def assert_prompt_was(person, talker, turns):
    expect(person.footers.last).to_contain_text(f"of {len(prompt_of(talker, turns)):,} prompt tokens")


def messages_of(turns, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def prompt_of(talker, turns, system=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(talker)
    return tokenizer.apply_chat_template(messages_of(turns, system))["input_ids"]


def expected_answer(talker, turns, length, system):
    prompt = prompt_of(talker, turns, system)
    [tokens] = oracle_greedy(talker, [prompt], length)
    return transformers.AutoTokenizer.from_pretrained(talker).decode(tokens), len(prompt)


def test_a_chat_is_answered_retried_edited_reloaded_and_exported(person, talker):
    page, turns = person.page, []
    person.set("Longest answer", 12)
    person.set("System prompt", "Be brief")
    for number, text in enumerate(["What is a List<String>?", "And <b>this</b>?"], 1):
        answer, num_prompt_tokens = expected_answer(talker, [*turns, text], 12, "Be brief")
        turns += [text, answer]
        person.send(text)
        person.wait_for_answer(number)
        assert person.copied(-1) == answer
    figures = rf"first token in .* · 48 of {num_prompt_tokens} .* cached · context {num_prompt_tokens + 12} of"
    expect(person.footers.last).to_contain_text(re.compile(figures))

    person.set("Longest answer", 3)
    page.get_by_label("Retry").click()
    expect(person.footers.last).to_contain_text(f"context {num_prompt_tokens + 3} of")
    person.wait_for_answer(2)
    edit(person, 0, "Another <i>start</i>")
    person.wait_for_answer(1)

    person.reopen()
    expect(person.messages).to_have_text(["Another <i>start</i>"])
    person.press(turns[0])  # the edit has left this one whole
    expect(person.messages).to_have_text(turns[::2])
    assert f"## You\n\n```\n{turns[2]}\n```\n\n## {NAME}\n\n{answer[:6]}\n" in person.exported()
    person.page.once("dialog", lambda dialog: dialog.accept())
    person.press("Delete")
    expect(person.chats).to_have_count(1)
    [kept] = json.loads(person.exported("Export all"))["chats"]
    assert (kept["system"], kept["exchanges"][0]["message"]) == ("Be brief", "Another <i>start</i>")


def test_tags_stay_text_reasoning_is_folded_and_a_copy_is_the_original(person):
    page, asked = person.page, []
    page.on("request", lambda request: asked.append(request.url))
    person.set("Longest answer", 20)
    person.send(message := f"{CUE} <think>a</think> <script>window.ran = 1</script> <h1>List<String>")
    person.wait_for_answer(1)
    expect(person.messages).to_have_text([message])
    expect(person.answers).to_contain_text(RECITED.partition(" ![")[0])
    expect(person.answers).to_contain_text("&lt; costs $5 or $6")
    expect(person.answers.locator("pre code")).to_have_text(
        ["<p>kept &amp; shown</p>", "echo $$ <img src=/planted.png>", "<img src=/planted.png>"]
    )
    expect(person.answers.locator(".katex annotation")).to_have_text(["x^2 < y", "a - b"])
    expect(page.get_by_text(REASONING)).to_be_hidden()
    page.locator("#history").get_by_role("button", name="Thought").press("Enter")
    expect(page.get_by_text(REASONING)).to_be_visible()
    assert [person.copied(0), person.copied(1)] == [message, RECITED]
    assert page.evaluate("window.ran") is None and not page.locator("#history .message img").count()
    assert not [url for url in asked if "planted" in url]


def test_a_message_shows_is_copied_and_is_edited_as_typed(person):
    typed = (
        "    def __init__(self, *args):\n\n\t# 1. `a` \\(b\\) $$c$$ &amp; </div>\n\n```mermaid\nhttp://a.b **c**\n```"
    )
    say(person, typed)
    assert person.messages.inner_text() == person.copied(0) == typed
    assert not person.messages.locator("*").count()
    edit(person, 0, f"{typed} _more_")
    expect(person.chats.first).to_contain_text("def __init__(self, *args)")
    wait_for(lambda: person.messages.all_inner_texts() == [f"{typed} _more_"])


def test_an_edit_that_is_refused_leaves_the_chat_as_it_was(person):
    say(person, "The first")
    say(person, "The second")
    before = person.exported("Export all")
    for index, text in [(1, " "), (1, "7" * CONTEXT), (0, "77" * CONTEXT)]:
        edit(person, index, text)
        person.close_warning(re.compile("Type a|maximum context"))
        expect(person.messages).to_have_text(["The first", "The second"])
    assert person.exported("Export all") == before
    edit(person, 1, "The third")
    expect(person.messages).to_have_text(["The first", "The third"])
    person.wait_for_answer(2)


def test_chats_are_told_apart_and_searched(person):
    page = person.page
    for text in ("Twins", "a Crème brûlée", "b"):
        say(person, text)
    edit(person, 1, "a soufflé")
    expect(person.chats.first).to_have_text("Twins (2)")
    expect(person.chats.nth(1)).to_have_text("Twins")
    page.get_by_label("Search chats").fill("BRULEE twins")
    expect(person.chats).to_have_text([re.compile("a Crème brûlée")])
    person.chats.get_by_role("button").press("Enter")
    expect(person.messages).to_have_text(["Twins", "a Crème brûlée", "b"])
    page.get_by_label("Search chats").fill("nowhere")
    expect(page.get_by_text("No chat has these words")).to_be_visible()
    page.get_by_label("Search chats").fill("")
    expect(person.chats.first).to_have_text("Twins (2)")


def test_text_files_are_read_kept_with_their_chat_and_deleted_with_it(person, server, talker):
    page, text = person.page, "Zürich <b>\n```\nsecret plans\n"
    person.give("drop", "<i>.docx", "", b"PK\x03\x04\x00")
    expect(page.locator("#refusals")).to_contain_text("<i>.docx is neither plain text nor an image")
    person.give("drop", "large.log", "text/plain", b"a" * (2**20 + 1))
    expect(page.locator("#refusals")).to_contain_text("large.log is too large")
    person.give("paste", "a.png", "image/png", b"")
    expect(page.locator("#refusals")).to_contain_text("only text")
    person.give("drop", "<i>.txt", "text/plain", text.replace("\n", "\r\n").encode("utf-16"))
    person.give("paste", "b.py", "", b"\xef\xbb\xbfx = 1")
    say(person, "Read these")
    said = f"<i>.txt:\n````\n{text}````\n\nb.py:\n```\nx = 1\n```\n\nRead these"
    assert person.copied(-1) == expected_answer(talker, [said], 4, None)[0]
    assert_prompt_was(person, talker, [said])
    page.get_by_text("<i>.txt").click()
    assert page.locator(".ny-file div").first.inner_text() == text and text in person.exported()

    def holders():
        return [path for path in server.log.parent.glob("models/.nybble/*/*/*") if "secret plans" in path.read_text()]

    stranger = {"secret": "s" * 32, "chat": holders()[0].stem, "query": "secret plans"}
    assert "Read these" not in json.dumps(Session(server.http).call("arrive", stranger))
    page.once("dialog", lambda dialog: dialog.accept())
    person.press("Delete")
    expect(person.messages).to_have_count(0)
    assert not holders()


def test_an_adapter_answers_when_it_is_picked(person, talker, adapted):
    prompt = prompt_of(talker, ["Who are you?"])
    tokens = adapted[1].generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    expected = transformers.AutoTokenizer.from_pretrained(talker).decode(tokens, skip_special_tokens=True)
    person.set("Longest answer", 12)
    say(person, "Who are you?")
    assert person.copied(-1) != expected
    pick(person, "tuned")
    person.page.get_by_label("Retry").click()
    expect(person.footers).to_contain_text(re.compile("context.*tuned"))
    person.wait_for_answer(1)
    assert person.copied(-1) == expected


def test_a_picked_model_is_loaded_and_thinks_as_it_is_told(person):
    page, thinking = person.page, person.page.get_by_label("Thinking")
    expect(thinking).to_be_hidden()
    pick(person, THINKER)
    person.send("Think")
    for place in (person.status, person.footers):
        expect(place).to_contain_text(re.compile("Starting the engine|Loading the weights|Warming up"))
    person.wait_for_answer(1)
    expect(page.locator("#history").get_by_text("Thought")).to_have_count(1)
    thinking.select_option("off")
    for text in ("Think", f"{CUE}, for which the template has no switch"):
        person.press("New chat")
        expect(person.messages).to_have_count(0)
        say(person, text)
        assert person.copied(-1) == RECITED and not page.locator("#history").get_by_text("Thought").count()
    thinking.select_option("on")
    page.get_by_label("Retry").click()
    page.locator("#history").get_by_text("Thought").click()
    expect(page.get_by_text(REASONING)).to_be_visible()
    thinking.select_option("auto")


def test_each_message_that_the_model_does_not_see_is_marked_also_in_the_export(person, server, talker):
    pick(person, THINKER)
    say(person, "Hello")
    say(person, "7" * 750)
    assert unseen(person) == [False, True]
    say(person, "8" * 240)
    assert unseen(person) == [False, True, False]
    say(person, "9" * 250)
    assert unseen(person) == [True, True, True, False]
    assert_prompt_was(person, talker, ["9" * 250])

    pick(person, NAME)  # whose context has room for them
    with in_mid_answer(person, server, "On and on"):
        person.stop()
        expect(person.footers.last).to_contain_text("Stopped.")
    assert unseen(person) == [False, True, False, False, False]
    on_screen = person.page.locator(".ny-unseen, .ny-footer div").all_inner_texts()
    assert re.findall("<em>(.*)</em>", MarkdownIt().render(person.exported())) == on_screen
    assert all(words in " ".join(on_screen) for words in ("Cut short", "maximum context", "outgrown", "does not see"))


@pytest.mark.parametrize(("first", "is_seen"), [("8" * 400, False), ("8" * 20, True)], ids=["long", "short"])
def test_a_message_after_a_stopped_one_is_answered_and_sees_what_fits(person, server, talker, first, is_seen):
    pick(person, THINKER)
    say(person, "Hello")
    turns = ["Hello", person.copied(-1), "\n\n".join([first] * is_seen + ["9" * 200])]
    with engines_held(server):
        person.send(first)
        expect(person.footers.last).to_contain_text("Reading the chat")
        person.send("9" * 200)
        expect(person.page.locator("#outbox")).to_contain_text("Sent after this answer")
        person.stop()
        expect(person.footers.nth(1)).to_have_text("Stopped.")
    person.wait_for_answer(3)
    assert unseen(person) == [False, not is_seen, False]
    assert_prompt_was(person, talker, turns)


def test_settings_and_a_draft_stay_through_a_reload(person):
    page = person.page
    say(person, "Before")
    person.set("System prompt", "Not yet sent")
    person.set("Longest answer", 7)
    held = []
    page.route("**/queue/join*", lambda route: held.append(route), times=1)
    page.get_by_label("Set the sampling myself").check()
    person.set("number input for Top-k", 3)  # before the model's own values have arrived
    wait_for(lambda: page.wait_for_timeout(10) or held)[0].continue_()
    expect(page.get_by_label("number input for Temperature")).to_have_value("0")  # the model's own
    expect(page.get_by_label("number input for Top-k")).to_have_value("3")
    person.set("number input for Temperature", 0.25)
    pick(person, "tuned")
    person.give("drop", "kept.txt", "text/plain", b"A line")
    expect(page.locator("#attachments li:not([aria-busy])")).to_have_count(1)
    person.box.fill("Half a thought")
    person.reload()
    expect(page.get_by_role("button", name="Settings")).to_contain_text("system prompt, 7 tokens, temperature 0.25")
    expect(page.get_by_label("Chat with")).to_have_value("tuned")
    pick(person, NAME)
    person.box.press("Enter")
    person.wait_for_answer(2)
    chat = json.loads(person.exported("Export all"))["chats"][0]
    last = chat["exchanges"][-1]
    assert (chat["system"], last["message"], last["files"][0]["text"]) == ("Not yet sent", "Half a thought", "A line")
    assert (last["figures"]["num_tokens"], last["figures"]["model"]) == (7, NAME)


@pytest.mark.parametrize("trouble", ["offline", "lost request"])
def test_a_message_is_sent_once_the_page_can(person, trouble):
    if trouble == "offline":
        person.context.set_offline(True)
    else:
        person.page.route("**/queue/join*", lambda route: route.abort(), times=1)
    person.send(trouble)
    if trouble == "offline":
        expect(person.page.get_by_text("Sent once the server answers")).to_be_visible()
        person.context.set_offline(False)
    expect(person.footers).to_contain_text("Cut short")
    expect(person.messages).to_have_text([trouble])


def test_a_message_on_its_way_is_not_lost_with_the_chat_that_is_left(person):
    held = []
    person.page.route("**/queue/join*", lambda route: held.append(route), times=1)
    with person.page.expect_request("**/queue/join*"):
        person.send("On its way")
    person.press("New chat")
    expect(person.box).to_have_value("On its way")
    with person.page.expect_event("load"):  # Gradio reloads the page after a lost request
        held[0].abort()
    person.wait_for_tabs()
    expect(person.box).to_have_value("On its way")


def test_a_message_that_comes_twice_is_taken_once(server):
    session, visitor = Session(server.http), {"secret": "d" * 32, "model": NAME}
    message_id = session.say("Once", visitor, "", 2)
    session.output()
    for chat_id in ("", message_id):
        session.say("Once", visitor | {"chat": chat_id}, "", 2, message_id=message_id)
        state, history, listed = session.output()["data"][:3]
        assert (state["chat"], state["message"], len(history), listed.count("<li>")) == (message_id, message_id, 3, 1)


def test_two_first_screens_take_messages_and_each_chat_is_reachable_from_both(browser, server):
    person, held, pages = Person(browser, server.url, opens_tab=False), [], []
    person.context.route("**/ui/tabs", lambda route: held.append(route))
    for text, url in (("Recite one", server.url), ("Recite two", server.url.replace("//", f"//me:{KEY}@"))):
        person.open_tab(is_patient=False, url=url)
        expect(person.box).to_be_focused()  # from the first frame that is drawn
        person.page.keyboard.type(f"{text}\nand mo")
        expect(person.page.get_by_text("Sent once the page has loaded")).to_be_visible()
        pages.append((person.page, text))
    assert not person.accessibility_faults()
    for route in held:
        route.continue_()
    person.context.unroute("**/ui/tabs")  # or each of Gradio's hundreds of files would wait for Playwright
    for page, text in pages:
        expect(page.locator(".ny-footer").last).to_contain_text("first token")
        expect(page.locator(".ny-typed")).to_have_text([text])
    person.page.keyboard.type("re")
    expect(person.box).to_have_value("and more")
    for page, _ in pages:
        page.get_by_label("Search chats").fill("recite")
        expect(page.locator("#chats li")).to_have_count(2)
    person.leave()


def test_a_browser_and_a_chat_of_nybble_0_1_find_each_other_and_closing_the_tab_stops_an_answer(browser, server):
    path = server.log.parent / "models" / ".nybble" / "chats" / OLD_CHAT
    path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "fixtures" / "chat-1-answered.json", path)
    person = Person(browser, server.url, opens_tab=False)
    person.context.add_init_script(f"location.host && localStorage.setItem('nybble-visitor-1', '{OLD_VISITOR}')")
    person.open_tab()
    exchanges = json.loads(path.read_text())["exchanges"]
    expect(person.messages).to_have_text([exchange["message"] for exchange in exchanges])
    assert person.copied(1) == RECITED and unseen(person) == [False, True, False]
    expect(person.footers.last).to_contain_text("48 of 81 prompt tokens cached")
    pick(person, NAME)
    with in_mid_answer(person, server, "Go on"):
        person.leave()
        wait_for(lambda: json.loads(path.read_text())["exchanges"][-1]["ending"] == "stopped")
    server.wait_until_idle()
    assert json.loads(path.read_text())["system"] == "Be brief."


def test_a_new_chat_stops_the_answer_and_stays_empty(person, server):
    with in_mid_answer(person, server, "Left behind"):
        person.send("Waiting")
        person.press("New chat")
        expect(person.messages).to_have_count(0)
    server.wait_until_idle()
    expect(person.box).to_have_value("Waiting")
    person.set("Longest answer", 4)
    say(person, "Anew")
    expect(person.messages).to_have_text(["Anew"])
    person.press("Left behind")
    expect(person.footers).to_contain_text("Stopped.")


def test_an_answer_is_not_stopped_by_another_tab_or_an_empty_message(server):
    first, second, visitor = Session(server.http), Session(server.http), {"secret": "t" * 32, "model": NAME}
    visitor["chat"] = first.say("Go on and on", visitor, "", ENDLESS)
    wait_for(lambda: server.stats()["num_running"])
    second.call("start_anew", visitor)
    second.say(" ", visitor)
    assert "Type a message" in second.output()["data"][0]["refusal"]
    assert not second.call("stop", visitor)["data"][0]["is_answering"]  # as after a broken connection
    assert "Stopped." not in json.dumps(second.call("arrive", visitor))
    first.join("stop", visitor)
    server.wait_until_idle()


def test_the_chat_is_sent_once_while_its_prompt_is_read(server):
    session, visitor, lines = Session(server.http), {"secret": "w" * 32, "model": NAME}, []
    with engines_held(server):
        session.say("Hi " * 100 + "the end", visitor, "", 2)
        for line in session.lines():
            lines += [line] if "process_generating" in line else []
            if len(lines) == 4:
                break
    assert ["the end" in line for line in lines] == [True, False, False, False]
    server.wait_until_idle()


def test_eight_sessions_share_their_steps(server):
    sessions = [(Session(server.http), {"secret": f"{number:032}", "model": NAME}) for number in range(8)]
    for number, (session, visitor) in enumerate(sessions):
        session.say(f"I am {number}", visitor, "", ENDLESS)
    before = wait_for(lambda: (now := server.stats())["num_running"] == 8 and now)
    after = wait_for(lambda: (now := server.stats())["num_steps"] > before["num_steps"] + 50 and now)
    num_tokens, num_steps = (after[key] - before[key] for key in ("num_generated_tokens", "num_steps"))
    assert num_tokens == 8 * num_steps
    for session, visitor in sessions:
        session.join("stop", visitor)
    assert all("error" not in session.output() for session, _ in sessions)
    server.wait_until_idle()


def test_a_refused_visit_gets_a_page_and_a_program_gets_json(server, person):
    refusal = server.http.get("/", headers={"Authorization": "", "Accept": "text/html,*/*"})
    assert refusal.status_code == 401 and "Basic" in refusal.headers["www-authenticate"]
    with person.context.new_page() as page:
        page.set_content(refusal.text)  # with no dialog to cancel, Chromium would show an error of its own
        expect(page.get_by_role("link", name="Sign in")).to_be_visible()
        assert page.goto(f"{server.url}/<b>chat").status == 404
        expect(page.get_by_role("main")).to_contain_text("There is no GET /<b>chat")
    assert server.http.get("/stats", headers={"Authorization": ""}).json()["error"]["code"] == "invalid_api_key"


def test_the_keyboard_alone_chats_and_reaches_every_tab(person):
    page = person.page

    def reach(target, key):
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                assert target.evaluate("element => element.matches(':focus-visible')")
                return
            page.keyboard.press(key)
        pytest.fail(f"{key} does not reach {target}")

    person.box.focus()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    person.wait_for_answer(1)
    assert person.messages.inner_text() == "a\nb"
    for label in ("Attach files", "Chat with", "Send"):
        reach(page.get_by_label(label, exact=True), "Tab")
    for label in ("Retry", "Edit"):
        reach(page.get_by_label(label, exact=True), "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Edited message")).to_have_value("a\nb")
    reach(page.locator("#history").get_by_label("Cancel"), "Tab")
    page.keyboard.press("Enter")
    page.get_by_role("tab").first.focus()
    for tab in page.get_by_role("tab").all():
        reach(tab, "Tab")
        page.keyboard.press("Enter")
        expect(tab).to_have_attribute("aria-selected", "true")


def test_every_tab_fits_and_axe_finds_nothing_serious(person):
    """On a light phone and a dark desktop. test_browser.py has the other two looks of each tab but Chat."""
    page, faults = person.page, {}
    assert not person.accessibility_faults()  # of an empty chat
    say(person, f"{CUE} it")
    page.locator("#history").get_by_text("Thought").click()
    person.give("drop", "a.txt", "text/plain", b"A line")
    say(person, "7" * CONTEXT)
    sides = "all => all.map(button => Math.min(button.offsetWidth, button.offsetHeight))"
    for look in product(SIZES, ("dark", "light")):
        person.look_at(SIZES[look[0]], look[1])
        person.go_to("Chat")
        expect(page.get_by_label("Send", exact=True)).to_be_in_viewport(ratio=1)
        assert min(page.locator("#chat button:visible").evaluate_all(sides)) >= 24
        tabs = page.get_by_role("tab").all()
        for tab in tabs if look in (("phone", "light"), ("desktop", "dark")) else tabs[:1]:
            tab.click()
            expect(tab).to_have_attribute("aria-selected", "true")
            faults[tab.inner_text(), look] = person.accessibility_faults()
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), tab
    assert len(faults) == 14 and not any(faults.values()), pformat(faults)


def test_after_a_crash_nothing_is_lost_and_a_stop_in_mid_answer_is_quiet(person, server, start):
    """The last here, since its server is gone."""
    with in_mid_answer(person, server, "Until the crash"):
        server.process.kill()
    expect(person.page.get_by_text("The server does not answer")).to_be_visible()
    shown = person.copied(-1)
    person.set("Longest answer", 4)
    person.send("After it")
    server = start("--port", str(server.http.base_url.port), "--shutdown-timeout", "0")
    expect(person.footers.nth(1)).to_contain_text("Cut short")
    expect(person.footers.first).to_contain_text("This answer was not finished.")
    assert shown and person.copied(1).startswith(shown)

    with in_mid_answer(person, server, "Until the stop"):
        server.process.terminate()
    assert server.process.wait(120) == 0 and "Traceback" not in server.log.read_text()
