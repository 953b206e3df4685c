"""A chat as it is stored. Later releases must open these records, so a change in their meaning needs a new version.

Version 2 added images. Version 3 added text files, and marks each message that the model does not see.
"""

import base64
import secrets
import time
from typing import Any, Literal

from pydantic import BaseModel, Field

CHAT_VERSION = 3
ID_PATTERN = "[0-9a-f]{16}"
MAX_TITLE_LENGTH = 60


def new_id() -> str:
    return secrets.token_hex(8)


class AnswerStats(BaseModel):
    model: str
    context: int
    num_prompt_tokens: int
    num_dropped_messages: int = 0  # for lack of room
    num_cached_tokens: int = 0
    num_tokens: int = 0
    first_token_s: float | None = None
    tokens_per_s: float | None = None
    reasoning_s: float | None = None


class ChatImage(BaseModel):
    file: str = Field(pattern=r"^[0-9a-f]{64}\.[a-z]+$")  # in the chat's own folder: its hash, and its format
    preview: str = Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")
    data: bytes = Field(b"", exclude=True, repr=False)  # empty until `ChatStore.read_images`

    @property
    def url(self) -> str:
        return f"data:image/{self.file.partition('.')[2]};base64,{base64.b64encode(self.data).decode()}"


class TextFile(BaseModel):
    name: str
    text: str


class ChatTurn(BaseModel):
    """A message and its answer."""

    id: str = ""  # the browser's, by which a message that is sent twice is known
    message: str
    images: list[ChatImage] = []  # they come first, then the files, then the message
    files: list[TextFile] = []
    answer: str = ""
    reasoning: str = ""
    ending: Literal["complete", "length", "stopped", "failed"] | None = None  # None until it has one
    error: str | None = None
    figures: AnswerStats | None = None
    is_dropped: bool = False  # from the chat's latest prompt, for lack of room

    @property
    def is_refused(self) -> bool:
        """No later prompt has it: the message may be why, and would fail them all."""
        return self.ending == "failed" and not self.answer

    @property
    def is_unseen(self) -> bool:
        return self.is_refused or self.is_dropped


class SavedChat(BaseModel):
    version: int = CHAT_VERSION
    id: str = Field(default_factory=new_id)
    created: float = Field(default_factory=time.time)
    system: str = ""
    exchanges: list[ChatTurn] = []

    @property
    def title(self) -> str:
        if not self.exchanges:
            return "New chat"
        first = self.exchanges[0]
        text = first.message.strip() or ", ".join(file.name for file in first.files) or "Image"
        words = " ".join(text[: 10 * MAX_TITLE_LENGTH].split())
        return words if len(words) <= MAX_TITLE_LENGTH else words[: MAX_TITLE_LENGTH - 1] + "…"

    @property
    def images(self) -> list[ChatImage]:
        return [image for exchange in self.exchanges for image in exchange.images]

    def record(self) -> dict[str, Any]:
        return self.model_dump(exclude={"version", "id"})

    def migrate(self) -> None:
        """Before version 3 an answer only counted what its prompt left out, with unanswered messages as one."""
        if self.version < 3:
            measured = [exchange.figures for exchange in self.exchanges if exchange.figures]
            num_left = measured[-1].num_dropped_messages if measured else 0
            for exchange in self.exchanges:
                exchange.is_dropped = num_left > 0 and not exchange.is_refused
                num_left -= 2 if exchange.answer else 0
        self.version = CHAT_VERSION
