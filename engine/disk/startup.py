"""From the options to a model's store. A folder that cannot be used is refused before any weight is read."""

import errno
import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from nybble.display import format_bytes
from nybble.engine.disk.folder import BlockFolder, bytes_on_disk
from nybble.engine.disk.identity import FileState, content_digests, identity_of, weight_files
from nybble.engine.disk.store import DiskStore
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.machine import usable_cores
from nybble.engine.options import DEFAULT_PREFIX_CACHE_BYTES, EngineOptions
from nybble.engine.sizing import bytes_per_state, staged_blocks
from nybble.engine.startup import PendingModel
from nybble.engine.vision import PendingVision
from nybble.errors import OptionError

log = logging.getLogger(__name__)


class PendingStore:
    def __init__(self, models: Sequence[PendingModel], vision: PendingVision, options: EngineOptions) -> None:
        assert options.prefix_cache_dir
        self._models, self._vision, self._options = models, vision, options
        max_bytes = int(options.prefix_cache_size or DEFAULT_PREFIX_CACHE_BYTES)
        self._folder = BlockFolder(Path(options.prefix_cache_dir), max_bytes)
        needed = bytes_on_disk(
            options.block_size * sum(spec.bytes_per_token for model in models for spec in model.cache_specs)
            + bytes_per_state([pending.model for pending in models], options.max_drafts)
        )
        if max_bytes < needed:
            raise OptionError(
                f"--prefix-cache-size is {max_bytes:,} bytes, and this model's shortest prefix takes "
                f"{format_bytes(needed)}. Give a size such as 20GB."
            )
        try:
            self._folder.create()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # the first write says so, and there may be room later
                reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
                raise OptionError(f"Cannot create {self._folder.path} for --prefix-cache-dir: {reason}.") from None
        paths = [path for model in models for path in weight_files(model)] + vision.own_files()
        self._states = {path: FileState.of(path) for path in paths}

    def open(self, kv_cache: KvCache, limits: Limits) -> DiskStore | None:
        """Once the weights are loaded. None if they may not be what their files now hold."""
        folder, options, info = self._folder, self._options, self._vision.info
        is_unchanged = False
        with suppress(OSError):
            digests, notes = content_digests(self._states, folder, options.threads or usable_cores())
            is_unchanged = all(FileState.of(path) == state for path, state in self._states.items())
        if not is_unchanged:
            folder.warn("is not used, because the model's files changed while it loaded")
            return None
        images = info and (info.processor_name, info.processor_settings, version("pillow"))
        identity = identity_of(self._models, options, limits, kv_cache, [digests, images])
        block_bytes = sum(map(kv_cache.block_bytes, range(len(limits.groups))))
        counts = [staged_blocks(block_bytes)] * len(limits.groups) + ([1] if limits.num_states else [])
        buffers = [kv_cache.add_staging(group, 2 * count) for group, count in enumerate(counts)]
        store = DiskStore(folder, identity, buffers)
        store.tidy(notes)
        log.info("Prefix cache on disk: up to %s in %s.", format_bytes(folder.max_bytes), folder.path)
        return store
