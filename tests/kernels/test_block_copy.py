import pytest
import torch


@pytest.mark.parametrize("block", [(2, 16, 300), (3, 5)], ids=["long", "odd"])
def test_blocks_go_to_the_host_and_back_to_other_places(backend, block):
    original = [torch.randn(6, *block), torch.randint(256, (6, *block), dtype=torch.uint8)]
    tensors = [tensor.to(backend.device, copy=True) for tensor in original]
    host = [torch.zeros(4, *block, dtype=tensor.dtype, pin_memory=backend.device.type == "cuda") for tensor in original]
    backend.copy_blocks(tensors, host, [(5, 1), (2, 3)])
    backend.copy_blocks(tensors, tensors, [(0, 2), (0, 5)])
    backend.copy_blocks(host, tensors, [(1, 3), (3, 4)])
    for got, before in zip(tensors, original, strict=True):
        assert torch.equal(got.cpu(), before[[0, 1, 0, 5, 2, 0]])


@pytest.mark.parametrize("sizes", [(16, 2056), (3, 8)], ids=["long", "odd"])
def test_the_hosts_blocks_may_lie_side_by_side(backend, sizes):
    original = [torch.randint(1, 256, (4, size), dtype=torch.uint8) for size in sizes]
    tensors = [tensor.to(backend.device, copy=True) for tensor in original]
    host = torch.zeros(3, sum(sizes), dtype=torch.uint8, pin_memory=backend.device.type == "cuda")
    backend.copy_blocks(tensors, host.split(sizes, 1), [(3, 0), (1, 2)])
    backend.copy_blocks(host.split(sizes, 1), tensors, [(0, 2), (2, 0)])
    assert torch.equal(torch.cat(tensors, 1).cpu(), torch.cat(original, 1)[[1, 1, 3, 3]])
    assert torch.equal(host[[0, 2]], torch.cat(original, 1)[[3, 1]]) and not host[1].any()
