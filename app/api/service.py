"""Answers a body with a reply. The routes and `nybble batch` both come through here."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from nybble.app.api.bodies import Named
from nybble.app.api.completions import ChatReply, CompletionReply
from nybble.app.api.messages import MessagesReply
from nybble.app.api.reply import Reply
from nybble.app.api.responses import ResponsesReply
from nybble.app.hosting.appliance import Appliance
from nybble.engine.grammar_trial import check_grammar
from nybble.errors import RequestError

T = TypeVar("T")
REPLIES: dict[str, Any] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponsesReply,
    "/v1/messages": MessagesReply,
}
MOST_HELD = 2_000_000  # tokens and their alternatives, in memory for one reply
TOO_LARGE = f"The reply would hold more than {MOST_HELD:,} tokens and logprobs. Split the request, or ask for less."


class Service:
    def __init__(self, appliance: Appliance) -> None:
        self.appliance = appliance
        self._threads, self._trials = ThreadPoolExecutor(4), ThreadPoolExecutor(2)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """For what grows with a request's size, so that no stream waits for it."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @asynccontextmanager
    async def open(self, path: str, body: Named) -> AsyncIterator[Reply]:
        """All that can be refused is refused on entering."""
        async with self.appliance.use(body.model) as model:
            reply: Reply = await self.in_thread(REPLIES[path], model, body)
            if _num_prompt_scores(reply) > MOST_HELD:
                raise RequestError(TOO_LARGE, "prompt")
            if grammar := reply.jobs[0].grammar:
                await asyncio.wrap_future(self._trials.submit(check_grammar, grammar, reply.grammar_param))
            yield reply

    async def run(self, reply: Reply) -> AsyncGenerator[str, None]:
        """The events of a stream, some at a time. For a whole reply they are empty."""
        num_scores, each = _num_prompt_scores(reply), 1 + (reply.jobs[0].params.logprobs or 0)
        async with aclosing(self.appliance.generate(reply.jobs)) as turns:
            async for updates in turns:
                if (
                    reply.is_streamed
                    and sum([len(update.prompt_choices or update.choices) for _, update in updates]) > 500
                ):
                    yield await self.in_thread(_feed, reply, updates)
                else:
                    yield _feed(reply, updates)
                if not reply.is_streamed and num_scores + reply.num_generated * each > MOST_HELD:
                    raise RequestError(TOO_LARGE, "max_tokens")

    async def finish(self, reply: Reply) -> None:
        async with aclosing(self.run(reply)) as turns:
            async for _ in turns:
                pass


def _feed(reply: Reply, updates: list[Any]) -> str:
    return "".join([reply.feed(job, update) for job, update in updates])


def _num_prompt_scores(reply: Reply) -> int:
    params = reply.jobs[0].params
    return 0 if params.prompt_logprobs is None else reply.num_prompt_tokens * params.n * (1 + params.prompt_logprobs)
