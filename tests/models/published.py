"""A published checkpoint at a tiny size. transformers writes none of it, so it keeps the real keys and names."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import write_tokenizer

TOWER = re.compile(r"visual|vision|connector|multi_modal")


def expand(pattern):
    """As a shell does: a.{0,1}.b is a.0.b and a.1.b."""
    found = re.search(r"\{(.*?)\}", pattern)
    if found is None:
        return [pattern]
    return [name for choice in found[1].split(",") for name in expand(pattern.replace(found[0], choice, 1))]


def random_tensors(shapes, dtype=torch.bfloat16, norm_mean=1.0):
    """`shapes` is by pattern of names. `norm_mean` is 0 in a family that stores norm weights less one."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for pattern, shape in shapes.items():
        for name in expand(pattern):
            values = torch.randn(shape, generator=generator)
            if len(shape) > 1:
                values *= 1.5 * shape[-1] ** -0.5
            else:
                values = 0.2 * values + (norm_mean if "norm" in name else 0)
            tensors[name] = values.to(dtype)
    return tensors


def shrunk(config, sizes):
    """Only keys that the config has may change, so that it gains none that the published one lacks."""
    assert sizes.keys() <= config.keys(), sizes.keys() - config.keys()
    return config | {key: shrunk(config[key], size) if isinstance(size, dict) else size for key, size in sizes.items()}


def write_published(folder, config, sizes, tensors):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(shrunk(config, sizes)))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def published_logits(folder, token_ids):
    """By the class that the config names. It must find every tensor, except those of a vision tower."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    kind = getattr(transformers, architecture)
    model, problems = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not [name for name in problems["missing_keys"] if not TOWER.search(name)], problems
    assert not problems["unexpected_keys"], problems
    return model.eval()(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]
