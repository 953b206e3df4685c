"""How a model marks its reasoning and its tool calls, found by rendering made-up conversations with its template."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, takewhile
from typing import Any

from nybble.app.chat.lark import CALL_ID
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import Expected, ReasoningTags
from nybble.app.chat.tool_formats.base import PROBE_ARGUMENTS, ToolCallFormat, atoms
from nybble.app.chat.tool_formats.gemma4 import Gemma4Format
from nybble.app.chat.tool_formats.harmony import HARMONY, Harmony
from nybble.app.chat.tool_formats.hermes import HERMES, HermesFormat
from nybble.app.chat.tool_formats.implied import implied_format
from nybble.app.chat.tool_formats.mistral import MistralFormat
from nybble.app.chat.tool_formats.muse import MUSE, Muse
from nybble.app.chat.tool_formats.pythonic import PythonicFormat
from nybble.app.chat.tool_formats.qwen3_coder import Qwen3CoderFormat
from nybble.app.chat.tools import Tool
from nybble.errors import RequestError
from nybble.models.tokenization.chat_template import GEMMA_CHANNEL, QUESTION, reasoning_tags
from nybble.models.tokenization.end_tokens import TEMPLATE_TURN_ENDS
from nybble.models.tokenization.messages import Message
from nybble.models.tokenization.tokenizer import Tokenizer

# The first that fits is taken.
TOOL_CALL_FORMATS = (Gemma4Format, PythonicFormat, HermesFormat, MistralFormat, Qwen3CoderFormat)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")  # its template writes any word
MUSE_EFFORTS = (*HARMONY_EFFORTS, "xhigh")
GEMMA_LABEL = "thought\n"
# What turns reasoning off and on in the system message of Nemotron Nano v2, and of Nemotron-H.
THINKING_SWITCHES = (("/no_think", "/think"), ("{'reasoning': False}", "{'reasoning': True}"))

SYSTEM = {"role": "system", "content": "ProbeSystem"}
ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
NAMES = ("probe_one", "probe_two")
PROPERTIES = {"probe_a": {"type": "string", "description": "A"}, "probe_b": {"type": "integer", "description": "B"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": name, "description": "C", "parameters": SCHEMA}} for name in NAMES]
IDS = ("call_probe0123456789", "Probe0123")  # Mistral's templates take only nine letters or digits


@dataclass(frozen=True)
class ChatFormat:
    """What a chat template does for itself. nybble writes the rest into the messages."""

    reasoning: ReasoningTags | Harmony | Muse | None = None
    calls: ToolCallFormat | Harmony | Muse = HERMES
    lists_tools: bool = False
    lists_documents: bool = True
    shows_names: bool = True  # those of users
    replays_calls: bool = False
    needs_short_ids: bool = False
    takes_system: bool = True
    takes_later_system: bool = True  # one that is not the first message
    must_alternate: bool = False  # it refuses two messages of one role in a row
    needs_question: bool = False  # it refuses a chat in which the user says nothing
    needs_words: bool = False  # it refuses an empty answer, such as one that was cut within its reasoning
    drops_words: bool = False  # those beside a call
    efforts: tuple[str, ...] = EFFORTS  # the values of reasoning_effort that it takes
    system_goes_last: bool = False  # it puts the system message in the last of the user's, as Mistral Nemo's does
    holds_results: bool = False  # results are a field of the message that called, as in Gemma 4
    joins_turns: bool = True  # calls can follow an assistant's message in one of their own
    needs_written_calls: bool = False  # it shows results, and nybble writes the calls into the messages
    unknown_call_token: str = ""  # a token of calls that nybble cannot read
    reads_thinking: bool = False  # its option for enable_thinking is `thinking`
    thinking_switch: tuple[str, str] | None = None  # it reads one of THINKING_SWITCHES instead
    reasoning_field: str = "reasoning_content"  # of a message, where it looks for earlier reasoning

    def markup_token_ids(self, special_tokens: Mapping[int, str]) -> frozenset[int]:
        """The special tokens that must stay in an answer's text, for it to be read."""
        markup = "\n".join([*(self.reasoning or ()), *self.calls.markup])
        return frozenset(token_id for token_id, text in special_tokens.items() if text in markup)

    def __str__(self) -> str:
        tools = f"{self.calls}"
        if self.unknown_call_token:
            tools = f"refused, since nybble cannot read the format with {self.unknown_call_token}"
        elif not (self.lists_tools or self.needs_written_calls):
            tools = "asked for in the system prompt, in Hermes format"
        return f"Tool calls: {tools}." + (f" Reasoning: {self.reasoning}." if self.reasoning else "")


