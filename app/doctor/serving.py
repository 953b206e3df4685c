"""The back end that would run, whether its kernels are right, and whether the model fits."""

import warnings
from typing import TYPE_CHECKING

from nybble.app.doctor.check import Finding, Setup, Status
from nybble.display import format_bytes
from nybble.errors import NybbleError, OptionError
from nybble.kernels.cpu.library import ISA_VARIABLE

if TYPE_CHECKING:
    from nybble.kernels.backend import Backend

KERNEL_FIX = (
    f"Reinstall nybble. If that does not help, report it, and meanwhile serve with {ISA_VARIABLE}=portable on a CPU, "
    "or with --backend reference."
)


def examine_backend(setup: Setup) -> Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            backend = _select(setup)
        except OptionError as error:
            return Finding("failed", f"--backend {setup.options.backend} cannot run here.", str(error))
    detail = f"{backend.name} ({backend.describe()})."
    facts = {"name": backend.name}
    if reasons := [str(warning.message) for warning in caught if warning.category is UserWarning]:
        return Finding("warning", detail, " ".join(reasons), facts)
    return Finding("ok", detail, facts=facts)


def examine_kernels(setup: Setup) -> Finding:
    from nybble.kernels.cases import CaseSizes, run_cases

    backend = _select(setup)
    if backend.name == "reference":
        return Finding("skipped", "The reference back end is what the others are tested against.")
    rows = list(run_cases(backend, CaseSizes()))
    faults = [f"{name} {verdict.fault}" for name, verdict in rows if verdict.fault]
    facts = {"num_checks": len(rows), "faults": faults}
    if faults:
        return Finding(
            "failed", f"{len(faults)} of {len(rows)} checks fail. The first: {faults[0]}.", KERNEL_FIX, facts
        )
    return Finding("ok", f"All {len(rows)} checks agree with the reference.", facts=facts)


def examine_model(setup: Setup) -> Finding:
    from huggingface_hub import constants

    from nybble.app.inspection import inspect_model

    constants.HF_HUB_OFFLINE |= setup.is_offline
    status: Status = "failed" if setup.is_model_chosen else "warning"
    try:
        found = inspect_model(setup.model, setup.options)
    except NybbleError as error:
        return Finding(status, f"{setup.model} does not load.", str(error))
    facts = {key: found[key] for key in ("model", "memory_needed_bytes", "max_model_len")}
    stored = "unquantized" if found["format"] == "plain" else found["format"]
    name = f"{setup.model} ({found['converted_to'] or stored})"
    if found["problem"]:
        return Finding(status, f"{name} does not fit.", found["problem"], facts)
    needs = format_bytes(found["memory_needed_bytes"])
    if found.get("offloaded_bytes"):
        needs += f" beside {format_bytes(found['offloaded_bytes'])} that are offloaded to host memory"
    return Finding(
        "ok", f"{name} needs {needs}, and fits with {found['max_model_len']:,} tokens of context.", None, facts
    )


def _select(setup: Setup) -> "Backend":
    import torch

    from nybble.engine.machine import usable_cores
    from nybble.kernels.select import select_backend

    options = setup.options
    threads = options.threads or usable_cores()
    return select_backend(
        options.backend, options.dtype, torch.bfloat16, threads, options.deterministic, options.attention_backend
    )
