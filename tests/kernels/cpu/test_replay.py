"""A graph holds only addresses, so a replay must follow whatever its input tensors hold by then."""

from dataclasses import replace

import torch

from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.cpu.backend import CpuBackend
from tests.kernels.inputs import make_batch, random_lora


def check_replay(backend, step, change):
    before, graph = step(), backend.capture(step)
    change()
    assert torch.equal(graph.replay(), step()) and not torch.equal(graph.result, before)


def test_slots_and_ranks():
    backend, x, slots = CpuBackend(2), torch.randn(6, 16), torch.full((6,), -1, dtype=torch.int32)
    lora = random_lora(16, (8, 16), [(4, 4), (2, 3)], torch.float32)
    ranks = lora.ranks.clone()
    lora.ranks.zero_()

    def load_adapters():
        lora.ranks.copy_(ranks)
        slots.copy_(torch.tensor([1, 0, -1, 1, 1, 0]))

    check_replay(backend, lambda: backend.add_lora(backend.add(x), x, lora, slots), load_adapters)


def test_visible_ends():
    backend, qkv, ends = CpuBackend(2), torch.randn(5, 24), torch.arange(1, 6, dtype=torch.int32)
    cache = backend.new_cache(CacheSpec(1, 8, "float16"), 1, 16)
    batch = replace(make_batch([(0, 5)], [[0]], 16, "cpu"), visible_ends=ends)

    def attend():
        return backend.attention(backend.rope_write(qkv, HeadTransform(), cache, batch), cache, batch, 1.0, None)

    check_replay(backend, attend, lambda: ends.fill_(5))
