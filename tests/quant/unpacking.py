"""A quantized folder as a plain one that transformers loads, by the formats' definitions and none of nybble's code."""

import json
import re
from collections import defaultdict

import numpy
import torch
from safetensors.torch import load_file, save_file

from tests.quant import trellis_page
from tests.tiny import auto_class

ENDINGS = (
    r"\.(qweight|qzeros|scales|g_idx|weight_(packed|(row_|output_|input_)?scale|shape|zero_point|format)|SCB"
    r"|weight\.(absmax|quant_.*))$"
)


def fields(words, bits):
    """Each row of int32 words as one little-endian stream of bits."""
    stream = numpy.unpackbits(words.contiguous().numpy().view(numpy.uint8), axis=1, bitorder="little")
    stream = stream[:, : stream.shape[1] // bits * bits].reshape(len(stream), -1, bits)
    return torch.tensor(stream @ (2 ** numpy.arange(bits))).float()


def spread(per_group, width):
    return per_group.float().repeat_interleave(width // per_group.shape[1], 1)


def dequantize(name, parts, settings):
    if settings["quant_method"] == "trellis":  # in the tests' models, only tables have 8 bits
        is_table = not re.search(r"\.\d+\.", name)
        return trellis_page.decode(parts, parts["weight_packed"].shape[1] * (1 if is_table else 2))
    if "weight_packed" in parts:
        height, width = parts["weight_shape"].tolist()
        bits = group_of(name, settings)["weights"]["num_bits"]
        codes, zeros = fields(parts["weight_packed"], bits)[:, :width], 2 ** (bits - 1)
        if "weight_zero_point" in parts:
            zeros = spread(fields(parts["weight_zero_point"].T, bits).T[:height], width)
        return (codes - zeros) * spread(parts["weight_scale"], width)
    if "g_idx" in parts:
        rules = (rule for key, rule in settings.get("dynamic", {}).items() if re.match(key[2:], name))
        bits, groups = next(rules, settings)["bits"], parts["g_idx"].long()
        codes, zeros = fields(parts["qweight"].T, bits), fields(parts["qzeros"], bits) + 1
        return (codes - zeros[groups].T) * parts["scales"][groups].T
    if "qweight" in parts:
        codes, zeros = (
            fields(parts[key], 4).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1).T
            for key in ("qweight", "qzeros")
        )
        return (codes - spread(zeros, codes.shape[1])) * spread(parts["scales"].T, codes.shape[1])
    if "weight.absmax" in parts:
        state = json.loads(bytes(parts["weight.quant_state.bitsandbytes__nf4"].tolist()))
        codes = torch.cat([parts["weight"] // 16, parts["weight"] % 16], 1).long().view(-1, state["blocksize"])
        return (parts["weight.quant_map"][codes] * parts["weight.absmax"][:, None]).view(state["shape"])
    return parts["weight"].float() * (parts["SCB"][:, None] / 127 if "SCB" in parts else parts["weight_scale"])


def names_it(target, name):
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


def group_of(name, settings):
    assert not any(names_it(target, name) for target in settings["ignore"])
    [group] = [
        group
        for group in settings["config_groups"].values()
        if any(target == "Linear" or names_it(target, name) for target in group["targets"])
    ]
    return group


def stack_experts(tensors, is_gpt_oss):
    """As transformers' modules hold them."""
    for experts in {name.partition(".0.down_proj.")[0] for name in tensors if ".experts.0.down_proj." in name}:
        count = sum(bool(re.fullmatch(rf"{experts}\.\d+\.down_proj\.weight", name)) for name in tensors)
        for kind, ending in [("weight", ""), ("bias", "_bias")][: 1 + is_gpt_oss]:
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.{index}.{part}_proj.{kind}") for index in range(count)])
                for part in ("gate", "up", "down")
            )
            both = torch.stack([gate, up], 2).flatten(1, 2) if is_gpt_oss else torch.cat([gate, up], 1)
            for key, stack in (("gate_up_proj", both), ("down_proj", down)):
                tensors[f"{experts}.{key}{ending}"] = stack.mT if is_gpt_oss and kind == "weight" else stack


def unpacked(folder, plain, loader=None):
    """The model, in float32. No tensor may be missing or left over."""
    config = json.loads((folder / "config.json").read_text())
    settings, modules = config.pop("quantization_config"), defaultdict(dict)
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name in list(tensors):
        if found := re.search(ENDINGS, name):
            modules[name[: found.start()]][found[1]] = tensors.pop(name)
    for name, parts in modules.items():
        values = dequantize(name, parts | {"weight": tensors.get(f"{name}.weight")}, settings)
        tensors[f"{name}.weight"] = values.T if ".c_" in name else values
    if config["model_type"].startswith(("gpt_oss", "gemma4", "qwen3_vl_moe")):  # for the others, transformers does it
        stack_experts(tensors, config["model_type"] == "gpt_oss")
    plain.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, plain / "model.safetensors")
    (plain / "config.json").write_text(json.dumps(config))
    loader = loader or auto_class(config["model_type"])
    model, problems = loader.from_pretrained(plain, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval()


def from_mxfp4(blocks, scales):
    """blocks: [..., groups, 16] bytes, the low half first. scales: [..., groups] exponents, with 127 added."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    return (torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (scales.float()[..., None] - 127)).flatten(-2)
