"""How much a model reasons, and whether a prompt has opened or closed its reasoning."""

from typing import Any

from nybble.app.chat.chat_format import EFFORTS, ChatFormat
from nybble.app.chat.parts import Expected, ReasoningTags
from nybble.app.chat.tool_formats.harmony import Harmony
from nybble.app.chat.tool_formats.muse import Muse
from nybble.engine.reasoning_budget import ReasoningBudget
from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import Tokenizer


def fit_effort(chat_format: ChatFormat, options: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The template's options, and what to add to its text."""
    effort = options.get("reasoning_effort")
    levels = [name for name in chat_format.efforts if name != "none"]
    if isinstance(tags := chat_format.reasoning, Harmony):
        return _fit_channels(tags, "reasoning_effort", effort or "medium", levels, options)
    if isinstance(tags, Muse):
        return _fit_channels(tags, "reasoning_strength", effort or "high", levels, options)
    if chat_format.reads_thinking and "enable_thinking" in options:
        options = {"thinking": options["enable_thinking"]} | options
    if effort is None and options.get("enable_thinking") is True and len(levels) == 1:
        effort = levels[0]  # such a template reads no enable_thinking
    elif effort not in EFFORTS or effort in chat_format.efforts or not levels:
        return options, ""
    return options | {"reasoning_effort": _nearest(effort, levels)}, ""


def _fit_channels(
    tags: Harmony | Muse, key: str, effort: Any, levels: list[str], options: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Their templates cannot turn reasoning off, so an empty one is written for the model. `key` names the effort."""
    if effort not in EFFORTS:
        raise RequestError(f"For this model, the reasoning effort is one of {', '.join(EFFORTS)}.", "reasoning_effort")
    if effort != "none" and options.get("enable_thinking") is not False:
        is_given = key in options and "reasoning_effort" not in options  # under the template's own name
        return options if is_given else options | {key: _nearest(effort, levels)}, ""
    opens_turn = options["add_generation_prompt"] and not options["continue_final_message"]
    return options | {key: levels[0]}, tags.reasoning_header + tags.next_message if opens_turn else ""


def _nearest(effort: str, levels: list[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


def reasoning_budget(num_tokens: int, expected: Expected, tokenizer: Tokenizer) -> ReasoningBudget | None:
    """None for an answer that cannot reason."""

    def tokens(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    tags = expected.reasoning
    if tags is None:
        return None
    if isinstance(tags, Harmony | Muse):
        opening, closing = tags.reasoning_header.lstrip(), tags.end
        ending = tokens(tags.next_message)
        # A call may follow the analysis. A model that goes back to it instead might do so for ever.
        last_ending: tuple[int, ...] | None = tokens(tags.next_message + tags.content_header)
    else:
        opening, closing = tags.open, tags.close
        ending = tokens(tags.close)
        last_ending = ending if tags.label else None
    is_open = expected.starts_in_reasoning
    return ReasoningBudget(num_tokens, opening.encode(), closing.encode(), ending, last_ending, is_open)


def with_answer_as_begun(chat_format: ChatFormat, prompt: str, begun: str) -> str:
    """An answer that is continued says itself whether it reasons. Templates put an empty reasoning or a tag first."""
    tags, words = chat_format.reasoning, begun.strip()
    if not (isinstance(tags, ReasoningTags) and words and prompt.rstrip().endswith(words)):
        return prompt
    start = prompt.rindex(words)
    before, opening = prompt[:start].rstrip(), (tags.open + tags.label).rstrip()
    if words.startswith(tags.open) and before.endswith((opening, tags.close)):
        before = before.removesuffix(tags.close)
        return (before.rpartition(opening)[0] if before.rstrip().endswith(opening) else before) + prompt[start:]
    return before + tags.close + prompt[start:] if before.endswith(opening) and tags.close not in words else prompt


def reasoning_of(
    chat_format: ChatFormat, prompt: str, begun: str = ""
) -> tuple[ReasoningTags | Harmony | Muse | None, bool]:
    """The tags, if the answer may still reason, and whether it already does. `begun` is its start, if given."""
    tags = chat_format.reasoning
    if not isinstance(tags, ReasoningTags):
        return tags, False
    opening = (tags.open + tags.label).rstrip()
    is_open = opening in begun.rpartition(tags.close)[2] or prompt.rstrip().endswith(opening)
    return tags if is_open or tags.label or not is_past_reasoning(chat_format, prompt, begun) else None, is_open


def is_past_reasoning(chat_format: ChatFormat, prompt: str, begun: str) -> bool:
    tags = chat_format.reasoning
    if tags is None:
        return False
    end = tags.close if isinstance(tags, ReasoningTags) else tags.content_header
    return bool(begun.strip()) or prompt.rstrip().endswith(end)
