from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.library import Library
from nybble.engine.options import EngineOptions
from tests.app.ui.browsing import Person, chromium
from tests.app.ui.talker import write_talker
from tests.tiny import EXACT, copy_of


@pytest.fixture
def home(tiny, tmp_path, monkeypatch):
    """A models folder with one unquantized model, and an empty hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    model = copy_of(tiny, tmp_path / "models" / "unquantized")
    catalog = Catalog(ModelEntry("unquantized", str(model), EngineOptions(**EXACT)), model.parent)
    return SimpleNamespace(folder=model.parent, catalog=catalog, library=Library(catalog, shows_hub_cache=True))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test could start an event loop."""
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def regular(browser, server):
    """One visitor for all of a module's tests, on the `server` that the module defines."""
    yield (person := Person(browser, server.url))
    person.leave()
