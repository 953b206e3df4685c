"""Gemma 4: Gemma 3 with larger heads where there is no window, and by size any of: last layers that reuse earlier keys
and values, an embedding for each layer, and experts beside the MLP."""

from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch, Handoff
from nybble.models.attention import Attention, LayerSpec
from nybble.models.config import ModelConfig
from nybble.models.families.gemma3 import Gemma3
from nybble.models.layers import AddNorm, DecoderLayer, Ending, GatedMlp, rms_norm
from nybble.models.loader import Loader
from nybble.models.mixture import Mixture, MixtureSpec


class Gemma4(Gemma3):
    GAIN_OFFSET = 0.0

    def build(self) -> None:
        loader, config, extra = self.loader, self.config, self.config.extra
        self._first_reusing = config.num_layers - extra.num_kv_shared_layers
        self._input_size = getattr(extra, "hidden_size_per_layer_input", 0) or 0
        self._experts: dict[int, SideExperts] = {}
        self._inputs: list[LayerInput] = []
        super().build()
        if size := self._input_size:
            if extra.vocab_size_per_layer_input < config.vocab_size:
                raise CheckpointError("config.json has a vocab_size_per_layer_input below its vocab_size. Restore it.")
            name, width = f"{self.root}.embed_tokens_per_layer", config.num_layers * size
            self._embed_inputs = loader.embedding(name, extra.vocab_size_per_layer_input, width, converts=True)
            name = f"{self.root}.per_layer_model_projection"
            self._project_inputs = loader.linear(name, width, config.hidden_size, bias=False, converts=False)
            gain = loader.vector(f"{self.root}.per_layer_projection_norm", size)
            self._norm_inputs = AddNorm(loader, gain, config.norm_eps)

    def layer_spec(self, index: int) -> LayerSpec:
        extra = self.config.extra
        return LayerSpec(
            qkv_bias=extra.attention_bias,
            output_bias=extra.attention_bias,
            head_norm=True,
            value_norm=True,
            window=self.config.window_of(index),
            scale=1.0,
            keys_as_values=extra.attention_k_eq_v and extra.layer_types[index] != "sliding_attention",
        )

    def attention(self, layer_name: str, index: int) -> Attention:
        name, kinds, source = f"{layer_name}.self_attn", self.config.extra.layer_types, None
        if index >= self._first_reusing:
            alike = [
                each for at, each in enumerate(self._attentions[: self._first_reusing]) if kinds[at] == kinds[index]
            ]
            if not alike:
                raise CheckpointError(
                    f"Layer {index} has no earlier layer whose keys it could reuse, as in a draft head."
                )
            source = alike[-1]
            for unused in ("k_proj", "v_proj", "k_norm"):  # the published files have them
                self.loader.ignore(f"{name}.{unused}")
        return Attention(self.loader, name, self.config, index, self.layer_spec(index), source)

    def mlp(self, layer_name: str, index: int) -> GatedMlp:
        is_wide = self.config.extra.use_double_wide_mlp and index >= self._first_reusing
        return GatedMlp(
            self.loader, f"{layer_name}.mlp", self.config, size=self.config.mlp_size * (2 if is_wide else 1)
        )

    def layer(self, name: str, index: int) -> DecoderLayer:
        layer, loader, config = super().layer(name, index), self.loader, self.config
        if getattr(config.extra, "enable_moe_block", False):
            self._experts[index] = SideExperts(loader, name, config)
        if self._input_size:
            self._inputs.append(LayerInput(loader, name, config, self._input_size, self.ending))
            self.ending = Ending(loader.vector(f"{name}.post_per_layer_input_norm", config.hidden_size))
        self.ending = self.ending._replace(scale=loader.tensor(f"{name}.layer_scalar", (1,)))
        return layer

    def __call__(self, batch: Batch) -> Tensor:
        x, residual = self.embed(batch), None
        inputs = self._layer_inputs(x, batch) if self._inputs else ()
        for index, layer in enumerate(self.layers):
            x, residual = layer(x, residual, batch)
            assert residual is not None
            if self._experts:
                x = self._experts[index](x, residual)
            if inputs:
                x = self._inputs[index](x, residual, inputs[index])
        return self.finish(x, residual)

    def _layer_inputs(self, embedded: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """The embedding's scale and the projection's cancel."""
        size, projected = self._input_size, self._project_inputs(embedded)
        normed = self._norm_inputs(projected.view(-1, size), None)[0].view(projected.shape)
        return self.backend.add(normed, self._embed_inputs.rows(batch.token_ids), 0.5**0.5, (size / 2) ** 0.5).split(
            size, 1
        )


class SideExperts:
    """They read the residual, as the MLP does, and the two results are added."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig) -> None:
        self.backend, extra, size = loader.backend, config.extra, config.hidden_size
        self._before, self._after_mlp, self._after = (
            rms_norm(loader, f"{name}.{when}_feedforward_layernorm_{number}", config)
            for when, number in (("pre", 2), ("post", 1), ("post", 2))
        )
        gain = loader.tensor(f"{name}.router.scale", (size,), lambda gain: gain * size**-0.5)
        self._before_router = AddNorm(loader, gain, config.norm_eps)
        spec = MixtureSpec(extra.num_experts, extra.top_k_experts, extra.moe_intermediate_size)
        scales = loader.tensor(f"{name}.router.per_expert_scale", (spec.num_experts,))
        self._mixture = Mixture(loader, f"{name}.router.proj", f"{name}.experts", config, spec, scales)

    def __call__(self, of_mlp: Handoff, residual: Tensor) -> Tensor:
        mixed = self._mixture(self._before(residual, None)[0], self._before_router(residual, None)[0])
        return self.backend.add(self._after_mlp(of_mlp, None)[0], self._after(mixed, None)[0])


class LayerInput:
    """A third sublayer, which gates the layer's own embedding by the residual."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig, size: int, after: Ending) -> None:
        self.backend, self._activation = loader.backend, config.activation
        self._add = AddNorm(loader, loader.constant(config.hidden_size, 1.0), config.norm_eps, None, after)
        self._gate = loader.linear(f"{name}.per_layer_input_gate", size, config.hidden_size, bias=False)
        self._out = loader.linear(f"{name}.per_layer_projection", config.hidden_size, size, bias=False)

    def __call__(self, of_mlp: Handoff, residual: Tensor, own_input: Tensor) -> Handoff:
        gate = self._gate.project(self.backend.add(self._add(of_mlp, residual)[1]))
        return self._out.project(self.backend.activate(gate, own_input, self._activation, self._out.whole))
