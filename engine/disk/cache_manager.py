"""The cache manager of an engine with a prefix cache on disk: what is looked up there, and what is kept.

The disk only fills the prefix cache in memory. A request waits for that, and then takes its hit as any other does.
"""

import time
from collections import abc
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from nybble.engine.cache_manager import CacheManager
from nybble.engine.disk.reader import Reader
from nybble.engine.disk.store import DiskStore, Entry, Has
from nybble.engine.disk.writer import Writer
from nybble.engine.limits import Limits
from nybble.engine.outputs import EngineStats
from nybble.engine.plan import Plan
from nybble.engine.request import Request, Sequence

LOOKUP_WAIT_S = 0.005  # in one plan. Most lookups take far less, and a slower one is collected by a later plan
IDLE_WAIT_S = 0.005
SNAPSHOT_TOKENS = 2048  # between a prompt's snapshots: about as many bytes as the keys and values between them
DEPTH_NS = 1000  # each block counts as this much older than the one before it, so a prefix is evicted from its end
HasBlock = Callable[[int, int], bool]  # of a cache group and an index


class Reach(NamedTuple):
    """In blocks."""

    end: int  # the furthest point from which every layer can go on
    shared: int  # and every attention layer


class DiskCacheManager(CacheManager):
    def __init__(self, limits: Limits, store: DiskStore, stats: EngineStats) -> None:
        super().__init__(limits)
        self._store, self._stats = store, stats
        self._pools = [holder.pool for holder in (*self.groups, self.states) if holder]
        self._reader = Reader(store, self._pools, self._moves, stats)
        self._writer = Writer(store, self._pools, self._moves, stats)
        self._lookups: dict[int, Future[Reach]] = {}  # by request id, as is the next
        self._ends_in_memory: dict[int, int] = {}  # before each fetch
        self._lookup_wait_s = 0.0
        self._has_buffers = False  # the jobs of the manager before this one may still be using them
        interval = self.states.interval if self.states else 1
        self._snapshot_tokens = -(-SNAPSHOT_TOKENS // interval) * interval

    @property
    def has_work(self) -> bool:
        return self._writer.has_work or self._reader.num_copying > 0

    def begin_plan(self) -> None:
        if not self._has_buffers:
            self._store.reclaim_buffers()
            self._has_buffers = True
        self._writer.advance()
        self._reader.advance()
        self._lookup_wait_s = LOOKUP_WAIT_S

    def idle(self) -> None:
        self._store.wait(IDLE_WAIT_S)

    def commit(self, plan: Plan) -> None:
        if plan.moves:
            self._reader.copied(plan.moves)
            self._writer.copied(plan.moves)

    def admit(self, request: Request) -> bool:
        sequence, request.admitted_ns = request.sequences[0], time.time_ns()
        count = self._num_reusable(sequence)
        if request.is_private or not count or request.host_blocks or self._store.is_stalled:  # swap space is nearer
            self._lookups.pop(request.id, None)
            return True
        keys = self._keys(sequence, count)[:count]
        if (reach := self._look_up(request, keys)) is None:
            return False
        entries = self._entries(sequence, 0, reach.end, reach.end * self.block_size)
        if self.states and reach.end:
            entries.append(self._entry(sequence, len(self.groups), reach.end - 1))
        if any(map(self._reader.is_coming, entries)):  # for an earlier request, and one read will do
            return False
        del self._lookups[request.id]
        sequence.num_shared = reach.shared * self.block_size
        self._reader.start(request.id, entries)
        if request.id in self._reader.fetches:
            self._ends_in_memory[request.id] = self._end_in_memory(keys)
        return True

    def is_fetching(self, request: Request) -> bool:
        if (fetch := self._reader.fetches.get(request.id)) is None:
            return False
        if fetch.num_missing and not self._store.is_stalled:
            return True
        sequence = request.sequences[0]
        num_gained = self._end_in_memory(sequence.block_keys[: self._num_reusable(sequence)])
        num_gained -= self._ends_in_memory.pop(request.id)
        if not request.was_preempted:
            self._stats.num_disk_cached_tokens += max(num_gained, 0) * self.block_size
        self._reader.end(request.id)
        return False

    def distrust(self, sequence: Sequence) -> None:
        """A passing fault of the hardware would otherwise fail its prompt after every restart."""
        indices, groups = range(len(sequence.token_ids) // self.block_size), range(len(self._pools))
        self._writer.remove([self._entry(sequence, group, index) for index in indices for group in groups])

    def take_cached(self, sequence: Sequence) -> int:
        num_shared = sequence.num_shared  # with a prompt on disk, which may be more than with any in memory
        num_skipped = super().take_cached(sequence)
        sequence.num_shared = max(sequence.num_shared, num_shared)
        return num_skipped

    def room(self, sequence: Sequence) -> int:
        """A recurrent model's chunks also end at regular places, so that a prompt which parts anywhere has a hit."""
        room, request = super().room(sequence), sequence.request
        stop = (sequence.num_computed // self._snapshot_tokens + 1) * self._snapshot_tokens
        is_wanted = self.states and stop < request.num_prompt_tokens and request.chunk_end(stop) == stop
        return min(room, stop) if is_wanted else room

    def reserve(self, sequence: Sequence, end: int) -> None:
        start, request = sequence.num_computed, sequence.request
        if self.states and start < request.num_prompt_tokens and _is_kept(request) and start in self._stops(sequence):
            entry = self._entry(sequence, len(self.groups), start // self.block_size - 1)
            if not self.states.pool.find(entry.key):  # so it is about to be published
                self._writer.add(entry)
        super().reserve(sequence, end)

    def settle(self, sequence: Sequence) -> None:
        """A prompt's blocks are written as they are computed. An answer's wait for its end."""
        request = sequence.request
        if sequence.num_published < request.num_prompt_tokens // self.block_size and _is_kept(request):
            end = min(sequence.num_computed, request.num_prompt_tokens) // self.block_size
            for entry in self._entries(sequence, sequence.num_published, end, 0):
                if not self._pools[entry.group].find(entry.key):
                    self._writer.add(entry)
        super().settle(sequence)

    def free(self, sequence: Sequence, will_resume: bool = False) -> None:
        request = sequence.request
        self._lookups.pop(request.id, None)
        self._ends_in_memory.pop(request.id, None)
        self._reader.end(request.id)
        is_beam = request.params.use_beam_search and sequence.num_generated  # those are freed in every step
        if sequence.num_computed and _is_kept(request) and not (will_resume or is_beam):
            if sequence.num_computed <= request.num_prompt_tokens:  # aborted, perhaps right after a chunk
                self.settle(sequence)
            self._writer.keep(self._worth_keeping(sequence))
        super().free(sequence, will_resume)

    def _look_up(self, request: Request, keys: list[bytes]) -> Reach | None:
        """None while the disk has yet to answer."""
        if request.id not in self._lookups:
            in_memory = [[bool(pool.find(key)) for key in keys] for pool in self._pools]
            self._lookups[request.id] = job = self._store.look_up(partial(self._search, keys, in_memory))
            start_s = time.monotonic()
            with suppress(TimeoutError):
                job.result(max(self._lookup_wait_s, 0))
            self._lookup_wait_s -= time.monotonic() - start_s
        job = self._lookups[request.id]
        return job.result() if job.done() else None

    def _search(self, keys: list[bytes], in_memory: list[list[bool]], is_on_disk: Has) -> Reach:
        """In a thread of the store's."""
        has = cache(lambda group, index: in_memory[group][index] or is_on_disk(group, keys[index]))
        return self._reach(len(keys), has)

    def _end_in_memory(self, keys: list[bytes]) -> int:
        return self._reach(len(keys), lambda group, index: bool(self._pools[group].find(keys[index]))).end

    def _reach(self, count: int, has: HasBlock) -> Reach:
        end = shared = self._attention_end(count, has)
        while self.states and end and not has(len(self.groups), end - 1):
            end = next((index + 1 for index in reversed(range(end)) if has(len(self.groups), index)), 0)
            end = self._attention_end(end, has)
        return Reach(end, shared)

    def _attention_end(self, end: int, has: HasBlock) -> int:
        """A gap within what `end` attends to is also within what every point after that gap attends to."""
        while True:
            gaps = (
                index
                for group in self.groups
                for index in range(group.first_visible(end * self.block_size), end)
                if not has(group.index, index)
            )
            if (gap := next(gaps, None)) is None:
                return end
            end = gap

    def _worth_keeping(self, sequence: Sequence) -> list[Entry]:
        """Few prompts part from an answer in its middle, so of that only what its end attends to."""
        request, size, end = sequence.request, self.block_size, sequence.num_published
        prompt_end = min(request.num_prompt_tokens // size, end)
        entries = [] if sequence.index else self._entries(sequence, 0, prompt_end, 0)  # the first sample's will do
        entries += self._entries(sequence, prompt_end, end, end * size)
        if self.states:
            stops = {*self._stops(sequence), request.num_cached_tokens}
            indices = {stop // size - 1 for stop in stops if 0 < stop < sequence.num_computed}
            later = range(max(indices, default=-1) + 1, end)
            indices.update(index for index in later if sequence.block_keys[index] == sequence.passing_snapshot)
            entries += [self._entry(sequence, len(self.groups), index) for index in sorted(indices)]
        return entries

    def _stops(self, sequence: Sequence) -> abc.Set[int]:
        """The places in its prompt whose snapshots are kept."""
        assert self.states
        regular = range(self._snapshot_tokens, sequence.request.num_prompt_tokens, self._snapshot_tokens)
        return {stop for stop in (*self.states.stops(sequence), *regular) if stop > 0}

    def _entries(self, sequence: Sequence, start: int, end: int, seen_from: int) -> list[Entry]:
        """Those blocks of every cache group, but for any that is behind a window at the position `seen_from`."""
        firsts = [group.first_visible(seen_from) for group in self.groups]
        return [
            self._entry(sequence, group, index)
            for index in range(start, end)
            for group, first in enumerate(firsts)
            if index >= first
        ]

    def _entry(self, sequence: Sequence, group: int, index: int) -> Entry:
        return Entry(group, self._keys(sequence, index + 1)[index], sequence.request.admitted_ns - index * DEPTH_NS)


def _is_kept(request: Request) -> bool:
    """A text whose logits are wanted is computed whole each time, so it would only evict prompts."""
    return not (request.is_private or request.keeps_logits)
