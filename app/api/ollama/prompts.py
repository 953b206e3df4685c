"""From Ollama's bodies to an engine request."""

import logging
from bisect import bisect_left
from dataclasses import replace

from nybble.app.api.blocks import G
from nybble.app.api.chat import PreparedChat, prepare_chat, render_chat
from nybble.app.api.chat_utils import with_images, with_plain_parts
from nybble.app.api.ollama.protocol import OllamaChatBody, OllamaGenerateBody, among_text
from nybble.app.api.protocol import ChatBody, CompletionBody, Json, unsupported
from nybble.app.chat.chat_format import ANSWER
from nybble.app.chat.image_parts import is_image, parts_of
from nybble.app.chat.image_prompts import TOO_LONG
from nybble.app.chat.parts import Expected
from nybble.app.conversation import ANSWER_SHARE, dropped_note
from nybble.app.hosting.served import ServedModel
from nybble.engine.images import ImagePrompt, PromptImages
from nybble.errors import RequestError
from nybble.models.cancellation import check_cancelled
from nybble.models.generation_config import OLLAMA_PENALTY_WINDOW
from nybble.models.tokenization.chat_template import QUESTION
from nybble.models.tokenization.ollama.go_functions import GoTemplateError
from nybble.models.tokenization.ollama.go_template import GoTemplate

log = logging.getLogger(__name__)

OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
MAX_TEMPLATE_CHARACTERS = 2**13
# Without loops, and without functions that make text, a stranger's template costs no more than what it writes.
BARRED_WORDS = {"range", "print", "printf", "println", "json", "slice"}
WRITE_IT_OUT = "Write the whole prompt out, and set raw."


def prepare_messages(model: ServedModel, body: OllamaChatBody) -> tuple[PreparedChat, int]:
    """Also gives the number of old messages that it leaves out."""
    chat = with_plain_parts(_with_defaults(model, body.as_chat()))
    num_messages = len(chat.messages)
    try:
        chat = _fitted(model, chat) if body.may_truncate(model.context) else with_images(model, chat)
        prepared = prepare_chat(model, chat)
    except RequestError as error:
        if error.code != TOO_LONG or body.may_truncate(model.context) or len(_turn_starts(chat)) == 1:
            raise
        advice = f"To have the oldest messages left out, set num_ctx to {model.context}, or truncate to true."
        raise RequestError(f"{error} {advice}", error.param, error.code) from None
    if num_dropped := num_messages - len(chat.messages):
        log.info("%s", dropped_note(num_dropped))
    return prepared, num_dropped


def prepare_prompt(model: ServedModel, body: OllamaGenerateBody) -> PreparedChat:
    model.info.limits.check_token_ids("context", body.context)
    if model.info.vision and model.info.vision.placeholder_id in body.context:
        raise RequestError("context cannot bring an earlier image back. Send the whole chat to /api/chat.", "context")
    if model.can_chat and not (body.raw or body.template or body.suffix):
        return _prepare_turn(model, body)
    if body.images:
        model.image_prompts.check_count(len(body.images), "images")
        raise RequestError("images need the model's chat template. Leave out raw, template and suffix.", "images")
    logprobs = body.top_logprobs if body.logprobs else None
    completion = _with_defaults(model, body.translated(CompletionBody, body.sampling_fields() | {"prompt": ""}))
    param, structured = completion.structured_output()
    settings = {"max_tokens": None, **completion.settings(), "logprobs": logprobs, "structured_outputs": structured}
    if body.suffix:
        settings = model.with_infill_stops(settings)
    request = model.prepare(body.context + _plain_prompt(model, body), settings, completion.cache_salt)
    return PreparedChat(request, Expected(), param, model.tokenizer)


def _with_defaults(model: ServedModel, body: G) -> G:
    """Ollama's, for what neither the request nor the model says."""
    defaults = dict(OLLAMA_SAMPLING)
    # A penalty of the model's own keeps its reach, so that it answers alike on every route.
    if body.repetition_penalty not in (None, 1) or body.presence_penalty or body.frequency_penalty:
        defaults["repeat_last_n"] = OLLAMA_PENALTY_WINDOW
    unset = [name for name in defaults if getattr(body, name) is None and name not in model.info.sampling_defaults]
    return body if body.use_beam_search else body.model_copy(update={name: defaults[name] for name in unset})


