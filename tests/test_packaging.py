"""Installs from the last commit, into a folder of their own, and runs what was installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def installed(requirement, folder, **environment):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder / "site"]
    run(*install, requirement, env=os.environ | environment)
    outside = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}
    assert str(folder) in run(sys.executable, "-c", "import nybble; print(nybble.__file__)", **outside).stdout
    return lambda *arguments, **options: run(folder / "site/bin/nybble", *arguments, **outside, **options)


def test_a_wheel_built_from_the_source_distribution(tiny, tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
    nybble = installed(next(tmp_path.glob("*.whl")), tmp_path)
    assert "Back end: cpu" in nybble("chat", tiny, "--backend", "cpu", "--max-tokens", 4, input="Hi\n").stderr


def test_a_git_url(tiny, tmp_path):
    nybble = installed(f"git+{ROOT.as_uri()}", tmp_path)
    assert json.loads(nybble("inspect", tiny, "--backend", "cpu", "--json").stdout)["backend"] == "cpu"


def test_with_no_compiler_it_runs_and_says_that_it_is_slow(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    nybble = installed(f"git+{ROOT.as_uri()}", tmp_path, CC="/no/such/compiler")
    done = nybble("chat", tiny, "--max-tokens", 4, input="Hi\n")
    assert "slow reference back end" in done.stderr and "compiler" in done.stderr and done.stdout
