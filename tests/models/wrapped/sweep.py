"""A tiny random model of every causal language model in transformers, through nybble, against transformers.

python -m tests.models.wrapped.sweep [MODEL_TYPE ...]

prints each outcome. With no types, it also rewrites the list in docs/architectures.md.
"""

import copy
import dataclasses
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nybble import LLM, SamplingParams
from nybble.errors import CheckpointError, UnsupportedError
from tests.tiny import EXACT, VOCAB_SIZE, edit_json, edit_tensors, random_tokens, relative_error, tokens_of

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
RESULTS = "## Results with transformers"
REASON = re.compile(r"does not support[^:]*: (.*?)\.?( Use another model\.)?$")
CONTEXT, MAX_PARAMETERS = 128, 30_000_000
# Prompts are cut into chunks that fit no block, and outgrow the windows.
OPTIONS = {**EXACT, "max_num_batched_tokens": 13, "max_num_seqs": 4, "block_size": 4, "num_blocks": 64}
PROMPTS = [random_tokens(29, 1), random_tokens(3, 2), random_tokens(29, 1)[:17] + random_tokens(4, 3)]
NEW_TOKENS = 5

# A config gets each of these that it has a field for.
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim lru_width input_embedding_size",
    96: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner dff d_inner
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size dim_ff""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads
        num_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
        num_global_key_value_heads swa_num_key_value_heads""",
    16: """head_dim global_head_dim kv_channels v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input swa_head_dim index_head_dim mamba_head_dim mamba_d_head mamba_d_state
        ssm_state_size state_size""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim laurel_rank
        mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank
        moe_shared_expert_intermediate_size expert_ffn_hidden_size""",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
    11: "sliding_window sliding_window_size",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
PART_SIZE_OF = SIZE_OF | {
    "num_hidden_layers": 1,
    "depth": 1,
    "mlp_dim": 32,
    "output_channels": 32,
    "num_key_value_heads": 4,
    "mm_embed_dim": 32,
    "output_proj_dims": 32,
}
MLA = {"num_key_value_heads": 4, "head_dim": None}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 256, "indexer_compress_ratio": 4, "hc_lowrank": 8}
ASSISTANT = {name: SIZE_OF[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# What the sizes above do not settle, and features that are off by default.
SPECIAL = {
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    "granitemoe": {"logits_scaling": 3.0, "attention_multiplier": 0.3},
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0], **ALTERNATING},
    "gemma4_text": {"num_kv_shared_layers": 2, **ALTERNATING},
    "qwen2_moe": {"use_sliding_window": True},
    "gemma4_assistant": {"text_config": ASSISTANT},
    "gemma4_unified_assistant": {"text_config": ASSISTANT},
    "qwen4_exp_text": INDEXER,
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
    "reformer": {"axial_pos_embds": False},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 16, "num_layers": 2},
    "moshi": {"audio_vocab_size": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        "logit_scale": 0.5,
    },
    "exaone4": {"sliding_window_pattern": 2},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "llama4_text": {"no_rope_layer_interval": 2, "num_experts_per_tok": 1},
}
# For the docs: words of a refusal, and the row that it is listed in.
SUMMARIES = {
    "layers keep more": "it has recurrent layers, or sparse attention with an indexer",
    "own attention differs": "the check against transformers' own attention differs",
    "neither a linear layer nor experts": "its experts are outside transformers' experts interface",
    "a trial run": "it does not run from token ids alone",
}


class Outcome(NamedTuple):
    kind: str  # native, transformers or refused
    reason: str = ""

    def listed_as(self):
        return next((summary for words, summary in SUMMARIES.items() if words in self.reason), self.reason or self.kind)


def tiny_settings(config_class, model_type):
    names = {field.name for field in dataclasses.fields(config_class)}
    names |= {name for name, field in config_class.attribute_map.items() if field in names and field not in SIZE_OF}
    settings = {name: SIZE_OF[name] for name in names & SIZE_OF.keys()}
    settings |= {name: 0 for name in names if name.endswith("token_id") and name[:3] in ("pad", "bos", "eos")}
    if "is_decoder" in names:
        settings["is_decoder"] = True
    if "kv_lora_rank" in names:
        settings |= MLA
    for name in config_class.sub_configs:
        part = getattr(default_config(model_type), name, None)
        if name == "text_config" and part:
            settings[name] = {"model_type": part.model_type, **tiny_settings(type(part), part.model_type)}
        elif part:
            own = {field.name for field in dataclasses.fields(part)}
            settings[name] = {"model_type": part.model_type} | {
                key: PART_SIZE_OF[key] for key in own & PART_SIZE_OF.keys()
            }
    settings |= copy.deepcopy(SPECIAL.get(model_type, {}))
    return {name: value for name, value in settings.items() if value is not None}


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**tiny_settings(config_class, model_type) | changes)


@torch.no_grad()
def write_model(folder, config, auto=AutoModelForCausalLM):
    """Returns the model, with weights so large that attention, positions and every small tensor change the logits."""
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{size} parameters are not tiny")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, 1.2 * tensor.shape[-1] ** -0.5)
        elif name.endswith("eps"):
            continue
        else:
            tensor.add_(torch.randn_like(tensor) * 0.2)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def compare(llm, model):
    """Logits by chunked prefill, then batched greedy decoding, in which two prompts find cached blocks."""
    assert relative_error(llm.logits(PROMPTS[0]), logits_of(model, PROMPTS[0])) < 2e-4
    answers = tokens_of(llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = logits_of(model, prompt + answer[:-1])[-NEW_TOKENS:]
        chosen = expected.gather(1, torch.tensor(answer)[:, None])[:, 0]
        assert (expected.amax(1) - chosen).max() <= 1e-4 * expected.abs().max()  # only a tie may go either way


def write_tiny_version(folder, model_type):
    config = tiny_config(model_type)
    if model_type != "gemma3n":
        return write_model(
            folder, config, AutoModelForCausalLM if model_type in MODEL_TYPES else AutoModelForImageTextToText
        )
    model = write_model(folder, config.text_config)  # its vision tower needs timm
    edit_json(folder / "config.json", drop=list(config.text_config.to_dict()), **config.to_dict())
    edit_tensors(folder, move_beside_towers)
    return model


def move_beside_towers(tensors):
    for name in list(tensors):
        tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)


def outcome_of(model_type, folder, **options):
    """A wrong result and a crash both raise. A model that has no tiny version must be refused by its config."""
    try:
        model, problem = write_tiny_version(folder, model_type), None
    except Exception as error:
        model, problem = None, error
        default_config(model_type).save_pretrained(folder)
    try:
        llm = LLM(folder, **OPTIONS | options)
    except UnsupportedError as error:
        assert re.search(r"model_type '[\w-]+'", str(error))
        return Outcome("refused", REASON.search(str(error))[1])
    except CheckpointError as error:
        raise error from problem
    compare(llm, model)
    if llm.stats()["model_impl"] == "transformers":  # its own code then also meets the C kernels, and their graphs
        compare(LLM(folder, **OPTIONS | {"backend": "cpu"} | options), model)
    return Outcome(llm.stats()["model_impl"])


@cache
def default_config(model_type):
    try:
        return transformers.CONFIG_MAPPING[model_type]()
    except Exception:  # it has no defaults for its parts
        return type("Config", (transformers.PreTrainedConfig,), {"model_type": model_type})()


def tables(outcomes):
    """The generated end of the docs' page."""
    by_outcome = defaultdict(list)
    for model_type, outcome in sorted(outcomes.items()):
        by_outcome[outcome.listed_as()].append(f"`{model_type}`")
    native, wrapped = by_outcome.pop("native"), by_outcome.pop("transformers")
    num_refused = len(outcomes) - len(native) - len(wrapped)
    return "\n".join([
        f"## Results with transformers {transformers.__version__}",
        f"\nOf {len(outcomes)} types, {len(native) + len(wrapped)} match and {num_refused} are refused.\n",
        "| Runs as | `model_type` |\n|---|---|",
        f"| native | {', '.join(native)} |",
        f"| transformers | {', '.join(wrapped)} |",
        "\n| Refused because | `model_type` |\n|---|---|",
        *(f"| {reason} | {', '.join(types)} |" for reason, types in sorted(by_outcome.items())),
        "",
    ])  # fmt: skip


def listed_outcomes():
    """By model_type, the first column of its row on the page."""
    rows = re.findall(r"^\| (.*) \| (`.*`) \|$", PAGE.read_text().partition(RESULTS)[2], re.MULTILINE)
    return {name: row for row, names in rows for name in re.findall(r"`([\w-]+)`", names) if name != "model_type"}


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    outcomes = {}
    for model_type in sys.argv[1:] or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            outcomes[model_type] = outcome_of(model_type, Path(folder))
        print(model_type, *outcomes[model_type], flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition(RESULTS)[0] + tables(outcomes))
