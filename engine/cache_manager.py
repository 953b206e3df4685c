"""The sequences' block tables. Sharing, swapping and prefix hits are all changes to a table."""

from array import array
from hashlib import sha256

from nybble.engine.block_pool import NULL_BLOCK, BlockPool
from nybble.engine.limits import Limits
from nybble.engine.plan import Move
from nybble.engine.request import Request, Sequence


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.block_size, self._window = limits.block_size, limits.window
        self.pool, self.host = BlockPool(limits.num_blocks), BlockPool(limits.num_host_blocks)
        self.moves: list[Move] = []  # since the last plan

    def room(self, sequence: Sequence) -> int:
        """The most tokens that the sequence could hold now, with every free block."""
        num_blocks = len(sequence.block_table) + self.pool.num_free - self._must_copy(sequence)
        return num_blocks * self.block_size

    def reserve(self, sequence: Sequence, end: int) -> None:
        """Make the slots from its first uncomputed token to `end` its own. There must be `room`."""
        table = sequence.block_table
        if self._must_copy(sequence):
            shared, table[-1] = table[-1], self.pool.allocate()
            self.moves.append(Move("copy", shared, table[-1]))
            self.pool.release(shared)
        while len(table) * self.block_size < end:
            table.append(self.pool.allocate())

    def reserve_next_tokens(self, sequences: list[Sequence]) -> bool:
        """One more slot for each, or for none."""
        if self.pool.num_free < len(sequences):
            # Of those that share a last block, one ends up alone with it and needs no copy.
            kept = {each.block_table[-1] for each in sequences if each.num_computed % self.block_size}
            if self.pool.num_free < len(sequences) - len(kept):
                return False
        for sequence in sequences:
            if not sequence.num_computed % self.block_size or self.pool.ref_counts[sequence.block_table[-1]] > 1:
                self.reserve(sequence, sequence.num_computed + 1)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.block_table = parent.block_table[:]
        for block in child.block_table[child.num_released :]:
            self.pool.hold(block)

    def settle(self, sequence: Sequence) -> None:
        """After a step: drop a rejected draft's blocks, publish the full ones, release those behind the window."""
        table, num_full = sequence.block_table, sequence.num_computed // self.block_size
        while (len(table) - 1) * self.block_size >= sequence.num_computed:
            self.pool.release(table.pop())
        while sequence.num_published < num_full:
            self._publish(sequence, sequence.num_published)
            sequence.num_published += 1
        if self._window:
            self._release_before(sequence, self._first_visible(sequence.num_computed))

    def free(self, sequence: Sequence, will_resume: bool = False) -> None:
        # Last block first: a prefix is of no use without its start, so its end should be evicted sooner.
        for block in reversed(sequence.block_table[sequence.num_released :]):
            self.pool.release(block, will_resume or not sequence.request.is_private)
        sequence.block_table = array("i")
        sequence.num_computed = sequence.num_published = sequence.num_released = 0

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the block that it would compute next, if a prefix hit could give it that block instead."""
        index = sequence.num_computed // self.block_size
        return self._keys(sequence, index + 1)[index] if index < self._num_reusable(sequence) else None

    def take_cached(self, sequence: Sequence) -> int:
        """Skip ahead over blocks that are in the cache or on the host. Returns the number of tokens skipped."""
        start, end = sequence.num_computed // self.block_size, self._cached_end(sequence)
        first = max(start, self._first_visible(end * self.block_size))
        keys, table, pool = sequence.block_keys[first:end], sequence.block_table, self.pool
        if end == start or sum(not pool.is_held(key) for key in keys) > pool.num_free:
            return 0
        # Hold the hits before allocating for the swapped blocks, or that could evict one.
        blocks = [pool.find(key) for key in keys]
        for block in filter(None, blocks):
            pool.hold(block)
        while len(table) > start:
            pool.release(table.pop())
        table.extend([NULL_BLOCK] * (first - start))
        table.extend(block or self._swap_in(key) for block, key in zip(blocks, keys, strict=True))
        skipped = end * self.block_size - sequence.num_computed
        sequence.num_computed, sequence.num_published = end * self.block_size, end
        self._release_before(sequence, self._first_visible(sequence.num_computed))
        return skipped

    def blocks_to_start(self, request: Request) -> int:
        """The free blocks that a waiting request needs to reach its next token."""
        shared: set[bytes] = set()
        num_own = 0
        for sequence in request.sequences:
            num_tokens, num_reusable = len(sequence.token_ids), self._num_reusable(sequence)
            first = self._first_visible(num_tokens - 1)
            shared.update(self._keys(sequence, num_reusable)[first:num_reusable])
            num_own += -(-num_tokens // self.block_size) - max(first, num_reusable)
        return num_own + sum(not self.pool.is_held(key) for key in shared)

    def swap_out(self, request: Request) -> int:
        """Keep its full blocks on the host, as far as that has room. Returns the number to be copied."""
        num_moves = len(self.moves)
        for sequence in request.sequences:
            for index in range(sequence.num_released, sequence.num_published):
                key = sequence.block_keys[index]
                if block := self.host.find(key):
                    self.host.hold(block)
                elif self.host.num_free:
                    self.host.publish(block := self.host.allocate(), key)
                    self.moves.append(Move("swap out", sequence.block_table[index], block))
                else:
                    break
                request.host_blocks.append(block)
        return len(self.moves) - num_moves

    def release_host_blocks(self, request: Request) -> None:
        while request.host_blocks:
            self.host.release(request.host_blocks.pop())

    def _must_copy(self, sequence: Sequence) -> bool:
        return sequence.num_computed % self.block_size > 0 and self.pool.ref_counts[sequence.block_table[-1]] > 1

    def _first_visible(self, position: int) -> int:
        """The first block that the token at this position attends to."""
        return max(position - self._window + 1, 0) // self.block_size if self._window else 0

    def _release_before(self, sequence: Sequence, end: int) -> None:
        table = sequence.block_table
        for index in range(sequence.num_released, end):
            if table[index] != NULL_BLOCK:
                self.pool.release(table[index], not sequence.request.is_private)
            table[index], sequence.num_released = NULL_BLOCK, index + 1

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """Each key covers its block's tokens and all before them."""
        keys, size = sequence.block_keys, self.block_size
        while len(keys) < count:
            parent = keys[-1] if keys else sha256(b"%d:%s" % (sequence.rope_offset, sequence.request.salt)).digest()
            tokens = array("i", sequence.token_ids[len(keys) * size : (len(keys) + 1) * size])
            keys.append(sha256(parent + tokens.tobytes()).digest())
        return keys

    def _num_reusable(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits, and so is any that has yet to be scored."""
        request = sequence.request
        end = len(request.scores) if len(request.scores) < request.num_to_score else len(sequence.token_ids) - 1
        return end // self.block_size

    def _cached_end(self, sequence: Sequence) -> int:
        """The furthest block from which the sequence could go on, with all that it then attends to at hand."""
        end = start = sequence.num_computed // self.block_size
        count, last_gap = self._num_reusable(sequence), -1
        keys = self._keys(sequence, count)
        for index in range(start, count):
            if not (self.pool.find(keys[index]) or self.host.find(keys[index])):
                if not self._window:
                    break
                last_gap = index
            elif last_gap < self._first_visible((index + 1) * self.block_size):
                end = index + 1
        return end

    def _swap_in(self, key: bytes) -> int:
        self.pool.publish(block := self.pool.allocate(), key)
        self.moves.append(Move("swap in", self.host.find(key), block))
        return block

    def _publish(self, sequence: Sequence, index: int) -> None:
        key, own = self._keys(sequence, index + 1)[index], sequence.block_table[index]
        twin = self.pool.find(key)
        if not twin:
            self.pool.publish(own, key)
        elif twin != own:  # another sequence computed the same tokens, and one copy will do
            self.pool.release(own)
            self.pool.hold(twin)
            sequence.block_table[index] = twin
