"""A model that can see, behind a real server: the vendors' clients, the web UI, and `nybble batch`."""

import json
import subprocess

import anthropic
import ollama
import openai
import pytest
import torch
import transformers
from PIL import Image
from playwright.sync_api import expect

from tests.app.serving import EXACT_FLAGS, KEY, NYBBLE, running_server, wait_for
from tests.app.ui.browsing import Person, chromium
from tests.app.ui.events import Session
from tests.tiny import copy_of, edit_tensors
from tests.vision.test_apis import CHAT, MESSAGES, RESPONSES, A, B, body_of, encoded
from tests.vision.test_image_files import STORED, data_url, saved
from tests.vision.test_image_urls import picture_server
from tests.vision.tiny import oracle_answer, question

NAME, LENGTH = "qwen3-vl", 6


@pytest.fixture(scope="module")
def folder(seeing, tmp_path_factory):
    """Its model writes only letters, so that different tokens are different text."""
    copy = copy_of(seeing(NAME), tmp_path_factory.mktemp("letters"))
    vocabulary = transformers.AutoTokenizer.from_pretrained(copy).get_vocab()
    others = [token_id for token, token_id in vocabulary.items() if not (token.isascii() and token.isalpha())]
    edit_tensors(copy, lambda tensors: tensors["lm_head.weight"].index_fill_(0, torch.tensor(others), 0))
    return copy


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ["--api-key", KEY, "--allowed-media-domains", "a.example", "127.0.0.1", "--limit-mm-per-prompt", "image=3"]
    with running_server(folder, tmp_path_factory.mktemp("log"), *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def answer(folder):
    """transformers' text, and the length of its prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def to(messages):
        prompt, token_ids, _ = oracle_answer(folder, NAME, messages, LENGTH)
        return tokenizer.decode(token_ids, skip_special_tokens=True), len(prompt)

    return to


@pytest.mark.long
def test_the_vendors_clients(server, answer):
    (text, num_tokens), parts = answer(question(A, B, "a")), (A, B, "a")
    assert text != answer(question(B, A, "a"))[0]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    usual = {"model": client.models.list().data[0].id, "temperature": 0}
    reply = client.chat.completions.create(**body_of(CHAT, *parts), **usual, max_tokens=LENGTH)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, num_tokens)
    assert client.responses.create(**body_of(RESPONSES, *parts), **usual, max_output_tokens=LENGTH).output_text == text
    assert server.http.post("/tokenize", json=body_of(CHAT, *parts)).json()["count"] == num_tokens

    messages, body = anthropic.Anthropic(base_url=server.url, api_key=KEY).messages, body_of(MESSAGES, *parts)
    with picture_server() as host:
        body["messages"][0]["content"][0]["source"] = {"type": "url", "url": f"{host.url}/a.png"}
        assert (
            messages.create(**body, model=usual["model"], extra_body=usual, max_tokens=LENGTH).content[0].text == text
        )
        assert messages.count_tokens(**body, model=usual["model"]).input_tokens == num_tokens

    client = ollama.Client(server.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
    model, images, options = usual["model"], [saved(A), encoded(B)], {"temperature": 0, "num_predict": LENGTH}
    assert "vision" in client.show(model).capabilities
    turns = [{"role": "user", "content": "a", "images": images}]
    assert client.chat(model, turns, options=options).message.content == text
    assert client.generate(model, "a", images=images, options=options).response == text


@pytest.mark.long
def test_a_body_may_hold_a_phones_photo(server, answer):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = saved(STORED[6].copy(), exif=exif) + bytes(25 * 10**6)
    reply = server.http.post(CHAT, json=body_of(CHAT, photo, "a") | {"temperature": 0, "max_tokens": LENGTH})
    assert reply.json()["choices"][0]["message"]["content"] == answer(question(A, "a"))[0]
    assert server.http.post(CHAT, json=body_of(CHAT, A, "a" * 9 * 10**6)).status_code == 413


@pytest.mark.slow
def test_a_batch(folder, answer, tmp_path):
    bodies = [body_of(CHAT, image, "a") | {"temperature": 0, "max_tokens": LENGTH} for image in (A, B, b"%PDF")]
    lines = [json.dumps({"custom_id": index, "url": CHAT, "body": body}) for index, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(lines))
    subprocess.run([*NYBBLE, "batch", folder, tmp_path / "in", tmp_path / "out", *EXACT_FLAGS], check=False)
    *answered, refused = map(json.loads, (tmp_path / "out").read_text().splitlines())
    texts = [result["response"]["body"]["choices"][0]["message"]["content"] for result in answered]
    assert texts == [answer(question(image, "a"))[0] for image in (A, B)] and "PDF" in refused["error"]["message"]


@pytest.mark.long
def test_the_web_ui_takes_keeps_and_deletes_images(server, answer, tmp_path):
    def files():
        return sorted(path.read_bytes() for path in server.log.parent.glob("models/.nybble/chats/*/*/*"))

    def last_answer():
        return json.loads(person.exported("Export all"))["chats"][0]["exchanges"][-1]["answer"]

    (tmp_path / "a.png").write_bytes(saved(A))
    (tmp_path / "<b>.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with chromium() as browser:
        person = Person(browser, server.url)
        page = person.page
        previews, shown = page.locator("#attachments img"), page.locator(".ny-images img")
        person.set("Longest answer", LENGTH)
        page.get_by_label("Set the sampling myself").check()
        page.get_by_label("number input for Top-k").fill("1")
        page.set_viewport_size({"width": 360, "height": 700})
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach files").press("Enter")
        chooser.value.set_files([tmp_path / "a.png", tmp_path / "<b>.heic"])
        expect(page.locator("#refusals")).to_contain_text("<b>.heic is an HEIC photo")
        for kind in ("drop", "paste"):
            person.give(kind, f"{kind}.png", "image/png", saved(B))
        expect(previews).to_have_count(3)
        page.get_by_label("Remove drop.png").press("Enter")
        person.send("a")
        person.wait_for_answer(1)
        expect(previews).to_have_count(0)
        expect(shown).to_have_count(2)
        assert shown.evaluate_all("all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))") == [40, 16]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not person.accessibility_faults()
        page.set_viewport_size({"width": 800, "height": 600})
        assert last_answer() == answer(question(A, B, "a"))[0]

        page.get_by_label("Edit", exact=True).click()
        expect(box := page.locator("#history textarea")).to_have_value("a")
        box.fill("edited")
        page.locator("#history").get_by_label("Submit").click()
        expect(page.locator("#chats")).to_contain_text("edited")
        person.wait_for_answer(1)
        text = answer(question(A, B, "edited"))[0]
        assert last_answer() == text and data_url(saved(A)) in person.exported()
        person.send("more")
        person.wait_for_answer(2)
        turns = [*question(A, B, "edited"), {"role": "assistant", "content": text}, {"role": "user", "content": "more"}]
        assert last_answer() == answer(turns)[0]

        for kind in ("drop", "paste"):  # with these, the chat has one more than a prompt may
            person.give(kind, f"{kind}.png", "image/png", saved(B))
        person.send("")
        person.wait_for_answer(3)
        expect(page.locator(".ny-unseen")).to_have_count(1)
        person.reopen()
        expect(person.page.locator(".ny-images img")).to_have_count(4)
        assert files() == sorted([saved(A), saved(B)])

        [stored] = server.log.parent.glob("models/.nybble/chats/*/*/")
        stranger = Session(server.http).call("arrive", {"secret": "s" * 32, "chat": stored.name})
        assert "base64" not in json.dumps(stranger)
        person.page.once("dialog", lambda dialog: dialog.accept())
        person.press("Delete")
        wait_for(lambda: not stored.exists())
        person.leave()
