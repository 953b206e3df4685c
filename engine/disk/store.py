"""One model's blocks in the folder, and the threads that fetch and keep them. No step waits for the disk."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

from nybble.engine.disk.folder import BlockFile, BlockFolder

NUM_READERS = 4
PATIENCE_S = 30.0  # for one job. After that the engine does without the disk, until the job ends
T = TypeVar("T")
Has = Callable[[int, bytes], bool]  # of a cache group and a key


class Entry(NamedTuple):
    """A block, or a snapshot of the recurrent state."""

    group: int  # as in `Move`
    key: bytes
    used_ns: int


class DiskStore:
    def __init__(
        self,
        folder: BlockFolder,
        identity: bytes,
        buffers: Sequence[Sequence[memoryview]],
        new_executor: Callable[[int], Executor] = ThreadPoolExecutor,
    ) -> None:
        """`buffers`: each group's staging buffers, of one entry each. Half are for reading, and half for writing."""
        self.folder, self._identity, self._buffers, self._new_executor = folder, identity, buffers, new_executor
        self._readers, self._writer = new_executor(NUM_READERS), new_executor(1)
        self._jobs: deque[tuple[Future[Any], float]] = deque()  # with when each was submitted
        self._has_had_jobs = False

    def buffer_ids(self, is_for_writing: bool) -> list[list[int]]:
        return [list(range(is_for_writing, len(buffers), 2)) for buffers in self._buffers]

    def look_up(self, search: Callable[[Has], T]) -> Future[T]:
        return self._submit(self._readers, lambda: search(self._has))

    def read(self, entry: Entry, buffer: int) -> Future[bool]:
        return self._submit(self._readers, lambda: self.folder.read(self._file(entry, buffer)))

    def write(self, staged: Sequence[tuple[Entry, int]]) -> Future[int]:
        """Gives how many were written. Writes, removals and touches end in the order of their calls."""
        return self._submit(self._writer, lambda: self.folder.write(list(starmap(self._file, staged))))

    def remove(self, entries: Sequence[Entry]) -> Future[None]:
        return self._submit(self._writer, lambda: self.folder.remove([self._name(*entry[:2]) for entry in entries]))

    def tidy(self, notes: Sequence[BlockFile]) -> None:
        """Behind the start: applies the limit, and writes these."""
        self._writer.submit(self.folder.write, notes)

    def touch(self, entries: Sequence[Entry]) -> Future[list[Entry]]:
        """Marks them as used, and gives those that are not on disk."""

        def is_missing(entry: Entry) -> bool:
            return not self.folder.touch(self._name(*entry[:2]), len(self._buffers[entry.group][0]), entry.used_ns)

        return self._submit(self._writer, lambda: list(filter(is_missing, entries)))

    @property
    def is_stalled(self) -> bool:
        while self._jobs and self._jobs[0][0].done():
            self._jobs.popleft()
        if not self._jobs or time.monotonic() < self._jobs[0][1] + PATIENCE_S:
            return False
        self.folder.warn(f"has not answered for {PATIENCE_S:g} s, and is not used until it does")
        return True

    def wait(self, timeout_s: float) -> None:
        """For half of the jobs, so that the threads have work left while the engine takes the results."""
        if jobs := [job for job, _ in self._jobs if not job.done()]:
            with suppress(TimeoutError):
                jobs[(len(jobs) - 1) // 2].result(timeout_s)

    def reclaim_buffers(self) -> None:
        """Waits for every job, even one whose submission Ctrl-C cut short. If they hang, it stays stalled instead."""
        if not self._has_had_jobs:
            return
        writer = self._new_executor(1)
        ending = writer.submit(partial(_shut_down, self._readers, self._writer))
        self._writer, self._readers = writer, self._new_executor(NUM_READERS)
        with suppress(TimeoutError):
            ending.result(0 if self.is_stalled else PATIENCE_S)
        self._jobs = deque([(ending, -math.inf)])

    def _submit(self, executor: Executor, work: Callable[[], T]) -> Future[T]:
        self._has_had_jobs = True
        job = executor.submit(work)
        self._jobs.append((job, time.monotonic()))
        return job

    def _has(self, group: int, key: bytes) -> bool:
        return self.folder.has(self._name(group, key), len(self._buffers[group][0]))

    def _file(self, entry: Entry, buffer: int) -> BlockFile:
        return BlockFile(self._name(entry.group, entry.key), self._buffers[entry.group][buffer], entry.used_ns)

    def _name(self, group: int, key: bytes) -> bytes:
        return sha256(b"%s%s%d" % (self._identity, key, group)).digest()


def _shut_down(*executors: Executor) -> None:
    for executor in executors:
        executor.shutdown()
