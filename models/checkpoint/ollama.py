"""Ollama's local store: manifests that name blobs by their digests. Nothing here writes to it."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nybble.display import format_names
from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import gguf_parts
from nybble.models.checkpoint.source import GgufFileSource, ModelNotFoundError, Source
from nybble.user_folders import expand_user

STORE_VARIABLE = "OLLAMA_MODELS"
DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the user's, and the Linux service's
MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # a name in both means the first
DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
NAME = re.compile(
    r"(((\w+://)?(?P<host>\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(:(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
MAX_TEXT_BYTES = 2**24  # of a manifest, or of a layer that holds no weights
ACCESS_FIX = "Let this user read Ollama's store: for the Linux service, add it to the group ollama."

LAYER_PREFIX = "application/vnd.ollama.image."
READ_LAYERS = ("model", "adapter", "template", "prompt", "system", "params", "messages", "license", "projector")
HARMLESS_LAYERS = ("draft", "embed")  # a draft model, and what Ollama itself ignores
REFUSED_LAYERS = {
    "tensor": "is stored as safetensors layers, not as GGUF. Give the same model's name on Hugging Face instead.",
}


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside a model's weights."""

    template: str | None = None  # in Go's syntax, not Jinja's
    renderer: str | None = None  # the name of a template that is built into Ollama
    parser: str | None = None  # likewise, of what finds the thoughts and the tool calls in an answer
    system: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # under Ollama's names. `stop` is a list
    messages: list[dict[str, Any]] = field(default_factory=list)  # with which every chat starts
    license: str | None = None


@dataclass(frozen=True)
class ManifestFile:
    name: str  # as `ollama list` shows it
    store: Path
    path: Path


def stores() -> list[Path]:
    chosen = os.environ.get(STORE_VARIABLE, "").strip().strip("\"'")
    return [expand_user(folder).absolute() for folder in ([chosen] if chosen else DEFAULT_STORES)]


def short_form(name: str) -> str | None:
    """With its tag, and without the default host and namespace. None if Ollama could not have this name."""
    parts = NAME.fullmatch(name)
    if parts is None:
        return None
    host, namespace = parts["host"] or DEFAULT_HOSTS[0], parts["namespace"] or "library"
    model = f"{parts['model']}:{parts['tag'] or 'latest'}"
    if host.lower() not in DEFAULT_HOSTS:
        return f"{host}/{namespace}/{model}"
    return model if namespace.lower() == "library" else f"{namespace}/{model}"


