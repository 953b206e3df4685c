"""Whole layers on the CPU, with their KV caches and states. The oracle is transformers."""

import pytest
import torch

from nybble import OptionError, SamplingParams
from nybble.engine.offload import placement
from nybble.kernels.cpu.backend import CpuBackend
from nybble.models.layers.attention import PagedAttention
from tests.engine.offload.conftest import EXPERT_BYTES, GIB, offload_of, offloaded
from tests.engine.offload.test_experts import assert_decodes_as_transformers, greedy, long
from tests.heads.published import write_assistant, write_eagle3, write_mtp
from tests.models.configs import CONFIGS, KINDS, write_family
from tests.tiny import load_oracle, oracle_greedy, oracle_logits, random_tokens, relative_error, tokens_of, write_tiny
from tests.vision.conftest import seeing  # noqa: F401
from tests.vision.test_engine import CHATS, assert_all_answer

TWO_LAYERS = 200_000
PROMPTS = [random_tokens(20 + seed, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    kinds = ["linear_attention", "full_attention"] * 2
    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3.5", num_hidden_layers=4, layer_types=kinds)


def test_a_dense_model_with_a_tied_head(dense):
    llm, prompt = offloaded(dense, TWO_LAYERS), random_tokens(40)
    assert relative_error(llm.logits(prompt), oracle_logits(dense, prompt)) < 1e-5
    assert_decodes_as_transformers(llm, dense, random_tokens(9, seed=1), 8)
    on_cpu = [isinstance(attn.backend, CpuBackend) for attn in llm._engine.model.find(PagedAttention)]
    assert on_cpu == [True, True, False, False] and llm.stats()["offloaded_bytes"] >= TWO_LAYERS


@pytest.mark.long
@pytest.mark.parametrize("name", [*CONFIGS, "qwen4-exp", "opt-350m", "gemma4-plain", "qwen3.5-no-attention"])
def test_each_family(tmp_path, name):
    changes = {"num_kv_shared_layers": 0, "enable_moe_block": False} if name == "gemma4" else {}
    folder = write_family(tmp_path, name, **changes)
    llm = offloaded(folder, GIB)
    assert_decodes_as_transformers(llm, folder, random_tokens(20), 4)
    assert len(offload_of(llm).layers) == len(llm._engine.model.model.layers)


@pytest.mark.long
def test_on_triton_partials_and_post_norms_cross_in_replayed_graphs(tmp_path, monkeypatch):
    """The layer on the CPU lies between two others, as one may beside a draft head's taps."""
    monkeypatch.setattr(placement, "_movable_layers", lambda model, draft: [model.model.layers[1]])
    folder = write_family(tmp_path, "gemma3", num_hidden_layers=3, layer_types=[*KINDS, KINDS[0]])
    llm = offloaded(folder, 1, backend="triton", max_num_batched_tokens=24)
    assert_decodes_as_transformers(llm, folder, random_tokens(11), 5)
    assert llm.stats()["num_replayed_steps"] >= 2 and llm.stats()["num_padded_rows"] > 0


@pytest.mark.long
def test_on_triton_in_16_bits_with_quantized_weights_and_cache(tmp_path):
    folder, prompt = write_tiny(tmp_path), random_tokens(12)
    options = {"quantization": "int4", "kv_cache_dtype": "int8"}
    logits = offloaded(folder, 1, backend="triton", dtype="bfloat16", **options).logits(prompt)
    assert relative_error(logits, offloaded(folder, 0, **options).logits(prompt)) < 5e-2


@pytest.mark.long
@pytest.mark.parametrize("name", ["opt-350m", "qwen4-exp"])
def test_on_triton_in_16_bits_where_no_norm_reads_the_stream_first(tmp_path, monkeypatch, name):
    monkeypatch.setattr(placement.Placement, "_experts_on_gpu", lambda *_: [])
    folder, prompt = write_family(tmp_path, name), random_tokens(4)
    logits = offloaded(folder, 1, backend="triton", dtype="float16").logits(prompt)
    assert relative_error(logits, oracle_logits(folder, prompt)) < 2e-2


@pytest.mark.parametrize("mode", ["swap", long("recompute")])
def test_blocks_and_states_of_both_sides_are_swapped_forked_and_reused(hybrid, mode):
    llm = offloaded(hybrid, 300_000, num_blocks=7, preemption_mode=mode, async_scheduling=True)
    expected = oracle_greedy(hybrid, PROMPTS, 20, eos_token_id=None)
    assert tokens_of(llm.generate(PROMPTS, greedy(20))) == expected
    [forked] = llm.generate(PROMPTS[:1], SamplingParams(n=2, top_k=1, max_tokens=8, ignore_eos=True))
    assert [output.token_ids for output in forked.outputs] == [expected[0][:8]] * 2
    stats, offload = llm.stats(), offload_of(llm)
    assert stats["num_preemptions"] > 0 and (stats["num_swapped_blocks"] > 0) == (mode == "swap")
    assert offload.cache_indexes == offload.state_indexes == {0}


def test_an_moe_gives_up_layers_once_its_experts_are_too_few(moe):
    llm = offloaded(moe, 26 * EXPERT_BYTES)
    assert_decodes_as_transformers(llm, moe, random_tokens(9), 8)
    assert offload_of(llm).layers and llm.stats()["num_expert_misses"] > 0


@pytest.mark.long
def test_layers_that_share_a_cache_stay_together(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    folder = write_family(tmp_path, "gemma4", num_hidden_layers=6, layer_types=kinds, enable_moe_block=False)
    llm = offloaded(folder, GIB)
    assert_decodes_as_transformers(llm, folder, random_tokens(20), 4)
    assert offload_of(llm).layer_indexes == (0, 1)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["mtp", "eagle3", "assistant", "model"])
def test_drafts_change_no_token(tmp_path, dense, kind):
    folder, draft = tmp_path / "model", str(tmp_path / "draft")
    if kind == "mtp":
        write_mtp(tmp_path, "qwen3.5")
    elif kind == "assistant":
        write_family(folder, "gemma4", num_kv_shared_layers=0, enable_moe_block=False)
        write_assistant(tmp_path / "draft", load_oracle(folder))
    else:
        write_tiny(folder, num_hidden_layers=8)
    if kind == "eagle3":
        write_eagle3(tmp_path / "draft", load_oracle(folder), [2, 4, 5])
    llm = offloaded(folder, GIB, speculative_model={"model": str(dense), "mtp": kind}.get(kind, draft))
    assert tokens_of(llm.generate(PROMPTS, greedy(12))) == oracle_greedy(folder, PROMPTS, 12, eos_token_id=None)
    assert llm.stats()["num_draft_tokens"] > 0 and offload_of(llm).layers


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3-vl"])
def test_images_attend_both_ways_and_have_their_positions_on_the_cpu_too(seeing, name):  # noqa: F811
    llm = offloaded(seeing(name), 1)
    assert_all_answer(llm, seeing(name), name, CHATS[:2], greedy(4))
    assert offload_of(llm).layer_indexes == (0,)


def test_the_disk_cache_serves_only_the_same_split(dense, tmp_path):
    def cached_tokens(num_bytes):
        llm = offloaded(dense, num_bytes, prefix_cache_dir=tmp_path)
        [result] = llm.generate(PROMPTS[2:], greedy(4))
        assert tokens_of([result]) == oracle_greedy(dense, PROMPTS[2:], 4, eos_token_id=None)
        return result.num_cached_tokens

    # A block is as long as a head is wide, so the two layouts have one shape.
    assert [cached_tokens(num_bytes) for num_bytes in (TWO_LAYERS, TWO_LAYERS, 1, 0)] == [0, 16, 0, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"enable_lora": True}, "--enable-lora"), long({"model_impl": "transformers"}, "--model-impl")],
)
def test_what_cannot_run_on_two_devices_is_refused_by_name(dense, options, cause):
    with pytest.raises(OptionError, match=f"no layer can run on the CPU, because .*{cause}"):
        offloaded(dense, TWO_LAYERS, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_hybrid_swaps_and_replays(hybrid, monkeypatch):
    monkeypatch.undo()
    options = {"backend": "triton", "num_blocks": 7, "preemption_mode": "swap", "max_num_batched_tokens": 32}
    llm = offloaded(hybrid, 300_000, **options)
    assert tokens_of(llm.generate(PROMPTS, greedy(20))) == oracle_greedy(hybrid, PROMPTS, 20, eos_token_id=None)
    assert llm.stats()["num_swapped_blocks"] > 0 and llm.stats()["num_replayed_steps"] > 0
