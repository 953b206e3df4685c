"""Several adapters in one engine. Each request gets the tokens of a model with its adapter merged."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, CheckpointError, LoRARequest, OptionError, RequestError, SamplingParams
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from tests.adapters import EVERYTHING, PROJECTIONS, greedy_by, logits_by, write_lora
from tests.models.configs import write_family
from tests.quant.formats.packing import write_quantized
from tests.quant.formats.test_readers import CASES
from tests.tiny import EXACT, copy_of, edit_json, load_oracle, random_tokens, relative_error, tokens_of, write_tiny

GREEDY = SamplingParams(temperature=0, max_tokens=10)
PROMPT = random_tokens(10) * 4
KINDS = [(PROJECTIONS, 4), (("q_proj", "v_proj"), 16), (EVERYTHING, 3)]
FIRST = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """Three adapters and then none, and the answer of each."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in KINDS]
    models = [write_lora(folder, tiny, seed, *KINDS[seed]) for seed, folder in enumerate(folders)]
    models.append(load_oracle(tiny))
    answers = [greedy_by(model, PROMPT, GREEDY.max_tokens) for model in models]
    assert len(set(map(tuple, answers))) == len(models)
    requests = [*(LoRARequest(f"a{index}", index + 1, folder) for index, folder in enumerate(folders)), None]
    return SimpleNamespace(folders=folders, models=models, requests=requests, answers=answers)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, **EXACT, enable_lora=True)


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        ({"max_num_batched_tokens": 24}, "num_cached_tokens"),
        pytest.param({"backend": "cpu"}, "num_replayed_steps", marks=pytest.mark.long),
        pytest.param({"backend": "cpu", "model_impl": "transformers"}, "num_replayed_steps", marks=pytest.mark.long),
        ({"backend": "cpu", "max_loras": 2, "async_scheduling": True}, "num_overlapped_steps"),
        pytest.param({"max_loras": 1, "async_scheduling": True}, "num_overlapped_steps", marks=pytest.mark.long),
        ({"num_blocks": 11, "preemption_mode": "swap"}, "num_swapped_blocks"),
        pytest.param(
            {"num_blocks": 11, "preemption_mode": "recompute", "max_loras": 2},
            "num_preemptions",
            marks=pytest.mark.long,
        ),
        pytest.param({"speculative_model": "the base"}, "num_draft_tokens", marks=pytest.mark.long),
    ],
)
def test_each_request_of_a_batch_gets_its_own_adapter(tiny, tuned, options, counter):
    options = {key: tiny if value == "the base" else value for key, value in options.items()}
    llm = LLM(tiny, **EXACT | options, enable_lora=True)
    results = llm.generate([PROMPT] * 8, GREEDY, lora_request=tuned.requests * 2)
    assert tokens_of(results) == tuned.answers * 2
    assert llm.stats()[counter] > 0
    assert tokens_of(llm.generate([PROMPT] * 8, GREEDY)) == tuned.answers[-1:] * 8


@pytest.mark.long
def test_n_gram_drafts_are_verified_with_the_adapter(tiny, tuned):
    llm, prompt = LLM(tiny, **EXACT, enable_lora=True, speculative_model="ngram"), list(range(2, 240))
    results = llm.generate([prompt] * 4, GREEDY, lora_request=tuned.requests)
    assert tokens_of(results) == [greedy_by(model, prompt, GREEDY.max_tokens) for model in tuned.models]
    assert llm.stats()["num_draft_tokens"] > 0


@pytest.mark.long
def test_on_triton_with_its_padding_and_its_fused_inputs(tiny, tuned, tmp_path):
    settings, write = CASES["gptq-act-order"]
    quantized, twin = write_quantized(tiny, tmp_path, settings, lambda _, *shape: write(*shape))
    models = write_lora(tmp_path / "adapter", twin, targets=EVERYTHING), load_oracle(twin)
    llm = LLM(quantized, **EXACT | {"backend": "triton"}, enable_lora=True, max_loras=1, num_blocks=8)
    params = [SamplingParams(temperature=0, max_tokens=count) for count in (2, 3)]
    results = llm.generate([PROMPT[:3]] * 2, params, lora_request=[LoRARequest("a", 1, tmp_path / "adapter"), None])
    assert tokens_of(results) == [greedy_by(models[0], PROMPT[:3], 2), greedy_by(models[1], PROMPT[:3], 3)]
    assert llm.stats()["num_padded_rows"] > 0


