"""Runs jobs for one HTTP request, for exactly as long as its client stays."""

import asyncio
import json
from collections import defaultdict
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from nybble.app.api.bodies import Body
from nybble.app.api.errors import error_body, error_response
from nybble.app.api.replies import Json, Reply, merge
from nybble.engine.outputs import Update
from nybble.errors import EngineError

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """A failed write would show a disconnect too late: a queued or unstreamed request writes nothing."""

    def __init__(self, reply: Reply, body: Body) -> None:
        super().__init__()
        self._reply, self._body = reply, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._stream(send) if self._body.stream else self._whole(scope, receive, send))
        watch = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        gathered: dict[tuple[int, int], list[Update]] = defaultdict(list)
        try:
            async with aclosing(reply.client.generate(reply.jobs)) as updates:
                async for job, update in updates:
                    reply.count(job, update)
                    gathered[job, update.index].append(update)
        except EngineError as error:
            response: Response = error_response(503 if reply.client.failure else 500, str(error))
        else:
            choices = [reply.choice(job, merge(gathered[job, index]), False) for job, index in sorted(gathered)]
            response = JSONResponse(reply.whole(choices))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def emit(event: Json) -> None:
            data = f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
            await send({"type": "http.response.body", "body": data, "more_body": True})

        reply, options = self._reply, self._body.stream_options
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async with aclosing(reply.client.generate(reply.jobs)) as updates:
                async for job, update in updates:
                    reply.count(job, update)
                    usage = {"usage": reply.usage()} if options.continuous_usage_stats else {}
                    await emit(reply.chunk([reply.choice(job, update, True)]) | usage)
            if options.include_usage:
                await emit(reply.chunk([]) | {"usage": reply.usage()})
        except EngineError as error:
            await emit(error_body(500, str(error)))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
