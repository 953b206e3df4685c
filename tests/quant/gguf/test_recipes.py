"""Which type each tensor gets."""

import pytest
import torch

from nybble import OptionError
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pipeline.gguf_plan import GgufPlan
from nybble.quant.pipeline.options import GGUF_RECIPES, QuantizeOptions
from tests.models.gguf.converting import logits_of
from tests.models.gguf.test_llama_cpp import run
from tests.quant.gguf.cases import tensors_of, write_case, write_file
from tests.quant.quantizing import TEXT
from tests.tiny import edit_json, edit_tensors, relative_error, write_tiny

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
DEEP = {"hidden_size": 256, "num_hidden_layers": 8}


def planner(folder):
    """The types, from the config alone."""
    model = LayerwiseModel(SourceModel(folder), torch.device("cpu"), torch.float32)

    def types(recipe):
        plan = GgufPlan(QuantizeOptions(model="", out="out.gguf", gguf_type=recipe), model, None)
        return {info.name: info.type.name for info in plan.infos(plan.default_specs())}

    return types


def test_q4_k_m_has_the_types_of_published_files(tmp_path):
    edit_json(tmp_path / "config.json", model_type="llama", **LLAMA_3_8B)
    types = list(planner(tmp_path)("Q4_K_M").values())
    assert [types.count(name) for name in ("Q4_K", "Q6_K", "F32")] == [193, 33, 65]


@pytest.mark.parametrize(
    ("asked", "usual", "embedding"), [("Q4_0", "Q4_0", "Q8_0"), ("Q5_K", "Q5_1", "Q8_0"), ("IQ4_XS", "IQ4_NL", "Q8_0")]
)
def test_narrow_rows_fall_back_and_a_tied_embedding_is_stored_as_a_head(tmp_path, asked, usual, embedding):
    sizes = {"hidden_size": 576, "intermediate_size": 1568, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LLAMA_3_8B | sizes | {"num_hidden_layers": 8, "tie_word_embeddings": True}
    edit_json(tmp_path / "config.json", model_type="llama", **config)
    types = planner(tmp_path)(asked)
    assert types.pop("token_embd.weight") == embedding and set(types.values()) == {usual, "F32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-linear", DEEP | {"intermediate_size": 256, "num_key_value_heads": 1}),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 32, "num_local_experts": 8}),
        ("phi3", {"hidden_size": 256, "intermediate_size": 256, "rope_parameters": None}),
        ("qwen3.5-moe", {"hidden_size": 256}),
    ],
)
def test_recipes_choose_as_llama_quantize_does(tmp_path, name, changes):
    path, _ = write_file(write_case(tmp_path / "model", name, **changes), gguf_type="F16")
    imatrix, theirs, types = tmp_path / "imatrix.gguf", tmp_path / "theirs.gguf", planner(tmp_path / "model")
    run("llama-imatrix", "-m", path, "-o", imatrix, "-f", TEXT, "-c", 64, "--chunks", 1, "-t", 1, "--no-ppl")
    for recipe in GGUF_RECIPES:
        run("llama-quantize", "--imatrix", imatrix, path, theirs, recipe, 1)
        ours = types(recipe)
        different = {key: (ours[key], kind) for key, (_, kind) in tensors_of(theirs).items() if ours[key] != kind}
        # Gates are not calibrated, so they keep more bits.
        assert all(pair[0] == "Q8_0" and "ssm_" in key for key, pair in different.items()), (recipe, different)


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Its second layer hardly matters."""

    def fade(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] *= 0.03

    edit_tensors(folder := write_tiny(tmp_path_factory.mktemp("lopsided") / "model", hidden_size=256), fade)
    return folder


@pytest.mark.long
def test_a_target_size_moves_bits_to_where_they_matter(lopsided):
    options = {"method": "rtn", "samples": 4, "seq_len": 128}
    _, uniform = write_file(lopsided, "uniform.gguf", **options)
    path, mixed = write_file(lopsided, "mixed.gguf", **options, target_size=uniform.size.num_bytes)
    assert 0.97 * uniform.size.num_bytes < path.stat().st_size == mixed.size.num_bytes <= uniform.size.num_bytes
    assert mixed.divergence.kl.mean < 0.7 * uniform.divergence.kl.mean
    assert mixed.grids["blk.0.attn_v.weight"]["bits"] > 4 > mixed.grids["blk.1.attn_v.weight"]["bits"]
    assert all(tensors_of(path)[name][1] == grid["type"] for name, grid in mixed.grids.items() if "blk" in name)


@pytest.mark.parametrize("name", ["llama", pytest.param("deepseek-v3", marks=pytest.mark.long)])
def test_the_smallest_size_is_told_and_can_be_met(tmp_path, name):
    folder = write_case(tmp_path / "model", name)
    with pytest.raises(OptionError, match="with the fewest bits") as refusal:
        write_file(folder, method="rtn", target_size=1000, on_progress=pytest.fail)
    smallest = int(str(refusal.value).split(" takes ")[1].split()[0].replace(",", ""))
    path, _ = write_file(folder, method="rtn", target_size=smallest)
    assert path.stat().st_size == smallest and logits_of(path).isfinite().all()


@pytest.mark.long
def test_experts_whose_stacks_differ_in_type_run_packed(tmp_path):
    folder = write_case(tmp_path / "model", "qwen3-moe", hidden_size=256, num_hidden_layers=1)
    path, report = write_file(folder, target_size=330_000, samples=4, seq_len=128)
    assert path.stat().st_size <= 330_000
    assert len({grid["type"] for name, grid in report.grids.items() if "_exps" in name}) > 1
    assert relative_error(logits_of(path, backend="cpu"), logits_of(path)) < 0.02