def scan_stores() -> tuple[list[ManifestFile], list[str]]:
    """Every model's manifest, and a sentence for each folder that cannot be read."""
    found: dict[str, ManifestFile] = {}
    problems = []

    def note(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            problems.append(f"Cannot read {error.filename}: {error.strerror}. {ACCESS_FIX}")

    for store in stores():
        for top in (store / name for name in MANIFEST_FOLDERS):
            for folder, subfolders, tags in os.walk(top, onerror=note, followlinks=True):
                parts = Path(folder).relative_to(top).parts
                if len(parts) < 3:
                    continue
                subfolders.clear()
                model = re.sub("%3[aA]", ":", "/".join(parts))  # before a host's port
                for tag in tags:
                    if name := short_form(f"{model}:{tag}"):
                        found.setdefault(name, ManifestFile(name, store, Path(folder, tag)))
    return [found[name] for name in sorted(found)], problems


def find_manifest(name: str) -> ManifestFile | None:
    """As in Ollama, capitals do not matter. The name is looked up, and never made into a path."""
    if (wanted := short_form(name)) is None:
        return None
    fitting = [manifest for manifest in scan_stores()[0] if manifest.name.lower() == wanted.lower()]
    return min(fitting, key=lambda manifest: manifest.name != wanted, default=None)


@contextmanager
def explaining_store(name: str) -> Iterator[None]:
    """If the model is not found, and its name looks like one of Ollama's, the error also says what the store has."""
    try:
        yield
    except ModelNotFoundError as error:
        if short_form(name) is None or name.lower().endswith(".gguf"):
            raise
        manifests, problems = scan_stores()
        names = [manifest.name for manifest in manifests]
        has_namesake = any(other.lower().startswith(f"{name.lower()}:") for other in names)
        is_bare = "/" not in name and bool(names or problems)
        if not (":" in name or has_namesake or is_bare):
            raise
        sentences = [str(error), *problems[:1]]
        if names:
            sentences.append(f"Ollama's store has {format_names(names)}.")
        elif not problems:
            places = " or ".join(map(str, stores()))
            sentences.append(f"Ollama has no models in {places}. {STORE_VARIABLE} names another store.")
        raise ModelNotFoundError(" ".join(sentences)) from None


class OllamaSource(Source):
    """Its GGUF blobs go by the names that llama.cpp would give them."""

    modelfile: Modelfile

    def __init__(self, manifest: ManifestFile) -> None:
        super().__init__(manifest.name)
        self.manifest = manifest
        data = self._read(manifest.path, "manifest")
        self.digest = hashlib.sha256(data).hexdigest()  # `ollama list` shows its start as the model's ID
        config, layers = self._entries(self._parse(data, "manifest", dict))
        self.config: dict[str, Any] = self._parse(self._read_layer(config, "config"), "config", dict) if config else {}
        self._refuse_unservable(layers)
        blobs = [self._blob(layer, "weights") for layer in layers["model"]]
        first = "model.gguf" if len(blobs) == 1 else f"model-00001-of-{len(blobs):05}.gguf"
        self.gguf_name, self._blobs = first, dict(zip(gguf_parts(first), blobs, strict=True))
        self.modelfile, self._projectors = self._read_modelfile(layers), layers["projector"]
        for layer in layers["adapter"]:
            self.adapter = GgufFileSource(self._blob(layer, "adapter"))

    @property
    def folder(self) -> Path:
        return self.manifest.store / "blobs"

    def describe(self, file_name: str) -> str:
        return f"Ollama's {self.name} ({self.path(file_name)})"

    def first_of(self, file_names: Sequence[str]) -> str | None:
        return next((name for name in file_names if name in self._blobs), None)

    def path(self, file_name: str) -> Path:
        if file_name not in self._blobs:
            raise self._damaged(f"its manifest has no layer for {file_name}")
        return self._blobs[file_name]

    def listing(self) -> list[str]:
        return list(self._blobs)

    def mmproj(self, named: str | None = None) -> Source | None:
        return GgufFileSource(self._blob(self._projectors[0], "projector")) if self._projectors and not named else None

    def _entries(self, manifest: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[dict[str, Any]]]]:
        """The config's entry, and the layers' by their kind."""
        if "manifests" in manifest:
            manifest = self._gguf_manifest(manifest["manifests"])
        config, listed = manifest.get("config") or {}, manifest.get("layers") or []
        if not isinstance(config, dict) or not _is_list_of(listed, dict):
            raise self._damaged(f"its manifest {self.manifest.path} does not list layers")
        layers: dict[str, list[dict[str, Any]]] = {kind: [] for kind in READ_LAYERS}
        for layer in listed:
            layers.setdefault(str(layer.get("mediaType")).removeprefix(LAYER_PREFIX), []).append(layer)
        return config if config.get("digest") else {}, layers

    def _gguf_manifest(self, children: Any) -> dict[str, Any]:
        """Of a list with a manifest for each of Ollama's runners, in place or as a blob. Not all are downloaded."""
        if not _is_list_of(children, dict):
            raise self._damaged(f"its manifest {self.manifest.path} does not list layers")
        usable = [child for child in children if child.get("format", "gguf") == "gguf"]
        if not usable:
            raise CheckpointError(f"Ollama's {self.name} {REFUSED_LAYERS['tensor']}")
        usable.sort(key=lambda child: child.get("runner") != "llamacpp")  # its files are in the common dialect
        present = (child for child in usable if child.get("layers") or self._blob_path(child, "manifest").exists())
        child = next(present, usable[0])
        return child if child.get("layers") else self._parse(self._read_layer(child, "manifest"), "manifest", dict)

    def _refuse_unservable(self, layers: dict[str, list[dict[str, Any]]]) -> None:
        if self.config.get("remote_host") or self.config.get("remote_model"):
            raise CheckpointError(
                f"Ollama's {self.name} is a cloud model, whose weights are not on this machine. Pull a local one."
            )
        for kind, reason in REFUSED_LAYERS.items():
            if kind in layers:
                raise CheckpointError(f"Ollama's {self.name} {reason}")
        if unknown := sorted(layers.keys() - {*READ_LAYERS, *HARMLESS_LAYERS}):
            raise CheckpointError(
                f"Ollama's {self.name} has a layer of the unknown type {unknown[0][:100]!r}, which may change its "
                "answers. To serve the weights without it, give the path of their blob."
            )
        if len(layers["adapter"]) > 1:
            raise CheckpointError(f"Ollama's {self.name} has several LoRA adapters. Create it again with only one.")
        if not layers["model"]:
            raise self._damaged("its manifest names no weights")

    def _read_modelfile(self, layers: dict[str, list[dict[str, Any]]]) -> Modelfile:
        def texts(*kinds: str) -> list[str]:
            return [self._read_layer(layer, kind).decode(errors="replace") for kind in kinds for layer in layers[kind]]

        parameters: dict[str, Any] = {}
        for text in texts("params"):
            parameters |= self._parse(text, "params", dict)
        if not _is_list_of(parameters.get("stop", []), str):
            raise self._damaged("its stop parameter is not a list of texts")
        templates, systems, conversations = texts("prompt", "template"), texts("system"), texts("messages")
        messages = self._parse(conversations[-1], "messages", list) if conversations else []
        if not _is_list_of(messages, dict):
            raise self._damaged("its messages are not JSON objects")
        return Modelfile(
            template=templates[-1] if templates else None,
            renderer=str(self.config.get("renderer") or "") or None,
            parser=str(self.config.get("parser") or "") or None,
            system=systems[-1] if systems else None,
            parameters=parameters,
            messages=messages,
            license="\n".join(texts("license")) or None,
        )

    def _blob_path(self, layer: dict[str, Any], what: str) -> Path:
        digest = DIGEST.fullmatch(str(layer.get("digest")))
        if digest is None:
            raise self._damaged(f"its manifest gives {str(layer.get('digest'))[:100]!r} as the digest of its {what}")
        return self.folder / f"sha256-{digest[1]}"

    def _blob(self, layer: dict[str, Any], what: str) -> Path:
        path = self._blob_path(layer, what)
        size, needed = self._size(path, what), layer.get("size")
        if isinstance(needed, int) and size < needed:
            raise self._damaged(f"the blob of its {what}, {path}, has only {size:,} of {needed:,} bytes")
        return path

    def _read_layer(self, layer: dict[str, Any], what: str) -> bytes:
        return self._read(self._blob(layer, what), what)

    def _read(self, path: Path, what: str) -> bytes:
        if (size := self._size(path, what)) > MAX_TEXT_BYTES:
            raise self._damaged(f"its {what}, {path}, has {size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}")
        with self._reading(path, what):
            return path.read_bytes()

    def _size(self, path: Path, what: str) -> int:
        with self._reading(path, what):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise FileNotFoundError
            path.open("rb").close()
        return status.st_size

    @contextmanager
    def _reading(self, path: Path, what: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._damaged(f"the file of its {what}, {path}, is missing") from None
        except OSError as error:
            raise CheckpointError(
                f"Cannot read {path}, of Ollama's {self.name}: {error.strerror}. {ACCESS_FIX}"
            ) from None

    def _parse(self, data: bytes | str, what: str, kind: type) -> Any:
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            raise self._damaged(f"its {what} is not valid JSON") from None
        if content is not None and not isinstance(content, kind):
            raise self._damaged(f"its {what} is not a JSON {'object' if kind is dict else 'list'}")
        return content or kind()

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"Ollama's {self.name} is damaged: {how}. Run `ollama rm {self.name}`, and pull or create it again."
        )


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
