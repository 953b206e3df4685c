"""AWQ, SmoothQuant and `best` store diag(rows) W diag(columns), and scale W's neighbours to match.

An adapter that was trained on W needs the same scales. `nybble quantize` records them, and other tools do not.
"""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from zipfile import BadZipFile

import numpy
import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter import common_name
from nybble.models.checkpoint.adapter_source import BASE_KEY, AdaptedSource
from nybble.models.checkpoint.checkpoint import Checkpoint, lowercase, method_of
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG
from nybble.models.checkpoint.source import open_local
from nybble.models.checkpoint.store import open_weights
from nybble.models.checkpoint.unmerged import UnmergedAdapter
from nybble.quant.pipeline.options import REPORT_FILE
from nybble.quant.writers.shards import write_durably

# Other engines would take a safetensors file for a part of the weights.
SCALES_FILE, SCALES_VERSION = "folded_scales.npz", 1
FOLDING_METHODS = ("best", "awq", "w8a8")
FOLDING_MODIFIERS = re.compile(r"(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant)\w*Modifier")  # llm-compressor's
NORM_WEIGHT = re.compile(r"(layers|h)\.\d+\.\w*(norm|ln_)\w*\.weight")

Scales = Mapping[str, Tensor]  # MODULE.rows and MODULE.columns


def write_scales(scales: Scales, folder: Path) -> None:
    content = io.BytesIO()
    arrays: dict = {name: values.numpy() for name, values in sorted(scales.items())}
    numpy.savez(content, version=SCALES_VERSION, **arrays)
    write_durably(folder / SCALES_FILE, [content.getvalue()])


class FoldedScales:
    def __init__(self, checkpoint: Checkpoint) -> None:
        source = checkpoint.source
        self._checkpoint, self._source = checkpoint, source.base if isinstance(source, AdaptedSource) else source

    def for_adapter(self, adapter: UnmergedAdapter) -> Scales:
        """By `common_name`. There are none for one that was trained on the checkpoint as it is stored."""
        if not self._folder or self._is_base(adapter.base_name):
            return {}
        if self._source.has(SCALES_FILE):
            return self._recorded
        if not any(re.search(r"\.\d+\.", module) for module in adapter.factors):  # only layers are scaled
            return {}
        raise CheckpointError(
            f"{self._folder} rescaled the weights of {self._source.name} and did not record how, so the adapter "
            f"{adapter.name} would give wrong answers on it. Serve the original model with --quantization int4, or "
            "quantize it with `nybble quantize`. If the adapter was trained on this very checkpoint, name that in "
            f"{BASE_KEY} of its {ADAPTER_CONFIG}."
        )

    @cached_property
    def _report(self) -> Mapping[str, object]:
        return self._source.read_json(REPORT_FILE) or {}

    @cached_property
    def _folder(self) -> str | None:
        """What may have folded scales into the checkpoint."""
        source, settings = self._source, self._checkpoint.quantization_config or {}
        if source.has(SCALES_FILE):
            return "nybble"
        if "nybble_version" in self._report:
            method = self._report.get("method")
            return f"The method {method} of an earlier nybble" if method in FOLDING_METHODS else None
        if source.has("recipe.yaml") and (found := FOLDING_MODIFIERS.search(source.read_text("recipe.yaml"))):
            return found[1]
        is_awq = method_of(settings) == "awq" and "round" not in lowercase(settings, "provider")
        return "AWQ" if is_awq or "awq" in lowercase(settings, "quant_algo") else None

    def _is_base(self, name: str | None) -> bool:
        """Going by the norm weights where that model is at hand, and otherwise by its name."""
        if name is None:
            return False
        with suppress(CheckpointError):
            if base := open_local(name):
                theirs = {common_name(key): tensor for key, tensor in open_weights(base, None, []).items()}
                ours = {common_name(key): tensor for key, tensor in self._checkpoint.store.tensors.items()}
                if norms := [*filter(NORM_WEIGHT.search, ours.keys() & theirs.keys())]:
                    return all(_are_close(ours[key].read(), theirs[key].read()) for key in norms)
        own, original = self._source.name, str(self._report.get("base"))
        return name == own or PurePath(original).name != PurePath(name).name == Path(own).resolve().name

    @cached_property
    def _recorded(self) -> Scales:
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):
            stored = dict(numpy.load(self._source.path(SCALES_FILE)))
            if stored.pop("version") == SCALES_VERSION:
                return {common_name(name): torch.from_numpy(values) for name, values in stored.items()}
        raise CheckpointError(
            f"{SCALES_FILE} of {self._source.name} is damaged, or of a newer nybble. Restore it, or upgrade."
        )


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    """One may be the other in 16 bits."""
    return ours.shape == theirs.shape and torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=1e-6)
