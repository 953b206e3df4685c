"""A tiny model of each family, with every feature on that llama.cpp runs."""

import gguf

from tests.models import configs
from tests.models.gguf import cases as read
from tests.models.wrapped import test_gguf as wrapped
from tests.models.wrapped.sweep import tiny_config, write_model
from tests.quant.quantizing import run
from tests.tiny import write_tiny, write_tokenizer

NO_BIAS = {"attention_bias": False}
YARN = {key: value for key, value in read.YARN.items() if key != "beta_fast"}
SQUARE_HEADS = NO_BIAS | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
SECTIONS = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
CHANGES = {
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"rope_parameters": YARN | {"attention_factor": 1.5}},
    "qwen3-vl-moe": {"num_hidden_layers": 4, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [3, 3, 2]}},
    "qwen3-next": SQUARE_HEADS,
    "qwen3.5": SQUARE_HEADS | {"rope_parameters": SECTIONS},
    "qwen3.5-moe": SQUARE_HEADS | {"rope_parameters": SECTIONS},
    **dict.fromkeys(("gemma3", "gemma4", "gemma4-plain", "gemma4-unified", "muse-glimmer"), NO_BIAS),
    "phi3": {"sliding_window": None},
    "gpt-oss": {"rope_parameters": YARN},
    "lfm2": {"conv_bias": False},
    "nemotron-h-dense": {"use_conv_bias": True},
    "deepseek-v3": {"rope_parameters": configs.MLA_YARN},
}
CASES = [*read.CASES, *wrapped.CASES]


def write_case(folder, name, **changes):
    if name in read.CASES:
        family, config = read.CASES[name]
        return write_tiny(folder, family, **config | CHANGES.get(name, {}) | changes)
    write_model(folder, tiny_config(name, **wrapped.CASES[name] | {"vocab_size": 288} | changes))
    write_tokenizer(folder)
    return folder


def write_file(folder, name="model.gguf", samples=1, seq_len=64, **options):
    """Beside the model's folder. Also returns the report."""
    return folder.parent / name, run(folder, folder.parent / name, samples=samples, seq_len=seq_len, **options)


def tensors_of(path):
    return {tensor.name: (tensor.data, tensor.tensor_type.name) for tensor in gguf.GGUFReader(path).tensors}
