"""Every tab, on a real model."""

import json
import re
import signal

import psutil
import pytest
from playwright.sync_api import expect

from tests.app.serving import is_gone, running_server, wait_for
from tests.app.ui.browsing import Person

pytestmark = pytest.mark.slow

MODEL, RESULT = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct-4bit-rtn"
STORY = "Write a very long story about a dragon."
COUNTING = ", ".join(map(str, range(1, 40))) + ","  # the first must still be at it when the last sends
LONG_MS = 900_000


def serving(home, *flags):
    return running_server(MODEL, home, "--quantization", "int8", *flags, defaults=["--threads", "1"])


def be_greedy(person):
    person.set("Longest answer", 4000)
    person.page.get_by_label("Set the sampling myself").check()
    person.page.get_by_label("number input for Temperature").fill("0")


def test_a_walk_through_every_tab_and_a_restart(browser, tmp_path):
    with serving(tmp_path) as server:
        person = Person(browser, server.url)
        chat_and_stop(person, server)
        switch_to_four_bits(person, server)
        person.go_to("Quantize")
        person.choose("Method", "Quick rounding")
        person.press("Start quantizing")
        person.press(f"Cancel {RESULT}")
        expect(person.row(RESULT)).to_contain_text("Paused")
        person.press(f"Resume {RESULT}")
        expect(person.row(RESULT)).to_contain_text(re.compile("Quantizing layer|Measuring"), timeout=LONG_MS)
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
        wait_for(lambda: all(map(is_gone, children)), 10)
        expect(person.page.get_by_text("The server does not answer")).to_be_visible()

    with serving(tmp_path, "--port", str(server.http.base_url.port)) as server:
        person.press(f"Resume {RESULT}")  # in the tab that stayed open
        expect(person.row(RESULT)).to_contain_text("Running")
        person.reopen()
        expect(person.messages).to_have_text(["What is the capital of France?", STORY])
        read_the_report_and_serve(person, server, tmp_path / "models" / RESULT)
        compare_with_the_original(person, server)
        person.go_to("Chat")
        person.set("Longest answer", 8)
        person.send("Thank you.")
        person.wait_for_answer(3)
        expect(person.footers.last).to_contain_text(RESULT)
        person.go_to("Monitor")
        expect(person.tile("First token")).to_have_text(re.compile(r"\d m?s"))
        expect(person.page.locator(".ny-blocks .cached").first).to_be_visible()
        person.leave()
        assert "Traceback" not in server.log.read_text()


def chat_and_stop(person, server):
    be_greedy(person)
    person.send("What is the capital of France?")
    person.wait_for_answer(1)
    expect(person.answers).to_contain_text("Paris")
    person.send(STORY)
    expect(person.footers.nth(1)).to_contain_text("tokens/s")
    assert server.stats()["num_used_blocks"]
    person.stop()
    expect(person.footers.nth(1)).to_contain_text("Stopped.")
    server.wait_until_idle()
    written = person.copied(-1)
    person.reload()
    expect(person.footers).to_have_count(2)
    assert person.copied(-1) == written


def switch_to_four_bits(person, server):
    before = server.stats()["weight_bytes"]
    person.go_to("Models")
    person.page.get_by_label("4-bit").check()
    expect(person.row(MODEL)).to_contain_text("Fits as 4-bit")
    promised = re.search(r"in ([\d.]+ MB)", person.row(MODEL).inner_text())[1]
    person.press(f"Reload {MODEL}")
    expect(person.status).to_contain_text(f"4-bit · {promised}")
    assert server.stats()["weight_bytes"] < 0.7 * before


def read_the_report_and_serve(person, server, folder):
    person.go_to("Quantize")
    person.page.get_by_role("button", name=f"Report {RESULT}").click(timeout=LONG_MS)
    expect(person.tile("KL divergence")).to_be_visible()
    report = json.loads((folder / "quantization_report.json").read_text())
    expect(person.tile("KL divergence")).to_have_text(f"{report['divergence']['kl']['mean']:.3g}")
    expect(person.page.locator("#report .ny-table tr")).to_have_count(1 + 30)
    person.press(f"Serve {RESULT}")
    expect(person.status).to_contain_text(RESULT)
    assert server.stats()["model"] == RESULT


def compare_with_the_original(person, server):
    person.go_to("Compare")
    expect(person.page.get_by_label("Model A")).to_have_value(MODEL)
    expect(person.page.get_by_label("Model B")).to_have_value(RESULT)
    person.press("Run both")
    wait_for(lambda: server.engine() is None)
    person.press("Stop comparing")
    expect(person.page.get_by_text("Stopped before the end")).to_be_visible()
    wait_for(lambda: server.stats()["state"] == "ready")
    person.press("Run both")
    expect(person.page.locator(".ny-side").last.locator("mark").first).to_be_visible(timeout=LONG_MS)
    assert 0.05 < float(person.tile("KL divergence of B").inner_text()) < 1
    wait_for(lambda: server.stats()["state"] == "ready")


def test_eight_browsers_are_served_in_shared_steps(browser, tmp_path):
    with serving(tmp_path) as server:
        people = [Person(browser, server.url) for _ in range(8)]
        boxes = [person.page.get_by_label("Message", exact=True) for person in people]
        for number, person in enumerate(people):
            be_greedy(person)
            boxes[number].fill(f"I am guest {number}. Go on with this list for ever: {COUNTING}")
        for box in boxes:
            box.press("Enter")
        before = wait_for(lambda: (now := server.stats())["num_running"] == 8 and now)
        after = wait_for(lambda: (now := server.stats())["num_steps"] >= before["num_steps"] + 30 and now)
        tokens, steps = (after[key] - before[key] for key in ("num_generated_tokens", "num_steps"))
        assert tokens / steps > 6
        for person in people:
            expect(person.footers).to_contain_text("tokens/s")
        for number, person in enumerate(people):
            expect(person.messages).to_have_text([re.compile(f"I am guest {number}")])
            person.leave()
        server.wait_until_idle()
