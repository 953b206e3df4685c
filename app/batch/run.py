"""Feeds the lines to one engine, enough at a time to keep its batch full."""

import asyncio
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any

from tqdm import tqdm

from nybble.app.api.errors import Refusal
from nybble.app.api.parsing import validate
from nybble.app.api.reply import new_id
from nybble.app.api.service import REPLIES, Service
from nybble.app.batch.lines import Line, read_lines
from nybble.app.batch.results import Results
from nybble.app.hosting.appliance import Appliance
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.engine_process import UnavailableError
from nybble.errors import EngineError, OptionError

NUM_TRIES = 3  # of a line whose engine died under it, the last one alone; and to restart the engine
COUNTS = ("answered", "failed", "unfinished", "prompt_tokens", "cached_tokens", "generated_tokens")


def run_batch(entry: ModelEntry, source: Path, destination: Path, overwrite: bool, timeout_s: float) -> dict[str, int]:
    lines = read_lines(source, f"{PurePath(entry.source).name} {entry.options.quantization}")
    if destination.exists() and destination.samefile(source):
        raise OptionError(f"{destination} is the input. Give another file for the results.")
    with closing(Results(destination, {line.id for line in lines}, overwrite)) as results:
        counts, left = Counter(dict.fromkeys(COUNTS, 0)), [line for line in lines if line.id not in results]
        if left:
            _warn_of_other_models(entry, left)
            with closing(Appliance(Catalog(entry), timeout_s)) as appliance:
                asyncio.run(_Run(appliance, results, counts).all(sorted(left, key=Line.prefix_order), len(lines)))
        results.rewrite(line.id for line in lines)
    return {"requests": len(lines), "resumed": len(lines) - len(left), **counts}


class _Run:
    def __init__(self, appliance: Appliance, results: Results, counts: Counter[str]) -> None:
        self._appliance, self._service, self._results, self._counts = appliance, Service(appliance), results, counts
        self._suspects: list[Line] = []

    async def all(self, lines: list[Line], total: int) -> None:
        model, queue = await self._appliance.start(), iter(lines)
        with tqdm(total=total, initial=total - len(lines), unit="request", smoothing=0.05) as bar:
            workers = [self._work(queue, bar, False) for _ in range(2 * model.info.limits.max_num_seqs)]
            await asyncio.gather(*workers)
            # A line that kills the engine ends all the lines beside it, and would do so again in every rerun.
            await self._work(iter(self._suspects), bar, True)

    async def _work(self, queue: Iterator[Line], bar: tqdm, is_alone: bool) -> None:
        for line in queue:
            answer, error = await self._try(line, 1 if is_alone else NUM_TRIES - 1), None
            if isinstance(answer, Refusal) and answer.status == 503 and not is_alone:
                self._suspects.append(line)
                continue
            if isinstance(answer, Refusal):
                status, body = answer.status, answer.for_anthropic() if "messages" in line.url else answer.for_openai()
                message = f"Line {line.number}: {answer.message}"
                error = {"code": answer.code or body["error"]["type"], "message": message, "param": answer.param}
            else:
                status, body = 200, answer
            response = {"status_code": status, "request_id": new_id("req_"), "body": body}
            self._results.add({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})
            self._counts["answered" if not error else "failed" if status < 500 else "unfinished"] += 1
            bar.set_postfix(tokens=self._counts["generated_tokens"], failed=self._counts["failed"], refresh=False)
            bar.update()

    async def _try(self, line: Line, num_tries: int) -> dict[str, Any] | Refusal:
        for _ in range(num_tries):
            await self._wait_for_engine()
            try:
                return await self._answer(line)
            except UnavailableError as error:
                refusal = Refusal.of(error)
            except Exception as error:
                return Refusal.of(error)
        return refusal

    async def _answer(self, line: Line) -> dict[str, Any]:
        if line.error:
            raise line.error
        body = validate(REPLIES[line.url].BODY, line.body)
        body.model = None
        async with self._service.open(line.url, body) as reply:
            await self._service.finish(reply)
        self._counts.update(
            prompt_tokens=reply.num_prompt_tokens, cached_tokens=reply.num_cached, generated_tokens=reply.num_generated
        )
        return reply.whole()

    async def _wait_for_engine(self) -> None:
        while problem := self._appliance.problem:
            if self._appliance.num_failed_restarts >= NUM_TRIES:
                raise EngineError(f"{problem} It does not come back. Run the command again to resume.")
            await asyncio.sleep(0.2)


def _warn_of_other_models(entry: ModelEntry, lines: list[Line]) -> None:
    """A file written for another service names that service's model. The command line has the last word."""
    names = {str(line.body.get("model") or entry.name) for line in lines if isinstance(line.body, dict)}
    if others := sorted(name[:80] for name in names if not entry.is_called(name)):
        warnings.warn(f"Some requests name {', '.join(others[:3])}. All are answered by {entry.name}.", stacklevel=1)
