"""What steps have cost lately. These choose how a token is computed, and never which token it is."""

from nybble.engine.plan import Plan, Result

MEMORY = 0.98  # the weight that a measurement keeps with each newer one
PRIOR_SPREAD = 0.25  # the variance in size at which the measured slope counts as much as the assumed one


class LinearCost:
    """seconds = fixed + slope * size, fitted to recent measurements."""

    def __init__(self, assumed_fixed_size: float) -> None:
        """Until sizes vary, the fixed part is taken to cost as much as this size."""
        self._assumed_fixed_size = assumed_fixed_size
        self._count = self._size = self._seconds = self._variance = self._covariance = 0.0

    @property
    def is_known(self) -> bool:
        return self._count > 0

    def add(self, size: float, seconds: float) -> None:
        if self.is_known:  # one stall of the machine says nothing about the next step
            seconds = min(seconds, 2 * self.seconds(size))
        self._count = self._count * MEMORY + 1
        weight = 1 / self._count
        size_gap = size - self._size
        seconds_gap = seconds - self._seconds
        self._size += weight * size_gap
        self._seconds += weight * seconds_gap
        self._variance = (1 - weight) * (self._variance + weight * size_gap * size_gap)
        self._covariance = (1 - weight) * (self._covariance + weight * size_gap * seconds_gap)

    @property
    def slope(self) -> float:
        assumed = self._seconds / (self._size + self._assumed_fixed_size)
        fitted = (self._covariance + PRIOR_SPREAD * assumed) / (self._variance + PRIOR_SPREAD)
        return min(max(fitted, assumed / 8), self._seconds / max(self._size, 1))

    def seconds(self, size: float) -> float:
        return self._seconds + self.slope * (size - self._size)


class CostModel:
    def __init__(self, fixed_tokens: float = 8) -> None:
        """`fixed_tokens` is a first guess at the batch whose arithmetic takes as long as reading the weights."""
        self.decode = LinearCost(fixed_tokens)  # by tokens, in steps that only decode and check drafts
        self.prefill = LinearCost(fixed_tokens)
        self.draft_pass = LinearCost(fixed_tokens)  # by sequences
        self.move = LinearCost(assumed_fixed_size=4)  # by blocks

    def observe(self, plan: Plan, result: Result) -> None:
        if plan.moves and result.move_s is not None:
            self.move.add(len(plan.moves), result.move_s)
        if not plan.chunks:
            return
        num_known = sum([chunk.end - chunk.start for chunk in plan.chunks])
        drafts = [chunk.num_drafts for chunk in plan.chunks]
        if num_known > len(plan.chunks):
            self.prefill.add(num_known + sum(drafts), result.model_s + result.draft_s)
            return
        self.decode.add(num_known + sum(drafts), result.model_s)
        if result.num_draft_passes:
            self.draft_pass.add(num_known, result.draft_s / result.num_draft_passes)

    def swap_is_cheaper(self, num_blocks: int, block_size: int) -> bool:
        """Than computing the blocks again. A first swap is how its cost becomes known."""
        if not (self.move.is_known and self.prefill.is_known):
            return True
        return 2 * self.move.seconds(num_blocks) < self.prefill.slope * num_blocks * block_size
