"""Which mmproj file in a folder or a repository belongs to a GGUF model. Only the names are read."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from nybble.display import format_names
from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf_choice import (
    HIDDEN,
    QUANTIZATION,
    gguf_models,
    is_gguf_name,
    quantization_of,
    stem_of,
)

BEST_TYPES = ("F16", "BF16", "F32", "Q8_0")  # the tower is decoded as it loads, so a smaller file saves no memory
NO_PART_OF_A_NAME = re.compile(r"mmproj|model|ggml|[^a-z0-9]")


def choose_mmproj(model: str, file_names: Collection[str], is_one_model: bool = False) -> str | None:
    """A folder may hold unrelated models, and another's tower may well have the right sizes, so the names must agree.

    One whose name tells no model is taken if there is only one model. A repository `is_one_model`.
    """
    found = [name for name in file_names if is_gguf_name(name) and not HIDDEN.search(name)]
    found = sorted(name for name in found if "mmproj" in PurePosixPath(name).name.lower())
    own = _model_name(model)
    named = [name for name in found if _model_name(name) == own]
    nameless = [name for name in found if not _model_name(name)]
    is_alone = is_one_model or {*map(_model_name, gguf_models(file_names))} <= {own}
    shortened = [name for name in found if own.startswith(_model_name(name))]  # a variant of the model that it names
    fitting = named or (shortened if is_alone else []) or (found if is_one_model else [])
    if len({*map(_model_name, fitting)}) > 1 or (not fitting and (nameless or (found and is_alone))):
        raise CheckpointError(
            f"It is not clear that an mmproj file beside it is its own: {format_names(found)}. Name one with --mmproj."
        )
    return min(fitting, key=_rank, default=None)


def _model_name(file_name: str) -> str:
    return NO_PART_OF_A_NAME.sub("", QUANTIZATION.sub("", PurePosixPath(stem_of(file_name)).name).lower())


def _rank(file_name: str) -> int:
    kind = quantization_of(file_name)
    return BEST_TYPES.index(kind) if kind in BEST_TYPES else len(BEST_TYPES)
