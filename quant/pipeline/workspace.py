"""OUT.partial: where a run keeps its state, so that a rerun continues it and OUT appears only when whole.

It has a folder for each set of inputs. Changed inputs start afresh, and changing them back loses nothing.
"""

import errno
import hashlib
import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from nybble.display import format_bytes
from nybble.errors import OptionError
from nybble.files import open_locked
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.tensor_files import StoredTensor, open_tensor_file
from nybble.quant.calibration.activations import HIDDEN, TOKEN_IDS, State
from nybble.quant.writers.shards import Entry, write_json, write_safetensors
from nybble.user_folders import expand_user

log = logging.getLogger(__name__)

STATE_VERSION = 2  # raise it when a file's meaning or a method's result changes
MARKER = "made-by-nybble-quantize"


class Workspace:
    """One run's files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.output = folder, folder / "output"
        self.output.mkdir(parents=True, exist_ok=True)

    def read_json(self, name: str) -> dict | None:
        return Source(str(self.folder)).read_json(f"{name}.json")

    def write_json(self, name: str, content: Mapping) -> None:
        write_json(self.folder / f"{name}.json", {"version": STATE_VERSION, **content})

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self.save_entries(name, [Entry.of(*pair) for pair in tensors.items()])

    def save_entries(self, name: str, entries: Sequence[Entry]) -> None:
        write_safetensors(self.folder / f"{name}.safetensors", entries)

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.safetensors").is_file()

    def open(self, name: str) -> dict[str, StoredTensor]:
        if not self.has(name):
            raise OptionError(f"The saved state lacks {name}.safetensors. Delete {self.folder}, and start again.")
        return open_tensor_file(Source(str(self.folder)), f"{name}.safetensors")

    def load(self, name: str) -> dict[str, Tensor]:
        return {key: stored.read() for key, stored in self.open(name).items()}

    def save_states(self, name: str, states: Sequence[State], dtype: torch.dtype) -> None:
        """A batch's hidden state is saved under its number. The token ids are not saved."""
        tensors = {
            str(number) if key == HIDDEN else f"{number}/{key}": tensor.to(dtype)
            for number, state in enumerate(states)
            for key, tensor in state.items()
            if key != TOKEN_IDS
        }
        self.save(name, tensors)

    def load_states(self, name: str) -> list[State]:
        states: dict[int, State] = defaultdict(dict)
        for saved_key, stored in self.open(name).items():
            number, _, key = saved_key.partition("/")
            states[int(number)][key or HIDDEN] = stored.read().float()
        return [states[number] for number in range(len(states))]

    def drop(self, name: str) -> None:
        (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def check_room(self, needed_bytes: int) -> None:
        free = shutil.disk_usage(self.folder).free
        own = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        if needed_bytes > free + own:
            raise OptionError(
                f"This run needs about {format_bytes(needed_bytes)} of disk at {self.folder.parent}, which has "
                f"{format_bytes(free + own)}. Free {format_bytes(needed_bytes - free - own)}, choose another output "
                "folder, or lower --samples."
            )


class Destination:
    """The output folder, checked when this is made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(expand_user(path)))
        self.partial = self.path.parent / f"{self.path.name}.partial"
        with self._explained():
            self._check_place()
            if _is_taken(self.partial) and not (self.partial / MARKER).is_file():
                raise OptionError(
                    f"{self.partial} is in the way, and is not nybble's. Move it, or choose another output folder."
                )
            nearest = next(folder for folder in self.path.parents if folder.exists())
            for folder in filter(Path.exists, (nearest, self.path)):
                if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
                    raise OptionError(
                        f"Cannot write {self.path}: {folder} is not a writable folder. Choose another place."
                    )

    @contextmanager
    def workspace(self, inputs: Mapping[str, object]) -> Iterator[Workspace]:
        """`inputs` are all that the result depends on. If the block ends well, its `output` becomes the destination."""
        key = hashlib.sha256(json.dumps([STATE_VERSION, inputs], sort_keys=True).encode()).hexdigest()[:16]
        with self._explained(), self._locked():
            if not (self.partial / key).exists() and any(map(Path.is_dir, self.partial.iterdir())):
                log.info("%s holds a run with other inputs. This one starts from the beginning.", self.partial)
            workspace = Workspace(self.partial / key)
            try:
                yield workspace
            except BaseException:
                if not any(path.is_file() for path in self.partial.glob("*/**/*")):  # nothing to continue from
                    shutil.rmtree(self.partial, ignore_errors=True)
                raise
            self._move_in(workspace.output)
            for folder in filter(Path.is_dir, list(self.partial.iterdir())):
                shutil.rmtree(folder)
        shutil.rmtree(self.partial, ignore_errors=True)

    def _check_place(self) -> None:
        if _is_taken(self.path):
            raise OptionError(f"{self.path} already exists, and nybble overwrites nothing. Give a new or empty folder.")
        if self.path.is_mount() or self.path == Path.cwd():
            raise OptionError(
                f"{self.path} is a mount point or the current folder, so a finished model cannot be moved into "
                f"its place. Give a new folder inside it, such as {self.path / 'model'}."
            )

    def _move_in(self, output: Path) -> None:
        """A folder can replace only an empty one, so whatever appeared there meanwhile is safe."""
        try:
            output.replace(self.path)
        except OSError as error:
            raise OptionError(
                f"The finished model is in {output}, and cannot become {self.path}: {error.strerror}. "
                "Move it to where you want it."
            ) from None

    def _locked(self) -> BinaryIO:
        self.partial.mkdir(parents=True, exist_ok=True)
        (self.partial / MARKER).touch()
        busy = f"Another run is writing {self.path}. Wait for it, or choose another folder."
        return open_locked(self.partial / "lock", busy)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            fix = "Free some space and run the same command again: it continues" if is_full else "Choose another place"
            raise OptionError(f"Cannot write {self.path}: {error.strerror or error}. {fix}.") from None


def _is_taken(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))
