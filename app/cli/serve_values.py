"""Checks and completes the values of `serve`'s flags. The checks are callbacks, so `doctor` gets them by parsing."""

import os
from collections.abc import Callable
from pathlib import Path

import typer

from nybble.errors import OptionError


def check_key(key: str | None) -> str | None:
    if key is not None and not key.strip():
        raise OptionError("--api-key is empty, which would leave the server open. Give a key, or leave the option out.")
    return key and key.strip()  # no header could carry the spaces around it


def seconds_from(least: float) -> Callable[[typer.CallbackParam, float | None], float | None]:
    def check(parameter: typer.CallbackParam, value: float | None) -> float | None:
        if value is not None and not value >= least:
            raise OptionError(f"{parameter.opts[0]} must be at least {least} seconds, not {value:g}.")
        return value

    return check


def check_hosts(values: list[str] | None) -> list[str]:
    for name in (names := _listed(values)):
        if name != "*" and set(name) & set(':/*["'):
            raise OptionError(
                f"--allowed-hosts takes names with no scheme, port or pattern, such as box.lan, not {name!r}."
            )
    return names


def check_origins(values: list[str] | None) -> list[str]:
    for origin in (origins := [each.removesuffix("/") for each in _listed(values)]):
        scheme, _, host = origin.partition("://")
        if origin != "*" and (not host or not scheme[:1].isalpha() or set(host) & set("/*")):
            raise OptionError(
                f"--allowed-origins takes a scheme and a host, such as http://localhost:3000, not {origin!r}."
            )
    return origins


def check_models_folder(given: Path | None) -> Path | None:
    if (folder := models_folder(given)).exists() and not folder.is_dir():
        raise OptionError(f"--models-dir must be a folder, and {folder} is a file.")
    return given


def models_folder(given: Path | str | None) -> Path:
    from platformdirs import user_data_path

    return Path(given or user_data_path("nybble") / "models").expanduser().absolute()


def source_of(model: str, folder: Path) -> str:
    """A name may also be that of a model in the models folder."""
    is_stored = not os.path.isdir(model) and os.path.isfile(folder / model / "config.json")  # noqa: PTH112, PTH113
    return str(folder / model) if is_stored else model


def _listed(values: list[str] | None) -> list[str]:
    return [each.lower() for value in values or () for each in value.replace(",", " ").split()]
