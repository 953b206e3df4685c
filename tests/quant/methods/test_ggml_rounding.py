"""Rounding to ggml's types, against the `gguf` package's dequantizers and quantizers."""

import gguf
import pytest
import torch

from nybble.quant.methods.curvature import Columns, Curvature
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.ggml_rounding import round_to_blocks
from nybble.quant.methods.hessian import damped
from nybble.quant.writers.ggml_blocks import ENCODERS, encode_blocks

HEIGHT, WIDTH = 24, 512
# A Gaussian's least relative squared error at these bits is 4 ** -bits. Scalar grids stay within this factor of it.
SLACK = 3.3


@pytest.fixture(scope="module")
def curvature():
    generator = torch.Generator().manual_seed(0)

    def covariance(size):
        x = torch.randn(size, size, generator=generator) / torch.arange(1, size + 1)[:, None] ** 0.7
        return damped(x.T @ x, 0.1)

    inputs = covariance(WIDTH)
    return Curvature(inputs, covariance(HEIGHT)[None], torch.float32, Columns.pivoted(inputs, torch.ones(WIDTH)))


def gaussian():
    return torch.randn(HEIGHT, WIDTH, generator=torch.Generator().manual_seed(1)) / 20


def as_read(weight, name):
    return torch.from_numpy(gguf.dequantize(encode_blocks(weight, name).numpy(), gguf.GGMLQuantizationType[name]))


def rounded_by_gguf(values, name):
    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))


def cost(error, curvature):
    return (error.T @ curvature.outputs[0] @ error @ curvature.inputs).trace()


@pytest.mark.parametrize("has_feedback", [False, True])
@pytest.mark.parametrize("name", ENCODERS)
def test_the_blocks_hold_exactly_the_rounded_values(name, has_feedback, curvature):
    values = gaussian()
    values[0] = 0
    values[1, 32:64] = 0
    values[2] = values[2].abs()
    values[3] = -values[3].abs()
    values[4] *= 1e-4  # scales among float16's subnormals
    values[5] *= 1e-12
    values[6, 7] = 30
    values[7] = 0.25
    weight = round_to_blocks(values, GgmlSpec(name), curvature if has_feedback else None)
    read = as_read(weight, name)
    assert torch.equal(read, weight.dequantize())
    assert not read[0].any() and not read[1, 32:64].any()
    if not has_feedback:  # which hands the outlier's error to the other rows
        assert ((read - values).norm(dim=1) < 0.6 * values.norm(dim=1))[[1, 2, 3, 6, 7]].all()


@pytest.mark.parametrize("name", ENCODERS)
def test_the_error_suits_the_bits_and_feedback_lowers_its_cost(name, curvature):
    values, spec = gaussian(), GgmlSpec(name)
    plain, fed_back = (as_read(round_to_blocks(values, spec, given), name) - values for given in (None, curvature))
    assert plain.square().mean() < SLACK * 4.0**-spec.bits * values.square().mean()
    assert 0.5 < plain.square().mean() / spec.noise(values).mean() < 1.2
    assert cost(fed_back, curvature) < 0.5 * cost(plain, curvature)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_plain_rounding_beats_ggmls_own(name):
    values = gaussian()
    ours, theirs = as_read(round_to_blocks(values, GgmlSpec(name)), name), rounded_by_gguf(values, name)
    assert (ours - values).norm() < 0.98 * (theirs - values).norm()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0"])
def test_weights_that_were_trained_on_the_grid_stay_as_they_are(name):
    values = rounded_by_gguf(gaussian(), name)
    assert torch.equal(as_read(round_to_blocks(values, GgmlSpec(name)), name), values)


def test_blocks_follow_the_files_order_of_columns(curvature):
    values, order = gaussian(), torch.arange(WIDTH).view(4, -1)[[2, 0, 3, 1]].flatten()
    weight = round_to_blocks(values, GgmlSpec("Q4_K", tuple(order.tolist())), curvature)
    assert torch.equal(as_read(weight, "Q4_K"), weight.dequantize()[:, order])
    usual = round_to_blocks(values, GgmlSpec("Q4_K"), curvature)
    assert cost(weight.dequantize() - values, curvature) < 1.1 * cost(usual.dequantize() - values, curvature)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q4_K", "IQ4_XS"])
@pytest.mark.parametrize("value", [1e12, float("nan")])
def test_what_float16_cannot_hold_shows_in_the_scales(name, value):
    values = gaussian()
    values[3, 5] = value
    assert not round_to_blocks(values, GgmlSpec(name)).float_scales().isfinite().all()
