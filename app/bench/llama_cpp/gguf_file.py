"""A Llama checkpoint as the 16-bit GGUF file that llama.cpp quantizes. It is for timing: it has no tokenizer."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.operands import Activation
from nybble.models.attention import Attention
from nybble.models.decoder import Decoder
from nybble.models.layers import GatedMlp
from nybble.models.parameters import Linear


def check_writable(model: Decoder) -> None:
    has_bias = any(isinstance(each, Linear) and each.bias for each in model.loader.parameters)
    if model.config.family != "llama" or has_bias or model.config.activation != Activation():
        found = "has biases or no silu" if model.config.family == "llama" else f"is a {model.config.family} model"
        raise OptionError(f"--against-llama-cpp takes Llama models without biases, and this one {found}.")


def write_gguf(model: Decoder, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(config.num_layers)
    writer.add_context_length(config.rope.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.extra.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, tensor in _tensors(model):
        writer.add_tensor(f"{name}.weight", (tensor.half() if tensor.ndim == 2 else tensor).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    yield "token_embd", _matrix(model.embed_tokens)
    yield "output_norm", model.norm.gain.read()
    if model.lm_head is not model.embed_tokens:
        yield "output", _matrix(model.lm_head)
    for index, layer in enumerate(model.layers):
        assert isinstance(layer.self_attn, Attention) and isinstance(layer.mlp, GatedMlp)
        heads = _matrix(layer.self_attn.qkv_proj).view(-1, config.head_dim, config.hidden_size)
        queries, keys, values = heads.split([config.num_heads, config.num_kv_heads, config.num_kv_heads])
        gate, up = _matrix(layer.mlp.gate_up_proj).chunk(2)
        tensors = {
            "attn_norm": layer.first_norm.gain.read(),
            "attn_q": _pair_up(queries),
            "attn_k": _pair_up(keys),
            "attn_v": values.flatten(0, 1),
            "attn_output": _matrix(layer.self_attn.o_proj),
            "ffn_norm": layer.second_norm.gain.read(),
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_down": _matrix(layer.mlp.down_proj),
        }
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in tensors.items())


def _matrix(linear: Linear) -> Tensor:
    return torch.cat([part.read().dequantize() for part in linear.parts])


def _pair_up(heads: Tensor) -> Tensor:
    """Our rope turns row i of a head with the row half a head on, and llama.cpp's with its neighbour."""
    return torch.stack(heads.chunk(2, dim=1), dim=2).flatten(0, 2)
