"""The report, as Markdown and as JSON. It is written again after each section, so a crash loses little."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nybble.errors import EngineError, OptionError

Row = dict[str, Any]  # one that has a "fault" failed


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]

    def markdown(self) -> str:
        headers = [key.replace("_per_", "/").replace("_", " ") for key in self.rows[0]]
        lines = [headers, ["---"] * len(headers), *([_cell(value) for value in row.values()] for row in self.rows)]
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(sections: Iterable[Section], folder: Path) -> None:
    """Raises at the end if any row failed."""
    done: list[Section] = []
    for section in sections:
        print(section.markdown(), flush=True)
        done.append(section)
        _write(done, folder)
    if faults := [(section.title, row) for section in done for row in section.rows if row.get("fault")]:
        title, row = faults[0]
        first = f"{next(iter(row.values()))} {row['fault']}"
        raise EngineError(f"{len(faults)} of the checks failed. The first, under '{title}': {first}. See {folder}.")
    print(f"Nothing failed. The report is in {folder}.")


def _write(sections: list[Section], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").write_text("\n".join(["# nybble on a GPU\n", *(each.markdown() for each in sections)]))
        (folder / "report.json").write_text(json.dumps({"sections": [*map(asdict, sections)]}, indent=1))
    except OSError as error:
        raise OptionError(f"Cannot write the report to {folder}: {error.strerror}. Choose another --out.") from None


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "/")
