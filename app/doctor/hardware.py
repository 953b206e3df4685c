"""The CPU, the memory and the disk."""

import os
import platform
import shutil
from pathlib import Path

from nybble.app.doctor.check import Finding, Setup
from nybble.display import format_bytes, format_count
from nybble.engine.disk.folder import BlockFolder
from nybble.errors import OptionError
from nybble.kernels.cpu.library import ISA_VARIABLE, ISAS, choose_isa, library_problem, supported_isas
from nybble.user_folders import cache_folder

FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512_vnni", "asimd", "asimddp")  # as Linux names them
MIN_MEMORY_BYTES = 1.5e9  # the default model, torch and the web UI
MIN_DISK_BYTES = 2e9


def examine_cpu(setup: Setup) -> Finding:
    from nybble.engine.machine import usable_cores

    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    stated = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    features = [
        feature for feature in FEATURES if feature in (stated.get("flags") or stated.get("Features", "")).split()
    ]
    name = stated.get("model name") or platform.machine()
    cores = usable_cores()
    facts = {"name": name, "cores": cores, "features": features}
    detail = f"{name}, {format_count(cores, 'usable core')}"
    detail += f": {', '.join(features)}." if features else "."
    if problem := library_problem():
        return Finding("warning", f"{detail} The CPU kernels cannot run.", problem, facts)
    try:
        isa, fastest = choose_isa(None), supported_isas()[-1]
    except OptionError as error:
        return Finding("warning", f"{detail} {error}", f"Unset {ISA_VARIABLE}.", facts)
    detail += f" The kernels use {ISAS[isa]}."
    facts["isa"] = isa
    if isa != fastest:
        return Finding("warning", detail, f"Unset {ISA_VARIABLE}, and they use {ISAS[fastest]}.", facts)
    if isa == "portable":
        fix = "They are several times faster with AVX2 or NEON. In a virtual machine, pass the host's CPU type through."
        return Finding("warning", detail, fix, facts)
    return Finding("ok", detail, facts=facts)


def examine_memory(setup: Setup) -> Finding:
    from nybble.engine.machine import host_memory

    memory = host_memory()
    detail = f"{format_bytes(memory.free_bytes)} free of {format_bytes(memory.total_bytes)}."
    facts = {"free_bytes": memory.free_bytes, "total_bytes": memory.total_bytes}
    if memory.free_bytes < MIN_MEMORY_BYTES:
        fix = "Close other programs or raise the container's limit. --no-ui and --quantization int4 need less."
        return Finding("warning", detail, fix, facts)
    return Finding("ok", detail, facts=facts)


def examine_disk(setup: Setup) -> Finding:
    from nybble.models.checkpoint.hub_cache import cache_of

    download_dir = setup.options.download_dir
    places = [
        ("Downloads", cache_of(download_dir), "--download-dir" if download_dir else "HF_HOME"),
        ("Weights cache", cache_folder() / "weights", "XDG_CACHE_HOME"),
        ("Models", setup.models_folder, "--models-dir"),
    ]
    if setup.options.has_disk_cache and (given := setup.options.prefix_cache_dir):
        places.append(("Prefix cache", Path(given), "--prefix-cache-dir"))
        try:
            BlockFolder(Path(given), 0).check()
        except OptionError as error:
            return Finding("failed", f"The prefix cache cannot be kept in {given}.", str(error))
    details, fixes = [], []
    for what, folder, variable in places:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            details.append(f"{what}: {folder}, not writable.")
            fixes.append(f"Allow writing to {folder}, or set {variable}.")
            continue
        free_bytes = shutil.disk_usage(nearest).free
        details.append(f"{what}: {folder}, {format_bytes(free_bytes)} free.")
        if free_bytes < MIN_DISK_BYTES:
            fixes.append(f"Make room in {folder}, or set {variable}.")
    return Finding("warning" if fixes else "ok", " ".join(details), " ".join(fixes) or None)
