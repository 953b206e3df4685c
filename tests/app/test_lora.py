"""A request's `model` chooses its adapter, in every dialect and in a batch file."""

import json

import pytest
import transformers

from nybble.app.batch.identity import model_key
from nybble.app.batch.run import run_batch
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.fingerprint import file_stamps
from nybble.engine.options import EngineOptions
from tests.adapters import greedy_by, write_lora
from tests.app.serving import running_server
from tests.tiny import EXACT, copy_of, edit_json, load_oracle

pytestmark = pytest.mark.long

CHAT, NUM_TOKENS = [{"role": "user", "content": "Hi"}], 6
TEXT = "user: Hi</s>assistant:"
GREEDY = {"temperature": 0, "max_tokens": NUM_TOKENS}
OLLAMA = {"stream": False, "options": {"temperature": 0, "num_predict": NUM_TOKENS, "repeat_penalty": 1}}
DIALECTS = {
    "/v1/completions": (GREEDY | {"prompt": TEXT}, lambda reply: reply["choices"][0]["text"]),
    "/v1/chat/completions": (GREEDY | {"messages": CHAT}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/messages": (GREEDY | {"messages": CHAT}, lambda reply: reply["content"][0]["text"]),
    "/v1/responses": (
        {"input": "Hi", "temperature": 0, "max_output_tokens": NUM_TOKENS},
        lambda reply: reply["output"][0]["content"][0]["text"],
    ),
    "/api/chat": (OLLAMA | {"messages": CHAT}, lambda reply: reply["message"]["content"]),
    "/api/generate": (OLLAMA | {"prompt": "Hi"}, lambda reply: reply["response"]),
}


def readable(text):
    """Decoders differ in how many marks they write for broken UTF-8."""
    return text.replace("\ufffd", "")


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """The folder of two adapters, and the answer under each name."""
    root, tokenizer = tmp_path_factory.mktemp("adapters"), transformers.AutoTokenizer.from_pretrained(tiny)
    models = {"tiny": load_oracle(tiny)} | {
        name: write_lora(root / name, tiny, seed, rank=rank)
        for seed, (name, rank) in enumerate([("sql", 4), ("Poet", 32)])
    }
    tokens = {name: greedy_by(model, tokenizer.encode(TEXT), NUM_TOKENS) for name, model in models.items()}
    answers = {name: readable(tokenizer.decode(own, skip_special_tokens=True)) for name, own in tokens.items()}
    assert len(set(answers.values())) == 3
    return root, answers


@pytest.fixture(scope="module")
def http(tiny, tuned, tmp_path_factory):
    modules = [f"sql={tuned[0] / 'sql'}", json.dumps({"name": "Poet", "path": str(tuned[0] / "Poet")})]
    flags = ["--lora-modules", *modules, "--served-model-name", "tiny", "--no-ui"]
    with running_server(tiny, tmp_path_factory.mktemp("log"), *flags) as server:
        yield server.http


@pytest.mark.parametrize("path", DIALECTS)
def test_each_dialect_chooses_by_model(http, tuned, path):
    body, text_of = DIALECTS[path]
    for name, answer in tuned[1].items():
        reply = http.post(path, json=body | {"model": name}).json()
        assert (reply["model"], readable(text_of(reply))) == (name, answer)
    assert readable(text_of(http.post(path, json=body | {"model": "poet:latest"}).json())) == tuned[1]["Poet"]
    refusal = http.post(path, json=body | {"model": "sq"})
    assert refusal.status_code == 404 and "sql" in refusal.text


def test_adapters_are_listed_and_tokenize_as_their_model(http):
    cards = http.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("tiny", None), ("sql", "tiny"), ("Poet", "tiny")]
    assert http.get("/v1/models/sql").json() == cards[1]
    tags = [card["name"] for card in http.get("/api/tags").json()["models"]]
    assert tags[:3] == ["tiny:latest", "sql:latest", "Poet:latest"]
    assert http.post("/api/show", json={"model": "sql"}).status_code == 200
    for path in ("/tokenize", "/v1/completions/render"):
        base, adapted = (http.post(path, json={"model": name, "prompt": TEXT}) for name in ("tiny", "sql"))
        assert adapted.status_code == 200 and adapted.json() == base.json()


def test_a_batch_file_names_adapters(tiny, tuned, tmp_path):
    root, answers = tuned
    entry = ModelEntry(
        "tiny", str(tiny), EngineOptions(**EXACT, lora_modules={name: root / name for name in ("sql", "Poet")})
    )
    body, text_of = DIALECTS["/v1/completions"]
    lines = [{"custom_id": name, "url": "/v1/completions", "body": body | {"model": name}} for name in (*answers, "sq")]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run_batch(entry, source, out := tmp_path / "out.jsonl", False, 600)
    *answered, misspelt = (json.loads(line) for line in out.read_text().splitlines())
    assert [readable(text_of(result["response"]["body"])) for result in answered] == list(answers.values())
    assert misspelt["error"]["code"] == "model_not_found"


def test_what_was_made_with_an_adapter_follows_its_content_and_its_base(folder, tmp_path):
    def key(path):
        return model_key(ModelEntry("tiny", str(folder), EngineOptions(lora_modules={"a": path})), ())

    def as_model():
        return model_key(ModelEntry("a", str(adapter), EngineOptions()), ()), file_stamps(str(adapter))

    write_lora(adapter := tmp_path / "adapter", folder)
    copy = copy_of(adapter, tmp_path / "copy")
    assert key(adapter) == key(copy)
    edit_json(copy / "adapter_config.json", lora_alpha=1)
    assert key(adapter) != key(copy)
    before = as_model()
    edit_json(folder / "config.json", rms_norm_eps=0.125)
    assert all(old != new for old, new in zip(before, as_model(), strict=True))


def test_other_models_get_none_of_the_adapters():
    catalog = Catalog(ModelEntry("tiny", "org/tiny", EngineOptions(lora_modules="a=./a")), allowed=["org/other"])
    assert catalog.find("a") == catalog.first and catalog.find("org/other").options == EngineOptions()
