"""Divides the cache's memory among the cache groups and the recurrent states."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from nybble.engine.limits import window_blocks
from nybble.kernels.backend import CacheSpec


class Shares:
    """Everything follows from the number of blocks in the first cache group, the one that looks back furthest."""

    def __init__(
        self, specs: Sequence[CacheSpec], windows: Sequence[int | None], block_size: int, context: int, num_seqs: int,
        step_tokens: int,
    ) -> None:  # fmt: skip
        token_bytes = Counter[int | None]()
        for spec, window in zip(specs, windows, strict=True):
            token_bytes[window if window and window < context else None] += spec.bytes_per_token
        self.windows = sorted(token_bytes, key=lambda window: -(window or context)) or [None]
        # A model with only recurrent layers still counts its tokens in blocks.
        self.block_bytes = [block_size * max(token_bytes[window], 1) for window in self.windows]
        self.whole_context = -(-context // block_size)
        self._needed = [
            min(self.whole_context, window_blocks(each or context + 1, block_size)) for each in self.windows
        ]
        self.one_context, self._num_seqs, self._step_blocks = self._needed[0], num_seqs, -(-step_tokens // block_size)

    def blocks(self, first: int, is_lean: bool = False) -> list[int]:
        """A window's group gets half as many: with chats a few windows long, both then fill at about the same time.

        It never gets more than all seats could use twice over. `is_lean` leaves it only what one sequence needs.
        """
        usual = [0 if is_lean else min(first // 2, 2 * self._num_seqs * needed) for needed in self._needed]
        others = [
            min(first, max(needed + self._step_blocks, count))
            for needed, count in zip(self._needed, usual, strict=True)
        ]
        return [first, *others[1:]]

    def num_bytes(self, blocks: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(blocks, self.block_bytes, strict=True))

    def fit(self, num_bytes: int) -> list[int]:
        """One whole context comes first."""

        def most(is_lean: bool) -> int:
            counts = range(1, max(num_bytes // self.block_bytes[0], 0) + 1)
            return bisect_right(counts, num_bytes, key=lambda first: self.num_bytes(self.blocks(first, is_lean)))

        if (first := most(False)) >= self.one_context:
            return self.blocks(first)
        return self.blocks(min(most(True), self.one_context), is_lean=True)


def count_states(state_bytes: int, most_bytes: int, num_seqs: int, may_lower: bool) -> tuple[int, int]:
    """The sequences that may run at once, and the states. Those beyond one for each hold snapshots."""
    if not state_bytes:
        return num_seqs, 0
    affordable = most_bytes // state_bytes
    num_seqs = min(num_seqs, max(affordable // 2, 1)) if may_lower else num_seqs
    return num_seqs, max(min(4 * num_seqs + 16, affordable), num_seqs + 1)
