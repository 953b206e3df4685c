"""The API tab's lines, as a shell, Python and TOML read them."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from nybble.app.ui.api.recipes import RECIPES, Target

WRITE = {recipe.client: recipe.write for recipe in RECIPES}
ODD = 'it\'s "$(echo no)" `id` \\ !* é😀'
DOCS = (Path(__file__).parents[3] / "docs" / "agents.md").read_text()


@pytest.fixture
def paste(tmp_path):
    """Each client is a stand-in, which tells the arguments and the environment that it got."""
    for program in ("curl", "claude", "codex", "open-webui"):
        code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (tmp_path / program).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S -c "{code}" "$@"')
        (tmp_path / program).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    return lambda client, target: json.loads(
        subprocess.check_output(WRITE[client](target), shell=True, env=environment)
    )


def codex_config(arguments):
    assert set(arguments[::2]) == {"-c"}
    return tomllib.loads("\n".join(arguments[1::2]))


def test_the_agents_get_the_settings_that_the_docs_give(paste):
    target = Target("http://127.0.0.1:8000", None, "local", "chat", 65536)
    documented = dict(re.findall(r"export (\w+)=(\S+)", DOCS))
    assert documented and documented.items() <= paste("Claude Code", target)[1].items()
    assert codex_config(paste("Codex", target)[0]) == tomllib.loads(re.search("```toml\n(.*?)```", DOCS, re.DOTALL)[1])


def test_any_name_and_key_arrive_as_they_are(paste):
    target = Target("http://[::1]:8000", key := f"key {ODD}", ODD, "chat", 4096)
    arguments, _ = paste("curl", target)
    assert f"Authorization: Bearer {key}" in arguments and json.loads(arguments[-1])["model"] == ODD
    _, variables = paste("Claude Code", target)
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_MODEL"]) == (key, ODD)
    arguments, variables = paste("Codex", target)
    config = codex_config(arguments)
    assert (variables[config["model_providers"]["nybble"]["env_key"]], config["model"]) == (key, ODD)
    _, variables = paste("Open WebUI", target)
    assert (variables["OPENAI_API_KEY"], variables["OPENAI_API_BASE_URL"]) == (key, "http://[::1]:8000/v1")
    nodes = ast.walk(ast.parse(WRITE["OpenAI SDK"](target)))
    assert {key, ODD} <= {node.value for node in nodes if isinstance(node, ast.Constant)}
