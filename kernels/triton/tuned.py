"""The tiles that `nybble bench kernels --tune` measured. They hold for one card, Triton and type of activations."""

import json
import os
import re
import warnings
from pathlib import Path

import torch
import triton

from nybble.errors import OptionError
from nybble.kernels.triton.card import Card
from nybble.kernels.triton.packing import Layout
from nybble.kernels.triton.tiles import LinearTile, regime_of

FORMAT_VERSION = 1


def tile_key(layout: Layout, num_tokens: int, input_bytes: int) -> str:
    group = "row" if layout.scale_per_row else layout.group
    weight = f"{layout.kind} {layout.bits}-bit{' W8A8' * layout.eight_bit_inputs}, group {group}"
    return f"{weight}, {layout.num_rows} x {layout.width}, {regime_of(num_tokens)} tokens of {input_bytes} bytes"


def tiles_path(card: Card, dtype: torch.dtype) -> Path:
    name = re.sub(r"[^\w.]+", "-", f"{card.name} triton {triton.__version__} {str(dtype).removeprefix('torch.')}")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nybble", "tiles", f"{name}.json")


def read_tiles(path: Path) -> dict[str, LinearTile]:
    try:
        stored = json.loads(path.read_text())
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"it has version {stored['version']}, and this nybble reads {FORMAT_VERSION}")
        return {key: _checked(LinearTile(**tile)) for key, tile in stored["tiles"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(f"The tuned tiles in {path} are not used: {error}. Delete the file, or tune again.", stacklevel=2)
        return {}


def write_tiles(path: Path, tiles: dict[str, LinearTile]) -> None:
    stored = {"version": FORMAT_VERSION, "tiles": {key: tile._asdict() for key, tile in sorted(tiles.items())}}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(stored, indent=1))
        partial.replace(path)
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}. XDG_CACHE_HOME chooses another place.") from None


def _checked(tile: LinearTile) -> LinearTile:
    if not all(type(size) is int and size > 0 for size in tile[:5]) or any(size.bit_count() > 1 for size in tile[:3]):
        raise ValueError(f"no kernel takes {tile}")
    return tile
