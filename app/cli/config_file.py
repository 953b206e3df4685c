"""Finds the config file, and reads its TOML."""

import json
import os
from pathlib import Path
from typing import Any

from nybble.errors import OptionError

CONFIG_VARIABLE = "NYBBLE_CONFIG"


def default_path() -> Path:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (Path.home raises for a user with no home)
    return Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "nybble", "config.toml")


def read_config(given: str | None) -> tuple[Path, dict[str, Any]]:
    """`given` is the value of --config. A file that someone named must exist, and the default one need not."""
    import tomllib

    named = given if given is not None else os.environ.get(CONFIG_VARIABLE) or None
    path = default_path() if named is None else Path(os.path.expanduser(named))  # noqa: PTH111
    try:
        data = path.read_bytes()
    except OSError as error:
        if named is None and not os.path.lexists(path):
            return path, {}
        by = "" if named is None else f", which {CONFIG_VARIABLE if given is None else '--config'} names"
        raise OptionError(
            f"Cannot read the config file {path}{by}: {error.strerror}. Correct that, or start with --no-config."
        ) from None
    try:
        return path, tomllib.loads(data.decode(json.detect_encoding(data)))  # Windows saves a BOM, or UTF-16
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(
            f'{path} is not valid TOML: {error}. Its lines look like port = 8000 and host = "0.0.0.0", '
            "with text in straight quotes, and true and false in lower case."
        ) from None
