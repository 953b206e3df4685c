"""From hidden states to tokens. A row's result depends on that row alone, and only `choices` waits for the device."""

import math
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.engine import sampling_metadata
from nybble.engine.forward import Forward
from nybble.engine.graph_cache import GraphCache
from nybble.engine.limits import Limits
from nybble.engine.outputs import Choice
from nybble.engine.sampling_metadata import SampleRow, SamplingMetadata, SamplingShape
from nybble.engine.sampling_params import MAX_LOGPROBS
from nybble.engine.search import num_beam_candidates
from nybble.kernels.backend import Adjustments, Backend, Sampling
from nybble.kernels.memory import allocate, pinned, upload
from nybble.kernels.streams import CopyToHost
from nybble.kernels.weights import row_slices

MIN_LOGPROB = -9999.0  # JSON has no infinity
MAX_LIST_ENTRIES = 2**22  # for the penalties and masks of one slice of rows, beside room for the longest row

Shape = tuple[SamplingShape, int | None]  # and how many of the likeliest tokens are listed


def gather_logprobs(logits: Tensor, log_sums: Tensor, token_ids: Tensor, num_top: int | None) -> list[Tensor]:
    """These tokens and their logprobs. With `num_top`, their ranks too, and the likeliest tokens and their logprobs."""

    def logprobs(values: Tensor) -> Tensor:
        return (values - log_sums[:, None]).clamp_min_(MIN_LOGPROB)

    own = logits.gather(1, token_ids[:, None])
    if num_top is None:
        return [token_ids, logprobs(own)[:, 0]]
    slices = row_slices(*logits.shape) if logits.is_cpu else [slice(None)]
    ranks = torch.cat([(logits[rows] > own[rows]).sum(1, dtype=torch.int32) for rows in slices]) + 1
    values, likeliest = logits.topk(min(num_top, logits.shape[1]))
    return [token_ids, logprobs(own)[:, 0], ranks, likeliest, logprobs(values)]


class RowLogprobs:
    """What `gather_logprobs` gave, on its way to the host. `num_top` is what each row asked for."""

    def __init__(self, gathered: list[Tensor], num_top: Sequence[int | None]) -> None:
        self._copy, self._num_top = CopyToHost(gathered), num_top

    def choices(self) -> list[Choice]:
        token_ids, logprobs, *details = self._copy.lists()
        if not details:
            # A named tuple's own constructor would run Python for each row.
            values = zip(token_ids[: len(self._num_top)], logprobs, repeat(None), repeat(()))
            return list(map(tuple.__new__, repeat(Choice), values))
        return [
            Choice(token_id, logprob)
            if count is None
            else Choice(token_id, logprob, rank, list(zip(likeliest[:count], values, strict=False)))
            for count, token_id, logprob, rank, likeliest, values in zip(
                self._num_top, token_ids, logprobs, *details, strict=False
            )
        ]


class Candidates(NamedTuple):
    """The tokens that a beam could go on with, and their scores."""

    logprobs: RowLogprobs
    scores: CopyToHost

    def choices(self, sampled: Choice) -> list[Choice]:
        """Only the sampled token, where that tells of a fault or nothing is allowed."""
        pairs = zip(self.logprobs.choices(), *self.scores.lists(), strict=True)
        candidates = [choice._replace(logprob=score) for choice, score in pairs if score > -math.inf]
        return candidates if candidates and not math.isnan(sampled.logprob) else [sampled]


class SamplerOutput(NamedTuple):
    """One slice of a step's rows."""

    logprobs: RowLogprobs
    beams: dict[int, Candidates]  # by the row's place in the step


