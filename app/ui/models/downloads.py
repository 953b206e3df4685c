"""Downloads by name, each in a process of its own."""

import asyncio
import os
import time
from contextlib import aclosing

from nybble.app.hosting.download import MAX_PULLS, pull
from nybble.app.hosting.inventory import describe
from nybble.app.ui.background import Background
from nybble.app.ui.models.gguf_files import GgufFile, estimate_files, list_files
from nybble.app.ui.models.sizes import SizeEstimator
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError
from nybble.models.checkpoint.hub_cache import hub_name_in, split_hub_name


class ModelDownload:
    """One that names a repository of GGUF files, and no file, ends with `files` to choose from."""

    def __init__(self, name: str, options: EngineOptions, sizes: SizeEstimator) -> None:
        self.name = name
        self.files: list[GgufFile] = []
        self.num_bytes = self.total_bytes = 0
        self.seconds_left: float | None = None
        self.listed_name: str | None = None  # once it is whole on this machine
        self.work = Background(self._run(options, sizes))

    async def _run(self, options: EngineOptions, sizes: SizeEstimator) -> None:
        if split_hub_name(self.name) == (self.name, None) and "/" in self.name:
            self.files = await list_files(self.name, options.download_dir)
        if self.files:
            await estimate_files(self.files, sizes, options)
            return
        await self._pull(options)
        stored = await asyncio.to_thread(describe, self.name, None, options.download_dir)
        self.listed_name = stored.name if stored else self.name

    async def _pull(self, options: EngineOptions) -> None:
        first: tuple[float, int] | None = None
        async with aclosing(pull(self.name, options)) as reports:
            async for progress in reports:
                self.num_bytes, self.total_bytes = progress
                first = first or (time.monotonic(), self.num_bytes)
                start_s, start_bytes = first
                if self.num_bytes > start_bytes:
                    pace = (time.monotonic() - start_s) / (self.num_bytes - start_bytes)
                    self.seconds_left = pace * (self.total_bytes - self.num_bytes)


class Downloads:
    def __init__(self, options: EngineOptions, sizes: SizeEstimator) -> None:
        self._options, self._sizes = options, sizes
        self._by_name: dict[str, ModelDownload] = {}

    def all(self) -> list[ModelDownload]:
        """Each stays until it is dismissed."""
        return list(self._by_name.values())

    def running(self) -> list[str]:
        return [download.name for download in self.all() if download.work.is_running and not download.files]

    def claims(self) -> dict[str, str]:
        return dict.fromkeys(self.running(), "It is being downloaded. Cancel that first.")

    def start(self, typed: object) -> ModelDownload:
        name = hub_name_in(str(typed or ""))
        if name is None or os.path.isdir(name):  # noqa: PTH112
            raise RequestError(
                "Give a model's name on Hugging Face, such as HuggingFaceTB/SmolLM2-360M-Instruct. "
                "To add a folder or a file, copy it into the models folder."
            )
        repository, tag = split_hub_name(name) or (name, None)
        name = f"{repository}:{tag}" if tag else repository
        running = [download.name for download in self.all() if download.work.is_running]
        if name not in running:
            if len(running) >= MAX_PULLS:
                raise RequestError(f"{MAX_PULLS} downloads are under way. Wait for one, or cancel it.")
            self._by_name[name] = ModelDownload(name, self._options, self._sizes)
        return self._by_name[name]

    def dismiss_finished(self, listed_name: str) -> None:
        self._by_name = {name: other for name, other in self._by_name.items() if other.listed_name != listed_name}

    async def cancel(self, name: str) -> None:
        """Also dismisses one that has ended."""
        if download := self._by_name.pop(name, None):
            await download.work.stop()
