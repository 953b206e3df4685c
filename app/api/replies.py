"""Updates in OpenAI's shapes. A whole answer is its updates merged, so streamed and plain replies cannot differ."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nybble.app.client import EngineClient, Job
from nybble.engine.outputs import Choice, Update

Json = dict[str, Any]


def merge(updates: Sequence[Update]) -> Update:
    """Of one sequence."""
    choices, text = [each for update in updates for each in update.choices], "".join(each.text for each in updates)
    return replace(updates[-1], choices=choices, text=text)


class Reply:
    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, client: EngineClient, model: str, jobs: list[Job]) -> None:
        self.client, self.jobs = client, jobs
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._num_generated = 0
        self._num_cached: dict[int, int] = {}
        self._prompt_choices: dict[int, Sequence[Choice]] = {}
        self._started: set[int] = set()

    def count(self, job: int, update: Update) -> None:
        self._num_generated += len(update.choices)
        self._num_cached[job] = update.num_cached_tokens
        if update.prompt_choices is not None:
            self._prompt_choices[job] = update.prompt_choices

    def usage(self) -> Json:
        num_prompt = sum(len(job.prompt) for job in self.jobs)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_generated,
            "total_tokens": num_prompt + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached.values())},
        }

    def chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.CHUNK_OBJECT, "choices": choices}

    def whole(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, "usage": self.usage()}

    def choice(self, job: int, update: Update, streaming: bool) -> Json:
        params = self.jobs[job].params
        index = job * params.n + update.index
        is_first = index not in self._started
        self._started.add(index)
        content = self.content(job, index, update, is_first, streaming)
        if is_first and params.prompt_logprobs is not None:
            content["prompt_logprobs"] = [None, *map(self._by_token_id, self._prompt_choices[job])]
        if not self.client.has_tokenizer:  # there is no text, so this is the answer
            content["token_ids"] = [each.token_id for each in update.choices]
        return {"index": index, **content, "finish_reason": update.finish_reason, "stop_reason": update.stop_reason}

    def content(self, job: int, index: int, update: Update, is_first: bool, streaming: bool) -> Json:
        raise NotImplementedError

    def spell(self, token_id: int) -> str:
        if not self.client.has_tokenizer:
            return f"token_id:{token_id}"
        data = self.client.tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:  # a part of a character, as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _by_token_id(self, choice: Choice) -> Json:
        ranked = [(*pair, rank) for rank, pair in enumerate(choice.top, 1)]
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self.spell(token_id)}
            for token_id, logprob, rank in [(choice.token_id, choice.logprob, choice.rank), *ranked]
        }


class ChatReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def content(self, job: int, index: int, update: Update, is_first: bool, streaming: bool) -> Json:
        # The role goes with the first token. Sent earlier, it would be taken for the time to first token.
        message = {"role": "assistant", "content": update.text} if is_first else {"content": update.text}
        logprobs = None
        if self.jobs[job].params.logprobs is not None:
            rated = [
                {**self._rated(each.token_id, each.logprob), "top_logprobs": [self._rated(*pair) for pair in each.top]}
                for each in update.choices
            ]
            logprobs = {"content": rated}
        return {"delta" if streaming else "message": message, "logprobs": logprobs}

    def _rated(self, token_id: int, logprob: float) -> Json:
        data = list(self.client.tokenizer.token_bytes(token_id))
        return {"token": self.spell(token_id), "logprob": logprob, "bytes": data}


class CompletionReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, client: EngineClient, model: str, jobs: list[Job], echoes: list[str] | None) -> None:
        super().__init__(client, model, jobs)
        self._echoes, self._offsets = echoes, Counter[int]()

    def content(self, job: int, index: int, update: Update, is_first: bool, streaming: bool) -> Json:
        echo = self._echoes[job] if self._echoes and is_first else None
        logprobs = None
        if self.jobs[job].params.logprobs is not None:
            choices = [*(() if echo is None else self._prompt_choices[job]), *update.choices]
            logprobs = self._logprobs(index, choices, [] if echo is None else self.jobs[job].prompt[:1])
        return {"text": (echo or "") + update.text, "logprobs": logprobs}

    def _logprobs(self, index: int, choices: list[Choice], unrated: list[int]) -> Json:
        tokens, offsets = [*map(self.spell, unrated), *(self.spell(each.token_id) for each in choices)], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += _num_characters(token)
        nothing = [None] * len(unrated)
        return {
            "tokens": tokens,
            "token_logprobs": [*nothing, *(each.logprob for each in choices)],
            "top_logprobs": [*nothing, *map(self._by_spelling, choices)],
            "text_offset": offsets,
        }

    def _by_spelling(self, choice: Choice) -> dict[str, float]:
        """Two tokens may be spelled alike, and the likelier comes first."""
        rated: dict[str, float] = {}
        for token_id, logprob in [*choice.top, (choice.token_id, choice.logprob)]:
            rated.setdefault(self.spell(token_id), logprob)
        return rated


def _num_characters(token: str) -> int:
    """A character in pieces counts with its first byte."""
    if not token.startswith("bytes:\\x"):
        return len(token)
    return sum(pair[:1] not in "89ab" for pair in token.split("\\x")[1:])
