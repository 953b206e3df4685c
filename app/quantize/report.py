"""What quantizing cost, or how two checkpoints differ: as JSON, and as rows for people."""

from dataclasses import asdict, dataclass
from typing import Any

from nybble.app.quantize.job import REPORT_VERSION
from nybble.app.quantize.subject import Size
from nybble.engine.sizing import format_bytes
from nybble.quant.divergence import Divergence, Estimate
from nybble.quant.layerwise.comparison import LayerError

LAYER_HEADERS = ("Layer", "Own error", "Accumulated")


@dataclass(frozen=True, kw_only=True)
class Report:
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
        return LAYER_HEADERS, [(str(each.layer), f"{each.own:.2%}", f"{each.accumulated:.2%}") for each in self.layers]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Report):
    engine: dict[str, Any]  # the options that the model ran with

    def rows(self) -> list[tuple[str, str]]:
        return [
            *super().rows(),
            ("Run with", ", ".join(f"{key} {value}" for key, value in self.engine.items() if value)),
        ]


@dataclass(frozen=True, kw_only=True)
class Quantization(Report):
    nybble_version: str
    method: str
    format: str
    recipe: dict[str, Any]  # as it was given
    grids: dict[str, dict[str, Any]]  # by stage, and for the head
    calibration: dict[str, Any] | None
    fallbacks: dict[str, str]  # by stage

    def rows(self) -> list[tuple[str, str]]:
        made = [("Method", f"{self.method}, in the {self.format} format"), ("Weights", self._weights())]
        if self.calibration:
            made.append(
                ("Calibration", "{num_tokens:,} tokens in {num_windows} windows of {text}".format(**self.calibration))
            )
        return [*made, *super().rows()]

    def layer_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        headers, rows = super().layer_table()
        if not self.recipe["target_bytes"]:
            return headers, rows
        bits = (
            " ".join(_brief(grid) for name, grid in self.grids.items() if f".layers.{row[0]}." in name) for row in rows
        )
        return (*headers, "Bits/group: qkv, o, gate and up, down"), [
            (*row, each) for row, each in zip(rows, bits, strict=True)
        ]

    def _weights(self) -> str:
        grids = [grid for name, grid in self.grids.items() if ".layers." in name]
        head = "; the head in 8 bits" if len(grids) < len(self.grids) else ""
        if any(grid != grids[0] for grid in grids):
            return f"a mixture of {' and '.join(map(str, sorted({grid['bits'] for grid in grids})))} bits{head}"
        groups = f"groups of {grids[0]['group_size']}" if grids[0]["group_size"] else "one scale per row"
        return f"{grids[0]['bits']} bits, {groups}, {'symmetric' if grids[0]['symmetric'] else 'asymmetric'}{head}"


def _brief(grid: dict[str, Any]) -> str:
    return f"{grid['bits']}/{grid['group_size'] or 'row'}"


def _spell(estimate: Estimate, form: str) -> str:
    error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:{form.replace('3g', '2g')}}"
    return f"{estimate.mean:{form}}{error}"
