"""Sizes, resuming, and the output folder."""

import errno
import json
import os
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nybble import LLM, CheckpointError, OptionError
from nybble.quant.pipeline.steps import Pace, Step, run_steps
from nybble.quant.pipeline.workspace import Workspace
from tests.quant.quantizing import TEXT, WIDE, run, same_tensors, write_jsonl
from tests.tiny import EXACT, copy_of, edit_tensors, write_tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("source"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    run(source, out := tmp_path_factory.mktemp("unbroken"))
    return out


def interrupt(source, out, activity, **options):
    def on_progress(progress):
        if progress.activity.startswith(activity):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(source, out, on_progress=on_progress, **options)
    assert not out.exists()


def activities(source, out, **options):
    seen = []
    run(source, out, on_progress=lambda progress: seen.append(progress.activity), **options)
    return seen


def test_a_run_that_is_interrupted_again_and_again_gives_the_same_tensors(source, unbroken, tmp_path):
    out = tmp_path / "out"
    for activity in (
        "Running layer 3",
        "Running the head",
        "Measuring the sensitivity of layer 2",
        "Quantizing layer 3",
        "Writing",
        "Measuring the result",
    ):
        interrupt(source, out, activity)
    assert activities(source, out) == ["Measuring the result"]
    assert same_tensors(out, unbroken) and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "autoround"},
        {"method": "gptq", "calibration": None, "seq_len": 32},
        {"method": "awq", "target_size": 250_000},
    ],
    ids=str,
)
@pytest.mark.long
def test_other_methods_resume_too(source, tmp_path, options):
    run(source, tmp_path / "whole", **options)
    interrupt(source, tmp_path / "out", "Quantizing layer 3", **options)
    assert activities(source, tmp_path / "out", **options)[0] == "Quantizing layer 3 of 4"
    assert same_tensors(tmp_path / "out", tmp_path / "whole")


