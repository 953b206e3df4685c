"""OPT: much like GPT-2. The 350M model has its norms after the sums, and a narrower embedding."""

from dataclasses import replace

import torch
from torch import Tensor

from nybble.kernels.backend import Batch, Handoff
from nybble.models.attention import LayerSpec
from nybble.models.decoder import Decoder
from nybble.models.layers import DecoderLayer, PlainMlp, layer_norm

UNUSED_POSITIONS = 2


class Opt(Decoder):
    def build(self) -> None:
        loader, config, extra = self.loader, self.config, self.config.extra
        root, width = loader.find(["model.decoder", "decoder"], ".embed_tokens"), extra.word_embed_proj_dim
        narrow = replace(config, hidden_size=width)
        self.embed_tokens, self.lm_head = loader.embedding_and_head(f"{root}.embed_tokens", "lm_head", narrow)
        num_rows = UNUSED_POSITIONS + config.rope.context_length
        self._positions = loader.embedding(f"{root}.embed_positions", num_rows, config.hidden_size)
        self._positions.first_rows = torch.arange(num_rows).roll(-UNUSED_POSITIONS)
        self._project_in = self._project_out = None
        if width != config.hidden_size:
            self._project_in = loader.linear(f"{root}.project_in", config.hidden_size, width, False, converts=False)
            self._project_out = loader.linear(f"{root}.project_out", width, config.hidden_size, False, converts=False)
        self.layers = [self.layer(f"{root}.layers.{index}", index) for index in range(config.num_layers)]
        self._has_last_norm = extra.do_layer_norm_before and not extra._remove_final_layer_norm
        if self._has_last_norm:
            self.norm = layer_norm(loader, f"{root}.final_layer_norm", config, extra.layer_norm_elementwise_affine)

    def layer_spec(self, index: int) -> LayerSpec:
        bias = self.config.extra.enable_bias
        return LayerSpec(qkv_bias=bias, output_bias=bias, rope=False, names=("qkv_proj", "out_proj"))

    def layer(self, name: str, index: int) -> DecoderLayer:
        loader, config, extra = self.loader, self.config, self.config.extra
        return (DecoderLayer if extra.do_layer_norm_before else NormAfterLayer)(
            layer_norm(loader, f"{name}.self_attn_layer_norm", config, extra.layer_norm_elementwise_affine),
            self.attention(name, index),
            layer_norm(loader, f"{name}.final_layer_norm", config, extra.layer_norm_elementwise_affine),
            PlainMlp(loader, f"{name}.fc1", f"{name}.fc2", config, extra.enable_bias),
        )

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        return self.backend.add(
            self._project_in.project(x) if self._project_in else x, self._positions.rows(batch.positions)
        )

    def finish(self, x: Handoff, residual: Tensor | None) -> Tensor:
        x = super().finish(x, residual) if self._has_last_norm else self.backend.add(x, residual)
        return self._project_out(x) if self._project_out else x


class NormAfterLayer(DecoderLayer):
    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, None]:
        add = self.self_attn.backend.add
        x, _ = self.first_norm(add(self.self_attn(x, batch), x), None)
        return self.second_norm(add(self.mlp(x), x), None)[0], None
