"""Chooses the back end once, at load. Every fallback is a warning that gives its reason."""

import importlib.util
import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from nybble.errors import OptionError
from nybble.kernels.backend import Backend
from nybble.kernels.gpu import gpu_problem
from nybble.kernels.memory import CPU
from nybble.kernels.reference.backend import ReferenceBackend


def select_backend(
    name: str,
    dtype: str,
    stored_dtype: torch.dtype,
    threads: int,
    deterministic: bool = False,
    attention_backend: str = "triton",
    coarse_inputs: bool = False,
) -> Backend:
    """`stored_dtype` is the checkpoint's, and `coarse_inputs` for `CpuBackend`. The others are the options."""
    if attention_backend != "triton" and name not in ("auto", "triton"):
        raise OptionError(f"--attention-backend {attention_backend} needs the triton back end, not {name}.")
    if name == "triton" or attention_backend != "triton":
        return _triton(dtype, stored_dtype, deterministic, attention_backend)
    if name == "cpu":
        return _cpu(dtype, threads, coarse_inputs)
    reasons = []
    if name == "auto" and torch.cuda.is_available():
        try:
            return _triton(dtype, stored_dtype, deterministic)
        except OptionError as error:
            reasons.append(str(error).removesuffix(" Use --backend reference."))
    if name == "auto":
        # The reference expands every weight at every step, so the CPU's kernels come before it even with a GPU.
        try:
            backend = _cpu(dtype, threads, coarse_inputs)
        except OptionError as error:
            warnings.warn(" ".join(["Running on the slow reference back end.", *reasons, str(error)]), stacklevel=2)
        else:
            if reasons:
                warnings.warn(f"Running on the CPU. {reasons[0]}", stacklevel=2)
            return backend
    if deterministic:
        raise OptionError("The reference back end cannot be --deterministic: PyTorch's sums depend on the batch.")
    problem = gpu_problem()
    if problem and name != "auto" and torch.cuda.is_available():
        warnings.warn(f"Running on the CPU. {problem}", stacklevel=2)
    device = CPU if problem else torch.device("cuda")
    return ReferenceBackend(torch.float32 if dtype == "auto" else getattr(torch, dtype), device, threads)


def _triton(dtype: str, stored_dtype: torch.dtype, deterministic: bool, attention_backend: str = "triton") -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise OptionError("The triton back end needs the triton package: pip install triton, or use --backend cpu.")
    if torch.cuda.is_available() and (problem := gpu_problem() or _compiler_problem()):
        raise OptionError(problem)
    from nybble.kernels.triton.backend import TritonBackend

    # bfloat16 has float32's range, so a model that was not stored in float16 cannot overflow in it.
    automatic = torch.float16 if stored_dtype == torch.float16 else torch.bfloat16
    return TritonBackend(
        automatic if dtype == "auto" else getattr(torch, dtype), None, deterministic, attention_backend
    )


def _compiler_problem() -> str | None:
    """Triton builds its launchers as it runs."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if has_compiler and Path(sysconfig.get_path("include"), "Python.h").is_file():
        return None
    return "The triton back end needs a C compiler and Python's headers. On Debian: apt install gcc python3-dev."


def _cpu(dtype: str, threads: int, coarse_inputs: bool) -> Backend:
    from nybble.kernels.cpu.backend import CpuBackend

    backend = CpuBackend(threads, round_inputs=dtype == "auto", coarsely=coarse_inputs)
    if dtype in ("float16", "bfloat16"):
        warnings.warn(f"The cpu back end has no {dtype} activations, and computes in float32 instead.", stacklevel=3)
    return backend
