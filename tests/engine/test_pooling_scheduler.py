from array import array

from nybble.engine.limits import CacheGroup, Limits
from nybble.engine.pooling.params import PoolingSettings
from nybble.engine.pooling.scheduler import PoolingScheduler, Text


def steps_of(lengths, can_chunk, aborted=()):
    sizes = {"max_model_len": 99, "max_num_seqs": 3, "max_num_batched_tokens": 16, "block_size": 4}
    scheduler, steps = PoolingScheduler(Limits(vocab_size=1, groups=(CacheGroup(None, 4),), **sizes), can_chunk), []
    for index, length in enumerate(lengths):
        scheduler.add(Text(index, array("i", [0] * length), PoolingSettings(True)))
    while scheduler.short or scheduler.long:
        texts, chunk = scheduler.plan()
        steps.append((texts[0].request_id, chunk.start, chunk.stop) if chunk else [text.request_id for text in texts])
        for request_id in aborted:
            scheduler.abort(request_id)
    return steps


def test_whole_texts_are_packed_in_order():
    assert steps_of([5, 7, 1, 40, 1, 1, 1, 1], can_chunk=False) == [[0, 1], [2], [3], [4, 5, 6], [7]]


def test_a_long_text_takes_turns_with_the_short_ones():
    assert steps_of([40, 16, 9], can_chunk=True) == [(0, 0, 16), [1], (0, 16, 32), [2], (0, 32, 40)]


def test_an_aborted_text_runs_no_further():
    assert steps_of([40, 20, 3, 3], can_chunk=True, aborted=[0, 2]) == [(0, 0, 16), [3], (1, 0, 16), (1, 16, 20)]
