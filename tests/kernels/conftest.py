"""Every op test runs on every back end."""

from itertools import cycle

import pytest
import torch

from nybble.kernels.reference.backend import ReferenceBackend


def triton_backend(dtype, interpreted_as):
    triton = pytest.importorskip("triton")
    from nybble.kernels.triton.backend import TritonBackend
    from nybble.kernels.triton.device import GPUS

    return TritonBackend(dtype, GPUS[interpreted_as] if triton.knobs.runtime.interpret else None)


def cpu_backend(isa, round_inputs=True):
    from nybble.kernels.cpu.backend import CpuBackend
    from nybble.kernels.cpu.library import supported_isas

    if isa not in supported_isas():
        pytest.skip(f"this CPU has no {isa}")
    return CpuBackend(threads=3, round_inputs=round_inputs, isa=isa)


BACKENDS = {
    "reference": ReferenceBackend,
    "cpu-portable": lambda: cpu_backend("portable"),
    "cpu-neon": lambda: cpu_backend("neon"),
    "cpu-avx2": lambda: cpu_backend("avx2"),
    "cpu-avx512": lambda: cpu_backend("avx512"),
    "cpu-float-inputs": lambda: cpu_backend("portable", round_inputs=False),
    "triton-float16": lambda: triton_backend(torch.float16, "sm_80"),
    "triton-bfloat16": lambda: triton_backend(torch.bfloat16, "sm_90"),
    "triton-float32": lambda: triton_backend(torch.float32, "sm_80"),
}


def on_every_backend(names, quick_on_triton):
    cases = [
        pytest.param(
            backend, name, marks=[pytest.mark.long] if "triton" in backend and name not in quick_on_triton else []
        )
        for backend in BACKENDS
        for name in names
    ]
    return pytest.mark.parametrize(("backend", "name"), cases, indirect=["backend"])


def on_each_kind_of_backend(names):
    """The interpreter is slow, so Triton's types take the cases in turn, and all of those are `long`."""
    tritons = [backend for backend in BACKENDS if "triton" in backend]
    cases = [pytest.param(backend, name) for backend in BACKENDS if backend not in tritons for name in names]
    cases += [pytest.param(backend, name, marks=pytest.mark.long) for backend, name in zip(cycle(tritons), names)]
    return pytest.mark.parametrize(("backend", "name"), cases, indirect=["backend"])


@pytest.fixture(params=BACKENDS, scope="session")
def backend(request):
    return BACKENDS[request.param]()


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_memory():
    """Deterministic mode fills torch.empty with NaN, so an output or scratch that is not written shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
