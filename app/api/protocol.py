"""Request bodies in OpenAI's shapes, with other servers' fields: aliases of ours, and those that nybble lacks.

Clients send fields that we do not know, and nulls: both count as absent.
"""

import hashlib
import json
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StrictInt, model_validator

from nybble.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from nybble.engine.structured import StructuredOutputsParams
from nybble.errors import RequestError
from nybble.models.tokenization.chat_template import reserved_option

ALIASES = {
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "json_schema": "guided_json",
    "regex": "guided_regex",
}
UNLIMITED = 2**31  # for llama.cpp's negative n_predict. Like any limit, it is lowered to fit the context.
OFF: tuple[Any, ...] = (False, "", [], {})  # False is also 0
# To ignore one of these would give an answer that only looks right. Each has the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    **dict.fromkeys(["audio", "functions", "moderation", "suffix"], OFF),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    **dict.fromkeys(["allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids"], OFF),
    **dict.fromkeys(["chat_template", "prompt_embeds", "truncate_prompt_tokens"], OFF),
    **dict.fromkeys(["guided_grammar", "guided_whitespace_pattern", "structural_tag"], OFF),
    **dict.fromkeys(["repetition_detection", "watermarking", "vllm_xargs", "kv_transfer_params"], OFF),
    **dict.fromkeys(["return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"], OFF),
    **dict.fromkeys(["previous_input_messages", "enable_response_messages"], OFF),
    "include_reasoning": (True,),
    # llama.cpp
    **dict.fromkeys(["dry_multiplier", "dynatemp_range", "mirostat", "xtc_probability", "samplers"], OFF),
    **dict.fromkeys(["grammar", "lora", "n_indent", "response_fields", "image_data"], OFF),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "return_tokens", "reasoning_in_content"], OFF),
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z"], (1,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (-1, 0)),
    **dict.fromkeys(["adaptive_target", "reasoning_budget", "reasoning_budget_tokens"], (-1,)),
    "thinking_budget_tokens": (-1,),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
    # SGLang, Ollama and others
    **dict.fromkeys(["ebnf", "custom_logit_processor", "lora_path", "stop_regex", "return_hidden_states"], OFF),
    **dict.fromkeys(["options", "format", "top_a", "no_repeat_ngram_size"], OFF),
    "separate_reasoning": (True,),
    "thinking_budget": (-1,),
}
T = TypeVar("T")
Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would get a million complaints

MAX_SEQUENCES = 1024  # prompts times n
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids
MAX_TEMPLATE_OPTIONS = 256
NO_BUDGET = -1
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * 2**10


def unsupported(what: str, param: str | None = None, advice: str = "") -> RequestError:
    message = f"This server does not support {what[:200]}. {advice}".rstrip()
    return RequestError(message, param or what.partition(".")[0], "unsupported_parameter")


class LenientModel(BaseModel, extra="allow"):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body

    def refuse(self, *names: str, advice: str = "") -> None:
        for name in filter((self.model_extra or {}).get, names):
            raise unsupported(name, advice=advice)


class RequestBody(LenientModel):
    model: str | None = None
    _has_images: bool = False

    @property
    def has_images(self) -> bool:
        return self._has_images

    def note_images(self) -> None:
        self._has_images = True


