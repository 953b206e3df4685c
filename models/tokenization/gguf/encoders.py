"""The tokenizers of encoders' GGUF files: BERT's WordPiece and XLM-RoBERTa's Unigram."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nybble.models.tokenization.gguf.vocabulary import PREFIX, TokenType, Vocabulary

ENCODER_MODELS = ("bert", "t5")
SPACE = "\u2581"
# Each role's keys, one of them misspelt in every file, and the token that has it where a file does not say.
WORDPIECE_ROLES = {
    "cls": (("cls", "bos"), "[CLS]"),
    "sep": (("seperator", "separator", "eos"), "[SEP]"),
    "unk": (("unknown",), "[UNK]"),
}
UNIGRAM_ROLES = {"cls": (("bos",), "<s>"), "sep": (("eos",), "</s>"), "unk": (("unknown",), "<unk>")}


def set_up_encoder_tokenizer(inner: Any, vocabulary: Vocabulary, is_wordpiece: bool) -> None:
    """Fills an empty tokenizer of transformers'."""
    backend = inner.backend_tokenizer
    roles = WORDPIECE_ROLES if is_wordpiece else UNIGRAM_ROLES
    ids = {role: _role_id(vocabulary, *role_keys) for role, role_keys in roles.items()}
    if is_wordpiece:
        _set_up_wordpiece(backend, vocabulary, ids)
        inner.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        _set_up_unigram(backend, vocabulary, ids["unk"])
    control_ids = {token_id for token_id, kind in enumerate(vocabulary.types) if kind == TokenType.CONTROL}
    spellings = filter(None, map(backend.id_to_token, sorted(control_ids | {*ids.values()})))
    backend.add_tokens([AddedToken(spelling, special=True, normalized=False) for spelling in spellings])
    first, last = ((backend.id_to_token(ids[role]), ids[role]) for role in ("cls", "sep"))
    if is_wordpiece:
        backend.post_processor = processors.BertProcessing(last, first)
    else:
        backend.post_processor = processors.RobertaProcessing(last, first)


def _role_id(vocabulary: Vocabulary, keys: tuple[str, ...], usual: str) -> int:
    if usual in vocabulary.tokens:
        return vocabulary.tokens.index(usual)
    if stated := vocabulary.named_ids(*keys):
        return stated[0]
    raise vocabulary.header.invalid(f"{PREFIX}{keys[0]}_token_id", "is missing")


def _set_up_wordpiece(backend: Tokenizer, vocabulary: Vocabulary, role_ids: dict[str, int]) -> None:
    """The converter marks the pieces that start a word, where WordPiece marks those that go on with one."""

    def spelling_of(token: str, kind: int) -> str:
        is_special = kind == TokenType.CONTROL or (token.startswith("[") and token.endswith("]") and len(token) > 2)
        return token[1:] if token.startswith(SPACE) else token if is_special else f"##{token}"

    header, spellings = vocabulary.header, [*map(spelling_of, vocabulary.tokens, vocabulary.types)]
    backend.model = models.WordPiece(vocabulary.ids_by_spelling(spellings), unk_token=spellings[role_ids["unk"]])
    # Older files do not say. A vocabulary that was made from lowercased text has no capitals.
    lowercases = header.get(PREFIX + "normalizer.lowercase", bool, "A" not in spellings)
    strips_accents = header.get(PREFIX + "normalizer.strip_accents", bool, lowercases)
    backend.normalizer = normalizers.BertNormalizer(strip_accents=strips_accents, lowercase=lowercases)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _set_up_unigram(backend: Tokenizer, vocabulary: Vocabulary, unknown_id: int) -> None:
    header, scores = vocabulary.header, vocabulary.per_token("scores", float)
    if scores is None:
        raise header.invalid(PREFIX + "scores", "is missing")
    backend.model = models.Unigram(list(zip(vocabulary.tokens, scores, strict=True)), unknown_id)
    steps: list[normalizers.Normalizer] = []
    if table := header.get_list(PREFIX + "precompiled_charsmap", int):
        try:
            steps.append(normalizers.Precompiled(bytes(byte % 256 for byte in table)))
        except Exception:  # the library has no class of its own
            raise header.invalid(PREFIX + "precompiled_charsmap", "is damaged") from None
    if header.get(PREFIX + "remove_extra_whitespaces", bool, True):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if header.get(PREFIX + "add_space_prefix", bool, True) else "never"
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(SPACE, scheme), decoders.Metaspace(SPACE, scheme)
