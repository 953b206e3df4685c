from functools import cache

import pytest

from tests.vision.tiny import write_vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a case's tiny model, which no test may change."""
    return cache(lambda name: write_vision(tmp_path_factory.mktemp(name), name))
