"""The model run a layer at a time, against transformers running it whole."""

import pytest
import torch

from nybble.app.quantize.subject import Subject
from nybble.quant.layerwise.sensitivity import pass_back, start_gradients
from nybble.quant.layerwise.stream import Stream, batch_windows
from nybble.quant.methods.folding import fold_into_carrier, fold_into_norm, shared_by_heads
from nybble.quant.methods.task import Task
from tests.tiny import load_oracle, oracle_logits, random_tokens, relative_error, write_tiny

CPU = torch.device("cpu")
WINDOWED = {"use_sliding_window": True, "sliding_window": 8}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "sliding_window": 8},
    "mistral": {"sliding_window": 8},
    "qwen2": {**WINDOWED, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "phi3": {"sliding_window": 8},
    "smollm3": {**WINDOWED, "no_rope_layer_interval": 2},
}


def layered(folder):
    return Subject(folder).layered(CPU, torch.float32)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_layers_compute_what_transformers_does_after_any_folding(family, tmp_path):
    model, tokens = layered(write_tiny(tmp_path, family, **FAMILIES[family])), random_tokens(40)
    stream = model.embed([torch.tensor([tokens])])
    for index in range(model.num_layers):
        layer = model.layer(index)
        before = layer.attention.projection.weight.clone()
        for half in layer.halves:
            fold_into_norm(layer, half, torch.rand(half.first.width) + 0.5)
            task = Task(layer, {}, stream, stream, None, None, 0)
            fold_into_carrier(task, half, shared_by_heads(half, torch.rand(half.last.width) + 0.5))
        assert not torch.equal(before, layer.attention.projection.weight)
        stream.advance(layer)
    logits = model.final_norm()(stream.batches[0][0]) @ model.head(torch.float32).T
    assert relative_error(logits, oracle_logits(tmp_path, tokens)) < 1e-5


def test_token_weights_are_the_curvature_of_the_kl_divergence(tiny):
    """Noise of variance v on a projection's outputs adds v / 2 times their squared gradients to the KL divergence."""
    name, windows = "model.layers.0.mlp.up_proj", [random_tokens(32, seed) for seed in range(64)]
    model = layered(tiny)
    with torch.no_grad():
        inputs = [model.embed(batch_windows(windows, CPU))]
        for index in range(2):
            inputs.append(Stream([*map(model.layer(index), inputs[-1])], CPU))
        gradients = start_gradients(model, inputs[2], torch.Generator().manual_seed(0))
        pass_back(model.layer(1), inputs[1], gradients)
        predicted = pass_back(model.layer(0), inputs[0], gradients).token_weights[name].mean() * 0.05**2 / 2

        oracle = load_oracle(tiny)
        clean = oracle(torch.tensor(windows)).logits.log_softmax(-1)
        oracle.get_submodule(name).register_forward_hook(lambda _, __, out: out + 0.05 * torch.randn_like(out))
        noisy = oracle(torch.tensor(windows)).logits.log_softmax(-1)
    assert float(predicted) == pytest.approx(float((clean.exp() * (clean - noisy)).sum(-1).mean()), rel=0.1)
