"""What vLLM's and SGLang's own config parsers and matchers make of each module of a checkpoint, on an H100.

Their models cannot be built without a GPU, so the modules' names are made here, as their model files have them.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from tests.oracles.wheels import from_wheel, stand_in
from tests.quant.quantizing import tensors_of
from tests.quant.unpacking import ENDINGS

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
LATENTS = ["q_a_proj", "kv_a_proj_with_mqa"]
UNQUANTIZED = None


def stored_modules(folder):
    """By name: the outputs, the inputs, and the bits, groups and symmetry that the tensors' shapes show."""
    parts, modules = defaultdict(dict), {}
    for name, tensor in tensors_of(folder).items():
        found = re.search(ENDINGS, name) or re.search(r"\.(weight)$", name)
        if found and re.search(r"\.\d+\.|lm_head", name):
            parts[name[: found.start()]][found[1]] = tensor
    for name, own in parts.items():
        if "weight_packed" in own:
            height, width = own["weight_shape"].tolist()
            grid = 32 * own["weight_packed"].shape[1] // width, width // own["weight_scale"].shape[1]
            modules[name] = height, width, (*grid, "weight_zero_point" not in own)
        elif "qweight" in own:
            count, height = own["scales"].shape
            width = len(own.get("g_idx", own["qweight"]))
            modules[name] = height, width, (32 * own["qzeros"].shape[1] // height, width // count)
        elif own["weight"].ndim == 2:
            modules[name] = *own["weight"].shape, own["weight"].dtype if "weight_scale" in own else UNQUANTIZED
    return modules


class Server:
    def __init__(self, names):
        self.code = SimpleNamespace(**names)

    def misread(self, folder):
        """The modules that it takes for something else than they are. It raises where it refuses the checkpoint."""
        config = json.loads((folder / "config.json").read_text())
        stored = stored_modules(folder)
        parsed = self.parse(config["quantization_config"], [name for name, (*_, grid) in stored.items() if grid])
        wrong = []
        for name, parts in self.modules(stored, config["model_type"]).items():
            height, (_, width, grid) = sum(part[0] for part in parts), parts[0]
            layer = self.layer(name, height, width)
            found = self.grid_of(parsed.get_quant_method(layer, name), layer)
            if isinstance(found, tuple):
                found = found[0], found[1] if found[1] not in (None, -1) else width, *found[2:]
            if found != grid:
                wrong.append((name, found, grid))
        return wrong

    def modules(self, stored, family):
        modules = defaultdict(list)
        for name, module in stored.items():
            if re.search(r"\.experts\.\d", name):
                if re.search(r"\.0\.(gate_proj|w1|up_proj)$", name):
                    modules[self.renamed(name.partition(".experts.")[0] + ".experts", family)].append(module)
                continue
            parent, _, own = name.rpartition(".")
            whole = next((whole for whole, parts in self.fused.items() if own in parts), own)
            is_apart = family == "nemotron_h" and own == "up_proj"
            modules[self.renamed(f"{parent}.{own if is_apart else whole}".lstrip("."), family)].append(module)
        return modules

    def layer(self, name, height, width):
        sizes = {"input_size": width, "input_size_per_partition": width, "output_size_per_partition": height}
        if not name.endswith(".experts"):
            return stand_in("ParallelLMHead" if name == "lm_head" else "LinearBase")(**sizes)
        experts = SimpleNamespace(hidden_dim=width, intermediate_size_per_partition_unpadded=height // 2)
        names = {f"ckpt_{part}_proj_name": f"{part}_proj" for part in ("gate", "up", "down")}
        runner = SimpleNamespace(apply_router_weight_on_input=False, is_gated=True, activation="silu")
        sizes = {"hidden_size": width, "intermediate_size_per_partition": height // 2}
        sizes["loaded_intermediate_size"] = height // 2
        return stand_in(self.experts_class)(moe_config=experts, moe_runner_config=runner, **names, **sizes)

    def grid_of(self, method, layer):
        kind = type(method).__name__
        if method is None or "Unquantized" in kind:
            return UNQUANTIZED
        if "CompressedTensors" not in kind:
            return method.quant_config.weight_bits, method.quant_config.group_size
        scheme = vars(layer).get("scheme", method)
        if "Fp8" in type(scheme).__name__ or "Int8" in type(scheme).__name__:
            return torch.float8_e4m3fn if "Fp8" in type(scheme).__name__ else torch.int8
        if "args" in vars(scheme):  # a stand-in, which was given the parsed settings
            scheme = scheme.args[0]
        own = vars(scheme)
        if type(layer).__name__ != self.experts_class:
            self.check_shape(layer, own["group_size"])
        return own.get("num_bits") or 32 // own["pack_factor"], own["group_size"], own.get("sym", own.get("symmetric"))

    def check_shape(self, layer, group_size):
        pass


class Vllm(Server):
    fused = FUSED | {"fused_qkv_a_proj": LATENTS, "w13": ["w1", "w3"]}
    experts_class = "RoutedExperts"

    def parse(self, settings, quantized):
        code = self.code
        kinds = {"compressed-tensors": code.CompressedTensorsConfig, "gptq": code.AutoGPTQConfig}
        parsed = (kinds | {"awq": code.AutoAWQConfig})[settings["quant_method"]].from_config(settings)
        parsed.packed_modules_mapping = self.fused
        if settings["quant_method"] == "gptq":
            listed = parsed.modules_in_block_to_quantize
            parsed.modules_in_block_to_quantize = listed or [self.renamed(name, "") for name in quantized]
            parsed.maybe_update_config("")
        return parsed

    def renamed(self, name, family):
        return name.replace(".conv.", ".short_conv.").replace("backbone.", "model.")


class Sglang(Server):
    fused = FUSED | {"fused_qkv_a_proj_with_mqa": LATENTS, "gate_up_proj": ["gate_proj", "up_proj", "w1", "w3"]}
    experts_class = "FusedMoE"

    def parse(self, settings, quantized):
        code = self.code
        kinds = {"compressed-tensors": code.CompressedTensorsConfig, "gptq": code.GPTQMarlinConfig}
        # Many of its models state no fused modules.
        stated = {"packed_modules_mapping": {"in_proj_ba": FUSED["in_proj_ba"]}}
        return (kinds | {"awq": code.AWQMarlinConfig})[settings["quant_method"]].from_config(settings | stated)

    def renamed(self, name, family):
        name = re.sub(r"(\d)\.experts$", r"\1.moe.experts", name).replace("backbone.", "model.")
        return name.replace("out_proj", "o_proj") if family == "opt" else name.replace(".w2", ".down_proj")

    def check_shape(self, layer, group_size):
        height, width = layer.output_size_per_partition, layer.input_size
        self.code._check_marlin_supports_padded_shape(-(-height // 64) * 64, width, width, group_size)


@contextmanager
def vllm():
    root = "vllm.model_executor.layers.quantization"
    real = ["utils.config_utils", "utils.quant_utils", "base_config", "utils.marlin_utils", "utils.gptq_utils"]
    parts = ["utils", "schemes.compressed_tensors_wNa16", "compressed_tensors_moe.compressed_tensors_moe"]
    real += ["auto_gptq", "auto_awq", *(f"compressed_tensors.{part}" for part in (*parts, "compressed_tensors"))]
    h100 = SimpleNamespace(to_int=lambda: 90)
    platform = stand_in("Platform")(is_cuda=lambda: True, is_cuda_alike=lambda: True)
    platform.get_device_capability, platform.fp8_dtype = lambda: h100, lambda: torch.float8_e4m3fn
    replaced = {
        "current_platform": platform,
        "get_linear_transform_schemes": lambda *_: ({}, {}),
        "select_wna16_moe_backend": lambda *_, **__: (None, None),
        "VLLM_BATCH_INVARIANT": False,
        "is_list_of": lambda items, kind: isinstance(items[0], kind),
    }
    replaced["envs"] = SimpleNamespace(**replaced)
    replaced |= {name: scheme_stand_in(name) for name in SCHEMES}
    with from_wheel("vllm", ["vllm.scalar_type", *(f"{root}.{name}" for name in real)], replaced) as names:
        yield Vllm(names)


@contextmanager
def sglang():
    root = "sglang.srt.layers.quantization"
    parts = ["utils", "schemes.compressed_tensors_wNa16", "schemes.compressed_tensors_wNa16_moe", "compressed_tensors"]
    real = ["base_config", "utils", "marlin_utils", "gptq.gptq", "awq.awq"]
    real += [f"compressed_tensors.{part}" for part in parts]
    replaced = {"is_cuda": lambda: True, "get_device_capability": lambda: (9, 0)}
    replaced["DeviceCapability"] = lambda *_: SimpleNamespace(to_int=lambda: 90)
    replaced |= {name: scheme_stand_in(name) for name in SCHEMES}
    with (
        from_wheel("sglang", [f"{root}.{name}" for name in real], replaced) as names,
        mock.patch("torch.cuda.get_device_capability", lambda: (9, 0)),
    ):
        yield Sglang(names)


SCHEMES = ("CompressedTensorsW8A8Fp8", "CompressedTensorsW8A16Fp8", "CompressedTensorsW8A8Int8")


def scheme_stand_in(name):
    return type(name, (stand_in(name),), {"get_min_capability": staticmethod(lambda: 80)})
