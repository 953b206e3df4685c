"""One prompt through two models, as the engine serves them. Only one is in memory at a time.

Each answers greedily. Then each reads the other's answer, which shows where it would have chosen another token. Along
the first one's answer, their whole distributions give the KL divergence.
"""

import gc
import time
from codecs import getincrementaldecoder
from collections.abc import Callable, Sequence

from torch import Tensor

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.ui.compare.comparison import CACHE_TOKENS, ModelComparison, Side
from nybble.engine.engine import Engine
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import NO_TOKENIZER

MAX_PROMPT_TOKENS = 1024  # it is read up to three times, while all other requests wait


class ComparedModel:
    def __init__(self, entry: ModelEntry, text: str) -> None:
        gc.collect()  # the one before
        self._engine = engine = Engine(entry.source, entry.options.without_disk_cache(), entry.chat_template)
        if engine.tokenizer is None:
            raise RequestError(f"{entry.name}: {NO_TOKENIZER}")
        self.tokenizer = tokenizer = engine.tokenizer
        as_chat = tokenizer.has_chat_template
        self.prompt = tokenizer.encode_chat([{"role": "user", "content": text}]) if as_chat else tokenizer.encode(text)
        if len(self.prompt) > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"The prompt has {len(self.prompt):,} tokens, and a comparison takes up to {MAX_PROMPT_TOKENS:,}. "
                "Shorten it, or measure a long text with `nybble eval`."
            )
        self.end_token_ids = engine.info.end_token_ids
        self.room = engine.info.limits.max_model_len - len(self.prompt)
        self.vocabulary = engine.info.limits.vocab_size, tokenizer.inner.get_vocab()

    def answer(self, max_tokens: int, side: Side, on_text: Callable[[], None]) -> list[int]:
        engine = self._engine
        token_ids: list[int] = []
        times: list[float] = []
        engine.warm_up()
        start_s = time.perf_counter()
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        # Without its marks, reasoning would run into the answer.
        marks = frozenset(self.tokenizer.special_tokens) - self.end_token_ids
        engine.add_request(0, self.prompt, params, shown_token_ids=marks)
        while engine.has_work:
            for update in engine.step():
                if update.error:
                    raise update.error
                times.append(time.perf_counter())
                token_ids += [choice.token_id for choice in update.choices]
                side.text += update.text
                on_text()
        side.num_tokens = len(token_ids)
        side.first_token_s = times[0] - start_s
        side.tokens_per_s = (len(token_ids) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
        side.weight_bytes = engine.stats()["weight_bytes"]
        side.cache_bytes = self._cache_bytes()
        return token_ids

    def read(self, answer: Sequence[int]) -> Tensor:
        """[tokens, vocabulary]: the logits from which it would choose each token of the answer that it has room for."""
        token_ids = [*self.prompt, *answer[: self.room]][:-1]
        # With Gemma's vocabulary the prompt's own logits would take 1 GB.
        return self._engine.logits(token_ids, start=len(self.prompt) - 1)

    def spell(self, token_id: int) -> bytes:
        return b" [end]" if token_id in self.end_token_ids else self.tokenizer.token_bytes(token_id)

    def _cache_bytes(self) -> int:
        """Of one sequence. A layer with a window keeps only that much, and a recurrent one only its state."""
        model = self._engine.model
        layers = zip(self._engine.cache_specs, [spec.window for spec in model.attention_specs], strict=True)
        paged = sum(spec.bytes_per_token * min(window or CACHE_TOKENS, CACHE_TOKENS) for spec, window in layers)
        return paged + sum(spec.num_bytes for spec in model.state_specs)


def run(
    entries: Sequence[ModelEntry], text: str, max_tokens: int, comparison: ModelComparison, on_progress: Callable
) -> None:
    """Fills `comparison` in, and passes it to `on_progress` whenever it has changed."""

    def show(activity: str | None = None) -> None:
        comparison.activity = activity or comparison.activity
        on_progress(comparison)

    side_a, side_b = comparison.sides
    show("Loading A")
    model = ComparedModel(entries[0], text)
    show("A is answering")
    first = model.answer(max_tokens, side_a, show)
    show()
    vocabulary = model.vocabulary
    first_logits = model.read(first)
    del model

    show("Loading B")
    model = ComparedModel(entries[1], text)
    show("B is answering")
    second = model.answer(max_tokens, side_b, show)
    comparison.has_other_tokens = not _share_tokens(vocabulary, model.vocabulary)
    show()
    if comparison.has_other_tokens:
        return
    logits = model.read(first)
    kl = _kl_by_token(first_logits, logits)
    # What B really chose counts for more than its reading, whose sums may round another way in a near tie.
    choices = _choices(first, second, logits)
    side_a.tokens = _marked(model, first, choices)
    comparison.kl = max(sum(kl) / len(kl), 0)
    comparison.num_compared = len(kl)
    comparison.num_agreed = sum(ours == theirs for ours, theirs in zip(first, choices, strict=False))
    del model

    if first != second:
        show("Loading A again, to read B's answer")
        model = ComparedModel(entries[0], text)
        side_b.tokens = _marked(model, second, _choices(second, first, model.read(second)))
    show()


def _share_tokens(first: tuple[int, dict[str, int]], second: tuple[int, dict[str, int]]) -> bool:
    """Some quantizers add a padding token, which no answer has."""
    smaller, larger = sorted((first[1], second[1]), key=len)
    return first[0] == second[0] and smaller.items() <= larger.items()


def _kl_by_token(first: Tensor, second: Tensor) -> list[float]:
    rows = ((p.double().log_softmax(0), q.double().log_softmax(0)) for p, q in zip(first, second, strict=False))
    return [float((p.exp() * (p - q)).sum()) for p, q in rows]


def _choices(answer: Sequence[int], own_answer: Sequence[int], logits: Tensor) -> list[int]:
    choices = logits.argmax(1).tolist()
    for index, (token_id, own) in enumerate(zip(answer[: len(choices)], own_answer, strict=False)):
        choices[index] = own
        if own != token_id:
            break
    return choices


def _marked(model: ComparedModel, answer: Sequence[int], choices: Sequence[int]) -> list[tuple[str, str | None]]:
    """Each token's text, and the other model's token where that is another."""
    pieces: list[tuple[str, str | None]] = []
    decoder = getincrementaldecoder("utf-8")("replace")
    other = None
    for index, token_id in enumerate(answer):
        if index < len(choices) and choices[index] != token_id:
            other = other or model.spell(choices[index]).decode(errors="replace")
        is_hidden = token_id in model.end_token_ids and other is None
        # A token may be a part of a character, which then shows with its last part.
        if text := decoder.decode(b"" if is_hidden else model.spell(token_id), index == len(answer) - 1):
            pieces.append((text, other))
            other = None
    return pieces
