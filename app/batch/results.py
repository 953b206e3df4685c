"""The output file, which is also all the state that resuming needs. A result's id says which request it answers."""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from nybble.errors import OptionError

FORMAT_VERSION = 1
ID_PREFIX = f"batch_req_{FORMAT_VERSION}_"
LINE_START = b'{"id": "batch_req_'


class Results:
    def __init__(self, path: Path, ids: Collection[str], overwrite: bool) -> None:
        """Keeps the answers of an earlier run. Its errors are tried again."""
        self._shown, self._path = path, Path(os.path.realpath(path))
        self._offsets: dict[str, int] = {}
        with self._explained():
            if path.exists() and not path.is_file():
                raise OptionError(f"{path} must be a plain file, since a later run resumes from it.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._locked(self._path)
            if not overwrite:
                self._offsets = dict(self._earlier_answers(ids))
        self._is_tidy = False

    def __contains__(self, result_id: str) -> bool:
        return result_id in self._offsets

    def add(self, result: dict[str, Any]) -> None:
        if not self._is_tidy:  # only now, so that a model that does not load costs no earlier results
            self.rewrite(list(self._offsets))
        data = json.dumps(result, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            data = data.replace(separator, json.dumps(separator)[1:-1])
        with self._explained():
            self._offsets[result["id"]] = self._file.seek(0, os.SEEK_END)
            self._file.write(data.encode(errors="backslashreplace") + b"\n")
            self._file.flush()

    def rewrite(self, ids: Iterable[str]) -> None:
        """Leaves these results, in this order. The file is replaced whole or not at all."""
        temporary, offsets = self._path.with_name(f".{self._path.name[:200]}.new"), {}
        with self._explained():
            file = self._locked(temporary)
            file.truncate(0)
            for result_id in ids:
                self._file.seek(self._offsets[result_id])
                offsets[result_id] = file.seek(0, os.SEEK_END)
                file.write(self._file.readline().rstrip() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            shutil.copymode(self._path, temporary)
            temporary.replace(self._path)
        self._file.close()
        self._file, self._offsets, self._is_tidy = file, offsets, True

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported
            self._file.close()

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
        raise OptionError(f"Another nybble batch is writing {self._shown}.")

    def _earlier_answers(self, ids: Collection[str]) -> Iterator[tuple[str, int]]:
        offset = self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            try:
                result = json.loads(data)
                result_id, is_answer = result["id"], result["error"] is None
                is_known = result_id in ids or (not is_answer and result_id.startswith(ID_PREFIX))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                # What a kill or a power cut leaves of a line.
                is_known, is_answer = LINE_START.startswith(data.strip(b"\0\r\n ")[: len(LINE_START)]), False
            if not is_known:
                raise OptionError(
                    f"Line {number} of {self._shown} is not a result of these requests and this model. "
                    "Choose another output file, or pass --overwrite."
                )
            if is_answer:
                yield result_id, offset
            offset += len(data)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OptionError(
                f"Cannot write {self._shown}: {error.strerror}. Once it can be written, rerun to resume."
            ) from None
