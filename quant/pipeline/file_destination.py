"""A destination that is one file. What goes with it lies beside it, under names that start as its own does."""

import logging
import os
import shlex
from pathlib import Path

from nybble.errors import OptionError
from nybble.models.checkpoint.file_names import companion_name, gguf_parts
from nybble.quant.gguf.generation import MODELFILE
from nybble.quant.pipeline.options import GGUF_COMPANIONS
from nybble.quant.pipeline.workspace import Destination

log = logging.getLogger(__name__)

WORKING_NAME = "model.gguf"  # in the workspace


class FileDestination(Destination):
    def _check_place(self) -> None:
        name = self.path.name
        if gguf_parts(name) != [name]:
            raise OptionError(f"{name} is named as a part of a split model, and nybble writes one file. Rename it.")
        if not name.isprintable() or '"' in name:
            raise OptionError(f"A Modelfile cannot name {name!r}. Leave quotes and control characters out.")
        places = map(self._place_of, (WORKING_NAME, *GGUF_COMPANIONS))
        if taken := [place.name for place in places if os.path.lexists(place)]:
            raise OptionError(
                f"nybble overwrites nothing that already exists, and {self.path.parent} has {', '.join(taken)}. "
                "Move that away, or give the output another name."
            )

    def _move_in(self, output: Path) -> None:
        files = sorted(output.iterdir(), key=lambda file: file.name != WORKING_NAME)
        places = [self._place_of(file.name) for file in files]
        if taken := next(filter(os.path.lexists, places), None):
            raise OptionError(
                f"The finished model is in {output}, and {taken} has appeared meanwhile. Move that, and run the same "
                "command again: it continues."
            )
        for file, place in zip(files, places, strict=True):
            file.rename(place)
        log.info("Beside %s: %s.", self.path.name, ", ".join(place.name for place in places[1:]))
        modelfile = places[files.index(output / MODELFILE)]
        log.info("For Ollama: ollama create NAME -f %s", shlex.quote(str(modelfile)))

    def _place_of(self, file_name: str) -> Path:
        """`ollama create` finds a Modelfile by its plain name, so the folder's first one has that."""
        if file_name == WORKING_NAME:
            return self.path
        is_plain = file_name == MODELFILE and not os.path.lexists(self.path.with_name(MODELFILE))
        return self.path.with_name(file_name if is_plain else companion_name(self.path.name, file_name))
