"""Experts in host memory. The oracle is transformers, or for quantized weights the whole model on one device."""

import gc
import weakref

import numpy
import pytest
import torch

from nybble import LLM, LoRARequest, SamplingParams
from nybble.engine.offload.costs import MissCosts
from nybble.engine.offload.slots import SlotTable
from nybble.kernels.checks import OpChecker
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.layers.moe import Experts
from tests.adapters import logits_by, write_lora
from tests.engine.offload.conftest import EXPERT_BYTES, MOE, offload_of, offloaded
from tests.heads.published import write_mtp
from tests.models.configs import write_family
from tests.models.gguf.converting import convert, random_blocks
from tests.quant.quantizing import run
from tests.tiny import EXACT, oracle_greedy, oracle_logits, random_tokens, relative_error, tokens_of, write_tiny

HALF = 16 * EXPERT_BYTES
COUNTERS = ("num_expert_hits", "num_cpu_experts", "num_streamed_experts", "num_expert_evictions")
observe_cpu = MissCosts.observe_cpu  # a fixture replaces it


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)


def assert_decodes_as_transformers(llm, folder, prompt, max_tokens):
    [output] = llm.generate([prompt], greedy(max_tokens))[0].outputs
    expected = oracle_logits(folder, prompt + output.token_ids)[len(prompt) - 1 : -1].log_softmax(1).max(1)
    assert output.token_ids == expected.indices.tolist()
    got = [logprobs[token].logprob for token, logprobs in zip(output.token_ids, output.logprobs, strict=True)]
    assert got == pytest.approx(expected.values.tolist(), abs=1e-4)


def assert_went_every_way(stats):
    assert all(stats[name] > 0 for name in COUNTERS), stats
    assert stats["num_expert_misses"] > stats["num_cpu_experts"] + stats["num_streamed_experts"]  # copied, to stay


def test_hits_copies_and_the_cpu_give_the_whole_models_logits(moe):
    llm, prompt = offloaded(moe, HALF), random_tokens(40)
    assert relative_error(llm.logits(prompt), oracle_logits(moe, prompt)) < 1e-5
    assert_decodes_as_transformers(llm, moe, random_tokens(9, seed=1), 24)
    stats = llm.stats()
    assert_went_every_way(stats)
    assert stats["offloaded_bytes"] == HALF and 0 < stats["expert_hit_rate"] < 1
    assert {len(op.down_proj.weight) for op in llm._engine.model.find(Experts)} == {16}


@pytest.mark.long
def test_on_triton_padded_steps_replay_graphs_that_are_cut(moe):
    llm = offloaded(moe, HALF, backend="triton", max_num_batched_tokens=24)
    assert_decodes_as_transformers(llm, moe, random_tokens(11, seed=1), 7)
    stats = llm.stats()
    assert_went_every_way(stats)
    assert stats["num_replayed_steps"] >= 4 and stats["num_padded_rows"] > 0


@pytest.mark.long
def test_trellis_experts_on_triton_beside_an_adapter(tmp_path):
    sizes = {"num_hidden_layers": 2, "num_experts": 3, "moe_intermediate_size": 64, "head_dim": 32}
    base = write_tiny(tmp_path / "base", "qwen3_moe", **MOE | sizes)
    write_lora(tmp_path / "adapter", base, targets=("q_proj", "o_proj"))
    run(base, coded := tmp_path / "coded", format="trellis", method="rtn", bits=3, samples=1)
    llm, whole = offloaded(coded, 10**4, backend="triton", enable_lora=True), LLM(coded, **EXACT, enable_lora=True)
    prompt, adapter = random_tokens(2), LoRARequest("a", 1, tmp_path / "adapter")
    assert relative_error(*(model.logits(prompt, lora_request=adapter) for model in (llm, whole))) < 1e-4
    assert tokens_of(llm.generate([prompt], greedy(4))) == tokens_of(whole.generate([prompt], greedy(4)))
    assert llm.stats()["num_replayed_steps"] > 0 and llm.stats()["num_expert_misses"] > 0


@pytest.mark.long
def test_deterministic_steps_only_copy_and_give_the_whole_models_bits(tmp_path):
    folder = write_tiny(tmp_path, "qwen3_moe", **MOE | {"num_hidden_layers": 2, "num_experts": 4})
    options = {"backend": "triton", "dtype": "float16", "quantization": "int4", "deterministic": True}
    llm, prompt = offloaded(folder, 10**4, **options), random_tokens(5)
    assert torch.equal(llm.logits(prompt), offloaded(folder, 0, **options).logits(prompt))
    assert llm.stats()["num_expert_misses"] > 0 == llm.stats()["num_cpu_experts"]


