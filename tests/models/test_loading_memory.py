import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_billion_weights_load_in_little_more_than_their_packed_size():
    script = Path(__file__).parents[2] / "benchmarks/loading.py"
    table = subprocess.run([sys.executable, script, "--kinds", "gptq", "int8"], capture_output=True, text=True).stdout
    ratios = [float(row.split("|")[5]) for row in table.splitlines()[2:]]
    assert len(ratios) == 2 and max(ratios) < 1.3
