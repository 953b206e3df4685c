"""Rounding the head, against transformers' own hidden states."""

import torch

from nybble.quant.calibration import model as layerwise
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.tables import head_hessian, round_table
from tests.tiny import load_oracle, random_tokens


@torch.no_grad()
def test_the_head_is_rounded_in_slices_for_the_inputs_that_it_gets(tiny, monkeypatch):
    model = layerwise.LayerwiseModel(SourceModel(tiny), torch.device("cpu"), torch.float32)
    monkeypatch.setattr(layerwise, "TABLE_SLICE_ELEMENTS", 150 * model.config.hidden_size)
    token_ids, oracle = torch.tensor([random_tokens(8) * 20]), load_oracle(tiny)
    stream = model.embed([token_ids])
    for index in range(model.config.num_layers):
        stream.advance(model.layer(index))
    inputs, hessian = oracle.model(token_ids).last_hidden_state[0], head_hessian(model, stream)
    torch.testing.assert_close(hessian, inputs.T @ inputs, rtol=1e-3, atol=1e-2)

    def logit_error(hessian):
        slices = [part.dequantize() for part in round_table(model, "lm_head", GgmlSpec("Q4_0"), hessian)]
        assert len(slices[0]) == 150
        return (inputs @ (torch.cat(slices) - oracle.lm_head.weight).T).square().sum()

    assert logit_error(hessian) < 0.7 * logit_error(None)
