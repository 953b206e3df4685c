"""Brings blocks from disk into the pools. One is published only once its checksum holds, so a bad file is a miss."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from nybble.engine.block_pool import BlockPool
from nybble.engine.disk.store import DiskStore, Entry
from nybble.engine.outputs import EngineStats
from nybble.engine.plan import Move


@dataclass(eq=False)
class Fetch:
    """One request's. Until it ends it holds all the blocks that its hit needs, those that were in memory too."""

    blocks: dict[Entry, int]
    unread: deque[Entry]
    num_missing: int  # unread, or being read


class Reader:
    def __init__(self, store: DiskStore, pools: Sequence[BlockPool], moves: list[Move], stats: EngineStats) -> None:
        self._store, self._pools, self._moves, self._stats = store, pools, moves, stats
        self.fetches: dict[int, Fetch] = {}  # by request id, oldest first
        self._free = store.buffer_ids(is_for_writing=False)
        self._jobs: deque[tuple[Future[bool], Fetch, Entry, int]] = deque()
        self._coming: set[tuple[int, bytes]] = set()
        self.num_copying = 0  # buffers that a plan has yet to empty

    def is_coming(self, entry: Entry) -> bool:
        return (entry.group, entry.key) in self._coming

    def start(self, request_id: int, entries: Sequence[Entry]) -> None:
        """Does nothing if they are all in memory, or do not all fit."""
        pools = self._pools
        blocks = {entry: pools[entry.group].find(entry.key) for entry in entries}
        unread = deque(entry for entry, block in blocks.items() if not block)
        spare = [pool.num_free for pool in pools]
        for entry in entries:
            spare[entry.group] -= not pools[entry.group].is_held(entry.key)
        if not unread or min(spare) < 0:
            return
        for entry, block in blocks.items():
            if block:  # before any is allocated, which could evict it
                pools[entry.group].hold(block)
        for entry in unread:
            blocks[entry] = pools[entry.group].allocate()
            self._coming.add((entry.group, entry.key))
        self.fetches[request_id] = Fetch(blocks, unread, len(unread))
        self._read_on()

    def end(self, request_id: int) -> None:
        """What has arrived stays in the prefix cache."""
        if fetch := self.fetches.pop(request_id, None):
            while fetch.blocks:
                entry, block = fetch.blocks.popitem()
                if not self._pools[entry.group].is_published(block):
                    self._coming.discard((entry.group, entry.key))
                self._pools[entry.group].release(block)

    def advance(self) -> None:
        while self._jobs and self._jobs[0][0].done():
            job, fetch, entry, buffer = self._jobs.popleft()
            fetch.num_missing -= 1
            is_sound = job.result()
            self._stats.num_disk_read_blocks += is_sound
            self._stats.num_disk_failed_reads += not is_sound
            if is_sound and fetch.blocks and self._publish(fetch, entry):
                self._moves.append(Move("from disk", buffer, fetch.blocks[entry], entry.group))
                self.num_copying += 1
            else:
                self._free[entry.group].append(buffer)
        self._read_on()

    def copied(self, moves: Sequence[Move]) -> None:
        for kind, buffer, _, group in moves:
            if kind == "from disk":
                self._free[group].append(buffer)
                self.num_copying -= 1
        self._read_on()

    def _publish(self, fetch: Fetch, entry: Entry) -> bool:
        """False if a sequence has computed the same block meanwhile."""
        pool = self._pools[entry.group]
        self._coming.discard((entry.group, entry.key))
        if twin := pool.find(entry.key):
            pool.release(fetch.blocks[entry])
            pool.hold(twin)
            fetch.blocks[entry] = twin
        else:
            pool.publish(fetch.blocks[entry], entry.key)
        return not twin

    def _read_on(self) -> None:
        for fetch in self.fetches.values():
            while fetch.unread and self._free[fetch.unread[0].group]:
                entry = fetch.unread.popleft()
                buffer = self._free[entry.group].pop()
                self._jobs.append((self._store.read(entry, buffer), fetch, entry, buffer))
