"""Loads a model that makes embeddings or scores: its backbone as any other, and then its pooler."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Backend
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.gguf.architecture import TENSOR_NAMES
from nybble.models.checkpoint.gguf.pooling import CLASSIFIER, CLASSIFIER_OUTPUT
from nybble.models.checkpoint.names import ALIASES, WEIGHT_SUFFIXES
from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.tensor_files import open_tensor_file
from nybble.models.checkpoint.views import FLOATS
from nybble.models.config import ModelConfig
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.encoder import Encoder, HeadLayer
from nybble.models.pooling.backbone import build_backbone, is_two_way
from nybble.models.pooling.config import Module, PoolingConfig, activation_named, architectures_of, module_settings
from nybble.models.pooling.pooler import Dense, Normalize, Pooler
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.formats.base import StoredModule, StoredWeight
from nybble.quant.formats.dense import open_dense
from nybble.quant.load import Loader
from nybble.quant.pending import PendingLinear

# Heads for other tasks, and buffers that older versions of transformers saved.
UNUSED = re.compile(
    r"(\w+\.)?(pooler|cls|lm_head|vocab_\w+|head|decoder|score|(pre_)?classifier|output)\..*"
    r"|.*embeddings\.(position|token_type)_ids"
)
LM_HEADS = (*ALIASES["lm_head"], TENSOR_NAMES["lm_head"])
EMBEDDINGS = (
    *(f"{prefix}.embed_tokens" for prefix in ALIASES["model"]),
    "embed_tokens",
    TENSOR_NAMES["model.embed_tokens"],
)
OLD_NORM_NAMES = {".gamma": ".weight", ".beta": ".bias"}
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class PoolingLoader(Loader):
    """The pooler's layers are small, so they are torch's own, and stay in float32."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        pooling: PoolingConfig,
        tokenizer: Tokenizer | None,
        backend: Backend,
        quantization: str | None = None,
        threads: int = 1,
    ) -> None:
        self.pooling, self._tokenizer, self._source = pooling, tokenizer, checkpoint.source
        self.is_two_way = is_two_way(checkpoint.config)
        self.module_files: set[str] = set()  # the weights of sentence-transformers' modules
        self._reads: list[tuple[nn.Module, str, Callable[[], Tensor]]] = []
        super().__init__(checkpoint, config, backend, quantization, threads)
        if self.is_two_way and self.model.state_specs:
            raise CheckpointError(f"{self._source.name} has recurrent layers, which cannot see both ways (is_causal).")
        self.footprint.vector_bytes += sum(4 * parameter.numel() for parameter in self.pooler.parameters())

    @property
    def is_tied(self) -> bool:
        return False

    def load(self, max_cached_bytes: int = 0) -> None:
        super().load(max_cached_bytes)
        for module, attribute, read in self._reads:
            setattr(module, attribute, nn.Parameter(read().to(self.model.backend.device), requires_grad=False))

    def _build(self, config: ModelConfig) -> CausalLM:
        model, store = build_backbone(config), self.checkpoint.store
        self.pooler = self._claim_pooler(model)
        model.register_module("lm_head", None)
        store.unclaimed -= {name for name in store.unclaimed if UNUSED.fullmatch(name)}
        for name in list(store.unclaimed):
            stem, dot, last = name.rpartition(".")
            if dot + last in OLD_NORM_NAMES:
                store.unclaimed.discard(name)
                store.add_view(stem + OLD_NORM_NAMES[dot + last], store[name])
        return model

    def _claim_embedding_and_head(self) -> None:
        embedding = self.model.model.embed_tokens
        stored = self.reader.module(self.names[embedding], embedding.out_features, embedding.in_features)
        self.linears[embedding] = PendingLinear(embedding, [self.reader.open(stored)], None)

    def _claim_pooler(self, model: CausalLM) -> Pooler:
        pooling, usual = self.pooling, "mean" if self.is_two_way else "lasttoken"
        if pooling.has_classifier and isinstance(model, Encoder):
            usual = model.classifier_pooling
        modes = pooling.modes or (usual,)
        self.output_size = model.output_size * len(modes)
        layers: list[nn.Module] = []
        if pooling.label_tokens and not (pooling.has_classifier and self._first_stored("score")):
            layers.append(self._claim_label_rows(model))
        else:
            model.model.scale_logits = None
            layers += self._claim_classifier(model) if pooling.has_classifier else []
        layers += map(self._claim_module, pooling.modules)
        if pooling.task == "embed":
            return Pooler(modes, layers, Normalize())
        if self.output_size != 1:
            raise CheckpointError(
                f"{self._source.name} gives {self.output_size} values for a pair, and a reranker must give one. "
                "Use a cross-encoder with one label, or --convert embed for its embeddings."
            )
        return Pooler(modes, layers, getattr(nn, pooling.activation)())

    def _claim_classifier(self, model: CausalLM) -> list[nn.Module]:
        head = model.classifier_layers() if isinstance(model, Encoder) else [HeadLayer("score")]
        if self.checkpoint.gguf:
            if not isinstance(model, Encoder):  # the converter keeps the rows of "yes" and "no"
                return [self._claim_difference(self._head_module(CLASSIFIER_OUTPUT, 2), [1, 0])]
            is_distilbert = not model.config.hf.type_vocab_size
            head = [HeadLayer(CLASSIFIER, "ReLU" if is_distilbert else "Tanh"), HeadLayer(CLASSIFIER_OUTPUT)]
        if not head:
            raise CheckpointError(f"nybble has no classifier for {model.config.family}. Use another reranker.")
        layers: list[nn.Module] = []
        for name, activation, norm in head:
            size = model.config.hf.num_labels if name == head[-1].name else model.config.hidden_size
            stored = self._head_module(name, size)
            layers += [self._claim_linear(stored, self.reader.open(stored)), getattr(nn, activation)()]
            if norm:
                layers.append(self._claim_norm(self.reader.module(norm, size, size), model.config.norm_eps))
        return layers

    def _head_module(self, name: str, out_features: int) -> StoredModule:
        if gguf := self.checkpoint.gguf:
            key = f"{name}.weight"
            if key not in gguf:
                raise CheckpointError(
                    f"{self._source.name} lacks {key}, a layer of the reranker's head that llama.cpp's converter "
                    "drops from BERT. Its scores would be wrong, so use the original model."
                )
            gguf.check_shape(key, (out_features, self.output_size))
            gguf.add_view(key, replace(gguf[key], shape=(out_features, gguf[key].shape[-1])))  # one row has no height
        elif not self._first_stored(name):
            raise CheckpointError(
                f"{self._source.name} is a {', '.join(architectures_of(self.checkpoint.config))} by its config, and "
                f"lacks the tensor {name}.weight of that head. Restore the config.json that came with these weights."
            )
        return self.reader.module(name, out_features, self.output_size)

    def _claim_label_rows(self, model: CausalLM) -> nn.Module:
        config = model.config
        name = self._first_stored(*LM_HEADS, *(EMBEDDINGS if getattr(config.hf, "tie_word_embeddings", False) else ()))
        if isinstance(model, Encoder) or name is None:
            raise CheckpointError(
                f"{self._source.name} has neither a classifier nor an LM head to score with. Leave --convert out: "
                "an embedding model reranks by cosine similarity."
            )
        if model.lm_head.soft_cap:
            raise CheckpointError(f"{self._source.name} has a soft cap on its logits, so nybble cannot score by them.")
        token_ids = [self._token_id(token, config.vocab_size) for token in self.pooling.label_tokens]
        return self._claim_difference(self.reader.module(name, config.vocab_size, self.output_size), token_ids)

    def _claim_difference(self, stored: StoredModule, rows: list[int]) -> nn.Linear:
        """Of a whole head, only the last of these rows is kept, less the first if there are two."""
        head = self.reader.open(stored)

        def read() -> Tensor:
            *against, wanted = head.read().dequantize_rows(torch.tensor(rows)).float()
            return (wanted - sum(against))[None]

        linear = nn.Linear(self.output_size, 1, bias=False, device="meta")
        self._reads.append((linear, "weight", read))
        self.output_size = 1
        return linear

    def _token_id(self, token: str | int, vocab_size: int) -> int:
        token_id = self._tokenizer.inner.get_vocab().get(token) if self._tokenizer and isinstance(token, str) else token
        if not isinstance(token_id, int) or not 0 <= token_id < vocab_size:
            raise CheckpointError(
                f"{self._source.name} has no token {token!r:.60} to score by. Name its own with "
                """--hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
            )
        return token_id

    def _first_stored(self, *names: str) -> str | None:
        store = self.checkpoint.store
        return next((name for name in names if any(f"{name}.{suffix}" in store for suffix in WEIGHT_SUFFIXES)), None)

    def _claim_module(self, module: Module) -> nn.Module:
        """One of sentence-transformers', from a folder of its own."""
        source, settings = self._source, module_settings(self._source, module)
        if module.kind == "Normalize":
            return Normalize()
        file_name = source.first_of([f"{module.folder}/{name}" for name in MODULE_WEIGHTS])
        if file_name is None:
            raise source.lacks(f"{module.folder}/{MODULE_WEIGHTS[0]}")
        self.module_files.add(file_name)
        store, width = TensorStore(source.name, open_tensor_file(source, file_name)), self.output_size
        if module.kind == "LayerNorm":
            return self._claim_norm(StoredModule(store, "norm", width, width), eps=1e-5)
        size = settings.get("out_features", int, 0)
        own, beside = StoredModule(store, "linear", size, width), StoredModule(store, "residual", size, width)
        residual: nn.Module | None = None
        if settings.get("use_residual", bool, False):
            residual = nn.Identity() if size == width else self._claim_linear(beside, open_dense(beside))
        activation = activation_named(settings.get("activation_function", str, "torch.nn.Tanh"), source)
        return Dense(self._claim_linear(own, open_dense(own)), getattr(nn, activation)(), residual)

    def _claim_linear(self, stored: StoredModule, weight: StoredWeight) -> nn.Linear:
        linear = nn.Linear(stored.in_features, stored.out_features, stored.has("bias"), device="meta")
        self._reads.append((linear, "weight", lambda: weight.read().dequantize().float()))
        self._claim_vectors(linear, stored, ["bias"] if stored.has("bias") else [])
        self.output_size = stored.out_features
        return linear

    def _claim_norm(self, stored: StoredModule, eps: float) -> nn.LayerNorm:
        norm = nn.LayerNorm(stored.out_features, eps, bias=stored.has("bias"), device="meta")
        self._claim_vectors(norm, stored, ["weight", "bias"] if stored.has("bias") else ["weight"])
        return norm

    def _claim_vectors(self, module: nn.Module, stored: StoredModule, attributes: list[str]) -> None:
        for attribute in attributes:
            tensor = stored.claim(attribute, FLOATS, (stored.out_features,))
            self._reads.append((module, attribute, partial(stored.read_finite, tensor)))
