"""GPT-2: learned positions, layer norms, an MLP with no gate, and matrices that are stored transposed."""

from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.models.attention import Attention, LayerSpec
from nybble.models.decoder import Decoder
from nybble.models.layers import DecoderLayer, PlainMlp, layer_norm
from nybble.quant.checkpoint.views import transpose_weight


class Gpt2(Decoder):
    def build(self) -> None:
        loader, config = self.loader, self.config
        root = loader.find(["transformer.", ""], "wte")
        self.embed_tokens, self.lm_head = loader.embedding_and_head(f"{root}wte", "lm_head", config)
        self._positions = loader.embedding(f"{root}wpe", config.rope.context_length, config.hidden_size)
        self.layers = [self.layer(f"{root}h.{index}", index) for index in range(config.num_layers)]
        self.norm = layer_norm(loader, f"{root}ln_f", config)

    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        scale = self.config.head_dim**-0.5 if extra.scale_attn_weights else 1.0
        scale /= index + 1 if extra.scale_attn_by_inverse_layer_idx else 1
        return LayerSpec(qkv_bias=True, output_bias=True, rope=False, scale=scale, names=("c_attn", "c_proj"))

    def layer(self, name: str, index: int) -> DecoderLayer:
        loader, config = self.loader, self.config
        for each in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
            transpose_weight(loader.checkpoint.store, f"{name}.{each}")
        loader.checkpoint.module(f"{name}.attn", 0, 0).ignore("bias", "masked_bias")  # the causal mask
        if config.extra.add_cross_attention:  # with no encoder to attend to, it never runs
            for each in ("crossattention", "ln_cross_attn"):
                loader.ignore(f"{name}.{each}")
        return DecoderLayer(
            layer_norm(loader, f"{name}.ln_1", config),
            Attention(loader, f"{name}.attn", config, index, self.layer_spec(index)),
            layer_norm(loader, f"{name}.ln_2", config),
            PlainMlp(loader, f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", config, bias=True),
        )

    def embed(self, batch: Batch) -> Tensor:
        return self.backend.add(super().embed(batch), self._positions.rows(batch.positions))
