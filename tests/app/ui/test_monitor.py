"""The Monitor's rates and its picture."""

import re
from collections import Counter
from types import SimpleNamespace

import pytest

from nybble.app.hosting.metrics import Metrics
from nybble.app.ui.monitor import view
from nybble.app.ui.monitor.history import History
from nybble.engine.block_pool import CACHED, FREE, SHARED, USED


def test_rates_span_a_switch_of_models():
    stats = Counter()
    history = History(SimpleNamespace(all_stats=lambda: [stats], metrics=Metrics()))
    for now_s, (model, total) in enumerate([("a", 500), ("a", 530), ("b", 0), ("b", 10), ("a", 550)]):
        stats["model"], stats["num_generated_tokens"] = model, total
        history.sample(2 * now_s)
    assert history.rates("num_generated_tokens") == [(-6, 15), (-4, 0), (-2, 5), (0, 10)]
    assert history.rate("num_generated_tokens", over_s=4) == 7.5
    assert history.mean_s("first_token", over_s=60) is None

    stats.update(num_draft_tokens=40, num_accepted_tokens=30, num_prompt_tokens=200, num_cached_tokens=20)
    drawn = view.summary([stats], history)
    assert all(text in drawn for text in ("75%", "30 of 40 tokens", "10%", "20 of 200 tokens"))


def test_each_resident_model_has_its_own_speed_drafts_and_expert_cache():
    every = [Counter(), Counter()]
    dict.update(every[0], model="moe", speculative_model="mtp", num_blocks=40, num_used_blocks=10)
    dict.update(every[1], model="dense", num_blocks=40)
    history = History(SimpleNamespace(all_stats=lambda: every, metrics=Metrics()))
    history.sample(0)
    every[0].update(num_generated_tokens=60, num_draft_tokens=50, num_accepted_tokens=40, offloaded_bytes=3e9)
    every[0].update(num_expert_hits=900, num_expert_misses=100, num_cpu_experts=70)
    every[1].update(num_generated_tokens=14)
    history.sample(2)
    model = SimpleNamespace(info=SimpleNamespace(generates=True, weights="gptq", bits=4), context=640)

    def text(stats):
        hosted = SimpleNamespace(stats=lambda: stats, model=model, seconds_until_unload=120, num_running=0)
        return " ".join(re.sub("<.*?>", " ", view.resident_row(hosted, False, history)).split())

    moe, dense = map(text, every)
    for expected in ("30 tokens/s", "from MTP 80% 40 of 50", "Expert cache hits 90% 900 of 1,000", "70 of the 100"):
        assert expected in moe
    assert all(expected in moe for expected in ("4-bit GPTQ", "3.0 GB offloaded", "25% in use", "unloads in 2 min"))
    assert "7 tokens/s" in dense and "Drafts" not in dense and "Expert" not in dense
    assert history.rate("num_generated_tokens", over_s=4) == 37


@pytest.mark.parametrize(("num_touched", "width"), [(3, 1), (512, 1), (513, 2), (5000, 16), (40000, 128)])
def test_every_block_that_is_not_free_is_in_the_picture(num_touched, width):
    states = bytes([SHARED, *[CACHED] * (num_touched - 2), USED]).ljust(40000, bytes([FREE]))
    cells, found = view.cells(states)
    assert found == width and len(cells) <= view.MAX_CELLS
    assert cells[0] == SHARED and cells[(num_touched - 1) // width] == USED
    drawn = view.blocks(states, {"model": "a", "block_size": 16, "kv_cache_dtype": "fp8", "kv_cache_bytes": 1})
    assert f"1 shared, 1 used, {num_touched - 2:,} cached, {40000 - num_touched:,} free" in drawn


def test_the_pools_of_windows_and_states_are_counted():
    groups = [{"window": window, "num_blocks": 40, "num_used_blocks": 7} for window in (None, 512)]
    stats = Counter(model="a", cache_groups=groups, num_states=20, num_used_states=3)
    assert "7 of 40 blocks for layers that see 512 tokens; 3 of 20 states" in view.blocks(bytes([USED]), stats)
