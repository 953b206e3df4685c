"""A chat request as a prompt, and what to expect of its answers. The server and `LLM.chat` both come through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nybble.app.chat.chat_format import ChatFormat
from nybble.app.chat.conversation import Conversation, render_conversation
from nybble.app.chat.image_prompts import NO_IMAGES, ImagePrompts, take_images
from nybble.app.chat.parts import Expected
from nybble.app.chat.reasoning import fit_effort, is_past_reasoning, reasoning_of, with_answer_as_begun
from nybble.app.chat.template_check import format_that_drops_nothing
from nybble.app.chat.tools import Tool
from nybble.errors import RequestError
from nybble.models.tokenization.chat_template import IMAGE_PARTS
from nybble.models.tokenization.escaping import unescape
from nybble.models.tokenization.messages import Message, normalize_messages
from nybble.models.tokenization.tokenizer import Tokenizer

LONG_TEXT_CHARACTERS = 2**20
MAX_MESSAGES = 16_384  # and calls. A template takes tens of microseconds for each
CHOICES = 'tool_choice must be "none", "auto", "required", or {"type": "function", "function": {"name": …}}.'
OPTIONAL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}  # some templates need them


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    options: Mapping[str, Any]  # the template's, with add_generation_prompt and continue_final_message
    tools: Sequence[Any]
    tool_choice: Any
    parallel_tool_calls: bool

    def refuse_if_begun(self, param: str) -> None:
        if self.options["continue_final_message"] and self.messages[-1].get("content"):
            raise RequestError(f"{param} cannot be enforced on an answer that the last message has begun.", param)


def render_request(
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    request: ChatRequest,
    encode: Callable[[str], list[int]],
    image_prompts: ImagePrompts = NO_IMAGES,
) -> tuple[list[int], Expected]:
    """`encode` takes text in which every control token is meant, and may refuse one that is too long.

    A message may have parts {"type": "image", "image": a `PromptImage`}. The prompt is then an `ImagePrompt`.
    """
    tokenizer.require_chat_template()
    expected = _tool_use(chat_format, request)
    options, ending = fit_effort(
        chat_format, tokenizer.escaper.escape({**tokenizer.template_defaults, **request.options})
    )
    marked, images = take_images(request.messages)
    image_prompts.check(images)
    messages = tokenizer.with_preset(_checked_messages(marked))
    said = "".join(message["content"] for message in messages if message["role"] != "assistant")
    if len(said) > LONG_TEXT_CHARACTERS:  # escaping can make it eight times as large, so refuse it first
        encode(said)
    conversation = Conversation(
        [tokenizer.escaper.escape_message(message) for message in messages],
        tokenizer.escaper.escape([_listed(tool) for tool in request.tools if expected.calls]),
        _checked_documents(options.pop("documents", None)),
    )
    fitting = format_that_drops_nothing(tokenizer, chat_format, conversation, options)
    begun = conversation.messages[-1]["content"] if options["continue_final_message"] else ""

    def render(image_parts: bool = False) -> str:
        text = _rendered(tokenizer, fitting, conversation, options | {IMAGE_PARTS: image_parts})
        return with_answer_as_begun(chat_format, text, begun) + ending

    def encode_escaped(text: str) -> list[int]:
        token_ids = encode(unescape(text))
        return tokenizer.escaper.encode(text) if tokenizer.escaper.hides_tokens(text) else token_ids

    token_ids: list[int]
    if images:
        text, token_ids = image_prompts.from_chat(render, images, encode_escaped, tokenizer.start_ids())
    else:
        token_ids = encode_escaped(text := render())
    tags, is_open = reasoning_of(chat_format, text, begun)
    is_past = not is_open and is_past_reasoning(chat_format, text, begun)
    return token_ids, replace(expected, reasoning=tags, starts_in_reasoning=is_open, starts_in_content=is_past)


def guides_calls(request: ChatRequest, expected: Expected) -> bool:
    is_narrowed = isinstance(request.tool_choice, dict) and bool(expected.tools)  # the model still sees the other tools
    return expected.must_call or is_narrowed or any(tool.is_strict for tool in expected.tools.values())


def _rendered(
    tokenizer: Tokenizer, chat_format: ChatFormat, conversation: Conversation, options: dict[str, Any]
) -> str:
    try:
        return render_conversation(tokenizer, chat_format, conversation, options)
    except RequestError:
        tools = [tool | {"function": tool["function"] | _gaps(tool["function"])} for tool in conversation.tools]
        if tools == conversation.tools:
            raise
        return render_conversation(tokenizer, chat_format, conversation._replace(tools=tools), options)


def _checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    count = len(messages) if isinstance(messages, Sequence) else 0
    if count <= MAX_MESSAGES:
        normalized = normalize_messages(messages)
        count += sum(len(message.get("tool_calls", ())) for message in normalized)
    if count > MAX_MESSAGES:
        raise RequestError(
            f"This model's maximum context length is exceeded: a chat may have {MAX_MESSAGES:,} messages and tool "
            f"calls, and this one has {count:,}. Shorten it.",
            "messages",
            "context_length_exceeded",
        )
    return normalized


def _checked_documents(given: object) -> list[dict[str, Any]]:
    if not isinstance(given, list | None) or not all(isinstance(document, str | dict) for document in given or ()):
        raise RequestError("documents must be a list of objects, such as with a title and a text.", "documents")
    if given and len(given) > MAX_MESSAGES:
        raise RequestError(f"A chat may have {MAX_MESSAGES:,} documents.", "documents", "context_length_exceeded")
    return [{"text": document} if isinstance(document, str) else document for document in given or ()]


def _tool_use(chat_format: ChatFormat, request: ChatRequest) -> Expected:
    tools = {tool.name: tool for tool in map(Tool.of, request.tools)}
    if len(tools) < len(request.tools):
        raise RequestError("Two tools have the same name.", "tools")
    choice, is_parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools")
        if isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
            named, choice = allowed["tools"], allowed.get("mode", "auto")
        else:
            named, choice, is_parallel = [choice], "required", False
        tools = {tool.name: tool for tool in (_named_tool(item, tools) for item in named)}
    if choice not in ("none", "auto", "required"):
        raise RequestError(CHOICES, "tool_choice")
    if choice == "required" and not tools:
        raise RequestError("tool_choice requires a call, but the request has no tools.", "tool_choice")
    if choice == "none" or not tools:
        return Expected()
    if chat_format.unknown_call_token:
        raise RequestError(
            f"This model writes tool calls with {chat_format.unknown_call_token}, in a format that nybble cannot read. "
            "Send no tools, or give a template with another format with --chat-template.",
            "tools",
            "unsupported_parameter",
        )
    return Expected(calls=chat_format.calls, tools=tools, must_call=choice == "required", is_parallel=is_parallel)


def _named_tool(choice: Any, tools: dict[str, Tool]) -> Tool:
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise RequestError(CHOICES, "tool_choice")
    if name not in tools:
        raise RequestError(f"tool_choice names {name[:200]!r}, which is not among the tools.", "tool_choice")
    return tools[name]


def _listed(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "type": "function", "function": function}


def _gaps(function: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in OPTIONAL_FIELDS.items() if key not in function}
