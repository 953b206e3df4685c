"""What the sampler is told about each row, as bytes for one buffer. It all follows from the tokens so far."""

import math
from array import array
from collections import abc
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine.request import Request, Sequence
from nybble.kernels.backend import NUM_ADJUSTING_LISTS, Adjustments, Sampling

MAX_TEMPERATURE = 1e30  # it must stay finite in float32
LAST_RESORT = -1e9  # the logit of a barred token under a grammar, which may leave nothing else
FLOATS, NO_KEY = Struct("4f"), bytes(8)
GREEDY, NO_PENALTIES = FLOATS.pack(0, 0, 1, 0), FLOATS.pack(1, 0, 0, 0)
NO_LISTS = (array("i"),) * NUM_ADJUSTING_LISTS

# One token to sample: the one that follows this sequence and then this draft.
# A draft that is still on the device has negative ids. Penalties then leave it out, and no grammar applies.
SampleRow = tuple[Sequence, abc.Sequence[int]]


class RequestSettings:
    """What is the same for all of a request's rows."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        params = request.params
        top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        self.is_random = not params.is_greedy
        self.seed = b"%x %%x %%x" % request.seed  # then a sample and a position
        self.truncation = self.is_random and top_k > 0, self.is_random and params.top_p < 1
        temperature = min(params.temperature, MAX_TEMPERATURE)
        self.sampling = FLOATS.pack(temperature, top_k, params.top_p, params.min_p) if self.is_random else GREEDY
        has_grammar = any(sequence.matcher for sequence in request.sequences)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self.penalties = FLOATS.pack(*penalties, LAST_RESORT if has_grammar else -math.inf)
        self.counts_prompt = params.repetition_penalty != 1
        self.counts_answer = penalties != (1, 0, 0)
        self.biases = _bias_lists(params.logit_bias or {})
        self.may_adjust = bool(
            self.counts_answer or params.logit_bias or has_grammar or params.min_tokens or request.token_rules
        )
        self.num_top, self.is_beam = params.logprobs, params.use_beam_search


class SamplingShape(NamedTuple):
    num_rows: int
    has_top_k: bool
    has_top_p: bool
    is_adjusted: bool


class SamplingMetadata:
    def __init__(self, rows: abc.Sequence[SampleRow], vocab_size: int, max_list_entries: float = math.inf) -> None:
        """As many of the rows as it takes to pass `max_list_entries`."""
        self.settings = [sequence.request.sampler_settings or _settings(sequence, vocab_size) for sequence, _ in rows]
        self.lists: dict[int, tuple[array[int], ...]] = {}  # by row; see `Adjustments`
        for index in [index for index, settings in enumerate(self.settings) if settings.may_adjust]:
            if any(lists := _lists(rows[index], self.settings[index])):
                self.lists[index] = lists
                max_list_entries -= sum(map(len, lists))
            if max_list_entries < 0:
                del self.settings[index + 1 :]
                break
        self.noise_keys = [
            _noise_key(settings, sequence, len(sequence.token_ids) + len(draft)) if settings.is_random else NO_KEY
            for (sequence, draft), settings in zip(rows, self.settings, strict=False)
        ]
        distinct = {settings.truncation for settings in self.settings}
        has_top_k, has_top_p = any(top_k for top_k, _ in distinct), any(top_p for _, top_p in distinct)
        self.shape = SamplingShape(len(self.settings), has_top_k, has_top_p, bool(self.lists))

    def pack(self, hidden_rows: abc.Sequence[int], shape: SamplingShape) -> Tensor:
        """Rows of the shape beyond these are greedy."""
        num_padded = shape.num_rows - len(self.settings)
        parts: list = [settings.sampling for settings in self.settings]
        parts += [GREEDY * num_padded, *self.noise_keys, NO_KEY * num_padded]
        parts += [array("i", hidden_rows), bytes(4 * num_padded)]
        if shape.is_adjusted:
            lists = [entries for row in range(shape.num_rows) for entries in self.lists.get(row, NO_LISTS)]
            parts += [*[settings.penalties for settings in self.settings], NO_PENALTIES * num_padded]
            parts += [array("i", accumulate(map(len, lists), initial=0)), *filter(None, lists)]
        return torch.frombuffer(bytearray().join(parts), dtype=torch.int32)


def noise_keys(sequence: Sequence, start: int, count: int) -> bytes:
    """For the tokens at these positions, of a sequence that has been sampled."""
    settings = sequence.request.sampler_settings
    if not settings.is_random:
        return NO_KEY * count
    return b"".join([_noise_key(settings, sequence, position) for position in range(start, start + count)])


def _noise_key(settings: RequestSettings, sequence: Sequence, position: int) -> bytes:
    """A seeded answer is thus the same in any batch and after preemption, and a draft model shares the noise."""
    place = settings.seed % (sequence.index, position)
    return blake2b(place, digest_size=8).digest()[::-1]


def _settings(sequence: Sequence, vocab_size: int) -> RequestSettings:
    sequence.request.sampler_settings = RequestSettings(sequence.request, vocab_size)
    return sequence.request.sampler_settings


def _lists(row: SampleRow, settings: RequestSettings) -> "tuple[array[int], ...]":
    sequence, draft = row
    request, num_generated = sequence.request, sequence.num_generated + len(draft)
    is_known = not draft or draft[0] >= 0
    draft = draft if is_known else ()
    prompt, answer, barred, *_, allowed = NO_LISTS
    if settings.counts_answer:
        window = request.params.repeat_last_n
        start = max(len(sequence.token_ids) + len(draft) - window, 0) if window >= 0 else 0
        answer = sequence.token_ids[max(start, request.num_prompt_tokens) :]
        answer.extend(draft[max(start - len(sequence.token_ids), 0) :])
        if settings.counts_prompt:
            prompt = sequence.token_ids[start : request.num_prompt_tokens]
    if num_generated < request.params.min_tokens:
        barred = array("i", request.end_token_ids)
    biases = settings.biases
    if (rules := request.token_rules) and is_known:
        token_ids = sequence.token_ids + array("i", draft) if draft else sequence.token_ids
        barred = barred + array("i", rules.barred(token_ids, request.num_prompt_tokens, request.end_token_ids))
        if added := rules.biases(token_ids):
            added.update(request.params.logit_bias)
            biases = _bias_lists(added)
    if sequence.matcher and is_known and not sequence.finish_reason:
        allowed = array("i", sequence.matcher.allowed_after(draft) or b"")
    return prompt, answer, barred, *biases, allowed


def _bias_lists(biases: Mapping[int, float]) -> "tuple[array[int], array[int]]":
    return array("i", biases), array("i", array("f", biases.values()).tobytes())


def count_integers(num_rows: int, num_list_entries: int) -> int:
    return (11 + NUM_ADJUSTING_LISTS) * num_rows + 1 + num_list_entries


def view(buffer: Tensor, shape: SamplingShape) -> tuple[Tensor, Sampling, Adjustments | None]:
    """Of what `SamplingMetadata.pack` wrote: the rows of the hidden states, and what the back end takes."""
    count = shape.num_rows
    settings, keys, rows, rest = buffer.split_with_sizes([4 * count, 2 * count, count, len(buffer) - 7 * count])
    sampling = Sampling(_floats(settings), keys.view(torch.int64), shape.has_top_k, shape.has_top_p)
    if not shape.is_adjusted:
        return rows, sampling, None
    penalties, list_starts, lists = rest.tensor_split([4 * count, (4 + NUM_ADJUSTING_LISTS) * count + 1])
    return rows, sampling, Adjustments(_floats(penalties), list_starts, lists)


def _floats(integers: Tensor) -> Tensor:
    return integers.view(torch.float32).view(-1, 4)
