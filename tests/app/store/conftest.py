import pytest
from huggingface_hub import constants

from tests.quant.test_hub import hub  # noqa: F401
from tests.stores import write_model


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gguf") / "tiny-F16.gguf")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Ollama's. It, the hub cache, the models folder and the weights cache start empty, and the hub is out of reach."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg-cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "xdg-data"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "ollama"


@pytest.fixture
def repository(store, hub, tmp_path):  # noqa: F811
    """The files of org/tiny-GGUF on the hub. Each model has other weights, whatever its name says."""
    hub.folder = tmp_path / "repository"
    for seed, name in enumerate(["tiny-Q4_K_M", "tiny-Q8_0"]):
        write_model(hub.folder / f"{name}.gguf", seed)
    write_model(hub.folder / "BF16" / "tiny-BF16.gguf", 3, split_max_tensors=6)
    (hub.folder / "README.md").write_text("Tiny.")
    return hub.folder
