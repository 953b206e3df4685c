"""A file that is damaged, absurd or not a model gets a clear refusal, in its own names."""

import random
import struct
import tracemalloc

import numpy as np
import pytest

from nybble import CheckpointError
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.gguf.header import read_header
from nybble.models.checkpoint.source import Source, open_source
from nybble.models.families import config_of
from nybble.quant.load import Loader
from tests.gguf_files import write_gguf
from tests.models.gguf.cases import CASES
from tests.models.gguf.converting import logits_of, set_type_id
from tests.tiny import relative_error

DOWN, ONES = "blk.1.ffn_down.weight", np.ones(64, "f")
ODD_VALUES = (0, 1, 2, 3, 7, -1, 2048, 2**24, 2**32 - 1, 0.5, -1.0, 1e-30, 1e19, 1e38, np.inf, np.nan)
ODD_VALUES += (
    True,
    False,
    "",
    "yarn",
    "longrope",
    "\x1b[2J",
    [0, 0],
    [1, 2],
    [3],
    [True, True],
    [0.5, 1.5],
    ["a", "b"],
)


def claim(path):
    checkpoint = Checkpoint(open_source(path))
    return Loader(checkpoint, config_of(checkpoint.config, str(path)), ReferenceBackend())


def refused(path, message):
    with pytest.raises(CheckpointError, match=message) as refusal:
        claim(path).load()
    assert "config.json" not in str(refusal.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, value_type, value):
    return text(name) + struct.pack("<I", value_type) + value


