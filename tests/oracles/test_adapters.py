"""Adapters that peft wrote, beside a full model, against what transformers and peft make of that folder."""

import peft
import pytest
import torch

from nybble import LLM, CheckpointError
from tests.models.configs import CONFIGS, write_family
from tests.tiny import EXACT, load_oracle, oracle_logits, random_tokens, relative_error, write_tiny

PROMPT = [5, 9, *random_tokens(20)]
TIED, QV = {"tie_word_embeddings": True}, ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "plain": ("llama", {}, {}),
    "bfloat16": ("llama", {"dtype": torch.bfloat16}, {"target_modules": "all-linear"}),
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 1}}),
    "some-layers": ("llama", {}, {"layers_to_transform": [1], "use_rslora": True}),
    "regex": ("llama", {}, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]}),
    "dora": ("qwen2", {}, {"use_dora": True, "target_modules": [*QV, "embed_tokens", "lm_head"]}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "lora-bias": ("qwen2", {}, {"lora_bias": True}),
    "saved": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tokens": ("llama", {}, {"trainable_token_indices": [5, 9]}),
    "tied-head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied-embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied-saved-head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "tied-saved-embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-tokens": ("llama", TIED, {"trainable_token_indices": {"embed_tokens": [5, 9]}}),
    "kept-tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied-saved": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "phi3": ("phi3", {}, {"target_modules": "all-linear"}),
    "gpt2-dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "use_dora": True}),
    "gemma3-embedding": ("gemma3", {}, {"target_modules": ["embed_tokens"]}),
    **{name: (name, {}, {"target_modules": "all-linear"}) for name in CONFIGS},
    "nemotron-h": ("nemotron-h", {}, {"target_modules": ["in_proj", *QV]}),  # peft refuses Mamba's out_proj
    **{f"{name}-stacks": (name, {}, {"target_parameters": STACKS}) for name in ("qwen3-moe", "gpt-oss", "qwen3.5-moe")},
    **{f"only-{name[12:]}": ("mixtral", {}, {"target_parameters": [name]}) for name in STACKS},
    **{
        f"no-modules-{name[12:]}": ("gpt-oss", {}, {"target_modules": None, "target_parameters": [name]})
        for name in STACKS
    },
}


def with_adapter(folder, config):
    """Gives the logits of the model as it was trained."""
    model = peft.get_peft_model(load_oracle(folder), config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        model.save_pretrained(folder)
        return model(torch.tensor([PROMPT]), use_cache=False).logits[0]


@pytest.mark.parametrize("name", CASES)
def test_the_model_answers_as_its_fine_tune(tmp_path, name):
    family, changes, options = CASES[name]
    (write_family if family in CONFIGS else write_tiny)(tmp_path, family, **changes)
    base = oracle_logits(tmp_path, PROMPT)
    trained = with_adapter(tmp_path, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": QV} | options))
    assert relative_error(base, trained) > 0.01
    logits = LLM(tmp_path, **EXACT).logits(PROMPT)
    assert relative_error(logits, trained) < 1e-4
    if "dora" not in name:  # transformers' own loader reports the magnitudes as unexpected, and drops them
        assert relative_error(logits, oracle_logits(tmp_path, PROMPT)) < 1e-4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(), "peft_type = 'IA3'"),
        (peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights = 'pissa'"),
        (peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
    ],
)
def test_what_is_no_plain_sum_is_refused_by_name(folder, config, message):
    with_adapter(folder, config)
    with pytest.raises(CheckpointError, match=message):
        LLM(folder, **EXACT)