def test_a_long_prompt_streams_through_and_leaves_the_recent_experts(tmp_path):
    folder = write_tiny(tmp_path, "qwen3_moe", **MOE, max_position_embeddings=512)
    llm, prompt = offloaded(folder, HALF, max_num_batched_tokens=300, enable_prefix_caching=False), random_tokens(300)
    for _ in range(3):
        llm.logits([7])
    before = llm.stats()
    assert relative_error(llm.logits(prompt), oracle_logits(folder, prompt)) < 1e-5
    after = llm.stats()
    assert after["num_cpu_experts"] == before["num_cpu_experts"] and after["num_streamed_experts"] >= 16
    llm.logits([7])
    assert llm.stats()["num_expert_misses"] == after["num_expert_misses"]


def test_padding_asks_for_no_expert(moe):
    llm = offloaded(moe, HALF)
    forward = llm._engine._runner.forward
    shape = forward.shape_of([], [3], has_images=False)._replace(num_sequences=3, longest_chunk=1)
    forward.load([], shape)
    assert forward.run(shape).isfinite().all() and llm.stats()["expert_hit_rate"] is None


def test_loading_never_has_more_than_one_offloaded_expert_on_the_device(moe, monkeypatch):
    counts, pack = [], ReferenceBackend.pack_experts
    monkeypatch.setattr(ReferenceBackend, "pack_experts", lambda *given: counts.append(given[2]) or pack(*given))
    offloaded(moe, HALF)
    assert counts == [1] * 2 * 32


TWO_MOE_LAYERS = {
    "gemma4": {},
    "gpt-oss": {},
    "mixtral": {},
    "qwen3.5-moe": {},
    "deepseek-v3": {"num_hidden_layers": 3},
    "nemotron-h": {"hybrid_override_pattern": "ME*E"},
    "lfm2-moe": {"num_dense_layers": 0},
}


