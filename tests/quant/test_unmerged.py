"""An adapter on weights that nybble has rounded, rescaled or reordered, and an adapter that is given as the model."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, CheckpointError, LoRARequest, OptionError
from nybble.app.hosting.download import download_model
from nybble.quant import online
from nybble.quant.folded_scales import SCALES_FILE
from tests.adapters import EVERYTHING, PROJECTIONS, logits_by, write_lora
from tests.gguf_files import write_gguf
from tests.models.gguf.cases import write_case
from tests.models.gguf.converting import convert, swap_rows
from tests.quant.formats import packing
from tests.quant.formats.test_readers import AWQ, CASES
from tests.quant.quantizing import run
from tests.quant.test_hub import hub, stop  # noqa: F401
from tests.stores import add_manifest
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    load_oracle,
    oracle_logits,
    random_tokens,
    relative_error,
    write_tiny,
    write_tokenizer,
)

PROMPT = random_tokens(20)


def logits(model, adapter=None, **options):
    llm = LLM(model, **EXACT | options, enable_lora=adapter is not None)
    return llm.logits(PROMPT, lora_request=adapter and LoRARequest("a", 1, adapter))


@pytest.fixture(scope="module")
def uneven(tiny, tmp_path_factory):
    """A model whose columns differ in size, so that there are scales to fold. With an adapter, and its logits."""
    base, adapter = copy_of(tiny, tmp_path_factory.mktemp("uneven")), tmp_path_factory.mktemp("adapter")

    def skew(tensors):
        for name, tensor in sorted(tensors.items()):
            if "_proj" in name or "layernorm" in name:
                tensor *= 0.7 * (0.5 * torch.randn(tensor.shape[-1])).exp()

    edit_tensors(base, skew)
    return base, adapter, logits_by(write_lora(adapter, base, targets=EVERYTHING), PROMPT)


def quantized_with_twin(tiny, root, case):
    settings, write = CASES[case] if isinstance(case, str) else case
    return packing.write_quantized(tiny, root, settings, lambda name, *shape: write(*shape))


def test_online_quantization_rescales_the_adapter_with_or_without_its_cache(uneven, tmp_path, monkeypatch):
    base, adapter, expected = uneven
    monkeypatch.setattr(online, "SMALLEST_KEPT_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        assert relative_error(logits(base, adapter, quantization="int8"), expected) < 0.04
    assert list(tmp_path.rglob("*.energy"))
    assert relative_error(logits(base, adapter, quantization="int8", backend="cpu", dtype="auto"), expected) < 0.06


@pytest.mark.parametrize("method", ["best", *(pytest.param(name, marks=pytest.mark.long) for name in ("awq", "w8a8"))])
def test_the_scales_that_quantize_folds_are_recorded(uneven, tmp_path, method):
    base, adapter, expected = uneven
    run(base, out := tmp_path / "out", method=method, samples=2, **{} if method == "w8a8" else {"bits": 8})
    assert relative_error(logits(out, adapter), expected) < 0.07
    # One that says it was trained on the result is added as it is, and that is far off.
    edit_json(copy_of(adapter, tmp_path / "naive") / "adapter_config.json", base_model_name_or_path=str(out))
    assert relative_error(logits(out, tmp_path / "naive"), expected) > 0.15
    (out / SCALES_FILE).write_bytes((out / SCALES_FILE).read_bytes()[:200])
    with pytest.raises(CheckpointError, match=f"{SCALES_FILE} .* damaged"):
        logits(out, adapter)
    (out / SCALES_FILE).unlink()
    with pytest.raises(CheckpointError, match=f"{method} of an earlier nybble rescaled"):
        logits(out, adapter)


def test_anothers_awq_takes_only_an_adapter_that_was_trained_on_its_scales(tiny, uneven, tmp_path):
    quantized, twin = quantized_with_twin(tiny, tmp_path, (AWQ, packing.awq_gemm))
    expected = logits_by(write_lora(adapter := tmp_path / "adapter", twin), PROMPT)
    assert relative_error(logits(quantized, adapter), expected) < 1e-4
    for original in ("org/original", str(uneven[0]), None):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=original)
        with pytest.raises(CheckpointError, match="AWQ rescaled the weights"):
            logits(quantized, adapter)


def test_a_name_stands_for_the_checkpoint_only_if_it_speaks_of_quantization(tiny, tmp_path):
    quantized, twin = quantized_with_twin(tiny, tmp_path, (AWQ, packing.awq_gemm))
    expected = logits_by(write_lora(adapter := tmp_path / "adapter", twin, base_model_name_or_path="org/M-AWQ"), PROMPT)
    assert relative_error(logits(copy_of(quantized, tmp_path / "M-AWQ"), adapter), expected) < 1e-4
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/M")
    with pytest.raises(CheckpointError, match="AWQ rescaled the weights"):
        logits(copy_of(quantized, tmp_path / "M"), adapter)


@pytest.mark.long
def test_scales_that_leave_every_norm_as_it_was(tmp_path):
    """OLMo 2 has norms only after its sublayers."""
    base = write_tiny(tmp_path / "base", "olmo2")
    sizes = torch.logspace(-1, 1, load_oracle(base).config.intermediate_size)
    edit_tensors(base, lambda tensors: [tensor.mul_(sizes) for name, tensor in tensors.items() if "down_proj" in name])
    expected = logits_by(write_lora(adapter := tmp_path / "adapter", copy_of(base, tmp_path / "copy")), PROMPT)
    run(base, out := tmp_path / "out", method="best", samples=1, bits=8)
    assert relative_error(logits(out, adapter), expected) < 0.05


def test_a_pull_brings_what_tells_of_folded_scales(hub, tiny, tmp_path):  # noqa: F811
    hub.folder, _ = quantized_with_twin(tiny, tmp_path, "packed-asymmetric")
    (hub.folder / "recipe.yaml").write_text("AWQModifier: {}")
    write_lora(adapter := tmp_path / "adapter", tiny, base_model_name_or_path="org/original")
    download_model("org/tiny", False, lambda _: None)
    stop(hub)
    with pytest.raises(CheckpointError, match="AWQ rescaled"):
        logits("org/tiny", adapter)


def test_smoothquant_is_known_by_its_recipe(tiny, uneven, tmp_path):
    quantized, _ = quantized_with_twin(tiny, tmp_path, "packed-asymmetric")
    (quantized / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {smoothing_strength: 0.8}\n")
    with pytest.raises(CheckpointError, match="SmoothQuant rescaled"):
        logits(quantized, uneven[1])


def test_an_adapter_as_the_model_runs_on_its_quantized_base(tiny, tmp_path):
    quantized, twin = quantized_with_twin(tiny, tmp_path, "gptq-act-order")
    adapter = tmp_path / "adapter"
    model = write_lora(adapter, twin, base_model_name_or_path=str(quantized), modules_to_save=["lm_head"])
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    tensors["base_model.model.lm_head.weight"] = model.lm_head.weight.mul_(2)
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert relative_error(logits(adapter), logits_by(model, PROMPT)) < 1e-4
    assert relative_error(logits(copy_of(adapter, quantized)), logits_by(model, PROMPT)) < 1e-4
    with pytest.raises(OptionError, match="takes no others"):
        LLM(quantized, **EXACT, enable_lora=True)
    with pytest.raises(OptionError, match="already quantized"):
        run(quantized, tmp_path / "out")


def test_an_adapter_as_the_model_is_merged_into_its_base(uneven, tmp_path):
    base, own, expected = uneven
    adapter = copy_of(own, tmp_path / "adapter")
    write_tokenizer(adapter, chat_template="the adapter's")
    (adapter / "config.json").write_text((base / "config.json").read_text())
    (adapter / "training_args.bin").touch()
    llm = LLM(adapter, **EXACT)
    assert relative_error(llm.logits(PROMPT), expected) < 1e-5
    assert llm.get_tokenizer().chat_template == "the adapter's"
    run(adapter, out := tmp_path / "out", method="int8", samples=1)
    assert relative_error(logits(out), expected) < 0.08
    assert not list(out.glob("adapter*")) and (out / "chat_template.jinja").read_text() == "the adapter's"
    with pytest.warns(UserWarning, match="chat template of its own"):
        logits(base, adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/the/trainers/machine")
    with pytest.raises(CheckpointError, match=r"adapter of /the/trainers/machine\. .*Set base_model_name_or_path"):
        logits(adapter)


@pytest.mark.long
def test_an_adapter_and_its_base_come_from_the_hub_and_then_from_its_cache(hub, tiny, tmp_path):  # noqa: F811
    model = write_lora(adapter := tmp_path / "adapter", tiny, base_model_name_or_path="org/tiny")
    expected = logits_by(model, PROMPT)
    hub.revisions = {"v1": ("1" * 40, adapter)}
    download_model("org/tiny-lora", False, lambda _: None, "v1")
    assert {"model.safetensors", "adapter_model.safetensors"} <= {path.name for path in (tmp_path / "cache").rglob("*")}
    hub.folder = adapter
    assert relative_error(logits("org/tiny-lora"), expected) < 1e-5
    stop(hub)
    assert relative_error(logits("org/tiny-lora"), expected) < 1e-5
    assert relative_error(logits("org/tiny", "org/tiny-lora"), expected) < 1e-5


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "phi3"])
@pytest.mark.long
def test_projections_that_a_gguf_file_splits_or_reorders(tmp_path, family):
    base = write_case(tmp_path / "base", family)
    names = {name.removesuffix(".weight") for name in load_file(base / "model.safetensors")}
    targets = tuple(name for name in names if "_proj" in name and ".experts." not in name and not name.endswith("bias"))
    expected = logits_by(write_lora(tmp_path / "adapter", base, targets=targets), PROMPT)
    for model in (base, convert(base)[0].write(tmp_path / "model.gguf")):
        assert relative_error(logits(model, tmp_path / "adapter"), expected) < 1e-4


def test_a_gguf_adapter_and_an_ollama_model_that_has_one(tiny, tmp_path, monkeypatch):
    expected = logits_by(write_lora(tmp_path / "adapter", tiny, targets=EVERYTHING), PROMPT)
    assert relative_error(oracle_logits(tiny, PROMPT), expected) > 0.2
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, tensor in load_file(tmp_path / "adapter/adapter_model.safetensors").items():
        module, _, suffix = name.removeprefix("base_model.model.").partition(".lora_")
        values, is_up = tensor.numpy(), "B" in suffix
        if is_up and module.endswith(PROJECTIONS[:2]):
            values = swap_rows(values, len(values) // 16, 2, -1)
        tensors[f"{names.get_name(module)}.weight.lora_{'ab'[is_up]}"] = values.T if suffix == "embedding_A" else values
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    adapter = write_gguf(tmp_path / "adapter.gguf", metadata, tensors)
    model = convert(tiny)[0].write(tmp_path / "model.gguf")
    for pair in ((model, adapter), (tiny, adapter), (model, tmp_path / "adapter")):
        assert relative_error(logits(*pair), expected) < 1e-4
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    add_manifest(tmp_path / "store", "registry.ollama.ai/library/tuned/latest", [model], adapter=adapter.read_bytes())
    assert relative_error(logits("tuned"), expected) < 1e-4
    with pytest.raises(CheckpointError, match="not a LoRA adapter"):
        logits(model, model)
