"""The models on this machine: in the models folder, in the Hugging Face cache and in Ollama's store.

It uses no network and no torch, and reads next to nothing of any weights.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter_source import BASE_KEY, base_name
from nybble.models.checkpoint.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODULES_FILE,
    QUANTIZATION_FILES,
    WEIGHTS_SUFFIXES,
    gguf_parts,
    is_model_weights,
)
from nybble.models.checkpoint.gguf.header import read_architecture
from nybble.models.checkpoint.gguf_choice import (
    GGUF_GLOB,
    gguf_models,
    has_transformers_model,
    is_gguf_name,
    quantization_of,
    tag_of,
)
from nybble.models.checkpoint.hub_cache import MAIN, CachedRepo, Folder, cached_repos, files_in, split_hub_name
from nybble.models.checkpoint.ollama import OllamaSource, scan_stores
from nybble.models.checkpoint.source import GgufFileSource, Source, open_local

WRITES_TEXT = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel", re.IGNORECASE)
# GGUF architectures that other programs keep in the same places: vision towers, speech and image models, and the
# embedders that nybble does not run.
NOT_FOR_NYBBLE = re.compile("bert|embed|encoder|clip|whisper|image|video|^(flux|sd|wan|ltxv|hyvid)")
ENCODER_FILES = ("bert", "nomic-bert")
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
GGUF_PATTERNS = ["*/" * depth + GGUF_GLOB for depth in range(4)]  # down to org/model/Q4_K_M/part.gguf
CONFIG_PATTERNS = ["*/" * depth + file_name for depth in (1, 2) for file_name in ("config.json", ADAPTER_CONFIG)]

Place = Literal["folder", "hub", "ollama"]


@dataclass(frozen=True)
class StoredModel:
    name: str  # as `nybble serve` takes it
    place: Place
    path: Path  # its folder, or its GGUF file or blob
    size_bytes: int
    modified: datetime
    digest: str  # 64 hexadecimal digits, which change when its files do
    format: Literal["gguf", "safetensors", "pytorch"]
    family: str  # a `model_type`, or a GGUF architecture. Empty if the files do not say
    quantization: str  # such as Q4_K_M, GPTQ or BF16. Empty if the files do not say
    revision: str | None = None  # of one in the hub cache that is not on the main branch
    pools: bool = False  # it makes embeddings or scores, as far as a quick look tells
    base: str | None = None  # of a LoRA adapter: the model that it was trained on. Empty if its files do not say

    @property
    def source(self) -> str:
        """What to open it by."""
        return str(self.path) if self.place == "folder" else self.name

    @property
    def is_quantized(self) -> bool:
        return self.quantization not in ("", *FLOAT_TYPES.values())


def list_models(
    models_dir: Path | None, download_dir: Folder | None = None, on_skipped: Callable[[str], None] = lambda _: None
) -> list[StoredModel]:
    """`on_skipped` is told why a model that seems to be there is left out."""
    in_folder = []
    for name, path in models_in(models_dir).items():
        try:
            in_folder.append(describe_path(name, path))
        except CheckpointError as error:
            on_skipped(str(error))
    return [*in_folder, *hub_models(download_dir, on_skipped), *ollama_models(on_skipped)]


def models_in(models_dir: Path | None) -> dict[str, Path]:
    """By its path within the folder: each checkpoint or adapter, as `model` or `org/model`, and each GGUF file."""
    if models_dir is None:
        return {}

    def names(patterns: Iterable[str]) -> set[str]:
        return {path.relative_to(models_dir).as_posix() for pattern in patterns for path in models_dir.glob(pattern)}

    files = [name for name in gguf_models(names(GGUF_PATTERNS)) if not (models_dir / name).is_dir()]
    with_config = {name.rpartition("/")[0] for name in names(CONFIG_PATTERNS)}
    configured = {name for name in with_config if _is_model_folder(models_dir / name)}
    folders = [name for name in configured if "/." not in f"/{name}" and name.rpartition("/")[0] not in configured]
    for folder in [name for name in folders if any(file.startswith(f"{name}/") for file in files)]:
        if not has_transformers_model(_names_in(models_dir / folder)):
            folders.remove(folder)
    return {name: models_dir / name for name in sorted([*folders, *files])}


def _is_model_folder(folder: Path) -> bool:
    """Many programs have a config.json. What is listed as a model can be removed, with all that lies in it."""
    file_names = _names_in(folder)
    has_weights = any(file_name.endswith(WEIGHTS_SUFFIXES) for file_name in file_names)
    return has_weights or ADAPTER_CONFIG in file_names or "model_type" in _json_of(folder / "config.json")


def hub_models(download_dir: Folder | None, on_skipped: Callable[[str], None] = lambda _: None) -> list[StoredModel]:
    """Those that write text, embed or rerank, and whose weights are all there."""
    return [model for repo in cached_repos(download_dir) for model in models_of_repo(repo, on_skipped)]


def models_of_repo(repo: CachedRepo, on_skipped: Callable[[str], None] = lambda _: None) -> list[StoredModel]:
    found: dict[tuple[str, str], StoredModel] = {}  # two commits may have the same files
    with suppress(OSError):  # another user's
        for commit in repo.commits():
            revision = None if commit == repo.commit_of(MAIN) else min(repo.revisions_of(commit), default=commit)
            for name, path in _whole_models(repo, commit):
                try:
                    model = replace(describe_path(name, path), place="hub", revision=revision)
                    found.setdefault((name, model.digest), model)
                except CheckpointError as error:
                    on_skipped(str(error))
    return [model for model in found.values() if model.pools or not NOT_FOR_NYBBLE.search(model.family)]


def ollama_models(on_skipped: Callable[[str], None] = lambda _: None) -> list[StoredModel]:
    manifests, problems = scan_stores()
    found = []
    for manifest in manifests:
        try:
            found.append(_describe_gguf(manifest.name, OllamaSource(manifest)))
        except CheckpointError as error:
            problems.append(str(error))
    for problem in problems:
        on_skipped(problem)
    return [model for model in found if model.pools or not NOT_FOR_NYBBLE.search(model.family)]


def describe(model: str, revision: str | None = None, download_dir: Folder | None = None) -> StoredModel | None:
    """Of whatever `open_source` would take. None unless it is whole on this machine."""
    with suppress(CheckpointError):
        source = open_local(model, revision, download_dir)
        if source is not None:
            return _describe_gguf(source.name, source) if source.gguf_name else _describe_folder(model, source.folder)
        repository, tag = split_hub_name(model) or (model, None)
        repo = CachedRepo(repository, download_dir)
        if commit := repo.commit_of(revision or MAIN):
            path = repo.path_of_model(commit, tag)
            if name := next((name for name, whole in _whole_models(repo, commit) if whole == path), None):
                return replace(describe_path(name, path), place="hub", revision=revision)
    return None


def describe_path(name: str, path: Path) -> StoredModel:
    return _describe_folder(name, path) if path.is_dir() else _describe_gguf(name, GgufFileSource(path))


def is_for_nybble(folder: Path) -> bool:
    """Other programs keep their classifiers and translators in the same cache."""
    config = _json_of(folder / "config.json")
    if not config:  # an adapter, or a model whose config is damaged
        adapter = _json_of(folder / ADAPTER_CONFIG)
        is_adapter = adapter.get(BASE_KEY) and adapter.get("task_type") in ("CAUSAL_LM", None)
        return bool(is_adapter) or _is_damaged_json(folder / "config.json")
    if _pools(folder, config):
        return True
    if not (named := config.get("architectures")):
        return "model_type" in config
    return bool(WRITES_TEXT.search(str(named))) and not config.get("is_encoder_decoder")


def _pools(folder: Path, config: dict[str, Any]) -> bool:
    labels = config.get("id2label")
    has_one_label = isinstance(labels, dict) and len(labels) == 1
    is_reranker = has_one_label and "ForSequenceClassification" in str(config.get("architectures"))
    return is_reranker or (folder / MODULES_FILE).is_file()


def _whole_models(repo: CachedRepo, commit: str) -> Iterator[tuple[str, Path]]:
    snapshot = repo.snapshot(commit)
    file_names = files_in(snapshot)
    is_adapter = _is_adapter(file_names) and any(file in file_names for file in ADAPTER_WEIGHTS)
    if is_for_nybble(snapshot) and (is_adapter or ("config.json" in file_names and _has_all_weights(snapshot))):
        yield repo.name, snapshot
    if cached := gguf_models(file_names):
        models = gguf_models(repo.known_files(commit))
        for first in cached:
            if set(gguf_parts(first)) <= set(file_names):
                yield f"{repo.name}:{tag_of(first, models)}", snapshot / first


def _describe_folder(name: str, folder: Path) -> StoredModel:
    file_names = [file for file in _names_in(folder) if not file.startswith(".") and (folder / file).is_file()]
    config = _json_of(folder / "config.json")
    has_safetensors = any(file.endswith(".safetensors") for file in file_names)
    return StoredModel(
        name,
        "folder",
        folder,
        *_measure([folder / file for file in file_names if not is_gguf_name(file)] or [folder]),
        format="safetensors" if has_safetensors else "pytorch",
        family=str(config.get("model_type") or ""),
        quantization=_quantization_in(config, file_names),
        pools=_pools(folder, config),
        base=_base_of(folder) if _is_adapter(file_names) else None,
    )


def _is_adapter(file_names: Sequence[str]) -> bool:
    """One that lies beside a whole model is a part of that."""
    return ADAPTER_CONFIG in file_names and not any(map(is_model_weights, file_names))


def _base_of(adapter: Path) -> str:
    with suppress(CheckpointError):
        return base_name(Source(str(adapter))) or ""
    return ""


def _quantization_in(config: dict[str, Any], file_names: Sequence[str]) -> str:
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    for level in levels:
        if settings := level.get("quantization_config") or level.get("compression_config"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            return str(method or "quantized").upper()
    if methods := [method for file_name, method in QUANTIZATION_FILES.items() if file_name in file_names]:
        return methods[0].upper()
    dtypes = (str(level.get("dtype") or level.get("torch_dtype")) for level in levels)
    return next((FLOAT_TYPES[dtype] for dtype in dtypes if dtype in FLOAT_TYPES), "")


def _describe_gguf(name: str, source: Source) -> StoredModel:
    assert source.gguf_name is not None
    path = source.path(source.gguf_name)
    size_bytes, modified, digest = _measure([source.path(part) for part in gguf_parts(source.gguf_name)])
    family = _architecture(path, digest)
    pools = family in ENCODER_FILES
    if not isinstance(source, OllamaSource):
        quantization = quantization_of(path.name) or _stated_quantization(path, digest)
        return StoredModel(
            name, "folder", path, size_bytes, modified, digest, "gguf", family, quantization, pools=pools
        )
    stated = str(source.config.get("file_type") or "unknown")
    quantization = _stated_quantization(path, digest) if stated == "unknown" else stated
    _, modified, _ = _measure([source.manifest.path])
    return StoredModel(
        name, "ollama", path, size_bytes, modified, source.digest, "gguf", family, quantization, pools=pools
    )


@lru_cache(maxsize=256)
def _architecture(path: Path, digest: str) -> str:
    """The web UI asks every second. `digest` outdates the answer."""
    return read_architecture(GgufFileSource(path), path.name)


@lru_cache(maxsize=256)
def _stated_quantization(path: Path, digest: str) -> str:
    """llama.cpp writes the recipe after the vocabulary, so this reads the whole header."""
    from gguf import LlamaFileType

    header = GgufFileSource(path).gguf
    with suppress(ValueError):
        return LlamaFileType(header.get("general.file_type", int, -1)).name.partition("_")[2]
    largest = max(header.tensors.values(), key=lambda tensor: tensor.num_bytes, default=None)
    return largest.type.name if largest else ""


def _measure(paths: Sequence[Path]) -> tuple[int, datetime, str]:
    """Their size, when the last was written, and a digest of that and their names."""
    try:
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from None
    modified = datetime.fromtimestamp(max(written_ns for *_, written_ns in stamps) / 1e9, UTC)
    return sum(size for _, size, _ in stamps), modified, hashlib.sha256(ascii(stamps).encode()).hexdigest()


def _has_all_weights(folder: Path) -> bool:
    files = {path.name for path in folder.iterdir() if path.suffix in WEIGHTS_SUFFIXES and path.is_file()}
    if (folder / ADAPTER_CONFIG).is_file() and files.isdisjoint(ADAPTER_WEIGHTS):
        return False
    files.difference_update(ADAPTER_WEIGHTS)
    if "model.safetensors" in files:  # it comes before any index
        return True
    homes = [_json_of(index).get("weight_map") for index in folder.glob("*.index.json")]
    shards = [set(map(str, home.values())) for home in homes if isinstance(home, dict)]
    return any(shard_files <= files for shard_files in shards) if shards else bool(files)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError:  # loading it says why
        return []


def _is_damaged_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return os.path.lexists(path)
    return False


def _json_of(path: Path) -> dict[str, Any]:
    """Empty for a damaged file, which loading or sizing it explains."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