def detect_chat_format(tokenizer: Tokenizer, end_token_ids: Iterable[int]) -> ChatFormat:
    render = partial(_render, tokenizer)
    efforts = [name for name in EFFORTS if render(QUESTION, reasoning_effort=name, enable_thinking=name != "none")]
    after_answer = render(SYSTEM, QUESTION, ANSWER, QUESTION).partition(ANSWER["content"])[2]
    chat_format = ChatFormat(
        efforts=tuple(efforts),
        system_goes_last=SYSTEM["content"] in after_answer,
        takes_system=SYSTEM["content"] in render(SYSTEM, QUESTION),
        takes_later_system=render(SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION).count(SYSTEM["content"]) == 2,
        must_alternate=bool(render(QUESTION)) and not render(QUESTION, QUESTION),
        needs_question=bool(render(SYSTEM, QUESTION)) and not render(SYSTEM),
        needs_words=bool(after_answer) and not render(QUESTION, ANSWER | {"content": ""}, QUESTION),
    )
    end_tokens = [tokenizer.decode([token_id], False).strip() for token_id in end_token_ids]
    chat_format = _with_reasoning(chat_format, render, tokenizer.chat_template_text)
    return _with_tool_use(chat_format, tokenizer, [*TEMPLATE_TURN_ENDS, *filter(None, end_tokens)])


def _render(tokenizer: Tokenizer, *messages: Message, **options: Any) -> str:
    """Empty if the template refuses them."""
    try:
        return tokenizer.render_chat(messages, **{"add_generation_prompt": False, **options})
    except RequestError:
        return ""


def _with_reasoning(chat_format: ChatFormat, render: Callable[..., str], template: str) -> ChatFormat:
    prompt = partial(render, QUESTION, add_generation_prompt=True)
    answered = render(QUESTION, ANSWER)
    tags = reasoning_tags(template) or reasoning_tags(answered)  # some templates put a tag together
    if not tags:
        return chat_format

    def reads(option: str) -> bool:
        return prompt(**{option: True}) != prompt(**{option: False})

    def shows(field: str) -> bool:
        return "ProbeThought" in render(QUESTION, ANSWER | {field: "ProbeThought"})

    field = next(filter(shows, ["reasoning_content", "thinking"]), "reasoning_content")
    if tags[0] == "[THINK]" and not shows(field):  # Mistral's templates take it as a part of the content
        field = "content"
    lead = answered.removeprefix(prompt()).partition(tags[0])[0]
    reasoning = ReasoningTags(*tags, GEMMA_LABEL if tags == GEMMA_CHANNEL else "", lead if lead.isspace() else "")
    chat_format = replace(chat_format, reasoning=reasoning, reasoning_field=field)
    if reads("enable_thinking"):
        return chat_format
    switch = next((words for words in THINKING_SWITCHES if words[0] in template), None)
    return replace(chat_format, reads_thinking=reads("thinking"), thinking_switch=switch)


def _with_tool_use(chat_format: ChatFormat, tokenizer: Tokenizer, turn_ends: Sequence[str]) -> ChatFormat:
    render = partial(_render, tokenizer, tools=TOOLS)
    listing = render(QUESTION, add_generation_prompt=True)
    lists_tools = NAMES[0] in listing
    before, _, after = render(QUESTION, ANSWER).rpartition(ANSWER["content"])
    if before.endswith(HARMONY.header("final")):
        chat_format = replace(chat_format, reasoning=HARMONY, calls=HARMONY, efforts=HARMONY_EFFORTS)
        return replace(chat_format, lists_tools=lists_tools, replays_calls=True)
    if before.endswith(MUSE.content_header):
        chat_format = replace(chat_format, reasoning=MUSE, calls=MUSE, efforts=MUSE_EFFORTS)
        return replace(chat_format, lists_tools=lists_tools, replays_calls=True)

    for count, call_id in product((2, 1), IDS):
        calling = _calling(call_id, count, PROBE_ARGUMENTS)
        text = render(QUESTION, calling)
        if text.count("ProbeValue") == count:
            break
    else:
        if lists_tools and HERMES.trigger in listing:  # SmolLM3's template leaves it to the caller to replay calls
            return replace(chat_format, lists_tools=True)
        return _with_unread_calls(chat_format, tokenizer, listing, "")

    chat_format = replace(chat_format, replays_calls=True, needs_short_ids=call_id != IDS[0])
    written = _separated(_own_part(text, before, after, chat_format.reasoning, turn_ends))
    tool_format = _find_tool_format(written.replace(call_id, CALL_ID), count)
    if not (tool_format and lists_tools and _parses_back(tool_format, written, count)):
        return _with_unread_calls(chat_format, tokenizer, listing, written)
    try:
        tool_format = tool_format.refined(lambda arguments: render(QUESTION, _calling(call_id, 1, arguments)))
    except ValueError:
        return _with_unread_calls(chat_format, tokenizer, listing, written)
    with_result = calling | {"tool_responses": [{"name": NAMES[0], "response": "ProbeResult"}]}
    return replace(
        chat_format,
        calls=tool_format,
        lists_tools=True,
        drops_words=ANSWER["content"] not in render(QUESTION, calling | ANSWER),
        holds_results="ProbeResult" in render(QUESTION, with_result),
        # Some of Gemma 4's templates end the first message's turn, and open none for the second.
        joins_turns=ANSWER["content"] + after + tool_format.first not in render(QUESTION, ANSWER, calling),
    )


