"""Compiles each new grammar in a process of its own first: some overflow llguidance's stack, or take minutes."""

import subprocess
import sys
from functools import lru_cache

from nybble.errors import EngineError, RequestError

MOST_SECONDS, MOST_BYTES = 5, 2 * 2**30
LONGEST_REASON = 300
TRIAL = f"""
import contextlib, sys
from llguidance import LLMatcher
with contextlib.suppress(ImportError, ValueError, OSError):
    import resource
    for kind, most in ("CORE", 0), ("CPU", {MOST_SECONDS}), ("AS", {MOST_BYTES}):
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (most, most))
lark = sys.stdin.buffer.read().decode(errors="replace")
sys.stdout.buffer.write(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)).encode())
"""


def check_grammar(lark: str, param: str) -> None:
    if reason := _trial(lark):
        raise refusal(reason, param)


def refusal(reason: str, param: str) -> RequestError:
    # The lines after the first quote a grammar that the user did not write.
    first = reason.strip().partition("\n")[0]
    short = first if len(first) <= LONGEST_REASON else f"{first[: LONGEST_REASON // 2]}…{first[-LONGEST_REASON // 2 :]}"
    return RequestError(f"{param} cannot be enforced: {short.rstrip('.')}.", param, "invalid_grammar")


@lru_cache(maxsize=256)
def _trial(lark: str) -> str:
    too_complex = f"it is too complex to compile in {MOST_SECONDS} s and {MOST_BYTES >> 30} GiB. Simplify it"
    try:
        source = lark.encode(errors="surrogatepass")
        done = subprocess.run(
            [sys.executable, "-P", "-c", TRIAL], input=source, capture_output=True, timeout=12 * MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return too_complex
    except OSError as error:
        raise EngineError(f"Cannot start a process to compile the grammar: {error.strerror}.") from None
    if b"ModuleNotFoundError" in done.stderr:
        raise EngineError("Structured output needs llguidance. Run `pip install llguidance`.")
    return too_complex if done.returncode else done.stdout.decode()
