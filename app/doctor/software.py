"""Python's packages, torch, Triton and the C compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from nybble.app.doctor.check import Finding, Setup, sentence
from nybble.kernels.cpu.library import library_problem

COMPILER_FIX = "Install gcc or clang and Python's headers (on Debian: apt install gcc python3-dev), or correct CC."


def examine_packages(setup: Setup) -> Finding:
    for name in ("nybble.app.api.routes", "nybble.app.api.web_server"):
        import_module(name)
    if setup.has_ui:
        try:
            import_module("nybble.app.ui.web_ui")
        except Exception as error:
            fix = "Run `pip install --force-reinstall gradio`, or serve with --no-ui."
            return Finding("failed", f"The web UI does not import: {sentence(error)}", fix)
    if unmet := unmet_requirements(metadata.requires("nybble") or []):
        return Finding("warning", f"{'; '.join(unmet.values())}.", f"Run `pip install {shlex.join(unmet)}`.")
    versions = {"nybble": metadata.version("nybble"), "python": platform.python_version()}
    return Finding(
        "ok", "nybble {nybble} on Python {python}, with all that it needs.".format(**versions), None, versions
    )


def unmet_requirements(requirements: list[str]) -> dict[str, str]:
    """From what pip should be asked for, to what is wrong."""
    from packaging.requirements import Requirement

    unmet = {}
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        name, wanted = requirement.name, requirement.specifier
        try:
            installed = metadata.version(name)
            if not wanted.contains(installed, prereleases=True):
                unmet[f"{name}{wanted}"] = f"{name} is {installed}, and not {wanted}"
        except metadata.PackageNotFoundError:
            unmet[f"{name}{wanted}"] = f"{name} is not installed"
    return unmet


def examine_torch(setup: Setup) -> Finding:
    import torch

    if not torch.equal(torch.eye(64) @ torch.ones(64, 64), torch.ones(64, 64)):
        raise ArithmeticError("torch multiplies matrices wrongly")
    cuda, hip = torch.version.cuda, torch.version.hip
    build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU"
    version = str(torch.__version__)  # its own class would import torch in the parent
    return Finding("ok", f"{version}, built for {build}.", facts={"version": version, "cuda": cuda, "hip": hip})


def examine_triton(setup: Setup) -> Finding:
    is_needed = _needs_triton(setup)
    if find_spec("triton") is None:
        if is_needed:
            return Finding("warning", "Not installed, and the GPU's kernels need it.", "Run `pip install triton`.")
        return Finding("skipped", "Not installed. Only a GPU needs it.")
    import triton

    facts = {"version": triton.__version__}
    if is_needed and triton.knobs.runtime.interpret:
        detail = f"{triton.__version__}, told to interpret its kernels slowly on the CPU."
        return Finding("warning", detail, "Unset TRITON_INTERPRET.", facts)
    return Finding("ok", f"{triton.__version__}.{'' if is_needed else ' Only a GPU needs it.'}", facts=facts)


def examine_compiler(setup: Setup) -> Finding:
    needs_headers = _needs_triton(setup)
    works, detail = try_compiler(needs_headers)
    if works:
        return Finding("ok", detail)
    if needs_headers:
        return Finding("warning", f"{detail} Triton builds its launchers with one, as it runs.", COMPILER_FIX)
    if library_problem():
        return Finding("warning", f"{detail} The CPU kernels are built with one.", COMPILER_FIX)
    return Finding("skipped", f"{detail} None is needed: the CPU kernels are already built.")


def try_compiler(needs_headers: bool) -> tuple[bool, str]:
    """A compiler that is merely there may lack the C library's headers, or Python's."""
    command = shlex.split(os.environ.get("CC", "")) or [*filter(shutil.which, ("gcc", "clang", "cc"))][:1]
    if not command or not shutil.which(command[0]):
        return False, f"CC is {command[0]}, and there is no such program." if command else "No C compiler was found."
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.c")
        source.write_text(
            f"#include <{'Python.h' if needs_headers else 'pthread.h'}>\nint trial(void) {{ return 0; }}\n"
        )
        flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", f"{folder}/trial.so"]
        done = subprocess.run([*command, str(source), *flags], capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.replace(f"{folder}/", "").splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        return False, f"{command[0]} does not build a library: {sentence(reason)}"
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace").stdout
    return True, sentence((version.splitlines() or command)[0])


def _needs_triton(setup: Setup) -> bool:
    if setup.options.backend != "auto":
        return setup.options.backend == "triton"
    torch = sys.modules.get("torch")  # only if its own check has shown that it imports
    return torch is not None and torch.cuda.is_available()
