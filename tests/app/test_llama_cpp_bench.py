import json
import sys

import gguf
import pytest
import torch
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from nybble import OptionError
from nybble.app.bench.llama_cpp.gguf_file import write_gguf
from nybble.quant.calibration.source_model import SourceModel
from tests.app.test_commands import invoke
from tests.models.gguf.cases import write_case
from tests.models.gguf.converting import convert, quantized
from tests.tiny import load_oracle, write_tiny

# Stands for both programs. It notes its arguments, and is fastest with flash attention on a 16-bit cache.
# Its first timing prints nothing, as happens to the real one on a busy machine.
PROGRAM = """#!{python}
import json, shutil, sys
from pathlib import Path
with Path(__file__).with_name("calls").open("a") as calls:
    print(*sys.argv[1:], file=calls)
if "quantize" in Path(__file__).name:
    shutil.copy(*sys.argv[1:3])
elif len(Path(__file__).with_name("calls").read_text().splitlines()) != 2:
    speed = 10 + 5 * ("on" in sys.argv) - ("q8_0" in sys.argv) + 2 * ("-kvu" in sys.argv)
    print("a line of its log", json.dumps(dict(pp=16, speed_pp=100 * speed, speed_tg=speed)), sep="\\n")
"""


@pytest.fixture
def build(tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name in ("llama-quantize", "llama-batched-bench"):
        (folder / name).write_text(PROGRAM.format(python=f"{sys.executable} -S"))
        (folder / name).chmod(0o755)
    return tmp_path


@pytest.fixture(autouse=True)
def _small_bandwidth_buffer(monkeypatch):
    monkeypatch.setattr("nybble.kernels.cpu.bandwidth.BUFFER_BYTES", 2**22)


def compare(model, build, *flags):
    flags = ["--against-llama-cpp", build, "--backend", "cpu", "--threads", 1, "--json", *flags]
    return json.loads(invoke("bench", "latency", model, *flags))


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_reads_the_same_weights_from_the_gguf_file(tmp_path, tied):
    folder, path = write_tiny(tmp_path / "model", tie_word_embeddings=tied), tmp_path / "model.gguf"
    write_gguf(SourceModel(folder).checkpoint, tmp_path)
    oracle = load_oracle(folder)
    read = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=oracle)["tensors"]
    assert len(gguf.GGUFReader(path).tensors) == len(list(oracle.parameters()))
    for name, expected in oracle.named_parameters():
        torch.testing.assert_close(read[name].float(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("quantization", "kind"), [("int4", "Q4_0"), ("int8", "Q8_0")])
def test_llama_cpp_gets_the_same_work_and_its_best_settings(tiny, build, quantization, kind):
    report = compare(tiny, build, "--quantization", quantization, "--batch-size", 2, "--input-len", 16)
    prompt, decoding = report["results"]
    assert (prompt["llama_cpp_tokens_per_s"], decoding["llama_cpp_tokens_per_s"]) == (1700, 17)
    assert decoding["llama_cpp_settings"] == "-fa on -kvu" and report["llama_cpp_weights"] == kind
    assert (
        decoding["ratio"] == pytest.approx(decoding["nybble_tokens_per_s"] / 17) and decoding["bandwidth_percent"] > 0
    )
    quantize, *timings = (build / "bin/calls").read_text().splitlines()
    assert quantize.endswith(kind) and all("-t 1 -tb 1" in call and "-npl 2 -npp 16" in call for call in timings)
    assert "-fa on -kvu" in timings[-1] and "-ntg 64" in timings[-1]


def test_both_engines_get_the_same_gguf_file(build, tmp_path):
    path = tmp_path / "model.gguf"
    quantized(convert(write_case(tmp_path / "model", "qwen3"))[0], ["Q8_0"]).write(path)
    (build / "bin/llama-quantize").unlink()
    report = compare(path, build, "--input-len", 16, "--output-len", 2, "--num-iters", 1)
    assert (report["llama_cpp_weights"], report["llama_cpp_weight_bytes"]) == ("the same file", path.stat().st_size)
    timings = (build / "bin/calls").read_text().splitlines()
    assert timings and all(f"-m {path} " in call for call in timings)


def test_what_cannot_be_compared_is_refused_before_any_timing(tiny, build, tmp_path):
    refusals = {
        "has no program llama-quantize": (tiny, tmp_path / "elsewhere"),
        "its family is opt": (write_tiny(tmp_path / "opt", "opt", ffn_dim=64), build),
        "512-token prompt' does not fit": (tiny, build),
        "needs prefix caching": (tiny, build, "--no-enable-prefix-caching"),
        "one baseline": (tiny, build, "--against-transformers"),
    }
    for message, arguments in refusals.items():
        with pytest.raises(OptionError, match=message):
            compare(*arguments)
    assert not (build / "bin/calls").exists()


def test_a_failing_program_is_quoted(tiny, build):
    (build / "bin/llama-batched-bench").write_text("#!/bin/sh\necho unknown argument >&2; exit 3")
    with pytest.raises(OptionError, match="status 3: unknown argument"):
        compare(tiny, build, "--input-len", 16)
