"""vLLM's names for tool-call and reasoning formats. Here the chat template decides, so a name is only compared."""

import warnings

from nybble.app.chat.chat_format import ChatFormat
from nybble.app.chat.tool_formats.gemma4 import Gemma4Format
from nybble.app.chat.tool_formats.harmony import Harmony
from nybble.app.chat.tool_formats.hermes import HermesFormat
from nybble.app.chat.tool_formats.implied import CALLS_BEGIN
from nybble.app.chat.tool_formats.mistral import MistralFormat
from nybble.app.chat.tool_formats.muse import Muse
from nybble.app.chat.tool_formats.pythonic import PythonicFormat
from nybble.app.chat.tool_formats.qwen3_coder import Qwen3CoderFormat

BY_TEMPLATE = "hf"  # this parser, too, follows the model
# By the token that starts a call, and then by what follows it.
TOOL_CALL_PARSERS = {
    ("<tool_call>", HermesFormat): ("hermes", "qwen3_json", "granite4"),
    ("<tool_call>", Qwen3CoderFormat): ("qwen3_coder", "qwen3_xml", "mimo", "step3p5"),
    ("", HermesFormat): ("llama3_json", "llama4_json"),
    ("<|tool_call|>", HermesFormat): ("granite",),
    ("[TOOL_CALLS]", HermesFormat): ("mistral",),
    ("[TOOL_CALLS]", MistralFormat): ("mistral",),
    ("<|tool_call>", Gemma4Format): ("gemma4",),
    ("<|tool_call_start|>", PythonicFormat): ("lfm2", "pythonic"),
    ("<function_calls>", PythonicFormat): ("olmo3",),
    ("<TOOLCALL>", HermesFormat): ("nemotron_json",),
    (CALLS_BEGIN, MistralFormat): ("deepseek_v3", "deepseek_v31"),
    ("<seed:tool_call>", Qwen3CoderFormat): ("seed_oss",),
    ("<minimax:tool_call>", Qwen3CoderFormat): ("minimax_m2",),
    ("<|tools_prefix|>", MistralFormat): ("apertus",),
    ("<|START_ACTION|>", HermesFormat): ("cohere_command3", "cohere_command4"),
}
GLM_PARSERS = ("glm45", "glm47", "poolside_v1")  # their calls start as Qwen3-Coder's do
REASONING_PARSERS = {
    "<think>": (
        *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "nano_v3", "olmo3"),
        *("step3", "step3p5", "minimax_m2", "mimo", "poolside_v1"),
    ),
    "<seed:think>": ("seed_oss",),
    "<|START_THINKING|>": ("cohere_command3", "cohere_command4"),
    "[THINK]": ("mistral",),
    "<|channel>": ("gemma4",),
}


def check_parsers(chat_format: ChatFormat, tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    """Warns of one that is for another format than the template's."""
    calls, reasoning = chat_format.calls, chat_format.reasoning
    tool_names: tuple[str, ...] = ("openai",)
    reasoning_names: tuple[str, ...] = ("openai_gptoss",)
    if isinstance(calls, Muse):
        tool_names = reasoning_names = ("muse_glimmer",)
    elif isinstance(calls, Qwen3CoderFormat) and calls.before_key == "<arg_key>":
        tool_names = GLM_PARSERS
    elif not isinstance(calls, Harmony):
        tool_names = TOOL_CALL_PARSERS.get((calls.trigger, type(calls)), ())
    if not isinstance(reasoning, Harmony | Muse):
        reasoning_names = REASONING_PARSERS.get(reasoning.open, ()) if reasoning else ()
    for option, given, names in (
        ("--tool-call-parser", tool_call_parser, tool_names),
        ("--reasoning-parser", reasoning_parser, reasoning_names),
    ):
        if given and given not in (*names, BY_TEMPLATE):
            found = f"{chat_format}{'' if reasoning else ' Reasoning: none.'}"
            warnings.warn(
                f"{option} {given} is not the format of this model's chat template, and nybble follows the template. "
                f"{found} Leave the option out, or give another --chat-template.",
                stacklevel=2,
            )