@pytest.mark.parametrize("name", [name if name == "gpt-oss" else long(name) for name in TWO_MOE_LAYERS])
def test_each_family_of_moe(tmp_path, name):
    folder = write_family(tmp_path, name, **TWO_MOE_LAYERS[name])
    llm = offloaded(folder, 3 * EXPERT_BYTES // 2)
    assert_decodes_as_transformers(llm, folder, random_tokens(20), 8)
    assert llm.stats()["num_expert_misses"] > 0 and not offload_of(llm).layers


@pytest.mark.parametrize("quantization", ["int4", long("nf4"), long("fp8")])
def test_online_quantization(moe, quantization):
    llm, prompt = offloaded(moe, HALF // 8, quantization=quantization), random_tokens(20)
    assert relative_error(llm.logits(prompt), offloaded(moe, 0, quantization=quantization).logits(prompt)) < 1e-3
    assert llm.stats()["num_cpu_experts"] > 0


@pytest.mark.long
def test_a_gguf_file_whose_layers_differ_in_type_has_slots_for_each(tmp_path):
    converted, _ = convert(write_tiny(tmp_path / "model", "qwen3_moe", **MOE | {"moe_intermediate_size": 256}))
    names = [f"blk.{layer}.ffn_down_exps.weight" for layer in range(4)]
    blocks = {name: random_blocks(("Q4_K", "Q6_K")[at % 2], (8, 64, 256), at) for at, name in enumerate(names)}
    path, prompt = converted.changed(tensors=blocks).write(tmp_path / "model.gguf"), random_tokens(20)
    llm = offloaded(path, 80 * EXPERT_BYTES)
    assert relative_error(llm.logits(prompt), offloaded(path, 0).logits(prompt)) < 1e-3
    assert len(offload_of(llm).pools) == 2 and llm.stats()["num_cpu_experts"] > 0


@pytest.mark.long
def test_the_start_up_check_passes_and_leaves_the_slots_alone(tmp_path, monkeypatch):
    checked, check = set(), OpChecker.check
    monkeypatch.setattr(OpChecker, "check", lambda self, op, *a, **k: checked.add(op) or check(self, op, *a, **k))
    monkeypatch.setattr("nybble.kernels.triton.verification.read_record", lambda *_: None)
    folder = write_tiny(tmp_path, "qwen3_moe", **MOE | {"num_hidden_layers": 2, "num_experts": 4})
    limits = {"max_num_batched_tokens": 2, "max_num_seqs": 1, "max_model_len": 16}
    llm = offloaded(folder, 2 * EXPERT_BYTES, backend="triton", **limits)
    llm._engine.prepare_steps()
    assert {"route", "moe", "add"} <= checked
    assert not llm._engine.backend.fallbacks.in_use and llm.stats()["expert_hit_rate"] is None
    assert_decodes_as_transformers(llm, folder, random_tokens(2), 3)


@pytest.mark.long
def test_the_transformers_path(moe):
    llm = offloaded(moe, HALF, model_impl="transformers")
    assert_decodes_as_transformers(llm, moe, random_tokens(9, seed=1), 24)
    assert_went_every_way(llm.stats())


def test_an_adapter(moe, tmp_path):
    merged, prompt = write_lora(tmp_path, moe, targets=("q_proj", "o_proj", "lm_head")), random_tokens(20)
    llm = offloaded(moe, HALF, enable_lora=True)
    logits = llm._engine.logits(prompt, lora_request=LoRARequest("one", 1, str(tmp_path)))
    assert relative_error(logits, logits_by(merged, prompt)) < 1e-5 and llm.stats()["num_expert_misses"] > 0


@pytest.mark.long
def test_drafts_and_overlap_change_no_token(tmp_path):
    write_mtp(tmp_path, "qwen3.5-moe")
    folder, prompts = tmp_path / "model", [random_tokens(12, seed) for seed in range(3)]
    llm = offloaded(folder, 3 * EXPERT_BYTES, speculative_model="mtp", async_scheduling=True)
    assert tokens_of(llm.generate(prompts, greedy(10))) == oracle_greedy(folder, prompts, 10, eos_token_id=None)
    assert llm.stats()["num_draft_tokens"] > 0 and llm.stats()["num_expert_misses"] > 0


def test_the_weights_go_with_the_last_reference(moe):
    gc.disable()
    try:
        llm = offloaded(moe, HALF)
        pool = weakref.ref(llm._engine.model.find(Experts)[0].backend._pool)
        del llm
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_on_a_gpu_copies_race_with_no_step(tmp_path, monkeypatch, enforce_eager):
    """With real memory, real costs, and experts so large that a copy outlasts the layer that began it."""
    monkeypatch.undo()
    folder = write_tiny(tmp_path, "qwen3_moe", **MOE | {"hidden_size": 512, "moe_intermediate_size": 1024})
    options = {"backend": "triton", "max_num_batched_tokens": 32, "enforce_eager": enforce_eager}
    llm = offloaded(folder, 16 * 3 * 512 * 1024 * 4, **options)
    assert all(
        part.is_pinned() for part in llm._engine.model.find(Experts)[0].backend._pool._layers[0][0].tensors.values()
    )
    assert_decodes_as_transformers(llm, folder, random_tokens(70), 100)
    assert llm.stats()["num_expert_evictions"] > 0 and bool(llm.stats()["num_replayed_steps"]) != enforce_eager


def test_the_table_evicts_as_a_list_in_order_of_use_does():
    table, recent = SlotTable(num_layers=3, num_experts=5, num_slots=6), []
    for layer, expert in zip(numpy.random.randint(3, size=300), numpy.random.randint(5, size=300), strict=True):
        assert (table.slots[layer, expert] >= 0) == ((layer, expert) in recent)
        if table.slots[layer, expert] < 0:
            table.assign(layer, numpy.array([expert]), table.evict(1, numpy.array([], int))[0])
        table.touch(table.slots[layer, [expert]])
        recent = [*(other for other in recent if other != (layer, expert)), (layer, expert)][-6:]


@pytest.mark.parametrize(
    ("copy_s", "token_counts", "num_copies"),
    [(10, [1, 1, 1], 0), (0.1, [1, 1, 1], 3), (1, [1, 1, 1, 1], 2), (10, [200, 1, 1], 1)],
)
def test_misses_go_the_way_that_ends_sooner(copy_s, token_counts, num_copies):
    assert MissCosts(copy_s, cpu_s=1).count_copies(numpy.array(token_counts)) == num_copies


def test_the_cpus_cost_follows_what_is_measured_and_one_stall_moves_it_little():
    costs, one = MissCosts(copy_s=2, cpu_s=1), numpy.array([1])
    observe_cpu(costs, one, 1000)
    assert costs.count_copies(one) == 0
    for _ in range(50):
        observe_cpu(costs, one, 3)
    assert costs.count_copies(one) == 1
    assert 0 in [costs.count_copies(one) for _ in range(1000)]  # the CPU is tried again
