"""Finds and reads the reports of quantized models."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nybble.app.hosting.library import LocalModel
from nybble.app.ui.stored import StoredFileError, read_record
from nybble.models.checkpoint.file_names import companion_name
from nybble.quant.pipeline.options import REPORT_FILE, REPORT_VERSION
from nybble.quant.pipeline.report import QuantizationReport


def with_reports(models: list[LocalModel]) -> list[LocalModel]:
    """From the newest."""
    reported = [model for model in models if os.path.isfile(_file_of(model))]  # noqa: PTH113
    return sorted(reported, key=lambda model: -_file_of(model).stat().st_mtime)


def report_of(model: LocalModel) -> QuantizationReport:
    return _read(_file_of(model), model.stored.digest)


def original_of(name: str, models: list[LocalModel]) -> str | None:
    """The model that this one's report says it was made from, if that is here."""
    with suppress(StoredFileError, StopIteration):
        base = report_of(next(model for model in models if model.name == name)).base
        return next(model.name for model in models if base in (model.entry.source, model.folder.name))
    return None


def _file_of(model: LocalModel) -> Path:
    path = model.folder
    return (
        path.with_name(companion_name(path.name, REPORT_FILE)) if model.stored.format == "gguf" else path / REPORT_FILE
    )


@lru_cache(maxsize=64)
def _read(path: Path, digest: str) -> QuantizationReport:
    return read_record(path, QuantizationReport, REPORT_VERSION, "report")
