"""Pulls a model into the hub cache, once its headers show that nybble can run it."""

import shutil
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from nybble.app.hosting.work import start_work
from nybble.display import format_bytes
from nybble.engine.options import EngineOptions
from nybble.errors import CheckpointError, RequestError
from nybble.models.checkpoint.adapter_source import base_revision, with_base
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG, PROCESSOR_FILES
from nybble.models.checkpoint.hub import HubSource
from nybble.models.checkpoint.hub_cache import Folder
from nybble.models.checkpoint.ollama import OllamaSource, explaining_store
from nybble.models.checkpoint.source import Source, open_local

MAX_PULLS = 3  # at once
Progress = tuple[int, int]  # the weights' bytes that have arrived, and their total


async def pull(name: str, options: EngineOptions) -> AsyncGenerator[Progress, None]:
    """`download_model` in a child process, for a server. Closing it cancels the download, which can be resumed."""
    arguments = {
        "name": name,
        "trust_remote_code": options.trust_remote_code,
        "download_dir": options.download_dir,
    }
    async with start_work(f"{__name__}:download_model", arguments) as child:
        async for progress in child:
            yield progress


def download_model(
    name: str,
    trust_remote_code: bool,
    on_progress: Callable[[Progress], None],
    revision: str | None = None,
    download_dir: Folder | None = None,
) -> Source:
    """Also brings a cached model up to date, and repairs it. An adapter brings its base model.

    One in Ollama's store needs nothing.
    """
    local = open_local(name, revision, download_dir)
    if isinstance(local, OllamaSource):
        return local
    if local:
        raise RequestError(f"{name} is a path on this machine. To pull a model, give its name on Hugging Face.")
    sizes: dict[str, int] = {}
    arrived: dict[str, int] = {}

    def count(file_name: str, num_bytes: int, _: int) -> None:
        if file_name in sizes:
            # Some transfers are counted twice: as they arrive, and as they are written.
            arrived[file_name] = max(num_bytes, arrived[file_name])
            on_progress((sum(arrived.values()), sum(sizes.values())))

    with explaining_store(name):
        source = HubSource(
            name, download_weights=False, on_download=count, revision=revision, download_dir=download_dir
        )
    source.check_cached_files()
    sizes |= {file_name: source.size(file_name) for file_name in sorted(_checked_weights(source, trust_remote_code))}
    arrived |= {file_name: source.num_arrived(file_name) for file_name in sizes}
    needed = sum(sizes.values()) - sum(arrived.values())
    free = shutil.disk_usage(source.folder).free
    if needed > free:
        raise CheckpointError(
            f"{name} needs {format_bytes(needed)} in the hub cache, whose disk has {format_bytes(free)} free."
        )
    for file_name, size in sizes.items():
        count(file_name, 0, size)
        count(file_name, source.path(file_name).stat().st_size, size)
    source.finish_pull()
    if source.is_only_adapter() and isinstance(base := with_base(source, False, download_dir).base, HubSource):
        download_model(base.name, trust_remote_code, on_progress, base_revision(source), download_dir)
    return source


def _checked_weights(source: HubSource, trust_remote_code: bool) -> set[str]:
    """The files that hold the weights, of a model that would load."""
    # A server imports this module, and leaves torch to its children.
    from nybble.kernels.reference.backend import ReferenceBackend
    from nybble.models.checkpoint.adapter import Adapter
    from nybble.models.checkpoint.checkpoint import Checkpoint
    from nybble.models.families import config_of
    from nybble.models.pooling.backbone import backbone_config, is_pooling_model
    from nybble.models.pooling.config import read_pooling_config
    from nybble.models.tokenization.tokenizer import load_tokenizer
    from nybble.quant.folded_scales import FOLDING_FILES
    from nybble.quant.load import Loader
    from nybble.quant.load_head import open_own_mtp
    from nybble.quant.load_pooling import PoolingLoader

    if source.is_only_adapter():
        return {Adapter(source, source.read_json(ADAPTER_CONFIG) or {}).file_name}
    checkpoint = Checkpoint(source)
    if is_pooling_model(source, checkpoint.config):
        config = backbone_config(checkpoint.config, source.name)
        pooling = read_pooling_config(source, checkpoint.config)
        tokenizer = load_tokenizer(source, trust_remote_code)
        loader = PoolingLoader(checkpoint, config, pooling, tokenizer, ReferenceBackend())
        return checkpoint.weight_files | loader.module_files
    config = config_of(checkpoint.config, source.name)
    load_tokenizer(source, trust_remote_code)
    source.read_json("generation_config.json")
    target = Loader(checkpoint, config, ReferenceBackend())
    with suppress(CheckpointError):  # it may have a file of its own, without which the model still runs
        open_own_mtp(target)
    files = checkpoint.weight_files
    if checkpoint.quantization_config:
        files |= set(filter(source.has, FOLDING_FILES))  # for adapters
    with suppress(CheckpointError):  # the model would still serve text, and start-up says why it cannot see
        for file_name in PROCESSOR_FILES if checkpoint.config.get("vision_config") else ():
            source.read_json(file_name)  # a mirror may list no files, and then these have not come yet
        if mmproj := source.mmproj():
            files |= set(mmproj.listing())
    return files
