"""The files of the prefix cache: private, checksummed and bounded. Any of them may be deleted at any time.

The folder is its own index, so a start reads none of it. A file's mtime is its last use. Readers take no lock. Whoever
writes or deletes holds the lock file, which has the size of all the files, and is empty while that size is changing.
The folder is scanned only to evict, or after a kill, damage or somebody else's change.
"""

import heapq
import logging
import os
import re
import shutil
import stat
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nybble.errors import OptionError
from nybble.files import UNFINISHED, atomic_write, open_locked

log = logging.getLogger(__name__)

MAGIC = b"nybkv\0\0\1"  # its last byte is the version of the format
HEADER_BYTES = len(MAGIC) + 32 + 4  # and then the file's name, and the CRC-32 of what follows
SUBFOLDER, LOCK_FILE, SUFFIX = "nybble-prefixes", "lock", ".kv"
OUR_FILE = re.compile(rf"[0-9a-f]{{64}}{re.escape(SUFFIX)}({re.escape(UNFINISHED)})?")
PAGE_BYTES = 4096  # file systems round a file up to this
SPARE_DISK_BYTES, SPARE_DISK_SHARE = 10**9, 0.05  # the smaller stays free: a cache must not be what fills the disk
MAX_CANDIDATES = 2**16  # for eviction, that one scan remembers
LOCK_TIMEOUT_S = 10.0


class BlockFile(NamedTuple):
    name: bytes  # a SHA-256
    data: memoryview  # what to write, or where to read it to
    used_ns: int


def bytes_on_disk(data_bytes: int) -> int:
    return _in_pages(HEADER_BYTES + data_bytes)


