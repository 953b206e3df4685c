"""A tiny model as GGUF files, and Ollama's store as Ollama writes it."""

import hashlib
import json

import gguf
import numpy as np

from tests.gguf_files import write_gguf
from tests.models.gguf_vocabularies import byte_level

LAYER = "application/vnd.ollama.image."
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write_model(path, seed=0, weight_type=None, **options):
    """A one-layer Llama in float16, or in ggml's `weight_type`. With `split_max_tensors=6`, in two parts."""
    vocabulary, random = byte_level(), np.random.default_rng(seed)
    settings = {"block_count": 1, "context_length": 128, "embedding_length": 64, "feed_forward_length": 64}
    settings |= {"attention.head_count": 2, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"llama.{key}": value for key, value in settings.items()} | vocabulary
    metadata |= {"tokenizer.chat_template": TEMPLATE, "general.file_type": 1}
    shapes = {"token_embd": (len(vocabulary["tokenizer.ggml.tokens"]), 64)}
    shapes |= {f"blk.0.attn_{name}": (64, 64) for name in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{name}": (64, 64) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": random.normal(0, 0.1, shape).astype(np.float16) for name, shape in shapes.items()}
    if weight_type:
        kind = gguf.GGMLQuantizationType[weight_type]
        tensors = {
            name: (gguf.quantize(values.astype(np.float32), kind), weight_type) for name, values in tensors.items()
        }
    tensors |= {f"{name}_norm.weight": np.ones(64, np.float32) for name in ("output", "blk.0.attn", "blk.0.ffn")}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, metadata, tensors, **options)


def add_blob(store, content, media_type):
    data = content if isinstance(content, bytes) else (content if isinstance(content, str) else json.dumps(content))
    data = data if isinstance(data, bytes) else data.encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}


def add_manifest(store, place, files, config=None, top="manifests", **layers):
    """`place` is host/namespace/name/tag, and `files` are the weights. Returns the manifest's path."""
    config = {"model_format": "gguf", "model_family": "llama", "file_type": "F16"} | (config or {})
    manifest = {
        "schemaVersion": 2,
        "config": add_blob(store, config, "application/vnd.docker.container.image.v1+json"),
        "layers": [
            *(add_blob(store, file.read_bytes(), LAYER + "model") for file in files),
            *(add_blob(store, content, LAYER + kind) for kind, content in layers.items()),
        ],
    }
    path = store / top / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def state_of(folder):
    """Differs once anything in the folder is made, written or removed."""
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in (folder, *folder.rglob("*"))}
