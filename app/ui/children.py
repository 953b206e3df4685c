"""Runs a function of `ui.work` in a process of its own, which ends when its reader leaves or the server does."""

import asyncio
import json
import os
import pickle
import signal
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

from nybble.errors import EngineError, NybbleError

Event = dict[str, Any]
LONGEST_EVENT_BYTES = 2**24
TIDYING_S = 2  # for a stopped child to remove a half-written file


async def run_in_child(
    module: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> AsyncGenerator[Event, None]:
    """What the module's `run(tell, *arguments)` tells. Only on the main thread: the child ends with its thread."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "nybble.app.ui.work.main", module),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})},
        limit=LONGEST_EVENT_BYTES,
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(pickle.dumps(arguments))
        while (line := await process.stdout.readline()).endswith(b"\n"):
            if "error" in (event := json.loads(line)):
                raise NybbleError(event["error"])
            yield event
        if code := await process.wait():
            hint = "It may have run out of memory." if code == -signal.SIGKILL else "The server's log may show why."
            raise EngineError(f"Its process stopped, with exit code {code}. {hint}")
    finally:
        await _end(process)


async def _end(process: asyncio.subprocess.Process) -> None:
    """On return its memory and its locks are free."""
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), TIDYING_S)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    await process.wait()
