import os
import subprocess
from pathlib import Path

import pytest

from tests.app.conftest import served_folder  # noqa: F401
from tests.app.serving import running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def programs():
    if "CLIENTS_BIN" not in os.environ:
        pytest.skip("`make clients` installs the programs")
    return Path(os.environ["CLIENTS_BIN"])


@pytest.fixture
def run(programs, tmp_path):
    def run(program, *arguments):
        done = subprocess.run([programs / program, *map(str, arguments)], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """In float32 throughout."""
    with running_server(MODEL, tmp_path_factory.mktemp("log"), "--no-ui", "--num-blocks", "2048") as server:
        yield server
