"""Who runs in a step, and how far: first come, first served, under a budget of tokens.

There is no prefill phase and no decode phase. A step closes the gap between a sequence's tokens and its computed ones.
"""

import math
from collections import OrderedDict

from nybble.engine.cache_manager import CacheManager
from nybble.engine.costs import Costs
from nybble.engine.grammar_trial import refusal
from nybble.engine.limits import Limits
from nybble.engine.outputs import Choice, Update
from nybble.engine.plan import Chunk, Outcome, Plan, Result
from nybble.engine.proposer import Proposer
from nybble.engine.request import Request, Sequence
from nybble.engine.search import Step, advance_beams, advance_samples
from nybble.engine.totals import Totals
from nybble.errors import EngineError, NybbleError

NOT_FINITE = (
    "The model produced non-finite values (NaN or infinity). If it runs in float16, its activations may have "
    "overflowed: use --dtype bfloat16. Otherwise its weights are damaged."
)


class Scheduler:
    def __init__(
        self, limits: Limits, costs: Costs, preemption_mode: str = "auto", proposer: Proposer | None = None
    ) -> None:
        self.limits, self._costs, self._preemption_mode, self._proposer = limits, costs, preemption_mode, proposer
        self.totals = Totals()
        self.clear()

    def clear(self) -> None:
        """Forget every request and every cached block."""
        self.cache = CacheManager(self.limits)
        # Both by id, in order of arrival. Every running request arrived before every waiting one.
        self.running: dict[int, Request] = {}
        self.waiting: OrderedDict[int, Request] = OrderedDict()

    def add(self, request: Request) -> None:
        self.cache.start(request.sequences[0])
        self._follow_rope_switch(request)
        self.waiting[request.id] = request
        self.totals.num_prompt_tokens += request.num_prompt_tokens

    def abort(self, request_id: int) -> None:
        if request := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self.cache.release_host_blocks(request)
            while request.sequences:
                self.cache.free(request.sequences.pop())

    def plan(self) -> Plan:
        self._chunks: list[Chunk] = []
        self._budget = self.limits.max_num_batched_tokens
        self._keys_under_way: set[bytes] = set()
        self._later_streams: dict[int, int] = {}
        num_preemptions = self.totals.num_preemptions
        for request in list(self.running.values()):
            if request.is_lone and self._decode_in_last_block(request.sequences[0]):
                continue
            while request.id in self.running and not self._schedule(request):
                self._preempt(self.running.popitem()[1])
        has_seat = len(self.running) < self.limits.max_num_seqs
        if self.waiting and has_seat and self.totals.num_preemptions == num_preemptions:
            self._admit()
        if self._proposer:
            self._add_drafts(self._proposer)
        self.totals.peak_used_blocks = max(self.totals.peak_used_blocks, self.cache.pool.num_used)
        return Plan(self.cache.take_moves(), self._chunks)

    def plan_ahead(self, before: Plan) -> Plan | None:
        """The step after one that is not yet committed, if it can only be one more token for each stream.

        A sequence that turns out to have ended wastes a row. All else needs to know the tokens, and waits for them.
        """
        size, switch, num_live, chunks = self.limits.block_size, self.limits.rope_switch, 0, []
        if self._proposer or (self.waiting and self._could_admit()):
            return None
        for chunk in before.chunks:
            sequence, end = chunk.sequence, chunk.end
            if not (request := sequence.request).sequences:
                continue
            if not (request.is_lone and chunk.draws) or end == switch or sequence.guide:
                return None
            num_live += 1
            if end + 1 < request.num_prompt_tokens + request.max_tokens:
                chunks.append(Chunk(sequence, end, end + 1, (0,)))
        starting_blocks = [chunk for chunk in chunks if not chunk.start % size]
        if not chunks or num_live < len(self.running) or len(starting_blocks) > min(self.cache.num_free()):
            return None
        for chunk in starting_blocks:
            self.cache.reserve(chunk.sequence, chunk.end)
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.end
        self.totals.peak_used_blocks = max(self.totals.peak_used_blocks, self.cache.pool.num_used)
        return Plan(self.cache.take_moves(), chunks)

    def commit(self, plan: Plan, result: Result) -> list[Update]:
        self.totals.num_steps += 1
        self._costs.observe(plan, result)
        steps: dict[Request, Step] = {}
        updates: list[Update] = []
        for chunk, outcome in zip(plan.chunks, result.outcomes, strict=True):
            sequence = chunk.sequence
            request = sequence.request
            if not request.sequences:  # aborted since the plan
                continue
            if error := _fault(sequence, outcome):
                self.abort(request.id)
                steps.pop(request, None)
                updates.append(Update(request.id, 0, (), "", is_last=True, error=error))
                continue
            if outcome.scores:
                request.scores += outcome.scores
            if self._proposer:
                self._proposer.observe(chunk, outcome)
            if chunk.end < len(sequence.token_ids):
                self.cache.settle(sequence)
            elif request.is_lone and not chunk.num_drafts:
                updates.append(self._advance_lone(sequence, outcome.choices[0]))
            else:
                steps.setdefault(request, []).append((sequence, outcome))
        for request, step in steps.items():
            updates += self._advance(request, step)
        return updates

    def _decode_in_last_block(self, sequence: Sequence) -> bool:
        """What `_schedule` comes to in most steps, with fewer calls. Only forks share an unfilled block."""
        start = sequence.num_computed
        if start + 1 < len(sequence.token_ids) or not start % self.limits.block_size or not self._budget:
            return False
        self._chunks.append(Chunk(sequence, start, start + 1, (0,)))
        self._budget -= 1
        sequence.num_computed = start + 1
        return True

    def _schedule(self, request: Request) -> bool:
        """Give the request this step's chunks. False if it cannot go on without blocks that others hold."""
        sequences = request.sequences
        for sequence in sequences:
            if len(sequence.token_ids) - sequence.num_computed > 1:
                return self._catch_up(request)
        if len(sequences) > self._budget:
            return True
        if not self.cache.reserve_next_tokens(sequences):
            return False
        for sequence in sequences:
            self._add_chunk(sequence, sequence.num_computed + 1)
        return True

    def _catch_up(self, request: Request) -> bool:
        cache, num_chunks, lacks_room = self.cache, len(self._chunks), False
        num_skipped = sum([cache.take_cached(sequence) for sequence in request.sequences])
        if not request.was_preempted:
            request.num_cached_tokens += num_skipped
            self.totals.num_cached_tokens += num_skipped
        # Several sequences take their last token in one step, since beams are ranked against each other.
        num_held_back = len(request.sequences) > 1
        for sequence in request.sequences:
            budget = self._budget - self._num_later_streams(request)
            end, key = min(len(sequence.token_ids) - num_held_back, sequence.num_computed + budget), None
            if end <= sequence.num_computed or (key := cache.next_key(sequence)) in self._keys_under_way:
                continue  # if another sequence is computing that block, it is a prefix hit in the next step
            if (end := min(end, cache.room(sequence))) <= sequence.num_computed:
                lacks_room = True
                continue
            if key:
                self._keys_under_way.add(key)
            cache.reserve(sequence, end)
            self._add_chunk(sequence, end)
        return len(self._chunks) > num_chunks or not lacks_room

    def _num_later_streams(self, request: Request) -> int:
        """Sequences that began to answer while this request waited for a prefix. Its chunks leave each a token."""
        if request.id not in self._later_streams:
            count = 0
            for each in reversed(self.running.values()):
                self._later_streams[each.id] = count
                if each is request:
                    break
                count += len(each.sequences) * (each.sequences[0].num_generated > 0)
        return self._later_streams[request.id]

    def _add_chunk(self, sequence: Sequence, end: int) -> None:
        request, chunk = sequence.request, Chunk(sequence, sequence.num_computed, end)
        if end == len(sequence.token_ids) and request.max_tokens:
            forks = end == request.num_prompt_tokens and not request.params.use_beam_search
            chunk.draws = range(request.params.width) if forks else (sequence.index,)
        if request.num_to_score:
            chunk.scored = range(max(chunk.start, len(request.scores)), min(end, request.num_to_score))
        self._chunks.append(chunk)
        self._budget -= end - chunk.start
        sequence.num_computed = end

    def _seats_and_spare_blocks(self) -> tuple[int, list[int]]:
        """The seats that are taken. A few blocks of each pool stay free, or a newcomer would be preempted at once."""
        spare = [group.pool.num_free - group.pool.num_blocks // 100 for group in self.cache.groups]
        return sum([request.params.width for request in self.running.values()]), spare

    def _spare_beside(self, request: Request, spare: list[int]) -> list[int]:
        counts = zip(spare, self.cache.num_free(), self.cache.blocks_to_start(request), strict=True)
        return [min(num_spare, num_free) - num_needed for num_spare, num_free, num_needed in counts]

    def _could_admit(self) -> bool:
        request, (num_seqs, spare) = next(iter(self.waiting.values())), self._seats_and_spare_blocks()
        return (
            num_seqs + request.params.width <= self.limits.max_num_seqs and min(self._spare_beside(request, spare)) >= 0
        )

    def _admit(self) -> None:
        num_seqs, spare = self._seats_and_spare_blocks()
        while self.waiting and self._budget:
            request = next(iter(self.waiting.values()))
            if (num_seqs := num_seqs + request.params.width) > self.limits.max_num_seqs:
                return
            if min(spare := self._spare_beside(request, spare)) < 0 and self.running:
                return
            self.running[request.id] = self.waiting.pop(request.id)
            self._schedule(request)
            self.cache.release_host_blocks(request)

    def _preempt(self, request: Request) -> None:
        num_blocks = self.cache.num_full_blocks(request)
        if self._preemption_mode == "swap" or (
            self._preemption_mode == "auto" and self._costs.swap_is_cheaper(num_blocks, self.limits.block_size)
        ):
            self.totals.num_swapped_blocks += self.cache.swap_out(request)
        for sequence in request.sequences:
            self.cache.free(sequence, will_resume=True)
        request.was_preempted = True
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        self.totals.num_preemptions += 1

    def _add_drafts(self, proposer: Proposer) -> None:
        """Drafts get only the tokens and the blocks that nobody else wanted."""
        chunks = [
            chunk
            for chunk in self._chunks
            if chunk.draws and chunk.sequence.num_generated and chunk.end - chunk.start == 1
            if not chunk.sequence.request.params.use_beam_search
        ]
        if not chunks:
            return
        drafts = proposer.propose(chunks, self.limits.max_num_batched_tokens - self._budget)
        for chunk, (length, draft) in zip(chunks, drafts, strict=True):
            sequence, request = chunk.sequence, chunk.sequence.request
            end = min(request.num_prompt_tokens + request.max_tokens - 1, self.cache.room(sequence))
            if self.limits.rope_switch and not sequence.rope_offset:
                end = min(end, self.limits.rope_switch)
            chunk.num_drafts = min(length, self._budget, end - chunk.end)
            chunk.draft = draft[: chunk.num_drafts]
            self.cache.reserve(sequence, chunk.end + chunk.num_drafts)
            sequence.num_computed += chunk.num_drafts
            self._budget -= chunk.num_drafts
            self.totals.num_draft_tokens += chunk.num_drafts

    def _advance(self, request: Request, step: Step) -> list[Update]:
        if not request.max_tokens:
            updates = self._finish_unanswered(request)
        elif request.params.use_beam_search:
            updates = advance_beams(request, step, self.cache, self.totals)
        else:
            updates = advance_samples(request, step, self.cache, self.totals)
        if not request.sequences:
            del self.running[request.id]
            updates[-1].is_last = True
        elif self.limits.rope_switch:
            self._follow_rope_switch(request)
        return updates

    def _advance_lone(self, sequence: Sequence, choice: Choice) -> Update:
        """What `_advance` comes to with no fork, rank or draft."""
        request, limits = sequence.request, self.limits
        sequence.append(choice)
        self.totals.num_generated_tokens += 1
        if sequence.num_published < sequence.num_computed // limits.block_size:
            self.cache.settle(sequence)
        update = request.update(sequence, 0)
        if sequence.finish_reason:
            self.abort(request.id)
            update.is_last = True
        elif limits.rope_switch:
            self._follow_rope_switch(request)
        return update

    def _finish_unanswered(self, request: Request) -> list[Update]:
        sequence = request.sequences.pop()
        self.cache.settle(sequence)
        self.cache.free(sequence)
        sequence.finish("length")
        return [request.update(sequence, index) for index in range(request.params.n)]

    def _follow_rope_switch(self, request: Request) -> None:
        if switch := self.limits.rope_switch:
            for sequence in request.sequences:
                if len(sequence.token_ids) > switch and not sequence.rope_offset:
                    self.cache.free(sequence)
                    sequence.rope_offset, sequence.block_keys = switch, []
                    request.was_preempted |= sequence.num_generated > 0


def _fault(sequence: Sequence, outcome: Outcome) -> NybbleError | None:
    if sequence.guide and (reason := sequence.guide.error):
        return refusal(reason, "structured_outputs")
    # One bad value in a sequence's cache spoils every row after it, so the last row tells.
    rated = outcome.choices or (() if sequence.request.keeps_logits else outcome.scores)
    return EngineError(NOT_FINITE) if rated and math.isnan(rated[-1].logprob) else None
