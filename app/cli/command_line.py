"""Reads a command line as vLLM's parser would, and writes it again in the few forms that Click knows."""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from nybble.app.cli.llama_cpp_flags import ADVICE_BY_FLAG
from nybble.app.vllm_options import table
from nybble.app.vllm_options.translation import ARGUMENTS, SWITCHES, Translation, translate
from nybble.engine.options import JSON_OPTIONS, flag, parse_object

Context = Any  # Click's, which typer keeps private
TRUTH = {"true": True, "false": False}
# --flag A B C
WORD_LISTS = ("served_model_name", "api_key", "lora_modules", "allowed_media_domains", *table.TUNING_LISTS.split())


def key_of(name: str) -> str:
    return name.removeprefix("--").replace("-", "_").lower()


class CommandLine:
    def __init__(self, ctx: Context, args: Iterable[str]) -> None:
        self._ctx, self._words = ctx, deque(args)
        options = [parameter for parameter in ctx.command.get_params(ctx) if parameter.param_type_name == "option"]
        self._own = {key_of(name): option for option in options for name in option.opts}
        self._opposites = {key_of(name): key_of(option.opts[0]) for option in options for name in option.secondary_opts}
        self.given: dict[str, Any] = {}  # by key, in the user's spelling
        self._positional: list[str] = []
        self._last_extended: str | None = None  # the list that last took a word beyond its first
        self._end: list[str] = []  # passed on as typed
        while self._words:
            self._read(self._words.popleft())

    def translated(self, is_model_in_file: bool) -> tuple[list[str], Translation]:
        """The arguments for Click."""
        self._find_model(is_model_in_file)
        translation = translate(self.given, self._own)
        flags = [word for name, value in translation.options.items() for word in self._written(name, value)]
        return [*self._positional, *flags, *self._end], translation

    def _read(self, word: str) -> None:
        if word == "--":
            self._end += [word, *self._words]
            self._words.clear()
        elif word.startswith("-") and word != "-":
            self._read_flag(re.sub(r"^-O(\w)", r"-O=\1", word))
        else:
            self._positional.append(word)

    def _read_flag(self, word: str) -> None:
        spelled, has_value, value = word.partition("=")
        spelled, _, path = spelled.partition(".")
        name, is_on = self._name_of(spelled)
        own = self._own.get(name)
        if not path and (own.is_flag if own else name in SWITCHES):
            if not has_value:  # older versions took `--flag False`
                value = self._words.popleft() if self._words and self._words[0].lower() in TRUTH else "true"
            if value.lower() not in TRUTH and (own or name in table.TUNING_SWITCHES.split()):
                self._ctx.fail(f"{spelled} is a switch, and takes no value.")
            self.given[name] = TRUTH.get(value.lower(), True) == is_on
        elif has_value:
            self._store(name, path, value)
        elif own and not path and not self._words:
            self._end.append(flag(name))  # Click knows whether it may stand alone
        elif not self._words or (not own and self._words[0].startswith("--")):
            self._ctx.fail(f"{spelled} needs a value.")
        else:
            self._store(name, path, self._words.popleft())

    def _store(self, name: str, path: str, value: str) -> None:
        own = self._own.get(name)
        if path:
            self._store_member(name, path, value)
        elif own.multiple if own else name in WORD_LISTS:
            self.given.setdefault(name, []).append(value)
            while name in WORD_LISTS and self._words and not self._words[0].startswith("-"):
                self.given[name].append(self._words.popleft())
                self._last_extended = name
        elif isinstance(self.given.get(name), dict):
            self.given[name] |= parse_object(value, flag(name))
        else:
            self.given[name] = value

    def _store_member(self, name: str, path: str, text: str) -> None:
        """`--name.a.b 1` is the JSON {"a": {"b": 1}}, and `--name.a+ x,y` is {"a": ["x", "y"]}."""
        if name in ("model", *WORD_LISTS) or (name in self._own and name not in JSON_OPTIONS):
            self._ctx.fail(f"{flag(name)} has no keys, such as .{path}.")
        value: Any = text
        with suppress(ValueError):
            value = text.split(",") if path.endswith("+") else json.loads(text)
        members = self.given[name] = parse_object(self.given.get(name, {}), flag(name))
        *parents, last = path.removesuffix("+").split(".")
        for key in parents:
            members[key] = parse_object(members.get(key, {}), f"{flag(name)}.{key}")
            members = members[key]
        members[last] = value

    def _name_of(self, spelled: str) -> tuple[str, bool]:
        """The option's key, and False if this spelling turns it off."""
        name = key_of(spelled) if spelled.startswith("--") else table.SHORT_FORMS.get(spelled, spelled)
        known = {*self._own, *ARGUMENTS, "model"}
        if name in known:
            return name, True
        if name in self._opposites:
            return self._opposites[name], False
        if name.startswith("no_") and name.removeprefix("no_") in SWITCHES:
            return name.removeprefix("no_"), False
        if advice := ADVICE_BY_FLAG.get(spelled.replace("_", "-")):
            self._ctx.fail(f"No such option: {spelled}. It is llama.cpp's or Ollama's. {advice}.")
        longer = [other for other in known if other.startswith(f"{name}_")]
        if len(longer) == 1:  # argparse takes abbreviations, and model cards have --tensor-parallel 2
            return longer[0], True
        guess = difflib.get_close_matches(name, [*known, *self._opposites], 1)
        raise self._ctx.fail(f"No such option: {spelled}." + (f" Did you mean {flag(guess[0])}?" if guess else ""))

    def _find_model(self, is_model_in_file: bool) -> None:
        if "model" in self.given:
            self._positional.insert(0, self.given.pop("model"))
        if self._last_extended and not (self._positional or self._end or is_model_in_file):  # --api-key KEY MODEL
            words = self.given[self._last_extended]
            if self._last_extended != "lora_modules" or not set(words[-1]) & set("={"):
                self._positional.append(words.pop())

    def _written(self, name: str, value: Any) -> Iterator[str]:
        if name not in self._own:
            self._ctx.fail(f"No such option: {flag(name)}. It is for `nybble serve`.")
        option = self._own[name]
        if option.is_flag:
            yield from (option.opts if value else option.secondary_opts)[:1]
            return
        for item in value if option.multiple else [value]:
            yield from (option.opts[0], json.dumps(item) if isinstance(item, dict) else str(item))
