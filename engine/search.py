"""How a request's sequences go on from the tokens that a step chose: as independent samples, or as beams."""

from collections.abc import Sequence as Items

from nybble.engine.cache_manager import CacheManager
from nybble.engine.outputs import Choice, Update
from nybble.engine.plan import Outcome
from nybble.engine.request import Request, Sequence
from nybble.engine.totals import Totals

Step = list[tuple[Sequence, Outcome]]  # every sequence of one request


def advance_samples(request: Request, step: Step, cache: CacheManager, totals: Totals) -> list[Update]:
    params, updates = request.params, []
    is_ranked = params.width > params.n
    if not request.has_forked:
        step = _fork_samples(*step[0], cache)
    for sequence, outcome in step:
        num_accepted = _accept(sequence, outcome)
        totals.num_accepted_tokens += num_accepted
        totals.num_generated_tokens += num_accepted + 1
        if not is_ranked:
            updates.append(request.update(sequence, sequence.index))
        cache.settle(sequence)
        if sequence.finish_reason:
            cache.free(sequence)
            request.sequences.remove(sequence)
            request.finished.append(sequence)
    if not is_ranked:
        return updates
    request.finished.sort(key=lambda sequence: (-sequence.cumulative_logprob, sequence.index))
    return _best_once_done(request)


def _fork_samples(parent: Sequence, outcome: Outcome, cache: CacheManager) -> Step:
    parent.request.has_forked, parent.request.is_lone = True, len(outcome.choices) == 1
    cache.settle(parent)
    for index in range(1, len(outcome.choices)):
        child = parent.copy()
        child.index = index
        cache.fork(parent, child)
        parent.request.sequences.append(child)
    return [(each, Outcome([outcome.choices[each.index]])) for each in parent.request.sequences]


def _accept(sequence: Sequence, outcome: Outcome) -> int:
    """Take the model's own choices for as long as the draft foresaw them. Returns the tokens that this gained."""
    num_accepted = 0
    sequence.append(outcome.choices[0])
    for drafted in outcome.draft:
        if sequence.finish_reason or drafted != sequence.token_ids[-1]:
            break
        num_accepted += 1
        sequence.append(outcome.choices[num_accepted])
    sequence.num_computed = len(sequence.token_ids) - 1
    return num_accepted


def num_beam_candidates(request: Request) -> int:
    """Enough that a full set of beams goes on, even if every end token of every beam is among the best."""
    return max(2, 1 + len(request.end_token_ids)) * request.params.width


def advance_beams(request: Request, step: Step, cache: CacheManager, totals: Totals) -> list[Update]:
    """Beam search as transformers does it by default, with early_stopping off."""
    width, penalty = request.params.width, request.params.length_penalty

    def score(sequence: Sequence) -> float:
        return sequence.cumulative_logprob / sequence.num_generated**penalty

    totals.num_generated_tokens += len(step)
    for parent, _ in step:
        cache.settle(parent)
    beams: list[Sequence] = []
    for rank, (parent, choice) in enumerate(_best_candidates(step, num_beam_candidates(request))):
        if len(beams) == width:
            break
        child = parent.copy()
        child.append(choice)
        if not child.finish_reason:
            cache.fork(parent, child)
            beams.append(child)
        elif rank < width:
            request.finished.append(child)
    request.finished = sorted(request.finished, key=score, reverse=True)[:width]
    may_improve = beams and (len(request.finished) < width or score(beams[0]) > score(request.finished[-1]))
    for sequence in request.sequences + ([] if may_improve else beams):
        cache.free(sequence)
    request.sequences = beams if may_improve else []
    return _best_once_done(request)


def _best_candidates(step: Step, count: int) -> Items[tuple[Sequence, Choice]]:
    candidates = [(parent, choice) for parent, outcome in step for choice in outcome.choices]
    return sorted(candidates, key=lambda pair: -(pair[0].cumulative_logprob + pair[1].logprob))[:count]


def _best_once_done(request: Request) -> list[Update]:
    best = [] if request.sequences else request.finished[: request.params.n]
    return [request.update(sequence, index) for index, sequence in enumerate(best)]
