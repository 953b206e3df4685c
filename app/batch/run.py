"""Feeds the lines to one engine, enough at a time to keep its batch full."""

import asyncio
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nybble.app.api.errors import ApiError
from nybble.app.api.reply import new_id
from nybble.app.api.service import ALL_REPLIES, Service
from nybble.app.api.validation import validate
from nybble.app.batch.identity import may_have_written, model_key, version_1_key
from nybble.app.batch.lines import Line, read_lines
from nybble.app.batch.results import Recognize, ResultsFile
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.engine_process import UnavailableError
from nybble.app.hosting.fingerprint import file_stamps
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.served import ServedModel
from nybble.display import progress_bar
from nybble.errors import CheckpointError, EngineError, OptionError

NUM_TRIES = 3  # of a line whose engine died under it, the last one alone; and to restart the engine
COUNTS = ("answered", "failed", "unfinished", "prompt_tokens", "cached_tokens", "generated_tokens")


def run_batch(entry: ModelEntry, source: Path, destination: Path, overwrite: bool, timeout_s: float) -> dict[str, int]:
    lines = read_lines(source)
    if destination.exists() and destination.samefile(source):
        raise OptionError(f"{destination} is the input. Give another file for the results.")
    own_files = (source, destination)
    paths = [entry.source, *(adapter.lora_path for adapter in entry.adapters)]
    stamps, key = [file_stamps(path, own_files) for path in paths], model_key(entry, own_files)

    def check_files() -> None:
        if [file_stamps(path, own_files) for path in paths] != stamps:
            raise CheckpointError(f"The files of {entry.name} changed during the run, so it has stopped.")

    recognize = _recognizer(entry, key, lines, source, destination)
    with closing(ResultsFile(destination, recognize, overwrite)) as results:
        counts = dict.fromkeys(COUNTS, 0)
        left = sorted((line for line in lines if line.result_id(key) not in results), key=Line.prefix_order)
        if left:
            _warn_of_other_models(entry, left)
            with closing(ModelManager(Catalog(entry), timeout_s)) as manager:
                counts |= asyncio.run(BatchRunner(manager, results, key, check_files).run(left, len(lines)))
        results.put_in_order([line.result_id(key) for line in lines])
    return {"requests": len(lines), "resumed": len(lines) - len(left), **counts}


def _recognizer(entry: ModelEntry, key: str, lines: list[Line], source: Path, destination: Path) -> Recognize:
    ids = {line.result_id(key) for line in lines}
    upgraded = {line.result_id(version_1_key(entry), 1): line.result_id(key) for line in lines}
    could_have_answered = cache(partial(may_have_written, entry, source, destination))

    def recognize(result: dict[str, Any]) -> str | None:
        if result["id"] in ids:
            return result["id"]
        if result["id"] not in upgraded or not could_have_answered(_model_named(result)):
            return None
        warnings.warn(
            f"{destination} is from a version that did not record its template and options. If you have changed "
            "them, pass --overwrite.",
            stacklevel=1,
        )
        return upgraded[result["id"]]

    return recognize


def _model_named(result: dict[str, Any]) -> str | None:
    match result.get("response"):
        case {"body": {"model": str(name)}}:
            return name
    return None


class BatchRunner:
    def __init__(self, manager: ModelManager, results: ResultsFile, key: str, check_files: Callable[[], None]) -> None:
        self._manager, self._results, self._key = manager, results, key
        self._check_files = check_files
        self._counts = Counter[str]()
        self._service = Service(manager)
        self._suspects: list[Line] = []
        self._checked: ServedModel | None = None

    async def run(self, lines: list[Line], total: int) -> Counter[str]:
        model = await self._manager.start()
        queue = iter(lines)
        with progress_bar(total, "request", initial=total - len(lines), smoothing=0.05) as bar:
            workers = [self._work(queue, bar, False) for _ in range(2 * model.info.limits.max_num_seqs)]
            await asyncio.gather(*workers)
            # A line that kills the engine ends all the lines beside it, and would do so again in every rerun.
            await self._work(iter(self._suspects), bar, True)
        return self._counts

    async def _work(self, queue: Iterator[Line], bar: tqdm, is_alone: bool) -> None:
        for line in queue:
            answer = await self._try(line, 1 if is_alone else NUM_TRIES - 1)
            if isinstance(answer, ApiError) and answer.status == 503 and not is_alone:
                self._suspects.append(line)
                continue
            self._record(line, answer)
            bar.set_postfix(tokens=self._counts["generated_tokens"], failed=self._counts["failed"], refresh=False)
            bar.update()

    def _record(self, line: Line, answer: dict[str, Any] | ApiError) -> None:
        if isinstance(answer, ApiError):
            status, body = answer.status, answer.body(line.url)
            message = f"Line {line.number}: {answer.message}"
            error = {"code": answer.code or body["error"]["type"], "message": message, "param": answer.param}
            self._counts["failed" if status < 500 else "unfinished"] += 1
        else:
            status, body, error = 200, answer, None
            self._counts["answered"] += 1
        response = {"status_code": status, "request_id": new_id("req_"), "body": body}
        result_id = line.result_id(self._key)
        self._results.add({"id": result_id, "custom_id": line.custom_id, "response": response, "error": error})

    async def _try(self, line: Line, num_tries: int) -> dict[str, Any] | ApiError:
        for _ in range(num_tries):
            await self._wait_for_engine()
            try:
                return await self._answer(line)
            except UnavailableError as error:
                last_error = ApiError.of(error)
            except Exception as error:
                return ApiError.of(error)
        return last_error

    async def _answer(self, line: Line) -> dict[str, Any]:
        if line.error:
            raise line.error
        body = validate(ALL_REPLIES[line.url].BODY, line.body)
        if not self._manager.entry.adapters:  # with them, a misspelt name must not get the base model's answer
            body.model = None
        async with self._service.open(ALL_REPLIES[line.url], body) as reply:
            await self._service.finish(reply)
        self._counts.update(
            prompt_tokens=reply.num_prompt_tokens, cached_tokens=reply.num_cached, generated_tokens=reply.num_generated
        )
        return reply.whole()

    async def _wait_for_engine(self) -> None:
        while problem := self._manager.problem:
            if self._manager.num_failed_restarts >= NUM_TRIES:
                raise EngineError(f"{problem} It does not come back. Run the command again to resume.")
            await asyncio.sleep(0.2)
        if self._manager.current.model is not self._checked:  # a new engine reads the folder as it is now
            self._check_files()
            self._checked = self._manager.current.model


def _warn_of_other_models(entry: ModelEntry, lines: list[Line]) -> None:
    """A file written for another service names that service's model. The command line has the last word."""
    names = {str(line.body.get("model") or entry.name) for line in lines if isinstance(line.body, dict)}
    others = sorted(name[:80] for name in names if not entry.is_called(name))
    if others and not entry.adapters:
        warnings.warn(f"Some requests name {', '.join(others[:3])}. All are answered by {entry.name}.", stacklevel=1)
