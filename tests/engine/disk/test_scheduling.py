"""What is read and written, and when. The simulation checks the pools and every cache read at every step."""

import random
from collections import Counter
from functools import partial

import pytest

from nybble import SamplingParams
from nybble.engine.disk import cache_manager, store
from nybble.engine.limits import CacheGroup
from tests.engine.disk.simulation import DiskSimulation, Folder
from tests.engine.simulation import VOCAB_SIZE, chain, expected_sample, limits_of
from tests.engine.test_scheduler_properties import run_workload

KINDS = {
    "full": limits_of(),
    "window": limits_of(window=6),
    "both": limits_of(other_groups=[CacheGroup(6, 12)]),
    "hybrid": limits_of(num_states=12),
}
every_kind = pytest.mark.parametrize("limits", KINDS.values(), ids=KINDS)


def tokens(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(1, VOCAB_SIZE) for _ in range(count)]


def add(simulation, prompt, max_tokens=1, **options):
    return simulation.add(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True), **options)


def after_a_restart(limits, folder, prompt, max_tokens=1, **options):
    """The tokens that it skipped."""
    simulation = DiskSimulation(limits, folder=folder, staged=8)
    request = add(simulation, prompt, max_tokens, **options)
    [[answer]] = simulation.drain()
    assert answer[:1] == expected_sample(limits, prompt, 1, 0)
    assert simulation.scheduler.stats.num_disk_cached_tokens == request.num_cached_tokens
    return request.num_cached_tokens


def run_until(simulation, is_reached):
    for _ in range(200):
        if is_reached():
            return
        simulation.step()
    raise AssertionError("never reached")


class Unreliable(DiskSimulation):
    def run_threads(self):
        folder, rng = self.folder, self.rng
        if folder.files and rng.random() < 0.15:
            name = rng.choice(list(folder.files))
            rng.choice([folder.files.pop, folder.damaged.add])(name)
        folder.is_full = rng.random() < 0.05
        super().run_threads()


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(40), marks=pytest.mark.long), pytest.param(range(40, 1500), marks=pytest.mark.slow)]
)
def test_random_workloads_over_restarts_with_a_slow_and_faulty_disk(seeds, monkeypatch):
    monkeypatch.setattr(cache_manager, "SNAPSHOT_TOKENS", 16)
    reached = Counter()
    for seed in seeds:
        folder = Folder()
        for start, speeds in enumerate([(1, 9), (0, 0, 1, 3, 9)]):
            kind = partial(Unreliable, folder=folder, seed=start, speeds=speeds, staged=1 + seed % 3)
            try:
                reached.update(run_workload(seed, kind))
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
    for event in ("cached_tokens", "read_blocks", "failed_reads", "written_blocks", "dropped_blocks"):
        assert reached[f"num_disk_{event}"] > 10
    assert min(reached["num_preemptions"], reached["aborted"], reached["num_overlapped_steps"]) > 10


@every_kind
def test_a_prompt_and_its_answer_are_hits_after_a_restart(limits):
    folder, prompt = Folder(), tokens(30)
    simulation = DiskSimulation(limits, folder=folder, staged=8)
    add(simulation, prompt, 20)
    [[answer]] = simulation.drain()
    assert after_a_restart(limits, folder, prompt) == 28
    assert after_a_restart(limits, folder, prompt + answer + tokens(9, 1)) == 48
    assert after_a_restart(limits, folder, prompt, salt=b"another user") == 0


@pytest.mark.parametrize(("kind", "num_reads"), [("full", 10), ("window", 2), ("both", 12), ("hybrid", 11)])
def test_requests_that_come_together_read_what_they_attend_to_once(kind, num_reads):
    folder, prompt = Folder(), tokens(41)
    after_a_restart(KINDS[kind], folder, prompt)
    simulation = DiskSimulation(KINDS[kind], folder=folder)
    requests = [add(simulation, prompt) for _ in range(3)]
    simulation.drain()
    assert [request.num_cached_tokens for request in requests] == [40] * 3
    assert folder.num_reads == num_reads and simulation.scheduler.stats.num_disk_written_blocks == 0


@pytest.mark.parametrize("kind", ["full", "window", "both"])
def test_a_prompt_may_part_anywhere(kind):
    folder, prompt = Folder(), tokens(50)
    after_a_restart(KINDS[kind], folder, prompt)
    assert after_a_restart(KINDS[kind], folder, [*prompt[:22], 0, *prompt[22:]]) == 20


def test_a_hybrid_goes_back_to_a_regular_snapshot_and_keeps_one_where_the_prompts_parted(monkeypatch):
    monkeypatch.setattr(cache_manager, "SNAPSHOT_TOKENS", 16)
    limits, folder, prompt = limits_of(num_states=12, max_num_batched_tokens=14), Folder(), tokens(60)
    after_a_restart(limits, folder, prompt)
    assert after_a_restart(limits, folder, [*prompt[:41], 0, *tokens(20, 1)]) == 32
    assert after_a_restart(limits, folder, [*prompt[:41], 0, *tokens(20, 2)]) == 40


