"""The settings in a GGUF file's metadata. Each is checked as it is read, and one that nothing reads is refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.views import FLOATS
from nybble.models.config import MAX_LAYERS

T = TypeVar("T")

MAX_SIZE = 2**24
MAX_SMALL_SIZE = 2048  # of heads, their widths and experts, for which memory is spent before the tensors are checked
MAX_NUMBER = 1e20
# Ollama's and older spellings, and the key that each means.
OTHER_SPELLINGS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Where a family does not read these, they change nothing: they are about images and sound, about a rope or a
# scaling that is off, or only the size of a tensor, which is refused itself if it is there.
HARMLESS = re.compile(
    r"(vision|audio|mm)\..*|\w+_token_(id|index)|spatial_merge_size|n_deepstack_layers|deepstack_mapping"
    r"|(rope\.)?mrope_\w+|rope\.(dimension_sections|section_order|dimension_count|freq_base)"
    r"|rope\.scaling\.(finetuned|original_context_length|mscale|yarn_\w+)"
    r"|ssm\.(conv_kernel|state_size|inner_size|group_count|time_step_rank)|expert_(shared_)?feed_forward_length"
    r"|attention\.layer_norm_(rms_)?epsilon|tensor_data_layout"
)
# What every family does. Any other setting is off when it is 0.
USUAL_VALUES = {
    "attention.causal": True,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "ssm.v_head_reordered": True,
}


class Metadata:
    """Keys are given without the architecture's name before them. As in llama.cpp, a number that is 0 is absent."""

    def __init__(self, store: GgufStore, architecture: str) -> None:
        self.store, self.architecture, self._header = store, architecture, store.header
        prefix = f"{architecture}."
        stored = {key.removeprefix(prefix): key for key in self._header.metadata if key.startswith(prefix)}
        self._keys = {OTHER_SPELLINGS[key]: full for key, full in stored.items() if key in OTHER_SPELLINGS}
        self._keys |= {key: full for key, full in stored.items() if key not in OTHER_SPELLINGS}
        self._unread = set(self._keys)
        self._assumed: dict[str, Any] = {}
        self.num_blocks = self._checked_size("block_count", self._required("block_count", int, None), MAX_LAYERS)
        # The last blocks may be for multi-token prediction.
        num_extra = self._required("nextn_predict_layers", int, 0)
        self.num_layers = self.num_blocks - self._checked_size("nextn_predict_layers", num_extra, self.num_blocks - 1)

    def assume(self, values: Mapping[str, Any]) -> None:
        """For keys that a file may lack."""
        self._assumed |= values

    def pass_over(self, prefix: str) -> None:
        """For keys that change nothing in this model."""
        self._unread = {key for key in self._unread if not key.startswith(prefix)}

    def get(self, key: str, kind: type[T]) -> T | None:
        self._unread.discard(key)
        value = self._header.get(self._full(key), kind)
        return value if value or value is False else self._assumed.get(key)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, bool)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive one, or the default. Without a default, the file must have it."""
        value = self._required(key, float, default)
        if value != default and not 0 < value < MAX_NUMBER:
            raise self.invalid(key, f"must be above 0 and below {MAX_NUMBER:g}, and is {value:g}")
        return float(value)

    def size(self, key: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        """Likewise, a whole number. The file may list it for each layer, with 0 where it does not apply."""
        return self.same_size(key, self.sizes(key, default, limit))

    def sizes(self, key: str, default: int | None = None, limit: int = MAX_SIZE) -> list[int]:
        """For each layer."""
        sizes = self.by_layer(key, int)
        if sizes is None:
            sizes = [self._required(key, int, default)] * self.num_layers
        elif not any(sizes) and default != 0:
            raise self.invalid(key, "is 0 for every layer")
        return [self._checked_size(key, size, limit) for size in sizes]

    def same_size(self, key: str, sizes: list[int]) -> int:
        if len(set(sizes) - {0}) > 1:
            raise self.unsupported(key, "differs from layer to layer")
        return max(sizes, default=0)

    def by_layer(self, key: str, kind: type[T]) -> list[T] | None:
        """None unless the file has a list."""
        if not isinstance(self._header.metadata.get(self._full(key)), list):
            return None
        self._unread.discard(key)
        values = self._header.get_list(self._full(key), kind) or []
        if len(values) not in (self.num_layers, self.num_blocks):
            raise self.invalid(key, f"has {len(values):,} entries, for {self.num_layers} layers")
        return values[: self.num_layers]

    def labels(self, key: str) -> list[str]:
        self._unread.discard(key)
        return self._header.get_list(self._full(key), str) or []

    def expect(self, key: str, size: int) -> None:
        """For a size that the family cannot choose freely."""
        if (stated := self.size(key, size)) != size:
            raise self.unsupported(key, f"is {stated}, not {size}")

    def has_tensor(self, name: str) -> bool:
        """In any layer."""
        return any(f"blk.{index}.{name}" in self.store.tensors for index in range(self.num_layers))

    def factors(self, name: str, count: int) -> list[float] | None:
        """The positive numbers of a small tensor. Ollama writes an empty one for none."""
        tensor = self.store.tensors.get(name)
        if tensor is None or not tensor.num_bytes:
            self.store.unclaimed.discard(name)
            return None
        self.store.check_shape(name, (count,))
        values = self.store.claim(name, FLOATS).read().float().flatten()
        if not (values.isfinite() & (values > 1 / MAX_NUMBER)).all():
            raise self.store.damaged(tensor, "holds a value that is not a positive number")
        return values.tolist()

    def refuse_unread(self) -> None:
        if rotation := next((key for key in self._header.metadata if key.startswith("prism.hadamard.")), None):
            raise CheckpointError(
                f"{self._header.origin} needs a rotation of activations ({rotation}), which nybble cannot run. "
                "Use another quantized version of the model."
            )
        for key in sorted(self._unread):
            value, usual = self._header.metadata[self._full(key)], USUAL_VALUES.get(key)
            is_off = not any(value) if isinstance(value, list) else not value
            if not HARMLESS.fullmatch(key) and value != usual and (usual is True or not is_off):
                why = ", as in a decoder that makes embeddings by seeing both ways" if key == "attention.causal" else ""
                raise self.unsupported(key, f"is {value!r:.60}{why}")

    def invalid(self, key: str, how: str) -> CheckpointError:
        return self._header.invalid(self._full(key), how)

    def unsupported(self, key: str, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self._full(key)} in {self._header.origin} {how}. nybble cannot run {self.architecture} models with "
            "that setting. Use another model or, if the file may be damaged, download it again."
        )

    def _required(self, key: str, kind: type[T], default: T | None) -> T:
        value = self.get(key, kind) or default
        if value is None:
            raise self.invalid(key, "is missing or 0")
        return value

    def _checked_size(self, key: str, size: int, limit: int) -> int:
        if not 0 <= size <= limit:
            raise self.invalid(key, f"is {size:,}, and must be positive and at most {limit:,}")
        return size

    def _full(self, key: str) -> str:
        return self._keys.get(key, f"{self.architecture}.{key}")
