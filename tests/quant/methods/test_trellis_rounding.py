"""The search over the trellis and its error feedback, on made-up matrices."""

from itertools import product

import pytest
import torch

from nybble.kernels.cpu.library import is_built
from nybble.kernels.threads import torch_threads
from nybble.quant.methods import trellis_search
from nybble.quant.methods.hessian import damped
from nybble.quant.methods.trellis_feedback import search_plainly
from nybble.quant.methods.trellis_rounding import RotatedInputs, round_to_trellis, round_with_feedback
from nybble.quant.methods.trellis_search import NativeSearch, TorchSearch
from nybble.quant.methods.trellis_spec import DEVIATIONS, DISTORTIONS, TrellisSpec
from tests.quant.trellis_page import MAGNITUDES, levels_of

needs_library = pytest.mark.skipif(not is_built(), reason="the C library was not built")
SEARCHES = [
    pytest.param(NativeSearch, id="C", marks=needs_library),
    pytest.param(lambda bits: TorchSearch(bits, torch.device("cpu")), id="torch"),
]
BEST_SCALAR = {2: 0.1175, 3: 0.0345, 4: 0.0095}  # Lloyd and Max's error on normal values


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def decoded(indices, bits):
    return torch.tensor([levels_of(row, bits) for row in (indices >> 2).tolist()]).float()


def covariance(size, seed):
    """A few strong directions, and some entries far larger than the rest."""
    mixing = normal(size, size, seed=seed) * torch.logspace(0, -2, size) * normal(size, 1, seed=seed + 1).exp()
    return damped(mixing @ mixing.T, 0.02)


def calibrated(weight, bits, inputs, outputs):
    sizes = outputs.diagonal(0, 1, 2).flatten() @ weight.square()
    return round_with_feedback(weight, TrellisSpec(bits), RotatedInputs.of(inputs, sizes), outputs)


def cost(weight, rounded, inputs, outputs):
    error = weight - rounded.dequantize()
    return float((torch.block_diag(*outputs) @ error * (error @ inputs)).sum())


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("open_search", SEARCHES)
def test_the_symbols_decode_to_what_the_search_meant_and_beat_any_scalar_code(open_search, bits):
    values = normal(24, 832)  # more than one run
    indices = search_plainly(open_search(bits), values * DEVIATIONS[bits])
    levels = decoded(indices, bits)
    table = torch.tensor([-size for size in reversed(MAGNITUDES[bits])] + MAGNITUDES[bits])
    assert torch.equal(levels, table[indices.long()].float())
    error = float((levels / DEVIATIONS[bits] - values).square().mean())
    assert 4.0**-bits < error < 0.73 * BEST_SCALAR[bits]
    assert error == pytest.approx(DISTORTIONS[bits], rel=0.1)


@pytest.mark.parametrize("open_search", SEARCHES)
def test_feedback_is_exact_on_every_path(open_search):
    """Under strong feedback the misses are then as small as with none. Any that was left out would add to them."""
    wanted, passed = normal(64, 128) * DEVIATIONS[3], (normal(128, 128, seed=1) * 0.2).triu(1)
    indices = open_search(3)(wanted, passed, torch.ones(128), torch.zeros(64, dtype=torch.long))
    misses = wanted - decoded(indices, 3)
    for column in range(128):
        misses += misses[:, column, None] * passed[column]
    assert (misses / DEVIATIONS[3]).square().mean() == pytest.approx(DISTORTIONS[3], rel=0.15)


@needs_library
def test_a_beam_that_holds_every_path_finds_the_best():
    wanted, costs = normal(8, 16) * DEVIATIONS[2], torch.tensor([1.0, 3, 0.5, 2, 1] + [0] * 11)
    indices = NativeSearch(2)(wanted, torch.zeros(16, 16), costs, torch.zeros(8, dtype=torch.long))
    paths = torch.tensor([levels_of([*start] + [0] * 11, 2) for start in product(range(4), repeat=5)])
    least = ((wanted[:, None] - paths).square() @ costs).amin(1)
    assert torch.allclose((wanted - decoded(indices, 2)).square() @ costs, least)


@pytest.mark.parametrize("open_search", SEARCHES)
@pytest.mark.parametrize("value", [0.0, 1e30, float("inf"), float("nan")])
def test_any_values_give_symbols(open_search, value):
    indices = search_plainly(open_search(3), torch.full((2, 64), value))
    assert indices.shape == (2, 64) and indices.max() < 32


@pytest.mark.parametrize("in_c", [pytest.param(True, marks=needs_library), pytest.param(False, marks=pytest.mark.long)])
def test_each_side_of_the_feedback_lowers_the_cost(monkeypatch, in_c):
    monkeypatch.setattr(trellis_search, "is_built", lambda: in_c)
    weight, inputs = normal(320, 192), covariance(192, 1)
    outputs = torch.stack([covariance(160, 3), covariance(160, 5)])  # the rotation crosses their edge

    def cost_with(*known):
        return cost(weight, calibrated(weight, 3, *known), inputs, outputs)

    diagonals = [torch.diag_embed(matrix.diagonal(0, -2, -1)) for matrix in (inputs, outputs)]
    plain = cost(weight, round_to_trellis(weight, TrellisSpec(3)), inputs, outputs)
    scaled, along, both = cost_with(*diagonals), cost_with(inputs, diagonals[1]), cost_with(inputs, outputs)
    assert scaled < 0.5 * plain and along < 0.6 * scaled and both < (0.8 if in_c else 0.9) * along


@needs_library
def test_threads_change_nothing():
    values = normal(48, 64)
    with torch_threads(3):
        threaded = search_plainly(NativeSearch(4), values * 40)
    with torch_threads(1):
        assert torch.equal(threaded, search_plainly(NativeSearch(4), values * 40))


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_weights_of_any_size_are_rounded_alike_and_zero_rows_stay_zero(size):
    weight = normal(64, 128) * size
    weight[5], weight[:, 7] = 0, 0
    identities = torch.eye(128), torch.eye(64)[None]
    for rounded in (round_to_trellis(weight, TrellisSpec(4)), calibrated(weight, 4, *identities)):
        values = rounded.dequantize()
        assert not values[5].any() and ((values - weight) / size).square().mean() < 1.2 * DISTORTIONS[4]
    assert not calibrated(weight * 0, 2, *identities).dequantize().any()


def test_massive_activations_and_gradients_leave_the_rotated_curvature_definite():
    weight, sizes = normal(128, 128), torch.ones(128)
    sizes[3], sizes[70:90] = 1e6, 1e-4
    inputs, outputs = (damped(covariance(128, seed) * torch.outer(sizes, sizes), 0.1) for seed in (1, 3))
    plain = cost(weight, round_to_trellis(weight, TrellisSpec(3)), inputs, outputs[None])
    assert cost(weight, calibrated(weight, 3, inputs, outputs[None]), inputs, outputs[None]) < 0.01 * plain
