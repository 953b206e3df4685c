"""Each head's logits, at every depth of every draft, against its published form."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from nybble import LLM, CheckpointError, OptionError, SamplingParams
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from tests.heads.published import DONORS, write_assistant, write_eagle3, write_mtp
from tests.models.configs import CONFIGS, write_family
from tests.models.gguf.cases import write_case
from tests.models.gguf.converting import convert, decode, random_blocks
from tests.models.test_published_hybrids import BLOCK_FP8, from_block_fp8, to_block_fp8
from tests.quant.quantizing import run
from tests.quant.unpacking import unpacked
from tests.tiny import EXACT, copy_of, edit_json, edit_tensors, load_oracle, random_tokens, tokens_of, write_tiny

CPU = EXACT | {"backend": "cpu", "block_size": 4, "num_speculative_tokens": 3}
PROMPTS = [random_tokens(length, length) for length in (1, 9)]
# So hot that the shared noise decides most tokens, and even a random head is often right.
HOT = SamplingParams(temperature=4, seed=1, max_tokens=14, ignore_eos=True)
TAPS = "eagle_aux_hidden_state_layer_ids"


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def check(llm, drafts, oracle, limit=2e-4):
    llm.generate(PROMPTS, HOT)
    drafts.check(oracle, limit)
    assert 0 < llm.stats()["num_accepted_tokens"] < llm.stats()["num_draft_tokens"]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A Llama with enough layers for EAGLE-3's usual three."""
    folder = write_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)
    return folder, load_oracle(folder)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("gemma"), "gemma4")
    return folder, load_oracle(folder)


@pytest.mark.parametrize("name", [name if name == "glm4-moe-lite" else long(name) for name in DONORS])
def test_an_mtp_layer(with_mtp, drafts, name):
    folder, oracle = with_mtp(name)
    check(LLM(folder, **CPU, speculative_model="mtp"), drafts, oracle)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "nemotron-h"])
def test_an_mtp_layer_in_a_gguf_file_or_beside_one(tiny, tmp_path, drafts, name):
    oracle = write_mtp(tmp_path, name, write_case)
    target, donor = convert(write_case(tmp_path / "bare", name))[0], convert(tmp_path / "donor")[0]
    count = target.settings["block_count"]
    block = f"blk.{count}"
    layers = {key.replace("1.attn_norm", "1.post_attention_norm"): value for key, value in donor.tensors.items()}
    tensors = {re.sub(r"blk\.\d", block, key): value for key, value in layers.items() if "blk." in key}
    tensors[f"{block}.nextn.shared_head_norm.weight"] = donor.tensors["output_norm.weight"]
    tensors |= {f"{block}.nextn.{part}.weight": getattr(oracle, part).numpy() for part in ("enorm", "hnorm", "eh_proj")}
    settings = {"block_count": count + 1, "nextn_predict_layers": 1}
    for key in ("attention.recurrent_layers", "attention.head_count_kv", "feed_forward_length"):
        if isinstance(by_layer := target.settings.get(key), list):
            settings[key] = [*by_layer, False if "recurrent" in key else max(by_layer)]
    whole = target.changed(settings, tensors)
    check(LLM(whole.write(tmp_path / "model.gguf"), **CPU, speculative_model="mtp"), drafts, oracle)
    drafts.clear()
    blocks = random_blocks("Q8_0", oracle.eh_proj.shape, seed=0)
    changes = {key: None for key in target.tensors if "blk." in key} | {f"{block}.nextn.eh_proj.weight": blocks}
    alone, oracle.eh_proj = (
        whole.changed(tensors=changes).write(tmp_path / "mtp-model.gguf"),
        torch.tensor(decode(blocks)),
    )
    check(LLM(target.write(tmp_path / "bare.gguf"), **EXACT, speculative_model=alone), drafts, oracle)
    with pytest.raises(OptionError, match="no MTP layer that follows"):
        LLM(tiny, **CPU, speculative_model=alone)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "nemotron-h"])
