"""Answers a body with a reply. The routes and `nybble batch` both come through here."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from nybble.app.api.completions import ChatReply, CompletionReply
from nybble.app.api.grammar_checker import GrammarChecker
from nybble.app.api.messages import MessagesReply
from nybble.app.api.pooling import POOLING_REPLIES, PoolingBody
from nybble.app.api.protocol import RequestBody
from nybble.app.api.reply import Reply
from nybble.app.api.responses import ResponsesReply
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.model_manager import ModelManager
from nybble.engine.outputs import Update
from nybble.errors import RequestError
from nybble.models.cancellation import run_cancellable

T = TypeVar("T")
# The largest body in each pool but the last, and each pool's threads. They share one interpreter lock with the event
# loop, so more threads for large bodies would finish no sooner, and would delay every stream.
POOL_MAX_BYTES = (2**13, 2**17, 2**20)
NUM_THREADS = (4, 2, 1, 1)
NUM_IMAGE_THREADS = 4  # a small body may name a slow host, or unpack to a huge image. Neither holds that lock
REPLIES: dict[str, Any] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponsesReply,
    "/v1/messages": MessagesReply,
}
ALL_REPLIES = REPLIES | POOLING_REPLIES
MAX_HELD_SCORES = 2_000_000  # tokens and their alternatives, in memory for one reply
TOO_LARGE = (
    f"The reply would hold more than {MAX_HELD_SCORES:,} tokens and logprobs. Split the request, or ask for less."
)
TOKENS_AT_ONCE = 64  # fed to a reply in one turn of the event loop
BYTES_PER_SCORE = 100  # about, as JSON
MAX_INLINE_BYTES = 2**17

Updates = list[tuple[int, Update]]


class SizedThreadPools:
    """For the work that grows with a request. It waits only behind work of about its own size."""

    def __init__(self) -> None:
        self._pools = [ThreadPoolExecutor(num_threads) for num_threads in NUM_THREADS]
        self._image_pool = ThreadPoolExecutor(NUM_IMAGE_THREADS)

    async def run(self, num_bytes: int, function: Callable[[], T], has_images: bool = False) -> T:
        """If the caller is cancelled, `function` never starts, or ends at its next `check_cancelled`."""
        pool = self._image_pool if has_images else self._pools[bisect_left(POOL_MAX_BYTES, num_bytes)]
        cancelled = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, run_cancellable, cancelled, function)
        finally:
            cancelled.set()


class Service:
    def __init__(self, manager: ModelManager) -> None:
        self.manager = manager
        self.pools = SizedThreadPools()
        self._grammar_checker = GrammarChecker()

    async def sized(self, num_bytes: int, function: Callable[[], T]) -> T:
        """For work that reads or writes this much JSON. A little of it takes less time than a change of threads."""
        return function() if num_bytes <= MAX_INLINE_BYTES else await self.pools.run(num_bytes, function)

    @asynccontextmanager
    async def open(
        self, kind: Callable[..., Reply], body: RequestBody, num_bytes: int = 0, entry: ModelEntry | None = None
    ) -> AsyncIterator[Reply]:
        """All that can be refused is refused on entering. `num_bytes` is the size of the body.

        `entry` is the model that the body names, if the caller has looked that up.
        """
        async with self.manager.use(entry or body.model) as model:
            if not isinstance(body, PoolingBody):
                model.info.require_generation()
            reply = await self.pools.run(num_bytes, partial(kind, model.as_called(body.model), body), body.has_images)
            if _num_prompt_scores(reply) > MAX_HELD_SCORES:
                raise RequestError(TOO_LARGE, "prompt")
            if grammar := reply.requests[0].grammar:
                await self._grammar_checker.check(grammar, reply.grammar_param)
            yield reply

    async def run(self, reply: Reply, num_bytes: int = 0) -> AsyncGenerator[str, None]:
        """The events of a stream, some at a time. For a whole reply they are empty. The first may repeat the body."""
        params = reply.params
        num_scores = _num_prompt_scores(reply)
        per_token = 1 + (params.logprobs or 0)
        begun = set[tuple[int, int]]()
        async with aclosing(self.manager.generate(reply.model, reply.requests)) as turns:
            async for updates in turns:
                for index, (some, num_tokens) in enumerate(_portions(reply, updates, begun)):
                    if index:
                        await asyncio.sleep(0)
                    num_bytes += num_tokens * (per_token + (params.prompt_logprobs or 0)) * BYTES_PER_SCORE
                    yield await self.sized(num_bytes if reply.is_streamed else 0, partial(_feed, reply, some))
                    num_bytes = 0
                if not reply.is_streamed and num_scores + reply.num_generated * per_token > MAX_HELD_SCORES:
                    raise RequestError(TOO_LARGE, "max_tokens")

    async def finish(self, reply: Reply) -> None:
        async with aclosing(self.run(reply)) as turns:
            async for _ in turns:
                pass


def _portions(reply: Reply, updates: Updates, begun: set[tuple[int, int]]) -> Iterator[tuple[Updates, int]]:
    """Each with its number of tokens. A slow reader may have thousands of updates waiting.

    The first update of each sequence, which is not among those `begun`, also brings the scores of its prompt.
    """
    start = num_tokens = 0
    for end, (request_index, update) in enumerate(updates, 1):
        num_tokens += len(update.choices)
        if reply.params.prompt_logprobs is not None and (request_index, update.index) not in begun:
            begun.add((request_index, update.index))
            num_tokens += len(reply.requests[request_index].prompt)
        if num_tokens >= TOKENS_AT_ONCE or end == len(updates):
            yield updates[start:end], num_tokens
            start, num_tokens = end, 0


def _feed(reply: Reply, updates: Updates) -> str:
    return "".join([reply.feed(request_index, update) for request_index, update in updates])


def _num_prompt_scores(reply: Reply) -> int:
    params = reply.params
    return 0 if params.prompt_logprobs is None else reply.num_prompt_tokens * params.n * (1 + params.prompt_logprobs)