@pytest.mark.long
def test_a_start_as_on_a_gpu_captures_the_steps_with_adapters_and_those_without(tmp_path):
    base = write_tiny(tmp_path / "base", num_hidden_layers=1)
    models = write_lora(tmp_path / "adapter", base, targets=EVERYTHING), load_oracle(base)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "max_model_len": 8, "num_blocks": 2, "max_loras": 1}
    llm = LLM(base, **EXACT | {"backend": "triton"}, **sizes, enable_lora=True, async_scheduling=True)
    llm._engine.prepare_steps()
    requests = [LoRARequest("a", 1, tmp_path / "adapter"), None]
    results = llm.generate([[5]] * 2, SamplingParams(temperature=0, max_tokens=2), lora_request=requests)
    assert tokens_of(results) == [greedy_by(model, [5], 2) for model in models]
    assert llm.stats()["num_replayed_steps"] == llm.stats()["num_steps"]


def test_scores_and_beams_use_the_adapter(llm, tuned):
    request, model = tuned.requests[2], tuned.models[2]
    expected = logits_by(model, PROMPT)
    assert relative_error(llm.logits(PROMPT, lora_request=request), expected) < 1e-5
    [result] = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0, seed=0), lora_request=request)
    last = result.prompt_logprobs[-1][PROMPT[-1]].logprob
    assert last == pytest.approx(float(expected[-2].log_softmax(0)[PROMPT[-1]]), abs=1e-4)
    [result] = llm.generate(PROMPT, SamplingParams(n=2, use_beam_search=True, max_tokens=4), lora_request=request)
    beams = model.generate(torch.tensor([PROMPT]), num_beams=2, max_new_tokens=4, do_sample=False)
    assert result.outputs[0].token_ids == beams[0, len(PROMPT) :].tolist()


def test_the_prefix_cache_goes_by_an_adapters_content(tiny, tuned, tmp_path):
    llm = LLM(tiny, **EXACT, enable_lora=True, max_loras=1)

    def run(folder, name="same"):
        [result] = llm.generate(PROMPT, GREEDY, lora_request=LoRARequest(name, 1, folder))
        return result.outputs[0].token_ids, result.num_cached_tokens

    assert run(tuned.folders[0]) == (tuned.answers[0], 0)
    assert run(tuned.folders[1]) == (tuned.answers[1], 0)
    assert run(copy_of(tuned.folders[0], tmp_path), "other") == (tuned.answers[0], 32)
    assert run(copy_of(tuned.folders[2], tmp_path), "other") == (tuned.answers[2], 0)


@pytest.mark.long
def test_recurrent_snapshots_are_kept_apart(tmp_path):
    base = write_family(tmp_path / "base", "qwen3.5")
    targets = (*PROJECTIONS, "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj")
    model = write_lora(tmp_path / "adapter", base, targets=targets)
    llm = LLM(base, **EXACT, enable_lora=True)
    llm.generate(PROMPT, GREEDY)
    for num_cached in (0, 32):
        [result] = llm.generate(PROMPT, GREEDY, lora_request=LoRARequest("a", 1, tmp_path / "adapter"))
        assert (result.outputs[0].token_ids, result.num_cached_tokens) == (greedy_by(model, PROMPT, 10), num_cached)


def test_a_busy_adapter_cannot_keep_the_only_slot(tiny, tuned):
    engine = Engine(tiny, EngineOptions(**EXACT, enable_lora=True, max_loras=1))
    busy, other, *_ = tuned.requests
    params, ended = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True), []
    for request_id, adapter in enumerate([busy, other, busy, None]):
        engine.add_request(request_id, [5], params, lora_request=adapter)
    for request_id in range(4, 14):
        ended += [update.request_id for update in engine.step() if update.is_last]
        engine.add_request(request_id, [5], params, lora_request=busy)
    assert ended == [0, 2, 3, 1]


def test_the_named_adapters_size_the_slots_and_these_are_in_the_plan(tiny, tuned):
    modules = [f"{request.lora_name}={request.lora_path}" for request in tuned.requests[:3]]
    plain, llm = LLM(tiny, **EXACT), LLM(tiny, **EXACT, lora_modules=modules)
    loras = llm._engine._adapters.slots._loras.values()
    assert {lora.up.shape[:2] for lora in loras} == {(3, 16)}
    num_bytes = sum(lora.down.nbytes + lora.up.nbytes for lora in loras)
    regions = {matrix.untyped_storage().data_ptr() for lora in loras for matrix in (lora.down, lora.up)}
    assert len(regions) == 1  # or none would be large enough for a huge page
    assert llm.stats()["weight_bytes"] == plain.stats()["weight_bytes"] + num_bytes
    with pytest.raises(OptionError, match="for its weights"):
        LLM(tiny, **EXACT, enable_lora=True, max_loras=10**9)
    with pytest.raises(OptionError, match="--max-lora-rank 16"):
        LLM(tiny, **EXACT, lora_modules=modules, max_lora_rank=8)