def tensor(name, dimensions=(8,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type_id, offset)


def raw_file(keys=(), tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(256)


HEADERS = [
    (b"", "not a GGUF file"),
    (b"<!DOCTYPE html>", "not a GGUF file"),
    (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    (b"tjgg" + bytes(99), "GGML, the format before GGUF"),
    (b"GGUF\3\0\0\0\1", "truncated"),
    (b"GGUF\0\0\0\3" + bytes(99), "big-endian"),
    (b"GGUF\1\0\0\0" + bytes(99), "version 1 of GGUF"),
    (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "claims .* tensors"),
    (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40), "claims .* metadata keys"),
    (raw_file([struct.pack("<Q", 2**60)]), "bytes in one name"),
    (raw_file([key(b"\x1b[2J", 0, b"\1")]), "is not text"),
    (raw_file([key(b"a", 8, struct.pack("<Q", 2**64 - 1))]), "the limit is"),
    (raw_file([key(b"a", 9, struct.pack("<IQ", 0, 2**50))]), "values of a"),
    (raw_file([key(b"a", 9, struct.pack("<IQ", 8, 2**21))]), "truncated"),
    (raw_file([key(b"a", 9, struct.pack("<IQ", 9, 1) * 5000)]), "arrays within an array"),
    (raw_file([key(b"a", 13, b"")]), "unknown type 13"),
    (raw_file([key(b"a", 0, b"\1")] * 2), "the key a twice"),
    (raw_file([key(b"general.alignment", 4, bytes(4))]), "power of two"),
    (raw_file([key(b"general.alignment", 8, text(b"32"))]), "power of two"),
    (raw_file([key(b"general.architecture", 0, b"\1")]), "general.architecture in .* must be text"),
    (raw_file(tensors=[tensor(b"t", (1,) * 9)]), "t has 9 dimensions"),
    (raw_file(tensors=[tensor(b"t", (2**63, 2**63))]), "truncated"),
    (raw_file(tensors=[tensor(b"t", offset=2**63)]), "truncated"),
    (raw_file(tensors=[tensor(b"t", (48,), 2)]), "not whole blocks of Q4_0"),
    (raw_file(tensors=[tensor(b"t", offset=4)]), "not aligned"),
    (raw_file(tensors=[tensor(b"t"), tensor(b"t", offset=32)]), "the tensor t twice"),
    (raw_file(tensors=[tensor(b"t", (16,)), tensor(b"u", offset=32)]), "t and u overlap"),
    (raw_file(tensors=[tensor(b"t", type_id=31)]), "Q4_0_4_4, which llama.cpp has retired"),
    (raw_file(tensors=[tensor(b"t", type_id=139)]), "ik_llama.cpp"),
    (raw_file(tensors=[tensor(b"t", type_id=99)]), "unknown type 99"),
]


@pytest.mark.parametrize(("content", "message"), HEADERS, ids=[message for _, message in HEADERS])
def test_a_damaged_header(path, content, message):
    path.write_bytes(content)
    refused(path, message)


def test_a_long_claim_in_a_large_file_takes_little_memory(path):
    with path.open("wb") as file:
        file.write(raw_file([key(b"a", 8, struct.pack("<Q", 2**27))]))
        file.truncate(2**28)
    tracemalloc.start()
    try:
        refused(path, "the limit is 67,108,864")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_large_vocabulary_is_read_whole_in_three_reads(path):
    tokens, reads = [f"é{index}" for index in range(250_000)], []

    class Counting(Source):
        def read_into(self, file_name, offset, buffer):
            reads.append(offset)
            super().read_into(file_name, offset, buffer)

    strings = struct.pack("<IQ", 8, len(tokens)) + b"".join(text(token.encode()) for token in tokens)
    path.write_bytes(raw_file([key(b"tokens", 9, strings), key(b"merges", 9, strings), key(b"more", 9, strings)]))
    assert read_header(Counting(str(path.parent)), path.name).metadata == dict.fromkeys(
        ["tokens", "merges", "more"], tokens
    )
    assert len(reads) == 3


@pytest.mark.parametrize(
    ("architecture", "general_type", "message"),
    [
        ("clip", "mmproj", "an mmproj file"),
        ("clip", "model", "an mmproj file"),
        ("llama", "adapter", "a LoRA adapter"),
        ("llama", "imatrix", "an importance matrix"),
        ("bloom", "model", "the architecture 'bloom'.* llama, "),
    ],
)
def test_what_is_not_a_model_that_nybble_runs(path, architecture, general_type, message):
    refused(write_gguf(path, {"general.type": general_type}, architecture=architecture), message)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"block_count": 2**31}, r"llama\.block_count in .*model\.gguf is 2,147,483,648"),
        ("llama", {"block_count": 3}, r"lacks the tensor blk\.2\.attn_norm\.weight"),
        ("llama", {"block_count": 1}, r"blk\.1\..* is no part of the model in the file's metadata"),
        ("llama", {"embedding_length": None}, r"llama\.embedding_length .* is missing"),
        ("llama", {"embedding_length": 128}, r"token_embd\.weight .* \[64, 288\], where .* implies \[128, 288\]"),
        ("llama", {"context_length": "long"}, r"llama\.context_length .* must be a whole number"),
        ("llama", {"attention.head_count_kv": 3}, "does not divide the 4 heads"),
        ("llama", {"attention.head_count_kv": [1, 2]}, "differs from layer to layer"),
        ("llama", {"attention.head_count_kv": [2, 2, 2]}, "3 entries, for 2 layers"),
        ("llama", {"attention.key_length": 2**30}, r"key_length .* at most 2,048"),
        ("llama", {"attention.value_length": 8}, r"value_length .* is 8, not 16"),
        ("llama", {"attention.layer_norm_rms_epsilon": np.nan}, "rms_epsilon .* must be above 0"),
        ("llama", {"rope.dimension_count": 8}, r"rope\.dimension_count .* is 8"),
        ("llama", {"rope.scaling.type": "invented"}, "invented"),
        ("llama", {"rope.scaling.type": "longrope"}, "lacks the tensor rope_factors_short"),
        ("llama", {"attention.max_alibi_bias": 8.0}, r"llama\.attention\.max_alibi_bias .* is 8\.0"),
        ("llama", {"attention.causal": False}, "makes embeddings"),
        ("qwen3", {"pooling_type": 9}, "pooling_type .* is 9"),
        ("qwen3", {"rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor"),
        ("mixtral", {"expert_used_count": 5}, "expert_used_count .* at most 4"),
        ("mixtral", {"expert_gating_func": 2}, "expert_gating_func"),
        ("mixtral", {"expert_weights_norm": False}, "expert_weights_norm"),
        ("granite", {"rope.scaling.finetuned": False}, "no rope"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"attention.shared_kv_layers": 3}, "no keys to reuse"),
        ("gemma4", {"attention.key_length_swa": 1}, "key_length_swa .* is odd"),
        ("qwen3.5", {"ssm.v_head_reordered": False}, "v_head_reordered"),
    ],
)
def test_a_setting_that_is_wrong_or_would_change_the_result(case, path, name, settings, message):
    refused(case(name)[0].changed(settings).write(path), message)


def test_settings_that_change_nothing_are_accepted(case, path):
    converted, expected = case("mixtral")
    settings = {
        "attention.head_count_kv": [2, 2],
        "attention.causal": True,
        "attention.max_alibi_bias": 0.0,
        "expert_gating_func": 1,
        "pooling_type": 0,
        "rope.scaling.type": "",
        "rope.scaling.factor": 0.0,
        "rope.scaling.finetuned": False,
        "tensor_data_layout": "Meta AI original pth",
        "vocab_size": 288,
    }
    converted = converted.changed(settings, {"output.bias": np.zeros(288, "f")})
    assert relative_error(logits_of(converted.write(path, {"quantize.imatrix.file": "a"})), expected) < 1e-4


def test_gpt2_with_the_keys_that_a_writer_gives_every_model(case, path):
    converted, expected = case("gpt2")
    settings = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), 16)
    assert relative_error(logits_of(converted.changed(settings | {"rope.freq_base": 1e4}).write(path)), expected) < 1e-4


