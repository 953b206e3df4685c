"""Which checks run, in what order, and which need another to have passed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from nybble.app.doctor import driver, hardware, hub, serving, software
from nybble.app.doctor.check import REINSTALL, Finding, Setup
from nybble.app.doctor.isolation import Isolation, Probe

TORCH_FIX = "Install torch again: pip install --force-reinstall torch. pytorch.org has the command for each GPU."
# In the order of the report.
PROBES = {
    "packages": Probe(software.examine_packages, "failed", REINSTALL),
    "torch": Probe(software.examine_torch, "failed", TORCH_FIX),
    "driver": Probe(driver.examine_driver, "warning", "Check the driver with nvidia-smi or rocm-smi, or reboot."),
    "triton": Probe(software.examine_triton, "warning", "Only a GPU needs it: pip install --force-reinstall triton."),
    "compiler": Probe(software.examine_compiler, "warning", software.COMPILER_FIX),
    "cpu": Probe(hardware.examine_cpu, "warning", REINSTALL),
    "memory": Probe(hardware.examine_memory, "warning", REINSTALL),
    "disk": Probe(hardware.examine_disk, "warning", "Check the folders that HF_HOME and XDG_CACHE_HOME name."),
    # Looking up a host's name has no time-out of its own.
    "hub": Probe(hub.examine_hub, "warning", hub.NETWORK_FIX, timeout_s=2 * hub.TIMEOUT_S),
    "backend": Probe(serving.examine_backend, "failed", f"{REINSTALL} Meanwhile, try --backend reference."),
    # On a GPU, each kernel is compiled first.
    "kernels": Probe(serving.examine_kernels, "failed", serving.KERNEL_FIX, timeout_s=600),
    "model": Probe(serving.examine_model, "failed", REINSTALL),
}
NEEDS = {"driver": ("torch",), "backend": ("torch",), "kernels": ("torch", "backend"), "model": ("torch", "backend")}


def examine(setup: Setup) -> dict[str, Finding]:
    findings: dict[str, Finding] = {}

    def run(child: Isolation, *names: str) -> None:
        for name in names:
            lacking = [each for each in NEEDS.get(name, ()) if findings[each].status == "failed"]
            findings[name] = Finding("skipped", f"It needs {lacking[0]}.") if lacking else child.run(PROBES[name])

    # Two children, like the server's two processes: each takes seconds to import its libraries.
    with ThreadPoolExecutor(1) as pool, Isolation(setup) as web, Isolation(setup) as engine:
        beside = pool.submit(run, web, "hub", "disk", "packages")
        run(engine, "torch", "driver", "triton", "compiler", "cpu", "memory", "backend", "kernels")
        beside.result()
        # A hub that gave no answer would only be waited for again.
        engine.setup = replace(setup, is_offline=not findings["hub"].facts.get("is_reachable"))
        run(engine, "model")
    return {name: findings[name] for name in PROBES}
