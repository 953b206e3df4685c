"""Compares one call of a back end's op with the reference, on random activations.

A check takes the op's own arguments and fills their tensors in place, so it launches the very kernels that the call
would. The calls come from `cases.py`, or at start-up from a model's real steps, before any request has used the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.kernels.backend import (
    CACHE_SCALES,
    INT4_KEY_BITS,
    INT4_VALUE_BITS,
    Adjustments,
    Backend,
    Batch,
    HeadTransform,
    Intermediate,
    LatentTransform,
    LayerCache,
    Sampling,
)
from nybble.kernels.examples import drafting_batch, example_batch
from nybble.kernels.layout import round_up
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import Activation, DeltaRule, LayerState, Lora, Mamba, Norm, PackedExperts, Routing
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.kernels.reference.cache_codes import decode
from nybble.kernels.weights import Weight

OPS = (
    *("embed", "linear", "project", "add", "add_norm", "activate", "rope_write", "attention"),
    *("latent_write", "linear_heads", "latent_attention", "route", "moe", "delta_net", "mamba", "short_conv"),
    *("add_lora", "log_sum_exp", "adjust", "sample", "copy_blocks"),
)
# Errors are those of a row, relative to its length.
ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-3}
INT8_ROUNDING, FP8_ROUNDING = 2e-2, 6e-2  # of a GEMM's inputs, which the reference does not quantize
MAX_DEPTH = 3000  # tokens; several spans and tiles
SHORT_CHUNK = 21
RECURRENT_CHUNK = 150  # several tiles of a chunked recurrence
NEAR_TIES = 0.01  # the share of a router's rows that may choose otherwise
TWO_WAY_SPAN = 13  # tokens that see each other
SAMPLING_SETTINGS = [(0.7, 0, 0.9, 0), (1.5, 40, 0.95, 0), (0, 0, 1, 0), (1, 0, 1, 0.01)]

# What to run, the results that it should give, and the error that is allowed.
Comparisons = Iterator[tuple[Callable[[], Sequence[Tensor]], Sequence[Tensor], float]]


class Verdict(NamedTuple):
    error: float
    allowed: float
    fault: str | None = None


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    """A short row can be near zero by chance, so none counts as shorter than the mean."""
    expected = expected.float()
    norms = expected.norm(dim=1)
    errors = (got.float() - expected).norm(dim=1) / norms.clamp_min(norms.mean() + 1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def compare(
    run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], allowed: float, num_runs: int, exact: bool = True
) -> Verdict:
    """A race shows only now and then, so every run is compared. With `exact`, they must also equal each other."""
    error = 0.0
    previous: Sequence[Tensor] = []
    for _ in range(num_runs):
        results = run()
        error = max(error, *(worst_row_error(got, wanted) for got, wanted in zip(results, expected, strict=True)))
        if error > allowed:
            return Verdict(error, allowed, f"differs from the reference by {error:.1%}")
        if not all(map(torch.equal, results, previous)):
            return Verdict(error, allowed, "differs from run to run")
        previous = results if exact else []
    return Verdict(error, allowed)


class OpChecker:
    """It has a method for each of OPS, with that op's signature."""

    exact = True
    cache_rounding = 2e-2  # a number on a rounding boundary may take the neighbouring code

    def __init__(self, backend: Backend, num_runs: int) -> None:
        self.backend, self._device, self._num_runs = backend, backend.device, num_runs
        self._reference: Any = ReferenceBackend(torch.float32, backend.device)
        self._rounding = ROUNDING[backend.dtype]
        self._random = torch.Generator(backend.device).manual_seed(0)
        self._reference_weights: dict[int, Any] = {}  # by the id of the back end's own

    def check(self, op: str, *args: Any, **keywords: Any) -> Verdict:
        verdicts = [
            compare(run, expected, allowed, self._num_runs, self.exact)
            for run, expected, allowed in getattr(self, op)(*args, **keywords)
        ]
        return max(verdicts, key=lambda verdict: (verdict.fault is not None, verdict.error))

    def pack(self, weight: Weight) -> Any:
        packed = self.backend.pack(weight)
        self._reference_weights[id(packed)] = self._reference.pack(weight)
        return packed

    def pack_experts(self, weights: Sequence[Weight]) -> Any:
        packed = self.backend.pack_experts(weights[0].spec, len(weights), [(weight, None) for weight in weights])
        self._reference_weights[id(packed)] = [self._reference.pack(weight) for weight in weights]
        return packed

    def embed(self, token_ids: Tensor, weight: Any) -> Comparisons:
        theirs = self._reference_weight(weight)
        token_ids = self._integers(theirs.spec.out_features, len(token_ids))
        is_held_as_int8 = self.backend.name == "cpu" and theirs.spec.kind == "fp8"
        allowed = self._allowed(weight) if is_held_as_int8 else self._rounding
        yield lambda: [self.backend.embed(token_ids, weight)], [theirs.rows(token_ids)], allowed

    def linear(self, x: Tensor, weight: Any, out: Tensor | None = None) -> Comparisons:
        return self._multiply(x, weight, partial(self.backend.linear, x, weight, out))

    def project(self, x: Intermediate, weight: Any) -> Comparisons:
        return self._multiply(x, weight, partial(self.backend.project, x, weight))

    def add(self, x: Tensor, y: Tensor | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Comparisons:
        expected = self._reference.add(self._fill(x), None if y is None else self._fill(y), x_scale, y_scale)
        yield lambda: [self.backend.add(x, y, x_scale, y_scale)], [expected], self._rounding

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, next_weight: Any = None) -> Comparisons:
        normed, total = self._reference.add_norm(
            self._fill(x), None if residual is None else self._fill(residual), norm
        )

        def run() -> list[Tensor]:
            got, got_total = self.backend.add_norm(x, None if residual is None else residual.clone(), norm, next_weight)
            return [self._floats(got, next_weight), got_total]

        yield run, [self._quantized_for(next_weight, normed), total], self._allowed(next_weight)

    def activate(
        self, gate: Tensor, up: Tensor | None, activation: Activation, next_weight: Any = None, in_place: bool = False
    ) -> Comparisons:
        expected = self._reference.activate(self._fill(gate), None if up is None else self._fill(up), activation)

        def run() -> list[Tensor]:
            got = self.backend.activate(gate.clone() if in_place else gate, up, activation, next_weight, in_place)
            return [self._floats(got, next_weight)]

        yield run, [self._quantized_for(next_weight, expected)], self._allowed(next_weight)

    def rope_write(self, qkv: Tensor, transform: HeadTransform, cache: LayerCache, _: object) -> Comparisons:
        return self._write("rope_write", [qkv], transform, cache, qkv.shape[-2])

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        window: int | None,
        next_weight: Any = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Comparisons:
        def attend(backend: Backend, queries: list[Tensor], cache: LayerCache, batch: Batch) -> Tensor:
            attended = backend.attention(queries[0], cache, batch, scale, window, next_weight, sinks, soft_cap)
            return self._floats(attended, next_weight)

        return self._attend(attend, [queries], cache, batch, scale)

    def latent_write(
        self, queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, _: object
    ) -> Comparisons:
        return self._write("latent_write", [queries, kv], transform, cache, len(kv))

    def linear_heads(self, x: Tensor, weights: Any) -> Comparisons:
        expected = self._reference.linear_heads(
            x.normal_(generator=self._random).float(), self._reference_weight(weights)
        )
        yield lambda: [self.backend.linear_heads(x, weights).flatten(1)], [expected.flatten(1)], self._allowed(weights)

    def latent_attention(
        self, queries: Tensor, rope_queries: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> Comparisons:
        def attend(backend: Backend, queries: list[Tensor], cache: LayerCache, batch: Batch) -> Tensor:
            return backend.latent_attention(queries[0], queries[1], cache, batch, scale).flatten(1)

        return self._attend(attend, [queries, rope_queries], cache, batch, scale)

    def route(self, scores: Tensor, routing: Routing) -> Comparisons:
        """Rounding may change a choice between near equals. Scores lie apart, but a bias may undo that."""
        order = self._fill(scores).argsort(1)
        scores.copy_(order * (6 / scores.shape[1]) - 3)
        their_chosen, their_shares = self._reference.route(scores, routing)

        def run() -> list[Tensor]:
            chosen, shares = self.backend.route(scores, routing)
            differs = (chosen != their_chosen).any(1, keepdim=True)
            is_excused = differs & (differs.float().mean() < NEAR_TIES)
            return [their_shares.where(is_excused, shares), their_chosen.where(is_excused, chosen) + 1]

        yield run, [their_shares, their_chosen + 1], 1e-4

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Comparisons:
        gate_up = tuple(map(self._reference_weight, experts.gate_up))
        theirs = experts._replace(gate_up=gate_up, down=self._reference_weight(experts.down))
        num_experts = len(theirs.down if experts.slots is None else experts.slots)
        if experts.slots is not None:  # from all over the stacks, and every third has none
            slots = torch.linspace(len(theirs.down) - 1, 0, num_experts, device=x.device).int()
            slots[2::3] = -1
            experts, theirs = experts._replace(slots=slots), theirs._replace(slots=slots)
        scores = self._fill(shares.new_empty(len(x), num_experts))
        chosen, shares = self._reference.route(scores, Routing(chosen.shape[1]))
        expected = self._reference.moe(self._fill(x), chosen, shares, theirs)
        allowed = self._allowed(experts.gate_up[0]) + self._allowed(experts.down)
        yield lambda: [self.backend.moe(x, chosen, shares, experts)], [expected], allowed

    def delta_net(
        self, qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Comparisons:
        return self._recur("delta_net", [qkv, strengths, decays], [rule], state, batch)

    def mamba(self, xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Comparisons:
        return self._recur("mamba", [xbc, steps], [rule], state, batch)

    def short_conv(self, x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Comparisons:
        return self._recur("short_conv", [x], [conv, bias], state, batch)

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, slots: Tensor) -> Comparisons:
        """With adapters of its own, since those of a real step may be loaded already."""
        max_rank, num_inputs = lora.down.shape[2:]
        lora = lora._replace(
            down=torch.empty_like(lora.down).normal_(std=num_inputs**-0.5, generator=self._random),
            up=torch.empty_like(lora.up).normal_(std=max_rank**-0.5, generator=self._random),
            ranks=self._integers(max_rank + 1, lora.ranks.numel()).view(lora.ranks.shape),
        )
        slots = self._integers(len(lora.ranks) + 1, len(slots)) - 1
        expected = self._reference.add_lora(self._fill(y), self._fill(x), lora, slots)
        yield lambda: [self.backend.add_lora(y.clone(), x, lora, slots)], [expected], 2 * self._rounding

    def log_sum_exp(self, logits: Tensor) -> Comparisons:
        expected = self._reference.log_sum_exp(self._fill(logits))[:, None]
        yield lambda: [self.backend.log_sum_exp(logits)[:, None]], [expected], 1e-5

    def adjust(self, logits: Tensor, _: object) -> Comparisons:
        self._fill(logits)
        num_rows, width = logits.shape
        tokens = [self._integers(width, count) for count in (700, 900, 3)]
        biased, biases = self._integers(width, 1), logits.new_full((1,), 2.5).view(torch.int32)
        lists = [*tokens, biased, biases, self._integers(2**31 - 1, -(-width // 32))] * num_rows
        starts = biased.new_tensor(list(accumulate(map(len, lists), initial=0)))
        adjustments = Adjustments(logits.new_tensor([[1.3, 0.2, 0.5, -9.0]] * num_rows), starts, torch.cat(lists))

        def run(backend: Backend) -> list[Tensor]:
            return [backend.adjust(logits, adjustments).clamp_min(-20)]

        yield partial(run, self.backend), run(self._reference), 1e-5

    def sample(self, logits: Tensor, sampling: Sampling) -> Comparisons:
        """The error is the share of rows that differ. A token on the edge of top-p may fall on either side of it."""
        logits = logits[:16].normal_(std=3, generator=self._random)
        settings = logits.new_tensor((SAMPLING_SETTINGS * 4)[: len(logits)])
        if not sampling.has_top_k:
            settings[:, 1] = 0
        if not sampling.has_top_p:
            settings[:, 2] = 1
        sampling = replace(sampling, settings=settings, keys=torch.arange(len(logits), device=self._device))
        expected = self._reference.sample(logits, sampling)

        def share_equal() -> list[Tensor]:
            return [(self.backend.sample(logits, sampling) == expected).float().mean().view(1, 1)]

        yield share_equal, [logits.new_ones(1, 1)], 1 / 16

    def copy_blocks(self, sources: Sequence[Tensor], *_: object) -> Comparisons:
        """To the host and back, as a swap does."""
        sizes = [source.stride(0) * source.itemsize for source in sources]
        blocks = [self._integers(256, 2 * size).to(torch.uint8).view(2, size) for size in sizes]
        host = [torch.empty(2, size, dtype=torch.uint8, pin_memory=self._device.type == "cuda") for size in sizes]

        def run() -> list[Tensor]:
            self.backend.copy_blocks(blocks, host, [(0, 1)])
            self.backend.copy_blocks(host, blocks, [(1, 1)])
            return [torch.cat(blocks, 1)]

        yield run, [torch.cat(blocks, 1)[[0, 0]]], 0.0

    def _multiply(self, x: Intermediate, weight: Any, run: Callable[[], Intermediate]) -> Comparisons:
        expected = self._reference.linear(self._fill(x, weight), self._reference_weight(weight))
        allowed = self._allowed(weight) if isinstance(x, Tensor) else self._rounding
        if expected.shape[1] < 16:  # a few rows of a few outputs can all be near zero
            allowed *= 4
        yield lambda: [self._floats(run())], [expected], allowed

    def _write(self, op: str, inputs: list[Tensor], transform: Any, cache: LayerCache, num_tokens: int) -> Comparisons:
        cache, table = self._random_blocks(cache, num_tokens)
        positions = self._integers(1 if transform.rope_table is None else len(transform.rope_table), num_tokens)

        def write(backend: Backend, inputs: list[Tensor], cache: LayerCache, table: Sequence[int]) -> list[Tensor]:
            whole = example_batch([range(num_tokens)], table, cache.block_size, self._device)
            queries = getattr(backend, op)(*inputs, transform, cache, replace(whole, positions=positions))
            return [queries.flatten(1), *_decoded(_reference_cache(cache, table))]

        # Heads are filled as rows, or they would be taken for split-K partials.
        theirs = [self._fill(part.flatten(1)).view(part.shape) for part in inputs[:-1]] + [self._fill(inputs[-1])]
        expected = write(self._reference, theirs, _reference_cache(cache, table), range(len(table)))
        run = partial(write, self.backend, inputs, cache, table)
        yield lambda: run()[:1], expected[:1], self._rounding
        yield run, expected, self._rounding + (self.cache_rounding if cache.spec.dtype in CACHE_SCALES else 0)

    def _attend(
        self, attend: Callable[..., Tensor], queries: list[Tensor], cache: LayerCache, batch: Batch, scale: float
    ) -> Comparisons:
        depth = max(min(batch.longest_decode, MAX_DEPTH), len(queries[0]))
        cache, table = self._random_blocks(cache, depth)
        their_cache, width = _reference_cache(cache, table), sum(part.shape[2] for part in queries)
        their_queries = [part.normal_(std=width**-0.5 / scale, generator=self._random).float() for part in queries]

        def run(batch: Batch, num_rows: int) -> list[Tensor]:
            return [attend(self.backend, queries, cache, batch)[:num_rows]]

        for chunks in _example_chunks(batch, depth):
            ours, num_rows = self._batch_like(batch, chunks, table, cache.block_size), sum(map(len, chunks))
            theirs = example_batch(chunks, range(len(table)), cache.block_size, self._device)
            expected = attend(
                self._reference, their_queries, their_cache, replace(theirs, visible_ends=ours.visible_ends)
            )
            yield partial(run, ours, num_rows), [expected[:num_rows]], self._rounding

    def _recur(self, op: str, inputs: list[Tensor], rule: list[Any], state: LayerState, batch: Batch) -> Comparisons:
        """The reference goes token by token, so only a few chunks are filled."""
        if batch.longest_chunk == 1:
            inputs = [part[..., :4, :] for part in inputs]
            batch = replace(batch, lengths=batch.lengths[:4], slots=batch.slots[:4])
        their_inputs = [self._fill(part) for part in inputs]
        chunks = _example_chunks(batch, 2 * RECURRENT_CHUNK, min(RECURRENT_CHUNK, batch.longest_chunk))[-1]
        drafts = [0] * len(chunks)
        if batch.drafts:
            chunks, drafts = _with_a_draft(chunks, state.spec.max_drafts, batch.longest_chunk == 1)
        num_rows, num_live = sum(map(len, chunks)), sum(map(bool, chunks))
        if len(state.recent) < num_live:
            state = allocate_state(state.spec, num_live, self._device)
        live = [part[:num_live].flatten(1) for part in state.tensors if part.is_floating_point()]
        before = [self._fill(part) for part in live]
        starts = batch.lengths.new_tensor([chunk.start for chunk in chunks[:num_live]])

        def batch_of(backend: Backend, ranges: list[range]) -> Batch:
            if backend is self._reference:
                theirs = drafting_batch(ranges[:num_live], drafts[:num_live], False, self._device)
                return theirs if batch.drafts else replace(theirs, drafts=None)
            if not batch.drafts:
                return self._batch_like(batch, ranges, [0], 2**20)
            ours = drafting_batch(ranges, drafts, batch.longest_chunk == 1, self._device)
            return replace(ours, slots=batch.slots, longest_chunk=batch.longest_chunk)

        def run(backend: Backend, inputs: Sequence[Tensor], steps: list[list[range]]) -> list[Tensor]:
            for part, values in zip(live, before, strict=True):
                part.copy_(values)
            state.num_applied[:num_live] = starts[:, None] - 1  # so each has one accepted token to apply
            outs = [getattr(backend, op)(*inputs, *rule, state, batch_of(backend, step))[:num_rows] for step in steps]
            # Back ends may share an update's scale differently between key and steps, so only the next step shows it.
            return [*outs, *(part.clone() for part in live[:2])]

        first_chunks = [range(len(chunk)) for chunk in chunks]  # these must ignore the state
        for ranges in (chunks, first_chunks):
            steps = [ranges]
            if batch.drafts:  # the last drafted token is rejected
                ends = [chunk.stop - bool(count) for chunk, count in zip(ranges, drafts, strict=True)]
                steps.append([range(end, end + len(chunk)) for end, chunk in zip(ends, ranges, strict=True)])
            expected = run(self._reference, their_inputs, steps)
            yield partial(run, self.backend, inputs, steps), expected, 2 * self._rounding

    def _reference_weight(self, weight: Any) -> Any:
        return self._reference_weights[id(weight)]

    def _allowed(self, weight: Any) -> float:
        """For an op that makes or takes this weight's inputs."""
        if weight is None:
            return self._rounding
        theirs = self._reference_weight(weight)
        spec = theirs[0].spec if isinstance(theirs, list) else theirs.spec
        if not self.backend.choose_kernel(spec).quantizes_inputs:
            return self._rounding
        return self._rounding + (FP8_ROUNDING if spec.kind == "fp8" else INT8_ROUNDING)

    def _quantized_for(self, next_weight: Any, values: Tensor) -> Tensor:
        return values

    def _floats(self, x: Intermediate, next_weight: Any = None) -> Tensor:
        """A float32 copy, as the reference takes it."""
        return x.to(torch.float32, copy=True)

    def _fill(self, x: Intermediate, next_weight: Any = None) -> Tensor:
        """With random numbers. Returns them as the reference takes them."""
        return self._floats(x.normal_(generator=self._random))

    def _fill_codes(self, codes: Tensor, scales: Tensor | None) -> None:
        """With numbers of about 1, whatever their type."""
        values = torch.randn(codes.shape, generator=self._random, device=self._device).clamp_(-3, 3)
        if scales is not None:
            scales.uniform_(1 / 60, 1 / 30, generator=self._random)
            values *= 40
        codes.copy_(values.to(torch.float8_e4m3fn).view(torch.uint8) if codes.dtype == torch.uint8 else values)

    def _integers(self, end: int, count: int) -> Tensor:
        return torch.randint(end, (count,), generator=self._random, dtype=torch.int32, device=self._device)

    def _random_blocks(self, cache: LayerCache, num_positions: int) -> tuple[LayerCache, list[int]]:
        """And their table. They are the cache's last ones if it has so many, where offsets are largest."""
        num_blocks = -(-num_positions // cache.block_size)
        if len(cache.keys) < num_blocks:
            cache = self.backend.new_cache(cache.spec, num_blocks, cache.block_size)
        last = slice(-num_blocks, None)
        parts = (cache.keys, cache.key_scales, INT4_KEY_BITS), (cache.values, cache.value_scales, INT4_VALUE_BITS)
        for codes, scales, bits in parts:
            if cache.spec.dtype == "int4" and scales is not None:
                codes[last].random_(-128, 128, generator=self._random)
                scales[last].normal_(std=3 / 2**bits, generator=self._random)
            else:
                self._fill_codes(codes[last], None if scales is None else scales[last])
        order = torch.randperm(num_blocks, generator=self._random, device=self._device)
        return cache, (len(cache.keys) - 1 - order).tolist()

    def _batch_like(self, batch: Batch, chunks: list[range], table: list[int], block_size: int) -> Batch:
        """With the shape of `batch`, which chooses the kernels."""
        example = example_batch(chunks, table, block_size, self._device)
        bounds = {name: getattr(batch, name) for name in ("longest_chunk", "longest_sequence", "longest_decode")}
        if batch.visible_ends is not None:
            ends = [min(round_up(position + 1, TWO_WAY_SPAN), chunk.stop) for chunk in chunks for position in chunk]
            example = replace(example, visible_ends=batch.slots.new_tensor(ends + [1] * (len(batch.slots) - len(ends))))
        return replace(example, slots=batch.slots, **bounds)


def _example_chunks(batch: Batch, depth: int, short_chunk: int = SHORT_CHUNK) -> list[list[range]]:
    """Together they give work to every kernel that such a batch launches. Some rows may belong to no chunk."""
    num_tokens, num_sequences = len(batch.slots), len(batch.lengths)

    def decodes(count: int) -> list[range]:
        ends = [depth - index * depth // count for index in range(count)]
        return [range(end - 1, end) for end in ends]

    if batch.longest_chunk == 1:
        return [decodes(num_sequences)]
    num_decodes = min(num_sequences - 1, max(num_tokens - 2, 1), 3)
    examples = [
        [range(max(depth - num_tokens, 0), depth)],
        [*decodes(num_decodes), range(depth - min(short_chunk, num_tokens - num_decodes, depth), depth)],
    ]
    return [chunks + [range(0)] * (num_sequences - len(chunks)) for chunks in examples]


def _with_a_draft(chunks: list[range], max_drafts: int, as_decodes: bool) -> tuple[list[range], list[int]]:
    """And each one's number of drafted tokens. The first chunk takes its draft's rows from the last ones."""
    first, *others = [chunk for chunk in chunks if chunk]
    spare = len(others) if as_decodes else len(others[-1]) - 2 if others else 0
    count = max(min(max_drafts, spare, 2), 0)
    if as_decodes:
        others = others[count:]
    else:
        others[-1:] = [last[count:] for last in others[-1:]]
        others += [chunk for chunk in chunks if not chunk]
    return [range(first.start, first.stop + count), *others], [count] + [0] * len(others)


def _reference_cache(cache: LayerCache, table: Sequence[int]) -> LayerCache:
    """A copy of the table's blocks, in its order and in the reference's layout."""
    blocks = list(table)
    keys = cache.keys[blocks].mT if cache.has_transposed_keys else cache.keys[blocks]
    values = cache.values[blocks].mT if cache.has_transposed_values else cache.values[blocks]
    key_scales, value_scales = (
        None if part is None else part[blocks] for part in (cache.key_scales, cache.value_scales)
    )
    return LayerCache(cache.spec, cache.block_size, keys, values, key_scales, value_scales)


def _decoded(cache: LayerCache) -> Iterator[Tensor]:
    """Keys and then values of a cache in the reference's layout, with a row for each block and head."""
    yield decode(cache.keys, cache.key_scales, cache.spec.dtype, are_keys=True).flatten(0, 1).flatten(1)
    yield decode(cache.values, cache.value_scales, cache.spec.dtype, are_keys=False).flatten(0, 1).flatten(1)
