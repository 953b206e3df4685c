"""What a browser keeps between visits: the secret that leads to its chats, and which of them is open."""

import secrets
from dataclasses import dataclass
from typing import Any, Self

from nybble.app.ui.chat.store import owner_of
from nybble.errors import RequestError

# A later format takes a new key, and leaves this one alone.
STORAGE_KEY = "nybble-visitor-1"
SECRET_LENGTH = 32


@dataclass(frozen=True)
class Visitor:
    secret: str
    chat_id: str = ""

    @classmethod
    def arriving(cls, kept: object) -> Self:
        try:
            return cls.of(kept)
        except RequestError:
            return cls(secrets.token_hex(SECRET_LENGTH // 2))

    @classmethod
    def of(cls, kept: object) -> Self:
        if (
            not isinstance(kept, dict)
            or not isinstance(secret := kept.get("secret"), str)
            or len(secret) < SECRET_LENGTH
        ):
            raise RequestError("The page has not finished loading. Try again, or reload it.")
        return cls(secret, str(kept.get("chat", "")))

    @property
    def owner(self) -> str:
        return owner_of(self.secret)

    def kept_with(self, chat_id: str) -> dict[str, Any]:
        return {"secret": self.secret, "chat": chat_id}
