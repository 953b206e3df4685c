"""The files: their checksums, their permissions, their limit, and who else may be in the folder."""

import errno
import fcntl
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from types import SimpleNamespace

import pytest

from nybble import OptionError
from nybble.engine.disk import folder as module
from nybble.engine.disk.folder import BlockFile, BlockFolder

PAGE, SIZE = 4096, 1000
as_root = pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")


def block(number, used_ns=None):
    data = sha256(b"%d" % number).digest() * 40
    return BlockFile(sha256(b"name %d" % number).digest(), memoryview(data[:SIZE]), used_ns or 10**9 * (number + 1))


def path_of(folder, number):
    return folder.path / f"{block(number).name.hex()}.kv"


def read(folder, number, used_ns=None):
    file = block(number, used_ns)._replace(data=memoryview(bytearray(SIZE)))
    is_found = folder.read(file)
    assert not is_found or file.data == block(number).data
    return is_found


def kept(folder):
    return [number for number in range(200) if path_of(folder, number).is_file()]


def fill(parent, numbers, num_pages=100):
    folder = BlockFolder(parent, num_pages * PAGE)
    folder.write(list(map(block, numbers)))
    return folder


@pytest.fixture
def umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_all_is_private_whatever_the_umask(tmp_path, umask):
    fill(tmp_path / "in/a/new", [0, 1]).path.chmod(0o755)
    fill(tmp_path / "in/a/new", [2])
    modes = [stat.filemode(path.stat().st_mode) for path in tmp_path.rglob("*")]
    assert sorted(modes) == ["-rw-------"] * 4 + ["drwx------"] * 4


def test_any_changed_byte_and_any_other_length_is_a_miss(tmp_path, caplog):
    folder = fill(tmp_path, [0, 1])
    path, whole = path_of(folder, 0), path_of(folder, 0).read_bytes()
    places = [*range(50), *range(50, len(whole), 97), len(whole) - 1]
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    others = [b"", whole[:44], whole[:-1], whole + b"\0", bytes(len(whole)), path_of(folder, 1).read_bytes()]
    for content in flipped + others:
        path.write_bytes(content)
        assert not read(folder, 0)
    assert len(caplog.records) == 1 and "damaged" in caplog.text
    folder.write([])
    assert kept(folder) == [1] and read(folder, 1)


@pytest.mark.parametrize("kind", ["pipe", "folder", "link", pytest.param("another user's", marks=as_root)])
def test_only_a_plain_file_of_ours_is_read_or_evicted(tmp_path, kind):
    folder = fill(tmp_path, [0])
    path = path_of(folder, 0)
    outside = path.rename(tmp_path / "outside")
    if kind == "another user's":
        os.chown(shutil.copy(outside, path), 12345, 12345)
    else:
        {"pipe": os.mkfifo, "folder": os.mkdir, "link": lambda path: path.symlink_to(outside)}[kind](path)
    assert not folder.has(block(0).name, SIZE) and not read(folder, 0)
    folder.write([])
    fill(tmp_path, range(1, 9), 2)
    assert os.path.lexists(path) and outside.exists()


def test_the_least_recently_used_go_first_across_restarts(tmp_path):
    folder = fill(tmp_path, range(4), 4)
    assert read(folder, 0, 20 * 10**9) and folder.touch(block(1).name, SIZE, 21 * 10**9)
    assert folder.touch(block(1).name, SIZE, 1) and not folder.touch(block(9).name, SIZE, 1)
    assert kept(fill(tmp_path, [4, 5], 4)) == [0, 1, 4, 5]
    assert kept(fill(tmp_path, [], 1)) == [1]


def test_a_use_after_the_scan_still_counts(tmp_path):
    folder = fill(tmp_path, range(5), 4)
    read(BlockFolder(tmp_path, 0), 1, 20 * 10**9)
    folder.write([block(5)])
    assert kept(folder) == [1, 3, 4, 5]


def test_a_block_evicts_none_that_is_newer(tmp_path):
    folder = BlockFolder(tmp_path, 3 * PAGE)
    assert folder.write([block(number, 10**9 - number) for number in range(9)]) == 3
    assert kept(folder) == [0, 1, 2]


def test_a_file_from_the_future_is_not_kept_for_ever(tmp_path):
    BlockFolder(tmp_path, PAGE).write([block(0, 2**62)])
    assert kept(fill(tmp_path, [1], 1)) == [1]


def test_writers_that_share_the_folder_share_its_limit(tmp_path):
    def write(first):
        folder, sizes = BlockFolder(tmp_path, 10 * PAGE), []
        for number in range(first, 45, 3):
            folder.write([block(number, time.time_ns())])
            with folder._open_lock():
                sizes.append(len(list(folder.path.glob("*.kv"))))
        return max(sizes)

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(write, range(3))) == 10
    folder = BlockFolder(tmp_path, 0)
    assert len(kept(folder)) == 10 and all(read(folder, number) for number in kept(folder))


