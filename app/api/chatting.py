"""A chat request as a job: its prompt, its grammar, and what to expect of its answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from nybble.app.api.bodies import ChatBody, Json, check_schema_size
from nybble.app.chat.grammar import answer_grammar
from nybble.app.chat.harmony_effort import fit_effort
from nybble.app.chat.prompting import fit_to_template, is_past_reasoning, reasoning_of
from nybble.app.chat.reader import Expected
from nybble.app.chat.syntax import Channels
from nybble.app.chat.tools import Tool
from nybble.app.hosting.commands import Job
from nybble.app.hosting.late_stops import Lead
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError
from nybble.models.messages import text_of

NO_CONTENT = "A user's message needs content."
CHOICES = 'tool_choice must be "none", "auto", "required", or {"type": "function", "function": {"name": …}}.'


class Chat(NamedTuple):
    job: Job
    expected: Expected
    grammar_param: str  # the field to blame if the grammar does not compile


def prepare_chat(model: ServedModel, body: ChatBody) -> Chat:
    settings, (param, form) = body.settings(), body.form()
    text, expected = _render(model, body)
    with _about_messages():
        job = model.prepare(model.encode(text, False), settings, body.cache_salt)
    is_narrowed = isinstance(body.tool_choice, dict) and bool(expected.tools)  # the model still sees the other tools
    guides_calls = expected.must_call or is_narrowed or any(tool.is_strict for tool in expected.tools.values())
    if form or guides_calls:
        has_begun = body.template_options()["continue_final_message"] and body.messages[-1].get("content")
        if has_begun and (form or expected.must_call):
            message = f"{param or 'tool_choice'} cannot be enforced on an answer that the last message has begun."
            raise RequestError(message, param or "tool_choice")
        check_schema_size([tool.parameters for tool in expected.tools.values()], "tools")
        expected = replace(expected, is_constrained=form is not None)
        job = replace(job, grammar=answer_grammar(expected, form, model.control_tokens))
    if expected.calls or expected.reasoning:
        job = replace(job, shown_token_ids=model.markup_token_ids, lead=_lead(expected, job.params.stop_strings))
    return Chat(job, expected, param if form and not expected.must_call else "tools")


def chat_tokens(model: ServedModel, body: ChatBody, most_tokens: int) -> list[int]:
    with _about_messages():
        return model.encode(_render(model, body)[0], False, most_tokens)


def _lead(expected: Expected, stops: Sequence[str]) -> Lead | None:
    if not stops or not (marks := expected.reasoning):
        return None
    if isinstance(marks, Channels):
        lead = Lead((marks.channel, marks.start, "to="), (f"{marks.channel}final", marks.message))
        return None if expected.starts_in_content else lead
    if any(marks.close in each for each in stops):  # the client wants only the reasoning
        return None
    return Lead(() if expected.starts_in_reasoning else (marks.open,), (marks.close,))


@contextmanager
def _about_messages() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = "messages" if error.param == "prompt" else error.param
        raise


def _render(model: ServedModel, body: ChatBody) -> tuple[str, Expected]:
    if any(each.get("role") == "user" and each.get("content") is None for each in body.messages):
        raise RequestError(NO_CONTENT, "messages")  # or a misspelt key would get the answer to an empty question
    expected, options = _tool_use(model, body), body.template_options()
    if options.get("enable_thinking") is True and model.dialect.only_effort:
        options["reasoning_effort"] = body.chat_template_kwargs.get("reasoning_effort") or model.dialect.only_effort
    options, ending = fit_effort(options) if isinstance(model.dialect.reasoning, Channels) else (options, "")

    def rendered(gaps: Json) -> str:
        listed = [_listed(tool, gaps) for tool in body.tools if expected.calls]
        messages, tools = fit_to_template(model.dialect, body.messages, listed)
        with _about_messages():
            return model.tokenizer.render_chat(messages, **tools, **options) + ending

    try:
        text = rendered({})
    except RequestError:  # some templates need what the API leaves optional
        text = rendered({"description": "", "parameters": {"type": "object", "properties": {}}})
    begun = text_of(body.messages[-1].get("content"), "messages") if options["continue_final_message"] else ""
    marks, is_open = reasoning_of(model.dialect, text, begun)
    is_past = not is_open and is_past_reasoning(model.dialect, text, begun)
    return text, replace(expected, reasoning=marks, starts_in_reasoning=is_open, starts_in_content=is_past)


def _tool_use(model: ServedModel, body: ChatBody) -> Expected:
    tools, choice = {tool.name: tool for tool in map(Tool.of, body.tools)}, body.tool_choice
    if len(tools) < len(body.tools):
        raise RequestError("Two tools have the same name.", "tools")
    is_parallel = body.parallel_tool_calls
    if isinstance(choice, dict):
        if isinstance(allowed := choice.get("allowed_tools"), dict) and isinstance(allowed.get("tools"), list):
            named, choice = allowed["tools"], allowed.get("mode", "auto")
        else:
            named, choice, is_parallel = [choice], "required", False
        tools = {tool.name: tool for tool in (_named_tool(each, tools) for each in named)}
    if choice not in ("none", "auto", "required"):
        raise RequestError(CHOICES, "tool_choice")
    if choice == "required" and not tools:
        raise RequestError("tool_choice requires a call, but the request has no tools.", "tool_choice")
    if choice == "none" or not tools:
        return Expected()
    return Expected(calls=model.dialect.calls, tools=tools, must_call=choice == "required", is_parallel=is_parallel)


def _named_tool(choice: Any, tools: dict[str, Tool]) -> Tool:
    function = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise RequestError(CHOICES, "tool_choice")
    if name not in tools:
        raise RequestError(f"tool_choice names {name[:200]!r}, which is not among the tools.", "tool_choice")
    return tools[name]


def _listed(tool: Json, gaps: Json) -> Json:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return tool | {"type": "function", "function": function | {key: gaps[key] for key in gaps if key not in function}}
