"""The recurrent layers' states. A step overwrites one in place, so one that is shared or kept is copied first.

A snapshot is the state after a whole number of blocks, kept under the last one's key. A prefix hit can end only at one.
After a draft, a state can go on from any of the drafted tokens, so it is also the snapshot of a block that ends there.
"""

from nybble.engine.block_pool import NULL_BLOCK, BlockPool
from nybble.engine.limits import Limits
from nybble.engine.plan import Move
from nybble.engine.request import Sequence
from nybble.engine.swap_space import SwapSpace

# The end of a chat's prompt opens the answer, and the next turn's prompt often has other tokens there.
OPENING_TOKENS = 8
MIN_TOKENS_APART = 16  # for the snapshots of an answer, each of which costs a copy


class States:
    def __init__(self, limits: Limits, moves: list[Move]) -> None:
        self.pool = BlockPool(limits.num_states)
        self._moves = moves
        self._group = len(limits.groups)
        self.host = SwapSpace(limits.num_host_states, self._group, moves)
        self._block_size = limits.block_size
        self.interval = -(-MIN_TOKENS_APART // limits.block_size) * limits.block_size

    def stops(self, sequence: Sequence) -> list[int]:
        """Where a later prompt is likely to part from this one. A chunk ends at each, so that it gets a snapshot."""
        last = sequence.request.num_prompt_tokens - 1
        size = self._block_size
        return [sequence.num_shared, last // size * size, (last - OPENING_TOKENS) // size * size]

    def prepare(self, sequence: Sequence, key: bytes | None) -> None:
        """Before a chunk: makes its state its own. `key` is that of the block that it has just filled, if it has."""
        pool, state = self.pool, sequence.state
        if key and not pool.find(key):
            if sequence.num_computed in self.stops(sequence):
                pool.publish(state, key)
            elif not sequence.num_computed % self.interval:
                self.take_passing_snapshot(sequence, key)
        if not state or pool.ref_counts[state] > 1 or pool.is_published(state):
            sequence.state = pool.allocate()
            if state:
                self._moves.append(Move("copy", state, sequence.state, self._group))
                pool.release(state)

    def take_passing_snapshot(self, sequence: Sequence, key: bytes) -> None:
        """Of an answer. It replaces the one before."""
        pool = self.pool
        if older := sequence.passing_snapshot and pool.find(sequence.passing_snapshot):
            pool.hold(older)
            pool.release(older, keep_cached=False)
        pool.publish(sequence.state, key)
        sequence.passing_snapshot = key

    def swap_in(self, sequence: Sequence, key: bytes) -> None:
        self.free(sequence)
        sequence.state = self.host.restore(key, self.pool)

    def share(self, sequence: Sequence, state: int) -> None:
        self.pool.hold(state)
        self.free(sequence)
        sequence.state = state

    def free(self, sequence: Sequence) -> None:
        if sequence.state:
            self.pool.release(sequence.state)
        sequence.state = NULL_BLOCK
