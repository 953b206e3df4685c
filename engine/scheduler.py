"""Who runs in a step, and how far: first come, first served, under a budget of tokens.

There is no prefill phase and no decode phase. A step closes the gap between a sequence's tokens and its computed ones.
A plan may be made while the step before it runs, and is launched at once. That step's tokens are then still pending.
"""

import math
from collections import OrderedDict, abc

from nybble.engine.adapter_queue import AdapterQueue
from nybble.engine.cache_manager import CacheManager
from nybble.engine.cost_model import CostModel
from nybble.engine.disk.cache_manager import DiskCacheManager
from nybble.engine.disk.store import DiskStore
from nybble.engine.grammar_trial import grammar_error
from nybble.engine.limits import Limits
from nybble.engine.outputs import Choice, EngineStats, Update
from nybble.engine.plan import Chunk, Plan, Result
from nybble.engine.proposer import Proposer
from nybble.engine.request import Request, Sequence
from nybble.engine.search import BeamStep, advance_beams, advance_sample
from nybble.errors import EngineError, NybbleError

NOT_FINITE = (
    "The model produced non-finite values (NaN or infinity). If it runs in float16, its activations may have "
    "overflowed: use --dtype bfloat16. Otherwise its weights are damaged."
)


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        cost_model: CostModel,
        preemption_mode: str = "auto",
        proposer: Proposer | None = None,
        max_adapters: int = 0,
        disk: DiskStore | None = None,
    ) -> None:
        self.limits = limits
        self._cost_model = cost_model
        self._preemption_mode = preemption_mode
        self._proposer = proposer
        self._adapter_queue = AdapterQueue(max_adapters)
        self._disk = disk
        self.stats = EngineStats()
        self.clear()

    def clear(self) -> None:
        """Forget every request and every block that is cached in memory."""
        self.cache = DiskCacheManager(self.limits, self._disk, self.stats) if self._disk else CacheManager(self.limits)
        # Both by id, in order of arrival. Only one that waits for an adapter's slot can be overtaken.
        self.running: dict[int, Request] = {}
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self._ending: dict[int, Request] = {}  # they hold nothing, and wait only for their last tokens
        # Left by a plan for the next: sequences that it filled a block of, and requests that it took to their end.
        self._unsettled: list[Sequence] = []
        self._at_their_end: list[Request] = []
        self._is_drafting = False  # with a head: the last plan has drafts, or samples tokens that the next drafts from

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting or self._ending)

    @property
    def has_work(self) -> bool:
        return self.has_requests or self.cache.has_work

    def __contains__(self, request_id: int) -> bool:
        return request_id in self.running or request_id in self.waiting or request_id in self._ending

    def add(self, request: Request) -> None:
        self.cache.start(request.sequences[0])
        may_always_draft = self._proposer is not None and self._proposer.next_length is None
        request.needs_the_host = request.params.use_beam_search or may_always_draft
        self.waiting[request.id] = request
        self.stats.num_prompt_tokens += request.num_prompt_tokens

    def abort(self, request_id: int) -> None:
        for requests in (self.running, self.waiting, self._ending):
            if request := requests.pop(request_id, None):
                self.cache.release_host_blocks(request)
                while request.sequences:
                    self.cache.free(request.sequences.pop())

    def plan(self, is_ahead: bool = False) -> Plan:
        """Ahead of a commit, a sequence that turns out to have ended wastes a row."""
        if is_ahead and (self._is_drafting or self._all_generating_need_the_host()):
            return Plan([], [])
        self._settle_last_plan()
        self.cache.begin_plan()
        self._chunks: list[Chunk] = []
        self._budget, self._num_sampled = self.limits.max_num_batched_tokens, 0
        self._keys_under_way: set[bytes] = set()
        self._later_sequences: dict[int, int] = {}
        num_preemptions = self.stats.num_preemptions
        for request in list(self.running.values()):
            if request.needs_the_host and request.sequences[0].num_pending:
                continue
            while request.id in self.running and not self._schedule(request):
                self._preempt(self.running.popitem()[1])
        has_room = len(self.running) < self.limits.max_num_seqs
        if self.waiting and has_room and self.stats.num_preemptions == num_preemptions:
            self._admit()
        if self._proposer:
            self._add_drafts(self._proposer)
        self.stats.peak_used_blocks = max(self.stats.peak_used_blocks, self.cache.pool.num_used)
        plan = Plan(self.cache.take_moves(), self._chunks, is_ahead)
        if self._proposer and (length := self._proposer.next_length) is not None:
            plan.next_draft_length = length
            self._is_drafting = any(chunk.num_drafts or (length and chunk.samples) for chunk in plan.chunks)
        if not (plan.chunks or plan.moves or is_ahead):
            self.cache.idle()
        return plan

    def commit(self, plan: Plan, result: Result) -> list[Update]:
        self.stats.num_steps += 1
        self.stats.num_overlapped_steps += plan.is_ahead or result.was_drafted_ahead
        self._cost_model.observe(plan, result)
        self.cache.commit(plan)
        beams: dict[Request, BeamStep] = {}
        updates, end = list[Update](), 0
        may_have_nan = result.scores or math.isnan(sum([choice.logprob for choice in result.choices]))
        for chunk in plan.chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            start, end = end, end + len(chunk.samples) + len(chunk.draft)
            if sequence.finish_reason or not request.sequences:  # ended or aborted since the plan
                continue
            choices = result.choices[start:end]
            if chunk.scored:
                request.scores += result.scores[chunk]
            if (may_have_nan or sequence.matcher) and (error := _fault(sequence, choices)):
                if isinstance(error, EngineError):
                    self.cache.distrust(sequence)
                self.abort(request.id)
                beams.pop(request, None)
                updates.append(Update(request.id, 0, (), "", is_last=True, error=error))
                continue
            if self._proposer:
                self._proposer.observe(chunk, choices)
            for sample in chunk.samples:
                sample.num_pending -= 1
                if request.params.use_beam_search:
                    beams.setdefault(request, []).append((sample, result.candidates[start]))
                else:
                    own = choices if sample is sequence else [choices[sample.index]]
                    updates += advance_sample(sample, own, chunk.draft, self.cache, self.stats)
            if not request.max_tokens and chunk.end == request.num_prompt_tokens:
                updates += self._finish_unanswered(request)
            if not request.sequences:
                self._end(request, updates)
        for request, step in beams.items():
            updates += advance_beams(request, step, self.cache, self.stats)
            if not request.sequences:
                self._end(request, updates)
        return updates

    def _settle_last_plan(self) -> None:
        """All that it computes is known by now, so this plan can use what that frees or caches."""
        for sequence in self._unsettled:
            self.cache.settle(sequence)
        for request in self._at_their_end:
            if self.running.pop(request.id, None):
                self._ending[request.id] = request
                for sequence in request.sequences:
                    self.cache.free(sequence)
        self._unsettled, self._at_their_end = [], []

    def _all_generating_need_the_host(self) -> bool:
        """Then a step without them would put them all off, where waiting for the commit costs each very little."""
        is_any_waiting = False
        for request in self.running.values():
            if not request.needs_the_host:
                if request.is_generating:
                    return False
            elif request.sequences[0].num_pending:
                is_any_waiting = True
        return is_any_waiting

    def _schedule(self, request: Request) -> bool:
        """Give the request this step's chunks. False if it cannot go on without blocks that others hold."""
        sequences = request.sequences
        if self.limits.rope_switch:
            self._follow_rope_switch(request)
        for sequence in sequences:
            if len(sequence.token_ids) + sequence.num_pending - sequence.num_computed > 1:
                return self._catch_up(request)
        if len(sequences) > self._budget:
            return True
        if not self.cache.reserve_next_tokens(sequences):
            return False
        for sequence in sequences:
            self._add_chunk(sequence, sequence.num_computed + 1)
        return True

    def _catch_up(self, request: Request) -> bool:
        cache = self.cache
        if cache.is_fetching(request):
            return True
        num_chunks = len(self._chunks)
        lacks_room = False
        num_skipped = sum([cache.take_cached(sequence) for sequence in request.sequences])
        if not request.was_preempted:
            request.num_cached_tokens += num_skipped
            self.stats.num_cached_tokens += num_skipped
        # Several sequences take their last token in one step, since beams are ranked against each other.
        num_held_back = 1 if len(request.sequences) > 1 else 0
        for sequence in request.sequences:
            budget = self._budget - self._num_later_sequences(request)
            end = request.chunk_end(min(sequence.num_tokens - num_held_back, sequence.num_computed + budget))
            if end <= sequence.num_computed:
                continue
            key = cache.next_key(sequence)
            if key in self._keys_under_way:
                continue  # another sequence is computing that block, so it is a prefix hit in the next step
            end = request.chunk_end(min(end, cache.room(sequence)))
            if end <= sequence.num_computed:
                lacks_room = True
                continue
            if key:
                self._keys_under_way.add(key)
            cache.reserve(sequence, end)
            self._add_chunk(sequence, end)
        return len(self._chunks) > num_chunks or not lacks_room

    def _num_later_sequences(self, request: Request) -> int:
        """Sequences that began to answer while this request waited for a prefix. Its chunks leave each a token."""
        if request.id not in self._later_sequences:
            count = 0
            for other in reversed(self.running.values()):
                self._later_sequences[other.id] = count
                if other is request:
                    break
                count += len(other.sequences) if other.is_generating else 0
        return self._later_sequences[request.id]

    def _add_chunk(self, sequence: Sequence, end: int) -> None:
        request = sequence.request
        start = sequence.num_computed
        num_known = len(sequence.token_ids)
        token_ids = sequence.token_ids[start:end]
        if end > num_known:
            token_ids.append(sequence.placeholder)
        chunk = Chunk(token_ids, start, sequence.block_tables, sequence.rope_offset, sequence.state, sequence, end)
        chunk.adapter = request.adapter
        self._chunks.append(chunk)
        self._budget -= end - start
        sequence.num_computed = end
        if request.num_scored < request.num_to_score:
            chunk.scored = range(max(start, request.num_scored), min(end, request.num_to_score))
            request.num_scored += len(chunk.scored)
        if end == num_known + sequence.num_pending:
            if request.max_tokens:
                chunk.samples = (sequence,) if request.is_generating else self._fork_samples(sequence)
            for sample in chunk.samples:
                sample.num_pending += 1
                sample.placeholder = ~self._num_sampled
                self._num_sampled += 1
            is_last = end + 1 >= request.num_prompt_tokens + request.max_tokens
            if is_last and self._proposer and len(request.sequences) > 1:  # drafts may have left the others behind
                request.needs_the_host = True
            if is_last and not (chunk.samples and request.needs_the_host):
                self._at_their_end.append(request)
        if end // self.limits.block_size > sequence.num_published:
            self._unsettled += chunk.samples or (sequence,)

    def _fork_samples(self, parent: Sequence) -> list[Sequence]:
        """With the prompt's last chunk, whose blocks they all share. Beams fork once they are ranked."""
        request = parent.request
        request.is_generating = True
        children = [parent.copy() for _ in range(0 if request.params.use_beam_search else request.params.width - 1)]
        for index, child in enumerate(children, 1):
            child.index = index
            self.cache.fork(parent, child)
        request.sequences = [parent, *children]
        return request.sequences[:]

    def _admit(self) -> None:
        num_seqs = sum([request.params.width for request in self.running.values()])
        # A few blocks of each pool stay free, or a newcomer would be preempted at once.
        spare = [group.pool.num_free - group.pool.num_blocks // 100 for group in self.cache.groups]
        while self.waiting and self._budget:
            if (request := self._adapter_queue.next(self.waiting, self.running.values())) is None:
                return
            num_seqs += request.params.width
            if num_seqs > self.limits.max_num_seqs:
                return
            if self.limits.rope_switch:
                self._follow_rope_switch(request)
            for index, group in enumerate(self.cache.groups):
                spare[index] = min(spare[index], group.pool.num_free) - self.cache.blocks_to_start(request, group)
            if (min(spare) < 0 and self.running) or not self.cache.admit(request):
                return
            self.running[request.id] = self.waiting.pop(request.id)
            self._schedule(request)
            self.cache.release_host_blocks(request)

    def _preempt(self, request: Request) -> None:
        num_blocks = self.cache.num_full_blocks(request)
        if self._preemption_mode == "swap" or (
            self._preemption_mode == "auto" and self._cost_model.swap_is_cheaper(num_blocks, self.limits.block_size)
        ):
            self.stats.num_swapped_blocks += self.cache.swap_out(request)
        for sequence in request.sequences:
            self.cache.free(sequence, will_resume=True)
        request.was_preempted = True
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        self.stats.num_preemptions += 1

    def _add_drafts(self, proposer: Proposer) -> None:
        """Drafts get only the tokens and the blocks that nobody else wanted."""
        chunks = [
            chunk
            for chunk in self._chunks
            if chunk.samples and chunk.sequence.num_generated and chunk.end - chunk.start == 1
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
            if self.limits.num_states:
                end = min(end, chunk.end + self.limits.max_drafts)
            chunk.num_drafts = min(length, self._budget, end - chunk.end)
            chunk.draft = draft[: chunk.num_drafts]
            self.cache.reserve_draft(sequence, chunk.num_drafts)
            sequence.num_computed += chunk.num_drafts
            self._budget -= chunk.num_drafts
            self.stats.num_draft_tokens += chunk.num_drafts

    def _end(self, request: Request, updates: list[Update]) -> None:
        self.abort(request.id)
        updates[-1].is_last = True

    def _finish_unanswered(self, request: Request) -> list[Update]:
        sequence = request.sequences.pop()
        self.cache.settle(sequence)
        self.cache.free(sequence)
        sequence.finish("length")
        return [request.update(sequence, index) for index in range(request.params.n)]

    def _follow_rope_switch(self, request: Request) -> None:
        switch = self.limits.rope_switch or 0
        for sequence in request.sequences:
            if sequence.num_tokens > switch and not sequence.rope_offset:
                self.cache.free(sequence)
                sequence.rope_offset, sequence.block_keys = switch, []
                request.was_preempted |= request.is_generating


def _fault(sequence: Sequence, choices: abc.Sequence[Choice]) -> NybbleError | None:
    if sequence.matcher and (reason := sequence.matcher.error):
        return grammar_error(reason, "structured_outputs")
    # One bad value in a sequence's cache spoils every row after it, so the last row tells.
    scored = choices or (() if sequence.request.keeps_logits else sequence.request.scores)
    return EngineError(NOT_FINITE) if scored and math.isnan(scored[-1].logprob) else None
