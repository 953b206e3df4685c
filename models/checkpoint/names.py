"""What a checkpoint calls each module of a model's tree, however it nests, fuses or stacks them."""

import re
from collections.abc import Mapping

from torch import nn

from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.views import transpose_weight, unstack
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Linear
from nybble.models.layers.moe import ExpertsLinear

# The others are beside a vision tower.
ALIASES = {
    "model": ("model", "model.language_model", "language_model.model", "language_model", "model.text_model"),
    "lm_head": ("lm_head", "language_model.lm_head"),
}
WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed")
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
# Towers for images and sound, and the layer for multi-token prediction.
NOT_THE_TEXT_MODEL = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|image_newline"
    r"|mtp)\b.*"
)
# DeepSeek and GLM number that layer on from the last. It alone has these modules.
PREDICTION_LAYER = re.compile(r"(.*layers\.\d+\.)(eh_proj|enorm|hnorm|shared_head)\.")
Matrices = list[tuple[str, int]]  # the name and the outputs of each


class StoredNames:
    def __init__(self, model: CausalLM, store: TensorStore) -> None:
        self._store, aliases = store, {**ALIASES, **model.aliases}
        self._aliases = {module: _aliases_of(path, aliases) for path, module in model.named_modules()}
        self._names: dict[nn.Module, str] = {}
        self._visit(model, "")

    def __getitem__(self, module: nn.Module) -> str:
        return self._names[module]

    def __setitem__(self, module: nn.Module, name: str) -> None:
        self._names[module] = name

    def unused_prefixes(self) -> tuple[str, ...]:
        """Of the tensors that a checkpoint may hold, and loading passes over."""
        named = self._names.items()
        listed = [f"{name}.{unused}." for module, name in named for unused in getattr(module, "unused_names", ())]
        return *listed, *{found[1] for found in map(PREDICTION_LAYER.match, self._store.tensors) if found}

    def has_weight(self, name: str) -> bool:
        return any(f"{name}.{suffix}" in self._store for suffix in WEIGHT_SUFFIXES)

    def matrices(self, linear: Linear) -> Matrices:
        """One, or those of its parts. The store then shows each as outputs by inputs."""
        parent, _, own = self[linear].rpartition(".")
        if linear.is_transposed:
            transpose_weight(self._store, self[linear])
        return self._whole_or_apart(linear, parent, own, {})

    def expert_matrices(self, linear: ExpertsLinear) -> list[Matrices]:
        """Of each expert. The store then shows each matrix as a module of its own, even if they are stacked."""
        experts, _, own = self[linear].rpartition(".")
        indices = range(linear.num_experts)
        for listed in (f"{own}s", own.removesuffix("_proj")):  # a list for each projection
            if self.has_weight(f"{experts}.{listed}.0"):
                return [[(f"{experts}.{listed}.{index}", linear.out_features)] for index in indices]
        if not self.has_weight(f"{experts}.0.down_proj") and self.has_weight(f"{experts}.experts.0.down_proj"):
            experts = f"{experts}.experts"
        is_mixtral = any(name.startswith((f"{experts}.0.w2", f"{experts}.w2")) for name in self._store.tensors)
        renamed = MIXTRAL_NAMES if is_mixtral else {}
        for name in (own, *(part for part, _ in linear.parts)):
            unstack(self._store, experts, renamed.get(name, name), linear.num_experts, linear.is_transposed)
        return [self._whole_or_apart(linear, f"{experts}.{index}", own, renamed) for index in indices]

    def _whole_or_apart(self, linear: Linear, parent: str, own: str, renamed: dict[str, str]) -> Matrices:
        whole = _join(parent, renamed.get(own, own))
        apart = [(_join(parent, renamed.get(part, part)), size) for part, size in linear.parts]
        if not apart or self.has_weight(whole):
            return [(whole, linear.out_features)]
        is_missing = not any(self.has_weight(name) for name, _ in apart)
        if is_missing and any(f".{own}." in name for name in self._store.tensors):  # the error names it as others are
            return [(whole, linear.out_features)]
        return apart

    def _visit(self, module: nn.Module, name: str) -> None:
        self._names[module] = name = vars(module).get("path", name)  # transformers' own, on its path
        for child in module.children():
            candidates = [_join(name, alias) for alias in self._aliases[child]]
            found = (candidate for candidate in candidates if len(candidates) > 1 and self._holds(child, candidate))
            self._visit(child, next(found, candidates[0]))

    def _holds(self, module: nn.Module, name: str) -> bool:
        """Whether the module is stored under this name, going by its first child."""
        for child in module.children():
            return any(self._holds(child, _join(name, alias)) for alias in self._aliases[child])
        return self.has_weight(name)


def _aliases_of(path: str, aliases: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """They are listed by the module's attribute, or by its parent's and its own."""
    attributes = path.split(".")
    return aliases.get(".".join(attributes[-2:])) or aliases.get(attributes[-1], (attributes[-1],))


def _join(*names: str) -> str:
    return ".".join(filter(None, names))
