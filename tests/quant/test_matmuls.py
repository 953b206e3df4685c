"""Calibration's quick matmuls against float64, on whichever path this CPU takes and on the 16-bit integer one."""

import pytest
import torch

from nybble.kernels.cpu import matmul_int16
from nybble.kernels.threads import torch_threads
from nybble.quant.calibration.matmuls import SecondMoment, quick_matmul
from tests.tiny import relative_error

needs_int16 = pytest.mark.skipif(not matmul_int16.is_available(), reason="needs AVX2")


@pytest.fixture(params=["AVX512", pytest.param("AVX2", marks=needs_int16)])
def capability(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


def error_by_length(got, left, right):
    """The worst, as a share of the two vectors' lengths."""
    left, right = left.double(), right.double()
    return float(((got - left @ right) / left.norm(dim=1, keepdim=True) / right.norm(dim=0)).abs().max())


@needs_int16
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 2), (33, 77, 51), (270, 401, 145), (16, 192, 128)])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_any_shape_and_layout_is_multiplied(shape, transposed):
    height, depth, width = shape
    left, right = (
        torch.randn(columns, rows + 3).T[:rows] if is_transposed else torch.randn(rows, columns + 3)[:, :columns]
        for (rows, columns), is_transposed in zip([(height, depth), (depth, width)], transposed, strict=True)
    )
    left *= torch.logspace(-8, 8, height)[:, None]
    with torch_threads(1):
        alone = matmul_int16.matmul(left, right)
    with torch_threads(3):
        assert torch.equal(matmul_int16.matmul(left, right), alone)
    assert error_by_length(alone, left, right) < 1e-4


@needs_int16
@pytest.mark.parametrize("depth", [4, 9, 30000])
def test_vectors_that_point_the_same_way_do_not_overflow(depth):
    vectors = torch.cat([torch.ones(1, depth), -torch.ones(1, depth), torch.eye(4, depth)])
    assert error_by_length(matmul_int16.matmul(vectors, vectors.T), vectors, vectors.T) < 0.005


@needs_int16
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_zeros_stay_zero_and_what_is_not_finite_shows(bad):
    left, right = torch.randn(3, 20), torch.randn(20, 2)
    left[0], left[1, 7] = 0, bad
    for layout in (left, left.T.contiguous().T):
        out = matmul_int16.matmul(layout, right)
        assert not out[0].any() and not out[1].isfinite().any() and out[2].isfinite().all()


def test_gradients_pass_through(capability):
    operands = [torch.randn(2, 70, 130, requires_grad=True), torch.randn(130, 150, requires_grad=True)]
    gradient = torch.randn(2, 70, 150)
    ours, theirs = (torch.autograd.grad(f(*operands), operands, gradient) for f in (quick_matmul, torch.matmul))
    assert all(relative_error(*pair) < 1e-3 for pair in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("width", [7, 130, 421])
def test_a_second_moment_is_whole_and_symmetric(capability, width):
    x, moment = torch.randn(400, width) * torch.logspace(-3, 3, width), SecondMoment(torch.float32)
    for batch in x.split([140, 250, 10]):
        moment.add(batch)
    total = moment.total()
    assert torch.equal(total, total.T) and error_by_length(total, x.T, x) < 1e-4
