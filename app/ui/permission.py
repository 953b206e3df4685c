"""Whether this server's visitors may change what it runs and stores."""

from dataclasses import dataclass

from nybble.errors import RequestError

NEEDS_KEY = (
    "This server is open to the network and has no key, so visitors may chat but not manage its models. "
    "Start it with --api-key, or on 127.0.0.1."
)


@dataclass(frozen=True)
class Permission:
    may_manage: bool

    def check(self) -> None:
        if not self.may_manage:
            raise RequestError(NEEDS_KEY)
