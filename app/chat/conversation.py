"""Messages and tools, rearranged for a template that would otherwise refuse, drop or garble a part of them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from nybble.app.chat.chat_format import ChatFormat
from nybble.app.chat.cursor import to_json
from nybble.app.chat.parts import ReasoningTags
from nybble.app.chat.tool_formats.base import ToolCallFormat
from nybble.app.chat.tool_formats.harmony import HARMONY, Harmony
from nybble.app.chat.tool_formats.implied import DEEPSEEK_V3, with_results_opened
from nybble.app.chat.tool_formats.muse import Muse
from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import Tokenizer

Turn = dict[str, Any]
NO_WORDS = " "  # some templates refuse a message that is empty
INSTRUCTION = """You can call these functions:
<tools>
{tools}
</tools>

To call one, answer with:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>
Its result will come back within <tool_response> tags. If you need no function, answer in words."""
# In the layout that DeepSeek's models have learnt.
OWN_FORMAT_INSTRUCTION = """## Tools
You can call these tools:

{tools}

Write a call in exactly this form, with a tool's name and a JSON object that fits its parameters:
{example}"""
LISTED_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}"
DOCUMENTS = """Use these documents to answer:
<documents>
{documents}
</documents>"""


class Conversation(NamedTuple):
    """Its texts are escaped, so markup that is added to them is the only markup."""

    messages: list[Turn]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]


def render_conversation(
    tokenizer: Tokenizer, chat_format: ChatFormat, conversation: Conversation, options: dict[str, Any]
) -> str:
    messages, tools, documents = conversation
    tool_format = chat_format.calls
    is_taught = bool(tools) and not chat_format.lists_tools
    fitted = [_with_reasoning_shown(message, chat_format) for message in with_results_in_order(messages)]
    if not chat_format.shows_names:
        fitted = with_names_said(fitted)
    if documents and not chat_format.lists_documents:
        fitted = _with_instruction(fitted, DOCUMENTS.format(documents=_as_text(documents)))
        documents = []
    if is_taught:
        fitted = _with_instruction(fitted, _tool_instruction(chat_format, [tool["function"] for tool in tools]))
    if chat_format.thinking_switch and isinstance(is_on := options.get("enable_thinking"), bool):
        fitted = _with_instruction(fitted, chat_format.thinking_switch[is_on])
    if chat_format.system_goes_last and not chat_format.takes_system:
        fitted = with_system_last(with_one_system_message(fitted))
    if not (chat_format.takes_system and chat_format.takes_later_system):
        fitted = with_one_system_message(fitted, chat_format.takes_system)
    if is_taught and isinstance(tool_format, Harmony | Muse):
        raise RequestError("This model's chat template leaves tools out. Give another with --chat-template.", "tools")
    if isinstance(tool_format, Harmony):
        fitted = [*map(for_harmony, with_one_call_each(with_earlier_words_apart(fitted)))]
    elif isinstance(tool_format, Muse):
        fitted = for_muse(with_words_apart(fitted))
    elif chat_format.needs_written_calls and chat_format.replays_calls:
        fitted = [_with_calls_written(message, tool_format) for message in fitted]
    elif is_taught or not chat_format.replays_calls:
        fitted = _with_calls_as_text(fitted)
    elif chat_format.holds_results:
        fitted = fitted if chat_format.joins_turns else with_earlier_words_last(fitted)
        fitted = with_results_held(fitted, chat_format.joins_turns)
    else:
        fitted = [_with_arguments_shown(message, tool_format) for message in fitted]
        fitted = fitted if tool_format.between is not None else with_one_call_each(fitted)
        fitted = [*map(_with_short_ids, fitted)] if chat_format.needs_short_ids else fitted
        fitted = with_words_apart(fitted) if chat_format.drops_words else fitted
    if chat_format.needs_question:
        fitted = with_a_question(fitted)
    if chat_format.must_alternate:
        fitted = with_alternating_roles(fitted)
    if chat_format.needs_words:
        fitted = [*map(_with_words, fitted[:-1]), fitted[-1]]
    tools = [tool_format.shown_tool(tool) for tool in tools]
    lists = {"tools": [] if is_taught else tools, "documents": documents}
    text = tokenizer.render_chat(fitted, **{name: items for name, items in lists.items() if items}, **options)
    return with_results_opened(text) if tool_format is DEEPSEEK_V3 else text


def _with_instruction(messages: list[Turn], text: str) -> list[Turn]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    return [{"role": "system", "content": text}, *messages]


def _tool_instruction(chat_format: ChatFormat, functions: list[dict[str, Any]]) -> str:
    if not (chat_format.needs_written_calls and isinstance(chat_format.calls, ToolCallFormat)):
        return INSTRUCTION.format(tools="\n".join(map(to_json, functions)))
    listed = [
        LISTED_TOOL.format(
            name=function["name"],
            description=function.get("description", ""),
            parameters=to_json(function.get("parameters", {})),
        )
        for function in functions
    ]
    example = chat_format.calls.write_calls([{"name": "tool_name", "arguments": {"parameter": "value"}}])
    return OWN_FORMAT_INSTRUCTION.format(tools="\n\n".join(listed), example=example)


def _with_reasoning_shown(message: Turn, chat_format: ChatFormat) -> Turn:
    thought, tags = message.get("reasoning_content"), chat_format.reasoning
    if not (thought and isinstance(thought, str) and isinstance(tags, ReasoningTags)) or message["role"] != "assistant":
        return message
    if chat_format.reasoning_field == "content":
        return message | {"content": tags.open + thought + tags.close + message["content"]}
    return {chat_format.reasoning_field: thought} | message


def _with_calls_written(message: Turn, tool_format: ToolCallFormat) -> Turn:
    if "tool_calls" not in message:
        return message
    written = tool_format.write_calls(call["function"] for call in message["tool_calls"])
    return _without(message, "tool_calls") | {"content": message["content"] + written}


def _with_arguments_shown(message: Turn, tool_format: ToolCallFormat) -> Turn:
    def shown(function: Turn) -> Turn:
        return function | {"arguments": tool_format.shown_arguments(function["arguments"])}

    calls = [call | {"function": shown(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _as_text(documents: list[dict[str, Any]]) -> str:
    return "\n\n".join("\n".join(f"{key}: {value}" for key, value in document.items()) for document in documents)


def _with_calls_as_text(messages: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    follows_result = False
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        written = _without(message, "tool_calls")
        if calls:
            tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
            written["content"] = "\n".join(filter(None, [message["content"], *tagged]))
        is_result = message["role"] == "tool"
        if is_result:
            written = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and written["role"] == "user":  # many templates insist that the roles alternate
            runs[-1].append(written)
        else:
            runs.append([written])
        follows_result = is_result
    return joined_runs(runs, "\n")


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(given: object) -> str:
        text = str(given)
        return text if len(text) == 9 and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | ({"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else {})


def _without(message: Turn, name: str) -> Turn:
    return {key: value for key, value in message.items() if key != name}


def joined_runs(runs: list[list[Turn]], separator: str = "\n\n") -> list[Turn]:
    """Each run as one message."""
    return [
        {key: value for message in run for key, value in message.items()}
        | {"content": separator.join([message["content"] for message in run if message.get("content")])}
        if len(run) > 1
        else run[0]
        for run in runs
    ]


def speaker_name(message: Turn) -> str:
    """Of a user. Frameworks fill in the role itself, which tells the model nothing."""
    name = message.get("name")
    return name if message["role"] == "user" and isinstance(name, str) and name.lower() != "user" else ""


def with_names_said(messages: list[Turn]) -> list[Turn]:
    """For a template that would make several people look like one."""
    return [
        message | {"content": f"{message['name']}: {message['content']}"} if speaker_name(message) else message
        for message in messages
    ]


def with_one_system_message(messages: list[Turn], takes_system: bool = True) -> list[Turn]:
    """Those at the start are joined, and a later one is said by the user. All are, if the template takes none."""
    runs: list[list[Turn]] = []
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        last_role = runs[-1][0]["role"] if runs else None
        may_stay = takes_system and last_role in (None, "system")
        role = "user" if is_system and not may_stay else message["role"]
        if role != last_role or not (is_system or (follows_system and role == "user")):  # roles may have to alternate
            runs.append([])
        runs[-1].append(message | {"role": role})
        follows_system = is_system
    return joined_runs(runs)


def with_system_last(messages: list[Turn]) -> list[Turn]:
    """Before the user's last message. Mistral Nemo's template puts it there, but only if nothing follows."""
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    if not last or messages[0]["role"] != "system":
        return messages
    return [*messages[1:last], messages[0], *messages[last:]]


def with_a_question(messages: list[Turn]) -> list[Turn]:
    """An agent may have its task in the system message, or have cut the user's from its history."""
    if any(message["role"] == "user" for message in messages):
        return messages
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], {"role": "user", "content": NO_WORDS}, *messages[start:]]


