"""How byte-level BPE splits text into words. A file only names its rule, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass, replace

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.header import Header

CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*")
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
SIGNS, SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]  # each splits what the one before it left
    is_nfc: bool = False
    ignores_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # in a file that does not say


def _either(*patterns: str) -> tuple[str]:
    return ("|".join(patterns),)


CL100K = SplitRule(_either(CONTRACTION, LEAD + r"\p{L}+", THREE_DIGITS, SIGNS, SPACES))
QWEN2 = SplitRule(_either(CONTRACTION, LEAD + r"\p{L}+", DIGIT, SIGNS, SPACES), is_nfc=True)
QWEN3_5 = SplitRule(
    _either(CONTRACTION, LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES), is_nfc=True
)
O200K = SplitRule(
    _either(*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), THREE_DIGITS, SIGNS_AND_SLASHES, SPACES),
    ignores_merges=True,
)
TEKKEN = SplitRule(_either(*CASED_WORDS, DIGIT, SIGNS_AND_SLASHES, SPACES), ignores_merges=True, adds_bos=True)
DEEPSEEK_CODER = SplitRule(
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT), adds_bos=True
)
DEEPSEEK_V3 = SplitRule(
    (
        THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        *_either(
            r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", SPACES
        ),
    )
)
# As O200K, but runs of Chinese characters are words of their own.
NOT_HAN = [word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in CASED_WORDS]
KIMI_K2 = SplitRule(
    _either(r"\p{Han}+", *(f"{word}{CONTRACTION}?" for word in NOT_HAN), THREE_DIGITS, SIGNS, SPACES),
    ignores_merges=True,
)
LLAMA3 = replace(CL100K, ignores_merges=True, adds_bos=True)
RULES = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"), LLAMA3),
    **dict.fromkeys(("smaug-bpe", "glm4"), replace(CL100K, ignores_merges=True)),  # the first is SmolLM3's
    "dbrx": CL100K,  # Phi-4 and Granite 4
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez", "kormo"), QWEN2),
    "qwen35": QWEN3_5,
    **dict.fromkeys(("gpt-4o", "llama4"), O200K),
    **dict.fromkeys(("tekken", "pixtral"), TEKKEN),
    # refact is Granite 3's.
    **dict.fromkeys(("smollm", "starcoder", "refact", "minerva-7b"), SplitRule((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("gpt-2", "phi-2", "a.x-4.0", "mellum", "trillion", "granite-docling"), SplitRule((GPT2_WORDS,))),
    "gigachat": SplitRule((GPT2_WORDS,)),
    "deepseek-coder": DEEPSEEK_CODER,
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), DEEPSEEK_V3),
    "kimi-k2": KIMI_K2,  # and Moonlight's
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),  # llama.cpp's own
}
# Files from before April 2024, and some of Ollama's, name no rule. A control token's id tells their vocabulary.
LANDMARKS = {
    (128006, "<|start_header_id|>"): "llama-bpe",
    (151644, "<|im_start|>"): "qwen2",
    (200005, "<|channel|>"): "gpt-4o",
    (3, "[INST]"): "tekken",
    (3, "<repo_name>"): "smollm",
    (1, "<fim_prefix>"): "starcoder",
    (32015, "<\uff5cfim\u2581hole\uff5c>"): "deepseek-coder",
    (50256, "<|endoftext|>"): "gpt-2",
}
MAX_TOY_TOKENS = 4096  # a vocabulary this small was made for a test, and has no original to differ from


def split_rule(header: Header, tokens: list[str]) -> SplitRule:
    """Any other rule would give plausible text and worse answers, so none is guessed."""
    name = header.get("tokenizer.ggml.pre", str) or ("default" if len(tokens) <= MAX_TOY_TOKENS else "")
    if name in ("", "default"):
        known = (rule for (token_id, token), rule in LANDMARKS.items() if tokens[token_id : token_id + 1] == [token])
        name = next(known, name)
    if name not in RULES:
        problem = f"names the unknown rule {name[:80]!r}" if name else "names no rule"
        raise CheckpointError(
            f"tokenizer.ggml.pre in {header.origin} {problem} for splitting text. nybble knows {', '.join(RULES)}. "
            "Give the original model's folder or name with --tokenizer."
        )
    return RULES[name]
