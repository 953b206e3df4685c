"""Each family's file is the same model: to transformers, to the `gguf` package and to llama.cpp."""

import gguf
import numpy as np
import pytest

from nybble import OptionError
from tests.models.gguf.converting import PROMPT, convert, decode, decoded_llama_logits, logits_of
from tests.quant.gguf.cases import CASES, tensors_of, write_case, write_file
from tests.quant.gguf.programs import last_logits
from tests.tiny import mean_kl, oracle_logits, relative_error, write_tiny

SENTENCE = "The quick brown fox, it said, jumps over 12 lazy dogs and then near the shed."
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}


def quick(*names):
    return [pytest.param(name, marks=() if name in names else pytest.mark.long) for name in CASES]


@pytest.mark.parametrize("name", quick("llama", "qwen3.5-moe"))
def test_an_unrounded_file_gives_transformers_logits(tmp_path, name):
    path, report = write_file(write_case(tmp_path / "model", name), gguf_type="F32")
    assert relative_error(logits_of(path), oracle_logits(tmp_path / "model", PROMPT)) < 1e-4
    assert report.divergence.kl.mean < 1e-9 and report.method == "none"


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "gpt-oss", "qwen3.5", "nemotron-h", "deepseek-v3", "gpt2"])
def test_the_tensors_are_those_of_another_converter(tmp_path, name):
    path, _ = write_file(write_case(tmp_path / "model", name), gguf_type="F32")
    ours, theirs = tensors_of(path), convert(tmp_path / "model")[0].tensors
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(decode(ours[key]).reshape(values.shape), values, rtol=1e-5, err_msg=key)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4", "gpt-oss", "glm4-moe-lite", "phi3", "muse-glimmer"])
def test_best_keeps_the_model_and_the_scale_of_each_tensor(tmp_path, name):
    """llama.cpp adds an adapter of the original to the tensors as they are."""
    path, _ = write_file(write_case(tmp_path / "model", name), gguf_type="Q8_0", samples=8, seq_len=128)
    assert mean_kl(oracle_logits(tmp_path / "model", PROMPT), logits_of(path)) < 0.02
    originals = tensors_of(write_file(tmp_path / "model", "floats.gguf", gguf_type="F32")[0])
    for key, tensor in tensors_of(path).items():
        original = decode(originals[key]).astype(float)
        assert np.linalg.norm(decode(tensor) - original) <= 0.05 * np.linalg.norm(original), key


@pytest.mark.long
def test_the_gguf_package_reads_the_weights_that_were_measured(tmp_path):
    folder = write_case(tmp_path / "model", "llama", **WIDE)
    path, report = write_file(folder, samples=8, seq_len=128)
    tensors = tensors_of(path)
    assert {kind for _, kind in tensors.values()} == {"F32", "Q4_K", "Q6_K"}
    assert relative_error(logits_of(path), decoded_llama_logits(folder, tensors)) < 1e-4
    assert gguf.GGUFReader(path).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    _, plain = write_file(folder, "plain.gguf", method="rtn", samples=4, seq_len=128)
    assert report.divergence.kl.mean < plain.divergence.kl.mean < 0.2


@pytest.mark.long
@pytest.mark.parametrize("method", ["best", "rtn"])
def test_super_blocks_span_the_columns_that_the_file_has_side_by_side(tmp_path, method):
    folder = write_case(tmp_path / "model", "qwen3.5", **WIDE_HEADS)
    path, _ = write_file(folder, method=method, gguf_type="Q6_K", samples=8, seq_len=128)
    assert tensors_of(path)["blk.0.ssm_out.weight"][1] == "Q6_K"
    assert mean_kl(oracle_logits(folder, PROMPT), logits_of(path)) < 0.02


def test_rows_that_no_block_divides_are_floats(tmp_path):
    folder = write_tiny(tmp_path / "model", hidden_size=48, num_hidden_layers=1)
    path, _ = write_file(folder, method="rtn", gguf_type="Q8_0")
    types = {name: kind for name, (_, kind) in tensors_of(path).items()}
    assert [types[f"{name}.weight"] for name in ("token_embd", "blk.0.attn_q", "blk.0.ffn_down")] == [
        "F16",
        "F16",
        "Q8_0",
    ]
    assert mean_kl(oracle_logits(folder, PROMPT), logits_of(path)) < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation.name from gelu to silu"),
        ("gemma3", {"query_pre_attn_scalar": 40}, r"self_attn\.attn\.scale"),
        ("qwen3-moe", {"norm_topk_prob": False}, "routing.normalize"),
        ("qwen3", {"attention_bias": True}, "no place for attn_output.bias"),
        ("smollm3", {"no_rope_layer_interval": 2}, r"layers\.1\.self_attn\.attn\.rope"),
        ("glm4-moe-lite", {"rope_interleave": False}, "is_interleaved"),
        ("nemotron-h-dense", {"use_conv_bias": False}, "ssm_conv1d.bias"),
    ],
)
def test_a_setting_that_llama_cpp_would_lose_is_refused_before_the_weights_are_opened(tmp_path, name, changes, cause):
    folder = write_case(tmp_path / "model", name, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(OptionError, match=f"cannot be written as GGUF.*{cause}"):
        write_file(folder)


def test_another_family_is_refused_by_name(tmp_path):
    with pytest.raises(OptionError, match=r"its family is opt\. .*llama"):
        write_file(write_tiny(tmp_path / "model", "opt", ffn_dim=64))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("name", "note", "context"), [("mistral", "llama.cpp ignores", 256), ("ministral", "its context is 20 tokens", 20)]
)
def test_a_window_that_llama_cpp_lacks_is_told(tmp_path, name, note, context):
    path, report = write_file(write_case(tmp_path / "model", name, sliding_window=20), gguf_type="F32", seq_len=16)
    assert note in " ".join(report.notes)
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == context
    prompt = PROMPT[: context - 1]
    assert relative_error(logits_of(path, prompt), oracle_logits(tmp_path / "model", prompt)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_the_same_logits(tmp_path, name):
    folder = write_case(tmp_path / "model", name)
    # llama.cpp looks GELU up in a 16-bit table, and rounds the inputs of a quantized matrix to 8 bits.
    for gguf_type, bound in (("F32", 1e-3), ("Q4_K_M", 0.05)):
        path, _ = write_file(folder, f"{gguf_type}.gguf", gguf_type=gguf_type)
        logits, token_ids = last_logits(path, SENTENCE)
        assert relative_error(logits, logits_of(path, token_ids)[-1]) < bound
