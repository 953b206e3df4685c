"""uvicorn, with our own way to start and to stop."""

import asyncio
import fcntl
import logging
import signal
import socket
import termios
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from nybble.app.api.admission import Admission
from nybble.app.api.transport import CLIENT_TIMEOUT_S
from nybble.app.hosting.model_manager import ModelManager

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 120  # longer than clients and proxies keep a connection, or they would send into a closing one
FLUSH_TIMEOUT_S = 1  # for the errors of ended requests to reach their clients


class Connection(H11Protocol):
    """h11, since uvicorn's other parser takes headers of any length. uvicorn would wait for a request for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._last_seen = None
        self._check = self.loop.call_later(CLIENT_TIMEOUT_S, self._drop_if_silent)

    def connection_lost(self, exc: Exception | None) -> None:
        self._check.cancel()
        super().connection_lost(exc)

    @property
    def has_unsent_bytes(self) -> bool:
        """The kernel's count too: a container's network ends with its process."""
        queued = bytes(4)
        with suppress(OSError, ValueError):  # only Linux tells
            queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, queued)
        return any(queued) or self.transport.get_write_buffer_size() > 0

    def _drop_if_silent(self) -> None:
        cycle: Any = self.cycle
        if cycle is None or (cycle.response_complete and cycle is self._last_seen):
            self.transport.abort()
        else:
            self._last_seen = cycle if cycle.response_complete else None
            self._check = self.loop.call_later(KEEP_ALIVE_S, self._drop_if_silent)


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, manager: ModelManager, admission: Admission, shutdown_timeout_s: float) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",  # a forced exit would skip its end
            log_level="error",
            access_log=False,  # a path's query may hold a key
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._manager, self._admission, self._shutdown_timeout_s = manager, admission, shutdown_timeout_s
        self._is_signalled = asyncio.Event()

    async def run_with(self, start: Coroutine[None, None, None], listener: socket.socket) -> None:
        """Serves while `start` loads the model, so that `/health` can say so. Raises what `start` raises."""
        starting, serving = asyncio.create_task(start), asyncio.create_task(self.serve([listener]))
        signalled = asyncio.create_task(self._is_signalled.wait())
        await asyncio.wait([starting, serving, signalled], return_when=asyncio.FIRST_COMPLETED)
        failure = starting.exception() if starting.done() else None
        if not failure:
            await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        await self._manager.drain(0 if failure else self._shutdown_timeout_s, self._is_busy)
        self.should_exit = True
        await asyncio.wait([serving], timeout=FLUSH_TIMEOUT_S)
        for connection in list(self.server_state.connections):  # an open web UI holds one for ever
            connection.transport.abort()
        await asyncio.wait([serving], timeout=FLUSH_TIMEOUT_S)
        self.force_exit = True
        await serving
        if failure:
            raise failure

    def _is_busy(self) -> bool:
        connections: Any = self.server_state.connections
        return self._admission.num_open > 0 or any(connection.has_unsent_bytes for connection in connections)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        yield

    def _stop(self, number: int) -> None:
        if number == signal.SIGINT or self._is_signalled.is_set():
            self._manager.close()
        else:
            log.info(
                "Finishing the open requests, for up to %g s. A second signal stops now.", self._shutdown_timeout_s
            )
        self._is_signalled.set()
