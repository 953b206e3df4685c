import json
import socket
import subprocess

import psutil
import pytest
from typer.testing import CliRunner

from nybble import LLM, OptionError, RequestError, SamplingParams
from nybble.app.chat.template_option import read_chat_template
from nybble.app.cli.main import app
from nybble.app.conversation import fit_conversation
from nybble.app.server import _listen
from nybble.models.checkpoint.source import open_source
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.app.serving import EXACT_FLAGS, NYBBLE, is_gone, running_server, wait_for
from tests.quant.formats.test_readers import write_case
from tests.tiny import EXACT, edit_json


def invoke(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout


def one_error(*arguments):
    done = subprocess.run([*NYBBLE, *arguments], capture_output=True, text=True, timeout=120)
    [line] = [each for each in done.stderr.splitlines() if not each.startswith("Loading ")]
    assert done.returncode == 1 and line.startswith("Error: ")
    return line


@pytest.mark.long
def test_a_missing_model(tmp_path):
    assert "There is no folder" in one_error("serve", tmp_path / "nowhere", "--port", "0", "--no-ui")


@pytest.mark.long
def test_an_unknown_architecture(folder):
    edit_json(folder / "config.json", model_type="mamba", architectures=["MambaForCausalLM"])
    assert "MambaForCausalLM" in one_error("chat", folder)


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Port {port} on 127.0.0.1 is already in use" in one_error("serve", tiny, "--port", port)


def test_a_name_with_both_kinds_of_address_listens_on_ipv4(monkeypatch):
    kinds = [(socket.AF_INET6, "::1"), (socket.AF_INET, "127.0.0.1")]
    found = [(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (host, 0)) for family, host in kinds]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    with _listen("localhost", 0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_help_needs_no_torch():
    code = "import sys, nybble.app.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([NYBBLE[0], "-c", code]).returncode == 0


@pytest.mark.long
def test_with_no_template_completions_work_and_no_child_outlives_the_server(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    with running_server(folder, tmp_path, "--no-ui", "--num-blocks", "4") as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        chat = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}]})
        assert chat.status_code == 400 and "--chat-template" in chat.text
        assert server.http.get("/", headers={"Accept": "text/html"}).status_code == 404
        assert server.http.get("/").text == "Ollama is running"
        clamped = server.http.post("/v1/completions", json={"prompt": [5] * 60, "max_tokens": 4096, "ignore_eos": True})
        assert clamped.json()["usage"]["total_tokens"] == 64
        server.engine().suspend()  # so that it cannot end by itself
        children = psutil.Process(server.process.pid).children()
    assert children and wait_for(lambda: all(map(is_gone, children)))


def test_terminal_chat_keeps_its_history_until_cleared(tiny):
    def answer(*texts):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return llm.chat(messages, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].text

    llm, flags = LLM(tiny, **EXACT), ["--temperature", 0, "--max-tokens", 5, *EXACT_FLAGS]
    printed = invoke("chat", tiny, *flags, input="Hi\n\nMore\n/clear\nMore\n/exit\nNever\n")
    assert printed == f"{answer('Hi')}\n{answer('Hi', answer('Hi'), 'More')}\n{answer('More')}\n".replace("\r\n", "\n")


def test_terminal_chat_keeps_reasoning_out_of_its_output(tiny):
    template = "{{ messages[-1].content.split('</think>')[-1] }}<think>"
    flags = ["--chat-template", template, "--temperature", "0", "--max-tokens", "9", *EXACT_FLAGS]
    done = CliRunner().invoke(app, ["chat", str(tiny), *flags], input="Hi\n")
    thought = LLM(tiny, **EXACT).generate("Hi<think>", SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text
    assert done.stdout == "\n" and thought.strip() and thought.strip() in done.stderr


def test_terminal_input_in_another_encoding_is_refused(tiny):
    with pytest.raises(RequestError, match="not utf-8"):
        invoke("chat", tiny, *EXACT_FLAGS, input="café\n".encode("latin-1"))


def test_a_long_chat_drops_its_oldest_turns_and_keeps_the_system_prompt(tiny):
    tokenizer = load_tokenizer(open_source(tiny), False)
    turns = [{"role": ("user", "assistant")[index % 2], "content": str(index) * 20} for index in range(7)]
    prompt, num_dropped = fit_conversation(tokenizer, "Rules", turns, 140)
    assert num_dropped == 4 and tokenizer.decode(prompt).startswith("system: Rulesuser: 4444")


def test_a_chat_template_comes_from_a_file_or_the_flag(tmp_path):
    (tmp_path / "own.jinja").write_bytes("{{ messages }}\r\n".encode("utf-8-sig"))
    assert read_chat_template(str(tmp_path / "own.jinja")) == read_chat_template("{{ messages }}\n")
    for given, message in [
        ("missing.jinja", "nor a file"),
        ("word " * 99, "nor a file"),
        ("{% if %}", "not valid Jinja"),
    ]:
        with pytest.raises(OptionError, match=message):
            read_chat_template(given)


def test_inspect_tells_what_loading_then_does(tiny, tmp_path):
    folder, _ = write_case(tiny, tmp_path, "gptqmodel-3")
    facts = json.loads(invoke("inspect", folder, "--json", "--num-blocks", 5))
    stats = LLM(folder, num_blocks=5).stats()
    assert (facts["format"], facts["tool"]) == ("GPTQ", "GPTQModel 7.7.0")
    assert all(facts[key] == stats[key] for key in ("weight_bytes", "backend", "max_model_len"))
    assert 3 < facts["bits_per_weight"] < 4.5
    assert {"INT3, groups of 32", "dense 32-bit"} == {layer["type"] for layer in facts["layers"]}
    table = invoke("inspect", folder)
    assert "GPTQModel 7.7.0" in table and all(layer["kernel"] in table for layer in facts["layers"])


def test_benchmarks_report_each_contender(tiny):
    flags = ["--input-len", 8, "--output-len", 4, "--against-transformers", "--threads", 1]
    rows = json.loads(invoke("bench", "latency", tiny, *flags, "--json"))["results"]
    assert [(row["engine"][:6], row["batch_size"]) for row in rows] == [
        ("nybble", 1),
        ("transf", 1),
        ("nybble", 16),
        ("transf", 16),
    ]
    assert all(row["decode_tokens_per_s"] > 0 for row in rows)
    assert "transformers, float32" in invoke("bench", "throughput", tiny, *flags, "--num-prompts", 3)
