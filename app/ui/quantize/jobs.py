"""The web UI's quantize jobs. One runs at a time. An unfinished one keeps its settings on disk, and can resume.

A job is stored once its run has checked the settings against the model, so impossible ones leave nothing behind.
"""

import asyncio
import re
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nybble.app.hosting.library import Library
from nybble.app.hosting.unusable import PARTIAL
from nybble.app.hosting.work import start_work
from nybble.app.ui.background import Background
from nybble.app.ui.quantize.settings import JOB_VERSION, JobSettings, StoredJob, check_name
from nybble.app.ui.quantize.uploads import Upload
from nybble.app.ui.stored import STATE_FOLDER, StoredFileError, read_record, write_record
from nybble.errors import CrashError, NybbleError, OptionError
from nybble.files import atomic_write
from nybble.models.checkpoint.hub_cache import cache_of
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.progress import Progress

NICENESS = 10  # whoever chats meanwhile comes first
WORKSPACE_MARKER = "made-by-nybble-quantize"
CHECKING = Progress("Checking the settings", 0, None)


@dataclass(frozen=True)
class UnfinishedJob:
    name: str
    settings: JobSettings | None  # None if its file cannot be read
    progress: Progress | None = None  # while it runs
    problem: str | None = None


class RunningJob:
    work: Background

    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self.is_stored = False
        self.report(CHECKING)

    def report(self, progress: Progress) -> None:
        self._progress, self._reported_s = progress, time.monotonic()

    @property
    def progress(self) -> Progress:
        """Its time counts down within a step."""
        left_s = self._progress.seconds_left
        return replace(self._progress, seconds_left=left_s and left_s - (time.monotonic() - self._reported_s))


