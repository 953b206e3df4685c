import json

import pytest
import torch

from nybble.app.bench.gpu import tuning
from nybble.kernels.triton.tiles import LinearTile
from nybble.kernels.triton.tuned import read_tiles, tiles_path
from nybble.kernels.weights import WeightSpec
from tests.kernels.cases import random_weight


def test_the_fastest_right_tile_is_kept_and_used(backend_as, tmp_path, monkeypatch):
    """The clock is made up: more stages are faster, but five give wrong results."""
    backend, spec = backend_as("sm_80"), WeightSpec("integer", 16, 128, 4, 128)
    linear = backend.linear

    def stages():
        return next(iter(backend.tuned_tiles.values())).stages

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "NUM_REPEATS", 1)
    monkeypatch.setattr(tuning, "microseconds", lambda calls, device: 60 / stages())
    monkeypatch.setattr(backend, "linear", lambda *args: linear(*args) + (stages() == 5))
    backend.tuned_tiles = {}
    [row] = tuning.tune_weight(backend, spec, [8])
    assert (row["shipped_us"], row["tuned_us"]) == (20, 15)

    later = backend_as("sm_80")
    later.tuned_tiles = read_tiles(tiles_path(later.card, later.dtype))
    layout = later.pack(random_weight("integer", 16, 128)[0]).layout
    assert [later.choose_tile(layout, count, 2).stages for count in (1, 8, 9)] == [4, 4, 3]
    assert tiles_path(later.card, torch.bfloat16) != tiles_path(later.card, later.dtype)


@pytest.mark.parametrize(
    "stored",
    ["", "[]", {"version": 2, "tiles": {}}, {"version": 1, "tiles": {"a": LinearTile(24, 64, 4, 3)._asdict()}}],
    ids=["empty", "a-list", "newer", "no-power-of-two"],
)
def test_tiles_that_cannot_be_used_are_left_with_a_warning(tmp_path, stored):
    (path := tmp_path / "tiles.json").write_text(stored if isinstance(stored, str) else json.dumps(stored))
    with pytest.warns(UserWarning, match=r"tiles\.json are not used"):
        assert read_tiles(path) == {}
