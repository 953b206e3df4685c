"""Holds the web UI's place while Gradio is imported, so that the API and the page need not wait for it."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from nybble.app.api.errors import ApiError


class LazyMount:
    def __init__(self, app: FastAPI, running: AsyncExitStack) -> None:
        """Takes every path that `app` has no route for. The web UI runs until `running` is left."""
        self._web_ui: FastAPI | None = None
        self._is_settled, self._running = asyncio.Event(), running
        app.mount("/", self)

    async def open(self, mount: Callable[[FastAPI], None]) -> None:
        """`mount` runs in a thread, and puts the web UI on the app that it is given."""
        web_ui = FastAPI(openapi_url=None)
        await asyncio.to_thread(mount, web_ui)
        await self._running.enter_async_context(web_ui.router.lifespan_context(web_ui))
        self._web_ui = web_ui
        self.settle()

    def settle(self) -> None:
        """From now on nobody waits: a web UI that is not open by then is an error."""
        self._is_settled.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._is_settled.wait()
        answer = self._web_ui or ApiError(503, "The web UI did not start.").response_for(scope)
        await answer(scope, receive, send)