def test_rotated_weights_are_refused(case, path):
    refused(case("llama")[0].write(path, {"prism.hadamard.version": 1}), "rotation of activations")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({DOWN: None}, f"lacks the tensor {DOWN}"),
        ({"blk.1.attn_k.bias": None}, r"lacks the tensor blk\.1\.attn_k\.bias"),
        ({DOWN: np.ones((96, 64), "f")}, rf"{DOWN} in .* has the shape \[64, 96\]"),
        ({DOWN: np.ones((64, 96), "i")}, f"{DOWN} in .* has the type I32"),
        ({"blk.1.ffn_down.scale": ONES[:1]}, r"ffn_down\.scale in .* is no part"),
        ({"blk.0.attn_q_norm.weight": ONES[:16]}, r"attn_q_norm\.weight in .* is no part"),
        ({"output_norm.weight": ONES * np.inf}, r"output_norm\.weight in .* holds NaN or infinity"),
        ({"output.bias": np.ones(288, "f")}, r"output\.bias in .* is not all 0"),
        ({"rope_freqs.weight": ONES[:8] * 0}, r"rope_freqs\.weight in .* not a positive number"),
        ({"rope_freqs.weight": ONES}, r"rope_freqs\.weight in .* has the shape \[64\]"),
        ({"model.norm.weight": ONES}, r"model\.norm\.weight in .* is no part"),
    ],
)
def test_a_tensor_that_is_missing_wrong_or_left_over(case, path, tensors, message):
    refused(case("llama")[0].changed(tensors=tensors).write(path), message)


def test_a_file_that_ends_early(case, path):
    path.write_bytes(case("llama")[0].write(path).read_bytes()[:-100])
    refused(path, "is truncated: it has .* of .* bytes")


def test_ollamas_first_mxfp4_is_refused_by_name(case, path):
    set_type_id(case("gpt-oss")[0].write(path), "blk.0.ffn_down_exps.weight", 4)
    refused(path, "ollama pull")


@pytest.fixture
def parts(case, path):
    case("llama")[0].write(path, split_max_tensors=20, small_first_shard=True)
    return sorted(path.parent.iterdir())


def test_a_split_model_opens_from_any_part(case, parts):
    assert len(parts) == 3 and not open_source(parts[2]).gguf.tensors
    assert all(relative_error(logits_of(part), case("llama")[1]) < 1e-4 for part in parts[::2])


def test_parts_that_are_missing_mixed_up_or_renamed(case, parts, tmp_path):
    first, second, third = parts
    (other := tmp_path / "other").mkdir()
    case("mistral")[0].write(other / "model.gguf", split_max_tensors=11, small_first_shard=True)
    for content in (second.read_bytes(), (other / third.name).read_bytes()):
        third.write_bytes(content)
        refused(first, "00003-of-00003.gguf is not part 3 of 3 of this model")
    third.unlink()
    refused(first, "00003-of-00003.gguf is missing")
    refused(first.rename(tmp_path / "renamed.gguf"), "is part 1 of 3, and its name does not say so")
    refused(second, "00001-of-00003.gguf is not beside it")


def passes_or_is_refused(path, what):
    try:
        claim(path)
    except CheckpointError as error:
        assert "config.json" not in str(error) and str(error).isprintable(), what
        return False
    return True


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.long)])
def test_random_damage_to_a_header(case, path, count):
    content, rng = case("qwen3.5-moe")[0].write(path).read_bytes(), random.Random(count)
    header_bytes = min(info.offset for info in open_source(path).gguf.tensors.values())
    outcomes = set()
    with path.open("r+b", buffering=0) as file:
        for _ in range(count):
            header, place = bytearray(content[:header_bytes]), rng.randrange(header_bytes - 8)
            damage = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 4, b"\0", b"\1", b"\x09"])
            header[place : place + len(damage)] = damage
            file.seek(0)
            file.write(header)
            outcomes.add(passes_or_is_refused(path, (place, damage)))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "count", [4, pytest.param(30, marks=pytest.mark.long), pytest.param(400, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", CASES)
def test_random_settings(case, path, name, count):
    converted, rng = case(name)[0], random.Random(count)
    keys = sorted({key for other in (name, "qwen3", "ministral3", "mixtral") for key in case(other)[0].settings})
    keys += ["nextn_predict_layers", "vocab_size", "rope.scaling.attn_factor", "attention.sliding_window_pattern"]
    assert passes_or_is_refused(converted.write(path), "unchanged")
    for _ in range(count):
        settings = {key: rng.choice((None, *ODD_VALUES)) for key in rng.sample(keys, rng.choice([1, 1, 2]))}
        passes_or_is_refused(converted.changed(settings).write(path), settings)