class Sampler:
    """Where steps are padded, the head and the sampler are a graph of their own, whatever the rows ask for."""

    def __init__(self, forward: Forward, limits: Limits) -> None:
        self.forward, self._backend, self._vocab_size = forward, forward.model.backend, limits.vocab_size
        device = self._backend.device
        # The last step's tokens, and after the most that there can be, a head's drafts for the next.
        max_rows = limits.max_num_seqs + limits.max_num_batched_tokens
        max_drafted = limits.max_num_seqs * limits.max_drafts  # all draft equally far, whatever the step has room for
        self.sampled = torch.zeros(max_rows + max_drafted, dtype=torch.int32, device=device)
        num_list_entries = MAX_LIST_ENTRIES + limits.max_model_len + 6 * self._vocab_size
        size = sampling_metadata.count_integers(forward.max_head_rows, num_list_entries)
        self._integers = allocate((size,), torch.int32, device)
        num_graphs = len(self.shapes()) * len(forward.adapters.modes)
        self.graphs = GraphCache(forward.capturer if forward.buckets else None, num_graphs)

    def shapes(self) -> list[Shape]:
        """Of the graphs, largest first."""
        sizes = [2**power for power in reversed(range(self.forward.max_head_rows.bit_length()))]
        kinds = product(sizes, (True, False), (True, False), (MAX_LOGPROBS, None))
        return [
            (SamplingShape(size, is_truncated, is_truncated, is_adjusted), num_top)
            for size, is_truncated, is_adjusted, num_top in kinds
        ]

    def sample(self, hidden: Tensor, hidden_rows: list[int], rows: list[SampleRow]) -> list[SamplerOutput]:
        """The tokens also go to `sampled`, in the order of the rows."""
        results = []
        for start, end, metadata in self.slices(rows):
            num_top = [settings.num_top for settings in metadata.settings]
            shape = self._padded(metadata.shape, max(set(num_top) - {None}, default=None))  # type: ignore[type-var]
            self.load(metadata, hidden_rows[start:end], shape)
            logits, log_sums, gathered = self.run(hidden, shape)
            self.sampled[start:end].copy_(gathered[0][: end - start])
            beams = {
                start + row: self._beam_candidates(logits[row] - log_sums[row], rows[start + row])
                for row, settings in enumerate(metadata.settings)
                if settings.is_beam
            }
            results.append(SamplerOutput(RowLogprobs(gathered, num_top), beams))
        return results

    def slices(self, rows: list[SampleRow]) -> Iterator[tuple[int, int, SamplingMetadata]]:
        """Each with its start and its end."""
        end = 0
        while (start := end) < len(rows):
            most = rows[start : start + self.forward.max_head_rows]
            metadata = SamplingMetadata(most, self._vocab_size, MAX_LIST_ENTRIES)
            end = start + len(metadata.settings)
            yield start, end, metadata

    def load(self, metadata: SamplingMetadata, hidden_rows: Sequence[int], shape: Shape) -> None:
        integers = metadata.pack(hidden_rows, shape[0])
        self._integers[: len(integers)].copy_(pinned(integers, self._backend.device), non_blocking=True)

    def run(self, hidden: Tensor, shape: Shape) -> tuple[Tensor, Tensor, list[Tensor]]:
        work = partial(type(self)._sample_with_logprobs, weakref.proxy(self), hidden, shape)
        return self.graphs.run((shape, self.forward.adapters.is_active), work)

    def run_eagerly(self, hidden: Tensor, shape: SamplingShape) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the log of each row's softmax sum, and the tokens."""
        logits, token_ids = self._logits_and_tokens(hidden, shape)
        return logits, self._backend.log_sum_exp(logits), token_ids

    def _logits_and_tokens(self, hidden: Tensor, shape: SamplingShape) -> tuple[Tensor, Tensor]:
        hidden_rows, sampling, adjustments = sampling_metadata.view(self._integers, shape)
        logits = self.forward.head(hidden, hidden_rows)
        return logits, _sample(self._backend, logits, sampling, adjustments)

    def _sample_with_logprobs(self, hidden: Tensor, shape: Shape) -> tuple[Tensor, Tensor, list[Tensor]]:
        logits, log_sums, token_ids = self.run_eagerly(hidden, shape[0])
        return logits, log_sums, gather_logprobs(logits, log_sums, token_ids, shape[1])

    def _padded(self, shape: SamplingShape, num_top: int | None) -> Shape:
        if not self.forward.buckets:
            return shape, num_top
        is_truncated = shape.has_top_k or shape.has_top_p
        padded = SamplingShape(self.forward.head_rows(shape.num_rows), is_truncated, is_truncated, shape.is_adjusted)
        return padded, None if num_top is None else MAX_LOGPROBS

    def _beam_candidates(self, logprobs: Tensor, row: SampleRow) -> Candidates:
        """As in transformers, penalties apply to the logprobs, and count towards a beam's score."""
        request = row[0].request
        count = min(num_beam_candidates(request), len(logprobs))
        num_top = request.params.logprobs
        scores, token_ids = adjusted(self._backend, logprobs[None], [row])[0].topk(count)
        gathered = gather_logprobs(logprobs.expand(count, -1), logprobs.new_zeros(count), token_ids, num_top)
        return Candidates(RowLogprobs(gathered, [num_top] * count), CopyToHost([scores]))


def sample_logits(backend: Backend, logits: Tensor, rows: Sequence[SampleRow]) -> Tensor:
    """The token of each row, outside any graph."""
    return _sample(backend, logits, *_operands(logits, rows))


def adjusted(backend: Backend, logits: Tensor, rows: Sequence[SampleRow]) -> Tensor:
    """With biases, penalties, `min_tokens` and grammars."""
    _, adjustments = _operands(logits, rows)
    return backend.adjust(logits, adjustments) if adjustments else logits


def _sample(backend: Backend, logits: Tensor, sampling: Sampling, adjustments: Adjustments | None) -> Tensor:
    return backend.sample(backend.adjust(logits, adjustments) if adjustments else logits, sampling)


def _operands(logits: Tensor, rows: Sequence[SampleRow]) -> tuple[Sampling, Adjustments | None]:
    metadata = SamplingMetadata(rows, logits.shape[1])
    integers = upload(metadata.pack(range(len(rows)), metadata.shape), logits.device)
    return sampling_metadata.view(integers, metadata.shape)[1:]
