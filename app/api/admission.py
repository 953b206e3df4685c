"""Admission control: limits on the number of open requests, and on the bytes of their bodies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.errors import RequestError

MAX_OPEN_BYTES = 512 * 2**20  # of all open requests' bodies
SMALL_BODY_BYTES = 2**16  # no more than a connection's own buffers, so there is always room for it


class Admission:
    """A request is admitted once its body is here. So a client that sends slowly, or not at all, keeps none out."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._num_admitted = self._num_bytes = 0
        self.num_open = 0  # from their first byte to the last of their reply

    @contextmanager
    def body(self, data: bytearray) -> Iterator[Callable[[bytes], None]]:
        """Gives the way to add to `data`."""

        def add(piece: bytes) -> None:
            if len(data) + len(piece) > SMALL_BODY_BYTES and self._num_bytes + len(piece) > MAX_OPEN_BYTES:
                raise _full(f"{MAX_OPEN_BYTES >> 20} MiB of requests")
            self._num_bytes += len(piece)
            data.extend(piece)

        self.num_open += 1
        try:
            yield add
        finally:
            self.num_open -= 1
            self._num_bytes -= len(data)

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self._num_admitted >= self._max_requests:
            raise _full(f"{self._max_requests} requests (--max-queued-requests)")
        self._num_admitted += 1
        try:
            yield
        finally:
            self._num_admitted -= 1


def _full(what: str) -> RequestError:
    return RequestError(f"The server already holds {what}. Try again shortly.", None, "rate_limit_exceeded")
