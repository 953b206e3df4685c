"""One cache group's block tables. Sharing, swapping and prefix hits are all changes to a table."""

from array import array
from collections import abc
from collections.abc import Iterator

from nybble.engine.block_pool import NULL_BLOCK, BlockPool
from nybble.engine.limits import CacheGroup
from nybble.engine.plan import Move
from nybble.engine.request import Sequence
from nybble.engine.swap_space import SwapSpace


class GroupTables:
    def __init__(self, index: int, group: CacheGroup, block_size: int, moves: list[Move]) -> None:
        self.index, self.window, self.block_size, self._moves = index, group.window, block_size, moves
        self.pool, self.host = BlockPool(group.num_blocks), SwapSpace(group.num_host_blocks, index, moves)

    def room(self, sequence: Sequence) -> int:
        num_blocks = len(sequence.block_tables[self.index]) + self.pool.num_free - self.must_copy(sequence)
        return num_blocks * self.block_size

    def must_copy(self, sequence: Sequence) -> bool:
        is_within_block = sequence.num_computed % self.block_size > 0
        return is_within_block and self.pool.ref_counts[sequence.block_tables[self.index][-1]] > 1

    def reserve(self, sequence: Sequence, end: int) -> None:
        table = sequence.block_tables[self.index]
        if self.must_copy(sequence):
            shared, table[-1] = table[-1], self.pool.allocate()
            self._moves.append(Move("copy", shared, table[-1], self.index))
            self.pool.release(shared)
        while len(table) * self.block_size < end:
            table.append(self.pool.allocate())

    def has_next_slots(self, sequences: list[Sequence]) -> bool:
        if self.pool.num_free >= len(sequences):
            return True
        # Of those that share a last block, one ends up alone with it and needs no copy.
        kept = {
            sequence.block_tables[self.index][-1] for sequence in sequences if sequence.num_computed % self.block_size
        }
        return self.pool.num_free >= len(sequences) - len(kept)

    def held(self, sequence: Sequence) -> "array[int]":
        return sequence.block_tables[self.index][sequence.num_released[self.index] :]

    def settle(self, sequence: Sequence, num_full: int) -> None:
        table, pool = sequence.block_tables[self.index], self.pool
        while (len(table) - 1) * self.block_size >= sequence.num_computed:
            pool.release(table.pop())
        for index in range(sequence.num_published, num_full):
            key = sequence.block_keys[index]
            own, twin = table[index], pool.find(key)
            if not twin:
                pool.publish(own, key)
            elif twin != own:  # another sequence computed the same tokens, and one copy will do
                pool.release(own)
                pool.hold(twin)
                table[index] = twin
        if self.window:
            self._release_before(sequence, self.first_visible(sequence.num_computed))

    def first_visible(self, position: int) -> int:
        """The first block that any token of this position's block attends to: a hit or a swap resumes at its start."""
        block_start = position - position % self.block_size
        return max(block_start - self.window + 1, 0) // self.block_size if self.window else 0

    def cached_ends(self, keys: abc.Sequence[bytes], start: int, end: int) -> Iterator[int]:
        """The blocks after `start` from which a sequence could go on, with all that it then attends to at hand."""
        last_gap = -1
        for index in range(start, end):
            if not (self.pool.find(keys[index]) or self.host.find(keys[index])):
                if not self.window:
                    return
                last_gap = index
            elif last_gap < self.first_visible((index + 1) * self.block_size):
                yield index + 1

    def can_skip(self, sequence: Sequence, start: int, end: int, num_spare: int = 0) -> bool:
        keys = sequence.block_keys[max(start, self.first_visible(end * self.block_size)) : end]
        return sum(not self.pool.is_held(key) for key in keys) + num_spare <= self.pool.num_free

    def skip(self, sequence: Sequence, start: int, end: int) -> None:
        """Takes the cached blocks from `start` to `end`."""
        first_visible = self.first_visible(end * self.block_size)
        first = max(start, first_visible)
        keys = sequence.block_keys[first:end]
        table = sequence.block_tables[self.index]
        pool = self.pool
        # Hold the hits before allocating for the swapped blocks, or that could evict one.
        blocks = [pool.find(key) for key in keys]
        for block in filter(None, blocks):
            pool.hold(block)
        while len(table) > start:
            pool.release(table.pop())
        table.extend([NULL_BLOCK] * (first - start))
        table.extend(block or self._swap_in(key) for block, key in zip(blocks, keys, strict=True))
        self._release_before(sequence, first_visible)

    def swap_out(self, sequence: Sequence) -> Iterator[int]:
        """Keeps its full blocks on the host, as far as that has room. Gives the host's blocks, held."""
        for index in range(sequence.num_released[self.index], sequence.num_published):
            block = self.host.keep(sequence.block_tables[self.index][index], sequence.block_keys[index])
            if not block:
                return
            yield block

    def _release_before(self, sequence: Sequence, end: int) -> None:
        table = sequence.block_tables[self.index]
        request = sequence.request
        for index in range(sequence.num_released[self.index], end):
            if table[index] != NULL_BLOCK:
                self.pool.release(table[index], not request.is_private)
                # Few prompts part from an answer in its middle, and a long one would flush the whole pool.
                if index * self.block_size >= request.num_prompt_tokens:
                    self.pool.evict_first(table[index])
            table[index] = NULL_BLOCK
            sequence.num_released[self.index] = index + 1

    def _swap_in(self, key: bytes) -> int:
        block = self.host.restore(key, self.pool)
        self.pool.publish(block, key)
        return block
