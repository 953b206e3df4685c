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
from nybble.models.checkpoint.source import Source, open_local
from nybble.models.checkpoint.store import open_weights
from nybble.models.checkpoint.unmerged import UnmergedAdapter
from nybble.quant.pipeline.options import REPORT_FILE
from nybble.quant.writers.shards import write_durably

# Other engines would take a safetensors file for a part of the weights.
SCALES_FILE, SCALES_VERSION = "folded_scales.npz", 1
RECIPE_FILE = "recipe.yaml"  # llm-compressor's
FOLDING_FILES = (SCALES_FILE, REPORT_FILE, RECIPE_FILE)  # all that tell of folded scales
FOLDING_METHODS = ("best", "awq", "w8a8")
FOLDING_MODIFIERS = re.compile(r"(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant)\w*Modifier")
NORM_WEIGHT = re.compile(r"(layers|h)\.\d+\.\w*(norm|ln_)\w*\.weight")
QUANTIZED_NAME = re.compile(r"awq|gptq|quant|smooth|nybble|w\da\d|(int|fp)[2-8]|\d[-_]?bit", re.IGNORECASE)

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
        if not self._folded_by or self._is_base(adapter.base_name):
            return {}
        if self._source.has(SCALES_FILE):
            return self._recorded
        if not any(re.search(r"\.\d+\.", module) for module in adapter.factors):  # only layers are scaled
            return {}
        raise CheckpointError(
            f"{self._folded_by} rescaled the weights of {self._source.name} and did not record how, so the adapter "
            f"{adapter.name} would give wrong answers on it. Serve the original model with --quantization int4, or "
            "quantize it with `nybble quantize`. If the adapter was trained on this very checkpoint, name that in "
            f"{BASE_KEY} of its {ADAPTER_CONFIG}."
        )

    @cached_property
    def _report(self) -> Mapping[str, object]:
        return self._source.read_json(REPORT_FILE) or {}

    @cached_property
    def _folded_by(self) -> str | None:
        """What may have folded scales into the checkpoint."""
        source, settings = self._source, self._checkpoint.quantization_config or {}
        if source.gguf_name:
            return None
        if source.has(SCALES_FILE):
            return "nybble"
        if "nybble_version" in self._report:
            method = self._report.get("method")
            return f"The method {method} of an earlier nybble" if method in FOLDING_METHODS else None
        if source.has(RECIPE_FILE) and (found := FOLDING_MODIFIERS.search(source.read_text(RECIPE_FILE))):
            return found[1]
        is_awq = method_of(settings) == "awq" and "round" not in lowercase(settings, "provider")
        return "AWQ" if is_awq or "awq" in lowercase(settings, "quant_algo") else None

    def _is_base(self, name: str | None) -> bool:
        """Whether the model of this name is the checkpoint as it is stored, and not its original."""
        if name is None:
            return False
        with suppress(CheckpointError):
            if base := open_local(name):
                return self._has_same_scales(base)
        # People also keep a quantized model in a folder that is called as its original is.
        last_part, original = PurePath(name).name, PurePath(str(self._report.get("base"))).name
        is_telling = last_part != original and bool(QUANTIZED_NAME.search(last_part))
        return name == self._source.name or (is_telling and last_part == Path(self._source.name).resolve().name)

    def _has_same_scales(self, other: Source) -> bool:
        theirs = {common_name(key): tensor for key, tensor in open_weights(other, None, []).items()}
        ours = {common_name(key): tensor for key, tensor in self._checkpoint.store.tensors.items()}
        norms = [*filter(NORM_WEIGHT.search, ours.keys() & theirs.keys())]
        if not all(_are_close(ours[key].read(), theirs[key].read()) for key in norms):
            return False
        if all(".post_" in key for key in norms) or self._is_original(other):
            # The scales may all lie between projections, so equal norms prove nothing.
            return Checkpoint(other).quantization_config == self._checkpoint.quantization_config
        return True

    def _is_original(self, other: Source) -> bool:
        return Path(other.name).resolve().name == self._report.get("base")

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
