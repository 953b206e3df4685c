"""Lines that connect a client to this server. Each name in them is quoted for the language that reads it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

NO_KEY = "none"  # clients refuse to start with none at all
QUESTION = "Why is the sky blue?"
REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": QUESTION}]}),
    "completion": ("completions", {"prompt": "The sky is blue because"}),
    "embed": ("embeddings", {"input": QUESTION}),
    "score": ("rerank", {"query": QUESTION, "documents": ["Air scatters blue light.", "Grass is green."]}),
}
SDK_RESULTS = {"chat": "choices[0].message.content", "completion": "choices[0].text", "embed": "data[0].embedding"}
MIN_AGENT_CONTEXT = 16384  # their instructions and tools alone take up to 12,000 tokens
MAX_AGENT_OUTPUT = 8192
COMPACT_AT = 50000 / 65536  # of the context, which leaves room for a turn's tool results


@dataclass(frozen=True)
class Target:
    url: str  # the server's, with no path
    key: str | None
    model: str
    task: str  # a key of REQUESTS
    context: int


@dataclass(frozen=True)
class Recipe:
    client: str
    about: str
    write: Callable[[Target], str]
    tasks: tuple[str, ...] = ("chat",)
    min_context: int = 0


def _curl(target: Target) -> str:
    route, body = REQUESTS[target.task]
    headers = ["Content-Type: application/json", *([f"Authorization: Bearer {target.key}"] if target.key else [])]
    return _command(
        shlex.join(["curl", f"{target.url}/v1/{route}"]),
        *(shlex.join(["-H", header]) for header in headers),
        shlex.join(["-d", _literal({"model": target.model} | body)]),
    )


def _python(target: Target) -> str:
    route, body = REQUESTS[target.task]
    arguments = "".join(f"    {name}={_literal(value)},\n" for name, value in ({"model": target.model} | body).items())
    return (
        "from openai import OpenAI\n\n"
        f"client = OpenAI(base_url={_literal(f'{target.url}/v1')}, api_key={_literal(target.key or NO_KEY)})\n"
        f"reply = client.{route.replace('/', '.')}.create(\n{arguments})\n"
        f"print(reply.{SDK_RESULTS[target.task]})"
    )


def _claude_code(target: Target) -> str:
    settings = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key or NO_KEY,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": target.model for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": min(MAX_AGENT_OUTPUT, target.context // 8),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": 1,
        "DISABLE_TELEMETRY": 1,
        "DISABLE_AUTOUPDATER": 1,
    }
    return _command(*_assignments(settings), "claude")


def _codex(target: Target) -> str:
    """As options, since lines that are added to a config.toml would fall into whichever table is its last."""
    provider = {"name": "nybble", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    provider |= {"env_key": "NYBBLE_API_KEY"} if target.key else {}
    features = ("apps", "plugins", "remote_plugin", "daemon_auto_start", "daemon_updates")
    settings = {
        "model": target.model,
        "model_provider": "nybble",
        **{f"model_providers.nybble.{name}": value for name, value in provider.items()},
        "model_context_window": target.context,
        "model_auto_compact_token_limit": round(COMPACT_AT * target.context),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "otel.metrics_exporter": "none",
        **{f"features.{name}": False for name in features},
    }
    options = (shlex.join(["-c", f"{name}={_literal(value)}"]) for name, value in settings.items())
    return _command(*_assignments({"NYBBLE_API_KEY": target.key} if target.key else {}), "codex", *options)


def _open_webui(target: Target) -> str:
    settings = {
        "OPENAI_API_BASE_URL": f"{target.url}/v1",
        "OPENAI_API_KEY": target.key or NO_KEY,
        "ENABLE_OLLAMA_API": "false",
    }
    return _command(*_assignments(settings), "open-webui serve --host 127.0.0.1")


def _command(*pieces: str) -> str:
    return " \\\n  ".join(pieces)


def _assignments(variables: dict[str, Any]) -> list[str]:
    """Before a command, so that the shell does not keep them."""
    return [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]


def _literal(value: object) -> str:
    """Python and TOML read this JSON too. Neither would join an escaped pair of surrogates."""
    return json.dumps(value, ensure_ascii=False)


RECIPES = (
    Recipe("curl", "In a POSIX shell, such as bash or zsh.", _curl, tuple(REQUESTS)),
    Recipe("OpenAI SDK", "In Python, after pip install openai.", _python, tuple(SDK_RESULTS)),
    Recipe(
        "Claude Code",
        "After npm install -g @anthropic-ai/claude-code. These settings also turn off its telemetry.",
        _claude_code,
        min_context=MIN_AGENT_CONTEXT,
    ),
    Recipe(
        "Codex",
        "After npm install -g @openai/codex. These settings also turn off its telemetry.",
        _codex,
        min_context=MIN_AGENT_CONTEXT,
    ),
    Recipe(
        "Open WebUI",
        "After pip install open-webui. If it has run before, give it this address and key under Admin Settings, "
        "Connections. From a container, this machine is host.docker.internal.",
        _open_webui,
    ),
)
