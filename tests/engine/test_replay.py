import gc
import weakref

import pytest
import torch

from nybble import LLM, SamplingParams
from nybble.kernels.backend import CaptureError
from nybble.kernels.cpu.backend import CpuBackend
from tests.kernels.inputs import random_weight
from tests.quant.formats.test_readers import write_case
from tests.tiny import edit_json, random_tokens


@pytest.mark.parametrize("speculation", [None, "ngram", "model"])
def test_replayed_steps_equal_eager_ones(tiny, tmp_path, speculation):
    folder, twin = write_case(tiny, tmp_path, "gptq-act-order")  # its projections run apart, into one tensor
    edit_json(folder / "config.json", max_position_embeddings=1024)
    prompts = [random_tokens(length, length) for length in (3, 40, 120, 9)]
    params = [
        SamplingParams(max_tokens=12 * count, seed=count, logprobs=3, ignore_eos=True, n=count)
        for count in (1, 2, 3, 4)
    ]
    options = {
        "backend": "cpu",
        "block_size": 4,
        "threads": 2,
        "speculative_model": twin if speculation == "model" else speculation,
    }
    eager, replaying = LLM(folder, **options, enforce_eager=True), LLM(folder, **options)
    for _ in range(2):
        assert replaying.generate(prompts, params) == eager.generate(prompts, params)
    assert eager.stats()["num_replayed_steps"] == 0 and replaying.stats()["num_replayed_steps"] > 0


def test_a_replay_reads_its_inputs_afresh_and_graphs_share_their_memory():
    backend, x = CpuBackend(threads=1), torch.randn(2, 64)
    weight = backend.pack(random_weight("integer", 64, 64, group=32)[0])

    def step():
        hidden = x
        for _ in range(20):
            hidden = backend.linear(hidden, weight)
        return hidden

    first, second = backend.capture(step), backend.capture(step)
    x.normal_()
    assert torch.equal(first.replay(), step()) and torch.equal(second.replay(), step())
    assert sum(map(len, backend._graph_pool._free.values())) == 1


def test_torchs_own_ops_are_replayed_between_ours():
    backend, x = CpuBackend(threads=1), torch.randn(2, 64)

    def step():
        hidden = x
        for _ in range(3):
            values, order = (backend.add(hidden, x_scale=0.5) * torch.tensor(3.0)).T.sort(0)
            hidden = torch.cat([values.T[:, 32:].tanh(), order.T[:, :32].float()], 1).contiguous().add_(x)
        return backend.add(hidden)

    first, second = backend.capture(step), backend.capture(step)
    x.normal_()
    assert torch.equal(first.replay(), step()) and torch.equal(second.replay(), step())


def test_a_step_that_reads_a_value_cannot_be_captured():
    backend, x = CpuBackend(threads=1), torch.randn(2, 64)
    with pytest.raises(CaptureError, match="reads a tensor's values"):
        backend.capture(lambda: backend.add(x, x_scale=float(x[0, 0])))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_graphs_do_not_keep_a_deleted_model_in_memory(tiny, backend):
    llm = LLM(tiny, backend=backend, num_blocks=4)
    llm.generate([5], SamplingParams(max_tokens=3, ignore_eos=True))
    assert llm.stats()["num_replayed_steps"] > 0
    forward = weakref.ref(llm._engine._runner.forward)
    gc.disable()
    try:
        del llm
        assert forward() is None
    finally:
        gc.enable()
