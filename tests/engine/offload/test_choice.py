"""How much is offloaded, and what is said about it."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nybble import LLM, OptionError
from nybble.app.bench.gpu import workloads
from nybble.app.bench.gpu.shapes import QWEN35_MOE, SMOKE
from nybble.app.hosting.library import STORED
from nybble.app.inspection import inspect_model
from nybble.app.ui.models import sizes_worker, view
from nybble.app.ui.models.sizes import SizeQuery
from nybble.display import format_bytes
from nybble.engine import loading
from nybble.engine.engine import Engine
from nybble.engine.machine import Memory
from nybble.engine.neighbours import Neighbour, NoRoomError
from nybble.engine.offload.choice import SizedModel, choose_offload
from nybble.engine.options import EngineOptions
from nybble.engine.startup import cache_specs
from nybble.kernels import select
from nybble.kernels.memory import CPU
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.families import build_model, config_of
from nybble.models.link import bind
from nybble.quant.footprint import footprint_of_config
from tests.engine.offload.conftest import EXPERT_BYTES, GIB, offload_of, offloaded
from tests.engine.offload.test_experts import HALF, assert_decodes_as_transformers
from tests.tiny import EXACT, random_tokens

SMALL = EXACT | {"max_num_batched_tokens": 4, "max_model_len": 64}
OPTIONS = EngineOptions(**SMALL)


@pytest.fixture(autouse=True)
def reference_on_the_cpu(monkeypatch):
    """These budgets are far less than a real GPU needs for any step."""
    monkeypatch.setattr(select, "ReferenceBackend", lambda dtype, _, threads: ReferenceBackend(dtype, CPU, threads))


def whole_bytes(folder):
    """For the weights and a step."""
    return inspect_model(str(folder), OPTIONS)["memory_needed_bytes"]


def test_a_model_that_fits_is_left_alone(moe, set_memory):
    set_memory(whole_bytes(moe) + 100_000)
    engine = Engine(moe, OPTIONS)
    assert engine.memory == Engine(moe, EngineOptions(**SMALL, cpu_offload_gb=0)).memory
    assert engine._runner.forward.offloader is None and engine.stats()["offloaded_bytes"] == 0


@pytest.mark.parametrize("option", [{"kv_cache_memory": 200_000}, {"num_blocks": 12}, {"gpu_memory_utilization": 1e-6}])
def test_a_memory_option_that_cannot_be_met_is_refused_and_offloads_nothing(moe, set_memory, option):
    set_memory(whole_bytes(moe) + 100_000)
    with pytest.raises(OptionError, match="These options leave the KV cache"):
        Engine(moe, replace(OPTIONS, **option))


@pytest.mark.filterwarnings("ignore:The KV cache holds")
def test_a_share_of_the_gpu_offloads_only_what_could_not_start_in_it(moe):
    needed = whole_bytes(moe)
    short, over = (replace(OPTIONS, gpu_memory_utilization=(needed + spare) / GIB) for spare in (20_000, -100_000))
    plan = Engine(moe, short).memory
    assert plan == Engine(moe, replace(short, cpu_offload_gb=0)).memory and plan.limits.max_model_len < 64
    plan = Engine(moe, over).memory
    assert plan.device_bytes <= needed - 100_000 and plan.limits.max_model_len == 64


@pytest.mark.parametrize("model", ["moe", "dense"])
def test_with_no_flag_a_larger_model_runs_within_the_budget_with_its_context(request, set_memory, caplog, model):
    folder = request.getfixturevalue(model)
    set_memory(budget := whole_bytes(folder) - 100_000)
    with caplog.at_level(logging.INFO):
        llm = LLM(folder, **SMALL)
    assert_decodes_as_transformers(llm, folder, random_tokens(9), 4)
    stats, facts = llm.stats(), inspect_model(str(folder), OPTIONS)
    assert stats["max_model_len"] == facts["max_model_len"] == 64 and llm._engine.memory.device_bytes <= 0.9 * budget
    assert stats["offloaded_bytes"] == facts["offloaded_bytes"] > 100_000
    assert f"Offloaded: {facts['offload']}." in caplog.text
    assert any(record.levelname == "WARNING" and "go to host memory" in record.message for record in caplog.records)
    assert bool(offload_of(llm).layers) == (model == "dense")
    with pytest.raises(OptionError, match="Without --cpu-offload-gb"):
        LLM(folder, **SMALL, cpu_offload_gb=0)


def test_no_more_leaves_than_must(moe, set_memory):
    set_memory(budget := whole_bytes(moe) - 100_000)
    plan = Engine(moe, OPTIONS).memory
    assert plan.device_bytes - plan.cache_bytes + 64 * 4 * 256 + EXPERT_BYTES > 0.9 * budget


def test_few_layers_get_a_cache_if_little_must_leave(moe):
    [pool] = offload_of(offloaded(moe, 2 * EXPERT_BYTES)).pools
    assert len(pool.ops) == 2 and pool.num_slots == 14


@pytest.mark.parametrize(("host_experts", "num_layers", "uses_cpu"), [(90, 4, True), (60, 4, False), (30, 3, False)])
def test_the_host_holds_experts_twice_only_with_room_to_spare(moe, set_memory, host_experts, num_layers, uses_cpu):
    set_memory(GIB // 16, host_experts * EXPERT_BYTES)
    llm = offloaded(moe, HALF)
    assert_decodes_as_transformers(llm, moe, random_tokens(9), 4)
    assert offload_of(llm).host_bytes == num_layers * 8 * EXPERT_BYTES * (2 if uses_cpu else 1)
    assert (llm.stats()["num_cpu_experts"] > 0) == uses_cpu and llm.stats()["offloaded_bytes"] == HALF


@pytest.mark.parametrize(
    ("device_share", "host_bytes", "cause"), [(0.7, 100_000, "of host memory"), (0.1, GIB, "must stay on the GPU")]
)
def test_what_fits_in_neither_is_refused_before_loading(moe, set_memory, monkeypatch, device_share, host_bytes, cause):
    set_memory(int(device_share * whole_bytes(moe)), host_bytes)
    monkeypatch.delattr("nybble.quant.load.Loader.load")
    with pytest.raises(OptionError, match=f"does not fit in the GPU's .* and the host's together.*{cause}"):
        LLM(moe, **SMALL)
    assert cause in inspect_model(str(moe), OPTIONS)["problem"]


def test_other_chat_models_go_first_and_one_that_embeds_keeps_its_room(moe, set_memory):
    set_memory(whole_bytes(moe) - 100_000)
    with pytest.raises(NoRoomError):
        Engine(moe, OPTIONS, neighbours=[Neighbour(10_000, 0, generates=True)])
    expected = Neighbour(4 * EXPERT_BYTES, 4 * EXPERT_BYTES, generates=False, is_loaded=False)
    beside, alone = (Engine(moe, OPTIONS, neighbours=others).memory for others in ([expected], []))
    assert beside.offloaded_bytes >= alone.offloaded_bytes + 3 * EXPERT_BYTES


def test_a_model_that_fits_alone_is_not_offloaded_for_a_neighbour(moe, set_memory):
    set_memory(whole_bytes(moe) - 100_000)
    with pytest.raises(NoRoomError):
        Engine(moe, OPTIONS, neighbours=[Neighbour(300_000, 0, generates=False)])


def test_a_step_that_is_larger_than_planned_leads_to_a_second_start(moe, set_memory, monkeypatch):
    set_memory(whole_bytes(moe) + 100_000)
    step_bytes = Engine(moe, OPTIONS).memory.step_bytes + 200_000

    def profile(attach, limits, weight_bytes, device):
        loading.run_largest_steps(attach(limits, must_load=True), limits)
        return step_bytes

    monkeypatch.setattr(loading, "is_profiled", lambda device: True)
    monkeypatch.setattr(loading, "_profile", profile)
    monkeypatch.setattr(loading, "LATER_KERNELS_BYTES", 0)
    monkeypatch.setattr(loading, "CACHE_ROUNDING_BYTES", 0)
    llm = LLM(moe, **SMALL)
    assert llm.stats()["offloaded_bytes"] > 0 and llm.stats()["max_model_len"] == 64
    assert_decodes_as_transformers(llm, moe, random_tokens(9), 4)
    with pytest.raises(OptionError):
        LLM(moe, **SMALL, num_blocks=4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_on_a_cpu_the_flag_is_said_to_have_no_effect(moe, monkeypatch, backend):
    monkeypatch.setattr("nybble.engine.engine.device_memory", lambda device: Memory(GIB, GIB))
    with pytest.warns(UserWarning, match="--cpu-offload-gb has no effect"):
        assert LLM(moe, backend=backend, threads=1, cpu_offload_gb=4).stats()["offloaded_bytes"] == 0


def test_the_web_ui_prefers_a_precision_that_needs_no_offloading(moe, set_memory):
    set_memory(whole_bytes(moe) + 50_000)
    estimates, options = [], replace(OPTIONS, max_model_len=None)
    sizes_worker.run([SizeQuery(str(moe), options)], 0, estimates.append)
    [estimate] = estimates
    assert estimate.fits[STORED].offloaded_bytes == inspect_model(str(moe), options)["offloaded_bytes"] > 0
    assert "is offloaded to host memory" in str(view._verdict(estimate, STORED))
    assert estimate.precision_for("auto") == "int8" and not estimate.fits["int8"].offloaded_bytes


def test_the_gpu_benchmark_reports_the_hit_rate_beside_that_of_uniform_routing(moe):
    [row] = workloads.offloaded(offloaded(moe, HALF)._engine, replace(SMOKE, num_steps=8))
    assert row["uniform_hit_percent"] == 50 and 0 < row["hit_percent"] < 100 and row["offloaded_gb"] == HALF / 1e9


@pytest.mark.long
def test_the_plans_in_the_docs_are_those_of_a_real_shape(set_memory):
    backend = pytest.importorskip("tests.kernels.triton.launches").meta_backend("sm_86", torch.bfloat16)
    backend.device = torch.device("cuda")  # nothing is allocated
    bind(model := build_model(config_of(QWEN35_MOE[1] | {"max_position_embeddings": 2**18}, "model")), backend)
    sized = SizedModel(model, footprint_of_config(model, backend, "int4"), cache_specs(model, "fp8"))
    page = (Path(__file__).parents[3] / "docs/hardware.md").read_text()
    for gpu_gb, host_gb in [(12, 60), (12, 30), (8, 30)]:
        set_memory(0, host_gb * 10**9)
        offload = choose_offload([sized], EngineOptions(threads=1), Memory(gpu_gb * 10**9, gpu_gb * 10**9, False))
        sizes = f"{format_bytes(offload.num_bytes)} | {format_bytes(offload.host_bytes)}"
        assert f"| {gpu_gb} GB, {host_gb} GB | {sizes} | {offload.pools[0].num_slots:,} |" in page
