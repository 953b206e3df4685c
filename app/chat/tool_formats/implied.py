"""Formats that a template does not write, or not reliably, and that its other marks give away.

LFM2's lists the tools and ignores calls. DeepSeek's list no tools, and most of them garble a second round of calls.
"""

import re
from collections.abc import Container

from nybble.app.chat.tool_formats.base import ToolCallFormat
from nybble.app.chat.tool_formats.hermes import HermesFormat
from nybble.app.chat.tool_formats.mistral import MistralFormat
from nybble.app.chat.tool_formats.pythonic import PythonicFormat


def _deepseek_token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALLS_BEGIN, CALLS_END = _deepseek_token("tool calls begin"), _deepseek_token("tool calls end")
CALL_BEGIN, CALL_END = _deepseek_token("tool call begin"), _deepseek_token("tool call end")
SEPARATOR, USER = _deepseek_token("tool sep"), _deepseek_token("User")
OUTPUTS_BEGIN, OUTPUT_BEGIN = _deepseek_token("tool outputs begin"), _deepseek_token("tool output begin")
FIRST_OUTPUT = re.compile(f"(?<={_deepseek_token('end of sentence')})\n?(?={OUTPUT_BEGIN})")
DEEPSEEK_V3 = MistralFormat(  # and R1
    first=f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}",
    after_name="\n```json\n",
    between=f"\n```{CALL_END}\n{CALL_BEGIN}function{SEPARATOR}",
    last=f"\n```{CALL_END}{CALLS_END}",
)
DEEPSEEK_V31 = MistralFormat(
    first=CALLS_BEGIN + CALL_BEGIN, after_name=SEPARATOR, between=CALL_END + CALL_BEGIN, last=CALL_END + CALLS_END
)
LFM2 = PythonicFormat(first="<|tool_call_start|>[", between=", ", last="]<|tool_call_end|>")
LFM2_LISTS = ("List of tools: <|tool_list_start|>[", "List of tools: [")
GRANITE = HermesFormat(first="<|tool_call|>[", between=", ", last="]")


def with_results_opened(prompt: str) -> str:
    """DeepSeek-V3's templates open only a chat's first round of results, unless they write the calls themselves."""
    return FIRST_OUTPUT.sub(OUTPUTS_BEGIN, prompt) if OUTPUTS_BEGIN in prompt else prompt


def implied_format(template: str, listing: str, added_tokens: Container[str]) -> ToolCallFormat | None:
    """`listing` is a prompt with tools."""
    if SEPARATOR in template:
        if USER in added_tokens and SEPARATOR not in added_tokens:  # R1's distills have the template, not the format
            return None
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if "<|im_start|>" in listing and any(heading in listing for heading in LFM2_LISTS):
        return LFM2
    return GRANITE if GRANITE.trigger in listing else None
