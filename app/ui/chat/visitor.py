"""What a browser says of itself with each event. visitor.js keeps it, and composer.js sends the messages."""

import hashlib
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from nybble.app.ui.chat.records import ID_PATTERN
from nybble.errors import RequestError

SECRET_LENGTH = 32


class FromBrowser(BaseModel):
    @classmethod
    def of(cls, value: object) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError:
            raise RequestError("The web UI has not finished loading. Try again, or reload it.") from None


class Visitor(FromBrowser):
    secret: str = Field(min_length=SECRET_LENGTH)  # it leads to the chats
    chat: str = ""  # the id of the one that is open. Empty for a new one
    systems: dict[str, str] = {}  # system prompts that were typed and not yet sent, by chat
    query: str = ""
    model: str = ""  # empty for the current one
    thinking: bool | None = None

    @property
    def owner(self) -> str:
        return hashlib.sha256(self.secret.encode(errors="replace")).hexdigest()[:32]


class SentMessage(FromBrowser):
    id: str = Field(pattern=f"^{ID_PATTERN}$")
    text: str
    uploads: list[str] = []
