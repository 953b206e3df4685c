"""From logits to tokens. A row's result depends on that row alone."""

import math
from collections.abc import Sequence as Items
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine.noise import Place
from nybble.engine.outputs import Choice
from nybble.engine.race import argmax, draw_tokens
from nybble.engine.request import Sequence
from nybble.engine.search import num_beam_candidates

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Draw(NamedTuple):
    """One token to choose: the one that follows the sequence and then `draft`."""

    sequence: Sequence
    sample: int
    draft: Items[int] = ()


def choose(logits: Tensor, draws: Items[Draw]) -> list[list[Choice]]:
    """For each row its one token, or a beam's candidates."""
    logprobs = logits.log_softmax(1)
    token_ids = pick(logits, draws)
    chosen = rate(logprobs, token_ids, [draw.sequence.request.params.logprobs for draw in draws])
    return [
        _beam_candidates(row, draw, choice) if draw.sequence.request.params.use_beam_search else [choice]
        for row, draw, choice in zip(logprobs, draws, chosen, strict=True)
    ]


def pick(logits: Tensor, draws: Items[Draw]) -> Tensor:
    """The token of each row. Changes `logits`."""
    for index, draw in enumerate(draws):
        _adjust(logits, index, draw)
    random = [index for index, draw in enumerate(draws) if not draw.sequence.request.params.is_greedy]
    if len(random) == len(draws):
        return _sample(logits, draws)
    token_ids = argmax(logits)
    if random:
        token_ids[random] = _sample(logits[random], [draws[index] for index in random])
    return token_ids


def rate(logprobs: Tensor, token_ids: Tensor, num_top: Items[int | None]) -> list[Choice]:
    """These tokens' logprobs, with their rank and the likeliest tokens where `num_top` is not None."""
    own = logprobs.gather(1, token_ids[:, None])
    choices = list(map(Choice, token_ids.tolist(), own[:, 0].clamp_min(LOWEST_LOGPROB).tolist()))
    if all(count is None for count in num_top):
        return choices
    ranks = ((logprobs > own).count_nonzero(1) + 1).tolist()
    values, ids = logprobs.topk(min(max(count or 0 for count in num_top), logprobs.shape[1]))
    tops = zip(ids.tolist(), values.clamp_min(LOWEST_LOGPROB).tolist(), strict=True)
    return [
        choice if count is None else choice._replace(rank=rank, top=list(zip(*top, strict=True))[:count])
        for choice, count, rank, top in zip(choices, num_top, ranks, tops, strict=True)
    ]


def _beam_candidates(logprobs: Tensor, draw: Draw, best: Choice) -> list[Choice]:
    """As in transformers, penalties apply to the logprobs, and count towards a beam's score."""
    if math.isnan(best.logprob):
        return [best]
    request, scores = draw.sequence.request, logprobs[None].clone()
    _adjust(scores, 0, draw)
    values, token_ids = scores[0].topk(min(num_beam_candidates(request), len(logprobs)))
    rated = rate(logprobs.expand(len(values), -1), token_ids, [request.params.logprobs] * len(values))
    pairs = zip(rated, values.tolist(), strict=True)
    return [choice._replace(logprob=score) for choice, score in pairs if score > -math.inf] or [best]


def _adjust(logits: Tensor, index: int, draw: Draw) -> None:
    """Biases, penalties and `min_tokens`. Counts come from the tokens themselves, so no state can go stale."""
    sequence, request, params = draw.sequence, draw.sequence.request, draw.sequence.request.params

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
    if params.min_tokens and sequence.num_generated + len(draw.draft) < params.min_tokens:
        logits[index, tensor(list(request.end_token_ids))] = -math.inf


def _sample(logits: Tensor, draws: Items[Draw]) -> Tensor:
    places = [Place(each.request.seed, sample, len(each.token_ids) + len(draft)) for each, sample, draft in draws]
    return draw_tokens(logits, [draw.sequence.request.params for draw in draws], places)
