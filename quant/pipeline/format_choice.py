"""Settles what the options leave open, so that the result loads in the engine of `--for`, or else in most engines.

No torch here: without a model's outline, this is the quick check of the options alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from nybble.errors import OptionError
from nybble.quant.pipeline.engines import CT, ENGINES, MXFP4_FAMILY, Engine, Role, Stored, Traits
from nybble.quant.pipeline.options import BIT_WIDTHS, FIXED_BITS, INTEGER_METHODS, PER_ROW, QuantizeOptions

GROUP_SIZES = (128, 64, 32)
KINDS = {"fp8": "fp8", "nf4": "codebook"}  # by method. The others give integers
# Changes that may make the options possible, from the least on.
REMEDIES: tuple[tuple[str, dict[str, Any]], ...] = (
    ("Leave --format out", {"format": None}),
    ("Give a folder as the output", {"out": "folder", "format": None, "gguf_type": None}),
    ("Leave --asym out", {"sym": None}),
    ("Leave --head-bits out", {"head_bits": None}),
    ("Leave --group-size out", {"group_size": None}),
    ("Use --group-size 32", {"group_size": 32}),
    ("Use --bits 4", {"bits": 4}),
    ("Use --bits 4 in place of --target-size", {"bits": 4, "target_size": None}),
    ("Use --bits 4, and leave --format out", {"bits": 4, "format": None}),
    ("Use --method int8", {"method": "int8"}),
    ("Use --method best", {"method": "best"}),
    ("Use --method best --bits 8", {"method": "best", "bits": 8}),
    ("Use --method fp8", {"method": "fp8"}),
)


class Module(NamedTuple):
    """What an engine loads as one. An MoE's experts are two: before and after the activation."""

    unit: str
    role: Role
    layer: int | None
    heights: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class Outline:
    """All of a model that the choice depends on."""

    traits: Traits
    modules: Sequence[Module]
    head: Module  # or the embedding that it is tied to
    may_keep_experts: bool = False  # unquantized, since transformers reads them in no other way

    @property
    def widths(self) -> list[int]:
        return sorted({module.width for module in self.modules})

    def divides(self, size: int) -> bool:
        return all(width % size == 0 for width in self.widths)


@dataclass(frozen=True)
class Defaults:
    """For what the options leave open."""

    format: str
    symmetric: bool = False  # below 8 bits
    rounds_to_fp8: bool = False  # activations, with --method fp8
    keeps_experts: bool = False  # unquantized

    @property
    def stacks_experts(self) -> bool:
        return self.keeps_experts or self.format == "mxfp4"

    def quantizes(self, module: Module) -> bool:
        is_experts = module.role == "experts"
        return is_experts if self.format == "mxfp4" else not (is_experts and self.keeps_experts)


class Grid(NamedTuple):
    bits: int
    group_size: int | None


# A model that has not been opened yet. Every size divides 0.
ANY = Outline(Traits(), [Module("", "projection", None, (0,), 0)], Module("", "head", None, (0,), 0))


def bits_of(options: QuantizeOptions) -> int:
    return options.bits or FIXED_BITS.get(options.method, 4)


def group_size_of(options: QuantizeOptions, outline: Outline) -> int | None:
    if options.group_size == PER_ROW or (options.group_size is None and FIXED_BITS.get(options.method) == 8):
        return None
    return options.group_size or fitting_group_size(options, outline)


def fitting_group_size(options: QuantizeOptions, outline: Outline) -> int | None:
    usual = GROUP_SIZES[1:] if options.method == "nf4" else GROUP_SIZES  # NF4's own is 64
    return next(filter(outline.divides, (*usual, 16)), None)


def head_group_size(width: int) -> int | None:
    return next((size for size in GROUP_SIZES if width % size == 0), None)


def is_symmetric(options: QuantizeOptions, defaults: Defaults, bits: int) -> bool:
    """Engines run 8-bit weights on symmetric grids, which lose next to nothing there."""
    if options.sym is not None:
        return options.sym
    return defaults.symmetric or bits == 8 or options.method not in INTEGER_METHODS


def stored(options: QuantizeOptions, defaults: Defaults, outline: Outline, module: Module, grid: Grid) -> Stored:
    kind, symmetric = KINDS.get(options.method, "integer"), is_symmetric(options, defaults, grid.bits)
    rounds_inputs = options.method == "w8a8" or defaults.rounds_to_fp8
    if module.role == "experts" and defaults.keeps_experts:
        return Stored(outline.traits, "unquantized experts", module.layer, (), 0, "dense", 8, None, True, False)
    return Stored(outline.traits, *module[1:], kind, *grid, symmetric, rounds_inputs)


def stored_head(options: QuantizeOptions, outline: Outline) -> list[Stored]:
    head = outline.head
    quantized = Stored(outline.traits, *head[1:], "integer", 8, head_group_size(head.width), True, False)
    return [quantized] if options.head_bits == 8 else []


def grids(options: QuantizeOptions, defaults: Defaults, outline: Outline) -> list[Grid]:
    """Those that --target-size may mix, from the smallest on."""
    engine = ENGINES[options.for_engine or "nybble"]
    possible = _all_grids(options, outline)
    return [grid for grid in possible if not _objection_to(grid, engine, options, defaults, outline)]


