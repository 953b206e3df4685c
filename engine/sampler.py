"""From logits to tokens. A row's result depends on that row alone."""

import math
from collections.abc import Iterable
from collections.abc import Sequence as Items
from hashlib import blake2b
from struct import Struct
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from nybble.engine.outputs import Choice
from nybble.engine.request import Request, Sequence
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.search import num_beam_candidates
from nybble.kernels.backend import Backend, Sampling
from nybble.kernels.memory import upload
from nybble.kernels.streams import Download
from nybble.kernels.weights import row_slices

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
HIGHEST_TEMPERATURE = 1e30  # it must stay finite in float32
LAST_RESORT = -1e9  # the logit of an end that comes too early, since a grammar may leave nothing else
ROW, NO_KEY = Struct("4f"), bytes(8)


class RowSettings(NamedTuple):
    packed: bytes
    is_random: bool = False
    has_top_k: bool = False
    has_top_p: bool = False


GREEDY = RowSettings(ROW.pack(0, 0, 1, 0))


class Draw(NamedTuple):
    """One token to choose: the one that follows the sequence, then `draft`, and then `unseen`."""

    sequence: Sequence
    sample: int
    draft: Items[int] = ()
    unseen: tuple[Tensor, int] | None = None  # a token that is still on the device: some step's choices, and its row

    @property
    def params(self) -> SamplingParams:
        return self.sequence.request.params

    @property
    def position(self) -> int:
        return len(self.sequence.token_ids) + len(self.draft) + (self.unseen is not None)

    @property
    def noise_key(self) -> bytes:
        """A seeded answer is thus the same in any batch and after preemption, and a draft model shares the noise."""
        place = self.sequence.request.seed, self.sample, self.position
        return blake2b(b"%x %x %x" % place, digest_size=8).digest()[::-1]

    @property
    def is_too_short_to_end(self) -> bool:
        request = self.sequence.request
        return self.position - request.num_prompt_tokens < request.params.min_tokens


class Ratings:
    """These tokens' logprobs, with their rank and the likeliest tokens where `num_top` is not None."""

    def __init__(self, logits: Tensor, log_totals: Tensor, token_ids: Tensor, num_top: Items[int | None]) -> None:
        def logprobs(values: Tensor) -> Tensor:
            return (values - log_totals[:, None]).clamp_min_(LOWEST_LOGPROB)

        own = logits.gather(1, token_ids[:, None])
        parts = [token_ids, logprobs(own)[:, 0]]
        if counts := [count for count in num_top if count is not None]:
            slices = row_slices(*logits.shape) if logits.is_cpu else [slice(None)]
            ranks = torch.cat([(logits[rows] > own[rows]).count_nonzero(1) for rows in slices]) + 1
            values, ids = logits.topk(min(max(counts), logits.shape[1]))
            parts += [ranks, ids, logprobs(values)]
        self._parts, self._num_top = Download(parts), num_top

    def choices(self) -> list[Choice]:
        token_ids, logprobs, *details = self._parts.lists()
        choices = list(map(Choice, token_ids, logprobs))
        if not details:
            return choices
        return [
            choice if count is None else choice._replace(rank=rank, top=list(zip(ids, values, strict=True))[:count])
            for choice, count, rank, ids, values in zip(choices, self._num_top, *details, strict=True)
        ]


class Choosing:
    """Queues all the work on these logits, with no word from the device. Only `finish` waits for it."""

    def __init__(self, logits: Tensor, log_totals: Tensor, token_ids: Tensor, draws: Items[Draw]) -> None:
        self.token_ids, settings = token_ids, [draw.sequence.request.params for draw in draws]
        self._ratings = Ratings(logits, log_totals, self.token_ids, [params.logprobs for params in settings])
        self._beams = {
            row: _beam_candidates(logits[row] - log_totals[row], draws[row])
            for row, params in enumerate(settings)
            if params.use_beam_search
        }

    def finish(self) -> list[list[Choice]]:
        """For each row its one token, or a beam's candidates."""
        chosen = [[choice] for choice in self._ratings.choices()]
        for row, (ratings, scores) in self._beams.items():
            if not math.isnan(chosen[row][0].logprob):
                pairs = zip(ratings.choices(), *scores.lists(), strict=True)
                chosen[row] = [each._replace(logprob=score) for each, score in pairs if score > -math.inf] or chosen[
                    row
                ]
        return chosen


