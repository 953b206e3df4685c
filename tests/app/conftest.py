import signal

import pytest

from tests.app.serving import KEY, running_server
from tests.tiny import CHAT_TEMPLATE, copy_of, edit_json, write_tokenizer


@pytest.fixture(scope="session")
def served_folder(tiny, tmp_path_factory):
    """With a long context, sampling defaults, and a BOS from both the tokenizer and the template."""
    folder = copy_of(tiny, tmp_path_factory.mktemp("served"))
    refusal = "{% if messages[0].content == 'refuse' %}{{ raise_exception('Not that one') }}{% endif %}"
    write_tokenizer(folder, adds_bos=True, chat_template=refusal + "{{ bos_token }}" + CHAT_TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=100000)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=20)
    return folder


@pytest.fixture(scope="session")
def server(served_folder, tmp_path_factory):
    flags = ["--api-key", KEY, "--served-model-name", "tiny", "--num-blocks", "4000", "--max-num-seqs", "4"]
    with running_server(served_folder, tmp_path_factory.mktemp("log"), *flags) as running:
        yield running


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_reaches_children():
    """A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
