"""The rounding algorithms against their definitions, written as plain loops."""

import threading

import pytest
import torch

from nybble.kernels.cpu.library import is_built, load_library
from nybble.kernels.threads import torch_threads
from nybble.quant.methods import two_sided
from nybble.quant.methods.autoround import Tuning
from nybble.quant.methods.best import Refit
from nybble.quant.methods.curvature import Curvature
from nybble.quant.methods.gptq import round_with_feedback
from nybble.quant.methods.grid import GridSpec, feedback_grid, full_grid
from nybble.quant.methods.hessian import feedback, pivoted_order
from nybble.quant.methods.rtn import round_to_nearest
from nybble.quant.methods.two_sided import round_two_sided

SPEC = GridSpec(4, 8, False)


def covariance(size):
    x = torch.randn(4 * size, size) @ torch.randn(size, size) * torch.rand(size)
    return x.T @ x / len(x) + 0.5 * torch.eye(size)


def nearest(value, grid, row, column):
    scale, zero = grid.scales[row, column // 8, 0], grid.zeros[row, column // 8, 0]
    return (torch.round(value / scale + zero).clamp(0, 15) - zero) * scale


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_plain_rounding_is_within_half_a_step(bits, symmetric):
    values = torch.randn(16, 64)
    weight = round_to_nearest(values, GridSpec(bits, 32, symmetric))
    steps = (weight.dequantize() - values).abs() / weight.scales.repeat_interleave(32, 1)
    assert steps.max() < 0.5 + 2**bits / 2000  # the scale was rounded to float16
    assert torch.equal(weight.scales, weight.scales.half().float())
    assert int(weight.codes.max()) <= 2**bits - 1 and (not symmetric or (weight.zeros == 2 ** (bits - 1)).all())


def test_a_group_with_no_negative_weight_keeps_the_lowest_zero_point():
    values = torch.rand(4, 32)
    weight = round_to_nearest(values, GridSpec(4, 32, False, lowest_zero=1))
    assert (weight.zeros == 1).all()
    assert (weight.dequantize() - values).abs().max() < 0.51 / 14


def test_a_grid_clips_an_outlier_only_if_its_column_matters_little():
    values = torch.randn(64, 32).clamp(-2, 2)
    values[:, 0] = 6
    spec, pivots = GridSpec(3, 32, False), torch.ones(32)
    pivots[0] = 1e-3
    careless = feedback_grid(values, spec, pivots).round(values)[:, 0]
    pivots[0] = 1e3
    careful = feedback_grid(values, spec, pivots).round(values)[:, 0]
    assert careless.mean() < 4.5 and (careful - 6).abs().mean() < 0.3


def test_gptq_is_optimal_brain_quantization_in_a_fixed_order():
    weight, hessian, order = torch.randn(6, 160), covariance(160), torch.randperm(160)
    grid = full_grid(weight, SPEC)
    expected, inverse = weight.double(), torch.linalg.inv(hessian.double())
    for k in order.tolist():
        error = expected[:, k] - nearest(expected[:, k], grid, slice(None), k)
        expected -= torch.outer(error, inverse[k] / inverse[k, k])
        inverse = inverse - torch.outer(inverse[k], inverse[k]) / inverse[k, k]
    levels = round_with_feedback(weight, grid, order, feedback(hessian[order][:, order])[0])
    torch.testing.assert_close(grid.values(levels), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("in_c", [False, True])
@pytest.mark.parametrize("table", [None, torch.tensor([-9.0, -5, -2, 0.5, 1, 3, 8])], ids=["whole", "table"])
@pytest.mark.parametrize(("num_blocks", "height", "width"), [(1, 1, 8), (2, 18, 24), (1, 67, 8), (1, 5, 72)])
def test_two_sided_rounding_is_gptq_on_the_kronecker_product(num_blocks, height, width, table, in_c, monkeypatch):
    monkeypatch.setattr(two_sided, "NUM_BEAMS", 1)
    if not in_c:
        monkeypatch.setattr(two_sided, "is_built", lambda: False)
    weight, inputs = torch.randn(num_blocks, height, width), covariance(width)
    outputs = torch.stack([covariance(height) for _ in range(num_blocks)])
    grid = full_grid(weight.flatten(0, 1), SPEC)
    expected = weight.double().flatten(1)
    for block, flat in enumerate(expected):
        upper = torch.linalg.cholesky(torch.kron(outputs[block].double(), inputs.double()).inverse(), upper=True)
        for k in range(height * width):
            row, column = block * height + k // width, k % width
            if table is None:
                rounded = nearest(flat[k], grid, row, column)
            else:
                values = table * grid.scales[row, column // 8]
                rounded = values[(values - flat[k]).abs().argmin()]
            flat -= (flat[k] - rounded) * upper[k] / upper[k, k]
    fields = grid.per_group().repeat_interleave(8, 2).view(4, *weight.shape)
    along, pivots = feedback(inputs)
    levels = round_two_sided(weight, fields, along, feedback(outputs)[0], pivots, table)
    torch.testing.assert_close(grid.values(levels.flatten(0, 1)), expected.view(-1, width).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("table", [None, torch.tensor([-9.0, -5, -2, 0.5, 1, 3, 8])], ids=["whole", "table"])
def test_beams_find_levels_that_cost_less(table, monkeypatch):
    weight, inputs = torch.randn(1, 70, 136), covariance(136)
    grid, (along, pivots), costs = full_grid(weight[0], SPEC), feedback(inputs), []
    fields = grid.per_group().repeat_interleave(8, 2)[:, None]
    for num_beams in (two_sided.NUM_BEAMS, 1):
        monkeypatch.setattr(two_sided, "NUM_BEAMS", num_beams)
        [levels] = round_two_sided(weight, fields, along, torch.zeros(1, 70, 70), pivots, table)
        codes = levels + grid.zeros[..., 0].repeat_interleave(8, 1)
        assert (torch.isin(codes, torch.arange(16)) if table is None else torch.isin(levels, table)).all()
        error = weight[0] - grid.values(levels)
        costs.append((error @ inputs * error).sum())
    assert costs[0] < 0.95 * costs[1]


@pytest.mark.skipif(not is_built(), reason="the C library was not built")
def test_threads_share_the_tiles_and_change_no_level(monkeypatch):
    weight, (along, pivots) = torch.randn(5, 8, 64), feedback(covariance(64))
    fields = full_grid(weight.flatten(0, 1), SPEC).per_group().repeat_interleave(8, 2).view(4, *weight.shape)
    arguments = weight, fields, along, feedback(torch.stack([covariance(8) for _ in weight]))[0], pivots
    with torch_threads(1):
        alone = round_two_sided(*arguments)
    together, in_c = threading.Barrier(3, timeout=60), load_library().nybble_round_tiles
    monkeypatch.setattr(load_library(), "nybble_round_tiles", lambda tiles: (together.wait(), in_c(tiles)))
    with torch_threads(3):
        assert torch.equal(round_two_sided(*arguments), alone)


def test_solved_scales_come_near_the_least_squares_optimum():
    weight, inputs, outputs = torch.randn(6, 24), covariance(24), covariance(6)
    grid = full_grid(weight, SPEC)
    levels, root = grid.levels(weight), torch.linalg.cholesky(torch.kron(outputs, inputs)).T
    basis = torch.block_diag(*levels.view(18, 8, 1))
    optimum = torch.linalg.lstsq(root @ basis, root @ weight.view(-1, 1)).solution
    curvature = Curvature(inputs, outputs[None], torch.float32)
    solved = grid.scales + curvature.scale_changes(weight - grid.values(levels), SPEC.groups(levels))
    before, after, least = (
        (root @ (weight.flatten() - basis @ scales.flatten())).square().sum()
        for scales in (grid.scales, solved, optimum)
    )
    assert after - least < 0.15 * (before - least)


def test_the_pivoted_order_costs_less_than_sorting_by_size():
    hessian = covariance(100)
    orders = pivoted_order(hessian, torch.ones(100)), hessian.diagonal().argsort(descending=True)
    assert sorted(orders[0].tolist()) == list(range(100))
    pivoted, by_size = (feedback(hessian[order][:, order])[1].sum() for order in orders)
    assert pivoted < by_size


def test_a_refit_undoes_what_is_linear_and_leaves_chance_alone():
    x, truth = torch.randn(4, 200, 16), torch.randn(24, 16)

    def solved(miss):
        refit = Refit(torch.rand(800) + 0.5, torch.float32)
        for part in zip(x.split(2), miss.split(2), strict=True):
            refit.add(*part)
        return refit.solve(refit.hessian.total())

    assert (solved(x @ truth.T) - truth).norm() < 0.05 * truth.norm()
    noise = torch.randn(4, 200, 24)
    overfitted = torch.linalg.lstsq(x.flatten(0, 1), noise.flatten(0, 1)).solution
    assert solved(noise).norm() < 0.3 * overfitted.norm()


def test_autoround_descends_along_the_straight_through_gradient():
    linear, gradient = torch.nn.Linear(32, 12).requires_grad_(False), torch.randn(12, 32)
    tuning = Tuning(linear, SPEC)
    tuning.clips.uniform_(0.7, 0.95)
    tuning.offsets.uniform_(-0.4, 0.4)
    clips, offsets = (values.clone().requires_grad_() for values in (tuning.clips, tuning.offsets))

    def rounded(x):
        return x + (x.round() - x).detach()

    low, high = tuning.ends * clips
    scales = (high - low) / 15
    scales = scales + (scales.half().float() - scales).detach()
    zeros = rounded(-low / scales)
    codes = rounded(linear.weight.view(12, 4, 8) / scales + offsets) + zeros
    codes = torch.where((codes.round() >= 0) & (codes.round() <= 15), codes, codes.detach().clamp(0, 15))
    (((codes - zeros) * scales).flatten(1) * gradient).sum().backward()

    tuning.descend(gradient, *tuning.round(), rate=0.01)
    torch.testing.assert_close(tuning.offsets, offsets.detach() - 0.01 * offsets.grad.sign())
    # The zero point's rounding error is left out of the written gradient, which flips a few that are near 0.
    assert ((clips - tuning.clips).sign() == clips.grad.sign()).float().mean() > 0.9
