"""Folders as people really have them: each loads right, or is refused by name."""

import json
import pickle
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file

from nybble import LLM, CheckpointError
from tests.quant.quantizing import run
from tests.tiny import EXACT, cached_oracle, edit_json, edit_tensors, oracle_logits, random_tokens, relative_error

PROMPT, DOWN = random_tokens(12), "model.layers.1.mlp.down_proj.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def matches(folder, original):
    return relative_error(LLM(folder, **EXACT).logits(PROMPT), oracle_logits(original, PROMPT)) < 1e-5


def refused(folder, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(folder, **EXACT)


@pytest.fixture
def sharded(tiny, tmp_path):
    cached_oracle(tiny).save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    return tmp_path / "sharded"


def test_files_that_the_index_does_not_name_are_left_alone(tiny, sharded):
    (sharded / "consolidated.safetensors").write_text("not even a safetensors file")
    assert matches(sharded, tiny)


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_one_weights_file_comes_before_a_stale_index(sharded, folder, keeps_shards):
    edit_tensors(folder, lambda tensors: tensors[DOWN].neg_())
    for file in sharded.glob("model*" if keeps_shards else "*.index.json"):
        file.rename(folder / file.name)
    assert matches(folder, folder)


def test_an_index_that_names_absent_tensors_or_the_wrong_shard(tiny, sharded):
    homes = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    other = next(shard for shard in homes.values() if shard != homes[DOWN])
    edit_json(sharded / "model.safetensors.index.json", weight_map=homes | {"mtp.fc.weight": other, DOWN: other})
    assert matches(sharded, tiny)


def test_the_weights_and_the_config_that_config_json_names(tiny, folder, tmp_path):
    (folder / "tuned.safetensors").write_bytes((tiny / "model.safetensors").read_bytes())
    edit_tensors(folder, lambda tensors: tensors[DOWN].neg_())
    (folder / "config.4.0.0.json").write_bytes((folder / "config.json").read_bytes())
    edit_json(folder / "config.4.0.0.json", rms_norm_eps=0.5, transformers_weights="tuned.safetensors")
    edit_json(folder / "config.json", configuration_files=["config.4.0.0.json", "config.99.0.0.json"])
    assert matches(folder, folder) and not matches(folder, tiny)
    run(folder, tmp_path / "out", method="int8")
    assert relative_error(LLM(tmp_path / "out", **EXACT).logits(PROMPT), oracle_logits(folder, PROMPT)) < 0.03
    for name, message in [("../model.safetensors", "outside"), ("absent.safetensors", "no absent.safetensors")]:
        edit_json(folder / "config.4.0.0.json", transformers_weights=name)
        refused(folder, message)


def test_a_missing_shard(sharded):
    (shard := sorted(sharded.glob("model-*"))[1]).unlink()
    refused(sharded, f"lacks the shard {shard.name}")


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        (None, "no valid weight_map"),
        ({"a": "../model.safetensors"}, "outside"),
        ({"lost": "first"}, "the tensor"),
    ],
)
def test_a_wrong_index(sharded, homes, message):
    sorted(sharded.glob("model-*"))[0].rename(sharded / "first.safetensors")
    edit_json(
        sharded / "model.safetensors.index.json", weight_map=homes and {k: f"{v}.safetensors" for k, v in homes.items()}
    )
    refused(sharded, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:40], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: POINTER, "Git LFS pointer.*git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "not a safetensors file"),
        (lambda data: data[:8] + b"\0" * 50 + data[58:], "damaged header"),
        (lambda data: b"GGUF" + data, "GGUF"),
    ],
)
def test_a_damaged_weights_file(folder, damage, message):
    (folder / "model.safetensors").write_bytes(damage((folder / "model.safetensors").read_bytes()))
    refused(folder, rf"model\.safetensors .*{message}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lacks the tensor {DOWN}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.pop("model.layers.0.self_attn.k_proj.weight"), "lacks the tensor .*k_proj"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].T}), rf"{DOWN} .*\[96, 64\].*\[64, 96\]"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].int()}), f"{DOWN} .*int32"),
        (lambda tensors: tensors.update({"model.extra.weight": torch.ones(3)}), "model.extra.weight .*no part"),
        (lambda tensors: tensors.update({DOWN[:-6] + "bias": torch.ones(64)}), "down_proj.bias .*no bias"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "model.norm.weight .*NaN"),
    ],
)
def test_a_wrong_tensor(folder, change, message):
    edit_tensors(folder, change)
    refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1.* no part"),
        ({"vocab_size": 300}, r"embed_tokens.*\[300, 64\]"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"hidden_act": "swoosh"}, "swoosh"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_scaling": "linear"}, "an object for rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "scaling factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "partial_rotary_factor": 2.0}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "'mamba'.*keep more than keys and values"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_tensors_or_is_unknown(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    refused(folder, message)


@pytest.mark.parametrize("file_name", ["config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b'{"a": 1,', b"", b"[]", b'{"a": "\xe9"}', POINTER])
def test_a_damaged_settings_file(folder, file_name, content):
    (folder / file_name).write_bytes(content)
    refused(folder, file_name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny, folder, encoding):
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    messages = [{"role": "user", "content": "Hi"}]
    ours, original = (LLM(each, **EXACT, seed=0).chat(messages) for each in (folder, tiny))
    assert ours == original


def test_old_rope_buffers_are_harmless(tiny, folder):
    edit_tensors(folder, lambda each: each.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}))
    assert matches(folder, tiny)


def test_a_tied_head_that_is_also_stored(tiny, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="stored head is used"):
        assert matches(folder, tiny)
    edit_tensors(folder, lambda each: each.update({"lm_head.weight": each["model.embed_tokens.weight"].clone()}))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        saved = LLM(tiny, **EXACT).stats()["weight_bytes"] - LLM(folder, **EXACT).stats()["weight_bytes"]
    assert saved == 288 * 64 * 4 and matches(folder, folder)


def test_a_pickle_loads_only_as_tensors(tiny, folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(load_file(tiny / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert matches(folder, tiny)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    refused(folder, r"pytorch_model\.bin .*weights_only")
    assert not (tmp_path / "ran").exists()


def test_tokenizer_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nimport transformers\n"
    (folder / "own.py").write_text(code + "class Own(transformers.PreTrainedTokenizerFast): pass\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    refused(folder, r"own\.py.*--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    assert type(LLM(folder, **EXACT, trust_remote_code=True).get_tokenizer()).__name__ == "Own"


def test_a_sentencepiece_vocabulary_alone_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(b"\x0a\x0e\x0a\x05<unk>")
    refused(folder, "pip install sentencepiece")


def test_a_shard_name_that_no_file_can_have(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"a": "x" * 300})
    refused(sharded, "lacks the shard")


def test_what_is_not_a_checkpoint_says_what_to_give_instead(folder, tmp_path):
    refused(tmp_path / "nowhere", "no folder .*nowhere")
    refused(folder / "config.json", "is a file, not GGUF. Give the folder")
    refused(tmp_path, r"no config\.json\. It holds: model")
    (tmp_path / "adapter_config.json").write_text(json.dumps({}))
    refused(tmp_path, "LoRA adapter")