class StreamOptions(LenientModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(LenientModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    def structured_output(self) -> Json | None:
        schema = self.json_schema.get("schema", (self.model_extra or {}).get("schema"))  # the second is llama.cpp's
        if schema is None and self.type == "json_schema":
            raise RequestError("A response_format of type json_schema needs json_schema.schema.", "response_format")
        if self.type == "text":
            return None
        return {"json_object": True} if schema is None else {"json": schema}


class GenerationBody(RequestBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    given_salt: str | None = Field(None, alias="cache_salt", max_length=1024)
    user: str | None = None
    safety_identifier: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = Field(None, le=MAX_SEQUENCES)
    best_of: int | None = Field(None, le=MAX_SEQUENCES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[int] | None = Field(None, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: Json | None = Field(None, max_length=MAX_LISTED_TOKENS)
    prompt_logprobs: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, body: Any) -> Any:
        """An alias that contradicts our field stays, for `settings` to find."""
        if not isinstance(body, dict):
            return body
        body = {key: value for key, value in body.items() if value is not None}
        if isinstance(limit := body.get("n_predict"), int) and limit < 0:
            body["n_predict"] = body.get("max_tokens", UNLIMITED)
        for alias, name in ALIASES.items():
            if alias in body and body.setdefault(name, body[alias]) == body[alias]:
                del body[alias]
        return body

    @cached_property
    def cache_salt(self) -> str | None:
        """Only requests with the same salt and the same end user share cached prompts."""
        names = [self.given_salt or None, self.user or self.safety_identifier, self.safety_identifier or self.user]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest() if any(names) else None

    def settings(self) -> dict[str, Any]:
        """The fields of SamplingParams that the client gave, but for structured outputs."""
        extras = self.model_extra or {}
        for alias, name in ALIASES.items():
            if alias in extras:
                raise RequestError(f"{alias} is another name for {name}, and the two differ. Send only one.", alias)
        for name, neutral in UNSUPPORTED.items():
            if name in extras and extras[name] not in neutral:
                raise unsupported(name)
        given = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        # An empty stop string would match at once. Clients that send one mean none.
        stops = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]
        if len(stops) > MAX_STOPS or max(map(len, stops), default=0) > MAX_STOP_LENGTH:
            raise RequestError(f"stop takes up to {MAX_STOPS} texts of up to {MAX_STOP_LENGTH} characters.", "stop")
        given |= {"stop": None if self.stop is None else stops, "structured_outputs": None}
        return {name: value for name, value in given.items() if value is not None}

    def structured_output(self) -> tuple[str, StructuredOutputsParams | None]:
        """What the answer must look like, after the name of the field that says so."""
        given: Json = {
            "response_format": self.response_format and self.response_format.structured_output(),
            "structured_outputs": self.structured_outputs or None,
        }
        for key, value in (("json", self.guided_json), ("regex", self.guided_regex), ("choice", self.guided_choice)):
            given[f"guided_{key}"] = None if value is None else {key: value}
        names = [name for name, value in given.items() if value is not None]
        if not names:
            return "", None
        if len(names) > 1:
            raise RequestError(f"{names[0]} and {names[1]} each give the answer a form. Send only one.", names[1])
        [name] = names
        check_schema_size(given[name], name)
        try:
            structured = StructuredOutputsParams.of(given[name])
            structured.rule()
        except RequestError as error:
            raise RequestError(str(error), name) from None
        if structured.grammar is not None:
            message = "This server does not take a grammar. Give a JSON schema, a regex or choices."
            raise RequestError(message, name, "unsupported_parameter")
        return name, structured


class CompletionBody(GenerationBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        if len(self.prompt) * max(self.best_of or 1, self.n or 1) > MAX_SEQUENCES:
            raise RequestError(f"A request may have up to {MAX_SEQUENCES} prompts times n. Split it.", "prompt")
        return self.prompt

    def settings(self) -> dict[str, Any]:
        self.refuse("tools", "documents", advice="They need a chat.")
        self.refuse("top_logprobs", advice="In a completion, logprobs gives their number.")
        if (self.model_extra or {}).get("thinking_token_budget", NO_BUDGET) != NO_BUDGET:
            raise unsupported("thinking_token_budget", advice="It needs a chat.")
        if self.echo and self.suffix:
            raise unsupported("echo with a suffix", "echo", "The prompt's tokens would not be the echoed text.")
        given = super().settings()
        if self.echo and self.logprobs is not None:
            given["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return given


class ChatBody(GenerationBody):
    messages: Many[Json] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    tools: Many[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({}, max_length=MAX_TEMPLATE_OPTIONS)
    documents: Many[str | Json] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Other servers' switches for reasoning.
    reasoning: Json = {}
    thinking: Json = {}
    think: bool | str | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int = Field(NO_BUDGET, ge=NO_BUDGET)

    def template_options(self) -> dict[str, Any]:
        if taken := reserved_option(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {taken}.", "chat_template_kwargs")
        continues = self.continue_final_message or self.messages[-1].get("prefix") is True
        options: Json = {"add_generation_prompt": self.add_generation_prompt, "continue_final_message": continues}
        if self.documents:
            options["documents"] = self.documents
        return options | self._reasoning_options() | self.chat_template_kwargs

    def max_reasoning_tokens(self) -> int | None:
        """The least of vLLM's, Anthropic's and OpenRouter's fields."""
        budgets = [] if self.thinking_token_budget == NO_BUDGET else [self.thinking_token_budget]
        for param, key in (("thinking", "budget_tokens"), ("reasoning", "max_tokens")):
            budget = getattr(self, param).get(key)
            if budget is None:
                continue
            if type(budget) is not int or budget < 0:
                raise RequestError(f"{param}.{key} must be a whole number, 0 or more.", param)
            budgets.append(budget)
        return min(budgets, default=None)

    def _reasoning_options(self) -> Json:
        efforts = [self.reasoning_effort, self.reasoning.get("effort"), self.think]
        switches = [self.enable_thinking, self.reasoning.get("enabled"), self.think]
        switches.append(self.thinking["type"] != "disabled" if "type" in self.thinking else None)
        effort = next((effort for effort in efforts if effort and isinstance(effort, str)), None)
        is_on = next((switch for switch in switches if isinstance(switch, bool)), None)
        if is_on is False:
            effort = "none"
        if effort:
            return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {"enable_thinking": True} if is_on else {}

    def settings(self) -> dict[str, Any]:
        self.refuse("echo", advice="In a chat, ask for prompt_logprobs.")
        self.refuse("add_special_tokens", advice="In a chat, the template writes them.")
        if self.reasoning.get("exclude"):
            raise unsupported("reasoning.exclude")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"max_tokens": None, **super().settings(), "logprobs": logprobs}


class TokenizeBody(RequestBody):
    """Give `prompt`, or `messages` with any other fields of a chat."""

    prompt: str | None = None
    messages: Many[Json] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(RequestBody):
    tokens: Many[StrictInt]


def check_schema_size(schema: object, param: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"A schema to enforce may take up to {MAX_SCHEMA_BYTES >> 10} KiB. Shorten {param}.", param)
