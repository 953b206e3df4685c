"""Earlier turns, rearranged for templates that would otherwise drop or garble a part of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nybble.app.chat.syntax import HARMONY
from nybble.errors import RequestError

Turn = dict[str, Any]
NO_WORDS = " "  # some templates refuse a message that is empty


class Round(NamedTuple):
    """A message, and each of its calls with the results of that call."""

    message: Turn
    calls: list[tuple[Turn, list[Turn]]]


def with_one_system_message(messages: list[Turn], takes_system: bool = True) -> list[Turn]:
    """Those at the start are joined, and a later one is said by the user. All are, if the template takes none."""
    joined: list[Turn] = []
    follows_system = False
    for message in messages:
        is_system, last_role = message["role"] == "system", joined[-1]["role"] if joined else None
        may_stay = takes_system and last_role in (None, "system")
        role = "user" if is_system and not may_stay else message["role"]
        if role == last_role and (is_system or (follows_system and role == "user")):  # roles may have to alternate
            joined[-1]["content"] += f"\n\n{message['content']}"
        else:
            joined.append(message | {"role": role})
        follows_system = is_system
    return joined


def with_alternating_roles(messages: list[Turn]) -> list[Turn]:
    """Neighbours of one role are joined, and a turn that is missing is left blank. Calls and results count as none."""
    turns: list[Turn] = []
    for message in messages:
        role, last = message["role"], turns[-1] if turns else {"role": "system"}
        if role == last["role"] and role in ("user", "assistant") and "tool_calls" not in last:
            words = "\n\n".join(filter(None, [last.get("content"), message.get("content")]))
            turns[-1] = last | message | {"content": words}
            continue
        if role == "assistant" and last["role"] == "system":
            turns.append({"role": "user", "content": NO_WORDS})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": NO_WORDS})
        turns.append(message)
    return turns


def with_words_apart(messages: list[Turn]) -> list[Turn]:
    """For a template that shows either a message's words or its calls."""
    turns: list[Turn] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        turns.append(message)
    return turns


def with_results_in_order(messages: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place says which call a result answers."""
    turns: list[Turn] = []
    for message, calls in _rounds(messages):
        turns += [message, *(each for _, results in calls for each in results)]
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
    turn = {key: value for key, value in message.items() if key != "thinking"}
    if "tool_calls" in message and message["content"]:  # the template has no field for a preamble
        thought += HARMONY.next_message + HARMONY.header("commentary") + turn.pop("content")
    return turn | ({"thinking": thought} if thought else {})


def with_results_held(messages: list[Turn], joins_turns: bool) -> list[Turn]:
    """For Gemma 4. Its template would put the words before a call after the result, and end the turn there."""
    turns: list[Turn] = []
    for message, calls in _rounds(messages):
        if message["role"] == "tool":
            raise RequestError("A tool's result must follow the message that called it.", "messages")
        if calls and message["content"].strip():
            if joins_turns:
                turns.append({key: value for key, value in message.items() if key != "tool_calls"})
                message = {"role": "assistant", "tool_calls": message["tool_calls"]}
            else:
                thought = f"{message.get('reasoning_content', '')}\n\n{message['content']}".strip()
                message = {"role": "assistant", "tool_calls": message["tool_calls"], "reasoning_content": thought}
        held = [
            {"name": call["function"]["name"], "response": each["content"]} for call, some in calls for each in some
        ]
        turns.append(message | ({"tool_responses": held} if held else {}))
    return turns


def _rounds(messages: list[Turn]) -> Iterator[Round]:
    """A result belongs to the call with its id, or else to the first call that has none yet."""
    current: Round | None = None
    for message in messages:
        if message["role"] == "tool" and current and current.calls:
            named = [each for each in current.calls if each[0].get("id") == message.get("tool_call_id")]
            min(named or current.calls, key=lambda each: len(each[1]))[1].append(message)
            continue
        if current:
            yield current
        current = Round(message, [(call, []) for call in message.get("tool_calls", ())])
    if current:
        yield current
