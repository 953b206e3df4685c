"""A model's layers and its head. A step reads one static buffer, so that it can be replayed."""

import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from nybble.engine.adapter_batch import AdapterBatch, NoAdapters
from nybble.engine.adapters import Adapters
from nybble.engine.batches import BatchShape, Buckets, count_integers, lay_out, view_batch
from nybble.engine.graph_cache import MAX_CAPTURED_TOKENS, GraphCache
from nybble.engine.limits import Limits
from nybble.engine.offload.offloader import Offloader
from nybble.engine.options import EngineOptions
from nybble.engine.plan import ChunkInput
from nybble.engine.sizing import rows_per_slice
from nybble.kernels.backend import Batch, GraphBackend, GraphCapturer
from nybble.kernels.memory import allocate, pinned, upload
from nybble.models.protocol import Model

log = logging.getLogger(__name__)

MAX_GRAPHS = 256  # where steps are not padded
RunModel = Callable[[Batch], Tensor]


class Forward:
    only_decodes = False
    offloader: Offloader | None = None  # of a model that is not all on the device

    def __init__(self, model: Model, limits: Limits, options: EngineOptions, adapters: Adapters | None = None) -> None:
        backend, config = model.backend, model.config
        self.model, self._limits, self._device = model, limits, backend.device
        self.capturer = backend if isinstance(backend, GraphCapturer) and not options.enforce_eager else None
        self.buckets: Buckets | None = None
        self.hidden: Tensor | None = None  # where a padded step leaves its result: no later graph overwrites it
        if isinstance(backend, GraphBackend):  # eager steps are padded too, so that they give the same bits
            self.buckets = Buckets(limits, options.speculative_model is not None)
            self.hidden = allocate((limits.max_num_batched_tokens, model.output_size), backend.dtype, self._device)
            self.capturer = self.capturer if backend.can_capture else None
        if self.capturer and model.eager_reason:
            log.info("No graph can hold this model's steps, so each runs eagerly: %s.", model.eager_reason)
            self.capturer = None
        self.adapters = AdapterBatch(adapters, limits, options.deterministic) if adapters else NoAdapters()
        num_shapes = len(self.buckets.all_shapes()) if self.buckets else MAX_GRAPHS
        self.graphs = GraphCache(self.capturer, num_shapes * len(self.adapters.modes))
        self.num_rows = self.num_padded_rows = 0
        self._marks_drafts = bool(limits.max_drafts and model.state_specs)
        self._integers = allocate((count_integers(limits),), torch.int32, self._device)
        self.max_head_rows = rows_per_slice(config.vocab_size, backend, limits.max_num_batched_tokens)
        self._logits = allocate((self.max_head_rows, config.vocab_size), torch.float32, self._device)

    def __call__(
        self, chunks: Sequence[ChunkInput], sampled: Tensor | None = None, with_images: RunModel | None = None
    ) -> tuple[Tensor, list[int]]:
        """The hidden states, which last until the next step, and the row at which each chunk starts in them.

        With `sampled`, a token id of ~i stands for sampled[i], which the host need not have seen.
        `with_images` runs the model in a step that has an image's tokens. No graph holds such a step.
        """
        sizes = [len(chunk.token_ids) for chunk in chunks]
        first_rows = list(accumulate(sizes, initial=0))
        num_tokens = first_rows.pop()
        shape = self.shape_of(chunks, sizes, with_images is not None)
        self.num_rows += shape.num_tokens
        self.num_padded_rows += shape.num_tokens - num_tokens
        self.load(chunks, shape)
        if sampled is not None:
            token_ids = self._integers[:num_tokens]
            torch.where(token_ids < 0, sampled.index_select(0, (~token_ids).clamp_min_(0)), token_ids, out=token_ids)
        self.adapters.select(chunks, self._integers, shape.num_tokens)
        return self.run_eagerly(shape, with_images) if with_images else self.run(shape), first_rows

    def shape_of(self, chunks: Sequence[ChunkInput], sizes: list[int], has_images: bool) -> BatchShape:
        if self.buckets:
            return self.buckets.shape_of(chunks, sizes, has_images)
        num_tokens, context = sum(sizes), self._limits.max_model_len
        return BatchShape(num_tokens, len(chunks), num_tokens - len(chunks) + 1, context, context)

    def load(self, chunks: Sequence[ChunkInput], shape: BatchShape) -> None:
        integers = lay_out(chunks, shape, self._limits.block_size, len(self._limits.groups), self._marks_drafts)
        self._integers[: len(integers)].copy_(pinned(integers, self._device), non_blocking=True)
        if self.offloader:
            self.offloader.begin_step(chunks, shape, self._limits, self._marks_drafts)

    def is_captured(self, shape: BatchShape) -> bool:
        return bool(self.buckets and not self.offloader) or shape.num_tokens <= MAX_CAPTURED_TOKENS

    def run(self, shape: BatchShape) -> Tensor:
        if self.is_captured(shape):
            # A graph keeps its work, and a cycle would keep the model in memory after its last use.
            work = partial(type(self).run_eagerly, cast(Forward, weakref.proxy(self)), shape)
            return self.graphs.run((shape, self.adapters.is_active), work)
        return self.run_eagerly(shape)

    def run_eagerly(self, shape: BatchShape, with_images: RunModel | None = None) -> Tensor:
        with self.adapters.in_layers(shape.num_tokens):
            hidden = self.run_model(self.batch(shape), with_images)
        if self.hidden is None:
            return hidden
        self.hidden[: shape.num_tokens].copy_(hidden)
        return self.hidden

    def batch(self, shape: BatchShape) -> Batch:
        """As it was last loaded."""
        return view_batch(shape, self._integers, len(self._limits.groups), self._marks_drafts)

    def run_model(self, batch: Batch, with_images: RunModel | None) -> Tensor:
        return (with_images or self.model)(batch)

    def head_rows(self, num_rows: int) -> int:
        """With padding. The head's GEMM has no tile between two powers of two."""
        return 1 << (num_rows - 1).bit_length() if self.buckets else num_rows

    def head(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Logits last until the next call: freed each time, they would leave holes that add up."""
        with self.adapters.in_head(rows):
            return self.model.logits(hidden.index_select(0, rows), self._logits[: len(rows)])

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        """Of up to `max_head_rows` rows."""
        padded = torch.tensor([*rows, *[0] * (self.head_rows(len(rows)) - len(rows))])
        return self.head(hidden, upload(padded, self._device))[: len(rows)]
