"""Carries out a plan. This is the only part of the loop that has tensors."""

import time
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nybble.engine.batches import Run, take_rows
from nybble.engine.drafter import Drafter
from nybble.engine.forward import Forward
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, Outcome, Plan, Result
from nybble.engine.sampler import Choosing, Draw, Ratings
from nybble.engine.sizing import logit_slices


@dataclass
class Launch:
    """A step that the device may still be running."""

    plan: Plan
    result: Result
    move_s: Callable[[], float | None] | None = None
    started_s: float = 0.0
    draws: list[Draw] = field(default_factory=list)
    owners: list[Outcome] = field(default_factory=list)  # of each draw
    choosing: list[Choosing] = field(default_factory=list)  # for each slice of the draws


class Runner:
    def __init__(self, forward: Forward, cache: KvCache, limits: Limits, drafter: Drafter | None = None) -> None:
        self.forward, self.cache, self._limits, self._drafter = forward, cache, limits, drafter
        self.model, self._finished_s = forward.model, 0.0

    def run(self, plan: Plan) -> Result:
        return self.wait(self.launch(plan))

    def launch(self, plan: Plan, after: Launch | None = None) -> Launch:
        """A plan that was made ahead takes its tokens from the step `after` which it comes, on the device."""
        launch = Launch(plan, Result([Outcome([], chunk.draft) for chunk in plan.chunks]))
        with self.model.backend.stepping(), torch.no_grad():
            if plan.moves:
                launch.move_s = self.cache.move(plan.moves)
            if plan.chunks:
                self.cache.before_writing(plan.chunks)
                if after:
                    self._start_after(launch, after)
                else:
                    self._start(launch)
        return launch

    def wait(self, launch: Launch) -> Result:
        chosen = [choices for part in launch.choosing for choices in part.finish()]
        for outcome, choices in zip(launch.owners, chosen, strict=True):
            outcome.choices += choices
        started_s, self._finished_s = max(launch.started_s, self._finished_s), time.perf_counter()
        if launch.plan.chunks:
            launch.result.model_s = self._finished_s - started_s
        if launch.move_s:
            launch.result.move_s = launch.move_s()
        return launch.result

    def _start(self, launch: Launch) -> None:
        chunks, outcomes, start_s = launch.plan.chunks, launch.result.outcomes, time.perf_counter()
        if self._drafter:
            for outcome, draft in zip(outcomes, self._drafter.draft(chunks), strict=True):
                outcome.draft = draft
            launch.result.draft_s = time.perf_counter() - start_s
        launch.started_s, rows = time.perf_counter(), []
        hidden, first_rows = self.forward(
            [_run(chunk, each.draft) for chunk, each in zip(chunks, outcomes, strict=True)]
        )
        for chunk, outcome, first in zip(chunks, outcomes, first_rows, strict=True):
            if chunk.scored:
                outcome.scores = list(self._score(chunk, hidden[first + chunk.scored.start - chunk.start :]))
            for sample in chunk.draws:
                for num_drafts in range(len(outcome.draft) + 1):
                    rows.append(first + chunk.end - chunk.start - 1 + num_drafts)
                    launch.draws.append(Draw(chunk.sequence, sample, outcome.draft[:num_drafts]))
                    launch.owners.append(outcome)
        self._choose(launch, take_rows(hidden, rows))

    def _start_after(self, launch: Launch, before: Launch) -> None:
        launch.started_s, launch.owners = time.perf_counter(), launch.result.outcomes
        parts = [part.token_ids for part in before.choosing]
        chosen, runs = torch.cat(parts) if len(parts) > 1 else parts[0], []
        row_of = {draw.sequence: row for row, draw in enumerate(before.draws)}
        for chunk in launch.plan.chunks:
            row = row_of[sequence := chunk.sequence]
            runs.append(Run((row,), chunk.start, sequence.block_tables, sequence.rope_offset, sequence.state))
            launch.draws.append(Draw(sequence, sequence.index, (), (chosen, row)))
        self._choose(launch, self.forward(runs, chosen)[0])

    def _choose(self, launch: Launch, hidden: Tensor) -> None:
        parts = list(logit_slices(len(launch.draws), self._limits.vocab_size, hidden.device))
        hidden = hidden.clone() if len(parts) > 1 else hidden  # replaying one slice may overwrite the others
        for part in parts:
            launch.choosing.append(self.forward.choose(hidden[part], launch.draws[part]))

    def _score(self, chunk: Chunk, hidden: Tensor) -> Iterator[object]:
        """How the model rates each next prompt token, or its logits. `hidden` starts at the first scored position."""
        request = chunk.sequence.request
        following = chunk.sequence.token_ids[chunk.scored.start + 1 : chunk.scored.stop + 1]
        for part in logit_slices(len(chunk.scored), self._limits.vocab_size, hidden.device):
            logits = self.forward.logits(hidden[part])
            if request.keeps_logits:
                yield from logits.to("cpu", copy=True)
            else:
                token_ids = torch.tensor(following[part], device=logits.device)
                num_top = [request.params.prompt_logprobs] * len(logits)
                yield from Ratings(logits, self.model.backend.log_sum_exp(logits), token_ids, num_top).choices()


def _run(chunk: Chunk, draft: Items[int]) -> Run:
    sequence = chunk.sequence
    token_ids = [*sequence.token_ids[chunk.start : chunk.end], *draft]
    return Run(token_ids, chunk.start, sequence.block_tables, sequence.rope_offset, sequence.state)
