"""Which tokens of a text were also in a model's calibration text. The model's folder keeps only hashes of that."""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nybble.errors import CheckpointError
from nybble.models.checkpoint.source import Source
from nybble.quant.writers.shards import write_json

SEEN_FILE, SEEN_VERSION = "calibration_hashes.json", 1
RUN_TOKENS = 16  # so long a run seldom recurs by chance, and is found however a text is cut into windows


@dataclass(frozen=True)
class SeenText:
    hashes: frozenset[str] = frozenset()  # of runs of tokens that cover every window
    lengths: frozenset[int] = frozenset()  # of those runs: a short window is one run

    @classmethod
    def of(cls, windows: Iterable[Sequence[int]]) -> "SeenText":
        runs = []
        for window in windows:
            last = max(len(window) - RUN_TOKENS, 0)
            # The first token may be a start token, which another cut of the text does not have there.
            runs += [window[start : start + RUN_TOKENS] for start in (0, 1, *range(RUN_TOKENS, last, RUN_TOKENS), last)]
        runs = [run for run in runs if len(run) > 1]
        return cls(frozenset(map(_hash, runs)), frozenset(map(len, runs)))

    @classmethod
    def read(cls, source: Source) -> "SeenText | None":
        source, file_name = source.companion(SEEN_FILE)
        if (stored := source.read_json(file_name)) is None:
            return None
        try:
            if stored["version"] == SEEN_VERSION:
                return cls(frozenset(stored["hashes"].split()), frozenset(map(int, stored["lengths"])))
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise CheckpointError(f"{file_name} of {source.name} is damaged, or of a newer nybble. Restore it, or upgrade.")

    def write(self, folder: Path) -> None:
        content = {"version": SEEN_VERSION, "lengths": sorted(self.lengths), "hashes": " ".join(sorted(self.hashes))}
        write_json(folder / SEEN_FILE, content)

    def __or__(self, other: "SeenText") -> "SeenText":
        return SeenText(self.hashes | other.hashes, self.lengths | other.lengths)

    def has_news(self, window: Sequence[int]) -> bool:
        """The first token is never predicted."""
        return any(self.unseen(window)[1:])

    def unseen(self, token_ids: Sequence[int]) -> list[bool]:
        """For each token."""
        marks = [True] * len(token_ids)
        if not self.hashes:
            return marks
        for start in range(len(token_ids)):
            # A short run starts a sample or follows a longer one. Elsewhere it would match by chance.
            may_be_short = start == 0 or (marks[start] and not marks[start - 1])
            for length in self.lengths if may_be_short else [RUN_TOKENS]:
                run = token_ids[start : start + length]
                if _hash(run) in self.hashes:
                    marks[start : start + len(run)] = [False] * len(run)
        return marks


def tokens_digest(windows: Sequence[list[int]]) -> str:
    return hashlib.sha256(json.dumps(windows).encode()).hexdigest()


def _hash(run: Sequence[int]) -> str:
    return hashlib.blake2b(struct.pack(f"<{len(run)}I", *run), digest_size=5).hexdigest()
