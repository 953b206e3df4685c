"""What start-up says, and the web UI that comes after the API."""

import asyncio
import gc
import json
import logging
import re
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import MagicMock

import httpx
import pytest
from fastapi import FastAPI
from transformers import AutoTokenizer

from nybble import LLM
from nybble.app.imports import quick_imports
from nybble.app.server import _load
from nybble.app.ui.lazy_mount import LazyMount
from nybble.display import format_bytes, watching_load
from nybble.models.families import FAMILIES
from tests.app.serving import running_server
from tests.tiny import copy_of, edit_json


def test_start_up_says_what_was_loaded_on_which_kernels_and_what_fits(tiny, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("nybble"), "propagate", True)
    caplog.set_level(logging.INFO, "nybble")
    stats = LLM(tiny, backend="cpu", quantization="int4", num_blocks=20, threads=1).stats()
    model, weights, kernels, fit = caplog.messages[-1].splitlines()
    assert model == "Model: llama, native."
    assert weights.startswith(f"Weights: {stats['weight_bytes'] / 1e3:.0f} kB, quantized to int4.")
    assert re.fullmatch(r"Back end: cpu \(.*, 1 thread\)\. Kernels: fused, int8 inputs\.", kernels)
    assert fit.startswith("Context: 256 tokens. KV cache: fp8, 320 tokens")
    stats = LLM(tiny, backend="cpu", num_blocks=20, threads=1).stats()
    assert f"Weights: {format_bytes(stats['weight_bytes'])}, unquantized. " in caplog.messages[-1]


def test_a_load_says_how_far_it_is(tiny):
    with watching_load((told := []).append):
        LLM(tiny, backend="cpu", num_blocks=20, threads=1)
    fractions = [fraction for activity, fraction in told if activity == "Loading the weights"]
    assert fractions == sorted(set(fractions)) and (fractions[0], fractions[-1]) == (0, 1) and len(fractions) > 4


TOKENIZE = """
import json, sys
from nybble.app.imports import import_transformers_without_torch
from nybble.models.tokenization.tokenizer import load_tokenizer
from nybble.models.checkpoint.source import open_source

import_transformers_without_torch()
tokenizers = [load_tokenizer(open_source(each), False) for each in sys.argv[2:]]
print(json.dumps([[type(each.inner).__name__, each.encode_chat(json.loads(sys.argv[1]))] for each in tokenizers]))
sys.exit("torch" in sys.modules)
"""


def test_the_web_side_tokenizes_every_family_as_transformers_does_and_imports_no_torch(tiny, tmp_path):
    messages, expected = [{"role": "user", "content": " Café 123, the shore"}], []
    for family in FAMILIES:
        edit_json(copy_of(tiny, tmp_path / family) / "config.json", model_type=family)
        oracle = AutoTokenizer.from_pretrained(tmp_path / family)
        token_ids = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected.append([type(oracle).__name__, token_ids])
    command = [sys.executable, "-c", TOKENIZE, json.dumps(messages), *FAMILIES]
    assert json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout) == expected


CONFIGURE = """
import sys
from nybble.app.imports import import_transformers_for_one_device

import_transformers_for_one_device()
import torch, transformers

transformers.AutoConfig.for_model("llama")
sys.exit("torch.distributed.tensor" in sys.modules or not torch.distributed.is_available())
"""


@pytest.mark.long
def test_the_engines_side_reads_a_config_without_importing_distributed_tensors():
    subprocess.run([sys.executable, "-c", CONFIGURE], check=True)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def test_the_api_answers_while_the_web_ui_is_built_and_a_visitor_waits_for_it():
    may_finish, events = threading.Event(), []

    @asynccontextmanager
    async def lifespan(_):
        events.append("started")
        yield
        events.append("stopped")

    def mount(web_ui):
        assert may_finish.wait(60)
        web_ui.get("/")(lambda: list(events))
        web_ui.router.lifespan_context = lifespan

    async def visit():
        (app := FastAPI()).get("/health")(lambda: "ok")
        async with AsyncExitStack() as running, client_of(app) as client:
            web_ui = LazyMount(app, running)
            opening, visitor = asyncio.create_task(web_ui.open(mount)), asyncio.create_task(client.get("/"))
            assert (await client.get("/health")).json() == "ok" and not visitor.done()
            may_finish.set()
            await opening
            assert (await visitor).json() == ["started"]

    asyncio.run(visit())
    assert events == ["started", "stopped"]


@pytest.mark.parametrize("step", ["_load_tokenizer", "_mount_web_ui"])
def test_a_start_that_fails_keeps_no_visitor_waiting(monkeypatch, step):
    monkeypatch.setattr("nybble.app.server._load_tokenizer", lambda _: None)
    monkeypatch.setattr(f"nybble.app.server.{step}", lambda *_, **__: 1 / 0)
    manager = MagicMock(start=lambda tokenizer: tokenizer)

    async def visit():
        web_ui = LazyMount(app := FastAPI(), AsyncExitStack())
        async with client_of(app) as client:
            visitor = asyncio.create_task(client.get("/ui/tabs"))
            with pytest.raises(ZeroDivisionError):
                await _load(manager, web_ui, may_manage=True)
            return await asyncio.wait_for(visitor, 60)

    assert asyncio.run(visit()).status_code == 503


def test_the_collector_runs_again_after_an_import_that_failed():
    with pytest.raises(ImportError), quick_imports():
        raise ImportError
    assert gc.isenabled()


@pytest.mark.slow
def test_without_gradio_serve_names_the_way_out_and_that_works(folder, tmp_path, monkeypatch):
    (tmp_path / "gradio.py").write_text("raise ImportError('No module named gradio')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    refusal = r"Error: The web UI cannot start: No module named gradio.*--no-ui"
    with pytest.raises(AssertionError, match=refusal), running_server(folder, tmp_path):
        pass
    assert "Traceback" not in (tmp_path / "server.log").read_text()
    with running_server(folder, tmp_path, "--no-ui") as server:
        assert server.http.get("/health").status_code == 200
