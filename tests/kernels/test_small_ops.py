import pytest
import torch

from tests.kernels.cases import ROUNDING, activations, worst_row_error


@pytest.mark.parametrize(("num_rows", "width"), [(1, 576), (19, 37), (3, 4096)])
def test_add_norm(backend, num_rows, width):
    gain, total, residual = torch.randn(width), torch.zeros(num_rows, width, dtype=torch.float64), None
    for _ in range(2):
        x = activations(backend, num_rows, width)
        total += x.cpu()
        normed, residual = backend.add_norm(x, residual, gain.to(backend.device), 0.01)
        expected = total / (total.square().mean(1, keepdim=True) + 0.01).sqrt() * gain
        assert worst_row_error(normed, expected) < ROUNDING[backend.dtype]
        assert worst_row_error(residual, total) < ROUNDING[torch.float32]


@pytest.mark.parametrize(("num_rows", "width"), [(1, 1536), (19, 37)])
def test_gated_silu(backend, num_rows, width):
    gate_up = activations(backend, num_rows, 2 * width) * 3
    gate_up[0, :3], gate_up[0, width : width + 3] = torch.tensor([-200.0, 200.0, 0.0]), 0.01
    gate, up = gate_up.double().cpu().chunk(2, 1)
    assert worst_row_error(backend.gated_silu(gate_up), gate / (1 + (-gate).exp()) * up) < ROUNDING[backend.dtype]