def test_an_mtp_layer_is_quantized_with_its_model(with_mtp, drafts, name):
    folder, oracle = with_mtp(name)
    options = [
        {"speculative_model": drafted, "quantization": kind} for drafted in ("none", "mtp") for kind in (None, "int8")
    ]
    *others, llm = (LLM(folder, **EXACT, **own) for own in options)
    plain, small, with_head, small_with_head = (engine.stats()["weight_bytes"] for engine in (*others, llm))
    assert small_with_head - small < 0.5 * (with_head - plain)
    llm.generate(PROMPTS, HOT)
    assert drafts.errors(lambda request: oracle).median() < 0.05  # a close choice of experts may tip


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "glm4-moe-lite"])
def test_nybble_quantize_keeps_the_mtp_layer_which_then_runs_in_8_bits(with_mtp, tmp_path, drafts, name):
    folder, oracle = with_mtp(name)
    run(folder, tmp_path / "out", method="rtn", bits=8, samples=1)
    assert json.loads((tmp_path / "out/config.json").read_text()).get("num_nextn_predict_layers", 1) == 1
    llm, oracle = LLM(tmp_path / "out", **EXACT), copy.copy(oracle)
    plain, with_head, small = (
        inspect_model(str(path), EngineOptions(**EXACT, speculative_model=drafted))["weight_bytes"]
        for path, drafted in ((folder, "none"), (folder, "mtp"), (tmp_path / "out", "none"))
    )
    assert llm.stats()["weight_bytes"] - small < 0.5 * (with_head - plain)
    edit_tensors(
        tmp_path / "out", lambda tensors: [tensors.pop(key) for key in [*tensors] if re.search("mtp|layers.2", key)]
    )
    oracle.target = unpacked(tmp_path / "out", tmp_path / "plain")
    llm.generate(PROMPTS, HOT)
    assert 1e-3 < drafts.errors(lambda request: oracle).median() < 0.05


@pytest.mark.long
@pytest.mark.parametrize("saved_as", ["gptq", "awq", "compressed-tensors"])
def test_an_unquantized_mtp_layer_need_not_be_listed_as_such(with_mtp, tmp_path, saved_as):
    run(with_mtp("qwen3.5-moe")[0], folder := tmp_path / "out", method="rtn", samples=1, format=saved_as)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    unlisted = {key: value for key, value in settings.items() if "mtp" not in str(value)}
    assert unlisted != settings
    edit_json(folder / "config.json", quantization_config=unlisted)
    llm, plain = (
        LLM(folder, **EXACT | {"backend": "cpu"}),
        LLM(folder, **EXACT | {"backend": "cpu"}, speculative_model="none"),
    )
    assert llm.generate(PROMPTS, HOT) == plain.generate(PROMPTS, HOT) and llm.stats()["num_accepted_tokens"]


@pytest.mark.long
def test_an_mtp_layer_in_block_fp8(tmp_path, drafts):
    def write_rounded(folder, name, **changes):
        write_family(folder, name, **changes)
        for change in (to_block_fp8, from_block_fp8):
            edit_tensors(folder, change)
        return folder

    oracle = write_mtp(tmp_path, "deepseek-v3", write_rounded, attention_bias=False, v_head_dim=32)
    edit_tensors(tmp_path / "model", to_block_fp8)
    edit_json(tmp_path / "model/config.json", quantization_config=BLOCK_FP8)
    from_block_fp8(rounded := load_file(tmp_path / "model/model.safetensors"))
    oracle.eh_proj = rounded["model.layers.2.eh_proj.weight"]
    check(LLM(tmp_path / "model", **EXACT), drafts, oracle)


EAGLES = {
    "the usual layers": ([2, 3, 4], {}),
    "outputs of layers": ([1, 2, 6], {"eagle_config": {TAPS: [0, 1, 5]}, "fc_norm": True, "norm_output": True}),
    "inputs of layers": ([0, 5, 5], {"layout": "speculators", TAPS: [0, 5, 5], "norm_before_residual": True}),
    "a whole vocabulary": ([2, 3, 4], {"layout": "speculators", "draft_vocab_size": 288, "norm_before_fc": True}),
    "a Qwen3 layer": ([2, 3, 4], {"layout": "speculators", "layer": {"model_type": "qwen3"}}),
}


@pytest.mark.parametrize("name", [name if name == "the usual layers" else long(name) for name in EAGLES])
def test_an_eagle3_head(deep, tmp_path, drafts, name):
    (folder, target), (taps, settings) = deep, EAGLES[name]
    oracle = write_eagle3(tmp_path, target, taps, **settings)
    check(LLM(folder, **CPU, speculative_model=tmp_path), drafts, oracle)


@pytest.mark.long
def test_an_eagle3_head_with_a_window(deep, tmp_path, drafts):
    layer = {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 6,
        "layer_types": ["sliding_attention"],
    }
    oracle = write_eagle3(tmp_path, deep[1], [2, 3, 4], "speculators", layer=layer)
    LLM(deep[0], **CPU, speculative_model=tmp_path).generate(PROMPTS, HOT)
    LLM(deep[0], **CPU, speculative_model=tmp_path, async_scheduling=True).generate(PROMPTS[1], HOT)
    drafts[:] = [seen for seen in drafts if not seen.chunk.start < 6 < seen.chunk.start + len(seen.logits) - 1]
    assert min(seen.chunk.start for seen in drafts) < 6 < max(seen.chunk.start for seen in drafts)
    drafts.check(oracle)


