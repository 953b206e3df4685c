"""Draws a token in proportion to its weight, with no sort and with little noise to make.

In an exponential race, each runner's weight is divided by its noise and the largest wins. The vocabulary runs in heats:
one race among the heats' total weights, and one within the heat that won.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nybble.engine.noise import Place, exponential_noise
from nybble.engine.sampling_params import SamplingParams

HEAT = 128  # tokens
LOG2_E = math.log2(math.e)  # on a CPU, torch's exp2 is four times as fast as its exp


def draw_tokens(logits: Tensor, settings: Sequence[SamplingParams], places: Sequence[Place]) -> Tensor:
    """Changes `logits`."""
    columns = logits.new_tensor([(LOG2_E / each.temperature, each.top_p, each.min_p) for each in settings])
    sharpness, top_p, min_p = columns[:, :, None].unbind(1)
    weights = logits.sub_(logits.amax(1, keepdim=True)).mul_(sharpness).exp2_()  # the likeliest token has 1
    if weights.shape[1] % HEAT:
        weights = functional.pad(weights, (0, -weights.shape[1] % HEAT))
    heats = weights.view(len(weights), -1, HEAT)
    if any(top_k := [each.top_k if 0 < each.top_k < logits.shape[1] else 0 for each in settings]):
        _keep_from(heats, _kth_largest(heats, top_k))
    totals, nucleus = _sums(heats), None
    if any(each.top_p < 1 for each in settings):
        nucleus = torch.where(top_p < 1, top_p * _sums(totals)[:, None], math.inf).clamp_min_(1e-30)
    if any(each.min_p for each in settings):
        totals = _sums(_keep_from(heats, min_p))
    return _race(heats, totals, nucleus, places, attempt=0)


def _race(heats: Tensor, totals: Tensor, nucleus: Tensor | None, places: Sequence[Place], attempt: int) -> Tensor:
    """A winner is in the nucleus if the tokens likelier than it weigh less than that. If not, only they race again."""
    noise = exponential_noise(places, attempt, heats.shape[1] + HEAT, heats.device)
    heat = argmax(totals / noise[:, HEAT:])
    runners = heats[torch.arange(len(heats), device=heats.device), heat]
    lane = argmax(runners / noise[:, :HEAT])
    winners = lane.add(heat, alpha=HEAT)
    if nucleus is None:
        return winners
    own = runners.gather(1, lane[:, None])
    # A lighter heat holds no likelier token. That settles most rows without another look at the vocabulary.
    most_above = _sums(totals * (totals >= own))[:, None] - own
    outside = []
    for row, (bound, limit, weight) in enumerate(torch.cat([most_above, nucleus, own], 1).tolist()):
        if bound >= limit:
            totals[row] = _sums(torch.threshold_(heats[row], weight, 0.0))
            outside += [row] * (float(_sums(totals[row])) >= limit)
    if outside:
        rows = torch.tensor(outside, device=heats.device)
        again = heats.index_select(0, rows), totals[rows], nucleus[rows], [places[row] for row in outside]
        winners[rows] = _race(*again, attempt + 1)
    return winners


def _kth_largest(heats: Tensor, counts: list[int]) -> Tensor:
    """[rows, 1], and 0 where the count is 0. The k largest weights lie in the k heats with the largest peaks."""
    best = heats.amax(2).topk(min(max(counts), heats.shape[1]), sorted=False).indices
    largest = heats[torch.arange(len(heats), device=heats.device)[:, None], best].flatten(1).topk(max(counts)).values
    count = torch.tensor(counts, device=heats.device)[:, None]
    return largest.gather(1, (count - 1).clamp_min(0)) * (count > 0)


def _keep_from(heats: Tensor, least: Tensor) -> Tensor:
    # Float ops only: on a CPU, a comparison's boolean result is several times slower to make and to use.
    return heats.mul_((heats - least[:, :, None]).sign_().add_(1).clamp_max_(1))


def _sums(weights: Tensor) -> Tensor:
    """On a GPU the order of a float sum follows the number of rows. A sum of whole numbers has no order."""
    return weights.sum(-1) if weights.is_cpu else (weights * 2.0**44).long().sum(-1) / 2.0**44


def argmax(values: Tensor) -> Tensor:
    # torch's CPU argmax is not vectorized, and takes many times as long as NumPy's.
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)
