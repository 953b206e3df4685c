"""The plan for a GGUF file: a ggml type for each of its tensors."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from nybble.errors import CheckpointError, OptionError
from nybble.kernels.weights import QuantizedWeight
from nybble.models.checkpoint.gguf.checkpoint import ARCHITECTURES
from nybble.models.checkpoint.gguf.header import TensorInfo
from nybble.models.config import ModelConfig
from nybble.models.families import FAMILIES as NATIVE_FAMILIES
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.mapping import HEAD
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.formats.ggml import STORED
from nybble.quant.gguf.fidelity import what_is_lost
from nybble.quant.gguf.file import padded
from nybble.quant.gguf.layout import FileTensor, Layout
from nybble.quant.gguf.recipes import FILE_TYPES, UNROUNDED, Sizes, fitting, kind_of, recipe_types, table_type
from nybble.quant.gguf.settings import FAMILIES, settings_of
from nybble.quant.methods.catalog import METHODS
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.grid import GridSpec, full_grid
from nybble.quant.methods.tables import head_hessian, round_table
from nybble.quant.pipeline.gguf_header import GgufHeader
from nybble.quant.pipeline.options import DEFAULT_GGUF_TYPE, GGUF_FLOATS, GGUF_RECIPES, QuantizeOptions
from nybble.quant.pipeline.plan import QuantizePlan

# What --target-size chooses from: for rows that are a multiple of 256, and for the others.
LADDER = (
    *(("Q2_K", "IQ4_NL"), ("Q3_K", "IQ4_NL"), ("IQ4_XS", "IQ4_NL"), ("Q4_K", "Q4_1")),
    *(("Q5_K", "Q5_0"), ("Q6_K", "Q5_1"), ("Q8_0", "Q8_0")),
)
HEAD_LEAD = 2  # steps of the ladder by which the head is above the rest, as Q6_K is above Q4_K
SMALL_MATRIX_ALLOWANCE = 1.005  # of the recipe's size, for keeping in Q8_0 what no method calibrates
FileSpec = GgmlSpec | GridSpec
Types = dict[str, str]  # by the file's tensors


class GgufPlan(QuantizePlan[FileSpec]):
    """Each unit is a tensor of the file."""

    format = "gguf"

    def __init__(self, options: QuantizeOptions, model: LayerwiseModel, tokenizer: Tokenizer | None) -> None:
        super().__init__(options, model)
        # llama.cpp could not know of folded scales, so an adapter of the original model would give wrong answers.
        self.method = replace(self.method, equalizes=False)
        self.recipe = options.gguf_type or DEFAULT_GGUF_TYPE
        self.settings = settings_of(model.mapping.native, model.source.original_settings)
        self._layout = cache(lambda is_tied: Layout(model.mapping, ARCHITECTURES[self.settings.architecture], is_tied))
        self._refuse_what_the_file_would_lose()
        self.header = GgufHeader(model, self.settings, tokenizer)
        shapes = {name: shape for unit in self.units.values() for name, shape in unit.items()}
        self.units = {}
        self._tensor_of: dict[str, FileTensor] = {}
        if not options.rounds:
            self.method = METHODS["rtn"]  # which needs no text
            return
        for tensor in self.tensors:
            if tensor.modules[0] in shapes and not tensor.is_transposed:
                self.units[tensor.name] = {name: shapes[name] for name in tensor.modules}
                self._tensor_of[tensor.name] = tensor

    @property
    def tensors(self) -> list[FileTensor]:
        return self._layout(self.is_tied).tensors

    def default_specs(self) -> dict[str, FileSpec]:
        return self._unit_specs(self._types)

    def choices(self) -> list[dict[str, FileSpec]]:
        return [self._unit_specs(self._types_at(step)) for step in range(len(LADDER))]

    def noise(self, weight: Tensor, spec: FileSpec) -> Tensor:
        return spec.noise(weight) if isinstance(spec, GgmlSpec) else full_grid(weight, spec).scales[..., 0] ** 2 / 12

    @property
    def table_specs(self) -> dict[str, FileSpec]:
        tables = (tensor for tensor in self.tensors if tensor.role == "table")
        types = {tensor.modules[0]: self._types[tensor.name] for tensor in tables}
        return {name: GgmlSpec(type_name) for name, type_name in types.items() if type_name not in GGUF_FLOATS}

    def round_table(self, name: str, outputs: Callable[[], Stream[State]]) -> Iterator[QuantizedWeight]:
        is_head = name == (self.model.embedding if self.is_tied else HEAD)
        hessian = head_hessian(self.model, outputs()) if is_head and self.method.streams else None
        return round_table(self.model, name, self.table_specs[name], hessian)

    def describe(self, spec: FileSpec) -> dict[str, Any]:
        return {"type": _type_of(spec), "bits": spec.bits, "group_size": spec.group_size}

    def infos(self, specs: Mapping[str, FileSpec]) -> list[TensorInfo]:
        """Of `tensors`, without their offsets."""
        return [self.info(tensor, specs.get(tensor.name)) for tensor in self.tensors]

    def info(self, tensor: FileTensor, spec: FileSpec | None) -> TensorInfo:
        type_name = _type_of(spec) if spec and tensor.role == "projection" else self._types[tensor.name]
        return TensorInfo(tensor.name, STORED[type_name], tensor.shape, 0)

    def unit_bytes(self, unit: str, spec: FileSpec) -> int:
        return padded(self.info(self._tensor_of[unit], spec).num_bytes)

    def file_bytes(self, infos: Iterable[TensorInfo]) -> int:
        return self._header_bytes + sum(padded(info.num_bytes) for info in infos)

    def file_type(self, specs: Mapping[str, FileSpec]) -> int:
        """Of a mix that has no name, that of its commonest type."""
        if not self.options.target_size:
            return FILE_TYPES[self.recipe]
        counts: Counter[str] = Counter()
        for unit, spec in specs.items():
            counts[_type_of(spec)] += self._tensor_of[unit].num_weights
        return FILE_TYPES[counts.most_common(1)[0][0]]

    @cached_property
    def _types(self) -> Types:
        """It is first asked for once the weights have shown whether the head is tied."""
        if target_bytes := self.options.target_size:  # the tables go by the step at which the rest would fit
            steps = [self._types_at(step) for step in range(len(LADDER))]
            return next((types for types in reversed(steps) if self._size(types) <= target_bytes), steps[0])
        types = recipe_types(self.tensors, self.recipe, self.recipe in GGUF_RECIPES, Sizes.of(self.settings))
        finer = types if self.recipe in GGUF_FLOATS else types | self._small_matrices()
        return finer if self._size(finer) <= SMALL_MATRIX_ALLOWANCE * self._size(types) else types

    @cached_property
    def _header_bytes(self) -> int:
        return len(
            self.header.encode([TensorInfo(tensor.name, STORED["F32"], tensor.shape, 0) for tensor in self.tensors], 0)
        )

    def _types_at(self, step: int) -> Types:
        def rung(step: int, tensor: FileTensor) -> str:
            wide, narrow = LADDER[min(step, len(LADDER) - 1)]
            return fitting(narrow if tensor.shape[-1] % STORED[wide].block_size else wide, tensor.shape[-1])

        types = recipe_types(self.tensors, "Q8_0", False, Sizes.of(self.settings))
        for tensor in self.tensors:
            if tensor.role == "projection":
                types[tensor.name] = rung(step, tensor)
            elif tensor.role == "table":
                types[tensor.name] = table_type(
                    tensor, rung(step, tensor), rung(step + HEAD_LEAD, tensor), self.is_tied
                )
        return types

    def _small_matrices(self) -> Types:
        small = (tensor for tensor in self.tensors if tensor.role == "matrix" and kind_of(tensor) not in UNROUNDED)
        return {tensor.name: fitting("Q8_0", tensor.shape[-1]) for tensor in small}

    def _size(self, types: Types) -> int:
        return self.file_bytes(
            TensorInfo(tensor.name, STORED[types[tensor.name]], tensor.shape, 0) for tensor in self.tensors
        )

    def _unit_specs(self, types: Types) -> dict[str, FileSpec]:
        return {unit: _spec(tensor, types[unit]) for unit, tensor in self._tensor_of.items()}

    def _refuse_what_the_file_would_lose(self) -> None:
        try:
            lost = what_is_lost(self.model.mapping.native, self.settings, self.tensors)
        except CheckpointError as error:
            lost = f"cannot describe it ({str(error).partition('. ')[0]})"
        if lost:
            raise _refusal(
                self.model.source.files.name, f"llama.cpp's {self.settings.architecture} architecture {lost}"
            )


def check_family(config: ModelConfig, name: str) -> None:
    if config.family not in FAMILIES:
        known = ", ".join(sorted({family.removesuffix("_text") for family in FAMILIES}))
        raise _refusal(name, f"its family is {config.family}. nybble writes these: {known}")
    if config.wrapped and config.family in NATIVE_FAMILIES:
        raise _refusal(name, f"it is an unusual {config.family} model, and {config.wrapped.why}")


def _refusal(name: str, why: str) -> OptionError:
    return OptionError(f"{name} cannot be written as GGUF: {why}. Give a folder as the output, for another format.")


def _spec(tensor: FileTensor, type_name: str) -> FileSpec:
    """What the file has as floats, or in other blocks than the projection's rows, is first rounded to 8 bits."""
    if tensor.role == "matrix":
        type_name = fitting("Q8_0", tensor.shape[-1])
    if type_name == "F16":
        return GridSpec(8, math.gcd(tensor.shape[-1], 16), symmetric=True)
    return GgmlSpec(type_name, None if tensor.columns is None else tuple(tensor.columns.tolist()))


def _type_of(spec: FileSpec) -> str:
    return spec.name if isinstance(spec, GgmlSpec) else "F16"
