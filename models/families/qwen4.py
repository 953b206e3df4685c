"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's sublayers within hyper-connections, n-gram embeddings and sparse attention.

An indexer chooses the tokens that a query sees. No op does that, so the context ends where it still chooses them all.
"""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.kernels.operands import StateSpec
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.families.qwen3_5 import GatedAttention, Qwen35Moe, SharedExpertMoe, state_spec
from nybble.models.layers.decoder import CausalLM, Decoder, MakeLayer
from nybble.models.layers.delta_net import GatedDeltaNet
from nybble.models.layers.elementwise import SIGMOID, SILU, Activate
from nybble.models.layers.hyper_connection import HyperConnection, StreamMixer, stream_norm
from nybble.models.layers.linear import Gate, Linear
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.ngram import NGramEmbedding
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import parameter
from nybble.models.layers.short_conv import CausalConv


class Indexer(nn.Module):
    """It never runs, and holds its weights so that `nybble quantize` keeps them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hf = config.hf
        self.index_qk_proj = Gate(config.hidden_size, (hf.indexer_n_heads + 1) * hf.indexer_head_dim)
        self.q_layernorm = RMSNorm(hf.indexer_head_dim, config.norm_eps, config.norm_offset)
        self.k_layernorm = RMSNorm(hf.indexer_head_dim, config.norm_eps, config.norm_offset)


class DilatedConv(CausalConv):
    """Run as a wider one, with zeros between its taps."""

    def __init__(self, num_channels: int, num_taps: int, dilation: int) -> None:
        super().__init__(StateSpec.of_conv(num_channels, (num_taps - 1) * dilation + 1), bias=False)
        self.dilation = dilation
        self.weight = parameter(num_channels, 1, num_taps, convert=self._spread)

    def _spread(self, kernel: Tensor) -> Tensor:
        taps = kernel.new_zeros(self.spec.conv_width, len(kernel))
        taps[:: self.dilation] = kernel[:, 0].T
        return taps


class NGramSublayer(nn.Module):
    """Each stream takes in the n-grams' value, as far as it agrees with their key."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        hf, width = config.hf, config.hf.hc_count * config.hidden_size
        self.hidden_size = config.hidden_size
        self.ple_embedding = NGramEmbedding(hf, index)
        self.key_proj = Linear(hf.ple_embed_dim, width)
        self.value_proj = Linear(hf.ple_embed_dim, config.hidden_size)
        self.norm_key, self.norm_query, self.norm_conv = (stream_norm(config, hf.hc_count) for _ in range(3))
        self.conv1d = DilatedConv(width, hf.ple_conv_kernel_size, hf.ngram_size)
        self.gate_fn, self.act_fn = Activate(SIGMOID), Activate(SILU)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        embedded = self.ple_embedding(batch)
        products = self.norm_key(self.key_proj(embedded)).float() * self.norm_query(streams)
        scores = products.unflatten(1, (-1, self.hidden_size)).sum(2) * self.hidden_size**-0.5
        gates = self.gate_fn(scores.abs().clamp_min(1e-6).sqrt() * scores.sign()).float()
        values = (gates[:, :, None] * self.value_proj(embedded)[:, None]).flatten(1)
        return values + self.act_fn(self.conv1d(self.norm_conv(values), batch))


class Qwen4Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int, mlp: nn.Module) -> None:
        super().__init__()
        hf, ngram_layers = config.hf, getattr(config.hf, "ple_layer_ids", [])  # those count from 1
        self.ple = NGramSublayer(config, ngram_layers.index(index + 1)) if index + 1 in ngram_layers else None
        self.attn_hyper_connection = HyperConnection(config, hf.hc_count, hf.hc_lowrank)
        self.is_recurrent = hf.layer_types[index] == "linear_attention"
        if self.is_recurrent:
            output_gate = SIGMOID if hf.output_gate_type == "sigmoid" else SILU
            self.linear_attn = GatedDeltaNet(config, state_spec(config), output_gate)
        else:
            self.self_attn = GatedAttention(config, index)
            self.self_attn.indexer = Indexer(config)
        self.mlp_hyper_connection = HyperConnection(config, hf.hc_count, hf.hc_lowrank)
        self.mlp = mlp

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        if self.ple:
            streams = streams + self.ple(streams, batch)
        attention = self.linear_attn if self.is_recurrent else self.self_attn
        streams = self.attn_hyper_connection.around(attention, streams, batch)
        return self.mlp_hyper_connection.around(self.mlp, streams)


class Qwen4Decoder(Decoder):
    def __init__(self, config: ModelConfig, make_layer: MakeLayer) -> None:
        super().__init__(config, make_layer)
        self.add_module("norm", None)  # the mixer has one
        self.hyper_connection_mixer = StreamMixer(config, config.hf.hc_count, config.hf.hc_lowrank)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        streams = embedded.float().repeat(1, self.hyper_connection_mixer.num_streams)
        for layer in self.layers:
            streams = layer(streams, batch)
        return self.hyper_connection_mixer(streams)


def _dense_length(hf: Any) -> int | None:
    """A query sees the best whole groups of tokens, up to the budget, and always the unfinished group."""
    if set(hf.layer_types) == {"linear_attention"}:
        return None
    if hf.indexer_budget is None:
        raise ValueError("it has no indexer_budget")
    return hf.indexer_budget + hf.indexer_compress_ratio - 1


NGRAM_SIZES = ("ngram_size", "heads_per_ngram", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by")


class Qwen4(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen4_text",)
    config_keys = ConfigKeys(
        other_sizes=("hc_count", "hc_lowrank"),
        ignored=("ple_layer_ids",),
        norm_offset=1.0,
        positions="partial rope",
        dense_length=_dense_length,
    )

    def make_layer(self, index: int) -> nn.Module:
        return Qwen4Layer(self.config, index, self.make_mlp())

    def make_mlp(self) -> nn.Module:
        return GatedMlp(self.config)

    def make_decoder(self) -> Decoder:
        return Qwen4Decoder(self.config, self.make_layer)


class Qwen4Moe(Qwen4):
    model_types = ("qwen4_exp_text", "qwen4_moe_text")
    config_keys = replace(
        Qwen4.config_keys,
        sizes=Qwen35Moe.config_keys.sizes,
        other_sizes=(*Qwen4.config_keys.other_sizes, *NGRAM_SIZES, "split_ngram_parts", "ple_conv_kernel_size"),
        ignored=(),
    )

    def make_mlp(self) -> nn.Module:
        return SharedExpertMoe(self.config, normalize=self.config.hf.norm_topk_prob)
