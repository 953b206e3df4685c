"""What `best` allocates for a layer, which on a GPU is the device's memory, against the bound in docs/quantizing.md."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nybble.quant.calibration import sensitivity
from nybble.quant.methods import curvature
from nybble.quant.methods.trellis_search import NativeSearch
from nybble.quant.pipeline.quantizer import Quantizer
from tests.quant.quantizing import run, write_case

# Llama 3 8B's shape, a sixteenth as wide.
HIDDEN, MLP, SHRINK = 256, 896, 16


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.is_cpu
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.filterwarnings("ignore:The calibration text is thin")
@pytest.mark.parametrize("format", [None, pytest.param("trellis", marks=pytest.mark.long)])
def test_a_layer_takes_a_few_times_its_weights_and_its_widest_hessian(tmp_path, monkeypatch, format):
    monkeypatch.setattr(sensitivity, "MAX_BLOCK", sensitivity.MAX_BLOCK // SHRINK)
    monkeypatch.setattr(curvature, "ROUNDED_AT_ONCE", curvature.ROUNDED_AT_ONCE // SHRINK**2)
    monkeypatch.setattr(NativeSearch, "run", NativeSearch.run // SHRINK)
    memory, quantize = PeakBytes(), Quantizer._quantize

    def watched(*args):
        with memory:
            quantize(*args)

    monkeypatch.setattr(Quantizer, "_quantize", watched)
    shape = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = write_case(tmp_path / "model", "llama", num_hidden_layers=1, head_dim=64, **shape)
    assert not run(model, tmp_path / "out", samples=4, format=format).fallbacks
    weights = 3 * HIDDEN * MLP + 2.5 * HIDDEN**2
    assert 4 * MLP**2 < memory.peak < 4 * (4 * weights + 4.5 * MLP**2)
