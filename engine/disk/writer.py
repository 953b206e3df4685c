"""Takes published blocks to disk, behind the steps. It holds none, so one that is evicted before its turn is lost."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from nybble.engine.block_pool import BlockPool
from nybble.engine.disk.store import DiskStore, Entry
from nybble.engine.outputs import EngineStats
from nybble.engine.plan import Move


class Writer:
    def __init__(self, store: DiskStore, pools: Sequence[BlockPool], moves: list[Move], stats: EngineStats) -> None:
        self._store, self._pools, self._moves, self._stats = store, pools, moves, stats
        self._free = store.buffer_ids(is_for_writing=True)
        self._backlogs = [OrderedDict[bytes, Entry]() for _ in pools]
        self._copying: dict[tuple[int, int], Entry] = {}  # by group and buffer
        self._under_way: set[tuple[int, bytes]] = set()  # being copied or written
        self._barred: set[bytes] = set()  # keys
        self._jobs: deque[tuple[Future[Any], list[tuple[Entry, int]]]] = deque()  # only a write has buffers

    @property
    def has_work(self) -> bool:
        return bool(self._copying or (self._jobs and not self._store.is_stalled) or any(self._backlogs))

    def add(self, entry: Entry) -> None:
        """One that is published by the next plan."""
        if (entry.group, entry.key) not in self._under_way:
            self._backlogs[entry.group][entry.key] = entry

    def keep(self, entries: Sequence[Entry]) -> None:
        """Marks those on disk as used, and writes the others if they are still in memory."""
        if entries and not self._store.is_stalled:
            self._jobs.append((self._store.touch(entries), []))

    def remove(self, entries: Sequence[Entry]) -> None:
        """Nor are they written again, since what memory holds may be the same."""
        self._barred.update(entry.key for entry in entries)
        self._jobs.append((self._store.remove(entries), []))

    def advance(self) -> None:
        """Before the plan allocates anything, so that a block which the last step released is still there."""
        while self._jobs and self._jobs[0][0].done():
            job, staged = self._jobs.popleft()
            if staged:
                self._written(staged, job.result())
                continue
            for entry in job.result() or ():
                if self._pools[entry.group].find(entry.key):
                    self.add(entry)
        is_stalled = self._store.is_stalled
        for group, backlog in enumerate(self._backlogs):
            while backlog and (self._free[group] or is_stalled):
                key, entry = backlog.popitem(last=False)
                if is_stalled or not (block := self._pools[group].find(key)):
                    self._stats.num_disk_dropped_blocks += 1
                    continue
                buffer = self._free[group].pop()
                self._moves.append(Move("to disk", block, buffer, group))
                self._copying[group, buffer] = entry
                self._under_way.add((group, key))

    def copied(self, moves: Sequence[Move]) -> None:
        staged = [(self._copying.pop((group, buffer)), buffer) for kind, _, buffer, group in moves if kind == "to disk"]
        if self._barred:
            self._written([pair for pair in staged if pair[0].key in self._barred], 0)
            staged = [pair for pair in staged if pair[0].key not in self._barred]
        if staged:
            self._jobs.append((self._store.write(staged), staged))

    def _written(self, staged: Sequence[tuple[Entry, int]], num_written: int) -> None:
        self._stats.num_disk_written_blocks += num_written
        self._stats.num_disk_dropped_blocks += len(staged) - num_written
        for entry, buffer in staged:
            self._free[entry.group].append(buffer)
            self._under_way.remove((entry.group, entry.key))
