"""The web side's handle on the engine process. The API and the page share one."""

import asyncio
import logging
import multiprocessing
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from nybble.app.worker import Abort, Add, Report, run_worker
from nybble.engine.limits import EngineInfo
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Update
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import EngineError, RequestError
from nybble.models.tokenizer import NO_TOKENIZER, Tokenizer, load_tokenizer
from nybble.quant.checkpoint.source import open_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A request that has passed the engine's checks."""

    prompt: list[int]
    params: SamplingParams
    cache_salt: str | None = None


class EngineClient:
    info: EngineInfo

    def __init__(self, model: str, options: EngineOptions, chat_template: str | None = None) -> None:
        """Starts loading. The caller can do other work until it calls `wait_until_ready`."""
        self._model, self._options, self._chat_template = model, options, chat_template
        self.failure: str | None = "The model is still loading."
        self.stats: dict[str, Any] = {}
        self._tokenizer: Tokenizer | None = None
        self._request_ids, self._is_closing = count(), False
        self._queues: dict[int, asyncio.Queue[Update]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=run_worker, args=(far_end, model, options), daemon=True)
        self._process.start()
        far_end.close()

    def wait_until_ready(self) -> None:
        try:
            if isinstance(first := self._pipe.recv(), Exception):
                raise first
            self.info, self.stats = first, self._pipe.recv().stats
        except (EOFError, OSError):
            raise EngineError(self._explain_exit()) from None
        source = open_source(self._model)
        self._tokenizer = load_tokenizer(source, self._options.trust_remote_code, self._chat_template)
        self.failure = None
        threading.Thread(target=self._receive, daemon=True).start()

    def close(self) -> None:
        self._is_closing = True
        self._process.kill()
        self._process.join()

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(NO_TOKENIZER, "prompt")
        return self._tokenizer

    def prepare(self, prompt: list[int], settings: dict[str, Any], cache_salt: str | None = None) -> Job:
        """`settings` are fields of SamplingParams, and the model's defaults fill the gaps. Raises RequestError."""
        if self.failure:
            raise EngineError(self.failure)
        params = self.info.sampling_params(**settings)
        self.info.check(prompt, params)
        return Job(prompt, params, cache_salt)

    async def generate(self, jobs: list[Job]) -> AsyncGenerator[tuple[int, Update], None]:
        """Each update, with the index of its job. Closing the generator aborts what is unfinished."""
        self._loop, queue = asyncio.get_running_loop(), asyncio.Queue[Update]()
        unfinished = {next(self._request_ids): index for index in range(len(jobs))}
        try:
            for request_id, job in zip(unfinished, jobs, strict=True):
                self._queues[request_id] = queue
                self._send(Add(request_id, job.prompt, job.params, job.cache_salt))
            while unfinished:
                if queue.empty() and self.failure:
                    raise EngineError(self.failure)
                update = await queue.get()
                if update.error:
                    raise EngineError(update.error)
                yield (unfinished.pop if update.is_last else unfinished.__getitem__)(update.request_id), update
        finally:
            for request_id in unfinished:
                self._queues.pop(request_id, None)
                self._send(Abort(request_id))

    def _send(self, command: Add | Abort) -> None:
        with suppress(OSError):  # the receiving thread reports an engine that has gone
            self._pipe.send(command)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                report: Report = self._pipe.recv()
                self.stats = report.stats
                self._hand_over(report.updates)
        self.failure = "The server is shutting down." if self._is_closing else self._explain_exit()
        if not self._is_closing:
            log.error("%s Restart the server.", self.failure)
        self._hand_over([Update(each, 0, (), "", is_last=True, error=self.failure) for each in list(self._queues)])

    def _hand_over(self, updates: list[Update]) -> None:
        if updates and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if queue := self._queues.get(update.request_id):
                queue.put_nowait(update)
            if update.is_last:
                self._queues.pop(update.request_id, None)

    def _explain_exit(self) -> str:
        self._process.join(5)
        hint = " It may have run out of memory." if self._process.exitcode == -9 else ""
        return f"The engine process stopped, with exit code {self._process.exitcode}.{hint}"
