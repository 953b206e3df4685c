"""Without a GPU, the reference or the interpreter stands for the device, and its memory is made up."""

import pytest

from nybble import LLM
from nybble.engine.machine import Memory
from nybble.engine.offload.costs import MissCosts
from nybble.engine.sizing import device_memory
from tests.tiny import EXACT, write_tiny

GIB = 2**30
MOE = {"num_hidden_layers": 4, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERT_BYTES = 3 * 32 * 64 * 4


@pytest.fixture(autouse=True)
def set_memory(monkeypatch):
    """The device's free bytes, and the host's. A real GPU keeps its own."""

    def set_memory(device_bytes, host_bytes=8 * GIB):
        def memory_of(device):
            made_up = Memory(max(device_bytes, GIB), device_bytes, is_host=False)
            return device_memory(device) if device.type == "cuda" else made_up

        for module in ("engine.engine", "engine.loading", "app.inspection", "app.ui.models.sizes_worker"):
            monkeypatch.setattr(f"nybble.{module}.device_memory", memory_of)
        monkeypatch.setattr("nybble.engine.offload.choice.host_memory", lambda: Memory(host_bytes, host_bytes))

    set_memory(GIB // 16)
    return set_memory


@pytest.fixture(autouse=True)
def equal_costs(monkeypatch):
    """A copy takes a little longer than the CPU does, whatever the clock says, so that misses go both ways."""
    monkeypatch.setattr("nybble.engine.offload.offloader.MissCosts", lambda *measured: MissCosts(1.2, 1.0))
    monkeypatch.setattr(MissCosts, "observe_cpu", lambda *_: None)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **MOE)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), num_hidden_layers=4, tie_word_embeddings=True)


def offloaded(folder, num_bytes, **options):
    return LLM(folder, **EXACT | {"num_blocks": 32} | options, cpu_offload_gb=num_bytes / GIB)


def offload_of(llm):
    return llm._engine.offload
