"""Random workloads. The simulation checks the pool and every cache read at every step."""

import random
from collections import Counter
from dataclasses import asdict

import pytest

from nybble import RequestError, SamplingParams
from nybble.engine.limits import CacheGroup, window_blocks
from tests.engine.simulation import VOCAB_SIZE, Simulation, SloppyProposer, expected_sample, limits_of


def random_simulation(rng, kind=Simulation):
    block_size, num_blocks, window = rng.choice([1, 2, 4, 8]), rng.randint(6, 24), rng.choice([None, None, 3, 6])
    num_seqs = rng.randint(1, 10)
    narrow = CacheGroup(reach := rng.choice([2, 5]), window_blocks(reach, block_size) + rng.choice([0, 3, 20]), 5)
    num_states = rng.choice([0, num_seqs + rng.choice([1, 4, 30])])
    limits = limits_of(
        other_groups=rng.choice([(), (narrow,)]),
        num_states=num_states,
        num_host_states=rng.choice([0, 2, 10, 10]),
        max_drafts=rng.choice([1, 4, 8]),
        block_size=block_size,
        num_blocks=num_blocks,
        max_model_len=64 if window else min(64, num_blocks * block_size),
        max_num_seqs=num_seqs,
        max_num_batched_tokens=rng.randint(num_seqs, 24),
        num_host_blocks=rng.choice([0, 3, 40]),
        window=window,
        rope_switch=rng.choice([None, None, 14]),
    )
    proposer = rng.choice([None, SloppyProposer(), SloppyProposer(next_length=3)])
    mode = rng.choice(["swap", "recompute", "auto"])
    return kind(limits, mode, proposer, prefix_caching=rng.random() < 0.8, overlaps=rng.random() < 0.7)


def random_request(rng, stems):
    prompt = rng.choice(stems)[: rng.randint(0, 30)] + [rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(1, 6))]
    kind = rng.choice([{}, {}, {}, {"n": rng.randint(2, 4)}, {"n": rng.randint(1, 3), "use_beam_search": True}])
    scored = rng.choice([None, None, None, 0])
    return prompt, SamplingParams(max_tokens=rng.choice([0, 1, 5, 12, 25, None]), prompt_logprobs=scored, **kind)


def run_workload(seed, kind=Simulation):
    rng = random.Random(seed)
    simulation, prompts, aborted = random_simulation(rng, kind), [], set()
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(30)] for _ in range(2)]

    def maybe_abort():
        if prompts and rng.random() < 0.06 and (victim := rng.randrange(len(prompts))) not in simulation.ended:
            simulation.scheduler.abort(victim)
            aborted.add(victim)

    for _ in range(40):
        for _ in range(rng.choice([0, 0, 1, 3])):
            prompt, params = random_request(rng, stems)
            try:
                simulation.add(prompt, params)
                prompts.append(prompt)
            except RequestError:
                continue
        maybe_abort()
        simulation.step(between=maybe_abort)
    simulation.drain()

    assert sorted([*simulation.ended, *aborted]) == list(range(len(prompts)))
    assert all(each.pool.num_used == each.host.num_used == 0 for each in simulation.scheduler.cache.groups)
    for request, prompt, outputs in zip(simulation.requests, prompts, simulation.outputs, strict=True):
        if request.id not in aborted:
            assert outputs == expected_outputs(simulation.limits, request, prompt)
            assert [choice.token_id for choice in request.scores] == list(range(request.num_to_score))
    stats = asdict(simulation.scheduler.stats) | {"aborted": len(aborted)}
    accepted = stats["num_accepted_tokens"] if simulation.limits.num_states else 0
    return stats | {"states swapped in": simulation.num_states_swapped_in, "accepted with states": accepted}


def expected_outputs(limits, request, prompt):
    if not request.params.use_beam_search:
        return [expected_sample(limits, prompt, request.max_tokens, sample) for sample in range(request.params.n)]
    alone = Simulation(limits_of(max_num_batched_tokens=64, num_blocks=64, rope_switch=limits.rope_switch))
    alone.add(prompt, SamplingParams(n=request.params.n, use_beam_search=True, max_tokens=request.max_tokens))
    return alone.drain()[0]


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.slow)])
def test_no_block_leaks_none_is_written_while_shared_and_every_request_ends(seeds):
    reached = Counter()
    for seed in seeds:
        try:
            reached.update(run_workload(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    for event in (
        "aborted",
        "states swapped in",
        "accepted with states",
        "num_overlapped_steps",
        "num_preemptions",
        "num_swapped_blocks",
        "num_cached_tokens",
        "num_accepted_tokens",
    ):
        assert reached[event] > 50
    assert reached["num_draft_tokens"] > reached["num_accepted_tokens"] + 50
