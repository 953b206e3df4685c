"""Images in each API's body, with no server between. `LLM.chat` says what the prompt must be."""

import base64
import json
from types import SimpleNamespace

import pytest

from nybble import LLM, RequestError, SamplingParams
from nybble.app.api import body_size, tokenization
from nybble.app.api.ollama.cards import show_card
from nybble.app.api.ollama.routes import ANSWERS
from nybble.app.api.service import REPLIES
from nybble.app.api.validation import validate
from nybble.app.chat.images import ImageFile
from nybble.app.hosting.catalog import ModelEntry
from nybble.engine.options import EngineOptions
from tests.app.chat.templates import served
from tests.tiny import EXACT
from tests.vision.test_image_files import data_url, png_header, saved
from tests.vision.tiny import picture, question

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
A, B = picture(0), picture(1, 16, 16)


def encoded(image):
    return base64.b64encode(saved(image)).decode()


def part(path, given):
    if isinstance(given, str):
        return {"type": "input_text" if path == RESPONSES else "text", "text": given}
    data = given if isinstance(given, bytes) else saved(given)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {
        CHAT: {"type": "image_url", "image_url": {"url": data_url(data), "detail": "auto"}},
        RESPONSES: {"type": "input_image", "image_url": data_url(data), "detail": "auto"},
        MESSAGES: {"type": "image", "source": source},
    }[path]


def body_of(path, *parts):
    turns = [{"role": "user", "content": [part(path, given) for given in parts]}]
    return {"input" if path == RESPONSES else "messages": turns}


@pytest.fixture(scope="module")
def llm(seeing):
    return LLM(seeing("qwen3-vl"), **EXACT, limit_mm_per_prompt={"image": 20})


@pytest.fixture(scope="module")
def model(llm):
    return served(llm._engine)


def prompt_of(model, path, body):
    kind = (REPLIES | ANSWERS)[path]
    return kind(model, validate(kind.BODY, body)).requests[0].prompt


def expected(llm, messages):
    return llm.chat(messages, SamplingParams(max_tokens=0))[0].prompt_token_ids


def widths(prompt):
    """In tokens, which tells A from B."""
    return [run.image.layout.grid[1] for run in prompt.images.runs]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_images_keep_their_place_among_the_text(llm, model, path):
    for parts in (["a", A, "b", B, "c"], [B, A, "a"], [A]):
        body, wanted = body_of(path, *parts), expected(llm, question(*parts))
        assert prompt_of(model, path, body) == wanted
        assert tokenization.render(model, validate(REPLIES[path].BODY, body)) == {"token_ids": wanted}


def test_an_image_that_is_sent_as_a_file_is_seen(llm, model):
    file = {"filename": "a.png", "file_data": data_url(saved(A))}
    for path, given in ((CHAT, {"type": "file", "file": file}), (RESPONSES, {"type": "input_file", **file})):
        turns = [{"role": "user", "content": [given]}]
        assert prompt_of(model, path, {"input": turns, "messages": turns}) == expected(llm, question(A))


def test_images_in_tool_results(llm, model):
    ask = {"role": "user", "content": "Look"}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {}}}]}
    wanted = expected(llm, [ask, call, question("a", A, B)[0] | {"role": "tool", "tool_call_id": "c"}])
    results = {path: [part(path, given) for given in ("a", A, B)] for path in (CHAT, RESPONSES, MESSAGES)}
    turns = {
        CHAT: [call, {"role": "tool", "tool_call_id": "c", "content": results[CHAT]}],
        RESPONSES: [
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": results[RESPONSES]},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": results[MESSAGES]}]},
        ],
    }
    for path, rest in turns.items():
        body = {"input" if path == RESPONSES else "messages": [ask, *rest]}
        assert (prompt := prompt_of(model, path, body)) == wanted and widths(prompt) == [5, 2]
        assert len(list(body_size.images_in(body))) == 2


