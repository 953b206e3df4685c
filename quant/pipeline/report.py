"""What quantizing cost, or how two checkpoints differ: as JSON, and as rows for people.

No torch here: the web UI reads reports into these types.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from nybble.display import format_bytes
from nybble.quant.pipeline.engines import ENGINES, titles
from nybble.quant.pipeline.options import REPORT_FILE, REPORT_VERSION

LAYER_HEADERS = ("Layer", "Own error", "Accumulated")
ONLY_NYBBLE = "Only nybble loads this checkpoint."


@dataclass(frozen=True)
class Size:
    num_bytes: int  # of the weights files; with online quantization, of the weights that it makes
    bits_per_weight: float  # in the layers, with their scales and zero points
    bits_per_weight_with_head: float


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None  # between windows, because the tokens of one are not independent; None for one window


@dataclass(frozen=True)
class Divergence:
    num_windows: int
    num_tokens: int
    kl: Estimate  # KL(base || model) in nats per token
    top1_agreement: Estimate
    perplexity: Estimate
    base_perplexity: Estimate


@dataclass(frozen=True)
class LayerError:
    """Each is the length of a token's error over the length of its true value, averaged over tokens."""

    layer: int
    own: float  # of what the layer adds to the hidden state, given the base's input
    accumulated: float  # of the hidden state after it


@dataclass(frozen=True)
class ExpertTokens:
    num_tokens: list[int]  # of the calibration text, that each expert of an MoE saw
    fewest_tokens: int  # one that saw fewer was rounded by RTN


@dataclass(frozen=True, kw_only=True)
class AccuracyReport:
    model: str
    base: str
    size: Size
    base_size: Size
    text: str  # what was measured on
    divergence: Divergence
    layers: list[LayerError]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **asdict(self)}

    def rows(self) -> list[tuple[str, str]]:
        size, base, divergence = self.size, self.base_size, self.divergence
        return [
            ("Size", f"{format_bytes(size.num_bytes)}, from {format_bytes(base.num_bytes)}"),
            (
                "Bits per weight",
                f"{size.bits_per_weight:.2f}; {size.bits_per_weight_with_head:.2f} with embedding and head",
            ),
            ("KL divergence", _spell(divergence.kl, ".3g")),
            ("Top-1 agreement", _spell(divergence.top1_agreement, ".1%")),
            ("Perplexity", f"{_spell(divergence.perplexity, '.2f')}, from {_spell(divergence.base_perplexity, '.2f')}"),
            ("Measured on", f"{divergence.num_tokens:,} tokens in {divergence.num_windows} windows of {self.text}"),
        ]

    def layer_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        rows = [(str(error.layer), f"{error.own:.2%}", f"{error.accumulated:.2%}") for error in self.layers]
        return LAYER_HEADERS, [*rows]


@dataclass(frozen=True, kw_only=True)
class EvaluationReport(AccuracyReport):
    engine: dict[str, Any]  # the options that the model ran with

    def rows(self) -> list[tuple[str, str]]:
        return [
            *super().rows(),
            ("Run with", ", ".join(f"{key} {value}" for key, value in self.engine.items() if value)),
        ]