@pytest.mark.long
def test_a_killed_run_cannot_be_served_and_resumes(source, unbroken, tmp_path):
    script = (
        "import os, sys; from tests.quant.quantizing import run; "
        "run(*sys.argv[1:], on_progress=lambda now: 'Quantizing layer 3' in now.activity and os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, source, out := tmp_path / "out"], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    for folder in (out, tmp_path / "out.partial", *tmp_path.glob("out.partial/*/output")):
        with pytest.raises(CheckpointError):
            LLM(folder, **EXACT)
    assert activities(source, out)[0] == "Quantizing layer 3 of 4" and same_tensors(out, unbroken)


@pytest.mark.parametrize("file_name", ["exact-3.safetensors", "model.safetensors", "README.md"])
@pytest.mark.long
def test_a_full_disk_loses_nothing(source, unbroken, tmp_path, monkeypatch, file_name):
    def sync(_):
        if any(tmp_path.rglob(f"{file_name}.unfinished")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OptionError, match=r"No space left.* run the same command again"),
    ):
        patch.setattr(os, "fsync", sync)
        run(source, out := tmp_path / "out")
    assert not out.exists()
    assert "Quantizing layer 2 of 4" not in activities(source, out) and same_tensors(out, unbroken)


@pytest.mark.parametrize("change", ["text", "option", "weights", "weights with the same date"])
def test_changed_inputs_never_reuse_layers(source, tmp_path, change):
    model, text, options = copy_of(source, tmp_path / "model"), tmp_path / "text.txt", {"method": "gptq"}
    text.write_text(TEXT.read_text())
    edit_tensors(model, lambda tensors: None)  # saved again, it has the header that it will have after a change
    interrupt(model, tmp_path / "out", "Quantizing layer 3", calibration=text, **options)
    if change == "text":
        text.write_text(TEXT.read_text()[500:])
    elif change == "option":
        options["sym"] = True
    else:
        before = (weights := model / "model.safetensors").stat()
        edit_tensors(model, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(0.9))
        if change != "weights":  # as in reproducible images and archives
            os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert activities(model, tmp_path / "out", calibration=text, **options)[0] == "Quantizing layer 1 of 4"
    run(model, tmp_path / "fresh", text, **options)
    assert same_tensors(tmp_path / "out", tmp_path / "fresh")


def test_a_mistyped_rerun_does_not_cost_the_work_done(source, tmp_path):
    interrupt(source, tmp_path / "out", "Quantizing layer 4", method="gptq")
    interrupt(source, tmp_path / "out", "Quantizing layer 2", method="gptq", bits=3)
    assert activities(source, tmp_path / "out", method="gptq")[0] == "Quantizing layer 4 of 4"


def test_progress_rises_and_tells_the_time_left(source, tmp_path):
    seen = []
    run(source, tmp_path / "out", on_progress=seen.append)
    fractions = [now.fraction for now in seen]
    assert fractions == sorted(set(fractions)) and fractions[0] == 0 and fractions[-1] < 1
    assert seen[1].seconds_left is None and all(now.seconds_left > 0 for now in seen[2:])


def test_rounding_has_its_share_of_the_progress_when_there_is_no_calibration(source, tmp_path):
    """Timed on layers of SmolLM2's size, all before the measuring takes about a seventh of such a run."""
    seen = []
    run(source, tmp_path / "out", method="rtn", samples=8, seq_len=256, on_progress=seen.append)
    assert seen[-1].activity == "Measuring the result" and 0.1 < seen[-1].fraction < 0.2


def test_each_kind_of_step_keeps_its_own_pace():
    pace = Pace()
    for kind, cost, seconds in [("forward", 1, 9), ("forward", 1, 1), ("backward", 3, 11)]:
        pace.record(kind, cost, seconds)
    left = [Step(kind, "", cost, print) for kind, cost in [("forward", 1), ("backward", 3), ("not run yet", 2)]]
    assert pace.seconds_for(left) == pytest.approx(1 + 11 + 2 * 3)


@pytest.mark.parametrize("num_done", [0, 12, 29, 31])
def test_a_resumed_quick_run_tells_the_time_left_within_a_factor_of_two(tmp_path, monkeypatch, num_done):
    """Its first step is slow, and rounding tells nothing of the pace of measuring."""
    clock, seen, warm_up = [0.0], [], [12.0]

    def step(kind, cost, seconds, **more):
        return Step(kind, kind, cost, lambda: clock.append(clock[-1] + seconds + (warm_up or [0]).pop()), **more)

    monkeypatch.setattr("nybble.quant.pipeline.steps.time", SimpleNamespace(monotonic=lambda: clock[-1]))
    steps = [*[step("layer", 1500, 2)] * 30, step("write", 19000, 5), step("measure", 467000, 150, expected_s=120)]
    (workspace := Workspace(tmp_path)).write_json("state", {"num_done": num_done})
    run_steps(steps, workspace, lambda now: seen.append((clock[-1], now.seconds_left)))
    ratios = [left_s / (clock[-1] - at_s) for at_s, left_s in seen if left_s is not None]
    assert len(ratios) >= max(len(seen) - 2, 1) and all(0.5 < ratio < 2 for ratio in ratios)


@pytest.mark.parametrize("target", ["model", "notes", "notes/diary.txt", "link", "other"])
def test_nothing_is_overwritten(folder, tmp_path, target):
    for name in ("notes", "other.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "diary.txt").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(OptionError, match=r"already exists|in the way"):
        run(folder, tmp_path / target)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_folder_that_appears_meanwhile_is_kept(tiny, tmp_path):
    def on_progress(_):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "diary.txt").write_text("mine")

    with pytest.raises(OptionError, match="finished model is in") as refusal:
        run(tiny, tmp_path / "out", method="rtn", on_progress=on_progress)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["diary.txt"]
    [finished] = tmp_path.glob("out.partial/*/output")
    assert str(finished) in str(refusal.value) and LLM(finished, **EXACT).logits([2, 3]).isfinite().all()


def test_a_read_only_folder_is_not_replaced(tiny, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: path != out)
    with pytest.raises(OptionError, match="not a writable folder"):
        run(tiny, out, method="rtn")


def test_an_unwritable_place_fails_before_the_model_is_opened(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match="not a writable folder"):
        run(tmp_path / "no model", tmp_path / "file" / "out")
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root, which may run the tests
    with pytest.raises(OptionError, match="not a writable folder"):
        run(tmp_path / "no model", tmp_path / "out")


def test_too_small_a_disk_fails_before_calibration(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(OptionError, match=r"needs about [1-9][\d.]* [kM]B of disk .* has 1\.0 kB\. Free [1-9]"):
        run(tiny, tmp_path / "out", calibration=None, on_progress=pytest.fail)
    assert not list(tmp_path.iterdir())


def test_the_disk_is_checked_for_the_text_that_there_is(tiny, tmp_path):
    assert run(tiny, tmp_path / "out", samples=10**10, method="w8a8").calibration["num_tokens"] < 10**5


def test_host_memory_that_runs_out_is_explained(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble.quant.methods.gptq.second_moment", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OptionError, match=r"layer 1 of 2 ran out of memory.* --samples"):
        run(tiny, tmp_path / "out", method="gptq")


def test_two_runs_cannot_share_an_output(tiny, tmp_path):
    def on_progress(_):
        with pytest.raises(OptionError, match="Another run"):
            run(tiny, tmp_path / "out", method="fp8")

    assert run(tiny, tmp_path / "out", method="rtn", on_progress=on_progress).method == "rtn"


def test_a_quantized_source_is_refused(unbroken, tmp_path):
    with pytest.raises(OptionError, match="already quantized"):
        run(unbroken, tmp_path / "out")


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Its second layer hardly matters."""

    def fade(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] *= 0.03

    edit_tensors(folder := write_tiny(tmp_path_factory.mktemp("lopsided"), **WIDE), fade)
    return folder


@pytest.mark.parametrize(("method", "format"), [("best", None), ("rtn", "gptq")])
def test_a_target_size_moves_bits_to_where_they_matter(lopsided, tmp_path, method, format):
    uniform = run(lopsided, tmp_path / "uniform", method=method, format=format)
    mixed = run(lopsided, out := tmp_path / "mixed", method=method, format=format, target_size=uniform.size.num_bytes)
    assert (out / "model.safetensors").stat().st_size == mixed.size.num_bytes <= uniform.size.num_bytes
    assert mixed.divergence.kl.mean < 0.7 * uniform.divergence.kl.mean
    first, second = ([grid["bits"] for name, grid in mixed.grids.items() if f".{i}." in name] for i in range(2))
    assert min(first) >= 4 > max(second)
    assert LLM(out, **EXACT).logits([2, 3]).isfinite().all()


def test_the_smallest_size_is_told_and_can_be_met(lopsided, tmp_path):
    with pytest.raises(OptionError, match="with the fewest bits") as refusal:
        run(lopsided, tmp_path / "out", target_size=1000, on_progress=pytest.fail)
    smallest = int(str(refusal.value).split(" takes ")[1].split()[0].replace(",", ""))
    assert run(lopsided, tmp_path / "out", method="rtn", target_size=smallest).size.num_bytes == smallest


def test_a_target_size_survives_a_singular_hessian_in_bfloat16(tmp_path, monkeypatch):
    """Rounding leaves a wide Hessian of rank 1 with negative eigenvalues that outweigh the damping."""
    monkeypatch.setattr("nybble.quant.pipeline.quantizer.matmul_dtype", lambda device: torch.bfloat16)
    source = write_tiny(tmp_path / "source", intermediate_size=2048, num_hidden_layers=1)
    text = write_jsonl(tmp_path / "same.jsonl", [[7] * 80])
    with pytest.warns(UserWarning, match="thin"):
        report = run(source, tmp_path / "out", text, samples=1, seq_len=16, method="gptq", target_size=400_000)
    assert report.size.num_bytes <= 400_000


@pytest.mark.slow
def test_peak_memory_hardly_grows_with_depth(tmp_path):
    script = (
        "import sys; from tests.quant.quantizing import run; run(*sys.argv[1:], samples=8, seq_len=256); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks = []
    for depth in (8, 32):
        model = write_tiny(tmp_path / f"{depth}", hidden_size=512, intermediate_size=1536, num_hidden_layers=depth)
        command = [sys.executable, "-c", script, model, tmp_path / f"out-{depth}"]
        peaks.append(json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout))
    print(f"Peak memory: {peaks} kB")
    assert peaks[1] < 1.25 * peaks[0]