def test_a_start_scans_nothing_and_evicting_scans_once_for_many_files(tmp_path, monkeypatch):
    fill(tmp_path, range(9))
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    folder = fill(tmp_path, range(9, 20), 20)
    assert not scans
    for number in range(20, 60):
        folder.write([block(number)])
    assert kept(folder) == list(range(40, 60)) and len(scans) == 2


def test_no_damage_to_the_lock_file_lifts_the_limit(tmp_path):
    folder = fill(tmp_path, range(4), 4)
    for number, place in enumerate(range(7), 4):
        record = bytearray((folder.path / "lock").read_bytes())
        record[place] ^= 1
        (folder.path / "lock").write_bytes(record)
        assert kept(fill(tmp_path, [number], 4)) == list(range(number - 3, number + 1))


@pytest.mark.parametrize("size", [0, 50 * PAGE])
def test_a_file_of_another_length_is_reported_and_leaves_the_count_right(tmp_path, caplog, size):
    folder = fill(tmp_path, range(4))
    os.truncate(path_of(folder, 3), size)
    assert not folder.has(block(3).name, SIZE) and "damaged" in caplog.text
    folder.write([block(3)])
    assert folder.num_bytes == 4 * PAGE and read(folder, 3)


def test_files_that_somebody_copies_in_or_deletes_are_counted(tmp_path):
    folder = fill(tmp_path / "a", range(4, 8), 4)
    for path in fill(tmp_path / "b", range(3)).path.glob("*.kv"):
        shutil.copy2(path, folder.path)
    os.utime(folder.path, (1, 1))  # the clock may not have ticked
    folder.write([block(8)])
    assert kept(folder) == [5, 6, 7, 8]
    path_of(folder, 7).unlink()
    os.utime(folder.path, (2, 2))
    folder.write([block(9)])
    assert kept(folder) == [5, 6, 8, 9]


def test_other_peoples_files_stay_and_a_killed_writers_go(tmp_path):
    folder = fill(tmp_path, [0, 1], 3)
    theirs = [tmp_path / path_of(folder, 0).name, *(folder.path / name for name in ("a.kv", "notes.unfinished"))]
    half_written = path_of(folder, 2).with_suffix(".kv.unfinished")
    for path in (*theirs, half_written):
        path.write_bytes(bytes(10 * PAGE))
    (folder.path / "lock").write_bytes(b"")  # as a writer leaves it
    folder.write(list(map(block, range(3, 9))))
    assert kept(folder) == [6, 7, 8] and all(path.exists() for path in theirs) and not half_written.exists()


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    folder = fill(tmp_path / "cache", range(3), 3)
    shutil.rmtree(tmp_path / "cache")
    assert not read(folder, 0) and folder.write([block(3), block(4)]) == 2 and folder.num_bytes == 2 * PAGE


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_warns_once_still_reads_and_recovers(tmp_path, monkeypatch, caplog, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    folder = fill(tmp_path, [0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", refuse)
        assert folder.write([block(1), block(2)]) == folder.write([block(3)]) == 0
        assert read(folder, 0, 20 * 10**9) and folder.touch(block(0).name, SIZE, 21 * 10**9)
    assert len(caplog.records) == 1 and os.strerror(code) in caplog.text
    assert folder.write([block(4)]) == 1 and len(list(folder.path.iterdir())) == 3


def test_on_a_nearly_full_disk_it_replaces_its_files_and_does_not_grow(tmp_path, monkeypatch):
    folder = fill(tmp_path, range(3))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9 + PAGE))
    folder.write(list(map(block, range(3, 9))))
    assert kept(folder) == [5, 6, 7, 8]


def test_a_process_that_hangs_with_the_lock_stops_only_the_writing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(module, "LOCK_TIMEOUT_S", 0.01)
    folder = fill(tmp_path, [0])
    with (folder.path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not folder.write([block(1)]) and read(folder, 0) and "does not release its lock" in caplog.text
    assert folder.write([block(1)])


def test_a_folder_in_which_others_could_put_blocks_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(OptionError, match="can be written by other users"):
        BlockFolder(tmp_path, PAGE).create()
    BlockFolder(tmp_path / "within", PAGE).create()
    tmp_path.chmod(0o1777)
    (tmp_path / "nybble-prefixes").symlink_to("within")
    with pytest.raises(OptionError, match="not a folder of this user's"):
        BlockFolder(tmp_path, PAGE).create()
    (tmp_path / "nybble-prefixes").unlink()
    BlockFolder(tmp_path, PAGE).create()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_a_file_system_without_permissions_is_refused(tmp_path, monkeypatch):
    fill(tmp_path, []).path.chmod(0o755)
    monkeypatch.setattr(os, "chmod", lambda *_, **__: None)
    with pytest.raises(OptionError, match="cannot make it private"):
        BlockFolder(tmp_path, PAGE).create()


@as_root
@pytest.mark.parametrize("name", [".", "nybble-prefixes"])
def test_another_users_folder_is_refused(tmp_path, name):
    BlockFolder(tmp_path, PAGE).create()
    os.chown(tmp_path / name, 12345, 12345)
    with pytest.raises(OptionError, match=r"another user|not a folder of this user's"):
        BlockFolder(tmp_path, PAGE).create()
