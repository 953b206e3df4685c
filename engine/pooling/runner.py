"""Runs a plan's texts end to end in one batch, and pools each. Keys and values last only as long as their text."""

from array import array
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby

import torch
from torch import Tensor

from nybble.display import format_bytes
from nybble.engine.batches import BatchShape, Buckets, lay_out, view_batch
from nybble.engine.machine import usable_cores
from nybble.engine.plan import ChunkInput
from nybble.engine.pooling.scheduler import PoolingPlan, Text
from nybble.engine.pooling.startup import PendingPoolingModel
from nybble.engine.sizing import device_memory
from nybble.errors import EngineError
from nybble.kernels.backend import Batch, GraphBackend
from nybble.kernels.memory import allocate_state, upload
from nybble.models.layers.encoder import Encoder

LONG_TEXT_STATE, FIRST_STATE = 1, 2  # of the recurrent layers. Padding has state 0, as it has block 0


class PoolingRunner:
    def __init__(self, loaded: PendingPoolingModel) -> None:
        self._model, self._pooler, self._backend = loaded.model, loaded.pooler, loaded.model.backend
        self._loaded, self._limits = loaded, loaded.limits
        # A token sees a window's width ahead of it too, so each window needs a batch of its own.
        windows = {spec.window for spec in self._model.attention_specs if spec.window}
        self._windows = sorted(windows) if loaded.is_two_way else []
        self._buckets = None
        if isinstance(self._backend, GraphBackend):  # its kernels are compiled for each shape
            self._buckets = Buckets(replace(self._limits, max_num_batched_tokens=loaded.largest_step), False)
        self._states = [
            allocate_state(spec, FIRST_STATE + self._limits.max_num_seqs, self._backend.device)
            for spec in self._model.state_specs
        ]
        self._long_hidden: list[Tensor] = []
        self.num_rows = self.num_padded_rows = 0
        self._attach(0)

    def prepare_kernels(self) -> None:
        """Compiles and checks those of every shape of step, so that no request waits for one."""
        if self._buckets and isinstance(self._backend, GraphBackend):
            shapes = self._buckets.all_shapes()
            with self._backend.stepping(), torch.no_grad():
                self._backend.prepare_kernels(
                    lambda: [self._forward([], [], shape) for shape in shapes], usable_cores()
                )

    def run(self, plan: PoolingPlan) -> list["array[float]"]:
        """The output of each text, or none after a chunk that is not its text's last."""
        with self._backend.stepping(), torch.no_grad():
            pooled = self._pool_chunk(plan.texts[0], plan.chunk) if plan.chunk else self._pool_texts(plan.texts)
            outputs = []
            pairs = zip(plan.texts, pooled, strict=False)
            for key, alike in groupby(
                pairs, lambda pair: (pair[0].settings.dimensions, pair[0].settings.use_activation)
            ):
                rows = self._pooler(torch.stack([vector for _, vector in alike]), *key)
                outputs += [array("f", row.tobytes()) for row in rows.cpu().numpy()]
            return outputs

    def release_long_text(self) -> None:
        """Once there is none."""
        if self.num_long_tokens:
            self._attach(0)

    def _pool_texts(self, texts: list[Text]) -> list[Tensor]:
        chunks, block = [], 1
        for state, text in enumerate(texts, FIRST_STATE):
            chunks.append(self._chunk(text, slice(0, len(text.token_ids)), block, state))
            block += len(chunks[-1].block_tables[0])
        hidden = self._run_chunks(texts, chunks)
        ends = accumulate(len(text.token_ids) for text in texts)
        return [
            self._pooler.pool(hidden[end - len(text.token_ids) : end], text.settings.first_pooled)
            for text, end in zip(texts, ends, strict=True)
        ]

    def _pool_chunk(self, text: Text, part: slice) -> list[Tensor]:
        if part.start == 0:
            self._make_room(len(text.token_ids))
        chunk = self._chunk(text, part, 1 + self._limits.num_blocks, LONG_TEXT_STATE)
        self._long_hidden.append(self._run_chunks([text], [chunk])[: len(chunk.token_ids)])
        if part.stop < len(text.token_ids):
            return []
        return [self._pooler.pool(torch.cat(self._long_hidden), text.settings.first_pooled)]

    def _chunk(self, text: Text, part: slice, first_block: int, state: int) -> ChunkInput:
        table = array("i", range(first_block, first_block + -(-part.stop // self._limits.block_size)))
        switch = self._model.config.rope.switch(len(text.token_ids))
        return ChunkInput(text.token_ids[part], part.start, [table], switch or 0, state)

    def _run_chunks(self, texts: list[Text], chunks: list[ChunkInput]) -> Tensor:
        sizes = [len(chunk.token_ids) for chunk in chunks]
        depth = max(chunk.start + size for chunk, size in zip(chunks, sizes, strict=True))
        shape = BatchShape(sum(sizes), len(sizes), max(sizes), depth, depth)
        if self._buckets:
            shape = self._buckets.shape_of(chunks, sizes)
        self.num_rows += shape.num_tokens
        self.num_padded_rows += shape.num_tokens - sum(sizes)
        return self._forward(texts, chunks, shape)

    def _forward(self, texts: list[Text], chunks: list[ChunkInput], shape: BatchShape) -> Tensor:
        device = self._backend.device
        batch = view_batch(shape, upload(lay_out(chunks, shape, self._limits.block_size, 1), device), 1)
        if self._loaded.is_two_way:
            batch = self._seeing_both_ways(batch)
        if not isinstance(self._model, Encoder):
            return self._model(batch)
        token_types, end = torch.zeros(shape.num_tokens, dtype=torch.int32), 0
        for text in texts:
            start, end = end, end + len(text.token_ids)
            if text.settings.second_start is not None:
                token_types[start + text.settings.second_start : end] = 1
        return self._model(batch, self._model.embed(batch, upload(token_types, device)))

    def _seeing_both_ways(self, batch: Batch) -> Batch:
        num_tokens, sizes = len(batch.token_ids), batch.chunk_starts.diff()
        ends = batch.lengths.repeat_interleave(sizes, output_size=num_tokens)
        if not self._windows:
            return replace(batch, visible_ends=ends)
        starts = batch.chunk_starts[:-1].repeat_interleave(sizes, output_size=num_tokens)
        places = torch.arange(num_tokens, dtype=torch.int32, device=ends.device) - starts
        windowed = [replace(batch, visible_ends=ends.minimum(places + window)) for window in self._windows]
        return replace(batch, visible_ends=ends, other_groups=tuple(windowed))

    def _make_room(self, num_tokens: int) -> None:
        """Only a long text needs a KV cache that lasts from step to step, so only then is there one."""
        self._long_hidden = []
        if num_tokens <= self.num_long_tokens:
            return
        needed = (num_tokens - self.num_long_tokens) * self._loaded.bytes_per_token
        if needed > (free := device_memory(self._backend.device).free_bytes):
            raise EngineError(
                f"A text of {num_tokens:,} tokens needs {format_bytes(needed)} more for its KV cache, and only "
                f"{format_bytes(free)} of memory is free. Shorten it, or free some memory."
            )
        self._attach(num_tokens)

    def _attach(self, num_long_tokens: int) -> None:
        limits, loaded = self._limits, self._loaded
        self.num_long_tokens, self._long_hidden = num_long_tokens, []
        num_blocks = 1 + limits.num_blocks + -(-num_long_tokens // limits.block_size)
        new_cache = cache(self._backend.new_cache) if loaded.layers_share_cache else self._backend.new_cache
        caches = [new_cache(spec, num_blocks, limits.block_size) for spec in loaded.cache_specs]
        groups = {window: index for index, window in enumerate(self._windows, 1)}
        longest = min(max(loaded.largest_step, num_long_tokens), limits.max_model_len)
        self._model.attach(caches, self._states, longest, lambda window: groups.get(window or 0, 0))
