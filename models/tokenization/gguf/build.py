"""Builds the original tokenizer again, from a GGUF file's metadata."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.header import Header
from nybble.models.tokenization.gguf.encoders import ENCODER_MODELS, set_up_encoder_tokenizer
from nybble.models.tokenization.gguf.splitting import MAX_TOY_TOKENS, SplitRule, split_rule
from nybble.models.tokenization.gguf.vocabulary import PREFIX, TokenType, Vocabulary

SPACE = "\u2581"  # as SentencePiece writes it
MODELS = ("gpt2", "llama", "gemma4")
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # in a file that does not say
UNSUPPORTED = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "precompiled_charsmap")
PREPEND_SCHEMES = ("always", "first", "never")
PHI_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
TEMPLATE_KEY = "tokenizer.chat_template"
TURN_STARTS_AFTER_BOS = ("<start_of_turn>", "<|turn>", "<|start_header_id|>")  # Gemma, Llama 3
TURN_MARKS = (*TURN_STARTS_AFTER_BOS, "<|end_header_id|>", "<|im_start|>")
MAX_ADDED_CHARACTERS = 128  # keeping one out of users' text is quadratic in its length
Merges = list[tuple[str, str]]


def build_tokenizer(header: Header) -> Any:
    """As transformers' class, like a folder's."""
    from transformers import TokenizersBackend

    vocabulary, model = Vocabulary(header), header.get(PREFIX + "model", str)
    # transformers copies the tokenizer that it is given, which takes seconds. So it is given an empty one to fill.
    inner = TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()), clean_up_tokenization_spaces=False)
    if model in ENCODER_MODELS and header.get("general.architecture", str, "").endswith("bert"):
        set_up_encoder_tokenizer(inner, vocabulary, is_wordpiece=model == "bert")
        return inner
    backend, model = inner.backend_tokenizer, _model_name(header)
    defaults = SENTENCEPIECE_IDS if model == "llama" else {}
    stated = {role: vocabulary.named_id(role, defaults.get(role)) for role in ROLES}
    role_ids = {role: token_id for role, token_id in stated.items() if token_id is not None}
    if model == "gpt2":
        rule = split_rule(header, vocabulary.tokens)
        _set_up_byte_level(backend, vocabulary, rule)
        adds_bos = header.get(PREFIX + "add_bos_token", bool, rule.adds_bos)
    else:
        _set_up_sentencepiece(backend, vocabulary, role_ids.get("unknown"), is_gemma=model == "gemma4")
        # Gemma 4 cannot do without, and its first files say otherwise.
        adds_bos = header.get(PREFIX + "add_bos_token", bool, True) or model == "gemma4"
    backend.add_tokens(_added_tokens(backend, vocabulary, role_ids, is_byte_level=model == "gpt2"))
    for role, token_id in role_ids.items():
        setattr(inner, ROLES[role], backend.id_to_token(token_id))
    before = ["bos"] if adds_bos and inner.bos_token else []
    after = ["eos"] if header.get(PREFIX + "add_eos_token", bool) and inner.eos_token else []
    ends = [{"id": role, "ids": [role_ids[role]], "tokens": [getattr(inner, ROLES[role])]} for role in before + after]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=ends)
    if header.get("general.architecture", str) == "bert" and {"bos", "eos"} <= role_ids.keys():  # RoBERTa
        last, first = (inner.eos_token, role_ids["eos"]), (inner.bos_token, role_ids["bos"])
        backend.post_processor = processors.RobertaProcessing(last, first)
    inner.chat_template = _templates(header, inner.bos_token if before else None)
    return inner


def _model_name(header: Header) -> str:
    model = header.get(PREFIX + "model", str)
    advice = "Give the original model's folder or name with --tokenizer."
    if model not in MODELS:
        stated = "missing" if model is None else repr(model[:80])
        raise CheckpointError(
            f"{PREFIX}model in {header.origin} is {stated}, and nybble reads {', '.join(MODELS)}. {advice}"
        )
    for name in UNSUPPORTED:
        if header.metadata.get(PREFIX + name):
            raise CheckpointError(f"{header.origin} sets {PREFIX}{name}, which nybble cannot follow. {advice}")
    return "gemma4" if header.get(PREFIX + "pre", str) == "gemma4" else model  # Ollama calls it llama


def _set_up_byte_level(backend: Tokenizer, vocabulary: Vocabulary, rule: SplitRule) -> None:
    header, ids = vocabulary.header, vocabulary.ids_by_spelling(vocabulary.tokens)
    backend.model = _bpe(header, ids, _stored_merges(header, ids), ignore_merges=rule.ignores_merges)
    if header.get(PREFIX + "normalizer.nfc", bool, rule.is_nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _set_up_sentencepiece(backend: Tokenizer, vocabulary: Vocabulary, unknown_id: int | None, is_gemma: bool) -> None:
    header = vocabulary.header
    spellings = _with_marked_spaces(vocabulary.tokens)
    ids = vocabulary.ids_by_spelling(spellings)
    has_merges = is_gemma or header.metadata.get(PREFIX + "merges")
    merges = _stored_merges(header, ids) if has_merges else _merges_from_scores(vocabulary, ids)
    unknown = {} if unknown_id is None else {"unk_token": spellings[unknown_id]}
    backend.model = _bpe(header, ids, merges, byte_fallback=True, fuse_unk=True, **unknown)
    backend.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_gemma = is_gemma or header.get("general.architecture", str, "").startswith("gemma")
    if header.get(PREFIX + "add_space_prefix", bool, not is_gemma):
        backend.pre_tokenizer = _space_prefix(header)
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)


def _with_marked_spaces(tokens: list[str]) -> list[str]:
    """Converters write plain spaces in added tokens. A vocabulary may also have both spellings."""
    stored = set(tokens)
    return [token if (marked := token.replace(" ", SPACE)) in stored else marked for token in tokens]


def _space_prefix(header: Header) -> pre_tokenizers.PreTokenizer:
    key = PREFIX + "metaspace.prepend_scheme"
    if scheme := header.get(key, str):
        if scheme not in PREPEND_SCHEMES:
            raise header.invalid(key, f"must be one of {', '.join(PREPEND_SCHEMES)}")
        return pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    # A text gets a space even before a space, as in SentencePiece: no plain one is left for the first step to find.
    # After a control token there is one space, whether the template writes it (Mistral) or not (Llama 2).
    at_start = pre_tokenizers.Metaspace(" ", "first", split=False)
    return pre_tokenizers.Sequence([at_start, pre_tokenizers.Metaspace(SPACE, "always", split=False)])


def _stored_merges(header: Header, ids: dict[str, int]) -> Merges:
    stored = header.get_list(PREFIX + "merges", str)
    # The gguf package leaves out an empty list.
    if stored is None and any(len(token) == 2 and set(token) <= ids.keys() for token in ids):
        raise header.invalid(PREFIX + "merges", "is missing")
    merges = []
    for merge in stored or ():
        left, _, right = merge.partition(" ")
        if left + right in ids:
            merges.append((left, right))
        elif len(ids) > MAX_TOY_TOKENS:  # a toy may have one only because llama.cpp needs the key
            raise header.invalid(PREFIX + "merges", f"has {merge[:80]!r}, which makes no token")
    return merges


def _merges_from_scores(vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    """SentencePiece joins the two neighbours that make the token with the best score, and the leftmost of equals."""
    scores, types = vocabulary.per_token("scores", float), vocabulary.types
    pieces = [piece for piece, token_id in ids.items() if types[token_id] == TokenType.NORMAL]
    if scores is None or len({scores[ids[piece]] for piece in pieces}) == 1:
        # Converted from tokenizer.json, with no scores. The ids are in their order, but for the runs of spaces.
        pieces.sort(key=lambda piece: (0, 0) if piece.strip(SPACE) else (1, -len(piece)))
    else:
        pieces.sort(key=len, reverse=True)  # so that the leftmost of a run of spaces grows first
        pieces.sort(key=lambda piece: -scores[ids[piece]])
    known = set(ids)  # quicker than the dictionary, for a million look-ups
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[cut:] in known and piece[:cut] in known
    ]


def _bpe(header: Header, ids: dict[str, int], merges: Merges, **options: Any) -> models.BPE:
    try:
        return models.BPE(ids, merges, **options)
    except Exception as error:  # the library has no class of its own
        raise header.invalid(PREFIX + "merges", f"does not fit the tokens: {str(error)[:200]!r}") from None


def _added_tokens(
    backend: Tokenizer, vocabulary: Vocabulary, role_ids: dict[str, int], is_byte_level: bool
) -> list[AddedToken]:
    """Those that are matched whole, before the text is split."""
    whole_types = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    kinds = {token_id: kind for token_id, kind in enumerate(vocabulary.types) if kind in whole_types}
    marks = [*vocabulary.end_ids, *(role_ids[role] for role in ("bos", "eos") if role in role_ids)]
    model, added = backend.model, []
    marks += [token_id for token_id in map(model.token_to_id, TURN_MARKS) if token_id is not None]
    kinds |= dict.fromkeys(marks, TokenType.CONTROL)  # old files and some exporters have these as plain tokens
    is_phi = vocabulary.header.get("general.architecture", str) == "phi3" and "<|assistant|>" in vocabulary.tokens
    for token_id, kind in sorted(kinds.items()):
        if spelling := model.id_to_token(token_id):
            if len(spelling) > MAX_ADDED_CHARACTERS:
                how = f"has an added token of more than {MAX_ADDED_CHARACTERS} characters, with the id {token_id}"
                raise vocabulary.header.invalid(PREFIX + "tokens", how)
            is_special = kind != TokenType.USER_DEFINED
            has_spaces = SPACE in spelling and not (is_special or is_byte_level)
            takes_space = is_phi and spelling not in PHI_KEEPS_SPACE_AFTER  # the file does not record it
            added.append(AddedToken(spelling, special=is_special, normalized=has_spaces, rstrip=takes_space))
    return added


def _templates(header: Header, bos: str | None) -> str | dict[str, str] | None:
    templates = {}
    for key in header.metadata:
        if key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + "."):
            template = header.get(key, str, "")
            if "{" in template:  # or it only names one that is built into llama.cpp
                templates[key[len(TEMPLATE_KEY) + 1 :] or "default"] = _with_bos(template, bos)
    if "default" not in templates:
        return None
    return templates if len(templates) > 1 else templates["default"]


def _with_bos(template: str, bos: str | None) -> str:
    """Some exporters take the BOS out of a template, since llama.cpp adds one."""
    if not bos or "bos_token" in template or bos in template:
        return template
    return "{{ bos_token }}" + template if any(start in template for start in TURN_STARTS_AFTER_BOS) else template
