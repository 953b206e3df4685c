"""The Chat tab and the page around it, on one real server."""

import json
import re

import pytest
import transformers
from playwright.sync_api import expect

from tests.app.serving import KEY, running_server, wait_for
from tests.app.ui.browsing import Person
from tests.app.ui.events import Session
from tests.app.ui.talker import CONTEXT, CUE, REASONING, RECITED
from tests.tiny import oracle_greedy

pytestmark = pytest.mark.long

NAME, ENDLESS = "org/talker", 50000


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    flags = "--api-key", KEY, "--served-model-name", NAME
    with running_server(talker, tmp_path_factory.mktemp("home"), *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def person(regular):
    regular.go_to("Chat")
    if regular.messages.count():  # in an empty chat, nothing would show that the press has been answered
        regular.press("New chat")
    expect(regular.messages).to_have_count(0)
    regular.set("System prompt", "")
    yield regular
    assert not regular.foreign and not regular.errors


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
    page.get_by_label("Edit").first.click()
    expect(page.locator("#history textarea")).to_have_value(turns[0])
    page.locator("#history textarea").fill("Another <i>start</i>")
    page.locator("#history").get_by_label("Submit").click()
    person.wait_for_answer(1)

    person.reopen()
    expect(person.messages).to_have_text(["Another <i>start</i>"])
    person.page.locator("#chats").get_by_text(turns[0]).click()  # the edit has left this one whole
    expect(person.messages).to_have_text(turns[::2])
    with person.page.expect_download() as download:
        person.press("Export")
    assert f"## You\n\n{turns[2]}\n\n## {NAME}\n\n{answer[:6]}\n" in download.value.path().read_text()
    person.page.once("dialog", lambda dialog: dialog.accept())
    person.press("Delete")
    expect(person.page.locator("#chats label")).to_have_count(1)
    with person.page.expect_download() as download:
        person.press("Export all")
    [kept] = json.loads(download.value.path().read_text())["chats"]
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
    page.get_by_text("Thought").click()
    expect(page.get_by_text(REASONING)).to_be_visible()
    assert [person.copied(0), person.copied(1)] == [message, RECITED]
    assert page.evaluate("window.ran") is None and not page.locator("#history .message img").count()
    assert not [url for url in asked if "planted" in url]


def test_three_people_stream_at_once_and_stopping_or_leaving_frees_the_blocks(person, browser, server, talker):
    second, third = (Person(browser, server.url) for _ in range(2))
    people = {"One": person, "Two": second, "Three": third}
    for visitor in people.values():
        visitor.set("Longest answer", ENDLESS)
    for name, visitor in people.items():
        visitor.send(name)
        expect(visitor.footers).to_contain_text("tokens/s")
    assert server.stats()["num_running"] == 3
    third.page.close()
    wait_for(lambda: server.stats()["num_running"] == 2)
    for visitor in (person, second):
        visitor.stop()
        expect(visitor.footers).to_contain_text("Stopped.")
    server.wait_until_idle()

    third.open_tab()
    for name, visitor in people.items():
        expect(visitor.footers).to_contain_text("Stopped.")
        turns = [name, visitor.copied(1), "Go on"]
        visitor.set("Longest answer", 4)
        visitor.send("Go on")
        visitor.wait_for_answer(2)
        # The stopped answer has any length, and now and then transformers would break a near tie the other way.
        reply = server.http.post("/v1/chat/completions", json={"messages": messages_of(turns), "max_tokens": 4}).json()
        expect(visitor.footers.last).to_contain_text(f"of {len(prompt_of(talker, turns)):,} prompt tokens")
        assert visitor.copied(-1) == reply["choices"][0]["message"]["content"]
    expect(second.page.locator("#chats label")).to_have_text(["Two"])
    second.leave()
    third.leave()


def test_a_new_chat_stops_the_answer_and_stays_empty(person, server):
    person.set("Longest answer", ENDLESS)
    person.send("Left behind")
    expect(person.footers).to_contain_text("tokens/s")
    person.press("New chat")
    server.wait_until_idle()
    person.page.wait_for_timeout(1000)  # for any late redraw of the chat that was left
    assert person.messages.count() == 0
    person.page.locator("#chats").get_by_text("Left behind").click()
    expect(person.footers).to_contain_text("Stopped.")


def test_an_answer_is_not_stopped_by_another_tab_or_an_empty_message(server):
    first, second, visitor = Session(server.http), Session(server.http), {"secret": "t" * 32}
    first.join("send", "Go on and on", visitor, "", ENDLESS)
    wait_for(lambda: server.stats()["num_running"])
    [(_, chat_id)] = second.call("arrive", visitor)["data"][3]["choices"]
    visitor["chat"] = chat_id
    second.call("turn_to", visitor, "")
    assert "Type a message" in second.call("send", " ", visitor)["error"]
    assert second.call("stop", visitor)["data"][0]["submit_btn"]  # as after a broken connection
    assert "Stopped." not in json.dumps(second.call("arrive", visitor))
    first.join("stop", visitor)
    server.wait_until_idle()


def test_eight_sessions_share_their_steps(server):
    sessions = [(Session(server.http), {"secret": f"{number:032}"}) for number in range(8)]
    for number, (session, visitor) in enumerate(sessions):
        session.join("send", f"I am {number}", visitor, "", ENDLESS)
    before = wait_for(lambda: (now := server.stats())["num_running"] == 8 and now)
    after = wait_for(lambda: (now := server.stats())["num_steps"] > before["num_steps"] + 50 and now)
    num_tokens, num_steps = (after[key] - before[key] for key in ("num_generated_tokens", "num_steps"))
    assert num_tokens == 8 * num_steps
    for session, visitor in sessions:
        session.join("stop", visitor)
    assert all("error" not in session.output() for session, _ in sessions)
    server.wait_until_idle()


def test_a_chat_that_outgrows_the_context_says_so_and_one_huge_message_spoils_nothing(server):
    session, visitor, footers = Session(server.http), {"secret": "s" * 32}, []
    for message in ("1" * 100, "2" * CONTEXT, "Hi"):
        if message == "Hi":  # as if the answers so far had been long
            [path] = server.log.parent.glob(f"models/.nybble/chats/*/{visitor['chat']}.json")
            stored = json.loads(path.read_text())
            stored["exchanges"][0]["answer"] = "4" * CONTEXT
            path.write_text(json.dumps(stored))
        session.call("send", message, visitor, "", 2)
        visitor, history = session.call("arrive", session.kept)["data"][:2]
        footers.append(history[-1]["content"][0]["text"])
    assert "outgrown" not in footers[0] and f"maximum context length is {CONTEXT}" in footers[1]
    assert "no longer sees its first 2 messages" in footers[2] and "first token" in footers[2]
