"""Tiny random checkpoints, and transformers as their oracle."""

import copy
import json
import shutil
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

EXACT = {"backend": "reference", "dtype": "float32", "kv_cache_dtype": "float32", "threads": 1}
BOS, EOS, VOCAB_SIZE = 0, 1, 288
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
MUSE_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MUSE_TOWER |= {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
# transformers has a head for these only beside a vision tower.
WITH_TOWER = {
    "qwen3_vl_moe": {"vision_config": QWEN_TOWER},
    "muse_glimmer": {"vision_config": MUSE_TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
}

transformers.logging.disable_progress_bar()


def write_tokenizer(folder, adds_bos=False, chat_template=CHAT_TEMPLATE):
    """One token per byte, and a few merged ones."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(first, second) for first in "taoisn" for second in "heard"]
    vocab = {token: index for index, token in enumerate([*tokens, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)


def auto_class(model_type):
    return transformers.AutoModelForImageTextToText if model_type in WITH_TOWER else transformers.AutoModelForCausalLM


def write_tiny(folder, family="llama", seed=0, dtype=torch.float32, tokenizer=True, **config):
    """Weights large enough that attention, positions and biases all change the logits."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "tie_word_embeddings": False}
    torch.manual_seed(seed)
    settings = {**sizes, **heads, **tokens, **config}
    if (whole := family.removesuffix("_text")) in WITH_TOWER:
        family, settings = whole, {"text_config": settings, **copy.deepcopy(WITH_TOWER[whole])}
    model = auto_class(family).from_config(transformers.AutoConfig.for_model(family, **settings))
    randomize(model)
    model.to(dtype).save_pretrained(folder)
    if tokenizer:
        write_tokenizer(folder)
    return folder


@torch.no_grad()
def randomize(model):
    family = model.config.model_type
    for name, parameter in model.named_parameters():
        is_norm = "norm" in name or (".ln_" in name and name.endswith("weight"))
        if parameter.ndim > 1:
            is_transposed = ".c_" in name or (family == "gpt_oss" and parameter.ndim == 3)
            parameter.normal_(0, 1.5 * parameter.shape[-2 if is_transposed else -1] ** -0.5)
        elif name.endswith("A_log"):  # from heads that remember the whole prompt to some that forget at once
            parameter.copy_(torch.linspace(-5, 1, len(parameter)))
        elif family.startswith(("gemma3", "qwen3_5", "qwen3_next", "qwen4")) and "linear_attn.norm" not in name:
            parameter.normal_(0, 0.2)  # they add one to a norm weight
        elif family == "muse_glimmer" and name.endswith("layernorm.weight"):
            parameter.normal_(0, 0.2)
        elif family.startswith("gemma4") and name.endswith("q_norm.weight"):  # its scores have no scale of their own
            parameter.normal_(0.25, 0.05)
        else:
            parameter.normal_(float(is_norm or name.endswith("scale")), 2 if name.endswith("sinks") else 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.normal_(0, 0.15)


def copy_of(folder, destination):
    return shutil.copytree(folder, destination, dirs_exist_ok=True)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**{key: value for key, value in content.items() if key not in drop}, **changes}))


def edit_tensors(folder, change):
    """`change` is given the tensors by name."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def load_oracle(folder):
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    return auto_class(model_type).from_pretrained(folder, dtype=torch.float32).eval()


cached_oracle = cache(load_oracle)


@torch.no_grad()
def oracle_logits(folder, token_ids):
    return load_oracle(folder)(torch.tensor([token_ids]), use_cache=False).logits[0]


def oracle_greedy(folder, prompts, max_tokens, **options):
    """For a folder that no test changes."""
    inputs = [torch.tensor([prompt]) for prompt in prompts]
    options = {"do_sample": False, "max_new_tokens": max_tokens, "pad_token_id": EOS, **options}
    generate = cached_oracle(folder).generate
    return [generate(x, attention_mask=torch.ones_like(x), **options)[0, x.shape[1] :].tolist() for x in inputs]


def random_tokens(count, seed=0):
    return torch.randint(2, VOCAB_SIZE, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


def mean_kl(expected_logits, logits):
    expected = expected_logits.log_softmax(-1)
    return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]
