"""Request bodies. Clients send fields that we do not know, and nulls: both count as absent."""

from dataclasses import fields
from typing import Any

from pydantic import BaseModel, Field, StrictInt, model_validator

from nybble.engine.sampling_params import MOST_LOGPROBS, SamplingParams
from nybble.errors import RequestError

# Ignoring one of these would give an answer that only looks right.
UNSUPPORTED = (
    "tools",
    "functions",
    "suffix",
    "audio",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "json_schema",
    "regex",
    "allowed_token_ids",
    "bad_words",
    "truncate_prompt_tokens",
    "chat_template",
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel, extra="allow"):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    prompt_logprobs: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body

    def settings(self) -> dict[str, Any]:
        """The fields of SamplingParams that the client gave."""
        extra = self.model_extra or {}
        refused = [name for name in UNSUPPORTED if extra.get(name)]
        if extra.get("tool_choice") == "none":
            refused = [name for name in refused if name != "tools"]
        if (form := extra.get("response_format")) and not (isinstance(form, dict) and form.get("type") == "text"):
            refused.append("response_format")
        if refused:
            raise RequestError(f"This server does not support {refused[0]}.", refused[0], "unsupported_parameter")
        given = {each.name: getattr(self, each.name) for each in fields(SamplingParams)}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        # An empty stop string would match at once. Clients that send one mean none.
        given["stop"] = [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if each]
        return {name: value for name, value in given.items() if value is not None}


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def settings(self) -> dict[str, Any]:
        given = super().settings()
        if self.echo and self.logprobs is not None:
            given["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return given


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def template_options(self) -> dict[str, Any]:
        if taken := {"chat_template", "tokenize", "conversation", "messages", "self"} & set(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {taken.pop()}.", "chat_template_kwargs")
        continues = self.continue_final_message or self.messages[-1].get("prefix") is True
        options = {"add_generation_prompt": self.add_generation_prompt, "continue_final_message": continues}
        return options | self.chat_template_kwargs

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"max_tokens": None, **super().settings(), "logprobs": logprobs}
