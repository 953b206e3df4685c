import pytest
import transformers

from nybble import RequestError
from nybble.models.tokenizer import load_tokenizer
from nybble.quant.checkpoint.source import open_source
from tests.tiny import BOS, CHAT_TEMPLATE, edit_json, write_tokenizer

MESSAGES = [
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": "龘"},
    {"role": "user", "content": "?"},
]


def tokenizer_with(folder, **settings):
    write_tokenizer(folder, **settings)
    return load_tokenizer(open_source(folder), trust_remote_code=False)


def test_exactly_one_bos(tmp_path):
    tokenizer = tokenizer_with(tmp_path, adds_bos=True, chat_template="{{ bos_token }}" + CHAT_TEMPLATE)
    for token_ids in (tokenizer.encode_chat(MESSAGES), tokenizer.encode("hi"), tokenizer.encode("<s>hi")):
        assert token_ids[0] == BOS and token_ids.count(BOS) == 1


def test_a_template_file_gives_the_ids_that_transformers_gives(tmp_path):
    template = "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
    template += "{{ m | tojson(ensure_ascii=False) }}{% endfor %}"
    tokenizer = tokenizer_with(tmp_path, chat_template=template)
    assert (tmp_path / "chat_template.jinja").exists()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES)
    assert tokenizer.encode_chat(MESSAGES) == theirs["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('Roles must alternate') }}", "must alternate"), (None, "no chat template")],
)
def test_a_template_that_raises_or_is_missing(tmp_path, template, message):
    with pytest.raises(RequestError, match=message):
        tokenizer_with(tmp_path, chat_template=template).encode_chat(MESSAGES)


def test_parts_and_the_developer_role_reach_the_template_as_plain_text(tmp_path):
    tokenizer, parts = tokenizer_with(tmp_path), [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    token_ids = tokenizer.encode_chat([{"role": "developer", "content": parts}, {"role": "user", "content": None}])
    assert tokenizer.decode(token_ids, skip_special_tokens=False) == "system: a\nb</s>user: </s>assistant:"
    with pytest.raises(RequestError, match="image_url"):
        tokenizer.encode_chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


def test_a_length_limit_given_as_text_is_harmless(tmp_path):
    expected = tokenizer_with(tmp_path).encode("hi")
    edit_json(tmp_path / "tokenizer_config.json", model_max_length="1e30")
    assert load_tokenizer(open_source(tmp_path), trust_remote_code=False).encode("hi") == expected


def test_token_bytes_add_up_to_the_text(tmp_path):
    tokenizer, text = tokenizer_with(tmp_path), "the 🦙龘 \xad\n"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