@pytest.mark.long
def test_an_eagle3_head_loads_its_embedding_only_if_that_is_not_the_targets(deep, tmp_path, drafts):
    (folder, target), sizes = deep, []
    for embedding in (None, target.get_input_embeddings().weight.detach(), torch.randn(288, 64)):
        oracle = write_eagle3(tmp_path, target, [2, 3, 4], embedding=embedding)
        sizes.append((llm := LLM(folder, **CPU, speculative_model=tmp_path)).stats()["weight_bytes"])
    assert sizes[0] == sizes[1] < sizes[2]
    check(llm, drafts, oracle)
    drafts.clear()
    oracle = write_eagle3(tmp_path, target, [2, 3, 4], size=32, embedding=torch.randn(288, 32), target_hidden_size=64)
    check(LLM(folder, **CPU, speculative_model=tmp_path), drafts, oracle)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("gpt2", "opt")])
def test_eagle3_reads_the_residual_stream_whatever_is_deferred(tmp_path, drafts, name):
    folder = write_family(tmp_path / "model", name)
    oracle = write_eagle3(tmp_path / "head", load_oracle(folder), [0, 1], **{TAPS: [0, 1]})
    check(LLM(folder, **CPU, speculative_model=tmp_path / "head"), drafts, oracle)


@pytest.mark.long
@pytest.mark.parametrize("clusters", [{}, {"use_ordered_embeddings": True, "num_centroids": 24}])
def test_gemma4s_assistant(gemma, tmp_path, drafts, clusters):
    oracle = write_assistant(tmp_path, gemma[1], centroid_intermediate_top_k=20, **clusters)
    check(LLM(gemma[0], **CPU, speculative_model=tmp_path, async_scheduling=bool(clusters)), drafts, oracle)


def test_a_model_with_no_mtp_layer_says_so(tiny, with_mtp, tmp_path):
    with pytest.raises(OptionError, match=r"no MTP layer for llama models.*ngram"):
        LLM(tiny, **EXACT, speculative_model="mtp")
    folder = copy_of(with_mtp("glm4-moe-lite")[0], tmp_path)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.2.eh_proj.weight"))
    with pytest.raises(CheckpointError, match=r"lacks the tensor model\.layers\.2\.eh_proj"):
        LLM(folder, **EXACT, speculative_model="mtp")
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in [*tensors] if ".layers.2." in name])
    with pytest.raises(OptionError, match="has no MTP layer"):
        LLM(folder, **EXACT, speculative_model="MTP")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 300}, "another model: it needs a vocab_size of 300, and the model's is 288"),
        ({"target_hidden_size": 128}, "it needs a hidden_size of 128"),
        ({TAPS: [2, 3, 8]}, r"reads the layers \[2, 3, 8\], and the model has 7"),
        ({TAPS: "all"}, "needs a list of layers"),
        ({TAPS: [2, 3]}, r"fc\.weight .* has the shape \[64, 192\]"),
        ({"draft_vocab_size": "32k"}, "draft_vocab_size"),
        ({"num_hidden_layers": 2}, "one Llama or Qwen3 layer"),
        ({"speculators_model_type": "dflash"}, "does not run .dflash"),
        ({"model_type": "gemma4_assistant"}, "needs a native Gemma 4"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(deep, tmp_path, changes, message):
    write_eagle3(tmp_path, deep[1], [2, 3, 4])
    edit_json(tmp_path / "config.json", **changes, drop=["architectures"] if "model_type" in changes else [])
    with pytest.raises((OptionError, CheckpointError), match=message):
        LLM(deep[0], **EXACT, speculative_model=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(("name", "impl"), [("gpt2", "auto"), ("qwen4", "auto"), ("granite", "transformers")])
def test_eagle3_is_refused_where_the_residual_stream_cannot_be_read(deep, tmp_path, name, impl):
    write_eagle3(tmp_path / "head", deep[1], [0, 1], **{TAPS: [0, 1]})
    with pytest.raises(CheckpointError, match="between its layers"):
        LLM(write_family(tmp_path / "model", name), **EXACT, model_impl=impl, speculative_model=tmp_path / "head")


def test_a_reduced_vocabulary_must_lie_within_the_targets(deep, tmp_path):
    write_eagle3(tmp_path, deep[1], [2, 3, 4])
    edit_tensors(tmp_path, lambda tensors: tensors["d2t"].add_(40))
    with pytest.raises(CheckpointError, match="d2t names tokens"):
        LLM(deep[0], **EXACT, speculative_model=tmp_path)


@pytest.mark.long
def test_a_head_full_of_nan_only_wastes_its_drafts(deep, tmp_path, drafts):
    write_eagle3(tmp_path, deep[1], [2, 3, 4])
    edit_tensors(tmp_path, lambda tensors: tensors["fc.weight"].fill_(torch.nan))
    expected = tokens_of(LLM(deep[0], **CPU | {"num_speculative_tokens": None}).generate(PROMPTS, HOT))
    assert tokens_of(LLM(deep[0], **CPU, speculative_model=tmp_path).generate(PROMPTS, HOT)) == expected and drafts
