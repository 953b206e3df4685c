"""The routes that only count or show tokens."""

from nybble.app.api.blocks import TranslatedBody
from nybble.app.api.chat import render_chat
from nybble.app.api.chat_utils import with_plain_messages
from nybble.app.api.completions import prompt_tokens
from nybble.app.api.logprobs import TokenDecoder
from nybble.app.api.protocol import ChatBody, CompletionBody, DetokenizeBody, Json, TokenizeBody
from nybble.app.api.validation import validate
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError

# Or the context, if that is more. A client counts in order to learn that a text is too long.
MAX_COUNTED_TOKENS = 2**18


def tokenize(model: ServedModel, body: TokenizeBody) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    if body.prompt is None:
        tokens = _tokens(model, validate(ChatBody, body.model_dump()))
    else:
        tokens = model.encode(body.prompt, body.add_special_tokens, _max_tokens(model))
    texts = [*map(TokenDecoder(model).token_text, tokens)] if body.return_token_strs else None
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context, "token_strs": texts}


def detokenize(model: ServedModel, body: DetokenizeBody) -> Json:
    if len(body.tokens) > _max_tokens(model):
        raise RequestError(f"tokens may list up to {_max_tokens(model):,} ids.", "tokens")
    model.info.limits.check_token_ids("tokens", body.tokens)
    return {"prompt": model.tokenizer.decode(body.tokens, skip_special_tokens=False)}


def tokenizer_info(model: ServedModel) -> Json:
    tokenizer = model.tokenizer
    named = {name: getattr(tokenizer.inner, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return named | {"chat_template": tokenizer.chat_template_text or None, "model_max_length": model.context}


def render(model: ServedModel, body: CompletionBody | ChatBody | TranslatedBody) -> Json:
    """Of several prompts, the first: a router wants one prefix to place a request by."""
    return {"token_ids": _tokens(model, body)}


def count_tokens(model: ServedModel, body: TranslatedBody) -> Json:
    return {"input_tokens": len(_tokens(model, body))}


def _max_tokens(model: ServedModel) -> int:
    return max(model.context, MAX_COUNTED_TOKENS)


def _tokens(model: ServedModel, body: CompletionBody | ChatBody | TranslatedBody) -> list[int]:
    if isinstance(body, CompletionBody):
        return prompt_tokens(model, body, body.prompts()[0], _max_tokens(model))
    chat = body.as_chat() if isinstance(body, TranslatedBody) else body
    return render_chat(model, with_plain_messages(model, chat), _max_tokens(model))[1]
