"""generation_config.json: where a model ends a text, how to sample from it, and the tokens that it bars or biases."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.gguf.header import Header
from nybble.models.checkpoint.source import Source
from nybble.models.tokenization.end_tokens import TEMPLATE_TURN_ENDS
from nybble.models.tokenization.gguf.vocabulary import Vocabulary, has_vocabulary
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.user_folders import expand_user

Suffix = tuple[int, ...]  # the last tokens so far
FILE_NAME = "generation_config.json"
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
LLAMA_CPP_SAMPLING_KEYS = ("presence_penalty", "frequency_penalty", "repeat_last_n", "seed")
LENGTH_KEYS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# They change an answer in transformers, unless they have this value. The first only change how it samples.
UNSUPPORTED_SAMPLING: dict[str, object] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 1}
UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "diversity_penalty", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids")),
}
GGUF_SAMPLING_PREFIX = "general.sampling."
GGUF_SAMPLING: dict[str, tuple[str, type]] = {  # as generation_config.json would have each
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
}
GGUF_UNSUPPORTED: dict[str, object] = {
    GGUF_SAMPLING_PREFIX + name: neutral
    for name, neutral in {"mirostat": 0, "xtc_probability": 0, "sequence": ""}.items()
}
OLLAMA_NAMES = {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens"}
OLLAMA_PENALTY_WINDOW = 64


@dataclass(frozen=True)
class TokenRules:
    """The keys that bar or bias tokens. They hold for every request, as in transformers."""

    barred_after: dict[Suffix, list[int]]
    biases_after: dict[Suffix, dict[int, float]]
    barred_at_first: list[int]
    no_repeat_ngram_size: int
    min_length: int  # of prompt and answer together
    max_suffix_length: int

    def barred(self, token_ids: "array[int]", num_prompt_tokens: int, end_token_ids: Collection[int]) -> set[int]:
        barred = {token for suffix in self._suffixes(token_ids) for token in self.barred_after.get(suffix, ())}
        if len(token_ids) == num_prompt_tokens:
            barred.update(self.barred_at_first)
        if len(token_ids) < self.min_length:
            barred.update(end_token_ids)
        if 0 < self.no_repeat_ngram_size <= len(token_ids):
            barred.update(_followers(token_ids, self.no_repeat_ngram_size - 1))
        return barred

    def biases(self, token_ids: "array[int]") -> Counter[int]:
        total = Counter[int]()
        for suffix in self._suffixes(token_ids):
            total.update(self.biases_after.get(suffix, {}))
        return total

    def _suffixes(self, token_ids: "array[int]") -> Iterator[Suffix]:
        end = len(token_ids)
        return (tuple(token_ids[end - size :]) for size in range(min(self.max_suffix_length, end) + 1))


def _followers(token_ids: "array[int]", size: int) -> Iterator[int]:
    """What came after each earlier place that ended in the same `size` tokens as now."""
    if not size:
        yield from token_ids
        return
    text, suffix = token_ids[:-1].tobytes(), token_ids[-size:].tobytes()
    width = token_ids.itemsize
    start = text.find(suffix)
    while start >= 0:
        if start % width == 0:
            yield token_ids[start // width + size]
        start = text.find(suffix, start + 1)


def read_token_rules(
    stored: dict[str, Any], vocab_size: int, end_token_ids: Collection[int], where: str
) -> TokenRules | None:
    def invalid(key: str, wanted: str) -> CheckpointError:
        return CheckpointError(f"In {where}, {key} must be {wanted}, and has {stored[key]!r:.200}. Correct it.")

    def listed(key: str) -> list[Any]:
        if not isinstance(stored.get(key) or [], list):
            raise invalid(key, "a list")
        return stored.get(key) or []

    def tokens(key: str, value: Any) -> list[int]:
        if not isinstance(value, list) or not all(type(token) is int and token >= 0 for token in value):
            raise invalid(key, "made of lists of token ids")
        return value

    def words(key: str, value: Any) -> tuple[Suffix, int]:
        if not tokens(key, value) or max(value) >= vocab_size:
            raise invalid(key, f"made of lists of token ids below {vocab_size}")
        return tuple(value[:-1]), value[-1]

    def count(key: str) -> int:
        if type(stored.get(key) or 0) is not int or (stored.get(key) or 0) < 0:
            raise invalid(key, "a whole number")
        return stored.get(key) or 0

    # A multimodal model may suppress tokens that its text model does not have.
    always, at_first = (
        [token for token in tokens(key, listed(key)) if token < vocab_size]
        for key in ("suppress_tokens", "begin_suppress_tokens")
    )
    barred_after: dict[Suffix, list[int]] = {(): always} if always else {}
    for suffix, token in (words("bad_words_ids", word) for word in listed("bad_words_ids")):
        if suffix or token not in end_token_ids:  # transformers lets a model end
            barred_after.setdefault(suffix, []).append(token)
    biases_after: dict[Suffix, dict[int, float]] = {}
    for pair in listed("sequence_bias"):
        if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], int | float)):
            raise invalid("sequence_bias", "pairs of token ids and a number")
        suffix, token = words("sequence_bias", pair[0])
        biases_after.setdefault(suffix, {})[token] = pair[1]
    min_length = 0 if stored.get("min_new_tokens") else count("min_length")
    ngram_size = count("no_repeat_ngram_size")
    if not (barred_after or biases_after or at_first or ngram_size or min_length):
        return None
    max_suffix_length = max(map(len, barred_after | biases_after), default=0)
    return TokenRules(barred_after, biases_after, at_first, ngram_size, min_length, max_suffix_length)


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: frozenset[int]
    sampling: dict[str, Any]  # fields of SamplingParams, as is the next
    lengths: dict[str, Any]
    rules: TokenRules | None
    origin: str  # as an error names it


def turn_end_ids(tokenizer: Tokenizer | None) -> list[int]:
    """The ends of a turn that the chat template uses. Converted checkpoints often list only the end of a text."""
    if tokenizer is None:
        return []
    added, template = tokenizer.inner.get_added_vocab(), tokenizer.chat_template_text
    return [added[token] for token in TEMPLATE_TURN_ENDS if token in added and token in template]


def read_generation_config(
    source: Source, config: dict[str, Any], other_end_ids: Iterable[int | None], choice: str = "auto"
) -> GenerationConfig:
    """`choice` is the option --generation-config. The model's own end tokens hold whatever it is."""
    own: dict[str, Any] | None
    if source.gguf_name:
        own, origin = gguf_generation_settings(source), source.gguf.origin
    else:
        own = source.read_json(FILE_NAME)
        origin = f"{FILE_NAME if own is not None else 'config.json'} of {source.name}"
    stored = chosen_settings(choice, config if own is None else own)  # as in transformers
    where = origin if choice == "auto" else choice
    # These places often disagree, and a model that is not stopped talks on as the user.
    end_ids: list[Any] = [*other_end_ids]
    for listed in (settings.get("eos_token_id") for settings in (stored, own or {}, config)):
        end_ids += listed if isinstance(listed, list) else [listed]
    if not all(token_id is None or isinstance(token_id, int) for token_id in end_ids):
        raise CheckpointError(f"eos_token_id of {source.name} must be token ids, and has {end_ids}. Correct it.")
    known = frozenset(token_id for token_id in end_ids if token_id is not None and 0 <= token_id < config["vocab_size"])

    do_sample = stored.get("do_sample")
    if do_sample not in (None, True, False):
        raise CheckpointError(f"In {where}, do_sample must be true or false, not {do_sample!r}.")
    for key, neutral in (UNSUPPORTED | GGUF_UNSUPPORTED | (UNSUPPORTED_SAMPLING if do_sample else {})).items():
        if stored.get(key) not in (None, neutral):
            raise CheckpointError(
                f"{where} sets {key} to {stored[key]!r}, which changes answers and which nybble cannot follow. "
                "Remove it there, or give --generation-config vllm to serve without the file's settings."
            )
    keys = SAMPLING_KEYS + (LLAMA_CPP_SAMPLING_KEYS if source.gguf_name else ())
    sampling = {key: stored[key] for key in keys if stored.get(key) is not None}
    if do_sample is not None and not do_sample:
        sampling["temperature"] = 0.0
    lengths = {field: stored[key] for key, field in LENGTH_KEYS.items() if stored.get(key)}
    rules = read_token_rules(stored, config["vocab_size"], known, where)
    return GenerationConfig(known, sampling, lengths, rules, where)