def test_ollamas_images_go_first_or_where_their_tags_are(llm, model):
    for text, parts in (("a", [A, B, "a"]), ("a[img]b[img]", ["a", A, "b", B]), ("a[img]", [B, "a", A]), ("", [A, B])):
        images, wanted = [encoded(A), encoded(B)], expected(llm, question(*parts))
        turns = [{"role": "user", "content": text, "images": images}]
        assert prompt_of(model, "/api/chat", {"messages": turns}) == wanted
        assert prompt_of(model, "/api/generate", {"prompt": text, "images": images}) == wanted


def test_ollamas_context_may_come_before_an_image_and_cannot_hold_one(model):
    prompt = prompt_of(model, "/api/generate", {"prompt": "a", "images": [encoded(A)], "context": [7] * 50})
    places = [index for index, token_id in enumerate(prompt) if token_id == model.info.vision.image_token_id]
    assert [list(range(run.start, run.end)) for run in prompt.images.runs] == [places]
    for body, message in (({"context": list(prompt)}, "/api/chat"), ({"images": [encoded(A)], "raw": True}, "raw")):
        with pytest.raises(RequestError, match=message):
            prompt_of(model, "/api/generate", {"prompt": "b", **body})


def test_ollama_leaves_out_old_turns_with_their_images(model):
    old = [{"role": "user", "images": [encoded(B)] * 8}, {"role": "assistant", "content": "a"}]
    body = {"messages": [*old * 4, {"role": "user", "images": [encoded(A)]}]}
    assert widths(prompt_of(model, "/api/chat", body | {"truncate": True})) == [2] * 16 + [5]
    with pytest.raises(RequestError, match=r"may have 20 images.*truncate"):
        prompt_of(model, "/api/chat", body)


def test_ollama_shows_that_a_model_can_see_before_it_is_loaded(seeing, tiny):
    def can_see(folder, **options):
        entry = ModelEntry("a", str(folder), EngineOptions(**options))
        listed = SimpleNamespace(name="a", entry=entry, stored=None, digest="")
        return "vision" in show_card(listed, None, is_verbose=False)["capabilities"]

    assert can_see(seeing("qwen3-vl"))
    assert not can_see(seeing("qwen3-vl"), language_model_only=True) and not can_see(tiny)


def test_a_file_is_decoded_once_and_never_past_a_limit(model, monkeypatch):
    decoded, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: decoded.append(file) or decode(file))
    keys = [prompt_of(model, path, body_of(path, picture(7))).images.runs[0].image.key for path in (CHAT, MESSAGES)]
    assert keys[0] == keys[1] != prompt_of(model, CHAT, body_of(CHAT, picture(8))).images.runs[0].image.key
    for parts, message in (
        ([picture(9)] * 21, "may have 20 images"),
        ([picture(9), *[png_header(8192, 8192)] * 16], "1,073,741,824 pixels together"),
        ([picture(9), b"%PDF"], "Image 2 is a PDF"),
    ):
        with pytest.raises(RequestError, match=message) as refusal:
            prompt_of(model, RESPONSES, body_of(RESPONSES, *parts))
        assert refusal.value.param == "input"
    assert len(decoded) == 2


def test_only_images_may_make_a_body_large(monkeypatch):
    def check(body):
        body_size.check_unparsed(data := json.dumps(body).encode())
        body_size.check_parsed(body, len(data))

    monkeypatch.setattr(body_size, "MAX_BODY_BYTES", 1000)
    lines = base64.encodebytes(saved(A)).decode()
    for body in [*(body_of(path, A, "a", A) for path in (CHAT, RESPONSES, MESSAGES)), {"images": [lines]}]:
        check(body)
    for text in ("word " * 300, lines, data_url(saved(A))):
        with pytest.raises(RequestError, match="too large"):
            check(body_of(CHAT, A, text))
    with pytest.raises(RequestError, match="too large"):
        body_size.check_unparsed(json.dumps([lines, *[1] * 500, lines]).encode())
