"""Tiny random models that can see, and transformers' whole processors and models as their oracle."""

import importlib
import json
import sys
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from tests.models.configs import GEMMA, GEMMA3, GEMMA4, QWEN4_EXP, QWEN35, QWEN35_MOE
from tests.tiny import BOS, EOS, VOCAB_SIZE, randomize, write_tokenizer

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
TEXT |= {"tie_word_embeddings": False, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 5}
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
QWEN_VIT = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
QWEN_VIT |= {"out_hidden_size": 64}
QWEN3_VIT = QWEN_VIT | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
QWEN_PROCESSOR = {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
GEMMA3_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
TILE_TOKENS = {f"tile_{row}_{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
IDEFICS_TOKENS = {"image_token": "<image>", "edge": "<fake_token_around_image>", "whole": "<global-img>", **TILE_TOKENS}
PIXTRAL_TOKENS = {"image_token": "[IMG]", "row_end": "[IMG_BREAK]", "end": "[IMG_END]"}
# Like SmolVLM's, it writes a message that starts with an image otherwise, so an image must reach it as a part.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %} {{ m.content }}{% else %}"
    "{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ 'WRITTEN' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Case(NamedTuple):
    model_type: str
    text: dict
    vision: dict
    tokens: dict
    written: str  # by the template, for an image
    image_processor: tuple[str, dict]
    processor: tuple[str, dict]
    config: dict = {}  # noqa: RUF012


def sections(*sizes, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sizes), **others}}


def qwen(model_type, text, vision, processor):
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    return Case(model_type, text, vision, QWEN_TOKENS, written, ("Qwen2VL", QWEN_PROCESSOR), (processor, {}))


def idefics(model_type, name, side):
    sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    processors = (name, sizes), (name, {"image_seq_len": 4})
    vision = VIT | {"image_size": side}
    return Case(
        model_type, {"model_type": "llama"}, vision, IDEFICS_TOKENS, "<image>", *processors, {"scale_factor": 2}
    )


def gemma4(model_type, text, vision):
    image_processor = "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}
    text = text | {"tie_word_embeddings": True}
    return Case(model_type, text, vision, GEMMA4_TOKENS, "<|image|>", image_processor, ("Gemma4", {}))


def pixtral(model_type, merged, config):
    vision = VIT | {"model_type": "pixtral", "image_size": 48, "head_dim": 16}
    image_processor = "Pixtral", {"size": {"longest_edge": 48}, "patch_size": 4}
    processor = "Pixtral", {"patch_size": 4, "spatial_merge_size": merged}
    return Case(
        model_type, {"model_type": "mistral"}, vision, PIXTRAL_TOKENS, "[IMG]", image_processor, processor, config
    )


