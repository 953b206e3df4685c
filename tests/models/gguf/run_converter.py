"""Runs llama.cpp's converter on many folders in one process, which saves its imports.

Usage: python run_converter.py LLAMA_CPP_SOURCE 'FOLDER OUT.gguf OPTIONS...'...
"""

import importlib
import json
import logging
import runpy
import shlex
import sys

source, *jobs = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]
logging.disable(logging.WARNING)

base = importlib.import_module("conversion.base")  # llama.cpp's, and no package


def with_tiny_tokenizer(prepare_metadata):
    """The converter takes a family's tokenizer for granted, and knows a splitting rule only by a hash."""

    def prepare(model, vocab_only):
        stored = json.loads((model.dir_model / "tokenizer.json").read_text())
        added = [token["content"] for token in stored["added_tokens"]]
        tokens = list(dict.fromkeys([*stored["model"]["vocab"], *added]))
        kinds = [3 if token in added else 1 for token in tokens]
        model.set_vocab, model.get_vocab_base = model._set_vocab_gpt2, lambda: (tokens, kinds, "gpt-2")
        prepare_metadata(model, vocab_only)

    return prepare


base.TextModel.prepare_metadata = with_tiny_tokenizer(base.TextModel.prepare_metadata)
for job in jobs:
    folder, out, *options = shlex.split(job)
    sys.argv = ["convert", folder, "--outfile", out, "--outtype", "f32", *options]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
