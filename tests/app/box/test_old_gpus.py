"""GPUs that Triton or the installed torch cannot use. Each is mocked."""

from types import SimpleNamespace

import pytest
import torch
import triton

from nybble import OptionError
from nybble.app.doctor.driver import examine_driver
from nybble.kernels import select
from nybble.kernels.gpu import gpu_problem
from nybble.kernels.select import select_backend
from nybble.quant.pipeline.quantizer import choose_device

PYPI = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install(monkeypatch):
    def install(name, major, minor, built_for=PYPI):
        gpu = SimpleNamespace(
            name=name, major=major, minor=minor, multi_processor_count=40, shared_memory_per_block_optin=65536
        )
        pytest.importorskip("nybble.kernels.triton.backend")  # a kernel keeps the mode in which it was defined
        monkeypatch.setattr(triton.knobs, "runtime", SimpleNamespace(interpret=False))
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)

    return install


def chosen(name, reason):
    with pytest.warns(UserWarning, match=reason):
        backend = select_backend(name, "auto", torch.float16, 1)
    return backend.name, backend.device.type


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((6, 1), PYPI, False),
        ((7, 0), PYPI, False),
        ((8, 9), PYPI, True),
        ((13, 0), PYPI, True),
        ((6, 1), ["sm_60", "sm_90"], True),
        ((12, 0), ["sm_60", "sm_90", "sm_90a", "compute_90a"], False),
    ],
)
def test_which_builds_run_on_which_gpus(install, capability, built_for, runs):
    install("GPU", *capability, built_for)
    assert (gpu_problem() is None) == runs


@pytest.mark.parametrize("gpu", [("GTX 1080", 6, 1), ("RTX 5090", 12, 0, ["sm_80", "sm_90"])])
def test_a_gpu_that_torch_has_no_kernels_for_is_never_used(install, gpu):
    install(*gpu)
    reason = f"no kernels for this {gpu[0]}"
    assert chosen("auto", reason) == ("cpu", "cpu") and chosen("reference", reason) == ("reference", "cpu")
    assert choose_device("auto").type == "cpu"
    for insist in (lambda: choose_device("cuda"), lambda: select_backend("triton", "auto", torch.float16, 1)):
        with pytest.raises(OptionError, match=reason):
            insist()
    found = examine_driver(None)
    assert found.status == "warning" and reason in found.detail


def test_a_t4_quantizes_and_the_cpu_serves(install, monkeypatch):
    install("Tesla T4", 7, 5)
    assert chosen("auto", "on the CPU.*T4 is sm_75") == ("cpu", "cpu")
    assert choose_device("auto").type == "cuda"

    def no_library(*_):
        raise OptionError("The CPU kernels are not built.")

    monkeypatch.setattr(select, "_cpu", no_library)
    assert chosen("auto", "slow reference.*sm_75.*not built") == ("reference", "cuda")


def test_triton_with_no_compiler_is_found_at_start_up(install, monkeypatch):
    install("RTX 3090", 8, 6)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert chosen("auto", "needs a C compiler") == ("cpu", "cpu")
