"""Random checkpoints of any family. Tensors of one shape have the same values, which a GPU cannot tell."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from nybble.kernels.examples import GROUP, INT4, INT8, random_scales, sized
from nybble.kernels.weights import WeightSpec

UNQUANTIZED = ("embed_tokens", "gate", "in_proj_a", "in_proj_b", "shared_expert_gate")  # as they are published
GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": GROUP, "sym": False}


def write_checkpoint(config: dict[str, Any], folder: Path, is_quantized: bool = True) -> None:
    """In float16, or as GPTQ with an INT8 head. A file for each layer."""
    shards: dict[str, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
    for name, shape in _parameters(config):
        shards[name.split(".")[2] if ".layers." in name else "rest"].append((name, shape))
    gptq, dense = cache(_gptq), cache(_dense)
    weight_map: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)
    for shard, parameters in shards.items():
        tensors: dict[str, Tensor] = {}
        for name, shape in parameters:
            module = name.removesuffix(".weight")
            if is_quantized and len(shape) == 2 and module.rpartition(".")[2] not in UNQUANTIZED:
                parts = gptq(sized(INT8 if module == "lm_head" else INT4, *shape))
                tensors |= {f"{module}.{suffix}": part.clone() for suffix, part in parts.items()}
            else:
                tensors[name] = dense(shape).clone()
        save_file(tensors, folder / f"model-{shard}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{shard}.safetensors")
    if is_quantized:
        config = config | {"quantization_config": GPTQ | {"dynamic": {"lm_head": {"bits": 8}}}}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(config["vocab_size"], folder)


def count_parameters(config: dict[str, Any]) -> int:
    return sum(torch.Size(shape).numel() for _, shape in _parameters(config))


def _parameters(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """As transformers names them, with each expert apart."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for name, parameter in model.named_parameters():
        stack, _, projection = name.rpartition(".")
        if stack.endswith(".experts"):
            num_experts, num_rows, width = parameter.shape
            parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
            for expert in range(num_experts):
                yield from ((f"{stack}.{expert}.{part}.weight", (num_rows // len(parts), width)) for part in parts)
        else:
            yield name, tuple(parameter.shape)


def _dense(shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.float16)
    return torch.randn(shape, dtype=torch.float16) * shape[-1] ** -0.5


def _gptq(spec: WeightSpec) -> dict[str, Tensor]:
    num_rows, per_word = spec.out_features, 32 // spec.bits
    either_middle = 0x78787878 if spec.bits == 4 else 0x7F807F80
    return {
        "qweight": torch.randint(-(2**31), 2**31, (spec.in_features // per_word, num_rows), dtype=torch.int32),
        "qzeros": torch.full((spec.num_groups, num_rows // per_word), either_middle, dtype=torch.int32),
        "scales": random_scales((spec.num_groups, num_rows), spec),
    }


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    """Bytes and made-up words, so that answers are turned into text as a real model's are."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += islice((f"w{number}" for number in count()), vocab_size - len(tokens))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
