"""All that decides what a block holds, beside what its key covers: the tokens, images, adapter, salt and positions."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

import nybble
from nybble.engine.disk.folder import MAGIC, BlockFile, BlockFolder
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.options import EngineOptions
from nybble.engine.startup import PendingModel
from nybble.kernels.backend import Backend
from nybble.models.config import GGUF_ORIGIN

# Any other option is part of the identity, so that a new one can cause a miss, and never a wrong answer.
LEFT_OUT = {
    # These change no block, or only its last bits as a batch does.
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_memory"),
    *("num_blocks", "preemption_mode", "swap_space", "weights_cache_size", "prefix_cache_dir", "prefix_cache_size"),
    *("num_speculative_tokens", "enforce_eager", "async_scheduling", "threads", "max_loras", "max_lora_rank"),
    *("seed", "generation_config", "override_generation_config", "default_chat_template_kwargs", "runner"),
    *("tokenizer", "tokenizer_revision", "trust_remote_code", "allowed_media_domains", "allowed_local_media_path"),
    # These count by what they led to.
    *("backend", "model_impl", "quantization", "hf_overrides", "speculative_model", "lora_modules", "revision"),
    *("download_dir", "mmproj", "mm_processor_kwargs", "limit_mm_per_prompt", "language_model_only"),
    "cpu_offload_gb",
}
PIECE_BYTES, READ_BYTES = 2**26, 2**20
SETTLED_NS = 2 * 10**9  # a file that changed more recently could change again, and keep its coarse times
SOURCE_FOLDERS = ("app", "engine", "quant", "models", "kernels")  # `app` decodes images, whose keys cover only the file


class FileState(NamedTuple):
    """It changes whenever the file is written or replaced."""

    device: int
    inode: int
    num_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileState":
        found = path.stat()
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def weight_files(model: PendingModel) -> list[Path]:
    return [model.checkpoint.source.path(name) for name in sorted(model.checkpoint.weight_files)]


def content_digests(
    states: dict[Path, FileState], folder: BlockFolder, num_threads: int
) -> tuple[list[str], list[BlockFile]]:
    """Of each file's bytes, so that a copy of a model has the same blocks. Also gives the notes to write.

    A note in the folder has the digest for a file's state, so that only the first start reads the file.
    """
    digests, notes = [], []
    for path, state in states.items():
        note = BlockFile(_digest_of(["content", state]), memoryview(bytearray(32)), time.time_ns())
        if not folder.read(note):
            note.data[:] = _file_digest(path, state.num_bytes, num_threads)
            if state.ctime_ns < note.used_ns - SETTLED_NS:
                notes.append(note)
        digests.append(note.data.hex())
    return digests, notes


def identity_of(
    models: Sequence[PendingModel], options: EngineOptions, limits: Limits, kv_cache: KvCache, others: object
) -> bytes:
    """`others` has the files' digests, and the image processor's settings."""
    chosen = {field.name: getattr(options, field.name) for field in fields(options) if field.name not in LEFT_OUT}
    layout = [[(tensor.dtype, tensor.shape[1:]) for tensor in tensors] for tensors in kv_cache.tensors]
    windows = [group.window for group in limits.groups]
    arithmetic = _describe_arithmetic(models[0].model.backend)
    return _digest_of([MAGIC, arithmetic, chosen, layout, windows, list(map(_describe_model, models)), others])


def _describe_model(model: PendingModel) -> object:
    checkpoint = model.checkpoint
    # Where shards have the same tensor, their index chooses. A GGUF file's name decides nothing.
    homes = {} if checkpoint.gguf else {name: tensor.file_name for name, tensor in checkpoint.store.tensors.items()}
    settings = checkpoint.config | {GGUF_ORIGIN: None}, checkpoint.quantization_config
    # Experts that are only copied change no bit. How many of them the CPU runs varies from step to step anyway.
    offload = model.offload
    on_cpu = offload.host and (_describe_arithmetic(offload.host), offload.layer_indexes, offload.runs_experts_on_cpu)
    return settings, sorted(homes.items()), model.model.config.impl, model.quantization, model.cache_specs, on_cpu


def _describe_arithmetic(backend: Backend) -> object:
    """The code counts by its text, so that no change to a kernel or a family needs a version to be raised."""
    # The cpu back end's description also has its threads, which change no bit.
    hardware = getattr(backend, "isa", None) or backend.describe()
    libraries = torch.__version__, torch.backends.cpu.get_cpu_capability(), version("transformers")
    return backend.name, backend.dtype, hardware, platform.machine(), libraries, _source_digest()


@cache
def _source_digest() -> str:
    root = Path(nybble.__file__).parent
    paths = [path for name in SOURCE_FOLDERS for path in (root / name).rglob("*") if path.suffix in (".py", ".so")]
    return _joined(hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)).hex()


def _file_digest(path: Path, num_bytes: int, num_threads: int) -> bytes:
    with path.open("rb") as file, ThreadPoolExecutor(num_threads) as pool:
        return _joined(pool.map(partial(_piece_digest, file.fileno()), range(0, num_bytes, PIECE_BYTES)))


def _piece_digest(descriptor: int, start: int) -> bytes:
    digest, end = hashlib.sha256(), start + PIECE_BYTES
    while start < end and (data := os.pread(descriptor, min(READ_BYTES, end - start), start)):
        digest.update(data)
        start += len(data)
    return digest.digest()


def _joined(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()


def _digest_of(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).digest()
