"""The web UI's quantize jobs. One runs at a time. An unfinished one keeps its settings on disk, and can resume."""

import asyncio
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath

from pydantic import BaseModel

from nybble.app.hosting.library import Library, short_name
from nybble.app.hosting.unusable import PARTIAL
from nybble.app.hosting.work import start_work
from nybble.app.ui.background import Background
from nybble.app.ui.stored import STATE_FOLDER, StoredFileError, read_record, write_record
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError
from nybble.quant.pipeline.options import BUNDLED_KEYWORD, FIXED_BITS, QuantizeOptions
from nybble.quant.pipeline.progress import Progress

JOB_VERSION = 1
FOLDER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,119}")
NICENESS = 10  # whoever chats meanwhile comes first
WORKSPACE_MARKER = "made-by-nybble-quantize"


class JobSettings(BaseModel):
    """As they are stored until the job is done."""

    model: str  # a name to look up, never a path to open
    method: str
    bits: int | None = None
    target_bytes: int | None = None
    format: str | None = None
    samples: int | None = None
    uses_bundled_text: bool = False

    def quantize_options(self, source: str, out: Path, options: EngineOptions) -> QuantizeOptions:
        return QuantizeOptions(
            model=source,
            out=str(out),
            method=self.method,
            bits=self.bits,
            target_size=self.target_bytes,
            format=self.format,
            calibration=BUNDLED_KEYWORD if self.uses_bundled_text else None,
            samples=self.samples,
            device="cpu" if options.backend == "cpu" else "auto",
            threads=options.threads,
            trust_remote_code=options.trust_remote_code,
        )

    @property
    def goal(self) -> str:
        if self.method in FIXED_BITS:
            return self.method
        size = f"{self.target_bytes / 1e6:g}MB" if self.target_bytes else f"{self.bits or 4}bit"
        return f"{size}-{self.method}"

    @property
    def usual_name(self) -> str:
        stem = re.sub(r"[^A-Za-z0-9._-]+", "-", PurePath(self.model).name).strip("._-")[:90] or "model"
        return f"{stem}-{self.goal}"


def check_folder_name(name: str) -> None:
    if not FOLDER_NAME.fullmatch(name) or name.lower().endswith((PARTIAL, ".gguf")):
        raise OptionError(
            "The name must start with a letter or a digit, have up to 120 letters, digits, dots, hyphens and "
            f"underscores, and not end in {PARTIAL} or .gguf."
        )


@dataclass(frozen=True)
class UnfinishedJob:
    name: str
    settings: JobSettings | None  # None if its file cannot be read
    progress: Progress | None = None  # while it runs
    problem: str | None = None


class RunningJob:
    def __init__(self, job: QuantizeOptions, file: Path) -> None:
        self.progress = Progress("Checking the model", 0, None)
        self.work = Background(self._run(job, file))

    async def _run(self, job: QuantizeOptions, file: Path) -> None:
        async with start_work("nybble.app.quantize:quantize", asdict(job), niceness=NICENESS) as child:
            async for progress in child:
                self.progress = progress
        file.unlink(missing_ok=True)


class QuantizeJobs:
    def __init__(self, models_dir: Path | None, library: Library) -> None:
        self._models_dir, self._library = models_dir, library
        self._runs: dict[str, RunningJob] = {}
        self._turn = asyncio.Lock()

    def unfinished(self) -> list[UnfinishedJob]:
        """Reads the disk."""
        if not self._models_dir:
            return []
        files = sorted((self._models_dir / STATE_FOLDER / "quantize").glob("*.json"))
        return [self._state(file.stem) for file in files if not (self._folder(file.stem) / "config.json").exists()]

    def claims(self) -> dict[str, str]:
        return {
            job.settings.model: f"The job {job.name} is made from it. Let that finish, or discard it under Quantize."
            for job in self.unfinished()
            if job.settings
        }

    async def start(self, settings: JobSettings, name: str = "") -> RunningJob:
        name = name or settings.usual_name
        check_folder_name(name)
        async with self._turn:
            self._check_idle()
            job = await asyncio.to_thread(self._place, settings, name)
            return self._run(name, job)

    async def resume(self, name: str) -> RunningJob:
        check_folder_name(name)
        async with self._turn:
            self._check_idle()
            return self._run(name, await asyncio.to_thread(lambda: self._job(self._settings(name), name)))

    async def cancel(self, name: str) -> None:
        """Its finished layers stay."""
        check_folder_name(name)
        if run := self._runs.get(name):
            await run.work.stop()

    async def discard(self, name: str) -> None:
        check_folder_name(name)
        async with self._turn:
            await self.cancel(name)
            await asyncio.to_thread(self._remove, name)
            self._runs.pop(name, None)

    def _check_idle(self) -> None:
        if busy := next((name for name, run in self._runs.items() if run.work.is_running), None):
            raise OptionError(f"{busy} is being made, and one job runs at a time. Wait for it, or cancel it.")

    def _run(self, name: str, job: QuantizeOptions) -> RunningJob:
        run = self._runs[name] = RunningJob(job, self._settings_file(name))
        return run

    def _place(self, settings: JobSettings, name: str) -> QuantizeOptions:
        job = self._job(settings, name)
        if self._settings_file(name).exists() and self._settings(name) != settings:
            raise OptionError(f"{name} is an unfinished job with other settings. Discard it, or choose another name.")
        write_record(self._settings_file(name), JOB_VERSION, settings.model_dump())
        return job

    def _job(self, settings: JobSettings, name: str) -> QuantizeOptions:
        model = self._library.find(settings.model)
        out = self._folder(name)
        if model.is_quantized:
            raise OptionError(f"{short_name(model.name)} is already quantized. Choose the original model.")
        is_linked = out.is_symlink() or self._folder(name + PARTIAL).is_symlink()  # it could lead anywhere
        if is_linked or out.exists() or any(other.name == name for other in self._library.models()):
            raise OptionError(f"There is already a model or a file called {name}. Choose another name.")
        return settings.quantize_options(model.entry.source, out, model.entry.options)

    def _remove(self, name: str) -> None:
        self._settings(name)  # one from a newer release is not ours to remove
        partial = self._folder(name + PARTIAL)
        try:
            if (partial / WORKSPACE_MARKER).is_file():
                shutil.rmtree(partial)
            self._settings_file(name).unlink()
        except OSError as error:
            raise StoredFileError(f"Cannot remove {partial.name}: {error.strerror or error}.") from None

    def _state(self, name: str) -> UnfinishedJob:
        try:
            settings, run = self._settings(name), self._runs.get(name)
        except StoredFileError as error:
            return UnfinishedJob(name, None, problem=str(error))
        progress = run.progress if run and run.work.is_running else None
        return UnfinishedJob(name, settings, progress, run.work.failure if run else None)

    def _settings(self, name: str) -> JobSettings:
        return read_record(self._settings_file(name), JobSettings, JOB_VERSION, "job")

    def _folder(self, name: str) -> Path:
        if self._models_dir is None:
            raise OptionError("This server has no models folder to write to. Start it with --models-dir.")
        return self._models_dir / name

    def _settings_file(self, name: str) -> Path:
        return self._folder(STATE_FOLDER) / "quantize" / f"{name}.json"
