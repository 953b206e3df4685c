"""A model's generation config, as a file's metadata and as Ollama's Modelfile."""

from collections.abc import Mapping, Sequence
from typing import Any

from nybble.models.generation_config import GGUF_SAMPLING, GGUF_SAMPLING_PREFIX, OLLAMA_NAMES, SAMPLING_KEYS
from nybble.models.tokenization.gguf.vocabulary import PREFIX

MODELFILE = "Modelfile"
NO_PLACE = ("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size", "min_new_tokens")
TRIPLE_QUOTE = '"""'


class Generation:
    def __init__(self, stored: Mapping[str, Any], vocab_size: int) -> None:
        """`stored` is generation_config.json."""
        kinds = dict(GGUF_SAMPLING.values()) | {"max_new_tokens": int}
        numbers = (key for key in (*SAMPLING_KEYS, "max_new_tokens") if type(stored.get(key)) in (int, float))
        self._numbers = {key: kinds[key](stored[key]) for key in numbers}
        if stored.get("do_sample") is False:
            self._numbers["temperature"] = 0.0
        self._suppressed = [at for at in _listed(stored, "suppress_tokens", int) if 0 <= at < vocab_size]
        self._stops = _listed(stored, "stop_strings", str)
        self.lost_keys = [key for key in NO_PLACE if stored.get(key)]

    def metadata(self) -> dict[str, Any]:
        names = {key: GGUF_SAMPLING_PREFIX + name for name, (key, _) in GGUF_SAMPLING.items()}
        metadata = {names[key]: value for key, value in self._numbers.items() if key in names}
        return metadata | ({PREFIX + "suppress_tokens": self._suppressed} if self._suppressed else {})

    def unquotable_stops(self) -> list[str]:
        return [stop for stop in self._stops if TRIPLE_QUOTE in stop]

    def modelfile(self, file_name: str, end_tokens: Sequence[str]) -> str:
        """Ollama takes the chat template from the file."""
        names = {key: name for name, key in OLLAMA_NAMES.items()}
        lines = [f"FROM ./{file_name}"]
        lines += [f"PARAMETER {names.get(key, key)} {value}" for key, value in self._numbers.items()]
        stops = (stop for stop in dict.fromkeys([*end_tokens, *self._stops]) if stop and TRIPLE_QUOTE not in stop)
        return "\n".join([*lines, *(f"PARAMETER stop {_quoted(stop)}" for stop in stops), ""])


def _listed(stored: Mapping[str, Any], key: str, kind: type) -> list:
    values = stored.get(key)
    return [value for value in (values if isinstance(values, list) else [values]) if type(value) is kind]


def _quoted(text: str) -> str:
    """A Modelfile has no escapes."""
    quote = '"' if text.isprintable() and '"' not in text else TRIPLE_QUOTE
    return quote + text + quote
