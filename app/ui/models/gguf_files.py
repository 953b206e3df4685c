"""The models in a repository of GGUF files, and which of them suits this machine."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from nybble.app.hosting.library import STORED
from nybble.app.hosting.work import start_work
from nybble.app.ui.models.sizes import SizeEstimate, SizeEstimator, SizeQuery
from nybble.engine.options import EngineOptions
from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import gguf_parts
from nybble.models.checkpoint.gguf_choice import tag_of
from nybble.models.checkpoint.hub_cache import Folder

LISTING_TIMEOUT_S = 60  # huggingface_hub would wait for a listing for ever
MAX_USEFUL_BITS = 9  # stored for each weight. Q8_0 takes 8.5, and more gain next to nothing
MAX_BITS_WHEN_SLOW = 5.3  # Q4_K_M takes about 5. Fewer would cost more in accuracy than they gain in speed
NO_HEADERS = "The hub does not serve parts of files, so only a download can tell whether it fits."


@dataclass
class GgufFile:
    name: str  # owner/repo:TAG
    commit: str
    num_bytes: int
    estimate: SizeEstimate | None = None


async def list_files(repository: str, download_dir: Folder | None) -> list[GgufFile]:
    """From the largest. None, if the name means a model in transformers' layout."""
    arguments = {"name": repository, "download_dir": download_dir}
    try:
        async with asyncio.timeout(LISTING_TIMEOUT_S), start_work(f"{__name__}:ask_hub", arguments) as child:
            return [file async for file in child]
    except TimeoutError:
        raise CheckpointError(
            f"The hub has not listed {repository} in {LISTING_TIMEOUT_S} s. Try again later."
        ) from None


def ask_hub(name: str, download_dir: Folder | None, on_progress: Callable[[GgufFile], None]) -> None:
    from nybble.models.checkpoint.hub import HubRepository

    repository = HubRepository(name, download_dir)
    models = repository.gguf_models
    sizes = {first: sum(map(repository.size, gguf_parts(first))) for first in models}
    has_headers = models and repository.read_in_place(models[0], 0, memoryview(bytearray(1)))
    for first in sorted(models, key=sizes.__getitem__, reverse=True):
        estimate = None if has_headers else SizeEstimate(NO_HEADERS)
        on_progress(GgufFile(f"{repository.name}:{tag_of(first, models)}", repository.commit, sizes[first], estimate))


async def estimate_files(files: Sequence[GgufFile], sizes: SizeEstimator, options: EngineOptions) -> None:
    """From each one's own header, since a recipe's name does not tell its tensors' types."""
    while unknown := [file for file in files if not file.estimate]:
        queries = [
            SizeQuery(file.name, replace(options, revision=file.commit), wants_abilities=False) for file in unknown
        ]
        async with aclosing(sizes.answers(queries, is_offline=False)) as answers:
            for file in unknown:
                file.estimate = await anext(answers, None)


def best_file(files: Sequence[GgufFile]) -> GgufFile | None:
    """The largest that is worth its size, and has a useful context with nothing offloaded. Else the nearest to that."""
    whole, offloaded = [], []
    for file in files:
        if (estimate := file.estimate) is None:
            return None
        bits = 8 * estimate.stored_bytes / (estimate.num_weights or 1)
        if estimate.is_whole(STORED):
            if bits <= (MAX_USEFUL_BITS if estimate.is_brisk(STORED) else MAX_BITS_WHEN_SLOW):
                return file
            whole.append(file)
        elif estimate.is_roomy(STORED):
            offloaded.append((bits, file))
    modest = [file for bits, file in offloaded if bits <= MAX_BITS_WHEN_SLOW]
    return next(iter([*whole[-1:], *modest, *(file for _, file in offloaded[-1:])]), None)