@every_kind
def test_a_file_that_goes_bad_after_the_lookup_is_a_miss_and_is_written_again(limits):
    folder, prompt = Folder(), tokens(41)
    after_a_restart(limits, folder, prompt)
    for name in list(folder.files):
        simulation = DiskSimulation(limits, folder=folder, staged=8)
        request = add(simulation, prompt)
        simulation.step()
        assert request.id in simulation.scheduler.waiting
        folder.damaged = {name}
        assert simulation.drain() == [[expected_sample(limits, prompt, 1, 0)]]
        assert (request.num_cached_tokens < 40) == bool(simulation.scheduler.stats.num_disk_failed_reads)
        assert name in folder.files
        folder.damaged.clear()
    assert after_a_restart(limits, folder, prompt) == 40


def test_one_bad_block_costs_one_chunk():
    limits, folder, prompt = limits_of(max_num_batched_tokens=8), Folder(), tokens(41)
    after_a_restart(limits, folder, prompt)
    folder.damaged = {list(folder.files)[2]}
    simulation = DiskSimulation(limits, folder=folder)
    add(simulation, prompt)
    simulation.drain()
    assert [chunk[1:] for plan in simulation.plans for chunk in plan] == [(8, 16), (40, 41)]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_stream_goes_on_in_every_step_while_another_request_waits_for_the_disk(overlaps):
    limits, folder, prompt = KINDS["full"], Folder(), tokens(41)
    after_a_restart(limits, folder, prompt)
    simulation = DiskSimulation(limits, folder=folder, speeds=(0, 1), overlaps=overlaps)
    add(simulation, [1], 62)
    request = add(simulation, prompt)
    run_until(simulation, lambda: request.id in simulation.ended)
    assert request.num_cached_tokens == 40 and len(simulation.plans) > 10
    assert all(plan[0][0] == 0 for plan in simulation.plans)


def test_a_prompt_is_on_disk_before_its_answer_ends_and_decoding_writes_nothing():
    limits, folder, prompt = KINDS["full"], Folder(), tokens(21)
    simulation = DiskSimulation(limits, folder=folder, staged=8)
    add(simulation, prompt, 40)
    run_until(simulation, lambda: len(simulation.outputs[0][0]) == 30)
    assert {name: memoryview(data).cast("q")[-1] for name, data in folder.files.items()} == dict(
        zip(folder.files, chain(prompt, 0)[3::4], strict=True)
    )


@every_kind
def test_an_aborted_prompt_is_resumed(limits):
    folder, prompt = Folder(), tokens(60)
    simulation = DiskSimulation(limits, folder=folder, staged=8)
    request = add(simulation, prompt)
    run_until(simulation, lambda: request.sequences[0].num_computed == 48)
    simulation.scheduler.abort(request.id)
    simulation.drain()
    assert after_a_restart(limits, folder, prompt) == (32 if limits.num_states else 48)


def test_a_hit_in_memory_writes_what_the_disk_has_lost():
    limits, folder, prompt = KINDS["hybrid"], Folder(), tokens(41)
    simulation = DiskSimulation(limits, folder=folder)
    add(simulation, prompt)
    simulation.drain()
    before, folder.files = folder.files, {}
    add(simulation, prompt)
    simulation.drain()
    assert folder.files == before and not folder.num_reads


def test_a_private_request_neither_reads_nor_writes():
    folder = Folder()
    simulation = DiskSimulation(KINDS["hybrid"], folder=folder, prefix_caching=False, speeds=(0,))
    add(simulation, tokens(41), 20)
    simulation.drain()
    assert not any(threads.queue for threads in simulation.threads)


@pytest.mark.parametrize("num_steps", [1, 2, 4])
def test_a_disk_that_stops_answering_is_done_without_until_it_answers(monkeypatch, num_steps):
    limits, folder, prompt = KINDS["full"], Folder(), tokens(41)
    after_a_restart(limits, folder, prompt)
    simulation = DiskSimulation(limits, folder=folder)
    request = add(simulation, prompt, 9)
    for step in range(20):
        simulation.speeds = (99,) if step < num_steps - 1 else (0,)
        simulation.step()
    assert simulation.outputs == [[[]]]
    monkeypatch.setattr(store, "PATIENCE_S", 0)
    assert simulation.drain()[0][0][:1] == expected_sample(limits, prompt, 1, 0)
    assert request.num_cached_tokens < 40 and simulation.scheduler.cache.pool.num_used == 0
    monkeypatch.undo()
    simulation.speeds = (99,)
    add(simulation, tokens(41, 1))
    simulation.drain()
    assert after_a_restart(limits, folder, tokens(41, 1)) == 40


@pytest.mark.parametrize("num_steps", range(2, 9))
def test_clearing_in_the_middle_of_transfers_mixes_no_buffers(num_steps):
    limits, folder = KINDS["full"], Folder()
    after_a_restart(limits, folder, tokens(41))
    simulation = DiskSimulation(limits, folder=folder, speeds=(1,))
    add(simulation, tokens(41, 1))
    add(simulation, tokens(41))
    for step in range(num_steps):
        simulation.speeds = (1,) if step < num_steps - 2 else (0,)
        simulation.step()
    simulation.scheduler.clear()
    simulation.speeds = (0, 0, 1)
    simulation.step()
    simulation.threads[2].run(1)  # the job that waits for the old threads
    add(simulation, tokens(41, 2))
    add(simulation, tokens(41))
    simulation.drain()
    assert [after_a_restart(limits, folder, tokens(41, seed)) == 40 for seed in range(3)] == [True, False, True]
