"""Adapters that peft wrote, run unmerged, against peft on the same weights as floats."""

import re

import gguf
import peft
import pytest
import torch

from nybble import LLM, CheckpointError, LoRARequest
from nybble.kernels.weights import DenseWeight
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.online import ONLINE_METHODS, OnlineMethod
from tests.models.configs import CONFIGS, write_family
from tests.models.gguf.cases import WIDE, write_case
from tests.models.gguf.converting import convert, decode, quantized, swap_rows
from tests.oracles.test_adapters import CASES as MERGED
from tests.oracles.test_adapters import QV, TIED
from tests.quant.formats.packing import write_quantized
from tests.quant.formats.test_readers import CASES as FORMATS
from tests.tiny import EXACT, copy_of, edit_tensors, load_oracle, random_tokens, relative_error, write_tiny

PROMPT = [5, 9, *random_tokens(20)]
ALL = {"target_modules": "all-linear"}
UNMERGED = ("plain", "bfloat16", "patterns", "some-layers", "regex", "tied-head", "tied-embedding", "kept-tied")
CASES = {name: MERGED[name] for name in (*UNMERGED, "phi3", "gemma3-embedding")} | {
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "fan_in_fan_out": True}),
    "both-tables": ("llama", TIED, {"target_modules": [*QV, "embed_tokens", "lm_head"]}),
}
REFUSED = {
    "dora": "use_dora",
    "biases": "trained bias",
    "lora-bias": "trained bias",
    "saved": "modules_to_save",
    "tokens": "trainable_token_indices",
    "qwen3-moe-stacks": "experts",
}


def train(base, adapter, **options):
    """Gives peft's logits."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": QV} | options)
    model = peft.get_peft_model(load_oracle(base), config).eval()
    with torch.no_grad():
        before = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        model.save_pretrained(adapter)
        after = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
    assert relative_error(before, after) > 0.01
    return after


def error(model, adapter, expected, **options):
    llm = LLM(model, **EXACT | options, enable_lora=True)
    return relative_error(llm.logits(PROMPT, lora_request=LoRARequest("a", 1, adapter)), expected)


def write_base(folder, family, changes):
    return (write_family if family in CONFIGS else write_tiny)(folder, family, **changes)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_adapter(tmp_path, name):
    family, changes, options = CASES[name]
    base, adapter = write_base(tmp_path / "base", family, changes), tmp_path / "adapter"
    expected = train(base, adapter, **options)
    assert error(base, adapter, expected) < 1e-4
    assert relative_error(LLM(adapter, **EXACT).logits(PROMPT), expected) < 1e-4


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family(tmp_path, family, monkeypatch):
    """Also equalized as for int4, but with nothing rounded."""
    for method in ("int4", "int8"):
        monkeypatch.setitem(ONLINE_METHODS, method, OnlineMethod("dense", 32, None, DenseWeight, equalizes=True))
    base = write_family(tmp_path / "base", family)
    modules = load_oracle(base).named_modules()
    layers = [name for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")]
    # peft refuses Mamba's out_proj, and in these MoEs takes an MLP's names for the experts' too.
    left_out = r"vis|projector|\.experts\.|kv_b_proj|mixer\.out_proj"
    left_out += r"|(gate|up|down)_proj" if family in ("qwen3-moe", "qwen3-next", "deepseek-v3", "nemotron-h") else ""
    targets = [name for name in layers if not re.search(left_out, name)]
    expected = train(base, tmp_path / "adapter", target_modules="|".join(targets))
    assert error(base, tmp_path / "adapter", expected) < 1e-4
    assert error(base, tmp_path / "adapter", expected, quantization="int4") < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "tables"),
    [
        ("llama", TIED, ["embed_tokens"]),
        ("olmo2", {}, ["lm_head"]),
        ("gpt_neox", {}, ["embed_in"]),
        ("falcon", TIED, ["word_embeddings"]),
    ],
)
def test_the_transformers_path(tmp_path, family, changes, tables):
    base, adapter = write_tiny(tmp_path / "base", family, **changes), tmp_path / "adapter"
    layers = [name for name, module in load_oracle(base).named_modules() if "Linear" in type(module).__name__]
    expected = train(base, adapter, target_modules=[*(name for name in layers if "." in name), *tables])
    assert error(base, adapter, expected, model_impl="transformers") < 1e-4
    assert error(base, adapter, expected, model_impl="transformers", quantization="int8") < 0.05
    assert relative_error(LLM(adapter, **EXACT, model_impl="transformers").logits(PROMPT), expected) < 1e-4


@pytest.mark.parametrize("name", REFUSED)
def test_what_only_a_merge_can_apply_is_refused_by_name(tmp_path, name):
    family, changes, options = MERGED[name]
    base = write_base(tmp_path / "base", family, changes)
    expected = train(base, tmp_path / "adapter", **options)
    with pytest.raises(CheckpointError, match=f"{REFUSED[name]}.* cannot run unmerged"):
        error(base, tmp_path / "adapter", expected)


@pytest.mark.parametrize(
    "name", ["gptq-2", "gptq-3", "gptq-act-order", "awq-gemm", "nf4", "llm-int8", "autoround-nvfp4", "autoround-fp8"]
)
def test_each_stored_type(tiny, tmp_path, name):
    settings, write = FORMATS[name]
    model, twin = write_quantized(tiny, tmp_path, settings, lambda _, *shape: write(*shape))
    expected = train(twin, tmp_path / "adapter", **ALL)
    assert error(model, tmp_path / "adapter", expected) < 1e-4
    assert error(model, tmp_path / "adapter", expected, backend="cpu") < 2e-3  # it rounds a codebook


@pytest.mark.parametrize("method", ["int4", "int8", "fp8", "nf4"])
def test_each_online_quantization(tiny, tmp_path, method):
    """The twin has the rounded weights, with the scales of equalization taken out again."""

    def dequantize(tensors):
        loader = SourceModel(tiny, method).loader
        for linear, pending in loader.linears.items():
            for (name, _), part in zip(loader.names.matrices(linear), pending.parts, strict=True):
                tensors[f"{name}.weight"] = part.read().dequantize()
                for rescaling in getattr(part, "rescalings", ()):
                    tensors[f"{name}.weight"] /= rescaling()

    edit_tensors(twin := copy_of(tiny, tmp_path / "twin"), dequantize)
    expected = train(twin, tmp_path / "adapter", **ALL)
    assert error(tiny, tmp_path / "adapter", expected, quantization=method) < 1e-4
    assert error(tiny, tmp_path / "adapter", expected, quantization=method, backend="cpu") < 2e-3


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_gguf_types(tmp_path, type_name):
    twin = write_case(tmp_path / "twin", "llama", **WIDE, num_hidden_layers=1)
    file, head_dim = quantized(convert(twin)[0], [type_name]), load_oracle(twin).config.head_dim
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)

    def dequantize(tensors):
        for name in tensors:
            values = decode(file.tensors[names.get_name(name, (".weight", ".bias"))])
            is_permuted = re.search(r"[qk]_proj", name)
            tensors[name] = torch.tensor(swap_rows(values, len(values) // head_dim, -1, 2) if is_permuted else values)

    edit_tensors(twin, dequantize)
    expected = train(twin, tmp_path / "adapter", **ALL)
    assert error(file.write(tmp_path / "model.gguf"), tmp_path / "adapter", expected) < 1e-4
