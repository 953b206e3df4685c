"""llama.cpp's programs, as oracles."""

import json

import numpy as np
import torch

from tests.models.gguf.test_llama_cpp import run

EXACT = ("-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup")


def last_logits(path, text):
    """Also returns its tokens."""
    options = ["--save-logits", "--logits-output-dir", path.parent, "--no-escape", "--tensor-filter", "none"]
    run("llama-debug", "-m", path, "-p", text, *EXACT, *options)
    stem = path.parent / f"llamacpp-{path.stem}"
    return torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32)), np.fromfile(
        f"{stem}-tokens.bin", np.int32
    ).tolist()


def tokenize(path, text):
    path.with_suffix(".txt").write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", path.with_suffix(".txt"), "--ids", "--no-escape"))
