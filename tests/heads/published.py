"""Tiny random heads in their published layouts, and each as its paper has it: no cache, no blocks, one sequence.

Each writer returns the head's oracle. That takes a sequence and a draft, and gives the logits of each drafted token.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.models.configs import GEMMA4, KINDS, write_family
from tests.tiny import VOCAB_SIZE, edit_json, edit_tensors, load_oracle, randomize

# A model of the target's family that has only the MTP module's layers, and its last norm.
QWEN_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
DONORS = {
    **dict.fromkeys(("qwen3.5", "qwen3.5-moe", "qwen3-next"), QWEN_LAYER),
    "deepseek-v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "glm4-moe-lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "nemotron-h": {"hybrid_override_pattern": "*E"},
}


def rms_norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def matrix(num_outputs, num_inputs):
    return torch.randn(num_outputs, num_inputs) * 1.5 * num_inputs**-0.5


def norm_weight(size):
    return 1 + 0.2 * torch.randn(size)


def recur(entry, features, token_ids, draft):
    """`entry` takes the features of some tokens and the ids of those after them. It gives logits, and next features."""
    logits = []
    for depth in range(len(draft)):
        scores, following = entry(features, torch.tensor([*token_ids[1:], *draft[:depth]]))
        logits.append(scores[-1])
        features = torch.cat([features, following[-1:]])
    return torch.stack(logits)


class MtpOracle:
    def __init__(self, target, donor, enorm, hnorm, eh_proj):
        self.target, self.donor, self.enorm, self.hnorm, self.eh_proj = target, donor, enorm, hnorm, eh_proj
        self.eps = getattr(donor.config, "rms_norm_eps", None) or donor.config.layer_norm_epsilon

    def through_layers(self, embedded, features, **options):
        x = torch.cat([rms_norm(embedded, self.enorm, self.eps), rms_norm(features, self.hnorm, self.eps)], 1)
        inputs = {"inputs_embeds": (x @ self.eh_proj.T)[None], "use_cache": False}
        hidden = self.donor.base_model(**inputs, **options).last_hidden_state[0]
        return self.target.lm_head(hidden), hidden

    @torch.no_grad()
    def __call__(self, token_ids, draft):
        hidden = self.target.base_model(torch.tensor([token_ids[:-1]]), use_cache=False).last_hidden_state[0]
        embed = self.target.get_input_embeddings()
        return recur(lambda features, ids: self.through_layers(embed(ids), features), hidden, token_ids, draft)


def add_mtp(folder, donor_folder, target):
    """Gives the checkpoint in `folder` the donor's layers as its MTP module."""
    donor = load_oracle(donor_folder)
    size, family = donor.config.hidden_size, donor.config.model_type
    enorm, hnorm, eh_proj = norm_weight(size), norm_weight(size), matrix(size, 2 * size)
    if family.startswith("qwen"):
        layers, norm = r"mtp.layers.\1.", "mtp.norm"
        added = {"mtp.pre_fc_norm_embedding": enorm - 1, "mtp.pre_fc_norm_hidden": hnorm - 1, "mtp.fc": eh_proj}
    else:
        first = "mtp.layers.0" if family == "nemotron_h" else f"model.layers.{target.config.num_hidden_layers}"
        layers, norm = f"{first}.", f"{first}.shared_head.norm"
        added = {f"{first}.enorm": enorm, f"{first}.hnorm": hnorm, f"{first}.eh_proj": eh_proj}
        if family == "nemotron_h":
            layers, norm = r"mtp.layers.\1.", "mtp.layers.1.final_layernorm"
        else:
            added[f"{first}.shared_head.head"] = target.lm_head.weight.detach().clone()
            added[f"{first}.embed_tokens"] = target.get_input_embeddings().weight.detach().clone()
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    tensors = {f"{name}.weight": tensor for name, tensor in added.items()}
    for name, tensor in load_file(donor_folder / "model.safetensors").items():
        if ".layers." in name:
            tensors[re.sub(r".*\.layers\.(\d+)\.", layers, name)] = tensor
        elif name.endswith(("norm.weight", "norm_f.weight")):
            tensors[f"{norm}.weight"] = tensor
    edit_tensors(folder, lambda stored: stored.update(tensors))
    return MtpOracle(target, donor, enorm, hnorm, eh_proj)


