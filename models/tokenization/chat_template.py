"""Runs a chat template, with each message's content in a form that the template reads."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from nybble.display import printable
from nybble.errors import OptionError, RequestError
from nybble.models.cancellation import check_cancelled
from nybble.models.tokenization.escaping import unescape
from nybble.models.tokenization.messages import MARK_PREFIX, JoinedText, Message, parts_with_images

END_OF_THOUGHT = re.compile(r"</[\w:|]*think[\w:|]*>|\[/THINK\]")
GEMMA_CHANNEL = ("<|channel>", "<channel|>")
# Those of Gemma 4, Command and Apertus.
OTHER_REASONING_TAGS = (
    GEMMA_CHANNEL,
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)
MAX_RENDER_S = 10  # some templates take time that is quadratic in the messages
MAX_REASON_LENGTH = 400
PROBE_WORDS = ["ProbeFirst", "ProbeSecond"]
PROBE_CALL = {"id": "Probe0123", "type": "function", "function": {"name": "probe", "arguments": {}}}
QUESTION = {"role": "user", "content": "ProbeQuestion"}
PROBE_CONTEXTS: dict[str, tuple[list[Message], list[Message]]] = {  # what stands before and after a role's message
    "user": ([], []),
    "system": ([], [QUESTION]),
    "assistant": ([QUESTION], [QUESTION]),
    "tool": ([QUESTION, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}], []),
}
IMAGE_PARTS = "image_parts"  # the option under which the marks in a user's message reach the template as images
RESERVED_OPTIONS = ("chat_template", "tokenize", "conversation", "messages", "tools", "self", IMAGE_PARTS)
SANDBOX_HOOKS = ("getattr", "getitem", "call")
_deadline_s = ContextVar("deadline_s", default=math.inf)


class ContentForms(NamedTuple):
    """A template that reads neither is given a list of one part."""

    text: bool = True
    parts: bool = False  # it shows every part of a list


class ChatTemplate:
    def __init__(self, inner: Any, source: str | None) -> None:
        """With no `source`, it is the tokenizer's own."""
        self._inner, self._source = inner, source

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """transformers runs it in Jinja's sandbox."""
        return self._render(messages, self._forms, options)

    def _render(self, messages: Sequence[Message], forms: dict[str, ContentForms], options: dict[str, Any]) -> str:
        usual = forms.get("user", ContentForms())
        has_images = options.pop(IMAGE_PARTS, False)
        shaped = [_shaped(message, forms.get(message["role"], usual), has_images) for message in messages]
        try:
            with _interruptible(self._inner.get_chat_template(self._source, options.get("tools")), MAX_RENDER_S):
                return self._inner.apply_chat_template(shaped, chat_template=self._source, tokenize=False, **options)
        except RenderTimeout:
            raise too_slow(len(messages)) from None
        except Exception as error:  # a template may raise anything
            raise refused_by_template(error) from None

    @cached_property
    def _forms(self) -> dict[str, ContentForms]:
        """By role. One that the template never shows is left out, and treated as the user's."""
        forms: dict[str, ContentForms] = {}
        for role in PROBE_CONTEXTS:
            text = self._shows(role, ContentForms(True, False), forms)
            parts = self._shows(role, ContentForms(False, True), forms)
            if text or parts or self._shows(role, ContentForms(False, False), forms):
                forms[role] = ContentForms(text, parts)
        return forms

    def _shows(self, role: str, form: ContentForms, known: dict[str, ContentForms]) -> bool:
        before, after = PROBE_CONTEXTS[role]
        message = {"role": role, "content": JoinedText.of(PROBE_WORDS), "tool_call_id": PROBE_CALL["id"]}
        try:
            text = self._render([*before, message, *after], known | {role: form}, {})
        except RequestError as error:
            if error.code:  # out of time: that says nothing about the template, and the answer would be kept
                raise
            return False
        is_dumped = re.search(rf"""['"]text['"]: ?['"]{PROBE_WORDS[0]}""", text)
        return all(word in text for word in PROBE_WORDS) and (form.text or not is_dumped)


def reserved_option(keys: Iterable[str], *others: str) -> str | None:
    """The first that would steer transformers or the server, and not the template."""
    return next((key for key in keys if key in (*RESERVED_OPTIONS, *others) or key.startswith("return_")), None)


def check_default_options(keys: Iterable[str]) -> None:
    if key := reserved_option(keys, "add_generation_prompt", "continue_final_message", "documents"):
        raise OptionError(f"--default-chat-template-kwargs cannot set {key}. Leave it out.")


def too_slow(num_messages: int) -> RequestError:
    message = f"The chat template needs more than {MAX_RENDER_S} s for these {num_messages:,} messages. Send fewer."
    return RequestError(message, "messages", "context_length_exceeded")


def refused_by_template(error: Exception) -> RequestError:
    reason = unescape(str(error)[:MAX_REASON_LENGTH])
    return RequestError(f"The chat template refused these messages: {printable(' '.join(reason.split()))}", "messages")


def reasoning_tags(template: str) -> tuple[str, str] | None:
    """Not from a rendering: many templates name these only to cut the reasoning out of earlier turns."""
    for tags in OTHER_REASONING_TAGS:
        if all(tag in template for tag in tags):
            return tags
    found = END_OF_THOUGHT.search(template)
    if found:
        return found[0].replace("/", "", 1), found[0]
    return ("<think>", "</think>") if "<think>" in template else None  # it only opens the reasoning


def _shaped(message: Message, forms: ContentForms, has_images: bool) -> Message:
    content = message["content"]
    if has_images and forms.parts and message["role"] == "user" and MARK_PREFIX in content:
        return {**message, "content": parts_with_images(content)}
    if forms.parts and isinstance(content, JoinedText) and content.parts:
        return {**message, "content": [{"type": "text", "text": part} for part in content.parts]}
    return {**message, "content": str(content) if forms.text else [{"type": "text", "text": str(content)}]}


class RenderTimeout(BaseException):
    """No Exception: some of Jinja's tests catch those, and would go on with a wrong result."""


@contextmanager
def _interruptible(template: str, limit_s: float) -> Iterator[None]:
    """Ends `template` if transformers renders it for too long within this block, or its request is cancelled.

    Jinja's sandbox sends every look-up and call through its environment. The template is stopped there, between two of
    its own steps, where no lock is held and nothing shared is half made.
    """
    # transformers keeps one environment for each template, and hands it nothing but plain data that could check.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(template).environment
    for name in SANDBOX_HOOKS:
        if name not in vars(environment):
            setattr(environment, name, _checking(getattr(environment, name)))
    token = _deadline_s.set(time.monotonic() + limit_s)
    try:
        yield
    finally:
        _deadline_s.reset(token)


def _checking(step: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        check_cancelled()
        if time.monotonic() > _deadline_s.get():
            raise RenderTimeout
        return step(*arguments, **keywords)

    return checked