GEMMA4_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 96}
# What a GGUF file of Gemma 3 does not say.
AS_PUBLISHED = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 24}
AS_PUBLISHED |= {"final_logit_softcapping": None}
TWO_WAY = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
QWEN35_ROPE = {"head_dim": 32, **sections(3, 3, 2, partial_rotary_factor=0.5)}
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CASES = {
    "idefics3": idefics("idefics3", "Idefics3", 16),
    "smolvlm": idefics("smolvlm", "SmolVLM", 18),  # as in the 2B model, a side is no whole number of patches
    "qwen2-vl": qwen(
        "qwen2_vl",
        sections(2, 3, 3),
        {"depth": 3, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
        "Qwen2VL",
    ),
    "qwen2.5-vl": qwen("qwen2_5_vl", sections(2, 3, 3), QWEN_VIT | {"fullatt_block_indexes": [1]}, "Qwen2_5_VL"),
    "qwen3-vl": qwen("qwen3_vl", sections(4, 2, 2) | {"head_dim": 16}, QWEN3_VIT, "Qwen3VL"),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", sections(4, 2, 2) | {"head_dim": 16} | QWEN3_MOE, QWEN3_VIT, "Qwen3VL"),
    "qwen3.5": qwen("qwen3_5", QWEN35 | QWEN35_ROPE, QWEN_VIT | {"num_position_embeddings": 36}, "Qwen3VL"),
    "qwen3.5-moe": qwen("qwen3_5_moe", QWEN35_MOE | QWEN35_ROPE, QWEN_VIT | {"num_position_embeddings": 36}, "Qwen3VL"),
    "qwen4-exp": qwen("qwen4_exp", QWEN4_EXP | QWEN35_ROPE, QWEN_VIT | {"num_position_embeddings": 36}, "Qwen3VL"),
    "gemma3": Case(
        "gemma3",
        GEMMA3 | AS_PUBLISHED,
        VIT | {"image_size": 32, "vision_use_head": False},
        GEMMA3_TOKENS,
        "<start_of_image>",
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        ("Gemma3", {"image_seq_length": 16}),
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": gemma4("gemma4", GEMMA4 | TWO_WAY, GEMMA4_VIT | {"standardize": True}),
    "gemma4-small": gemma4(
        "gemma4",
        GEMMA4 | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE + len(GEMMA4_TOKENS)},
        GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    "gemma4-unified": gemma4(
        "gemma4_unified",
        GEMMA | {"global_head_dim": 48, "sliding_window": 80, "use_bidirectional_attention": "vision"},
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 32},
    ),
    "mistral3": pixtral("mistral3", 2, {}),
    "pixtral": pixtral("llava", 1, {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}),
    "llava": Case(
        "llava",
        {"model_type": "llama"},
        VIT | {"model_type": "clip_vision_model", "image_size": 16},
        {"image_token": "<image>"},
        "<image>\n",
        ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        ("Llava", {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}),
    ),
}


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def question(*parts):
    """One user's message, of texts and images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


def write_vision(folder, name):
    case = CASES[name]
    write_tokenizer(folder, adds_bos=name == "llava", chat_template=TEMPLATE.replace("WRITTEN", case.written))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": list(case.tokens.values())})
    tokenizer.save_pretrained(folder)
    named = {key: token for key, token in case.tokens.items() if key.endswith("_token")}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | named))
    token_ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()}
    sub_configs = {"text_config": TEXT | {"vocab_size": len(tokenizer)} | case.text, "vision_config": dict(case.vision)}
    sub_configs["tie_word_embeddings"] = sub_configs["text_config"]["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(case.model_type, **sub_configs, **token_ids, **case.config)
    torch.manual_seed(0)
    randomize(model := transformers.AutoModelForImageTextToText.from_config(config))
    for key, buffer in model.named_buffers():
        if key.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.fill_(-2.5 if key.endswith("_min") else 2.0)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    image_processor(name).save_pretrained(folder)
    return folder


def with_old_names(tensors):
    """As before transformers 5."""
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def image_processor(name):
    kind, settings = CASES[name].image_processor
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


@cache
def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


@cache
def processor(folder, name):
    """Without the parts for video and sound, which need torchvision and num2words."""
    kind, settings = CASES[name].processor
    stand_ins = {
        "transformers.models.pixtral.image_processing_pixtral": SimpleNamespace(get_resize_output_image_size=None)
    }
    package = {"Qwen2VL": "qwen2_vl", "Qwen3VL": "qwen3_vl"}.get(kind, kind.lower())
    sys.modules.update(stand_ins)  # Pixtral's imports one function from there, which no test reaches
    module = importlib.import_module(f"transformers.models.{package}.processing_{package}")
    for key in stand_ins:
        del sys.modules[key]
    made = getattr(module, f"{kind}Processor")
    parts = dict.fromkeys(made.get_attributes()) | {"image_processor": image_processor(name)}
    parts["tokenizer"] = tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with patch.object(made, "check_argument_for_proper_class"), patch.dict(vars(module), num2words=str):
        return made(**parts, chat_template=tokenizer.chat_template, **settings)


def oracle_inputs(folder, name, messages, **settings):
    made = processor(folder, name)
    text = made.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    inputs = made(text=[text], images=[images], return_tensors="pt", padding=False, **settings)
    if name == "gemma4-unified":
        inputs["pixel_values"], inputs["image_position_ids"] = merged_patches(inputs)
    return inputs


def merged_patches(inputs):
    """Gemma 4 Unified's own processor needs torchvision. It cuts Gemma 4's patches, and joins them three by three."""
    patches, positions = (
        torch.zeros(len(inputs["pixel_values"]), 70, 12, 12, 3),
        torch.full((len(inputs["pixel_values"]), 70, 2), -1),
    )
    for index, (small, places) in enumerate(zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True)):
        width = (int(places[:, 0].max()) + 1) // 3
        for values, (x, y) in zip(small, places.tolist(), strict=True):
            if x >= 0:
                at, top, left = y // 3 * width + x // 3, y % 3 * 4, x % 3 * 4
                patches[index, at, top : top + 4, left : left + 4] = values.view(4, 4, 3)
                positions[index, at] = torch.tensor([x // 3, y // 3])
    return patches.flatten(2), positions


@torch.no_grad()
def oracle_answer(folder, name, messages, max_tokens, **settings):
    """The prompt, the greedy tokens, and their logprobs."""
    inputs = oracle_inputs(folder, name, messages, **settings)
    options = {"do_sample": False, "max_new_tokens": max_tokens, "eos_token_id": None, "pad_token_id": EOS}
    output = oracle(folder).generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    prompt = inputs["input_ids"][0].tolist()
    token_ids = output.sequences[0, len(prompt) :].tolist()
    logprobs = [
        float(logits[0].log_softmax(-1)[token_id]) for logits, token_id in zip(output.logits, token_ids, strict=True)
    ]
    return prompt, token_ids, logprobs
