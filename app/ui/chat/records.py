"""A chat as it is stored. Later releases must open these files, so a change in their meaning needs a new version."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

CHAT_VERSION = 1
LONGEST_TITLE = 60


class Figures(BaseModel):
    model: str
    context: int
    num_prompt_tokens: int
    num_dropped_messages: int = 0
    num_cached_tokens: int = 0
    num_tokens: int = 0
    first_token_s: float | None = None
    tokens_per_s: float | None = None
    reasoning_s: float | None = None


class Exchange(BaseModel):
    """A message and its answer."""

    message: str
    answer: str = ""
    reasoning: str = ""
    ending: Literal["complete", "length", "stopped", "failed"] | None = None  # None until it has one
    error: str | None = None
    figures: Figures | None = None


class Chat(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    created: float = Field(default_factory=time.time)
    system: str = ""
    exchanges: list[Exchange] = []

    @property
    def title(self) -> str:
        words = " ".join(self.exchanges[0].message[: 10 * LONGEST_TITLE].split()) if self.exchanges else "New chat"
        return words if len(words) <= LONGEST_TITLE else words[: LONGEST_TITLE - 1] + "…"

    def turns(self) -> list[dict[str, str]]:
        """As the model sees it: plain text, in roles that alternate, since many templates insist on that."""
        turns: list[dict[str, str]] = []
        for each in self.exchanges:
            if each.ending == "failed" and not each.answer:  # the message may be why, and would fail every later one
                continue
            before = [turns.pop()["content"]] if turns and turns[-1]["role"] == "user" else []
            turns.append({"role": "user", "content": "\n\n".join([*before, each.message])})
            if each.answer:
                turns.append({"role": "assistant", "content": each.answer})
        return turns

    def as_markdown(self) -> str:
        parts = [f"# {self.title}", *(["## System", self.system] if self.system else [])]
        for each in self.exchanges:
            quoted = "\n".join(f"> {line}" for line in each.reasoning.splitlines())
            parts += ["## You", each.message, f"## {each.figures.model if each.figures else 'Model'}"]
            parts += filter(None, [quoted, each.answer])
        return "\n\n".join(parts) + "\n"
