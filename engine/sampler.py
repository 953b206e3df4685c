"""From logits to tokens. A row's result depends on that row alone."""

import math
from collections.abc import Sequence as Items
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine.outputs import Choice
from nybble.engine.request import Sequence
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.search import num_beam_candidates
from nybble.kernels.backend import Backend, Sampling
from nybble.kernels.weights import row_slices

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
HIGHEST_TEMPERATURE = 1e30  # it must stay finite in float32


class Draw(NamedTuple):
    """One token to choose: the one that follows the sequence and then `draft`."""

    sequence: Sequence
    sample: int
    draft: Items[int] = ()

    @property
    def params(self) -> SamplingParams:
        return self.sequence.request.params

    @property
    def noise_key(self) -> int:
        """A seeded answer is thus the same in any batch and after preemption, and a draft model shares the noise."""
        place = self.sequence.request.seed, self.sample, len(self.sequence.token_ids) + len(self.draft)
        return int.from_bytes(blake2b(b"%x %x %x" % place, digest_size=8).digest(), signed=True)

    @property
    def is_too_short_to_end(self) -> bool:
        return self.sequence.num_generated + len(self.draft) < self.params.min_tokens


def choose(backend: Backend, logits: Tensor, draws: Items[Draw]) -> list[list[Choice]]:
    """For each row its one token, or a beam's candidates."""
    log_totals, token_ids = backend.log_sum_exp(logits), pick(backend, logits, draws)
    chosen = rate(logits, log_totals, token_ids, [draw.params.logprobs for draw in draws])
    return [
        _beam_candidates(logits[row] - log_totals[row], draw, choice) if draw.params.use_beam_search else [choice]
        for row, (draw, choice) in enumerate(zip(draws, chosen, strict=True))
    ]


def pick(backend: Backend, logits: Tensor, draws: Items[Draw]) -> Tensor:
    """The token of each row."""
    settings = logits.new_tensor([_settings(draw.params, logits.shape[1]) for draw in draws])
    keys = logits.new_tensor([draw.noise_key for draw in draws], dtype=torch.int64)
    return backend.draw(adjusted(logits, draws), Sampling(settings, keys))


def rate(logits: Tensor, log_totals: Tensor, token_ids: Tensor, num_top: Items[int | None]) -> list[Choice]:
    """These tokens' logprobs, with their rank and the likeliest tokens where `num_top` is not None."""

    def logprobs(values: Tensor) -> Tensor:
        return (values - log_totals[:, None]).clamp_min_(LOWEST_LOGPROB)

    own = logits.gather(1, token_ids[:, None])
    choices = list(map(Choice, token_ids.tolist(), logprobs(own)[:, 0].tolist()))
    if all(count is None for count in num_top):
        return choices
    num_likelier = [(logits[rows] > own[rows]).count_nonzero(1) for rows in row_slices(*logits.shape)]
    ranks = (torch.cat(num_likelier) + 1).tolist()
    values, ids = logits.topk(min(max(count or 0 for count in num_top), logits.shape[1]))
    tops = zip(ids.tolist(), logprobs(values).tolist(), strict=True)
    return [
        choice if count is None else choice._replace(rank=rank, top=list(zip(*top, strict=True))[:count])
        for choice, count, rank, top in zip(choices, num_top, ranks, tops, strict=True)
    ]


def adjusted(logits: Tensor, draws: Items[Draw]) -> Tensor:
    """With biases, penalties and `min_tokens`: a copy, if any row has them."""
    if rows := [row for row, draw in enumerate(draws) if _needs_adjusting(draw)]:
        logits = logits.clone()
        for row in rows:
            _adjust(logits, row, draws[row])
    return logits


def _settings(params: SamplingParams, vocab_size: int) -> tuple[float, float, float, float]:
    temperature = 0 if params.is_greedy else min(params.temperature, HIGHEST_TEMPERATURE)
    return temperature, params.top_k if 0 < params.top_k < vocab_size else 0, params.top_p, params.min_p


def _beam_candidates(logprobs: Tensor, draw: Draw, best: Choice) -> list[Choice]:
    """As in transformers, penalties apply to the logprobs, and count towards a beam's score."""
    if math.isnan(best.logprob):
        return [best]
    count = min(num_beam_candidates(draw.sequence.request), len(logprobs))
    values, token_ids = adjusted(logprobs[None], [draw])[0].topk(count)
    rated = rate(logprobs.expand(count, -1), logprobs.new_zeros(count), token_ids, [draw.params.logprobs] * count)
    pairs = zip(rated, values.tolist(), strict=True)
    return [choice._replace(logprob=score) for choice, score in pairs if score > -math.inf] or [best]


def _needs_adjusting(draw: Draw) -> bool:
    params = draw.params
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    return bool(has_penalty or params.logit_bias or draw.is_too_short_to_end)


def _adjust(logits: Tensor, index: int, draw: Draw) -> None:
    """Counts come from the tokens themselves, so no state can go stale."""
    sequence, request, params = draw.sequence, draw.sequence.request, draw.params

    def tensor(token_ids: Items[int]) -> Tensor:
        return torch.tensor(token_ids, dtype=torch.long, device=logits.device)

    if params.logit_bias:
        logits[index, tensor(list(params.logit_bias))] += logits.new_tensor(list(params.logit_bias.values()))
    if (penalty := params.repetition_penalty) != 1:
        seen = tensor([*sequence.token_ids, *draw.draft])
        values = logits[index, seen]
        logits[index, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if params.frequency_penalty or params.presence_penalty:
        written, counts = tensor([*sequence.token_ids[request.num_prompt_tokens :], *draw.draft]).unique(
            return_counts=True
        )
        logits[index, written] -= counts * params.frequency_penalty + params.presence_penalty
    if draw.is_too_short_to_end:
        logits[index, tensor(list(request.end_token_ids))] = -math.inf
