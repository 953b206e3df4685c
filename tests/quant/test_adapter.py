"""An adapter beside a full model. The oracle is a folder whose weights had the update added here."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, CheckpointError
from nybble.quant import online
from tests.quant.quantizing import run, tensors_of
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    oracle_logits,
    random_tokens,
    relative_error,
    write_tiny,
)

PROMPT, RANK, ALPHA = random_tokens(12), 4, 8
MODULES = ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj", "lm_head"]
FIRST = f"base_model.model.{MODULES[0]}.lora_A.weight"


def write_adapter(folder, seed=0, modules=MODULES):
    """Gives what it adds to each weight."""
    generator, tensors, updates = torch.Generator().manual_seed(seed), {}, {}
    weights = load_file(folder / "model.safetensors")
    for module in modules:
        height, width = weights.get(f"{module}.weight", weights["model.embed_tokens.weight"]).shape
        down, up = (0.1 * torch.randn(shape, generator=generator) for shape in ((RANK, width), (height, RANK)))
        tensors |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        updates[f"{module}.weight"] = ALPHA / RANK * up @ down
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.rpartition(".")[2] for module in modules]
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=RANK, lora_alpha=ALPHA, target_modules=targets)
    return updates


def merged_copy(original, destination, updates):
    def add(tensors):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
        tensors.update({name: tensors[name].float() + update for name, update in updates.items()})

    edit_tensors(copy_of(original, destination), add)
    edit_json(destination / "config.json", tie_word_embeddings=False)
    return destination


def logits(folder, **options):
    return LLM(folder, **EXACT | options).logits(PROMPT)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("changes", [{}, {"dtype": torch.bfloat16, "tie_word_embeddings": True}], ids=["plain", "tied"])
def test_it_is_served_and_quantized_as_the_fine_tune(tmp_path, changes):
    base = write_tiny(tmp_path / "base", **changes)
    folder = copy_of(base, tmp_path / "tuned")
    expected = oracle_logits(merged_copy(base, tmp_path / "merged", write_adapter(folder)), PROMPT)
    assert relative_error(oracle_logits(base, PROMPT), expected) > 0.2
    assert relative_error(logits(folder), expected) < 1e-5
    assert relative_error(logits(folder, backend="auto"), expected) < 0.03
    run(folder, out := tmp_path / "out", method="gptq", bits=8)
    assert relative_error(logits(out), expected) < 0.03
    assert not list(out.glob("adapter*"))
    assert tensors_of(out)["lm_head.weight"].dtype == changes.get("dtype", torch.float32)


def test_converted_weights_follow_the_adapter(tiny, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(online, "SMALLEST_KEPT_BYTES", 0)
    plain = logits(folder, quantization="int8")
    assert list(tmp_path.glob("cache/nybble/weights/*/*"))
    for seed in (0, 1):
        updates = write_adapter(folder, seed)
        expected = oracle_logits(merged_copy(tiny, tmp_path / f"merged-{seed}", updates), PROMPT)
        assert relative_error(logits(folder, quantization="int8"), expected) < 0.03
    edit_json(folder / "adapter_config.json", lora_alpha=0)
    assert torch.equal(logits(folder, quantization="int8"), plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type = 'PREFIX_TUNING'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"a_later_idea": True}, "a_later_idea"),
        ({"r": 8}, r"lora_A.* of the shape \[4, \d+\]"),
        ({"lora_alpha": "8"}, "a number for lora_alpha"),
        ({"use_dora": True}, "lora_magnitude_vector.* is missing"),
        ({"target_modules": ["q_proj", "lm_head"]}, "down_proj.* no matrix that"),
        ({"target_modules": "("}, "not valid"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_applied_are_refused_by_name(folder, changes, message):
    write_adapter(folder)
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        logits(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.clear, "holds no tensors"),
        (lambda tensors: tensors.pop(FIRST), "q_proj.lora_B.weight is of a kind"),
        (lambda tensors: tensors[FIRST].fill_(torch.nan), "q_proj.lora_A.weight .*NaN"),
        (lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 64)}), "score.weight is no"),
        (lambda tensors: tensors.update({"base_model.model.lm_head.weight": torch.ones(290, 64)}), r"\[290, 64\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(folder, change, message):
    write_adapter(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        logits(folder)


def test_an_adapter_with_no_weights(folder):
    write_adapter(folder)
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="no adapter_model"):
        logits(folder)


def test_a_stored_head_that_differs_stays_although_the_config_ties_it(tiny, folder, tmp_path):
    """peft saves the whole embedding beside its factors."""
    expected = oracle_logits(merged_copy(tiny, tmp_path / "merged", write_adapter(folder, modules=MODULES[:1])), PROMPT)
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    tensors["base_model.model.model.embed_tokens.weight"] = embedding
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert relative_error(logits(folder), expected) < 1e-5
