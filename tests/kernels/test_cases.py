"""The list of cases that `nybble doctor` and `nybble bench gpu` run: sound back ends pass it, and faulty ones fail."""

from itertools import count

import pytest
import torch

from nybble.kernels.cases import CaseSizes, family_cases, llama_cases, run_cases
from nybble.kernels.checks import OPS, OpChecker
from nybble.kernels.reference.backend import ReferenceBackend
from tests.kernels.conftest import BACKENDS

CHECKED_OPS = [op for op in OPS if op != "project"]  # which is `linear` for a tensor


def faults(backend, sizes):
    return {name: verdict.fault for name, verdict in run_cases(backend, sizes) if verdict.fault}


def names_by_op():
    checker, names = OpChecker(ReferenceBackend(), 1), {}
    for cases in (llama_cases, family_cases):
        for name, op, _ in cases(checker, CaseSizes()):
            names.setdefault(op, set()).add(name)
    return names


@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[pytest.mark.long] if "triton" in name else []) for name in BACKENDS],
    indirect=True,
)
def test_every_case_passes(backend):
    is_interpreted = getattr(backend, "is_interpreted", False)
    assert faults(backend, CaseSizes(num_runs=1 if is_interpreted else 2)) == {}


@pytest.mark.parametrize("op", CHECKED_OPS)
def test_a_wrong_op_fails_all_of_its_cases_and_no_others(monkeypatch, op):
    backend = ReferenceBackend()
    right = getattr(backend, op)

    def wrong(*args):
        if op == "copy_blocks":
            return right(*args[:2], [(1, 1)])
        result = right(*args)
        (result[0] if isinstance(result, tuple) else result).view(-1)[0] += 30
        return result

    monkeypatch.setattr(backend, op, wrong)
    assert faults(backend, CaseSizes(num_runs=1)).keys() == names_by_op()[op]


def test_a_wrong_write_to_the_cache_is_found(monkeypatch):
    backend = ReferenceBackend()
    right = backend.rope_write

    def wrong(qkv, transform, cache, batch):
        queries = right(qkv, transform, cache, batch)
        cache.values[0, 0, 0] = 0
        return queries

    monkeypatch.setattr(backend, "rope_write", wrong)
    assert faults(backend, CaseSizes(num_runs=1)).keys() == names_by_op()["rope_write"]


@pytest.mark.parametrize(("noise", "fault"), [(1e-5, "from run to run"), (torch.nan, "from the reference by inf%")])
def test_a_fault_in_a_later_run_is_found(monkeypatch, noise, fault):
    backend, runs = ReferenceBackend(), count(1)
    right = backend.add
    monkeypatch.setattr(backend, "add", lambda *args: right(*args) + (noise if next(runs) == 3 else 0))
    assert faults(backend, CaseSizes(num_runs=3)) == {"sum": f"differs {fault}"}
