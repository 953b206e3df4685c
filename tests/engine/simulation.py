"""A scheduler with a make-believe model. Each slot holds a hash of the tokens up to it, so any wrong block shows."""

import random
from array import array
from collections import Counter

from nybble.engine.cost_model import CostModel
from nybble.engine.limits import CacheGroup, Limits
from nybble.engine.outputs import Choice
from nybble.engine.plan import Result
from nybble.engine.request import Request, Sequence
from nybble.engine.scheduler import Scheduler
from nybble.engine.search import num_beam_candidates

VOCAB_SIZE, END = 12, 0


def limits_of(window=None, num_blocks=64, num_host_blocks=0, other_groups=(), **changes):
    settings = {"max_model_len": 64, "max_num_seqs": 8, "max_num_batched_tokens": 16, "block_size": 4}
    groups = CacheGroup(window, num_blocks, num_host_blocks), *other_groups
    return Limits(vocab_size=VOCAB_SIZE, groups=groups, **{**settings, **changes})


def chain(token_ids, rope_offset):
    states = [rope_offset]
    for token_id in token_ids:
        states.append(hash((states[-1], token_id)))
    return states[1:]


def next_token(state, sample):
    return hash((state, sample)) % VOCAB_SIZE


def expected_sample(limits, prompt, max_tokens, sample):
    """With no scheduler and no blocks."""
    tokens, switch = list(prompt), limits.rope_switch or 0
    while len(tokens) < len(prompt) + max_tokens and END not in tokens[len(prompt) :]:
        tokens.append(next_token(chain(tokens, switch * (len(tokens) > switch))[-1], sample))
    return tokens[len(prompt) :]


class SloppyProposer:
    """Drafts the right tokens, but for a mistake now and then."""

    def __init__(self, next_length=None):
        """With a `next_length` it chooses a step ahead, as for a head, and often pauses."""
        self.rng, self.next_length = random.Random(0), next_length

    def propose(self, chunks, num_planned_tokens):
        drafts, length = [], self.next_length
        if length is not None and self.rng.random() < 0.4:
            self.next_length = self.rng.choice([0, 0, 2, 6])
        for chunk in chunks:
            sequence, draft = chunk.sequence, []
            for _ in range(self.rng.randrange(7) if length is None else length):
                right = next_token(chain([*sequence.token_ids, *draft], sequence.rope_offset)[-1], sequence.index)
                draft.append(right if self.rng.random() < 0.7 else self.rng.randrange(VOCAB_SIZE))
            drafts.append((len(draft), draft))
        return drafts

    def observe(self, chunk, choices):
        pass