def test_a_step_with_no_adapter_runs_no_op_for_one(llm, tuned, monkeypatch):
    llm.generate(PROMPT, GREEDY, lora_request=tuned.requests[2])
    monkeypatch.setattr(llm._engine.backend, "add_lora", None)
    assert tokens_of(llm.generate(PROMPT, GREEDY)) == tuned.answers[-1:]
    assert llm._engine.model.model.layers[0].mlp.act_fn.next_weight is not None


def test_the_weights_are_freed_with_the_last_reference(tiny, tuned):
    llm = LLM(tiny, **EXACT, enable_lora=True)
    llm.generate(PROMPT, GREEDY, lora_request=tuned.requests[0])
    model = weakref.ref(llm._engine.model)
    gc.disable()
    try:
        del llm
        assert model() is None
    finally:
        gc.enable()


def added(name, *shape):
    return lambda tensors: tensors.update({f"base_model.model.{name}": torch.ones(shape)})


def moved(module):
    def move(tensors):
        for suffix in ("lora_A.weight", "lora_B.weight"):
            tensors[f"base_model.model.{module}.{suffix}"] = tensors.pop(f"{FIRST}.{suffix}")

    return move


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"alora_invocation_tokens": [4]}, None, "alora_invocation_tokens"),
        ({"r": 8}, None, "r = 8"),
        ({"rank_pattern": {"(": 4}}, None, "not valid"),
        ({"layers_to_transform": [1]}, None, "layers.0.* no matrix that adapter_config.json targets"),
        ({"modules_to_save": ["lm_head"]}, added("lm_head.weight", 288, 64), "lm_head .modules_to_save"),
        ({}, added("lm_head.weight", 288, 64), "has its own lm_head"),
        ({}, added("model.embed_tokens.weight", 290, 64), r"embed_tokens has the shape \[290, 64\]"),
        ({"bias": "all"}, added("model.layers.0.self_attn.q_proj.base_layer.bias", 64), "trained bias"),
        ({}, added("model.embed_tokens.token_adapter.trainable_tokens_delta", 1, 64), "trainable_token_indices"),
        ({}, added("model.norm.weight", 64), "model.norm.weight"),
        ({}, added("model.layers.0.self_attn.q_proj.lora_A.weight", 4, 32), r"q_proj has the shape \[64, 32\]"),
        ({}, moved("model.layers.2.self_attn.q_proj"), "layers.2.self_attn.q_proj is no linear layer"),
        ({}, moved("model.layers.0.mlp.experts.0.up_proj"), "experts"),
        ({}, lambda tensors: tensors.pop(f"{FIRST}.lora_B.weight"), "lora_B.weight is missing"),
        ({}, lambda tensors: tensors.pop(f"{FIRST}.lora_A.weight"), "q_proj.lora_B.weight"),
        ({}, lambda tensors: tensors[f"{FIRST}.lora_A.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(llm, tuned, tmp_path, settings, change, message):
    folder = copy_of(tuned.folders[0], tmp_path)
    edit_json(folder / "adapter_config.json", **settings)
    if change:
        tensors = load_file(tuned.folders[0] / "adapter_model.safetensors")
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        change(tensors)
        save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        llm.generate([PROMPT, PROMPT], GREEDY, lora_request=[None, LoRARequest("bad", 1, folder)])
    assert not llm.stats()["num_waiting"]


def test_a_wrong_request_says_what_to_give(tiny, llm, tuned):
    with pytest.raises(RequestError, match="enable_lora"):
        LLM(tiny, **EXACT).generate(PROMPT, GREEDY, lora_request=tuned.requests[0])
    for wrong in (tuned.requests, "a0"):
        with pytest.raises(RequestError, match="one or None for each of the 1 prompts"):
            llm.chat([{"role": "user", "content": "Hi"}], GREEDY, lora_request=wrong)
    with pytest.raises(CheckpointError, match="no adapter_config"):
        llm.generate(PROMPT, GREEDY, lora_request=LoRARequest("base", 1, tiny))
    for modules in (["path"], ["a="], ['{"name": "a"}'], ["a=x", "A=y"]):
        with pytest.raises(OptionError, match="--lora-modules"):
            EngineOptions(lora_modules=modules)