@dataclass(frozen=True, kw_only=True)
class QuantizationReport(AccuracyReport):
    nybble_version: str
    method: str
    format: str
    recipe: dict[str, Any]  # as it was given
    grids: dict[str, dict[str, Any]]  # by linear group or MoE, and for the head
    calibration: dict[str, Any] | None
    fallbacks: dict[str, str]  # by linear group or expert
    experts: dict[str, ExpertTokens] = field(default_factory=dict)  # by MoE, where the method calibrates
    engines: dict[str, str | None] = field(default_factory=dict)  # why each does not load the result, or None
    source_loss: str | None = None  # what a source that is quantized had lost already

    def rows(self) -> list[tuple[str, str]]:
        made = [("Method", f"{self.method}, in the {self.format} format"), ("Weights", self._weights())]
        if self.engines:
            made.append(("Loads in", titles(name for name, objection in self.engines.items() if not objection)))
        if self.calibration:
            made.append(
                ("Calibration", "{num_tokens:,} tokens in {num_windows} windows of {text}".format(**self.calibration))
            )
        if self.experts:
            rounded = _count_rounded(self.experts.values())
            calibrated = sum(len(moe.num_tokens) for moe in self.experts.values()) - rounded
            made.append(("Experts", f"{calibrated:,} calibrated, {rounded:,} rounded by RTN for too few tokens"))
        return [*made, *super().rows()]

    def layer_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        headers, rows = super().layer_table()
        layers = [error.layer for error in self.layers]
        columns = {}
        if self.experts:
            counts = (_count_rounded(_in_layer(self.experts, layer).values()) for layer in layers)
            columns["Experts rounded by RTN"] = [str(count) for count in counts]
        if self.format == "gguf" and self.grids:
            columns["Types"] = [_types_in_layer(_in_layer(self.grids, layer)) for layer in layers]
        elif self.recipe["target_bytes"]:
            by_layer = [_in_layer(self.grids, layer) for layer in layers]
            if all(len(grids) == 4 and next(iter(grids)).endswith("qkv_proj") for grids in by_layer):
                cells = [" ".join(map(_brief, grids.values())) for grids in by_layer]
                columns["Bits/group: qkv, o, gate and up, down"] = cells
            else:
                columns["Bits/group"] = [
                    ", ".join(f"{name.rpartition('.')[2]} {_brief(grid)}" for name, grid in grids.items())
                    for grids in by_layer
                ]
        return (*headers, *columns), [(*row, *more) for row, *more in zip(rows, *columns.values(), strict=True)]

    def _weights(self) -> str:
        if self.format == "gguf":
            counts = Counter(grid["type"] for grid in self.grids.values()).most_common()
            tensors = ", ".join(f"{count} {name}" for name, count in counts)
            return ": ".join(filter(None, (self.recipe["gguf_type"] or "A mix", tensors)))
        grids = [grid for name, grid in self.grids.items() if _layer_of(name) is not None]
        head = "; the head in 8 bits" if len(grids) < len(self.grids) else ""
        if any(grid != grids[0] for grid in grids):
            widths = sorted({grid["bits"] for grid in grids})
            return f"a mix of {' and '.join(map(str, widths))} bits{head}"
        if grids[0].get("type") == "trellis":
            return f"{grids[0]['bits']} bits, trellis-coded{head}"
        groups = f"groups of {grids[0]['group_size']}" if grids[0]["group_size"] else "one scale per row"
        return f"{grids[0]['bits']} bits, {groups}, {'symmetric' if grids[0]['symmetric'] else 'asymmetric'}{head}"


def engine_notes(objections: Mapping[str, str | None], format_name: str) -> list[str]:
    """On the engines that load other files of the same kind, a folder or GGUF, and not this one."""
    is_gguf = format_name == "gguf"
    alike = [name for name, engine in ENGINES.items() if name != "nybble" and ("gguf" in engine.formats) == is_gguf]
    if not any(format_name in ENGINES[name].formats for name in alike):
        return [ONLY_NYBBLE]
    labels = {ENGINES[name].label: objections[name] for name in alike}
    notes = [f"Not for {label}, which{why.removeprefix(label)}." for label, why in labels.items() if why]
    return [" ".join([ONLY_NYBBLE, *notes])] if len(notes) == len(alike) else notes


def fallback_notes(fallbacks: Mapping[str, str], experts: Mapping[str, ExpertTokens]) -> list[str]:
    """One for each linear group. Experts are only counted, since there may be thousands."""
    of_experts = {name for name in fallbacks if name.startswith(tuple(experts))}
    notes = [f"{name}: {note}." for name, note in fallbacks.items() if name not in of_experts]
    if rounded := _count_rounded(experts.values()):
        needed = max(moe.fewest_tokens for moe in experts.values())
        notes.append(
            f"Experts that saw fewer than {needed} calibration tokens fell back to RTN: {rounded:,}, listed "
            f"in {REPORT_FILE}. More --samples, or more varied text, reaches more of them."
        )
    if damped := len(of_experts) - rounded:
        notes.append(
            f"Projections of other experts whose singular Hessian meant more damping or RTN: {damped:,}, listed "
            f"in {REPORT_FILE}."
        )
    return notes


def _count_rounded(moes: Iterable[ExpertTokens]) -> int:
    return sum(count < moe.fewest_tokens for moe in moes for count in moe.num_tokens)


def _layer_of(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


def _in_layer(named: Mapping[str, Any], layer: int) -> dict[str, Any]:
    return {name: value for name, value in named.items() if _layer_of(name) == layer}


def _types_in_layer(grids: Mapping[str, dict[str, Any]]) -> str:
    """Of a GGUF file: the commonest, and the tensors that have another."""
    [(usual, _)] = Counter(grid["type"] for grid in grids.values()).most_common(1)
    others = (f"{name.split('.')[-2]} {grid['type']}" for name, grid in grids.items() if grid["type"] != usual)
    return ", ".join([usual, *others])


def _brief(grid: dict[str, Any]) -> str:
    return f"{grid['bits']}/{grid['group_size'] or grid.get('type', 'row')}"


def _spell(estimate: Estimate, form: str) -> str:
    error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:{form.replace('3g', '2g')}}"
    return f"{estimate.mean:{form}}{error}"