def _with_words(message: Turn) -> Turn:
    is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
    return message | {"content": NO_WORDS} if is_empty else message


def with_alternating_roles(messages: list[Turn]) -> list[Turn]:
    """Neighbours of one role are joined, and a turn that is missing is left blank. Calls and results count as none."""
    runs: list[list[Turn]] = []
    speaker = "system"  # of the last message that counts
    for message in messages:
        role = message["role"]
        last = runs[-1][-1] if runs else {"role": "system"}
        is_words = role in ("user", "assistant") and "tool_calls" not in message
        if is_words and role == last["role"] and "tool_calls" not in last:
            runs[-1].append(message)
            continue
        if role == "assistant" and speaker != "user":
            # No two are equal: Mistral Nemo's template lists the tools before each that equals the user's last.
            runs.append([{"role": "user", "content": NO_WORDS, "position": len(runs)}])
            speaker = "user"
        elif role == "user" and speaker == "user":
            runs.append([{"role": "assistant", "content": NO_WORDS}])
        runs.append([message])
        speaker = role if is_words else speaker
    return joined_runs(runs)


def with_words_apart(messages: list[Turn]) -> list[Turn]:
    """For a template that shows either a message's words or its calls."""
    turns: list[Turn] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append(_without(message, "tool_calls"))
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        turns.append(message)
    return turns