def _with_unread_calls(chat_format: ChatFormat, tokenizer: Tokenizer, listing: str, written: str) -> ChatFormat:
    """For a template that shows no format that parses. `written` is its calls, if it writes any."""
    template, added_tokens = tokenizer.chat_template_text, tokenizer.inner.get_added_vocab()
    lists_tools = NAMES[0] in listing
    if implied := implied_format(template, listing, added_tokens):
        chat_format = replace(chat_format, calls=implied, lists_tools=lists_tools)
        return replace(chat_format, replays_calls=True, needs_written_calls=True)
    # A model with tokens of its own for calls would write them whatever it is asked for, and lose them in decoding.
    marks = [token for token in added_tokens if lists_tools and token.strip() not in HERMES.first + HERMES.last]
    own = [token for token in marks if token in written or (not written and "call" in token and token in template)]
    return replace(chat_format, unknown_call_token=min(own, key=(written or template).index, default=""))


def _calling(call_id: str, count: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
    calls = [{"id": call_id, "function": {"name": name, "arguments": arguments}} for name in NAMES[:count]]
    return {"role": "assistant", "tool_calls": calls}


def _own_part(
    text: str, before: str, after: str, tags: ReasoningTags | Harmony | Muse | None, ends: Sequence[str]
) -> str:
    """What the model would write itself, given what stands `before` and `after` an answer in words."""
    own = _without_shared_start(atoms(text), atoms(before))
    written = "".join(reversed(_without_shared_start(own[::-1], atoms(after)[::-1])))
    if isinstance(tags, ReasoningTags):
        written = written.rpartition(tags.close)[2]
    for end in ends:
        written = written.partition(end)[0]
    return written.lstrip()


def _separated(written: str) -> str:
    """Ollama's templates run the JSON of two calls together. Models write a comma in a list, or else the tags again."""
    first, last = written.partition("{")[0], written.rpartition("}")[2]
    between = ", " if first.rstrip().endswith("[") else f"{last}\n{first}"
    return re.sub(r"(?<=\})\s*(?=\{)", lambda _: between, written) if first else written


def _without_shared_start(items: list[str], others: list[str]) -> list[str]:
    return items[sum(takewhile(bool, map(str.__eq__, items, others))) :]


def _find_tool_format(written: str, count: int) -> ToolCallFormat | None:
    for kind in TOOL_CALL_FORMATS:
        with suppress(ValueError):
            tool_format, start, end = kind.find(written, NAMES[0])
            between = None
            if count == 2:
                _, second_start, second_end = kind.find(written, NAMES[1])
                between, end = written[end:second_start], second_end
            tool_format = replace(tool_format, first=written[:start], between=between, last=written[end:])
            if tool_format.trigger or kind.MAY_BE_BARE:
                return tool_format
    return None


def _parses_back(tool_format: ToolCallFormat, written: str, count: int) -> bool:
    parser = OutputParser(Expected(calls=tool_format, tools={name: Tool(name, SCHEMA) for name in NAMES}))
    parts = parser.feed(written, "stop")
    read = "".join("".join(part.text for part in parts).split())
    wanted = "".join(name + json.dumps(PROBE_ARGUMENTS, separators=(",", ":")) for name in NAMES[:count])
    return read == wanted and parser.parts.num_calls == count and parser.finish_reason("stop") == "tool_calls"
