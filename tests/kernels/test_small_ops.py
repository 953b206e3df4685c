import pytest
import torch
from torch.nn import functional

from nybble.kernels.operands import Activation, Norm
from tests.kernels.inputs import ROUNDING, activations, worst_row_error


def rms_norm(x, norm_weight, eps=0.01):
    return x / (x.square().mean(1, keepdim=True) + eps).sqrt() * norm_weight


@pytest.mark.parametrize(
    ("num_rows", "width", "kind"),
    [(1, 576, "rms"), (19, 37, "rms"), (3, 4096, "rms"), (5, 37, "layer"), (5, 37, "twice")],
)
def test_add_norm(backend, num_rows, width, kind):
    (norm_weight, other), total, residual = (
        torch.randn(2, width),
        torch.zeros(num_rows, width, dtype=torch.float64),
        None,
    )
    extras = {"rms": {}, "layer": {"bias": other}, "twice": {"post_norm": other}}[kind]
    scale = 0.7 if kind == "twice" else 1.0
    norm = Norm(norm_weight.to(backend.device), 0.01, scale=scale, **{key: other.to(backend.device) for key in extras})
    for _ in range(2):
        x = activations(backend, num_rows, width) + 1
        total = (total + (rms_norm(x.double().cpu(), other) if kind == "twice" else x.cpu())) * scale
        normed, residual = backend.add_norm(x, residual, norm)
        expected = (
            rms_norm(total - total.mean(1, keepdim=True), norm_weight) + other
            if kind == "layer"
            else rms_norm(total, norm_weight)
        )
        assert worst_row_error(normed, expected) < ROUNDING[backend.dtype]
        assert worst_row_error(residual, total) < ROUNDING[torch.float32]


def test_norm_in_groups(backend):
    x, weights = activations(backend, 5, 3 * 37), torch.randn(3, 37)
    normed, _ = backend.add_norm(x.view(15, 37), None, Norm(weights.to(backend.device), 0.01))
    expected = torch.cat(list(map(rms_norm, x.double().cpu().chunk(3, 1), weights)), 1)
    assert worst_row_error(normed.view(5, -1), expected) < ROUNDING[backend.dtype]


def test_a_post_norm_with_its_own_epsilon(backend):
    x, (weight, post_weight) = activations(backend, 2, 37), torch.randn(2, 37)
    norm = Norm(weight.to(backend.device), 0.01, post_norm=post_weight.to(backend.device), post_eps=3.0)
    normed, residual = backend.add_norm(x, None, norm)
    added = rms_norm(x.double().cpu(), post_weight, eps=3)
    assert worst_row_error(residual, added) < ROUNDING[torch.float32]
    assert worst_row_error(normed, rms_norm(added, weight)) < ROUNDING[backend.dtype]


def test_add(backend):
    x, y = activations(backend, 5, 1100)[:, 3:], torch.randn(5, 1097, device=backend.device)
    assert worst_row_error(backend.add(x, y, 0.5, 3), 0.5 * x.double().cpu() + 3 * y.cpu()) < ROUNDING[backend.dtype]
    assert worst_row_error(backend.add(y), y.double().cpu()) < ROUNDING[backend.dtype]


FUNCTIONS = {
    Activation("silu"): lambda gate, up: gate / (1 + (-gate).exp()) * up,
    Activation("gelu"): lambda gate, up: gate * torch.special.ndtr(gate) * up,
    Activation("gelu_tanh"): lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    Activation("relu"): lambda gate, up: gate * (gate > 0) * up,
    Activation("relu2"): lambda gate, up: gate**2 * (gate > 0) * up,
    Activation("identity"): lambda gate, up: gate * up,
    Activation("sigmoid"): lambda gate, up: up / (1 + (-gate).exp()),
    Activation("soft_cap", limit=4.0): lambda gate, up: 4 * (gate / 4).tanh() * up,
    Activation("clamped_silu", 1.7, 2.0): lambda gate, up: (
        gate.clamp(max=2) / (1 + (-1.7 * gate.clamp(max=2)).exp()) * (up.clamp(-2, 2) + 1)
    ),
}


@pytest.mark.parametrize("activation", FUNCTIONS, ids=lambda activation: activation.name)
def test_activate(backend, activation):
    for num_rows, width in [(1, 1536), (6, 37)]:
        gate, up = (activations(backend, num_rows, 2 * width) * 3).chunk(2, 1)
        gate[0, :3], up[0, :3] = torch.tensor([-200.0, 200.0, 0.0]), 0.01
        expected = FUNCTIONS[activation](gate.double().cpu(), up.double().cpu())
        assert worst_row_error(backend.activate(gate, up, activation), expected) < ROUNDING[backend.dtype]
    gate[1, 5] = torch.nan
    assert backend.activate(gate, up, activation)[1, 5].isnan()


def test_one_gate_for_a_row_and_capping_in_place(backend):
    gate, up, logits = activations(backend, 3, 1), activations(backend, 3, 37), 9 * torch.randn(3, 1100)
    expected = gate.double().cpu().sigmoid() * up.cpu()
    assert worst_row_error(backend.activate(gate, up, Activation("sigmoid")), expected) < ROUNDING[backend.dtype]
    backend.activate(
        capped := logits.to(backend.device, copy=True), None, Activation("soft_cap", limit=4.0), in_place=True
    )
    assert worst_row_error(capped, 4 * (logits.double() / 4).tanh()) < ROUNDING[torch.float32]
