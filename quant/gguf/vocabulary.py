"""A tokenizer and its chat templates as a file's metadata. A file only names the rule that splits text."""

import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Regex, pre_tokenizers

from nybble.errors import OptionError
from nybble.models.checkpoint.gguf.header import Header
from nybble.models.tokenization.end_tokens import TEXT_ENDS, TURN_ENDS
from nybble.models.tokenization.gguf.build import PHI_KEEPS_SPACE_AFTER, ROLES, SPACE, TEMPLATE_KEY, build_tokenizer
from nybble.models.tokenization.gguf.splitting import RULES, SplitRule
from nybble.models.tokenization.gguf.vocabulary import PREFIX, TokenType
from nybble.models.tokenization.tokenizer import Tokenizer

# No two rules split it alike.
PROBE = (
    "It's 2024: I'VE paid $12345.678 to camelCaseWord and HTTPServer/a/b,\n\n  didn't they?!/\r\n\tx = f(1)_y  \n"
    "    naïve cafe\u0301 नमस्ते Привет, 中文abc字 日本語のテキスト 한국어 \uff13\uff14 🙂... <a+b>   end"
)
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# Gemma 4 marks these as special. llama.cpp hides such tokens from its parser of tool calls and thoughts.
GEMMA4_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')
PHI3_NAME, PHI3_TOKENS = re.compile("(phi)-?3", re.IGNORECASE), {*PHI_KEEPS_SPACE_AFTER, "</s>"}
PADDING = "[PAD{}]"  # the token of a row that the tokenizer does not use
END_ROLES = ("eot", "eom")


def tokenizer_metadata(tokenizer: Tokenizer | None, architecture: str, config: dict[str, Any], name: str) -> dict:
    """`config` has the text model's vocab_size and bos_token_id. `name` is the model's, for errors."""
    if tokenizer is None:
        return {PREFIX + "model": "none"}
    inner = tokenizer.inner
    stored = json.loads(inner.backend_tokenizer.to_str()) if hasattr(inner, "backend_tokenizer") else {"model": {}}
    if stored["model"].get("type") != "BPE":
        raise _refusal(name, "is neither byte-level BPE nor SentencePiece's BPE, in a tokenizer.json")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in stored["model"]["merges"]]
    keys = _tokens(inner, stored["model"], config["vocab_size"], architecture)
    if not stored["model"].get("byte_fallback"):
        keys |= _byte_level(inner.backend_tokenizer, stored["model"], name) | {"merges": [*map(" ".join, merges)]}
    elif architecture == "gemma4":
        keys |= {"model": "gemma4", "merges": [*map(" ".join, merges)], **_space_prefix(inner, stored)}
    else:
        keys |= {"model": "llama", "scores": _scores(keys["tokens"], merges), **_space_prefix(inner, stored)}
    # Without one, llama.cpp takes a token of its own for the BOS.
    ids = {role: getattr(inner, f"{attribute}_id") for role, attribute in ROLES.items()}
    ids["bos"] = config.get("bos_token_id") if ids["bos"] is None else ids["bos"]
    keys |= {f"{role}_token_id": at for role, at in ids.items() if type(at) is int and 0 <= at < config["vocab_size"]}
    keys["add_bos_token"] = bool(tokenizer.start_ids())
    keys["add_eos_token"] = inner.encode("a")[-1:] == [inner.eos_token_id]
    metadata = {PREFIX + key: value for key, value in keys.items()} | _templates(inner.chat_template)
    rebuilt = build_tokenizer(Header(f"the GGUF file of {name}", metadata | {"general.architecture": architecture}, {}))
    if rebuilt.encode(PROBE) != inner.encode(PROBE):
        raise _refusal(name, "changes or merges text in a way that the file cannot record")
    return metadata


