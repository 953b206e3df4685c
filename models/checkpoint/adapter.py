"""A PEFT adapter's settings, and its merge into a checkpoint's tensors as they are read."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.weights import row_slices
from nybble.models.checkpoint import lora
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.tensor_files import StoredTensor, open_tensor_file
from nybble.models.checkpoint.views import FLOATS

# An adapter has the names of transformers' modules, and a checkpoint often those of an earlier version.
VARYING_PARTS = re.compile(r"^((model|language_model|text_model|transformer|backbone)\.)+|vision_model\.|base_layer\.")
HEAD = "lm_head.weight"
EMBEDDING = re.compile(r"(decoder\.|gpt_neox\.)?(embed_tokens|wte|embeddings?|word_embeddings|embed_in|tokens_embed)")
CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt")  # whose projections are stored as inputs by outputs
FIRST_FACTOR = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
# Each stacked projection of the experts, and its parts where they are stored one by one.
EXPERT_PARTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}
USED_KEYS = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying"),
)
# About training or the adapter's origin, or evident from its tensors.
HARMLESS_KEYS = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "bias", "lora_bias", "layers_pattern", "megatron_core", "runtime_config"),
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "lora_ga_config", "astra_config"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # of early peft, and of ms-swift
)
# The others (PiSSA, OLoRA, LoftQ and so on) also change the base weights, in ways that the files do not record.
ADDITIVE_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
MERGE_ADVICE = "Merge it with peft's merge_and_unload, and load the result."


class Adapter:
    """`settings` are adapter_config.json, as peft writes it. Each key is used, known to be harmless, or refused."""

    def __init__(self, source: Source, settings: dict[str, Any]) -> None:
        self.source, self._settings = source, settings
        self._place = f"{ADAPTER_CONFIG} of {source.name}"
        if str(settings.get("peft_type")).upper() != "LORA":
            raise self._unsupported("peft_type")
        if settings.get("init_lora_weights") not in ADDITIVE_INITIALIZATIONS:
            raise self._unsupported("init_lora_weights")
        for key, value in settings.items():
            if value and key not in (*USED_KEYS, *HARMLESS_KEYS):
                raise self._unsupported(key)
        self.uses_dora = bool(settings.get("use_dora"))
        self.keeps_tying = bool(settings.get("ensure_weight_tying"))
        file_name = source.first_of(ADAPTER_WEIGHTS)
        if file_name is None:
            raise CheckpointError(
                f"{source.name} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}. Add the adapter's weights, or "
                f"remove {ADAPTER_CONFIG} if they are already merged into the model's."
            )
        self.file_name = file_name

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Those that have not been merged."""
        own = open_tensor_file(self.source, self.file_name)
        if not own:
            raise CheckpointError(f"{self.file_name} of {self.source.name} holds no tensors. Save the adapter again.")
        return {name.removeprefix("base_model.model."): tensor for name, tensor in own.items()}

    def merge(self, tensors: dict[str, StoredTensor], model_config: dict[str, Any]) -> None:
        """Replaces the tensors that the adapter changes."""
        with self.reading_settings():
            _Merge(self, dict(self.tensors), tensors, model_config).run()

    def merge_tables(self, tensors: dict[str, StoredTensor], model_config: dict[str, Any]) -> None:
        """Of a quantized checkpoint. Its embedding and head seldom are, and can then take whole rows."""
        stored = [tensor for name, tensor in tensors.items() if is_table(name)]
        if not all(tensor.dtype in FLOATS and tensor.name.endswith(".weight") for tensor in stored):
            return
        names = [name for name in self.tensors if is_table(name) and ".lora_" not in name]
        with self.reading_settings():
            _Merge(self, {name: self.tensors.pop(name) for name in names}, tensors, model_config).run()

    @contextmanager
    def reading_settings(self) -> Iterator[None]:
        try:
            yield
        except (re.error, TypeError, AttributeError) as error:
            raise CheckpointError(f"{self._place} is not valid: {error}.") from None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module("r", "rank_pattern", module)
        alpha = self._for_module("lora_alpha", "alpha_pattern", module)
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise CheckpointError(
                f"{self._place} needs a positive whole number for r and a number for lora_alpha, "
                f"and has {rank!r} and {alpha!r}."
            )
        return rank, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        targets, layers = self._settings.get("target_modules"), self._settings.get("layers_to_transform")
        if self._names("exclude_modules", module):
            return False
        index = re.search(r"\.(\d+)\.", module)
        if not isinstance(layers, list | None):
            layers = [layers]
        if index and layers and int(index[1]) not in layers:
            return module in (targets or ())
        if targets in (None, "all-linear"):
            return True
        return self._names("target_modules", module) or any(
            self._names(key, f"{module}.weight") for key in ("target_parameters", "target_modules")
        )

    def saves_copy(self, module: str) -> bool:
        """Whether the adapter has the module to itself, so that what was tied to it keeps the old weights."""
        return any(module.endswith(name) for name in self._settings.get("modules_to_save") or ())

    def token_indices(self, module: str) -> Any:
        indices = self._settings.get("trainable_token_indices")
        if not isinstance(indices, dict):
            return indices
        return next((listed for name, listed in indices.items() if module.endswith(name)), None)

    def _for_module(self, key: str, patterns_key: str, module: str) -> Any:
        for pattern, value in (self._settings.get(patterns_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._settings.get(key, 8)  # peft's default for both

    def _names(self, key: str, module: str) -> bool:
        """One string is a regular expression, and a list has the ends of names."""
        names = self._settings.get(key) or ()
        if isinstance(names, str):
            return bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _unsupported(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self._place} has {key} = {self._settings.get(key)!r}, which nybble cannot apply. {MERGE_ADVICE}"
        )


class _Merge:
    def __init__(
        self,
        adapter: Adapter,
        own: dict[str, StoredTensor],
        tensors: dict[str, StoredTensor],
        model_config: dict[str, Any],
    ) -> None:
        self._place = f"{adapter.file_name} of {adapter.source.name}"
        self._adapter, self._unused, self._tensors = adapter, own, tensors
        self._model_type = model_config.get("model_type")
        self._stored_names = {common_name(name): name for name in tensors}
        for name, renamed in transformers_names(model_config, tensors).items():
            self._stored_names.setdefault(common_name(renamed), name)
        tables = (name for name in self._stored_names if EMBEDDING.fullmatch(name.removesuffix(".weight")))
        self._embedding = next(tables, None)
        self._config_ties = bool(model_config.get("tie_word_embeddings"))

    @cached_property
    def _is_tied(self) -> bool:
        """Of the base model. A stored head that differs from the embedding is used, whatever the config says."""
        if not self._embedding or HEAD not in self._stored_names:
            return bool(self._embedding)
        embedding, head = (self._tensors[self._stored_names[name]] for name in (self._embedding, HEAD))
        if not self._config_ties or embedding.shape != head.shape:
            return False
        return all(embedding.read(rows).float().equal(head.read(rows).float()) for rows in row_slices(*head.shape))

    def run(self) -> None:
        whole = [name for name in self._unused if ".lora_" not in name and not name.endswith(TRAINED_TOKENS)]
        copies = [name for name in whole if self._adapter.saves_copy(name.rpartition(".")[0])]
        # These change a tied pair together.
        for name in whole:
            if name not in copies:
                self._replace(name)
        for name in [name for name in self._unused if name.endswith(TRAINED_TOKENS)]:
            self._replace_tokens(name)
        self._untie()
        for name in filter(self._unused.__contains__, copies):
            self._replace(name)
        modules = {found[1]: found[2] for found in map(FIRST_FACTOR.fullmatch, self._unused) if found}
        for module, first in modules.items():
            # With both projections adapted, one's wrapper holds the other's as its base layer.
            if module.endswith((".experts", ".experts.base_layer")):
                self._add_to_experts(module)
            else:
                self._add_to_matrix(module, is_embedding=first == "lora_embedding_A")
        for name in self._unused:
            raise self._error(name, "is of a kind that nybble cannot apply", MERGE_ADVICE)

    def _replace(self, name: str) -> None:
        base = self._base(name)
        self._set(name, replace(self._take(name, base.shape), name=base.name))

    def _replace_tokens(self, name: str) -> None:
        module = name.removesuffix(TRAINED_TOKENS)
        base = self._base(f"{module}.weight")
        indices = self._adapter.token_indices(module)
        if not indices or not all(type(index) is int and 0 <= index < base.shape[0] for index in indices):
            raise self._error(name, f"needs token ids in trainable_token_indices of {ADAPTER_CONFIG}")
        rows = self._reader(name, (len(indices), base.shape[1]))
        self._set(f"{module}.weight", lora.with_rows(base, torch.tensor(indices), rows))

    def _untie(self) -> None:
        """An update of the embedding or of the head leaves the other alone, unless the adapter says otherwise."""
        if not self._embedding:
            return
        of_head, of_embedding = (
            [name for name in self._unused if common_name(name).startswith(table.removesuffix("weight"))]
            for table in (HEAD, self._embedding)
        )
        if not (of_head or of_embedding) or not self._is_tied:
            return
        if self._adapter.keeps_tying and of_embedding:
            for name in of_head:
                del self._unused[name]
        else:
            embedding = self._tensors[self._stored_names[self._embedding]]
            self._tensors.setdefault(self._stored_names.setdefault(HEAD, HEAD), replace(embedding, name=HEAD))
            self._is_tied = False

    def _add_to_matrix(self, module: str, is_embedding: bool) -> None:
        weight = f"{module}.weight"
        base = self._base(weight)
        rank, scale = self._adapter.rank_and_scale(module)
        first, second = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        is_implied = (is_embedding and self._adapter.keeps_tying) or module.endswith(".gate")  # peft rewrites these
        if len(base.shape) != 2 or not (is_implied or self._adapter.targets(module)):
            raise self._error(f"{module}.{first}", f"is for no matrix that {ADAPTER_CONFIG} targets")
        is_transposed = is_embedding or (self._model_type in CONV1D_MODELS and common_name(weight) != HEAD)
        num_outputs, num_inputs = base.shape[::-1] if is_transposed else base.shape
        down = self._reader(f"{module}.{first}", (rank, num_inputs))
        up = self._reader(f"{module}.{second}", (num_outputs, rank))
        merged = lora.with_update(base, lambda _: _factors(up(), down(), scale, is_transposed))
        if self._adapter.uses_dora:
            name = f"{module}.lora_magnitude_vector"
            magnitudes = self._reader(name if name in self._unused else f"{name}.weight", (num_outputs,))
            merged = lora.with_magnitudes(merged, magnitudes, of_columns=is_transposed)
        self._set(weight, merged)
        if f"{module}.lora_B.bias" in self._unused:
            bias = self._reader(f"{module}.lora_B.bias", (num_outputs,))
            self._set(f"{module}.bias", lora.with_offset(self._base(f"{module}.bias"), lambda: scale * bias()))

    def _add_to_experts(self, wrapper: str) -> None:
        """The adapter has one pair of factors for all experts, which the checkpoint may store one by one."""
        module = wrapper.removesuffix(".base_layer")
        # No name says which projection the factors are for, but the two never have the same shape.
        first, second = (self._unused.get(f"{wrapper}.lora_{letter}.weight") for letter in "AB")
        _, _, down_shape = self._expert_layout(module, "down_proj")
        is_down = first and second and (*second.shape[:1], *first.shape[1:]) == down_shape
        projection = "down_proj" if is_down else "gate_up_proj"
        parts, base, (height, num_inputs) = self._expert_layout(module, projection)
        rank, scale = self._adapter.rank_and_scale(f"{module}.{projection}")
        count = self._unused[f"{wrapper}.lora_A.weight"].shape[0] // rank
        is_transposed = self._model_type == "gpt_oss"
        has_others = self._has(f"{module}.{count}.{parts[0]}.weight") if parts else base.shape[0] != count
        if has_others:
            raise self._error(f"{wrapper}.lora_A.weight", f"is not of rank {rank} for each of the model's experts")
        down = self._reader(f"{wrapper}.lora_A.weight", (count * rank, num_inputs))
        up = self._reader(f"{wrapper}.lora_B.weight", (height * max(len(parts), 1), rank * count))

        def factors(expert: int, part: int, transposes: bool, index: int) -> tuple[Tensor, Tensor]:
            expert += index  # one of the two is 0
            own_up = up()[part * height :][:height, expert::count]
            return _factors(own_up, down()[expert * rank :][:rank], scale, transposes)

        if not parts:
            self._set(f"{module}.{projection}", lora.with_update(base, partial(factors, 0, 0, is_transposed)))
        for part, part_name in enumerate(parts):
            for expert in range(count):
                name = f"{module}.{expert}.{part_name}.weight"
                self._set(name, lora.with_update(self._base(name), partial(factors, expert, part, False)))

    def _expert_layout(self, module: str, projection: str) -> tuple[tuple[str, ...], StoredTensor, tuple[int, ...]]:
        """Its parts if the experts are stored one by one, its first stored tensor, and that one's [N, K]."""
        parts = next((names for names in EXPERT_PARTS[projection] if self._has(f"{module}.0.{names[0]}.weight")), ())
        base = self._base(f"{module}.0.{parts[0]}.weight" if parts else f"{module}.{projection}")
        is_transposed = self._model_type == "gpt_oss" and not parts
        return parts, base, base.shape[-2:][::-1] if is_transposed else base.shape[-2:]

    def _has(self, name: str) -> bool:
        return common_name(name) in self._stored_names

    def _names_for(self, name: str) -> list[str]:
        """In the checkpoint. A tied pair counts as one tensor."""
        common = common_name(name)
        pair = [self._embedding, HEAD] if common in (self._embedding, HEAD) and self._is_tied else [common]
        return [self._stored_names[key] for key in pair if key in self._stored_names]

    def _base(self, name: str) -> StoredTensor:
        names = self._names_for(name)
        stem = name.removesuffix(".weight")
        if names and self._tensors[names[0]].dtype in FLOATS and not self._has(f"{name}.absmax"):
            return self._tensors[names[0]]
        if names or any(self._has(stem + suffix) for suffix in (".qweight", ".weight_packed", "_blocks")):
            advice = "Put the adapter beside the unquantized model, and use --quantization or `nybble quantize`."
            raise self._error(name, "changes a quantized tensor", advice)
        raise self._error(name, "is no tensor of the model")

    def _set(self, name: str, tensor: StoredTensor) -> None:
        for stored_name in self._names_for(name):
            self._tensors[stored_name] = replace(tensor, name=stored_name)

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._unused:
            raise self._error(name, "is missing")
        tensor = self._unused.pop(name)
        if tensor.shape != shape or tensor.dtype not in FLOATS:
            needed = f"the model and {ADAPTER_CONFIG} imply floats of the shape {list(shape)}"
            raise self._error(name, f"is {tensor.dtype} of the shape {list(tensor.shape)}, where {needed}")
        return tensor

    def _reader(self, name: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        return partial(_read_finite, self._take(name, shape), self._place)

    def _error(
        self, name: str, how: str, advice: str = "Use the adapter with the model it was trained on."
    ) -> Exception:
        return CheckpointError(f"In the adapter {self._place}, {name} {how}. {advice}")


def common_name(name: str) -> str:
    """The same in an adapter and in any checkpoint of its model."""
    return VARYING_PARTS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def is_table(name: str) -> bool:
    """Whether a tensor belongs to the token embedding or to the head."""
    return bool(re.match(rf"(lm_head|{EMBEDDING.pattern})\.", common_name(name)))


def transformers_names(model_config: dict[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Of those tensors of a checkpoint that transformers renames as it loads, and that peft so knows by another."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamed = {name: name for name in names}
    keys = [*(model_config.get("architectures") or ()), model_config.get("model_type")]
    for rule in (rule for key in keys for rule in get_checkpoint_conversion_mapping(key) or ()):
        if isinstance(rule, WeightRenaming):
            renamed = {name: rule.rename_source_key(new)[0] for name, new in renamed.items()}
    return {name: new for name, new in renamed.items() if new != name}


def _factors(up: Tensor, down: Tensor, scale: float, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """up: [N, rank], down: [rank, K]. A transposed matrix is stored as [K, N]."""
    return (down.T, scale * up.T) if is_transposed else (up, scale * down)


@lru_cache(maxsize=4)  # a matrix is read a few rows at a time
def _read_finite(tensor: StoredTensor, place: str) -> Tensor:
    values = tensor.read().float()
    if not values.isfinite().all():
        raise CheckpointError(f"{tensor.name} in {place} holds NaN or infinity. Use an earlier save of the adapter.")
    return values
