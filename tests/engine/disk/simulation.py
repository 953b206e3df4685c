"""The simulation with a make-believe disk, whose jobs end when it says so, and whose files may go bad at any time."""

import random
from array import array
from collections import Counter, deque
from concurrent.futures import Future

from nybble.engine.cost_model import CostModel
from nybble.engine.disk.store import DiskStore
from nybble.engine.scheduler import Scheduler
from tests.engine.simulation import Simulation


class Folder:
    def __init__(self):
        self.files, self.used_ns, self.damaged = {}, {}, set()
        self.is_full, self.num_reads = False, 0

    def has(self, name, data_bytes):
        return name in self.files

    def read(self, file):
        self.num_reads += 1
        is_sound = file.name in self.files and file.name not in self.damaged
        file.data[:] = self.files[file.name] if is_sound else b"?" * len(file.data)
        if not is_sound:
            self.files.pop(file.name, None)
        return is_sound

    def touch(self, name, data_bytes, used_ns):
        return name in self.files

    def write(self, files):
        for file in () if self.is_full else files:
            self.files[file.name] = bytes(file.data)
            self.damaged.discard(file.name)
        return 0 if self.is_full else len(files)

    def warn(self, problem):
        pass


class Job(Future):
    def result(self, timeout=None):
        return super().result(0)


class Threads:
    """One keeps its jobs in order, and several do not."""

    def __init__(self, count, rng):
        self.count, self.rng, self.queue = count, rng, deque()

    def submit(self, work):
        self.queue.append((job := Job(), work))
        return job

    def run(self, num_jobs):
        for _ in range(min(num_jobs, len(self.queue))):
            job, work = entry = self.queue[self.rng.randrange(min(self.count, len(self.queue)))]
            self.queue.remove(entry)
            job.set_result(work())

    def shutdown(self):
        self.run(len(self.queue))


class DiskSimulation(Simulation):
    def __init__(self, limits, mode="recompute", proposer=None, *, folder, seed=0, speeds=(99,), staged=2, **options):
        """In a step, each kind of thread ends one of `speeds` jobs."""
        super().__init__(limits, mode, proposer, **options)
        self.folder, self.rng, self.speeds, self.threads = folder, random.Random(seed), speeds, []
        counts = [limits.block_size] * len(limits.groups) + [1 + limits.max_drafts] * bool(limits.num_states)
        self.buffers = [[memoryview(bytearray(8 * count)) for _ in range(2 * staged)] for count in counts]
        store = DiskStore(folder, b"model", self.buffers, self.new_threads)
        self.scheduler = Scheduler(limits, CostModel(), mode, proposer, disk=store)

    def new_threads(self, count):
        self.threads.append(Threads(count, self.rng))
        return self.threads[-1]

    def step(self, between=lambda: None):
        def and_the_disk():
            between()
            self.run_threads()

        super().step(and_the_disk)

    def run_threads(self):
        for threads in self.threads:
            threads.run(self.rng.choice(self.speeds))

    def move(self, kind, source, target, group):
        if kind == "to disk":
            content, buffer = self.device[group, source], self.buffers[group][target]
            buffer[:] = array("q", [content[offset] for offset in range(len(buffer) // 8)]).tobytes()
        elif kind == "from disk":
            self.device[group, target] = dict(enumerate(self.buffers[group][source].cast("q")))
        else:
            super().move(kind, source, target, group)

    def held_for_the_disk(self, pool):
        cache = self.scheduler.cache
        assert cache._reader.fetches.keys() <= self.scheduler.running.keys()
        blocks = [pair for fetch in cache._reader.fetches.values() for pair in fetch.blocks.items()]
        return Counter(block for entry, block in blocks if cache._pools[entry.group] is pool)