class Simulation:
    def __init__(self, limits, mode="recompute", proposer=None, prefix_caching=True, overlaps=False):
        self.limits, self.prefix_caching, self.overlaps = limits, prefix_caching, overlaps
        self.ahead, self.sampled, self.num_states_swapped_in = None, [], 0
        self.scheduler = Scheduler(limits, CostModel(), mode, proposer)
        self.device, self.host = {}, {}  # (group, block): {offset: hash}
        self.requests, self.outputs, self.ended, self.plans = [], [], [], []

    @property
    def has_work(self):
        return self.scheduler.has_work

    def add(self, prompt, params, salt=b""):
        max_tokens, request_id = self.limits.check(prompt, params), len(self.requests)
        salt = salt if self.prefix_caching else b"%d" % request_id
        ends = frozenset() if params.ignore_eos else frozenset([END])
        request = Request(request_id, params, len(prompt), max_tokens, ends, 0, salt, not self.prefix_caching)
        request.num_to_score = 0 if params.prompt_logprobs is None else len(prompt) - 1
        request.sequences.append(Sequence(request, array("i", prompt)))
        self.requests.append(request)
        self.outputs.append([[] for _ in range(params.n)])
        self.scheduler.add(request)
        return request

    def step(self, between=lambda: None):
        (plan, result), self.ahead = self.ahead or self.run(self.scheduler.plan()), None
        if self.overlaps and ((following := self.scheduler.plan(is_ahead=True)).chunks or following.moves):
            self.ahead = self.run(following)
        between()
        for update in self.scheduler.commit(plan, result):
            assert update.request_id not in self.ended
            self.outputs[update.request_id][update.index] += [choice.token_id for choice in update.choices]
            self.ended += [update.request_id] * update.is_last
        self.check_pool()

    def drain(self):
        for _ in range(5000):
            if not self.has_work:
                return self.outputs
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def run(self, plan):
        self.plans.append([(chunk.sequence.request.id, chunk.start, chunk.end) for chunk in plan.chunks])
        self.check_plan(plan)
        for move in plan.moves:
            self.move(*move)
        result = Result([], model_s=1e-3)
        for chunk in plan.chunks:
            self.forward(chunk, result)
        self.sampled = [choice.token_id for choice in result.choices]
        return plan, result

    def move(self, kind, source, target, group):
        content = (self.host if kind == "swap in" else self.device)[group, source]
        self.num_states_swapped_in += kind == "swap in" and group == len(self.limits.groups)
        (self.host if kind == "swap out" else self.device)[group, target] = dict(content)

    def held_for_the_disk(self, pool):
        return Counter()

    def forward(self, chunk, result):
        sequence, size = chunk.sequence, self.limits.block_size
        own = [token if token >= 0 else self.sampled[~token] for token in chunk.token_ids]
        assert len(own) == chunk.end - chunk.start
        states = chain([*sequence.token_ids[: chunk.start], *own, *chunk.draft], sequence.rope_offset)
        for group, table in enumerate(sequence.block_tables):
            window = self.limits.groups[group].window or chunk.start + 1
            for position in range(max(chunk.start - window + 1, 0), len(states)):
                block = self.device.setdefault((group, table[position // size]), {})
                if position >= chunk.start:
                    block[position % size] = states[position]
                assert block.get(position % size) == states[position], "attention would read another sequence's slot"
        if self.limits.num_states:
            # A state holds the hash at each position from which it can go on: the chunk's end, and each of its drafts.
            place = len(self.limits.groups), chunk.state
            is_right = not chunk.start or states[chunk.start - 1] in self.device[place].values()
            assert is_right, "a state from another place or sequence"
            assert len(chunk.draft) == chunk.num_drafts <= self.limits.max_drafts and (len(own) == 1 or not chunk.draft)
            self.device[place] = dict(
                enumerate(states[chunk.end - 1 :] + [0] * (self.limits.max_drafts - chunk.num_drafts))
            )
        if sequence.request.params.use_beam_search and chunk.samples:
            rated = [Choice(token, -(hash((states[-1], token)) % 9973) / 997) for token in range(VOCAB_SIZE)]
            rated.sort(key=lambda choice: -choice.logprob)
            result.candidates[len(result.choices)] = rated[: num_beam_candidates(sequence.request)]
        for sample in chunk.samples:
            result.choices += [Choice(next_token(state, sample.index), -1.0) for state in states[chunk.end - 1 :]]
        result.scores[chunk] = [Choice(position, -1.0) for position in chunk.scored]

    def check_plan(self, plan):
        size, cache = self.limits.block_size, self.scheduler.cache
        assert (
            sum(each.end - each.start + each.num_drafts for each in plan.chunks) <= self.limits.max_num_batched_tokens
        )
        assert sum(len(each.sequences) for each in self.scheduler.running.values()) <= self.limits.max_num_seqs
        for chunk in plan.chunks:
            assert chunk.end > chunk.start
            if cache.states:
                assert cache.states.pool.ref_counts[chunk.state] == max(len(chunk.samples), 1), "a shared state"
                assert not cache.states.pool.is_published(chunk.state), "a snapshot is overwritten"
            for group, table in zip(cache.groups, chunk.sequence.block_tables, strict=True):
                for position in range(chunk.start, chunk.end + chunk.num_drafts):
                    num_holders = group.pool.ref_counts[table[position // size]]
                    assert num_holders == max(len(chunk.samples), 1), "written while shared with other than its forks"
        order = [*self.scheduler.running, *self.scheduler.waiting]
        assert order == sorted(order), "not first come, first served"
        self.check_pool()

    def check_pool(self):
        cache, running, waiting = self.scheduler.cache, self.scheduler.running, self.scheduler.waiting
        live = [one for each in running.values() for one in each.sequences]
        assert not any(any(one.block_tables) or one.state for each in waiting.values() for one in each.sequences)
        pools = [(cache.states.pool, Counter(one.state for one in live if one.state))] if cache.states else []
        on_host = [held for each in waiting.values() for held in each.host_blocks]
        for index, group in enumerate(cache.groups):
            pools.append((group.pool, Counter(block for one in live for block in one.block_tables[index] if block)))
        for index, holder in enumerate(filter(None, [*cache.groups, cache.states])):
            pools.append((holder.host, Counter(block for at, block in on_host if at == index)))
        for pool, held in pools:
            held += self.held_for_the_disk(pool)
            assert {block: count for block, count in enumerate(pool.ref_counts) if count} == held
            untouched = range(pool._num_touched + 1, pool.num_blocks + 1)
            assert sorted([*held, *pool._empty, *pool._evictable, *untouched]) == list(range(1, pool.num_blocks + 1))
            assert pool.num_used == len(held)
