"""Carries out a plan. This is the only part of the loop that has tensors."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nybble.engine.drafter import Drafter, StepDrafts
from nybble.engine.forward import Forward
from nybble.engine.image_encoder import ImageEncoder
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, Plan, Result
from nybble.engine.sampler import RowLogprobs, Sampler, SamplerOutput, gather_logprobs
from nybble.engine.sampling_metadata import SampleRow
from nybble.kernels.memory import upload


@dataclass
class Launch:
    """A step that the device may still be running."""

    plan: Plan
    move_s: Callable[[], float | None] | None = None
    drafts: StepDrafts = field(default_factory=StepDrafts)
    started_s: float = 0.0
    hidden: Tensor | None = None
    first_rows: list[int] = field(default_factory=list)  # of each chunk
    outputs: list[SamplerOutput] = field(default_factory=list)
    scored: dict[Chunk, list[RowLogprobs | Tensor]] = field(default_factory=dict)  # each slice's logprobs or logits


class Runner:
    """A step is `launch`, `sample` and `wait`. Only the last waits for the target, unless a draft model runs."""

    def __init__(self, forwards: list[Forward], cache: KvCache, limits: Limits, drafter: Drafter | None = None) -> None:
        """`forwards`: the target model's, and the drafter's."""
        self.forwards = forwards
        self.forward = forwards[0]
        self.cache = cache
        self.model = self.forward.model
        self.sampler = Sampler(self.forward, limits)
        self._drafter = drafter
        self.samplers = [self.sampler, *(drafter.samplers if drafter else ())]
        self.image_encoder: ImageEncoder | None = None  # of a model that can see
        self._finished_s = 0.0

    def launch(self, plan: Plan) -> Launch:
        """The moves and the forward pass. Tokens that the last step is still sampling never leave the device."""
        launch = Launch(plan)
        with self.model.backend.stepping(), torch.no_grad():
            if plan.moves:
                launch.move_s = self.cache.move(plan.moves)
            if plan.chunks:
                self.cache.before_writing(plan.chunks)
                drafting_s = self._add_drafts(launch)
                with_images = self.image_encoder.prepare(plan.chunks) if self.image_encoder else None
                launch.started_s = time.perf_counter() - drafting_s
                sampled = self.sampler.sampled if plan.is_ahead or launch.drafts.is_on_device else None
                launch.hidden, launch.first_rows = self.forward(plan.chunks, sampled, with_images)
        return launch

    def sample(self, launch: Launch) -> None:
        """Once the step before is committed, so that penalties and grammars know every token so far."""
        hidden = launch.hidden
        hidden_rows = list[int]()
        rows = list[SampleRow]()
        if hidden is None:
            return
        launch.drafts.read([chunk for chunk in launch.plan.chunks if chunk.draft])
        with self.model.backend.stepping(), torch.no_grad():
            for chunk, first in zip(launch.plan.chunks, launch.first_rows, strict=True):
                if chunk.scored:
                    launch.scored[chunk] = self._score(chunk, hidden, first)
                last = first + chunk.end - chunk.start - 1
                for sequence in chunk.samples:
                    hidden_rows.append(last)
                    rows.append((sequence, ()))
                if chunk.draft:
                    hidden_rows += range(last + 1, last + 1 + len(chunk.draft))
                    rows += [(chunk.sequence, chunk.draft[: index + 1]) for index in range(len(chunk.draft))]
            launch.outputs = self.sampler.sample(hidden, hidden_rows, rows)
            launch.hidden = None
            if self._drafter:
                self._drafter.follow(launch.plan, launch.first_rows, self.sampler.sampled)

    def wait(self, launch: Launch) -> Result:
        drafts = launch.drafts
        result = Result([], num_draft_passes=drafts.num_passes, was_drafted_ahead=drafts.was_made_ahead)
        for part in launch.outputs:
            result.choices += part.logprobs.choices()
            result.candidates |= {row: beam.choices(result.choices[row]) for row, beam in part.beams.items()}
        for chunk, parts in launch.scored.items():
            slices = [part.choices() if isinstance(part, RowLogprobs) else part for part in parts]
            result.scores[chunk] = [score for scores in slices for score in scores]
        started_s = max(launch.started_s, self._finished_s)
        self._finished_s = time.perf_counter()
        result.model_s = self._finished_s - started_s if launch.plan.chunks else 0.0
        if drafts.stopwatch:
            result.draft_s = drafts.stopwatch.seconds
            result.model_s = max(result.model_s - result.draft_s, result.model_s / 16)  # the two clocks may disagree
        result.move_s = launch.move_s() if launch.move_s else 0.0
        return result

    def _add_drafts(self, launch: Launch) -> float:
        """Returns the host's seconds."""
        chunks, start_s = launch.plan.chunks, time.perf_counter()
        if self._drafter:
            launch.drafts = self._drafter.draft(chunks, self.sampler.sampled)
        for chunk in chunks:
            if chunk.draft:
                chunk.token_ids.extend(chunk.draft)
        return time.perf_counter() - start_s if self._drafter else 0.0

    def _score(self, chunk: Chunk, hidden: Tensor, first_row: int) -> list[RowLogprobs | Tensor]:
        """The logprob of each next prompt token, or its logits if the request keeps those."""
        request = chunk.sequence.request
        size = self.forward.max_head_rows
        parts = list[RowLogprobs | Tensor]()
        for start in chunk.scored[::size]:
            end = min(start + size, chunk.scored.stop)
            num_top = request.params.prompt_logprobs
            logits = self.forward.logits(hidden, range(first_row + start - chunk.start, first_row + end - chunk.start))
            if request.keeps_logits:
                parts.append(logits.to("cpu", copy=True))
                continue
            following = upload(torch.tensor(chunk.sequence.token_ids[start + 1 : end + 1]), logits.device)
            gathered = gather_logprobs(logits, self.model.backend.log_sum_exp(logits), following, num_top)
            parts.append(RowLogprobs(gathered, [num_top] * len(logits)))
        return parts
