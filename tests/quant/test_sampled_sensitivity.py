"""The backward pass takes a sample of a long text."""

import pytest
import torch
from torch.nn.functional import normalize, pad

from nybble.quant.calibration import sensitivity
from nybble.quant.calibration.activations import HIDDEN, Stream
from nybble.quant.calibration.sensitivity import Sensitivity, sample_stride
from tests.quant.quantizing import run, same_tensors, write_case


@pytest.mark.parametrize(
    ("sizes", "stride"), [([1024] * 4, 1), ([1024] * 8, 3), ([1024] * 64, 6), ([100, 8192, 8192], 2), ([9, 9000], 1)]
)
def test_the_sample_is_never_thin(sizes, stride):
    batches = [torch.zeros(1, size) for size in sizes]
    assert sample_stride(batches, for_trellis=False) == stride
    assert sample_stride(batches, for_trellis=True) == min(stride, 2)


def test_unmeasured_tokens_get_the_weights_that_their_hidden_states_predict():
    hidden = torch.randn(8, 2, 100, 16)
    truth = (4 * hidden[..., 0] / hidden.norm(dim=-1)).exp() * 1e-6
    stream = Stream([{HIDDEN: batch} for batch in hidden])
    measured = Sensitivity({"a": torch.eye(3)[None]}, {"a": truth[::4].flatten(), "unused": torch.zeros(400)})
    whole = measured.extended(stream, 4)
    weights = whole.token_weights["a"].view(truth.shape)
    assert torch.equal(weights[::4], truth[::4]) and whole.token_weights["unused"].max() < 1e-30
    assert (weights / truth).log().std() < 0.2 * truth.log().std()
    torch.testing.assert_close(whole.row_effects("a"), measured.row_effects("a"), rtol=0.2, atol=0)


def test_the_prediction_is_ridge_regression_whatever_the_batches():
    batches = [torch.randn(count, length, 6) + 1 for count, length in [(2, 9), (1, 4), (1, 31), (3, 5), (1, 2)]]
    measured = torch.rand(18 + 31 + 2) + 0.1
    whole = Sensitivity({}, {"a": measured}).extended(Stream([{HIDDEN: batch} for batch in batches]), 2)
    hidden = torch.cat([batch.flatten(0, 1) for batch in batches]).double()
    is_measured = torch.cat([torch.full((x[..., 0].numel(),), i % 2 == 0) for i, x in enumerate(batches)])
    x, y = torch.cat([normalize(hidden), hidden.norm(dim=1, keepdim=True).log()], 1), measured.double().log()
    x = (x - x[is_measured].mean(0)) / x[is_measured].std(0, correction=0)
    penalty = torch.eye(7) * (sensitivity.RIDGE * len(y)) ** 0.5
    slopes = torch.linalg.lstsq(torch.cat([x[is_measured], penalty]), pad(y - y.mean(), (0, 7))).solution
    expected = (x @ slopes + y.mean()).clamp(y.min(), y.max()).exp().float()
    torch.testing.assert_close(whole.token_weights["a"], expected.masked_scatter(is_measured, measured))


def stopping_at(activity):
    def on_progress(progress):
        if progress.activity.startswith(activity):
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.long
@pytest.mark.parametrize("activity", ["Running layer 2", "Measuring the sensitivity of layer 1"])
def test_a_run_that_began_with_no_sample_goes_on_with_one(tmp_path, monkeypatch, activity):
    """As those of nybble 0.1 did."""
    model, text = write_case(tmp_path / "model", "llama"), {"samples": 32, "seq_len": 128}
    monkeypatch.setattr(sensitivity, "MAX_STRIDE", 1)
    with pytest.raises(KeyboardInterrupt):
        run(model, tmp_path / "resumed", on_progress=stopping_at(activity), **text)
    unsampled = run(model, tmp_path / "unsampled", **text)
    monkeypatch.setattr(sensitivity, "MAX_STRIDE", 2)
    monkeypatch.setattr(sensitivity, "MIN_SAMPLE", 1024)
    resumed = run(model, tmp_path / "resumed", **text)
    assert not same_tensors(tmp_path / "resumed", tmp_path / "unsampled")
    assert resumed.divergence.kl.mean == pytest.approx(unsampled.divergence.kl.mean, rel=0.3)
