"""What C would take on trust is checked first, and a library that cannot be used says why."""

from dataclasses import replace

import pytest
import torch

from nybble.errors import OptionError
from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.cpu import library
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.operands import Activation, PackedExperts
from nybble.kernels.select import select_backend
from tests.kernels.inputs import make_batch, random_lora, random_weight


@pytest.fixture
def unloaded():
    library.load_library.cache_clear()
    yield
    library.load_library.cache_clear()


def test_without_the_library_it_asks_for_a_compiler(unloaded, monkeypatch, tmp_path):
    monkeypatch.setenv("NYBBLE_CPU_LIBRARY", str(tmp_path / "missing.so"))
    with pytest.raises(OptionError, match="Install a C compiler"):
        CpuBackend(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="slow reference back end.*Install a C compiler"):
        assert select_backend("auto", "auto", torch.float32, 1).name == "reference"


def test_a_damaged_library_asks_for_a_rebuild(unloaded, monkeypatch, tmp_path):
    (tmp_path / "damaged.so").write_text("not a library")
    monkeypatch.setenv("NYBBLE_CPU_LIBRARY", str(tmp_path / "damaged.so"))
    with pytest.raises(OptionError, match=r"cannot be loaded.*reinstall"):
        CpuBackend(1)


def test_a_stale_library_asks_for_a_rebuild(unloaded, monkeypatch):
    monkeypatch.setattr(library, "INTERFACE_VERSION", library.INTERFACE_VERSION + 1)
    with pytest.raises(OptionError, match=r"built from other sources.*reinstall"):
        CpuBackend(1)


def test_the_instruction_set_is_the_fastest_unless_named(monkeypatch):
    monkeypatch.delenv("NYBBLE_CPU_ISA", raising=False)
    assert CpuBackend(1).isa == library.supported_isas()[-1]
    monkeypatch.setenv("NYBBLE_CPU_ISA", "portable")
    assert CpuBackend(2).describe() == "portable C, 2 threads"
    monkeypatch.setenv("NYBBLE_CPU_ISA", "mmx")
    assert CpuBackend(1, isa="portable").isa == "portable"
    with pytest.raises(OptionError, match=r"NYBBLE_CPU_ISA is 'mmx'.*portable"):
        CpuBackend(1)


def test_no_threads():
    with pytest.raises(OptionError, match="at least one thread"):
        CpuBackend(0)


@pytest.mark.parametrize("x", [torch.zeros(2, 63), torch.zeros(2, 64).half(), torch.zeros(64, 2).T])
def test_inputs_of_another_shape_type_or_order(x):
    backend = CpuBackend(1)
    with pytest.raises(ValueError, match="2 contiguous rows of 64 float32"):
        backend.linear(x, backend.pack(random_weight("integer", 8, 64)[0]))


@pytest.mark.parametrize("token_id", [-1, 8])
def test_a_token_id_out_of_range(token_id):
    backend = CpuBackend(1)
    with pytest.raises(IndexError, match="out of range"):
        backend.embed(torch.tensor([0, token_id], dtype=torch.int32), backend.pack(random_weight("fp8", 8, 64)[0]))


@pytest.mark.parametrize("field", ["positions", "slots", "chunk_starts", "lengths", "table_starts", "block_tables"])
def test_a_batch_that_points_outside_its_tensors(field):
    backend, transform = CpuBackend(1), HeadTransform(torch.ones(4, 8))
    cache, batch = backend.new_cache(CacheSpec(1, 8, "fp8"), 2, 4), make_batch([(0, 3)], [[1]], 4, "cpu")

    def attend(batch):
        return backend.attention(
            backend.rope_write(torch.ones(3, 24), transform, cache, batch), cache, batch, 1.0, None
        )

    assert attend(batch).isfinite().all()
    with pytest.raises(IndexError, match="out of range"):
        attend(replace(batch, **{field: getattr(batch, field) + 2}))


@pytest.mark.parametrize("ends", [[1, 2, 4], [1, 1, 3], [3, 2, 3]], ids=["past-the-end", "not-itself", "falling"])
def test_visible_ends_that_break_their_rules(ends):
    backend, batch = CpuBackend(1), make_batch([(0, 3)], [[1]], 4, "cpu")
    cache, batch = backend.new_cache(CacheSpec(1, 8, "fp8"), 2, 4), replace(batch, visible_ends=batch.slots.new(ends))
    with pytest.raises(IndexError, match="out of range"):
        backend.attention(torch.ones(3, 1, 8), cache, batch, 1.0, None)


@pytest.mark.parametrize("chosen", [[0, 2], [-1, 0], [1, 1]])
def test_an_expert_out_of_range_or_chosen_twice(chosen):
    backend, weight = CpuBackend(1), random_weight("dense", 8, 8)[0]
    stack = backend.pack_experts(weight.spec, 2, [(weight, None)] * 2)
    experts = PackedExperts((stack,), stack, Activation(), is_gated=False)
    with pytest.raises(IndexError, match="out of range"):
        backend.moe(torch.ones(1, 8), torch.tensor([chosen], dtype=torch.int32), torch.ones(1, 2), experts)


@pytest.mark.parametrize(("slot", "rank"), [(1, 2), (0, 4), (0, -1)])
def test_an_adapters_slot_or_rank_out_of_range(slot, rank):
    lora = random_lora(8, (8,), [(2,)], torch.float32)
    lora.ranks.fill_(rank)
    with pytest.raises(IndexError, match="out of range"):
        CpuBackend(1).add_lora(torch.ones(1, 8), torch.ones(1, 8), lora, torch.tensor([slot], dtype=torch.int32))
