"""GPTQ, as auto-gptq, GPTQModel and AutoRound write it. W = (code - zero) * scale.

qweight is [in * bits / 32, out] with fields along `in`; qzeros is [groups, out * bits / 32] with fields along `out`.
"""

import re
import warnings
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from nybble.kernels.bits import pack_fields, unpack_fields
from nybble.kernels.memory import allocate_to_fill
from nybble.kernels.weights import IntegerWeight, WeightSpec, row_slices
from nybble.models.checkpoint.checkpoint import Settings, lowercase
from nybble.models.checkpoint.views import FLOATS
from nybble.quant.formats.base import StoredModule, StoredWeight, autoround_tool, unsupported

WORDS = (torch.int32, torch.int16, torch.int8, torch.int64)  # GPTQModel's pack_dtype
WIDTHS = (2, 3, 4, 8)
# v2 stores a zero point as it is. v1 stores one less: auto-gptq subtracts from each field, GPTQModel from whole words.
ZeroStorage = Literal["exact", "field minus one", "word minus ones"]


class Gptq:
    def __init__(self, settings: Settings) -> None:
        layout = lowercase(settings, "checkpoint_format", "format", default="gptq")
        if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ repacked as {'marlin' if layout == 'gptq' else layout}")
        signature = (settings.get("meta") or {}).get("quantizer") or []
        writers = [str(writer).lower() for writer in (signature if isinstance(signature, list) else [signature])]
        version = next((writer.partition(":")[2] for writer in writers if writer.startswith("gptqmodel")), None)
        self.name = "GPTQ v2" if layout == "gptq_v2" else "GPTQ"
        self.tool = autoround_tool(settings) or ("auto-gptq" if version is None else f"GPTQModel {version}")
        v1: ZeroStorage = "field minus one" if version is None else "word minus ones"
        self._tensors = GptqTensors("exact" if layout == "gptq_v2" else v1)
        self._settings = settings

    def open(self, module: StoredModule) -> StoredWeight | None:
        rules = (self._settings.get("dynamic") or {}).items()
        rule = first_rule(
            ((key.removeprefix("+:"), rule) for key, rule in rules if key[:2] != "-:"), module.stored_name
        )
        return self._tensors.open(module, {**self._settings, **rule})


def first_rule(rules: Iterable[tuple[str, Settings]], name: str) -> Settings:
    for pattern, rule in rules:
        try:
            if pattern == name or re.match(pattern, name):
                return rule
        except re.error:  # a module's name, not a pattern
            continue
    return {}


class GptqTensors:
    def __init__(self, zero_storage: ZeroStorage) -> None:
        self._zero_storage = zero_storage
        self._warned: set[str] = set()

    def open(self, module: StoredModule, settings: Settings) -> StoredWeight | None:
        """`settings` are this module's. Its shapes overrule them."""
        if not module.has("qweight", "qzeros", "scales"):
            return None
        n, k = module.out_features, module.in_features
        scales = module.claim("scales", FLOATS)
        if len(scales.shape) != 2 or scales.shape[1] != n:
            raise module.store.wrong_shape(scales, f"[groups, {n}]")
        num_groups = scales.shape[0]
        qzeros = module.claim("qzeros", WORDS)
        word_bits = 8 * qzeros.dtype.itemsize
        widths = [width for width in WIDTHS if qzeros.shape == (num_groups, -(-n * width // word_bits))]
        if not widths:
            raise module.store.wrong_shape(qzeros, f"{num_groups} groups of {n} fields with 2, 3, 4 or 8 bits")
        # A few zero points fill the same words at several widths.
        num_words = module.claim("qweight", [qzeros.dtype]).shape[:1]
        bits = next((width for width in widths if num_words == (-(-k * width // word_bits),)), widths[-1])
        qweight = module.claim("qweight", [qzeros.dtype], (-(-k * bits // word_bits), n))
        g_idx = module.claim("g_idx", WORDS, (k,)) if module.has("g_idx") else None
        group_size = module.group_size(scales, num_groups, settings.get("group_size"))
        symmetric = bool(settings.get("sym", True))
        reordered = bool(settings.get("desc_act")) and num_groups > 1
        if reordered and g_idx is None and not settings.get("static_groups"):
            module.claim("g_idx", WORDS)  # raises: without it, the columns would take the wrong scales
        if settings.get("bits", bits) != bits and not (settings.get("dynamic") or settings.get("extra_config")):
            self._warn_once("bits", f"{module.name} has {bits} bits, not the config's {settings['bits']!r}.")

        def read() -> IntegerWeight:
            order, size = (None, group_size) if g_idx is None else module.sort_by_group(g_idx, num_groups)
            words, codes = qweight.read(), allocate_to_fill((n, k), torch.uint8)
            for rows in row_slices(n, k):
                fields = unpack_fields(words[:, rows].T, bits, k)
                codes[rows] = fields if order is None else fields.index_select(1, order)
            used = slice(-(-k // size))
            return IntegerWeight(
                codes=codes,
                zeros=self._zeros(module, qzeros.read(), bits, symmetric)[used].T.contiguous(),
                scales=module.read_finite(scales)[used].T.contiguous(),
                bits=bits,
                group_size=size,
                column_order=order,
            )

        return StoredWeight(WeightSpec("integer", n, k, bits, group_size, reordered), read)

    def _zeros(self, module: StoredModule, words: Tensor, bits: int, symmetric: bool) -> Tensor:
        largest, middle = 2**bits - 1, 2 ** (bits - 1)
        stored = unpack_fields(words, bits, module.out_features)
        if symmetric and (stored == (middle - 1 if self._zero_storage == "exact" else middle)).all():
            self._warn_once(
                "label",
                f"{module.store.name} is symmetric, but its zero points are one off for the GPTQ version that it is "
                "labelled with. They were corrected.",
            )
            return torch.full_like(stored, middle)
        if self._zero_storage == "exact":
            return stored
        if self._zero_storage == "word minus ones" and bits != 3:
            ones = pack_fields(torch.ones(8 * words.itemsize // bits, dtype=torch.uint8), bits).view(words.dtype)
            return unpack_fields(words + ones, bits, module.out_features)
        if self._zero_storage == "field minus one" and (stored == largest).any():
            self._warn_once(
                "lost",
                f"{module.store.name} has zero points of 0, first in {module.name}. GPTQ v1 cannot store them, and its "
                "writer overwrote their neighbours, so some weights are wrong. Prefer a symmetric or gptq_v2 version.",
            )
        return (stored + 1) & largest

    def _warn_once(self, kind: str, message: str) -> None:
        """For each kind of problem, however many layers share it."""
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)