def with_earlier_words_apart(messages: list[Turn]) -> list[Turn]:
    """For gpt-oss. A preamble travels with the reasoning, which its template drops once an answer has followed."""
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and "tool_calls" not in turn]
    end = max(answers, default=0)
    return [*with_words_apart(messages[:end]), *messages[end:]]


def with_earlier_words_last(messages: list[Turn]) -> list[Turn]:
    """For Gemma 4's templates that show words only at the end of a turn, and reasoning only in the last turn."""
    turns = list(messages)
    waiting: list[int] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting.append(index)
        elif message["role"] == "user" and waiting:
            words = "\n\n".join(filter(None, [messages[place]["content"] for place in waiting]))
            for place in waiting:
                turns[place] = messages[place] | {"content": ""}
            turns[waiting[-1]] |= {"content": words, "ends_turn": True}
            waiting = []
    return turns


def with_results_in_order(messages: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place says which call a result answers."""
    turns: list[Turn] = []
    for message, calls in _rounds(messages):
        turns += [message, *(result for _, results in calls for result in results)]
    return turns


def with_one_call_each(messages: list[Turn]) -> list[Turn]:
    """For a template that takes, or shows, only one call in a message."""
    turns: list[Turn] = []
    for message, calls in _rounds(messages):
        if not calls:
            turns.append(message)
        for index, (call, results) in enumerate(calls):
            turns += [({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}, *results]
    return turns


def for_harmony(message: Turn) -> Turn:
    thought = message.get("reasoning_content") or message.get("thinking") or ""
    if not isinstance(thought, str):
        raise RequestError("A message's reasoning must be text.", "messages")
    turn = _without(message, "thinking")
    if "tool_calls" in message and message["content"]:  # the template has no field for a preamble
        thought += HARMONY.next_message + HARMONY.header("commentary") + turn.pop("content")
    return turn | ({"thinking": thought} if thought else {})


def for_muse(messages: list[Turn]) -> list[Turn]:
    """Its template would end the turn after the words that come before a call."""
    turns = [
        message | {"end_turn": False} if message["role"] == "assistant" and "tool_calls" in following else message
        for message, following in pairwise(messages)
    ]
    return [*turns, *messages[-1:]]


def with_results_held(messages: list[Turn], joins_turns: bool) -> list[Turn]:
    """For Gemma 4. Its template would put the words before a call after the result, and end the turn there."""
    turns: list[Turn] = []
    for message, calls in _rounds(messages):
        if message["role"] == "tool":
            raise RequestError("A tool's result must follow the message that called it.", "messages")
        if calls and message["content"].strip() and not message.get("ends_turn"):
            if joins_turns:
                turns.append(_without(message, "tool_calls"))
                message = {"role": "assistant", "tool_calls": message["tool_calls"]}
            else:
                thought = f"{message.get('reasoning_content', '')}\n\n{message['content']}".strip()
                message = {"role": "assistant", "tool_calls": message["tool_calls"], "reasoning_content": thought}
        held = [
            {"name": call["function"]["name"], "response": result["content"]} for call, some in calls for result in some
        ]
        turns.append(message | ({"tool_responses": held} if held else {}))
    return turns


def _rounds(messages: list[Turn]) -> Iterator[tuple[Turn, list[tuple[Turn, list[Turn]]]]]:
    """Each message, with each of its calls and that call's results.

    A result belongs to the call with its id, or else to the first call that has none yet.
    """
    start = 0
    while start < len(messages):
        message, end = messages[start], start + 1
        calls: list[tuple[Turn, list[Turn]]] = [(call, []) for call in message.get("tool_calls", ())]
        results_by_id = defaultdict[str, list[list[Turn]]](list)
        for call, results in calls:
            results_by_id[str(call.get("id"))].append(results)
        turns = {call_id: cycle(results) for call_id, results in results_by_id.items()}  # calls may share an id
        unanswered = (results for _, results in calls if not results)
        while calls and end < len(messages) and messages[end]["role"] == "tool":
            named = turns.get(str(messages[end].get("tool_call_id")))
            next(named or unanswered, calls[-1][1]).append(messages[end])
            end += 1
        yield message, calls
        start = end
