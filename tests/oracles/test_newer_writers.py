"""transformers itself loads what `nybble quantize` makes of the newer families, unless the command says otherwise."""

import pytest
import transformers

from nybble import LLM
from tests.models.configs import write_family
from tests.quant.quantizing import run
from tests.quant.test_families import GROUPABLE, logits_of, write_with_tower
from tests.tiny import EXACT, random_tokens, relative_error

TOKENS = random_tokens(30)
RECIPES = [
    {"method": "rtn", "sym": True},
    {"method": "fp8"},
    {"method": "rtn", "sym": True, "head_bits": 8},
]


def assert_loads(source, out, loader, recipe, tolerance=0.003):
    pytest.importorskip("compressed_tensors", reason="`make oracles` installs it")
    report = run(source, out, samples=1, seq_len=16, **recipe)
    model, loading = loader.from_pretrained(out, dtype="float32", output_loading_info=True)
    assert report.engines["transformers"] is None and not any(loading.values()), loading
    for module in model.modules():  # a random model's routing flips if only one side rounds its activations to FP8
        if scheme := getattr(module, "quantization_scheme", None):
            scheme.input_activations = None
    assert relative_error(logits_of(model, TOKENS).float(), LLM(out, **EXACT).logits(TOKENS)) < tolerance


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "lfm2-moe",
        "lfm3",
        "nemotron-h",
        "deepseek-v3",
        "gemma3",
        "gemma4",
        "mixtral",
        "qwen3-moe",
        "qwen3.5",
        "qwen3.5-moe",
        "opt",
    ],
)
def test_a_text_model(tmp_path, name, recipe):
    changes = GROUPABLE.get(name, {}) | {"tie_word_embeddings": False}
    source = write_family(
        tmp_path / "source", name, **changes | ({"enable_moe_block": False} if name == "gemma4" else {})
    )
    assert_loads(source, tmp_path / "out", transformers.AutoModelForCausalLM, recipe)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("gemma3", RECIPES[0]),
        ("qwen3_5_moe", RECIPES[0]),
        ("qwen3_5", RECIPES[2]),
        ("qwen2_5_vl", RECIPES[2]),
        ("llava", RECIPES[2]),
    ],
    ids=str,
)
def test_a_model_with_a_tower(tmp_path, family, recipe):
    write_with_tower(source := tmp_path / "source", family)
    assert_loads(source, tmp_path / "out", transformers.AutoModelForImageTextToText, recipe)


def test_gpt2_in_nf4(tmp_path):
    source = write_family(tmp_path / "source", "gpt2", **GROUPABLE["gpt2"])
    assert_loads(source, tmp_path / "out", transformers.AutoModelForCausalLM, {"method": "nf4"}, 0.04)
