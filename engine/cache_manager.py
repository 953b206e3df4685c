"""What each sequence holds in every kind of cache. It advances in all of them together, or in none."""

from array import array
from hashlib import sha256

from nybble.engine.group_tables import GroupTables
from nybble.engine.limits import Limits
from nybble.engine.plan import Move, Plan
from nybble.engine.request import Request, Sequence
from nybble.engine.states import States


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.block_size, self._moves = limits.block_size, list[Move]()
        self.groups = [
            GroupTables(index, group, limits.block_size, self._moves) for index, group in enumerate(limits.groups)
        ]
        self.states = States(limits, self._moves) if limits.num_states else None
        self._hosts = [holder.host for holder in (*self.groups, self.states) if holder]  # by `Move.group`
        self.pool = self.groups[0].pool  # the one that users are told of

    def take_moves(self) -> list[Move]:
        moves = self._moves[:]
        self._moves.clear()
        return moves

    def start(self, sequence: Sequence) -> None:
        """As one that holds nothing."""
        sequence.block_tables = [array("i") for _ in self.groups]
        sequence.num_released = [0] * len(self.groups)
        sequence.num_computed = sequence.num_published = sequence.first_draft = 0

    def room(self, sequence: Sequence) -> int:
        """How far the sequence's next chunk could go, with every free block."""
        stops = [stop for stop in self.states.stops(sequence) if stop > sequence.num_computed] if self.states else []
        return min([group.room(sequence) for group in self.groups] + stops)

    def reserve(self, sequence: Sequence, end: int) -> None:
        """Make the slots from its first uncomputed token to `end` its own. There must be `room`."""
        for group in self.groups:
            group.reserve(sequence, end)
        if self.states:
            num_full, rest = divmod(sequence.num_computed, self.block_size)
            filled_key = self._keys(sequence, num_full)[num_full - 1] if num_full and not rest else None
            self.states.prepare(sequence, filled_key)

    def reserve_draft(self, sequence: Sequence, count: int) -> None:
        """After the chunk that was last reserved, whose state it shares. There must be `room`."""
        for group in self.groups:
            group.reserve(sequence, sequence.num_computed + count)
        sequence.first_draft = sequence.num_computed if count else 0

    def reserve_next_tokens(self, sequences: list[Sequence]) -> bool:
        """One more slot for each, or for none."""
        is_snapshot = self.states and self.states.pool.is_published(sequences[0].state)  # after a draft
        if len(sequences) == 1 and sequences[0].num_computed % self.block_size and not is_snapshot:
            return True  # as in most steps. Only forks share an unfilled block, or another state within one
        if not all(group.has_next_slots(sequences) for group in self.groups):
            return False
        for sequence in sequences:
            self.reserve(sequence, sequence.num_computed + 1)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.block_tables = [table[:] for table in parent.block_tables]
        child.num_released = parent.num_released[:]
        for group in self.groups:
            for block in group.held(child):
                group.pool.hold(block)
        if self.states and parent.state:  # a beam has none if it was preempted while its step ran
            self.states.share(child, parent.state)

    def settle(self, sequence: Sequence) -> None:
        """Drop a rejected draft's blocks, publish the full ones, and release those behind a window.

        The step that computes them need only have been launched: whatever reads or reuses a block runs after it.
        """
        num_full = sequence.num_computed // self.block_size
        self._keys(sequence, num_full)
        for group in self.groups:
            group.settle(sequence, num_full)
        sequence.num_published = num_full
        if self.states and sequence.first_draft:
            position = sequence.num_computed - sequence.num_computed % self.states.interval
            if position >= sequence.first_draft and not self.states.pool.find(key := self._key_at(sequence, position)):
                self.states.take_passing_snapshot(sequence, key)
        sequence.first_draft = 0

    def free(self, sequence: Sequence, will_resume: bool = False) -> None:
        for group in self.groups:
            # Last block first: a prefix is of no use without its start, so its end should be evicted sooner.
            for block in reversed(group.held(sequence)):
                group.pool.release(block, will_resume or not sequence.request.is_private)
        if self.states:
            self.states.free(sequence)
        self.start(sequence)

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the block that it would compute next, if a prefix hit could give it that block instead."""
        index = sequence.num_computed // self.block_size
        return self._keys(sequence, index + 1)[index] if index < self._num_reusable(sequence) else None

    def take_cached(self, sequence: Sequence) -> int:
        """Skip ahead to the furthest point from which every layer can go on. Returns the number of tokens skipped."""
        start = sequence.num_computed // self.block_size
        count = self._num_reusable(sequence)
        keys = self._keys(sequence, count)
        ends = set(self.groups[0].cached_ends(keys, start, count))
        for group in self.groups[1:]:
            ends.intersection_update(group.cached_ends(keys, start, max(ends, default=start)))
        has_swapped_blocks = sequence.num_swapped // self.block_size in {start, *ends}
        if self.states and ends:
            sequence.num_shared = max(ends) * self.block_size
            ends = {end for end in ends if self.states.pool.find(keys[end - 1])}
        end = max(ends, default=start)
        is_swap_further = sequence.num_swapped > max(end * self.block_size, sequence.num_computed)
        if has_swapped_blocks and is_swap_further and (skipped := self._resume_swapped(sequence)):
            return skipped
        if end == start or not all(group.can_skip(sequence, start, end) for group in self.groups):
            return 0
        for group in self.groups:
            group.skip(sequence, start, end)
        if self.states:
            self.states.share(sequence, self.states.pool.find(keys[end - 1]))
        skipped = end * self.block_size - sequence.num_computed
        sequence.num_computed = end * self.block_size
        sequence.num_published = end
        return skipped

    def blocks_to_start(self, request: Request, group: GroupTables) -> int:
        """The free blocks of this cache group that a waiting request needs to reach its next token."""
        shared: set[bytes] = set()
        num_own = 0
        for sequence in request.sequences:
            num_tokens = sequence.num_tokens
            num_reusable = self._num_reusable(sequence)
            first = group.first_visible(num_tokens - 1)
            shared.update(self._keys(sequence, num_reusable)[first:num_reusable])
            num_own += -(-num_tokens // self.block_size) - max(first, num_reusable)
        return num_own + sum(not group.pool.is_held(key) for key in shared)

    def num_full_blocks(self, request: Request) -> int:
        return sum(
            sequence.num_published - released for sequence in request.sequences for released in sequence.num_released
        )

    def swap_out(self, request: Request) -> int:
        """Keep its full blocks and its states on the host, as far as that has room. Returns the number to be copied."""
        num_moves = len(self._moves)
        for sequence in request.sequences:
            request.host_blocks += [(group.index, block) for group in self.groups for block in group.swap_out(sequence)]
            if self.states and sequence.num_computed:
                self._swap_out_state(sequence)
        return len(self._moves) - num_moves

    def release_host_blocks(self, request: Request) -> None:
        while request.host_blocks:
            index, block = request.host_blocks.pop()
            self._hosts[index].release(block)

    # These are for the disk, which works beside the steps. See `DiskCacheManager`.

    @property
    def has_work(self) -> bool:
        return False

    def begin_plan(self) -> None:
        """Before a plan allocates any block."""

    def idle(self) -> None:
        """A plan found nothing to do."""

    def commit(self, plan: Plan) -> None:
        """Its moves to and from disk have been made."""

    def admit(self, request: Request) -> bool:
        """For a request that there is room for. False if it must ask again in the next plan."""
        return True

    def distrust(self, sequence: Sequence) -> None:
        """Its logits were not finite."""

    def is_fetching(self, request: Request) -> bool:
        """Whether blocks that it could skip are still on their way."""
        return False

    def _swap_out_state(self, sequence: Sequence) -> None:
        """It cannot go back to the end of a block, so the unfilled blocks go with it."""
        sequence.num_swapped = sequence.num_computed
        key = self._key_at(sequence, sequence.num_computed)
        parts = {len(self.groups): sequence.state}
        if sequence.num_computed % self.block_size:
            parts |= {index: table[-1] for index, table in enumerate(sequence.block_tables)}
        for index, source in parts.items():
            if not (block := self._hosts[index].keep(source, key)):
                return
            sequence.request.host_blocks.append((index, block))

    def _resume_swapped(self, sequence: Sequence) -> int:
        """From the token at which it was preempted, if the host still has that. Returns the tokens skipped."""
        assert self.states
        start = sequence.num_computed // self.block_size
        end, rest = divmod(sequence.num_swapped, self.block_size)
        key, unfilled = self._key_at(sequence, sequence.num_swapped), self.groups if rest else []
        if not (self.states.host.find(key) and all(group.host.find(key) for group in unfilled)):
            return 0
        if not all(group.can_skip(sequence, start, end, num_spare=bool(rest)) for group in self.groups):
            return 0
        for group in self.groups:
            group.skip(sequence, start, end)
        for group in unfilled:
            sequence.block_tables[group.index].append(group.host.restore(key, group.pool))
        self.states.swap_in(sequence, key)
        skipped = sequence.num_swapped - sequence.num_computed
        sequence.num_computed, sequence.num_published = sequence.num_swapped, end
        return skipped

    def _key_at(self, sequence: Sequence, position: int) -> bytes:
        """Of the tokens before it. At the end of a block, that is the block's key."""
        num_full, rest = divmod(position, self.block_size)
        keys = self._keys(sequence, num_full)
        parent = keys[num_full - 1] if num_full else _root_key(sequence)
        return _next_key(parent, sequence, position - rest, position) if rest else parent

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """Each key covers its block's tokens and images, and all before them."""
        keys, size = sequence.block_keys, self.block_size
        while len(keys) < count:
            parent = keys[-1] if keys else _root_key(sequence)
            keys.append(_next_key(parent, sequence, len(keys) * size, (len(keys) + 1) * size))
        return keys

    def _num_reusable(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits, and so is any that has yet to be scored."""
        request = sequence.request
        end = request.num_scored if request.num_scored < request.num_to_score else sequence.num_tokens - 1
        return end // self.block_size


def _next_key(parent: bytes, sequence: Sequence, start: int, end: int) -> bytes:
    content, images = sequence.token_ids[start:end].tobytes(), sequence.request.images
    return sha256(parent + content + (images.key(start, end) if images else b"")).digest()


def _root_key(sequence: Sequence) -> bytes:
    """Of all but its tokens that decides what a sequence's blocks hold, or who may share them."""
    request = sequence.request
    adapter = request.adapter.digest.hex().encode() if request.adapter else b""
    return sha256(b"%d:%s:%s" % (sequence.rope_offset, adapter, request.salt)).digest()
