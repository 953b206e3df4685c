"""Turns vLLM's arguments into nybble's options, by the table. Flags, YAML keys and keywords all come through here."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nybble.app.vllm_options import table
from nybble.engine.options import flag, parse_count, parse_object
from nybble.errors import OptionError

# Each name's reason for a refusal, and the values that are accepted.
LIMITS = {
    name: (reason, values.split("|") if values else [])
    for reason, entries in table.LIMITS.items()
    for name, _, values in (entry.partition("=") for entry in entries.split())
}
TUNING = {*table.TUNING_SWITCHES.split(), *table.TUNING_VALUES.split(), *table.TUNING_LISTS.split()}
NAMES = {*table.RENAMED, *LIMITS, *TUNING}
OBJECTS = {name.partition(".")[0] for name in NAMES if "." in name}  # each of their keys is judged alone
ARGUMENTS = {name.partition(".")[0] for name in NAMES}
SWITCHES = {*table.TUNING_SWITCHES.split(), *(name for name, (_, values) in LIMITS.items() if values in ([], ["true"]))}
PARSERS = ("tool_call_parser", "reasoning_parser")
# The older --task, as the option that took its place.
TASKS = {
    "generate": ("runner", "generate"),
    "score": ("runner", "pooling"),
    "classify": ("convert", "classify"),
    **dict.fromkeys(("embed", "embedding"), ("convert", "embed")),
}

DONE_ANYWAY = "Accepted, as nybble does this anyway"
NO_EFFECT = "Accepted with no effect, as only vLLM needs them"
CHECKED = "Accepted, and compared with the chat template"


@dataclass
class Translation:
    options: dict[str, Any] = field(default_factory=dict)
    notes: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # arguments, by heading

    def describe(self) -> str:
        return " ".join(f"{heading}: {', '.join(arguments)}." for heading, arguments in self.notes.items())


def translate(given: Mapping[str, Any], own: Collection[str]) -> Translation:
    """`own` are the caller's options. They stay as they are, and so does a name that is like none of vLLM's."""
    arguments = dict(_flattened(given, own))
    translation, refused = Translation(), defaultdict[str, list[str]](list)
    for name, value in arguments.items():
        if name in own:
            _set(translation.options, name, value, name)
        elif table.RENAMED.get(name) in own:
            _set(translation.options, table.RENAMED[name], _as_own(name, value), name)
        elif name in LIMITS:
            reason, accepted = LIMITS[name]
            is_met = _as_text(value) in accepted if accepted else not value
            # Only a value that the table judges is shown: another might be a token.
            shown = _shown(name, value if accepted or not value else True)
            (translation.notes[DONE_ANYWAY] if is_met else refused[reason]).append(shown)
        elif name in TUNING or name.partition(".")[0] in TUNING:
            translation.notes[NO_EFFECT].append(_shown(name, value is not False))
        else:
            _refuse_misspelling(name, own)
            translation.options[name] = value
    if refused:  # all at once, so that one edit is enough
        raise OptionError("\n".join(f"Cannot use {', '.join(shown)}: {reason}." for reason, shown in refused.items()))
    _add_implied(arguments, translation)
    return translation


def _flattened(given: Mapping[str, Any], own: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Without what is unset, and with a name of its own for each key of the OBJECTS."""
    for name, value in given.items():
        if value is None or (value == "None" and name in ARGUMENTS):
            continue
        if name.startswith("no_") and name.removeprefix("no_") in SWITCHES and name not in own:
            yield name.removeprefix("no_"), not value
        elif name in OBJECTS and name not in own:
            members = parse_object(value, flag(name))
            yield from ((f"{name}.{key}", item) for key, item in members.items() if item is not None)
        else:
            yield name, value


def _as_own(name: str, value: Any) -> Any:
    match name:
        case "device":
            return "triton" if value == "cuda" else value
        case "speculative_config.model" | "spec_model" if value == "[ngram]":
            return "ngram"
        case "kv_cache_memory_bytes" if isinstance(value, str):
            return parse_count(value, flag(name))  # its 8G is 8 GiB
        case "rope_scaling":
            return {name: parse_object(value, flag(name))}
        case "rope_theta":
            try:
                return {name: float(value)}
            except (ValueError, TypeError):
                raise OptionError(f"--rope-theta must be a number, not {value!r}.") from None
    return value


def _set(options: dict[str, Any], option: str, value: Any, origin: str) -> None:
    if option == "hf_overrides" and option in options:
        value = parse_object(options[option], flag(option)) | parse_object(value, flag(origin))
    elif option in options and str(options[option]) != str(value):
        raise OptionError(f"{flag(option)} is given twice, under two names: {options[option]} and {value}. Keep one.")
    options[option] = value


def _add_implied(arguments: Mapping[str, Any], translation: Translation) -> None:
    """What one argument means for another."""
    options, notes = translation.options, translation.notes
    for name in filter(arguments.get, ("speculative_config.method", "spec_method")):
        meant = table.DRAFT_METHODS[_as_text(arguments[name])]
        # vLLM also calls Gemma 4's assistant mtp.
        if meant == "ngram" or (meant and options.get("speculative_model", "none") == "none"):
            _set(options, "speculative_model", meant, name)
        elif "speculative_model" not in options:
            raise OptionError(f"{_shown(name, arguments[name])} needs a model. Name one, or use the method ngram.")
        notes[DONE_ANYWAY].remove(_shown(name, arguments[name]))
    if implied := TASKS.get(_as_text(arguments.get("task"))):
        _set(options, *implied, "task")
        notes[DONE_ANYWAY].remove(_shown("task", arguments["task"]))
    if arguments.get("load_format") == "bitsandbytes":
        options.setdefault("quantization", "bitsandbytes")
    if not notes[DONE_ANYWAY]:
        del notes[DONE_ANYWAY]
    # In vLLM, each of these overrides those after it. Our own spellings exclude each other.
    sizes = ["num_blocks"] if "num_gpu_blocks_override" in arguments else []
    sizes += ["kv_cache_memory"] if "kv_cache_memory_bytes" in arguments else []
    sizes += ["gpu_memory_utilization"] if "gpu_memory_utilization" in options else []
    for name in sizes[1:]:
        del options[name]
        notes["Overridden by the size of the KV cache, as in vLLM"].append(flag(name))
    for name in filter(options.get, PARSERS):
        notes[CHECKED].append(_shown(name, options[name]))


def _refuse_misspelling(name: str, own: Collection[str]) -> None:
    parent, _, key = name.partition(".")
    if key:
        keys = sorted(known.partition(".")[2] for known in NAMES if known.startswith(f"{parent}."))
        guess = difflib.get_close_matches(key, keys, 1)
        hint = f"Did you mean {guess[0]}?" if guess else "Leave it out."
        raise OptionError(f"nybble knows no key {key!r} in {flag(parent)}. {hint}")
    guess = difflib.get_close_matches(name, [*own, *ARGUMENTS], 1)
    if guess and guess[0] not in (*own, name):
        raise OptionError(f"There is no option {name}. Did you mean {guess[0]}?")


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        value = str(value).replace("'", '"')
    return str(value).strip().lower().removesuffix(".0")


def _shown(name: str, value: Any) -> str:
    """As a flag."""
    parent, dot, key = name.partition(".")
    if isinstance(value, bool) and not (dot and not value):
        return flag(parent if value else f"no_{parent}") + dot + key
    return f"{flag(parent)}{dot}{key} {value}"