def end_metadata(vocabulary: dict[str, Any], end_ids: Collection[int]) -> tuple[dict[str, Any], list[str]]:
    """Also returns the end tokens that llama.cpp will miss: it has three keys for them, and knows some spellings."""
    tokens = vocabulary.get(PREFIX + "tokens")
    if not tokens or not end_ids:
        return {}, []
    eos = vocabulary.get(PREFIX + "eos_token_id", min(end_ids))
    unknown = sorted(at for at in end_ids if at != eos and tokens[at] not in (*TURN_ENDS, *TEXT_ENDS))
    keys = {"eos_token_id": eos, "eos_token_ids": sorted(end_ids)}
    keys |= {f"{role}_token_id": at for role, at in zip(END_ROLES, unknown, strict=False)}
    return {PREFIX + key: value for key, value in keys.items()}, [tokens[at] for at in unknown[len(END_ROLES) :]]


def general_name(name: str, tokenizer: Tokenizer | None) -> str:
    """By a model's name, llama.cpp decides whether its added tokens swallow the space after them, as Phi-3's do.

    It then fails unless the vocabulary has Phi-3's tokens.
    """
    added = tokenizer.inner.added_tokens_decoder.values() if tokenizer else []
    if any(token.rstrip for token in added) and {token.content for token in added} >= PHI3_TOKENS:
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 3", name)


def _tokens(inner: Any, model: dict[str, Any], vocab_size: int, architecture: str) -> dict[str, Any]:
    """One for each row of the embedding."""
    has_bytes = model.get("byte_fallback")
    known = {
        token_id: (token, TokenType.BYTE if has_bytes and BYTE_TOKEN.fullmatch(token) else TokenType.NORMAL)
        for token, token_id in model["vocab"].items()
        if token != PADDING.format(token_id)  # of a GGUF source
    }
    for token_id, added in inner.added_tokens_decoder.items():
        if added.special and not (architecture == "gemma4" and GEMMA4_SHOWN.fullmatch(added.content)):
            is_unknown = has_bytes and added.content == model.get("unk_token")
            known[token_id] = added.content, TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        else:  # llama.cpp looks for it in the text as it was given
            is_marked = has_bytes and architecture != "gemma4"
            known[token_id] = added.content.replace(SPACE, " ") if is_marked else added.content, TokenType.USER_DEFINED
    listed = [known.get(token_id) or (PADDING.format(token_id), TokenType.UNUSED) for token_id in range(vocab_size)]
    return {"tokens": [token for token, _ in listed], "token_type": [int(kind) for _, kind in listed]}


def _byte_level(backend: Any, model: dict[str, Any], name: str) -> dict[str, Any]:
    words = backend.pre_tokenizer and [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(PROBE)]
    is_nfc = bool(backend.normalizer) and backend.normalizer.normalize_str("e\u0301") == "é"
    ignores_merges = bool(model.get("ignore_merges"))
    alike = [rule_name for rule_name, rule in RULES.items() if _words(rule) == words]
    if not alike:
        raise _refusal(name, "splits text into words by a rule that is none of those which a file can name")
    pre = min(alike, key=lambda pre: (RULES[pre].ignores_merges != ignores_merges, RULES[pre].is_nfc != is_nfc))
    return {"model": "gpt2", "pre": pre, **({} if RULES[pre].is_nfc == is_nfc else {"normalizer.nfc": is_nfc})}


def _words(rule: SplitRule) -> list[str]:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    steps = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    return [word for word, _ in steps.pre_tokenize_str(PROBE)]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece joins first what makes the token with the best score."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _space_prefix(inner: Any, stored: dict[str, Any]) -> dict[str, Any]:
    adds_space = inner.tokenize("a")[0].startswith(SPACE)
    scheme = (stored["pre_tokenizer"] or {}).get("prepend_scheme")
    return {"add_space_prefix": adds_space, **({"metaspace.prepend_scheme": scheme} if adds_space and scheme else {})}


def _templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates} if templates else {}
    metadata: dict[str, Any] = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    metadata |= {f"{TEMPLATE_KEY}.{name}": template for name, template in named.items()}
    return metadata | ({f"{TEMPLATE_KEY}s": list(named)} if named else {})


def _refusal(name: str, how: str) -> OptionError:
    return OptionError(
        f"{name} cannot be written as GGUF: its tokenizer {how}, so llama.cpp would give it the wrong tokens. "
        "Give a folder as the output, for another format."
    )
