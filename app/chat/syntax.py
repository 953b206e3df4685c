"""How a model marks its reasoning and its tool calls."""

import re
from dataclasses import dataclass
from typing import NamedTuple

ATOM = re.compile(r"\s+|<[^<>]*>|\[/?[A-Z_]+\]|<[^<>\s]*|\w+|.")
CALL_ID = "\0"  # stands in a syntax where the model makes up an id


def atoms(markup: str) -> list[str]:
    """Tags, words, runs of white space and single signs."""
    return ATOM.findall(markup)


class Marks(NamedTuple):
    open: str
    close: str


class JsonObject(NamedTuple):
    """`{"name": "f", "arguments": {…}}`, as in Hermes, Qwen3, Llama 3 and Mistral Nemo."""

    name_key: str = "name"
    arguments_key: str = "arguments"


class NameThenJson(NamedTuple):
    """`f[ARGS]{…}`, as in Mistral Small."""

    after_name: str


class Tagged(NamedTuple):
    """`f><parameter=key>value</parameter>`, as in Qwen3-Coder. A string has no quotes."""

    after_name: str
    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written as `first`, a body, any number of `between` and a body, and `last`."""

    first: str
    body: JsonObject | NameThenJson | Tagged
    between: str | None  # None where a turn has one call at most
    last: str

    @property
    def trigger(self) -> str:
        """What shows that calls begin. Empty where a call is bare JSON, which must then start the answer."""
        first = self.first.strip()
        tag = re.search(r"<[^<>]*>|\[[A-Z_]+\]", first)
        return first[: tag.end()] if tag else first

    def __str__(self) -> str:
        body = {JsonObject: "JSON", NameThenJson: "a name and JSON", Tagged: "tagged parameters"}[type(self.body)]
        return f"{body} after {self.trigger}" if self.trigger else f"bare {body}"


HERMES = CallSyntax("<tool_call>\n", JsonObject(), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")


@dataclass(frozen=True)
class Dialect:
    """What a chat template does for itself. nybble writes the rest into the messages."""

    reasoning: Marks | None = None
    calls: CallSyntax = HERMES
    lists_tools: bool = False
    replays_calls: bool = False
    needs_short_ids: bool = False
    takes_system: bool = True

    @property
    def markup(self) -> str:
        calls = self.calls
        return "\n".join([*(self.reasoning or ()), calls.first, *calls.body, calls.between or "", calls.last])

    def __str__(self) -> str:
        tools = f"{self.calls}" if self.lists_tools else "asked for in the system prompt, in Hermes syntax"
        return f"Tool calls: {tools}." + (f" Reasoning: within {self.reasoning.open}." if self.reasoning else "")