def write_mtp(root, name, write=write_family, **changes):
    """The model is in root/model, and the donor of its MTP layers in root/donor."""
    folder = write(root / "model", name, **changes)
    donor = write(root / "donor", name, seed=1, tokenizer=False, **changes | DONORS[name])
    return add_mtp(folder, donor, load_oracle(folder))


class Eagle3Oracle:
    NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, EPS, THETA = 4, 2, 16, 0.01, 300.0

    def __init__(self, target, weights, taps, settings, window):
        """`taps` are the layers whose input it reads."""
        self.target, self.weights, self.taps, self.settings, self.window = target, weights, taps, settings, window

    def norm(self, name, x):
        return rms_norm(x, self.weights[f"{name}.weight"], self.EPS)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def attend(self, x):
        positions = torch.arange(len(x))
        angles = positions[:, None] * self.THETA ** -(torch.arange(0, self.HEAD_DIM, 2) / self.HEAD_DIM)

        def heads(name):
            values = self.linear(f"layer.self_attn.{name}_proj", x).unflatten(1, (-1, self.HEAD_DIM)).transpose(0, 1)
            if f"layer.self_attn.{name}_norm.weight" in self.weights:
                values = self.norm(f"layer.self_attn.{name}_norm", values)
            if name != "v":
                turned = torch.complex(*values.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
                values = torch.cat([turned.real, turned.imag], -1)
            return values.repeat_interleave(self.NUM_HEADS // len(values), 0)

        distances = positions[:, None] - positions
        sees = (distances >= 0) & (distances < (self.window or len(x)))
        attended = functional.scaled_dot_product_attention(*map(heads, "qkv"), attn_mask=sees)
        return self.linear("layer.self_attn.o_proj", attended.transpose(0, 1).flatten(1))

    def entry(self, features, token_ids):
        table = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        normed = self.norm("layer.hidden_norm", features)
        x = self.attend(torch.cat([self.norm("layer.input_layernorm", table[token_ids]), normed], 1))
        x = x + (normed if self.settings.get("norm_before_residual") else features)
        y = self.norm("layer.post_attention_layernorm", x)
        y = functional.silu(self.linear("layer.mlp.gate_proj", y)) * self.linear("layer.mlp.up_proj", y)
        x = x + self.linear("layer.mlp.down_proj", y)
        logits = torch.full((len(x), VOCAB_SIZE), -torch.inf)
        logits[:, self.weights["t2d"]] = self.linear("lm_head", self.norm("norm", x))
        return logits, self.norm("norm", x) if self.settings.get("norm_output") else x

    @torch.no_grad()
    def __call__(self, token_ids, draft):
        states = self.target(torch.tensor([token_ids[:-1]]), use_cache=False, output_hidden_states=True).hidden_states
        tapped = [states[index][0] for index in self.taps]
        if self.settings.get("fc_norm"):
            tapped = [self.norm(f"fc_norm.{index}", hidden) for index, hidden in enumerate(tapped)]
        joined = torch.cat(tapped, 1)
        features = self.linear("fc", self.norm("input_norm", joined) if self.settings.get("norm_before_fc") else joined)
        return recur(self.entry, features, token_ids, draft)


def write_eagle3(
    folder, target, taps, layout="specforge", size=64, draft_vocab_size=250, embedding=None, layer=None, **settings
):
    """For transformers' model `target`. `layer` changes the layer's config, and `settings` add to the head's own."""
    torch.manual_seed(2)
    oracle, layer, target_size = Eagle3Oracle, layer or {}, target.config.get_text_config().hidden_size
    q_size, kv_size = oracle.NUM_HEADS * oracle.HEAD_DIM, oracle.NUM_KV_HEADS * oracle.HEAD_DIM
    matrices = {"fc": (size, len(taps) * target_size), "lm_head": (draft_vocab_size, size)}
    matrices |= {f"layer.self_attn.{name}_proj": (kv_size, 2 * size) for name in "kv"}
    matrices |= {"layer.self_attn.q_proj": (q_size, 2 * size), "layer.self_attn.o_proj": (size, q_size)}
    matrices |= {"layer.mlp.gate_proj": (96, size), "layer.mlp.up_proj": (96, size), "layer.mlp.down_proj": (size, 96)}
    norms = dict.fromkeys(
        ("norm", "layer.hidden_norm", "layer.input_layernorm", "layer.post_attention_layernorm"), size
    )
    norms |= {f"layer.self_attn.{name}_norm": oracle.HEAD_DIM for name in "qk" if layer.get("model_type") == "qwen3"}
    norms |= {f"fc_norm.{index}": target_size for index in range(len(taps)) if settings.get("fc_norm")}
    norms |= {"input_norm": len(taps) * target_size} if settings.get("norm_before_fc") else {}
    weights = {f"{name}.weight": matrix(*shape) for name, shape in matrices.items()}
    weights |= {f"{name}.weight": norm_weight(width) for name, width in norms.items()}
    kept = torch.randperm(VOCAB_SIZE)[:draft_vocab_size].sort().values
    weights |= {"d2t": kept - torch.arange(draft_vocab_size), "t2d": torch.isin(torch.arange(VOCAB_SIZE), kept)}
    weights |= {} if embedding is None else {"embed_tokens.weight": embedding}
    config = {"model_type": "llama", "hidden_size": size, "intermediate_size": 96, "num_hidden_layers": 1}
    config |= {"num_attention_heads": oracle.NUM_HEADS, "num_key_value_heads": oracle.NUM_KV_HEADS}
    config |= {"head_dim": oracle.HEAD_DIM, "rms_norm_eps": oracle.EPS, "rope_theta": oracle.THETA}
    config |= {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 16, **layer}
    if layout == "specforge":
        config |= {"architectures": ["LlamaForCausalLMEagle3"]}
    else:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        config |= {"architectures": ["Eagle3Speculator"], "target_hidden_size": None}
    config |= {"draft_vocab_size": draft_vocab_size, **settings}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stem = "midlayer." if layout == "specforge" else "layers.0."
    save_file({re.sub(r"^layer\.", stem, name): value for name, value in weights.items()}, folder / "model.safetensors")
    return Eagle3Oracle(target, weights, taps, settings, layer.get("sliding_window"))


def write_assistant(folder, target, **settings):
    """For a Gemma 4 with the heads of `GEMMA4`. The oracle is transformers' own assistant."""
    torch.manual_seed(3)
    text = GEMMA4 | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "layer_types": KINDS}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCAB_SIZE, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "max_position_embeddings": 256}
    text |= {"enable_moe_block": False, "use_double_wide_mlp": False, "final_logit_softcapping": None}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, **settings)
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    randomize(assistant)
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE))
    assistant.save_pretrained(folder)

    @torch.no_grad()
    def oracle(token_ids, draft):
        past = target.model(torch.tensor([token_ids[:-1]]), use_cache=False, return_shared_kv_states=True)
        shared, features, logits = dict(past.shared_kv_states), past.last_hidden_state[:, -1:], []
        shared[KINDS[0]] = [part[:, :, -text["sliding_window"] :] for part in shared[KINDS[0]]]
        for token_id in [token_ids[-1], *draft[:-1]]:
            inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token_id]])), features], -1)
            position = torch.tensor([[len(token_ids) - 1]])
            output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
            features, scores = output.last_hidden_state, output.logits[0, 0]
            logits.append(
                scores.masked_fill(scores == scores.min(), -torch.inf) if assistant.masked_embedding else scores
            )
        return torch.stack(logits)

    return oracle