def choose_defaults(options: QuantizeOptions, outline: Outline) -> Defaults:
    """Raises if the engine of `--for` loads nothing that the options allow."""
    if options.format == "mxfp4" and not _suits_mxfp4(options):
        raise OptionError(
            "The mxfp4 format has 4 bits in groups of 32, rounded by --method best or rtn, and no zero points or "
            "quantized head. Leave the options out that say otherwise."
        )
    candidates = list(_candidates(options, outline))
    if not options.for_engine:
        if options.target_size:  # few engines load what suits a size best, and `--for` gives that up
            return candidates[0]
        return max(candidates, key=lambda defaults: len(_loading(options, defaults, outline)))
    engine = ENGINES[options.for_engine]
    objections = [_objection(engine, options, defaults, outline) for defaults in candidates]
    if None in objections:
        return candidates[objections.index(None)]
    *_, plainest = (defaults for defaults in candidates if defaults.format == candidates[0].format)
    raise OptionError(f"{_objection(engine, options, plainest, outline)}. {_nearest(options, outline)}")


def _is_possible(options: QuantizeOptions, outline: Outline, **changes: Any) -> bool:
    """Whether the engine of `--for` loads something that the changed options allow."""
    with suppress(OptionError):
        changed = replace(options, **changes)
        assert changed.for_engine
        engine, size = ENGINES[changed.for_engine], group_size_of(changed, outline)
        is_loaded = any(
            not _objection(engine, changed, defaults, outline) for defaults in _candidates(changed, outline)
        )
        return is_loaded and outline.divides(size or 1)
    return False


def defaults_of_first_release(options: QuantizeOptions) -> Defaults:
    """nybble 0.1 saved none with a run, and began it with these."""
    is_gptq = options.method in ("gptq", "autoround") or bits_of(options) < 4
    return Defaults(options.format or ("gptq" if is_gptq else _usual_format(options)))


def _usual_format(options: QuantizeOptions) -> str:
    """The method's own, at the bits at which vLLM loads it."""
    method, bits = options.method, bits_of(options)
    if method == "nf4":
        return "bitsandbytes"
    if method == "awq" and "awq" in able_formats(options, ANY):
        return "awq"
    suits_gptq = bits >= 4 and not options.target_size
    return "gptq" if method in ("gptq", "autoround") and suits_gptq else CT


def _suits_mxfp4(options: QuantizeOptions) -> bool:
    is_plain = not options.target_size and options.head_bits != 8 and options.sym is not False
    return is_plain and options.method in ("best", "rtn") and bits_of(options) == 4 and options.group_size in (None, 32)


def able_formats(options: QuantizeOptions, outline: Outline) -> list[str]:
    """Those that can hold the weights, whatever their shapes."""
    if options.method == "nf4":
        return ["bitsandbytes"]
    if options.method in ("fp8", "w8a8"):
        return [CT]
    is_uniform = not options.target_size and options.head_bits != 8
    is_plain_int8 = options.method == "int8" and options.sym is not False and options.group_size in (None, PER_ROW)
    others = {"awq": bits_of(options) == 4, "bitsandbytes": is_plain_int8}
    others["mxfp4"] = outline.traits.family == MXFP4_FAMILY and _suits_mxfp4(options)
    return [CT, "gptq", *(name for name, is_able in others.items() if is_able and is_uniform)]


def _candidates(options: QuantizeOptions, outline: Outline) -> Iterator[Defaults]:
    """The most accurate first."""
    if options.writes_gguf:
        formats = ["gguf"]
    elif options.format or not options.for_engine:
        formats = [options.format or _usual_format(options)]
    else:
        able = able_formats(options, outline)
        formats = [name for name in ENGINES[options.for_engine].formats if name in able] or able[:1]
    for name, rounds_to_fp8 in product(formats, (False, True) if options.method == "fp8" else (False,)):
        yield Defaults(name, False, rounds_to_fp8)
        yield Defaults(name, True, rounds_to_fp8)
    if options.for_engine == "transformers" and outline.may_keep_experts:
        yield from (Defaults(name, keeps_experts=True) for name in formats if name != "mxfp4")


def _all_grids(options: QuantizeOptions, outline: Outline) -> list[Grid]:
    usual = group_size_of(options, outline)
    if not options.target_size:
        return [Grid(bits_of(options), usual)]
    dividing: list[int | None] = [] if options.group_size else [size for size in GROUP_SIZES if outline.divides(size)]
    return [Grid(bits, size) for bits in BIT_WIDTHS for size in dividing or [usual]]


def _objection_to(
    grid: Grid, engine: Engine, options: QuantizeOptions, defaults: Defaults, outline: Outline
) -> str | None:
    weights = [stored(options, defaults, outline, module, grid) for module in outline.modules]
    return engine.objection(defaults.format, [*weights, *stored_head(options, outline)])


def _objection(engine: Engine, options: QuantizeOptions, defaults: Defaults, outline: Outline) -> str | None:
    """A target size needs a grid of 4 bits or fewer."""
    narrow = [grid for grid in _all_grids(options, outline) if grid.bits <= bits_of(options)]
    objections = [_objection_to(grid, engine, options, defaults, outline) for grid in narrow]
    return None if None in objections else objections[-1]


def _loading(options: QuantizeOptions, defaults: Defaults, outline: Outline) -> list[str]:
    return [name for name, engine in ENGINES.items() if not _objection(engine, options, defaults, outline)]


def _nearest(options: QuantizeOptions, outline: Outline) -> str:
    able = [name for name in ENGINES if _is_possible(options, outline, for_engine=name)]
    others, bits = f"--for {' or '.join(able)}", bits_of(options)
    for remedy, changes in REMEDIES:
        has_same_bits = FIXED_BITS.get(changes.get("method", ""), bits) == bits
        if has_same_bits and _is_possible(options, outline, **changes):
            return f"{remedy}, or use {others}." if able else f"{remedy}."
    return f"Use {others}." if able else "No engine loads these options together: change one."
