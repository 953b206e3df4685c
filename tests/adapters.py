"""Adapters in peft's layout, written without it. Their oracle is transformers, with the update added to its weights."""

import torch
from safetensors.torch import save_file

from tests.tiny import EOS, edit_json, load_oracle

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EVERYTHING = (*PROJECTIONS, "embed_tokens", "lm_head")


def write_lora(folder, base, seed=0, targets=PROJECTIONS, rank=4, **settings):
    """For the model in the folder `base`. Returns that model with the adapter merged."""
    model, tensors = load_oracle(base).requires_grad_(False), {}
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    generator = torch.Generator().manual_seed(seed)
    for name, module in model.named_modules():
        if name.endswith(targets):
            is_embedding = isinstance(module, torch.nn.Embedding)
            weight = module.weight.T if is_embedding else module.weight
            down = torch.randn(rank, weight.shape[1], generator=generator) * weight.std(0)
            up = torch.randn(len(weight), rank, generator=generator) * 0.2 / rank**0.5
            weight += 2 * up @ down
            suffixes = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
            tensors |= {
                f"base_model.model.{name}.{key}": value for key, value in zip(suffixes, (down, up), strict=True)
            }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    edit_json(folder / "adapter_config.json", **config | {"base_model_name_or_path": str(base)} | settings)
    return model


@torch.no_grad()
def logits_by(model, prompt):
    return model(torch.tensor([prompt]), use_cache=False).logits[0]


def greedy_by(model, prompt, max_tokens):
    x = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": max_tokens, "pad_token_id": EOS}
    return model.generate(x, attention_mask=torch.ones_like(x), **options)[0, len(prompt) :].tolist()
