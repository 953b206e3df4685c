"""Says how many tokens to draft, and for n-grams which. A draft is worth its rows only if enough of it is accepted."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

from nybble.engine.cost_model import CostModel
from nybble.engine.outputs import Choice
from nybble.engine.plan import Chunk

Draft = tuple[int, Sequence[int]]  # its length, and its tokens if they are known


class Proposer(Protocol):
    # The length that the next call will give, if that is known. While it is 0, steps need not wait for their tokens.
    next_length: int | None

    def propose(self, chunks: list[Chunk], num_planned_tokens: int) -> list[Draft]:
        """For each of these one-token chunks."""

    def observe(self, chunk: Chunk, choices: Sequence[Choice]) -> None:
        """Called before the chunk's sequence takes its tokens."""


class AcceptanceRate:
    """A running estimate of how often a draft token is accepted."""

    def __init__(self, assumed: float) -> None:
        self.value = assumed

    def add(self, was_accepted: bool) -> None:
        self.value += (was_accepted - self.value) / 16


class NgramProposer:
    """Finds the latest earlier place that ended as the sequence does now, and drafts what followed there."""

    next_length: int | None = None
    # Longer matches are accepted more often. Each length has its own acceptance rate, which starts from these.
    MATCH_LENGTHS = (1, 2, 3, 4, 6, 10)
    ASSUMED_RATES = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9)

    def __init__(self, max_length: int, cost_model: CostModel) -> None:
        self._max_length, self._cost_model = max_length, cost_model
        self._rates = [AcceptanceRate(rate) for rate in self.ASSUMED_RATES]
        self._matches: dict[int, tuple[int, list[int]]] = {}  # by chunk: the match's length, and what followed it

    def propose(self, chunks: list[Chunk], num_planned_tokens: int) -> list[Draft]:
        cost = self._cost_model.decode
        # One more row pays if it is likely to yield a token sooner than the step yields them anyway.
        break_even = cost.slope * len(chunks) / cost.seconds(num_planned_tokens) if cost.is_known else 0.0
        self._matches = {id(chunk): self._find_match(chunk) for chunk in chunks}
        drafts: list[Draft] = []
        for matched, continuation in self._matches.values():
            count, chance = 0, 1.0
            while count < len(continuation):
                chance *= self._rate_of(matched + count).value
                if chance <= 1.25 * break_even:
                    break
                count += 1
            drafts.append((count, continuation[:count]))
        return drafts

    def observe(self, chunk: Chunk, choices: Sequence[Choice]) -> None:
        # A continuation that was not drafted is scored too, so the rates stay true while nothing is drafted.
        matched, continuation = self._matches.pop(id(chunk), (0, []))
        for index, (predicted, choice) in enumerate(zip(continuation, choices, strict=False)):
            self._rate_of(matched + index).add(predicted == choice.token_id)
            if predicted != choice.token_id:
                break

    def _rate_of(self, matched: int) -> AcceptanceRate:
        return self._rates[bisect_right(self.MATCH_LENGTHS, matched) - 1]

    def _find_match(self, chunk: Chunk) -> tuple[int, list[int]]:
        sequence = chunk.sequence
        sequence.as_string += "".join(map(chr, sequence.token_ids[len(sequence.as_string) :]))
        text = sequence.as_string
        matched = follows = 0
        for length in self.MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            matched, follows = length, start + length
        if not matched:
            return 0, []
        # Where what followed runs into the present, the text is going round a loop.
        period = sequence.token_ids[follows : follows + self._max_length].tolist()
        return matched, (period * self._max_length)[: self._max_length]


class ModelProposer:
    """Chooses one length for the whole batch. The runner has the draft model write the tokens."""

    next_length: int | None = None
    PROBE_EVERY_STEPS = 16  # with no drafts at all, a better acceptance rate would go unnoticed

    def __init__(self, max_length: int, cost_model: CostModel) -> None:
        self._max_length = max_length
        self._cost_model = cost_model
        self._acceptance = AcceptanceRate(0.7)
        self._num_idle_steps = 0

    def propose(self, chunks: list[Chunk], num_planned_tokens: int) -> list[Draft]:
        def tokens_per_s(length: int) -> float:
            seconds = self._cost_model.decode.seconds(num_planned_tokens + length * len(chunks))
            seconds += (1 + length) * self._cost_model.draft_pass.seconds(len(chunks))
            return sum(self._acceptance.value**index for index in range(length + 1)) / seconds

        length = (
            max(range(self._max_length + 1), key=tokens_per_s) if self._cost_model.decode.is_known else self._max_length
        )
        self._num_idle_steps = 0 if length else self._num_idle_steps + 1
        if self._num_idle_steps == self.PROBE_EVERY_STEPS:
            length, self._num_idle_steps = 1, 0
        return [(length, ())] * len(chunks)

    def observe(self, chunk: Chunk, choices: Sequence[Choice]) -> None:
        for drafted, choice in zip(chunk.draft, choices, strict=False):
            self._acceptance.add(drafted == choice.token_id)
            if drafted != choice.token_id:
                break


class HeadProposer:
    """Chooses one length for the whole batch, a step ahead. A head errs more with each further token."""

    PROBE_EVERY_STEPS, HOPELESS_PROBE_EVERY_STEPS = 16, 128

    def __init__(self, max_length: int, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._rates = [AcceptanceRate(0.7) for _ in range(max_length)]  # of each token, if those before it were right
        self._num_steps = self._num_probes = 0
        self.next_length: int | None = max_length

    def propose(self, chunks: list[Chunk], num_planned_tokens: int) -> list[Draft]:
        length = self.next_length or 0
        if self._cost_model.decode.is_known and self._rates:
            self.next_length = self._choose(len(chunks), num_planned_tokens)
        return [(length, ())] * len(chunks)

    def observe(self, chunk: Chunk, choices: Sequence[Choice]) -> None:
        for rate, drafted, choice in zip(self._rates, chunk.draft, choices, strict=False):
            rate.add(drafted == choice.token_id)
            if drafted != choice.token_id:
                break

    def _choose(self, num_chunks: int, num_tokens: int) -> int:
        costs, lengths = self._cost_model, range(len(self._rates) + 1)
        pass_s = costs.draft_pass.seconds(num_chunks)
        seconds = [costs.decode.seconds(num_tokens + length * num_chunks) + length * pass_s for length in lengths]
        tokens = list(accumulate(accumulate([1.0, *(rate.value for rate in self._rates)], mul)))
        best = max(lengths, key=lambda length: tokens[length] / seconds[length])
        is_hopeless = not best and seconds[1] > 1.8 * seconds[0]  # as in a large batch, however good the head is
        self._num_steps += 1
        if self._num_steps < (self.HOPELESS_PROBE_EVERY_STEPS if is_hopeless else self.PROBE_EVERY_STEPS):
            return best
        # In turn: whether one more token would be right, and what a step costs with no draft.
        self._num_steps, self._num_probes = 0, self._num_probes + 1
        return min(best + 1, lengths[-1]) if self._num_probes % 2 or not best else 0