def _turn_starts(chat: ChatBody) -> list[int]:
    """A turn is a user's message with all that answers it, so no result is parted from its call."""
    questions = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
    return [0, *questions[1:]]


def _fitted(model: ServedModel, chat: ChatBody) -> ChatBody:
    """Without its oldest turns, if the answer needs their room. System messages and the last turn always stay."""
    room = max(min(model.context // ANSWER_SHARE, chat.max_tokens or model.context), 1)
    if model.info.vision:
        chat = _with_few_images(chat, model.info.vision.max_images)
    chat = with_images(model, chat)

    def fits(start: int) -> bool:
        try:
            return len(render_chat(model, _starting_at(chat, start))[1]) + room <= model.context
        except RequestError as error:
            if error.code != TOO_LONG:
                raise
            return False

    starts = _turn_starts(chat)
    if len(starts) == 1 or fits(0):
        return chat
    return _starting_at(chat, starts[bisect_left(starts, True, lo=1, hi=len(starts) - 1, key=fits)])


def _with_few_images(chat: ChatBody, max_images: int) -> ChatBody:
    """Too many are refused unread, so their turns go first."""

    def fits(start: int) -> bool:
        parts = [part for message in _starting_at(chat, start).messages for part in parts_of(message)]
        return sum(map(is_image, parts)) <= max_images

    starts = _turn_starts(chat)
    return _starting_at(chat, starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _starting_at(chat: ChatBody, start: int) -> ChatBody:
    kept = [message for message in chat.messages[:start] if message["role"] == "system"]
    return chat.model_copy(update={"messages": kept + chat.messages[start:]})


def _prepare_turn(model: ServedModel, body: OllamaGenerateBody) -> PreparedChat:
    """After a `context` come the tokens that the template writes after an answer, as if the chat were sent whole."""
    messages: list[Json] = [dict(QUESTION), ANSWER] if body.context else []
    if body.system and body.system not in model.tokenizer.decode(body.context[: model.context]):
        messages.append({"role": "system", "content": body.system})
    messages.append({"role": "user", "content": among_text(body.images, body.prompt)})
    turn = _with_defaults(model, body.translated(ChatBody, body.fields_for(messages)))
    chat = prepare_chat(model, with_images(model, turn))
    if not body.context:
        return chat
    rendered = chat.request.prompt

    def has_answer(end: int) -> bool:
        return ANSWER["content"] in model.tokenizer.decode(rendered[:end])

    prompt = body.context + rendered[bisect_left(range(len(rendered)), True, key=has_answer) :]
    if isinstance(rendered, ImagePrompt):
        shift, images = len(prompt) - len(rendered), rendered.images
        runs = [run._replace(start=run.start + shift, end=run.end + shift) for run in images.runs]
        prompt = ImagePrompt(prompt, PromptImages(runs, images.is_two_way))
    model.info.check(prompt, chat.request.params)
    return chat._replace(request=replace(chat.request, prompt=prompt))


def _plain_prompt(model: ServedModel, body: OllamaGenerateBody) -> list[int]:
    if body.template:
        return model.encode(_rendered(body), add_special_tokens=not body.context)
    if body.system:
        raise RequestError(f"system has no place in a prompt that is no chat. {WRITE_IT_OUT}", "system")
    if body.suffix:
        return model.encode_infill(body.prompt, body.suffix, add_special_tokens=not body.context)
    return model.encode(body.prompt, add_special_tokens=not body.context)


def _rendered(body: OllamaGenerateBody) -> str:
    """By the request's own template, which is in Go's syntax."""
    if len(body.template) > MAX_TEMPLATE_CHARACTERS:
        raise RequestError(f"template may have {MAX_TEMPLATE_CHARACTERS:,} characters. {WRITE_IT_OUT}", "template")
    values = {"System": body.system, "Prompt": body.prompt, "Suffix": body.suffix, "Response": ""}
    try:
        template = GoTemplate(body.template)
        if refused := (template.words & BARRED_WORDS) or (template.fields - {"", *values}):
            raise unsupported(f"{min(refused)} in a request's template", "template", WRITE_IT_OUT)
        for name in ("System", "Prompt", "Suffix"):
            if values[name] and name not in template.fields:
                raise RequestError(f"{name.lower()} has no place in a template without .{name}.", name.lower())
        return template.render(values, check_cancelled, ends_at_response=True)
    except GoTemplateError as error:
        raise RequestError(f"The template cannot be used: {error}.", "template") from None