class QuantizeJobs:
    def __init__(self, models_dir: Path | None, library: Library) -> None:
        self._models_dir, self._library = models_dir, library
        self._latest: tuple[str, RunningJob] | None = None
        self._turn = asyncio.Lock()

    @property
    def refusal(self) -> str | None:
        """Why the latest run ended before its settings had passed."""
        return self._latest[1].work.failure if self._latest and not self._latest[1].is_stored else None

    def unfinished(self) -> list[UnfinishedJob]:
        """Reads the disk."""
        if not self._models_dir:
            return []
        names = [file.stem for file in self._state_folder.glob("*.json") if not self._is_done(file.stem)]
        jobs = {name: self._stored_job(name) for name in sorted(names)}
        if self._latest:
            name, run = self._latest
            if run.work.is_running:
                jobs[name] = UnfinishedJob(name, run.settings, run.progress)
            elif run.is_stored and run.work.failure and name in jobs:  # a full disk may not have taken it
                jobs[name] = replace(jobs[name], problem=run.work.failure)
        return list(jobs.values())

    def claims(self) -> dict[str, str]:
        return {
            job.settings.model: f"The job {job.name} is made from it. Let that finish, or discard it under Quantize."
            for job in self.unfinished()
            if job.settings
        }

    async def start(self, settings: JobSettings, name: str = "", upload: Upload | None = None) -> RunningJob:
        name = settings.result_name(name)
        async with self._turn:
            self._check_idle()
            job = await asyncio.to_thread(self._prepare, settings, name, upload)
            return self._launch(name, settings, *job)

    async def resume(self, name: str) -> RunningJob:
        check_name(name)
        async with self._turn:
            self._check_idle()
            settings = await asyncio.to_thread(self._read, name)
            run = self._launch(name, settings, *await asyncio.to_thread(self._job, settings, name))
            run.is_stored = True
            return run

    async def cancel(self, name: str) -> None:
        """Its finished layers stay."""
        if self._latest and self._latest[0] == name:
            await self._latest[1].work.stop()

    async def discard(self, name: str) -> None:
        check_name(name)
        async with self._turn:
            await self.cancel(name)
            await asyncio.to_thread(self._remove, name)

    def dismiss_refusal(self) -> None:
        if self.refusal:
            self._latest = None

    def _check_idle(self) -> None:
        if self._latest and self._latest[1].work.is_running:
            raise OptionError(
                f"{self._latest[0]} is being made, and one job runs at a time. Wait for it, or cancel it."
            )

    def _launch(self, name: str, settings: JobSettings, job: QuantizeOptions, cache: Path) -> RunningJob:
        run = RunningJob(settings)
        run.work = Background(self._run(name, run, job, cache))
        self._latest = name, run
        return run

    async def _run(self, name: str, run: RunningJob, job: QuantizeOptions, cache: Path) -> None:
        def store(problem: str | None = None) -> None:
            write_record(self._file(name), JOB_VERSION, run.settings.model_dump() | {"problem": problem})
            run.is_stored = True

        child_options: dict[str, Any] = {"niceness": NICENESS, "environment": {"HF_HUB_CACHE": str(cache)}}
        try:
            async with start_work("nybble.app.quantize:quantize", asdict(job), **child_options) as child:
                async for progress in child:
                    if run.progress == CHECKING:
                        store()
                    run.report(progress)
            self._file(name).unlink(missing_ok=True)
        except asyncio.CancelledError:
            with suppress(StoredFileError):
                store()
            raise
        except NybbleError as error:
            problem = re.sub(rf"{re.escape(str(self._texts))}/\w+/", "", str(error))
            was_ended = isinstance(error, CrashError) and error.exit_code == 128 + signal.SIGTERM  # with the server
            if run.is_stored and not was_ended:
                with suppress(StoredFileError):
                    store(problem)
            raise NybbleError(problem) from None
        finally:
            self._drop_unused_texts()

    def _prepare(self, settings: JobSettings, name: str, upload: Upload | None) -> tuple[QuantizeOptions, Path]:
        """The new settings replace those of a job that has failed, or has done nothing."""
        job = self._job(settings, name)
        if self._file(name).exists():
            stored = self._read(name)
            is_other = stored.model_dump(exclude={"problem"}) != settings.model_dump()
            if is_other and not stored.problem and self._path(name + PARTIAL).exists():
                raise OptionError(f"{name} is a paused job with other settings. Discard it, or choose another name.")
        if upload and not (path := self._texts / upload.place).exists():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path, is_private=True) as file:
                    file.write(upload.data)
            except OSError as error:
                raise StoredFileError(f"Cannot write to the models folder: {error.strerror}.") from None
        return job

    def _job(self, settings: JobSettings, name: str) -> tuple[QuantizeOptions, Path]:
        """With the Hugging Face cache that has its model."""
        model, out = self._library.find(settings.model), self._path(name)
        is_linked = out.is_symlink() or self._path(name + PARTIAL).is_symlink()  # it could lead anywhere
        if is_linked or out.exists() or any(other.name == name for other in self._library.models()):
            raise OptionError(f"There is already a model or a file called {name}. Choose another name.")
        options = model.entry.options
        source = str(model.folder) if model.stored.revision else model.entry.source
        return settings.quantize_options(source, out, options, self._texts), cache_of(options.download_dir)

    def _remove(self, name: str) -> None:
        self._read(name)  # one from a newer release is not ours to remove
        partial = self._path(name + PARTIAL)
        try:
            if (partial / WORKSPACE_MARKER).is_file():
                shutil.rmtree(partial)
            self._file(name).unlink()
        except OSError as error:
            raise StoredFileError(f"Cannot remove {partial.name}: {error.strerror or error}.") from None
        self._drop_unused_texts(self._latest[1].settings if self._latest and self._latest[1].work.is_running else None)

    def _drop_unused_texts(self, running: JobSettings | None = None) -> None:
        with suppress(StoredFileError):  # a job that cannot be read may need any of them
            jobs = [running, *(self._read(file.stem) for file in self._state_folder.glob("*.json"))]
            used = {job.calibration_file.partition("/")[0] for job in jobs if job and job.calibration_file}
            for folder in self._texts.glob("*"):
                if folder.name not in used:
                    shutil.rmtree(folder, ignore_errors=True)

    def _stored_job(self, name: str) -> UnfinishedJob:
        try:
            stored = self._read(name)
        except StoredFileError as error:
            return UnfinishedJob(name, None, problem=str(error))
        return UnfinishedJob(name, stored, problem=stored.problem)

    def _read(self, name: str) -> StoredJob:
        return read_record(self._file(name), StoredJob, JOB_VERSION, "job")

    def _is_done(self, name: str) -> bool:
        return self._path(name).is_file() or (self._path(name) / "config.json").exists()

    def _path(self, name: str) -> Path:
        if self._models_dir is None:
            raise OptionError("This server has no models folder to write to. Start it with --models-dir.")
        return self._models_dir / name

    @property
    def _state_folder(self) -> Path:
        return self._path(STATE_FOLDER) / "quantize"

    @property
    def _texts(self) -> Path:
        return self._state_folder / "texts"

    def _file(self, name: str) -> Path:
        return self._state_folder / f"{name}.json"
