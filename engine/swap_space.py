"""A pool in host memory, for the blocks of one cache group or for states. It has the prefix cache's keys."""

from nybble.engine.block_pool import BlockPool
from nybble.engine.plan import Move


class SwapSpace(BlockPool):
    def __init__(self, num_blocks: int, group: int, moves: list[Move]) -> None:
        super().__init__(num_blocks)
        self._group, self._moves = group, moves

    def keep(self, source: int, key: bytes) -> int:
        """Gives the host's copy of this block of the device, held. That is the null block if there is no room."""
        if block := self.find(key):
            self.hold(block)
        elif self.num_free:
            block = self.allocate()
            self.publish(block, key)
            self._moves.append(Move("swap out", source, block, self._group))
        return block

    def restore(self, key: bytes, pool: BlockPool) -> int:
        """Into a new block of the device's pool."""
        block = pool.allocate()
        self._moves.append(Move("swap in", self.find(key), block, self._group))
        return block
