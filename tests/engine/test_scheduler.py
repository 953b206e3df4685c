import subprocess
import sys

import pytest

from nybble import RequestError, SamplingParams
from nybble.engine.limits import CacheGroup
from tests.engine.simulation import Simulation, SloppyProposer, limits_of


def forever(max_tokens, **settings):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)


def test_a_long_prompt_is_cut_and_never_stalls_a_stream():
    simulation = Simulation(limits_of(max_num_batched_tokens=9))
    simulation.add([1, 2], forever(20))
    simulation.step()
    simulation.add([3] * 20, forever(1))
    simulation.drain()
    assert simulation.plans[1:4] == [[(0, 2, 3), (1, 0, 8)], [(0, 3, 4), (1, 8, 16)], [(0, 4, 5), (1, 16, 20)]]


def test_a_long_prompt_that_waited_for_its_prefix_stalls_no_later_stream():
    simulation = Simulation(limits_of())
    for prompt in ([5] * 8 + [1], [5] * 8 + [2] * 50):
        simulation.add(prompt, forever(1))
    simulation.add([3], forever(6))
    simulation.drain()
    assert [plan[-1] for plan in simulation.plans] == [(2, start, start + 1) for start in range(6)]


def test_prompts_that_arrive_together_compute_their_shared_start_once():
    simulation = Simulation(limits_of(max_num_batched_tokens=64))
    requests = [simulation.add([5] * 12 + [tail], forever(1)) for tail in (1, 2, 3)]
    simulation.drain()
    assert sum(end - start for plan in simulation.plans for _, start, end in plan) == 12 + 3
    assert [request.num_cached_tokens for request in requests] == [0, 12, 12]


def test_salts_keep_prefixes_apart():
    simulation = Simulation(limits_of())
    requests = [simulation.add([5] * 9, forever(1), salt) for salt in (b"a", b"b", b"a")]
    simulation.drain()
    assert [request.num_cached_tokens for request in requests] == [0, 0, 8]


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation, hits = Simulation(limits_of(num_blocks=5, max_model_len=20)), []
    for token in (1, 2, 1, 3, 1, 2):
        request = simulation.add([token] * 9, forever(1))
        simulation.drain()
        hits.append(request.num_cached_tokens)
    assert hits == [0, 0, 8, 0, 8, 0]


def test_samples_store_their_prompt_once():
    simulation = Simulation(limits_of())
    simulation.add([5] * 14, forever(2, n=4))
    simulation.drain()
    assert simulation.plans[0] == [(0, 0, 14)]
    assert simulation.scheduler.stats.peak_used_blocks == 3 + 4


def test_the_latest_request_is_preempted_and_nothing_overtakes_it():
    simulation = Simulation(limits_of(num_blocks=8, max_model_len=32))
    simulation.add([1] * 8, forever(20))
    simulation.add([2] * 8, forever(20))
    while not simulation.scheduler.stats.num_preemptions:
        simulation.step()
    simulation.add([3], forever(1))
    simulation.step()
    assert list(simulation.scheduler.running) == [0] and list(simulation.scheduler.waiting) == [1, 2]


@pytest.mark.parametrize(("num_host_blocks", "num_computed_again"), [(8, 0), (2, 8), (0, 16)])
def test_swapping_saves_as_much_computing_as_the_host_holds(num_host_blocks, num_computed_again):
    simulation = Simulation(limits_of(num_blocks=8, max_model_len=32, num_host_blocks=num_host_blocks), "swap")
    simulation.add([1] * 8, forever(24))
    simulation.add([2] * 8, forever(12))
    simulation.drain()
    computed = sum(end - start for plan in simulation.plans for request, start, end in plan if request == 1)
    assert computed == 19 + num_computed_again


@pytest.mark.parametrize("prompt_length", [1, 8, 9, 10, 11])
@pytest.mark.parametrize("n", [1, 2])
def test_a_swapped_state_resumes_at_its_token_and_computes_nothing_again(prompt_length, n):
    def computed(num_host_states):
        limits = limits_of(num_host_blocks=8, num_states=9, num_host_states=num_host_states)
        simulation = Simulation(limits, "swap")
        simulation.add(prompt := [1] * prompt_length, SamplingParams(max_tokens=9, ignore_eos=True, n=n))
        while not (simulation.outputs[0][0][1:]):
            simulation.step()
        scheduler = simulation.scheduler
        scheduler._settle_last_plan()
        scheduler._preempt(scheduler.running.popitem()[1])
        for pool in (scheduler.cache.pool, scheduler.cache.states.pool):  # as if others had used all of the device
            for block in [pool.allocate() for _ in range(pool.num_free)]:
                pool.release(block)
        assert [len(answer) for answer in simulation.drain()[0]] == [9] * n
        return sum(end - start for plan in simulation.plans for _, start, end in plan) - len(prompt)

    assert computed(num_host_states=2) == 8 * n < computed(num_host_states=0)


def test_an_answer_leaves_a_snapshot_though_its_drafts_pass_over_the_end_of_a_block():
    for length in range(1, 12):
        simulation = Simulation(limits_of(num_states=9, max_drafts=6), proposer=SloppyProposer())
        simulation.add(prompt := [1] * length, forever(36 - length))
        [[answer]] = simulation.drain()
        next_turn = simulation.add([*prompt, *answer, 2], forever(3))
        simulation.drain()
        assert next_turn.num_cached_tokens == 32 and simulation.scheduler.stats.num_accepted_tokens


def test_a_window_lets_a_sequence_outgrow_the_pool():
    simulation = Simulation(limits_of(num_blocks=3, window=8))
    simulation.add([1] * 30, forever(30))
    assert len(simulation.drain()[0][0]) == 30


@pytest.mark.parametrize("window", [6, 8])
@pytest.mark.parametrize("num_steps", range(4, 8))
def test_a_swapped_window_resumes_from_its_last_full_block(window, num_steps):
    simulation = Simulation(limits_of(window=window, num_host_blocks=8), "swap", prefix_caching=False)
    simulation.add([1] * 13, forever(20))
    for _ in range(num_steps):
        simulation.step()
    scheduler = simulation.scheduler
    scheduler._settle_last_plan()
    scheduler._preempt(scheduler.running.popitem()[1])
    simulation.step()
    assert simulation.plans[-1] == [(0, 16, 13 + num_steps)]


def test_a_long_answer_leaves_its_prompts_window_cached():
    simulation = Simulation(limits_of(other_groups=(CacheGroup(8, 8),)))
    simulation.add(prompt := [1] * 13, forever(44))
    [[answer]] = simulation.drain()
    requests = [simulation.add(prompt + tail, forever(1)) for tail in ([2], [*answer, 2])]
    simulation.drain()
    assert [each.num_cached_tokens for each in requests] == [12, 56]


def test_samples_that_could_never_fit_are_refused_at_once():
    simulation = Simulation(limits_of(num_blocks=10, max_model_len=40))
    with pytest.raises(RequestError, match="enough for 4 sequences of 7 new tokens"):
        simulation.add([1] * 9, forever(8, n=4))
    simulation.add([1] * 9, forever(None, n=4))
    assert [len(tokens) for tokens in simulation.drain()[0]] == [7] * 4


def test_scheduling_imports_no_torch():
    code = "import sys, nybble.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
