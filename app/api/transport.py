"""Runs one HTTP request, for exactly as long as its client stays and reads."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nybble.app.api.admission import Admission
from nybble.app.api.body_size import check_parsed, check_unparsed, images_in
from nybble.app.api.errors import ApiError
from nybble.app.api.lazy_json import json_pieces
from nybble.app.api.protocol import RequestBody
from nybble.app.api.reply import Reply
from nybble.app.api.service import Service
from nybble.app.api.validation import parse_json, refuse_too_many_containers, validate
from nybble.errors import RequestError

CLIENT_TIMEOUT_S = 60  # with a client that sends or reads nothing
KEEP_ALIVE_S = 10
PIECE_BYTES = 2**16
MAX_BUFFERED_BYTES = 2**18  # a longer reply is sent as it is encoded, with no length
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class ResponseWriter:
    """Where a handler writes its reply. `num_bytes` is the size of the request's body."""

    def __init__(self, service: Service, send: Send) -> None:
        self._service, self._send = service, send
        self.has_begun = False
        self.num_bytes = 0
        self._is_quiet, self._is_writing = True, False

    async def json(self, build: Callable[[], Any], has_images: bool = False) -> None:
        def whole() -> Iterator[str]:
            yield from json_pieces(build(), _encode)

        pieces = whole()
        headers = [(b"content-type", b"application/json")]
        data, has_more = await self._service.pools.run(self.num_bytes, partial(_take, pieces), has_images)
        await self._begin(headers if has_more else [*headers, (b"content-length", b"%d" % len(data))])
        while has_more:
            await self._write(data)
            data, has_more = await self._service.pools.run(PIECE_BYTES, partial(_take, pieces))
        await self._write(data, False)

    async def stream(self, reply: Reply) -> None:
        await self.events(reply.MEDIA_TYPE, self._service.run(reply, self.num_bytes), reply.heartbeat, reply.closing)

    async def events(
        self,
        media_type: str,
        turns: AsyncGenerator[str, None],
        heartbeat: Callable[[], str],
        closing: Callable[[ApiError | None], str],
    ) -> None:
        await self._begin([(b"content-type", media_type.encode()), *STREAM_HEADERS])
        keeping_alive = asyncio.create_task(self._keep_alive(heartbeat))
        api_error = None
        try:
            async with aclosing(turns):
                async for events in turns:
                    await self._write(events.encode())
        except TimeoutError:
            raise
        except Exception as error:
            api_error = ApiError.of(error)
        finally:
            keeping_alive.cancel()
        last = await self._service.sized(self.num_bytes, partial(closing, api_error))
        await self._write(last.encode(), False)

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, has_more: bool = True) -> None:
        """In pieces, since uvicorn buffers whatever it is given, and makes only the next call wait."""
        self._is_quiet = self._is_quiet and not data
        self._is_writing = True
        for start in range(0, max(len(data), not has_more), PIECE_BYTES):
            is_last = not has_more and start + PIECE_BYTES >= len(data)
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                piece = data[start : start + PIECE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})
        self._is_writing = False

    async def _keep_alive(self, heartbeat: Callable[[], str]) -> None:
        """Proxies close a silent connection, and a queue or a long prompt can take minutes."""
        while True:
            self._is_quiet = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_quiet and not self._is_writing:
                await self._send({"type": "http.response.body", "body": heartbeat().encode(), "more_body": True})


Handler = Callable[[Any, ResponseWriter], Awaitable[None]]


class RequestHandler(Response):
    """A failed write would show a disconnect too late: a queued or unstreamed request writes nothing."""

    def __init__(self, service: Service, admission: Admission, kind: type[RequestBody], handler: Handler) -> None:
        super().__init__()
        self._service, self._admission, self._kind, self._handler = service, admission, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ResponseWriter(self._service, send)
        data = bytearray()
        try:
            self._service.manager.admit()
            with self._admission.body(data) as add:
                if await _read(receive, add):
                    with self._admission.admit():
                        await _until_disconnect(receive, self._answer(data, writer))
        except Exception as error:
            if writer.has_begun:  # only a reader that has stalled gets here, and uvicorn then hangs up
                return
            api_error = ApiError.of(error)
            self._service.manager.metrics.refused.labels(api_error.status).inc()
            await api_error.response(scope["path"])(scope, receive, send)

    async def _answer(self, data: bytearray, writer: ResponseWriter) -> None:
        def parse() -> RequestBody:
            text = bytes(data)
            check_unparsed(text)
            refuse_too_many_containers(text)
            check_parsed(given := parse_json(text), len(text))
            body = validate(self._kind, given)
            if any(images_in(given)):
                body.note_images()
            return body

        writer.num_bytes = len(data)
        await self._handler(await self._service.sized(len(data), parse), writer)


async def _read(receive: Receive, add: Callable[[bytes], None]) -> bool:
    """False if the client has left."""
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            while (message := await receive())["type"] == "http.request":
                add(message.get("body", b""))
                if not message.get("more_body"):
                    return True
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {CLIENT_TIMEOUT_S} s.", None, "request_timeout") from None
    return False


async def _until_disconnect(receive: Receive, answer: Awaitable[None]) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    work, watch = asyncio.ensure_future(answer), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        work.cancel()
        watch.cancel()


def _take(pieces: Iterator[str]) -> tuple[bytes, bool]:
    """The next bytes, and whether more may follow."""
    data = bytearray()
    for piece in pieces:
        # A model can escape half of a surrogate pair within a tool's arguments. It goes back as the same escape.
        data += piece.encode(errors="backslashreplace")
        if len(data) > MAX_BUFFERED_BYTES:
            return bytes(data), True
    return bytes(data), False