def gguf_generation_settings(source: Source) -> dict[str, Any]:
    """A GGUF file's metadata and its Modelfile's parameters, as generation_config.json would have them."""
    settings = _gguf_settings(source.gguf)
    return _with_parameters(settings, source.modelfile.parameters, source.gguf) if source.modelfile else settings


def _gguf_settings(header: Header) -> dict[str, Any]:
    settings = {key: header.metadata.get(key) for key in GGUF_UNSUPPORTED}
    for name, (key, kind) in GGUF_SAMPLING.items():
        value: Any = header.get(GGUF_SAMPLING_PREFIX + name, kind)
        settings[key] = float(f"{value:.6g}") if isinstance(value, float) else value  # float32 has no 0.6
    settings["suppress_tokens"] = header.get_list("tokenizer.ggml.suppress_tokens", int)
    settings["eos_token_id"] = sorted(Vocabulary(header).end_ids) if has_vocabulary(header) else []
    return settings


def _with_parameters(settings: dict[str, Any], parameters: dict[str, Any], header: Header) -> dict[str, Any]:
    """A Modelfile's. Its others, such as num_ctx and num_gpu, size Ollama's own runner."""
    given = {OLLAMA_NAMES.get(name, name): value for name, value in parameters.items() if value is not None}
    if any(key.endswith("_penalty") for key in given):
        given.setdefault("repeat_last_n", OLLAMA_PENALTY_WINDOW)
    if isinstance(given.get("max_new_tokens"), int) and given["max_new_tokens"] < 0:  # no limit
        del given["max_new_tokens"]
    known = (*SAMPLING_KEYS, *LLAMA_CPP_SAMPLING_KEYS, "max_new_tokens", "typical_p")
    # The text of an answer has no control tokens, so a stop that starts with one ends the answer by that token's id.
    control_ids = Vocabulary(header).control_ids() if has_vocabulary(header) else {}
    stops = [stop for stop in given.get("stop", []) if stop]
    starts = tuple(token for token in control_ids if token and any(stop.startswith(token) for stop in stops))
    ends = {
        "eos_token_id": settings["eos_token_id"] + [control_ids[token] for token in starts],
        "stop_strings": [stop for stop in stops if not stop.startswith(starts)],
    }
    return settings | {key: given[key] for key in known if key in given} | ends | {"do_sample": True}


def chosen_settings(choice: str, own: dict[str, Any]) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return own if choice == "auto" else {}
    stored = Source(str(expand_user(choice))).read_json(FILE_NAME)
    if stored is None:
        raise OptionError(
            f"--generation-config must be auto, vllm, or a folder that has a {FILE_NAME}, not {choice!r}."
        )
    return stored
