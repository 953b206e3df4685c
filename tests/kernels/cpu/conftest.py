import pytest

from nybble.kernels.cpu.library import ISAS, supported_isas
from nybble.kernels.threads import torch_threads


@pytest.fixture(params=ISAS)
def isa(request):
    if request.param not in supported_isas():
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """The oracles are many small ops, which torch's threads only slow down."""
    with torch_threads(1):
        yield
