"""The messages and content parts of every API, as the text and the images that a model can read."""

import base64
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby

from nybble.app.api.protocol import ChatBody, Json, unsupported
from nybble.app.chat.image_parts import image_of, is_image, parts_of, with_images_read
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError
from nybble.files import decode_text
from nybble.models.tokenization.messages import is_thinking

Content = str | list[Json]  # a list has an image among its parts
MEDIA = {
    **dict.fromkeys(["input_audio", "audio_url"], "A recording"),
    **dict.fromkeys(["video_url", "input_video", "input_video_reference"], "A video"),
    **dict.fromkeys(["document", "file", "input_file"], "A file"),
}
LEFT_OUT = "[{} was left out here: this model reads only text.]"
IMAGE_LEFT_OUT = LEFT_OUT.format("An image")
TEXT_FILE_TYPES = ("data:text/", "data:application/json", "data:application/xml", "data:application/yaml")


def read_content(content: object, param: str, is_question: bool = False) -> Content:
    """Other media than images give way to a line that says so, unless it `is_question`: no answer could be right."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise RequestError("A message's content must be text, or a list of parts.", param)
    return joined([_read_part(part, param, is_question) for part in content], "\n")


def content_text(content: object, param: str) -> str:
    """Of what has no place for an image."""
    return "\n".join([part.get("text", IMAGE_LEFT_OUT) for part in _as_parts(read_content(content, param))])


def joined(contents: Iterable[Content], separator: str) -> Content:
    """The separator goes between texts, and not beside an image."""
    parts: list[Json] = []
    for is_text, group in groupby((part for content in contents for part in _as_parts(content)), _is_text):
        run = list(group)
        parts += _as_parts(separator.join([part["text"] for part in run])) if is_text else run
    return "".join([part["text"] for part in parts]) if all(map(_is_text, parts)) else parts


def _is_text(part: Json) -> bool:
    return part["type"] == "text"


def _as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _read_part(part: object, param: str, is_question: bool) -> Content:
    if not isinstance(part, dict):
        raise RequestError(f"A content part must be an object, not {type(part).__name__}.", param)
    if is_image(part):
        return [{"type": "image", "image": image_of(part)}]
    kind = str(part.get("type"))
    if (content := _readable(part, param, is_question)) is not None:
        return content
    if kind in MEDIA and not is_question:
        return LEFT_OUT.format(MEDIA[kind])
    raise RequestError(
        f"A message may hold only text, and images for a model that can see, not a part of type {kind[:200]!r}.", param
    )


def question_start(roles: Sequence[object]) -> int:
    """Where the user's newest words begin.

    Those right after a tool's result are not a question: clients put there the media that a result cannot hold.
    """
    start = len(roles)
    while start and roles[start - 1] not in ("assistant", "tool"):
        start -= 1
    return len(roles) if start and roles[start - 1] == "tool" else start


def as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _readable(part: Json, param: str, is_question: bool) -> Content | None:
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _under([part.get("title"), part.get("context")], text)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _under([part.get("title"), part.get("context")], read_content(content, param, is_question))
        case {"type": "search_result"}:
            return _under([part.get("title"), part.get("source")], read_content(part.get("content"), param))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"type": "browser_state"}:
            return as_json({key: part[key] for key in ("tabs", "state_changes") if key in part})
        case {"type": "file", "file": dict(file)}:
            return _file_text(file)
        case {"type": "input_file"}:
            return _file_text(part)
    said = part.get("text", part.get("refusal"))
    return said if isinstance(said, str) else None


def _file_text(file: Json) -> Content | None:
    head, _, encoded = str(file.get("file_data")).partition(";base64,")
    if head.startswith(TEXT_FILE_TYPES):
        with suppress(ValueError):
            return _under([file.get("filename")], decode_text(base64.b64decode(encoded), "The file"))
    return None


def _under(headings: Iterable[object], content: Content) -> Content:
    return joined([*(str(heading) for heading in headings if heading), content], "\n")


def with_plain_messages(model: ServedModel, body: ChatBody) -> ChatBody:
    """Its messages in the one form that the rest reads, whichever of OpenAI's forms they came in."""
    return with_images(model, with_plain_parts(body))


def with_plain_parts(body: ChatBody) -> ChatBody:
    messages = [_in_current_form(message) for message in body.messages]
    start = question_start([message.get("role") for message in messages])
    for index, message in enumerate(messages):
        if isinstance(parts := message.get("content"), list):
            contents = [[part] if is_thinking(part) else _read_part(part, "messages", index >= start) for part in parts]
            messages[index] = message | {"content": [part for content in contents for part in _as_parts(content)]}
    return body.model_copy(update={"messages": messages})


def with_images(model: ServedModel, body: ChatBody) -> ChatBody:
    """Fetched and checked. A model that cannot see refuses them, except for those that its own tools brought."""
    messages = body.messages if model.can_see else _without_results_images(body.messages)
    return body.model_copy(update={"messages": with_images_read(messages, model.image_prompts, model.entry.options)})


def _without_results_images(messages: list[Json]) -> list[Json]:
    """An agent cannot take a result back, so a refusal would end its work. Some put the image right after it."""
    kept, follows_result = [], False
    for message in messages:
        role, parts = message.get("role"), parts_of(message)
        follows_result = role == "tool" or (follows_result and role != "assistant")
        if (follows_result or role == "assistant") and any(map(is_image, parts)):
            noted = [{"type": "text", "text": IMAGE_LEFT_OUT} if is_image(part) else part for part in parts]
            message = message | {"content": noted}
        kept.append(message)
    return kept


def _in_current_form(message: Json) -> Json:
    if message.get("audio"):
        raise unsupported("audio in a message", "messages")
    if message.get("images") and message.get("role") != "assistant":  # as in Ollama's API
        raise unsupported("images beside a message's content", "messages", "Give each as a part of type image_url.")
    if message.get("role") == "function":
        message = message | {"role": "tool", "tool_call_id": message.get("name")}
    if message.get("refusal") and not message.get("content"):
        message = message | {"content": message["refusal"]}
    if isinstance(function := message.get("function_call"), dict) and not message.get("tool_calls"):
        message = message | {"tool_calls": [{"id": function.get("name"), "function": function}], "function_call": None}
    if isinstance(calls := message.get("tool_calls"), list):
        message = message | {"tool_calls": [*map(_function_call, calls)]}
    return message


def _function_call(call: object) -> object:
    match call:
        case {"custom": {"name": name, "input": text}, **others}:
            return others | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
    return call
