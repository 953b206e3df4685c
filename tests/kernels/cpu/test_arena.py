import mmap
import weakref

import torch

from nybble.kernels.cpu import arena


def test_tensors_are_aligned_and_apart_across_regions(monkeypatch):
    monkeypatch.setattr(arena, "REGION_BYTES", 2**18)
    memory = arena.Arena()
    sizes = [70001, 70003, 100, 200000, 2**19, 70005, 70007]
    tensors = [memory.allocate((size,), torch.uint8).fill_(index) for index, size in enumerate(sizes)]
    assert [tensor.unique().tolist() for tensor in tensors] == [[index] for index in range(len(sizes))]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert tensors[1].data_ptr() - tensors[0].data_ptr() == 70016


def test_a_region_goes_with_its_last_tensor(monkeypatch):
    regions, system_mmap = weakref.WeakSet(), mmap.mmap

    def watched_mmap(*arguments, **options):
        regions.add(region := system_mmap(*arguments, **options))
        return region

    monkeypatch.setattr(mmap, "mmap", watched_mmap)
    memory = arena.Arena()
    tensors = [memory.allocate((300, 300), torch.float16) for _ in range(2)]
    for num_regions in (1, 0):
        tensors.pop()
        assert len(regions) == num_regions
