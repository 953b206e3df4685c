"""The engine in the caller's own process."""

import operator
import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import count
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Collector, RequestOutput, Update
from nybble.engine.request import Request
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.scheduler import NOT_FINITE
from nybble.errors import EngineError, RequestError
from nybble.models.messages import Message
from nybble.models.tokenizer import NO_TOKENIZER, Tokenizer

# Text, token ids, or vLLM's form: {"prompt": …} or {"prompt_token_ids": …}, with an optional "cache_salt".
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. `model` is a folder or a Hugging Face name; docs/options.md lists the keywords."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if isinstance(options.get("speculative_model"), os.PathLike):
            options["speculative_model"] = os.fspath(options["speculative_model"])
        self._engine = Engine(model, EngineOptions.from_keywords(options))
        self._request_ids, self._lock = count(), threading.Lock()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Without `sampling_params`, the model's own defaults apply."""
        many = _list_prompts(prompts)
        settings = sampling_params or self.get_default_sampling_params()
        settings = [settings] * len(many) if isinstance(settings, SamplingParams) else list(settings)
        if len(settings) != len(many) or not all(isinstance(each, SamplingParams) for each in settings):
            raise RequestError(f"Give one SamplingParams, or one for each of the {len(many)} prompts.")
        requests, collectors = [], {}
        for prompt, params in zip(many, settings, strict=True):
            text, token_ids, salt = self._read_prompt(prompt)
            requests.append(self._engine.new_request(next(self._request_ids), token_ids, params, salt or cache_salt))
            collectors[requests[-1].id] = Collector(text, token_ids, params, self._spell)
        with closing(self._run(requests)) as updates, tqdm(total=len(many), unit="prompt", disable=not use_tqdm) as bar:
            for update in updates:
                collectors[update.request_id].add(update)
                bar.update(update.is_last)
        return [collector.result for collector in collectors.values()]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them. Without `sampling_params`, an answer runs to its end."""
        is_many = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if is_many else [messages]
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        prompts = [self._tokenizer().encode_chat(each, **options) for each in conversations]
        settings = sampling_params or self._engine.info.sampling_params(max_tokens=None)
        return self.generate(prompts, settings, cache_salt=cache_salt, use_tqdm=use_tqdm)

    def logits(self, prompt: Prompt) -> Tensor:
        """float32 [tokens, vocabulary] on the CPU, computed through the paged cache and the back end's kernels."""
        _, token_ids, salt = self._read_prompt(prompt)
        request = self._engine.new_request(next(self._request_ids), token_ids, SamplingParams(max_tokens=0), salt)
        request.num_to_score, request.keeps_logits = len(token_ids), True
        list(self._run([request]))
        logits = torch.stack(request.scores)
        request.scores.clear()
        if not logits.sum().isfinite():
            raise EngineError(NOT_FINITE)
        return logits

    def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.info.sampling_params()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loaded it."""
        return self._tokenizer().inner

    def _run(self, requests: Sequence[Request]) -> Generator[Update, None, None]:
        with self._lock:
            try:
                for request in requests:
                    self._engine.scheduler.add(request)
                while self._engine.has_work:
                    yield from self._engine.step()
            except BaseException:  # Ctrl-C can land in the middle of a step, so no block can be trusted
                self._engine.clear()
                raise

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], str | None]:
        if isinstance(prompt, Mapping):
            forms = [prompt[key] for key in ("prompt", "prompt_token_ids") if key in prompt]
            if len(forms) != 1 or set(prompt) - {"prompt", "prompt_token_ids", "cache_salt"}:
                raise RequestError("A prompt's keys are prompt or prompt_token_ids, and cache_salt.", "prompt")
            return *self._read_prompt(forms[0])[:2], prompt.get("cache_salt")
        if isinstance(prompt, str):
            return prompt, self._tokenizer().encode(prompt) if prompt else [], None
        try:
            return None, [operator.index(token_id) for token_id in prompt], None
        except TypeError:
            raise RequestError("A prompt must be text, or a list of whole token ids.", "prompt") from None

    def _tokenizer(self) -> Tokenizer:
        if self._engine.tokenizer is None:
            raise RequestError(NO_TOKENIZER, "prompt")
        return self._engine.tokenizer

    def _spell(self, token_id: int) -> str | None:
        return self._tokenizer().decode([token_id], skip_special_tokens=False) if self._engine.tokenizer else None


def _list_prompts(prompts: Any) -> list[Any]:
    given = prompts.tolist() if isinstance(prompts, Tensor) else prompts
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    many = list(given)
    return [many] if many and isinstance(many[0], Integral) else many