class Settings:
    """Each row's settings and then each row's noise key, in one buffer. Rows past the draws are greedy."""

    def __init__(self, draws: Items[Draw], vocab_size: int, num_rows: int) -> None:
        rows = [_settings(draw.sequence.request, vocab_size) for draw in draws]
        keys = [draw.noise_key if row.is_random else NO_KEY for draw, row in zip(draws, rows, strict=True)]
        num_padded, distinct = num_rows - len(draws), set(rows)
        parts = [*[row.packed for row in rows], GREEDY.packed * num_padded, *keys, NO_KEY * num_padded]
        self.packed = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
        self.has_top_k, self.has_top_p = any(row.has_top_k for row in distinct), any(row.has_top_p for row in distinct)

    def view(self, buffer: Tensor) -> Sampling:
        """Of `packed`, on the device."""
        settings, keys = buffer.split_with_sizes([2 * len(buffer) // 3, len(buffer) // 3])
        return Sampling(
            settings.view(torch.float32).view(-1, 4), keys.view(torch.int64), self.has_top_k, self.has_top_p
        )


def pick(backend: Backend, logits: Tensor, draws: Items[Draw]) -> Tensor:
    """The token of each row."""
    settings = Settings(draws, logits.shape[1], len(draws))
    return backend.draw(adjusted(logits, draws), settings.view(upload(settings.packed, logits.device)))


def adjusted(logits: Tensor, draws: Items[Draw]) -> Tensor:
    """With biases, penalties, `min_tokens` and grammars: a copy, if any row has them."""
    if rows := [row for row, draw in enumerate(draws) if needs_adjusting(draw)]:
        logits = logits.clone()
        for row in rows:
            _adjust(logits[row], draws[row])
    return logits


def _settings(request: Request, vocab_size: int) -> RowSettings:
    if request.row_settings is None:
        params, request.row_settings = request.params, GREEDY
        if not params.is_greedy:
            top_k = params.top_k if 0 < params.top_k < vocab_size else 0
            packed = ROW.pack(min(params.temperature, HIGHEST_TEMPERATURE), top_k, params.top_p, params.min_p)
            request.row_settings = RowSettings(packed, True, top_k > 0, params.top_p < 1)
    return request.row_settings


def _beam_candidates(logprobs: Tensor, draw: Draw) -> tuple[Ratings, Download]:
    """As in transformers, penalties apply to the logprobs, and count towards a beam's score."""
    count = min(num_beam_candidates(draw.sequence.request), len(logprobs))
    scores, token_ids = adjusted(logprobs[None], [draw])[0].topk(count)
    ratings = Ratings(logprobs.expand(count, -1), logprobs.new_zeros(count), token_ids, [draw.params.logprobs] * count)
    return ratings, Download([scores])


def needs_adjusting(draw: Draw) -> bool:
    params = draw.sequence.request.params
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    is_limited = draw.sequence.guide or (params.min_tokens and draw.is_too_short_to_end)
    return bool(has_penalty or params.logit_bias or is_limited)


def _adjust(logits: Tensor, draw: Draw) -> None:
    """Counts come from the tokens themselves, so no state can go stale. A token that recurs is set twice, alike."""
    sequence, request, params = draw.sequence, draw.sequence.request, draw.params

    def tensor(values: Iterable[float], dtype: torch.dtype = torch.long) -> Tensor:
        return upload(torch.tensor(list(values), dtype=dtype), logits.device)

    def tokens_from(start: int) -> Tensor:
        known = tensor([*sequence.token_ids[start:], *draw.draft])
        return known if draw.unseen is None else torch.cat([known, draw.unseen[0].narrow(0, draw.unseen[1], 1)])

    if params.logit_bias:
        logits[tensor(params.logit_bias)] += tensor(params.logit_bias.values(), logits.dtype)
    if (penalty := params.repetition_penalty) != 1:
        values = logits[seen := tokens_from(0)]
        logits[seen] = torch.where(values < 0, values * penalty, values / penalty)
    if params.frequency_penalty or params.presence_penalty:
        written = tokens_from(request.num_prompt_tokens)
        counts = torch.zeros_like(logits).index_add_(0, written, logits.new_ones(len(written)))
        logits[written] -= counts[written] * params.frequency_penalty + params.presence_penalty
    if draw.is_too_short_to_end:
        logits.index_fill_(0, tensor(request.end_token_ids), LAST_RESORT if sequence.guide else -math.inf)
    if sequence.guide and (allowed := sequence.guide.allowed_after(draw.draft)):
        bits = numpy.unpackbits(numpy.frombuffer(allowed, numpy.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(upload(torch.from_numpy(bits == 0), logits.device), -math.inf)
