"""A model's generation config, as a file's metadata and as Ollama's Modelfile."""

from collections.abc import Mapping, Sequence
from typing import Any

from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.generation_config import GGUF_SAMPLING, GGUF_SAMPLING_PREFIX, OLLAMA_NAMES, SAMPLING_KEYS
from nybble.models.tokenization.gguf.vocabulary import PREFIX

MODELFILE = "Modelfile"
NO_PLACE = ("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size", "min_new_tokens")
ROLES = ("system", "user", "assistant")
TRIPLE_QUOTE = '"""'


class Generation:
    def __init__(self, stored: Mapping[str, Any], vocab_size: int, of_source: Modelfile | None = None) -> None:
        """`stored` is generation_config.json, and `of_source` the Modelfile of a source in Ollama's store."""
        self._of_source = of_source or Modelfile()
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

    def unquotable_commands(self) -> list[str]:
        return [command for command, text in self._texts() if TRIPLE_QUOTE in text]

    def prompt_commands(self) -> list[str]:
        """Those of the source's Modelfile that shape a prompt. The GGUF file has no place for them."""
        commands = (command.partition(" ")[0] for command, _ in self._texts())
        return [command for command in dict.fromkeys(commands) if command in ("TEMPLATE", "SYSTEM", "MESSAGE")]

    def modelfile(self, file_name: str, end_tokens: Sequence[str]) -> str:
        """Ollama takes the chat template from the file."""
        names = {key: name for name, key in OLLAMA_NAMES.items()}
        lines = [f"FROM ./{file_name}"]
        lines += [f"{command} {_quoted(text)}" for command, text in self._texts() if TRIPLE_QUOTE not in text]
        given = self._of_source.parameters.items()
        numbers = {name: value for name, value in given if name.isidentifier() and isinstance(value, int | float)}
        numbers |= {names.get(key, key): value for key, value in self._numbers.items()}
        lines += [f"PARAMETER {name} {value}" for name, value in numbers.items()]
        stops = (stop for stop in dict.fromkeys([*end_tokens, *self._stops]) if stop and TRIPLE_QUOTE not in stop)
        return "\n".join([*lines, *(f"PARAMETER stop {_quoted(stop)}" for stop in stops), ""])

    def _texts(self) -> list[tuple[str, str]]:
        """The commands of the source's Modelfile that take one."""
        own = self._of_source
        texts = {name.upper(): getattr(own, name) for name in ("template", "renderer", "parser", "system", "license")}
        said = [(f"MESSAGE {turn['role']}", turn.get("content")) for turn in own.messages if turn.get("role") in ROLES]
        return [(command, str(text)) for command, text in (*texts.items(), *said) if text]


def _listed(stored: Mapping[str, Any], key: str, kind: type) -> list:
    values = stored.get(key)
    return [value for value in (values if isinstance(values, list) else [values]) if type(value) is kind]


def _quoted(text: str) -> str:
    """A Modelfile has no escapes."""
    quote = '"' if text.isprintable() and '"' not in text else TRIPLE_QUOTE
    return quote + text + quote
