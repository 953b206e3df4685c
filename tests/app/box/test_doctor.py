"""Each check on a machine that has its fault. The hub is a stand-in on this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from typer.testing import CliRunner

from nybble.app.cli.main import app
from nybble.app.doctor import driver, examination, hardware, hub, serving, software
from nybble.app.doctor.check import Finding, Setup
from nybble.app.doctor.examination import Probe, ProbeRunner
from nybble.engine import machine
from nybble.engine.options import EngineOptions
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.cpu.library import load_library
from tests.app.box import ailments


@pytest.fixture
def setup(tiny, tmp_path):
    return Setup(str(tiny), EngineOptions(backend="cpu", threads=1), tmp_path / "models", is_model_chosen=True)


def install(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def doctor(*arguments, **variables):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], env=variables, catch_exceptions=False)


class InThisProcess(ProbeRunner):
    def run(self, probe, setup):
        return probe.examine(setup)


@pytest.fixture
def sound_machine(monkeypatch):
    """Every check passes at once, until a test puts another in its place."""
    probes = {name: replace(probe, examine=ailments.healthy) for name, probe in examination.PROBES.items()}
    monkeypatch.setattr(examination, "PROBES", probes)
    monkeypatch.setattr(examination, "ProbeRunner", InThisProcess)
    return probes


@pytest.mark.long
def test_the_whole_command(tiny):
    command = [sys.executable, "-m", "nybble", "doctor", tiny, "--json", "--no-ui", "--backend", "cpu"]
    variables = {"HF_HUB_OFFLINE": "1", "NYBBLE_MAX_MODEL_LEN": "100"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    report = json.loads(done.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (done.returncode, report["can_serve"], report["backend"]) == (0, True, "cpu")
    assert {"torch", "driver", "triton", "compiler", "cpu", "memory", "hub"} < checks.keys()
    assert checks["torch"]["facts"]["version"] == torch.__version__
    assert checks["kernels"]["facts"]["num_checks"] > 30 and checks["model"]["facts"]["max_model_len"] == 100
    assert "NYBBLE_MAX_MODEL_LEN" in checks["settings"]["detail"]
    assert all(bool(check["fix"]) == (check["status"] in ("warning", "failed")) for check in checks.values())


def test_a_failure_gives_its_fix_and_skips_what_needs_it(sound_machine):
    sound_machine["torch"] = Probe(lambda _: Finding("failed", "It is broken.", "Mend it."), "failed", "")
    result = doctor()
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 1 and lines[-1] == "nybble cannot serve. Fix: torch."
    assert lines[2:4] == ["failed torch It is broken.", "Fix: Mend it."] and "skipped kernels It needs torch." in lines


def test_a_warning_is_no_failure(sound_machine):
    sound_machine["hub"] = Probe(lambda _: Finding("warning", "No network.", "Plug it in."), "warning", "")
    assert (result := doctor()).exit_code == 0 and "Plug it in." in result.stdout


@pytest.mark.parametrize(
    ("name", "value"), [("API_KEY", ""), ("BACKEND", "gpu"), ("TREADS", "2"), ("CHAT_TEMPLATE", "{% if %}")]
)
def test_settings_that_serve_would_refuse_fail_and_the_machine_is_still_checked(sound_machine, name, value):
    first, *others = json.loads(doctor("--json", **{f"NYBBLE_{name}": value}).stdout)["checks"]
    assert first["status"] == "failed" and f"NYBBLE_{name}" in first["fix"]
    assert [check["status"] for check in others] == ["ok"] * len(sound_machine)


def test_a_check_that_raises_crashes_or_hangs_is_reported_and_the_next_one_runs(setup):
    with ProbeRunner() as runner:
        examines = (ailments.raises, ailments.crashes, ailments.healthy)
        raised, crashed, healthy = (runner.run(Probe(check, "failed", "Mend it."), setup) for check in examines)
        hung = runner.run(Probe(ailments.hangs, "warning", "Wait.", timeout_s=0.1), setup)
    assert raised == Finding("failed", "ImportError: libcuda.so is missing.", "Mend it.")
    assert f"signal {signal.SIGKILL:d}" in crashed.detail and "last words" in crashed.detail
    assert healthy.status == "ok" and hung == Finding("warning", "No answer within 0.1 s.", "Wait.")


CUDA, ROCM, CPU_ONLY = driver.TorchView(cuda="13.0"), driver.TorchView(hip="7.0"), driver.TorchView()
NVIDIA_GPU = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("view", "smi", "files", "hidden", "status", "words"),
    [
        (CPU_ONLY, None, {}, False, "skipped", "No GPU"),
        (replace(CUDA, gpu="A100"), "echo 580.1", {}, False, "ok", "A100, driver 580.1"),
        (CPU_ONLY, "echo 580.1", {}, False, "warning", "CUDA build of torch"),
        (replace(CUDA, complaint="Too old."), "echo 470.2", {}, False, "warning", "driver to one for CUDA 13.0"),
        (CUDA, "echo 580.1", {}, True, "warning", "Unset CUDA_VISIBLE_DEVICES"),
        (CUDA, "echo version mismatch; exit 18", {}, False, "warning", "mismatch. The GPU is not used. Reboot"),
        (CUDA, None, NVIDIA_GPU, False, "warning", "Install NVIDIA's driver"),
        (CUDA, None, {"dev/kfd": ""}, False, "warning", "ROCm build of torch"),
        (ROCM, None, {"dev/kfd": ""}, False, "warning", "ROCm 7.0 supports"),
    ],
)
def test_why_a_gpu_is_not_used(tmp_path, monkeypatch, view, smi, files, hidden, status, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in driver.HIDING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if smi:
        install(tmp_path, "nvidia-smi", smi)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = driver.judge_driver(view, tmp_path)
    assert found.status == status and words in f"{found.detail} {found.fix}"


def test_a_compiler_matters_only_where_something_needs_it(setup, tmp_path, monkeypatch):
    on_gpu = replace(setup, options=EngineOptions(backend="triton"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert software.examine_compiler(setup).status == "skipped"
    assert "apt install gcc" in software.examine_compiler(on_gpu).fix
    install(tmp_path, "gcc", "echo 'fatal error: Python.h: No such file' >&2; exit 1")
    assert "Python.h" in software.examine_compiler(on_gpu).detail
    monkeypatch.setenv("CC", "nothing -O2")
    assert "CC is nothing" in software.examine_compiler(on_gpu).detail


def test_triton_is_wanted_only_for_a_gpu(setup, monkeypatch):
    monkeypatch.setattr(software, "find_spec", lambda _: None)
    assert software.examine_triton(setup).status == "skipped"
    assert "pip install triton" in software.examine_triton(replace(setup, options=EngineOptions(backend="triton"))).fix


def test_missing_and_outdated_packages():
    wanted = ["pytest", "torch<1", "not-a-package>=2", "not-either; extra == 'dev'"]
    assert list(software.unmet_requirements(wanted)) == ["torch<1", "not-a-package>=2"]


def test_a_web_ui_that_does_not_import(setup, monkeypatch):
    monkeypatch.setitem(sys.modules, "nybble.app.ui.web_ui", None)
    assert "--no-ui" in software.examine_packages(setup).fix
    assert software.examine_packages(replace(setup, has_ui=False)).status != "failed"


def test_kernels_that_were_not_built(setup, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_LIBRARY", str(tmp_path / "missing.so"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    load_library.cache_clear()
    cpu, asked = hardware.examine_cpu(setup), serving.examine_backend(setup)
    automatic = serving.examine_backend(replace(setup, options=EngineOptions(threads=1)))
    assert (cpu.status, asked.status, automatic.status) == ("warning", "failed", "warning")
    assert automatic.facts["name"] == "reference" and all(
        "compiler" in finding.fix for finding in (cpu, asked, automatic)
    )


def test_slow_kernels_that_a_variable_chose(setup, monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_ISA", "portable")
    assert (found := hardware.examine_cpu(setup)).status == "warning" and found.facts["isa"] == "portable"


def test_the_self_test_finds_one_wrong_output_of_one_op(setup, monkeypatch):
    right = CpuBackend.delta_net

    def wrong(*arguments):
        (result := right(*arguments))[-1, -1] += 1
        return result

    monkeypatch.setattr(CpuBackend, "delta_net", wrong)
    found = serving.examine_kernels(setup)
    assert found.status == "failed" and {fault.partition(":")[0] for fault in found.facts["faults"]} == {"delta rule"}


def test_little_memory(setup, monkeypatch):
    little = machine.Memory(10**9, 10**4)
    monkeypatch.setattr(machine, "host_memory", lambda: little)
    monkeypatch.setattr("nybble.engine.sizing.host_memory", lambda: little)
    assert hardware.examine_memory(setup).status == "warning"
    assert (found := serving.examine_model(setup)).status == "failed" and "free some memory" in found.fix


def test_a_models_folder_that_cannot_be_made(setup):
    setup.models_folder.touch()
    assert "--models-dir" in hardware.examine_disk(setup).fix


def test_a_prefix_cache_folder_that_serve_would_refuse(setup, tmp_path):
    setup = replace(setup, options=EngineOptions(prefix_cache_dir=tmp_path / "shared"))
    assert "Prefix cache" in hardware.examine_disk(setup).detail
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    assert (found := hardware.examine_disk(setup)).status == "failed" and "must be private" in found.fix


class Hub(BaseHTTPRequestHandler):
    """Answers for the model org/418 with that status."""

    def do_HEAD(self):
        self.send_response(int(self.path.split("/")[2]))
        for header in {"X-Repo-Commit": "0" * 40, "ETag": "a", "Content-Length": 2}.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def ask_hub(setup, monkeypatch):
    def ask(port, model="org/200", user=""):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://{user}127.0.0.1:{port}")
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        return hub.examine_hub(replace(setup, model=model))

    monkeypatch.setattr(hub, "TIMEOUT_S", 120)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return ask


@pytest.mark.parametrize(("status", "fix"), [(200, None), (401, "HF_TOKEN"), (404, "the name"), (503, "mirror")])
def test_what_the_hub_answers(ask_hub, status, fix):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        found = ask_hub(server.server_port, f"org/{status}")
        server.shutdown()
    assert found.status == ("warning" if fix else "ok") and (fix or "") in (found.fix or "")


def test_a_hub_that_refuses_or_is_silent_and_its_password_stays_out_of_the_report(ask_hub, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_S", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        refused = ask_hub(port := silent.getsockname()[1], user="me:s3cret@")
        silent.listen()
        unanswered = ask_hub(port)
    assert all(
        "cannot be reached" in finding.detail and "HTTPS_PROXY" in finding.fix for finding in (refused, unanswered)
    )
    assert "s3cret" not in repr(refused)