class BlockFolder:
    """Any thread may call `has` and `read`, and one thread the rest."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path, self.max_bytes = parent / SUBFOLDER, max_bytes
        self.num_bytes = 0  # of every model and process, when this one last held the lock
        self._oldest: list[tuple[int, str]] = []  # mtimes and names, the oldest last
        self._damaged: deque[bytes] = deque()
        self._must_scan = False
        self._lock_timeout_s = LOCK_TIMEOUT_S
        self._warnings: set[str] = set()

    def check(self) -> None:
        """Raises OptionError if another user could put blocks there. It need not exist."""
        parent = self.path.parent
        with suppress(OSError):
            if stat.S_ISDIR((found := parent.stat()).st_mode) and (problem := _how_exposed(found)):
                raise OptionError(
                    f"--prefix-cache-dir must be private, and {parent} {problem}. Give a folder of your own, or a new "
                    "one within this one."
                )
            if not stat.S_ISDIR((found := self.path.lstat()).st_mode) or found.st_uid != os.geteuid():
                raise OptionError(f"{self.path} is not a folder of this user's. Change --prefix-cache-dir.")

    def create(self) -> None:
        """Raises OptionError for a folder that is not private, and OSError as the system does."""
        missing = list(takewhile(lambda folder: not folder.is_dir(), self.path.parents))
        for folder in reversed(missing):  # `parents=True` would leave their modes to the umask
            folder.mkdir(0o700, exist_ok=True)
        self.check()
        with suppress(FileExistsError):
            self.path.mkdir(0o700)
        self.check()
        if (mode := self.path.stat().st_mode) & 0o077 and not os.statvfs(self.path).f_flag & os.ST_RDONLY:
            with suppress(PermissionError):
                self.path.chmod(mode & 0o700)  # a copy may have lost its mode
            if self.path.stat().st_mode & 0o077:
                raise OptionError(f"The file system of {self.path} cannot make it private. Change --prefix-cache-dir.")

    def has(self, name: bytes, data_bytes: int) -> bool:
        return self._find(name, data_bytes) is not None

    def read(self, file: BlockFile) -> bool:
        """False unless `file.data` now holds what was written under that name."""
        header = bytearray(HEADER_BYTES)
        try:
            descriptor = os.open(self._path(file.name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                found = os.fstat(descriptor)
                is_whole = _is_ours(found) and found.st_size == HEADER_BYTES + len(file.data)
                is_whole = is_whole and os.readv(descriptor, [header, file.data]) == found.st_size
            finally:
                os.close(descriptor)
        except FileNotFoundError:  # evicted since it was looked up
            return False
        except OSError as error:
            self.warn(f"cannot be read ({error.strerror}), so prompts are computed instead")
            return False
        if is_whole and header == _header(file):
            self._refresh(file.name, found, file.used_ns)
            return True
        self._reject(file.name)
        return False

    def touch(self, name: bytes, data_bytes: int, used_ns: int) -> bool:
        """As `has`, and marks the file as used."""
        if found := self._find(name, data_bytes):
            self._refresh(name, found, used_ns)
        return found is not None

    def write(self, files: Sequence[BlockFile]) -> int:
        """Evicts what was used before them, as far as is needed. Returns how many were written."""
        num_written = 0
        with self._or_warn(), self._locked():
            while self._damaged:
                self._remove(self._path(self._damaged.popleft()))
            self._make_room(self.max_bytes, time.time_ns())
            disk = shutil.disk_usage(self.path)
            spare = min(SPARE_DISK_BYTES, int(SPARE_DISK_SHARE * disk.total))
            max_bytes = min(self.max_bytes, self.num_bytes + max(disk.free - spare, 0))
            for file in files:
                with self._or_warn():
                    num_written += self._write(file, max_bytes)
        return num_written

    def remove(self, names: Sequence[bytes]) -> None:
        self._damaged.extend(names)
        self.write([])

    def warn(self, problem: str) -> None:
        """Once for each problem."""
        if problem not in self._warnings:
            self._warnings.add(problem)
            log.warning("The prefix cache in %s %s.", self.path, problem)

    def _find(self, name: bytes, data_bytes: int) -> os.stat_result | None:
        with suppress(OSError):
            if _is_ours(found := os.lstat(self._path(name))):
                if found.st_size == HEADER_BYTES + data_bytes:
                    return found
                self._reject(name)
        return None

    def _reject(self, name: bytes) -> None:
        self.warn("has damaged files. They are removed, and their tokens computed again")
        self._must_scan = True  # the lock file counts it at the size that it once had
        self._damaged.append(name)

    def _write(self, file: BlockFile, max_bytes: int) -> bool:
        path, num_bytes = self._path(file.name), bytes_on_disk(len(file.data))
        self._remove(path)
        if not self._make_room(max_bytes - num_bytes, file.used_ns):
            if max_bytes < self.max_bytes:
                self.warn("does not grow, because its disk is nearly full")
            return False
        # The checksum shows what a power cut did.
        with atomic_write(Path(path), is_locked=True, is_durable=False, is_private=True) as out:
            out.writelines([_header(file), file.data])
            out.flush()
            os.utime(out.fileno(), ns=(file.used_ns, file.used_ns))
        self.num_bytes += num_bytes
        return True

    def _make_room(self, max_bytes: int, before_ns: int) -> bool:
        """A file only ever gets newer, so the order that a scan found holds for those that have not changed since."""
        may_scan = True
        while self.num_bytes > max_bytes:
            if not self._oldest and may_scan:
                self._scan()
                may_scan = False
                continue
            if not self._oldest:
                return False
            used_ns, path = self._oldest[-1]
            with suppress(FileNotFoundError):
                if os.lstat(path).st_mtime_ns == used_ns:
                    if used_ns >= before_ns:
                        return False
                    self._remove(path)
                    may_scan = True
            self._oldest.pop()
        return True

    def _scan(self) -> None:
        self.num_bytes, self._must_scan = 0, False
        self._oldest = heapq.nsmallest(MAX_CANDIDATES, self._count_files())[::-1]

    def _count_files(self) -> Iterator[tuple[int, str]]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not ((match := OUR_FILE.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)):
                    continue
                with suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    if found.st_uid != os.geteuid():
                        continue
                    if match[1]:  # its writer was killed, since we hold the lock
                        Path(entry.path).unlink()
                        continue
                    if found.st_mtime_ns > time.time_ns():  # the clock was wrong, and it would stay for ever
                        os.utime(entry.path, ns=(0, 0))
                        found = os.lstat(entry.path)
                    self.num_bytes += _in_pages(found.st_size)
                    yield found.st_mtime_ns, entry.path

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if _is_ours(found := os.lstat(path)):
                Path(path).unlink()
                self.num_bytes = max(self.num_bytes - _in_pages(found.st_size), 0)

    def _refresh(self, name: bytes, found: os.stat_result, used_ns: int) -> None:
        if found.st_mtime_ns < used_ns:
            with suppress(OSError):  # a read-only cache still gives hits
                os.utime(self._path(name), ns=(used_ns, used_ns), follow_symlinks=False)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.create()  # somebody may have cleared the cache
        with self._open_lock() as lock:
            lock.seek(0)
            total = (record := lock.read(64)).partition(b" ")[0]
            lock.truncate(0)
            if total.isdigit() and record == self._record(int(total)) and not self._must_scan:
                self.num_bytes = int(total)
            else:
                self._scan()
            yield
            lock.write(self._record(self.num_bytes))

    def _record(self, num_bytes: int) -> bytes:
        """For the lock file. It no longer matches once it is damaged, or the folder has changed."""
        return b"%d %d" % (num_bytes, zlib.crc32(b"%d %d" % (num_bytes, self.path.stat().st_mtime_ns)))

    def _open_lock(self) -> BinaryIO:
        path, deadline_s = self.path / LOCK_FILE, time.monotonic() + self._lock_timeout_s
        path.touch(0o600)
        while True:
            try:
                lock = open_locked(path, "another process does not release its lock")
            except OptionError:
                if time.monotonic() >= deadline_s:
                    self._lock_timeout_s = 0.0  # it may be suspended, and is not waited for again
                    raise
                time.sleep(0.002)
            else:
                self._lock_timeout_s = LOCK_TIMEOUT_S
                return lock

    @contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OptionError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self.warn(f"cannot be written ({reason}), so it keeps no new prompts while that lasts")

    def _path(self, name: bytes) -> str:
        return f"{self.path}/{name.hex()}{SUFFIX}"


def _header(file: BlockFile) -> bytes:
    return MAGIC + file.name + zlib.crc32(file.data).to_bytes(4)


def _in_pages(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES) * PAGE_BYTES


def _is_ours(found: os.stat_result) -> bool:
    """A checksum proves nothing of a file that another user wrote."""
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()


def _how_exposed(folder: os.stat_result) -> str | None:
    """In a sticky folder nobody can replace what is ours. A user's own group is often the user alone."""
    if folder.st_uid not in (0, os.geteuid()):
        return "belongs to another user"
    is_open = folder.st_mode & stat.S_IWOTH or (folder.st_mode & stat.S_IWGRP and folder.st_gid != os.getegid())
    return "can be written by other users" if is_open and not folder.st_mode & stat.S_ISVTX else None
