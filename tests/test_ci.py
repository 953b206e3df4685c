"""What CI compares with the record of the kernel checks' last pass."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RECORD = ".ci/kernel-checks.passed"


def shell(command, folder):
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, with a recorded pass."""
    folder = tmp_path / "checkout"
    for name in shell("git ls-files --cached --others --exclude-standard", ROOT).splitlines():
        if (ROOT / name).is_file() and not name.startswith("docs/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    shell(f"git init && .ci/kernel-inputs {sys.executable} > {RECORD}", folder)
    return folder


@pytest.mark.parametrize(
    ("change", "is_skipped"),
    [
        ("echo >> engine/scheduler.py; echo >> README.md", True),
        ("echo >> kernels/cpu/csrc/pool.c", False),
        ("touch models/families/new.py", False),
        ("echo >> engine/batches.py", False),
        ("mv engine/batches.py engine/renamed.py", False),
        (f"sed -i.old 's/^triton .*/triton 3.0.0/' {RECORD}", False),
        (f"rm {RECORD}", False),
        ("rm -rf .git", False),
    ],
)
@pytest.mark.long
def test_the_kernel_checks_run_unless_nothing_of_theirs_changed(checkout, change, is_skipped):
    shell(change, checkout)
    output = shell(f".ci/kernel-inputs {sys.executable} | diff {RECORD} - && echo skipped || echo needed", checkout)
    assert output.splitlines()[-1] == ("skipped" if is_skipped else "needed")
