import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_build_names_every_c_file():
    """The library is optional, so an sdist that lacked a header would still install, without it."""
    [library] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    named = {ROOT / name for name in library["sources"] + library["depends"]}
    assert named == set((ROOT / "kernels/cpu/csrc").glob("*.[ch]"))
