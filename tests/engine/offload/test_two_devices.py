"""The meta device stands for the GPU, in bfloat16. Nothing runs there, but a tensor on the wrong side shows."""

from array import array
from dataclasses import fields, is_dataclass

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves

from nybble.engine import engine, sizing
from nybble.engine.offload import placement
from nybble.engine.offload.border import Border
from nybble.engine.plan import ChunkInput
from nybble.kernels.checks import OPS
from nybble.kernels.cpu.backend import CpuBackend
from tests.engine.offload.conftest import offload_of, offloaded
from tests.engine.offload.test_experts import TWO_MOE_LAYERS
from tests.kernels.triton.launches import meta_backend, replace_launches
from tests.models.configs import CONFIGS, write_family

pytestmark = [pytest.mark.long, pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="watches launches")]


def tensors_in(value):
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, field.name) for field in fields(leaf)])


@pytest.fixture
def sides(monkeypatch):
    """The names of the kernels that each side was given."""
    sides = {"meta": set(), "cpu": set()}

    def note(side, name, arguments):
        assert {tensor.device.type for tensor in tensors_in(arguments)} == {side}, name
        sides[side].add(name)

    def watched(name, op):
        return lambda self, *args, **kwargs: note("cpu", name, [args, kwargs]) or op(self, *args, **kwargs)

    for name in set(OPS) - {"copy_blocks", "adjust"}:
        monkeypatch.setattr(CpuBackend, name, watched(name, getattr(CpuBackend, name)))
    replace_launches(monkeypatch, lambda self, *args, **_: note("meta", self.fn.__name__, args))
    monkeypatch.setattr("nybble.engine.startup.backend_for", lambda *_: meta_backend("sm_90", torch.bfloat16))
    monkeypatch.setattr(Border, "to_host", lambda self, name, x: self.buffer(name, tuple(x.shape), x.dtype))
    monkeypatch.setattr("nybble.kernels.triton.backend.copy_rows", lambda *_: None)  # meta has no values to give
    for by_device in (sizing.DEFAULT_BATCH, sizing.LOGITS_PER_SLICE, engine.FIXED_COST_TOKENS):
        monkeypatch.setitem(by_device, "meta", by_device["cpu"])
    return sides


def step(folder):
    llm = offloaded(folder, 1, dtype="bfloat16", enforce_eager=True, preemption_mode="recompute")
    for start, size in [(0, 5), (5, 1)]:
        llm._engine._runner.forward([ChunkInput(array("i", [7] * size), start, [array("i", [1])] * 2, 0, 1)])
    return offload_of(llm)


@pytest.mark.parametrize("name", [*CONFIGS, "qwen4-exp", "opt-350m"])
def test_a_layer_on_the_cpu(tmp_path, monkeypatch, sides, name):
    monkeypatch.setattr(placement.Placement, "_experts_on_gpu", lambda *_: [])
    changes = {"num_kv_shared_layers": 0} if name == "gemma4" else {}
    assert step(write_family(tmp_path, name, **changes)).layer_indexes == (0,)
    assert sides["meta"] and "project" in sides["cpu"]


@pytest.mark.parametrize("name", TWO_MOE_LAYERS)
def test_experts(tmp_path, sides, name):
    assert step(write_family(tmp_path, name, **TWO_MOE_LAYERS[name])).runs_experts_on_cpu
    assert "experts_kernel" in sides["meta"] and sides["cpu"] == {"moe"}
