"""Carries out a plan. This is the only part of the loop that has tensors."""

import time
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble.engine import sampler
from nybble.engine.batches import Run
from nybble.engine.drafter import Drafter
from nybble.engine.forward import Forward
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, Outcome, Plan, Result
from nybble.engine.sampler import Draw
from nybble.engine.sizing import logit_slices


@dataclass
class Launch:
    plan: Plan
    result: Result
    started_s: float
    hidden: Tensor | None = None
    first_rows: Items[int] = ()  # of each chunk in `hidden`


class Runner:
    def __init__(self, forward: Forward, cache: KvCache, limits: Limits, drafter: Drafter | None = None) -> None:
        self.forward, self.cache, self._limits, self._drafter = forward, cache, limits, drafter
        self.model = forward.model

    def run(self, plan: Plan) -> Result:
        with self.model.backend.stepping(), torch.no_grad():
            return self.wait(self.launch(plan))

    def launch(self, plan: Plan) -> Launch:
        result, start_s = Result([Outcome([], chunk.draft) for chunk in plan.chunks]), time.perf_counter()
        if plan.moves:
            self.cache.move(plan.moves)
            result.move_s = time.perf_counter() - start_s
        if not plan.chunks:
            return Launch(plan, result, time.perf_counter())
        if self._drafter:
            for outcome, draft in zip(result.outcomes, self._drafter.draft(plan.chunks), strict=True):
                outcome.draft = draft
            result.draft_s = time.perf_counter() - start_s - result.move_s
        started_s = time.perf_counter()
        runs = [_run(chunk, outcome.draft) for chunk, outcome in zip(plan.chunks, result.outcomes, strict=True)]
        return Launch(plan, result, started_s, *self.forward(runs))

    def wait(self, launch: Launch) -> Result:
        if launch.hidden is None:
            return launch.result
        rows: list[int] = []
        draws: list[Draw] = []
        owners: list[Outcome] = []
        for chunk, outcome, first in zip(launch.plan.chunks, launch.result.outcomes, launch.first_rows, strict=True):
            if chunk.scored:
                outcome.scores = list(self._score(chunk, launch.hidden[first + chunk.scored.start - chunk.start :]))
            for sample in chunk.draws:
                for num_drafts in range(len(outcome.draft) + 1):
                    rows.append(first + chunk.end - chunk.start - 1 + num_drafts)
                    draws.append(Draw(chunk.sequence, sample, outcome.draft[:num_drafts]))
                    owners.append(outcome)
        hidden = launch.hidden if rows == list(range(len(launch.hidden))) else launch.hidden[rows]
        for part in logit_slices(len(rows), self._limits.vocab_size):
            chosen = sampler.choose(self.model.backend, self.forward.logits(hidden[part]), draws[part])
            for outcome, choices in zip(owners[part], chosen, strict=True):
                outcome.choices += choices
        launch.result.model_s = time.perf_counter() - launch.started_s
        return launch.result

    def _score(self, chunk: Chunk, hidden: Tensor) -> Iterator[object]:
        """How the model rates each next prompt token, or its logits. `hidden` starts at the first scored position."""
        request = chunk.sequence.request
        following = chunk.sequence.token_ids[chunk.scored.start + 1 : chunk.scored.stop + 1]
        for part in logit_slices(len(chunk.scored), self._limits.vocab_size):
            logits = self.forward.logits(hidden[part])
            if request.keeps_logits:
                yield from logits.to("cpu", copy=True)
            else:
                token_ids = torch.tensor(following[part], device=logits.device)
                num_top = [request.params.prompt_logprobs] * len(logits)
                yield from sampler.rate(logits, self.model.backend.log_sum_exp(logits), token_ids, num_top)


def _run(chunk: Chunk, draft: Items[int]) -> Run:
    sequence = chunk.sequence
    token_ids = [*sequence.token_ids[chunk.start : chunk.end], *draft]
    return Run(token_ids, chunk.start, sequence.block_table, sequence.rope_offset)
