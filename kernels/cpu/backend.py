"""The CPU back end. Each op checks what C would take on trust, allocates its result, and makes one native call."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import Batch, CacheSpec, HeadTransform, KernelChoice, LatentTransform, LayerCache, Sampling
from nybble.kernels.cpu import calls, fields, packing
from nybble.kernels.cpu.arena import Arena
from nybble.kernels.cpu.calls import Native, address, describe_activation, describe_cache
from nybble.kernels.cpu.fields import checked_address, head_strides, row_stride
from nybble.kernels.cpu.graph import CpuGraph, GraphPool
from nybble.kernels.cpu.library import ISAS, choose_isa
from nybble.kernels.cpu.packing import CpuLayout, CpuWeight
from nybble.kernels.memory import CPU, allocate_cache, copy_blocks
from nybble.kernels.operands import L2_EPS, Activation, DeltaRule, LayerState, Lora, Mamba, Norm, PackedExperts, Routing
from nybble.kernels.reference.sampling import adjust
from nybble.kernels.threads import torch_threads
from nybble.kernels.weights import Weight, WeightSpec, check_embedding


class CpuBackend:
    """A token's results are the same bit for bit in any batch, and with any number of threads."""

    name = "cpu"
    device = CPU
    dtype = torch.float32
    needs_float_cache = False

    def __init__(self, threads: int, round_inputs: bool = True, isa: str | None = None, coarsely: bool = False) -> None:
        """With `round_inputs`, quantized weights multiply inputs rounded to int8, with a scale per 32.

        `coarsely` takes up to a bit more from the inputs of 8-bit weights, where that is faster.
        """
        if threads < 1:
            raise OptionError(f"The cpu back end needs at least one thread, not {threads}.")
        self.threads, self.round_inputs, self.isa = threads, round_inputs, choose_isa(isa)
        self._coarsely = coarsely
        self._native, self._arena, self._graph_pool = Native(self.isa, threads), Arena(), GraphPool()
        self._run = self._native.run

    def describe(self) -> str:
        return f"{ISAS[self.isa]}, {self.threads} {'thread' if self.threads == 1 else 'threads'}"

    def stepping(self) -> AbstractContextManager[object]:
        # After a parallel op torch's threads spin, on the cores that ours need.
        return torch_threads(1)

    def capture(self, step: Callable[[], Tensor]) -> CpuGraph:
        return CpuGraph(self._native, self._graph_pool, step)

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        return self._layout(spec).kernel()

    def pack(self, weight: Weight, bias: Tensor | None = None) -> CpuWeight:
        return packing.pack(weight, bias, self._layout(weight.spec), self._arena)

    def pack_experts(self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Tensor | None]]) -> CpuWeight:
        return packing.pack_experts(experts, count, self._layout(spec), self._arena)

    def _layout(self, spec: WeightSpec) -> CpuLayout:
        return CpuLayout.of(spec, self._native, self.round_inputs, self._coarsely)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        return allocate_cache(spec, num_blocks, block_size, CPU, transpose_keys=True)

    copy_blocks = staticmethod(copy_blocks)

    def embed(self, token_ids: Tensor, weight: CpuWeight) -> Tensor:
        check_embedding(weight.kind)
        ids = token_ids.int().contiguous()
        count = ids.shape[0]
        out = torch.empty(count, weight.in_features, dtype=torch.float32, device=CPU)
        self._run(calls.Embed(weight=weight.descriptor, num_tokens=count, token_ids=ids.data_ptr(), out=out.data_ptr()))
        return out

    def linear(self, x: Tensor, weight: CpuWeight, out: Tensor | None = None) -> Tensor:
        num_tokens = x.shape[0]
        x_stride = row_stride(x, num_tokens, weight.in_features)
        if out is None:
            out, out_stride = x.new_empty(num_tokens, weight.out_features), weight.out_features
        else:
            out_stride = row_stride(out, num_tokens, weight.out_features)
        call = calls.Linear(
            weight=weight.descriptor,
            num_tokens=num_tokens,
            x=x.data_ptr(),
            x_stride=x_stride,
            out=out.data_ptr(),
            out_stride=out_stride,
        )
        self._run(call)
        return out

    project = linear

    def add(self, x: Tensor, y: Tensor | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        num_tokens, width = x.shape
        out = x.new_empty(num_tokens, width)
        call = calls.Add(num_tokens=num_tokens, width=width, out=out.data_ptr())
        call.x, call.x_stride, call.x_scale = x.data_ptr(), row_stride(x, num_tokens, width), x_scale
        if y is not None:
            call.y, call.y_stride, call.y_scale = y.data_ptr(), row_stride(y, num_tokens, width), y_scale
        self._run(call)
        return out

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, next_weight: object = None
    ) -> tuple[Tensor, Tensor]:
        num_tokens, width = x.shape
        out = x.new_empty(num_tokens, width)
        total = x.new_empty(num_tokens, width) if residual is None else residual
        num_groups = norm.weight.shape[0] if norm.weight.ndim == 2 else 1
        call = calls.AddNorm(
            num_tokens=num_tokens,
            width=width,
            x=x.data_ptr(),
            x_stride=row_stride(x, num_tokens, width),
            residual=total.data_ptr(),
            residual_stride=row_stride(total, num_tokens, width),
            first=residual is None,
            num_groups=num_groups,
            norm_weight=checked_address(norm.weight, num_groups * width),
            bias=checked_address(norm.bias, width),
            post_norm=checked_address(norm.post_norm, width),
            eps=norm.eps,
            post_eps=norm.eps if norm.post_eps is None else norm.post_eps,
            scale=norm.scale,
            out=out.data_ptr(),
        )
        self._run(call)
        return out, total

    def rope_write(self, qkv: Tensor, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
        num_tokens, width = qkv.shape
        head_dim = cache.spec.head_dim
        num_heads = width // head_dim - (0 if transform.only_queries else 2 * cache.spec.num_kv_heads)
        num_positions, rotary_dim = (0, 0) if transform.rope_table is None else transform.rope_table.shape
        if rotary_dim > head_dim:
            raise ValueError(f"The rope table turns {rotary_dim} dimensions, and a head has only {head_dim}.")
        num_query_scales = 0 if transform.query_scales is None else transform.query_scales.shape[0]
        queries = qkv.new_empty(num_tokens, num_heads, head_dim)
        call = calls.RopeWrite(
            cache=describe_cache(cache),
            num_tokens=num_tokens,
            num_heads=num_heads,
            qkv=qkv.data_ptr(),
            qkv_stride=row_stride(qkv, batch.slots.shape[0], width),
            positions=batch.positions.data_ptr(),
            slots=batch.slots.data_ptr(),
            rope_table=address(transform.rope_table),
            num_positions=num_positions,
            rotary_dim=rotary_dim,
            query_norm=checked_address(transform.query_norm, head_dim),
            key_norm=checked_address(transform.key_norm, head_dim),
            value_norm=checked_address(transform.value_norm, head_dim),
            eps=transform.eps,
            query_scales=checked_address(transform.query_scales, num_query_scales),
            num_query_scales=num_query_scales,
            only_queries=transform.only_queries,
            queries=queries.data_ptr(),
        )
        self._run(call)
        return queries

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        window: int | None,
        next_weight: object = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        num_tokens, num_heads, head_dim = queries.shape
        if cache.spec.latent_dim:
            raise ValueError("Expected a cache of keys and values. One of latents is for latent_attention.")
        out = queries.new_empty(num_tokens, num_heads * head_dim)
        call = calls.Attention(
            **fields.of_attention(queries, cache, batch),
            scale=scale,
            window=window or 0,
            sinks=checked_address(sinks, num_heads),
            soft_cap=soft_cap or 0.0,
            out=out.data_ptr(),
        )
        self._run(call)
        return out

    def latent_write(
        self, queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, batch: Batch
    ) -> Tensor:
        num_tokens, num_heads = batch.slots.shape[0], queries.shape[1]
        head_dim, latent_dim, num_positions = cache.spec.head_dim, cache.spec.latent_dim, len(transform.rope_table)
        turning, out = queries[..., -head_dim:], queries.new_empty(num_tokens, num_heads, head_dim)
        call = calls.LatentWrite(
            cache=describe_cache(cache),
            num_tokens=num_tokens,
            num_heads=num_heads,
            queries=turning.data_ptr(),
            kv=kv.data_ptr(),
            kv_stride=row_stride(kv, num_tokens, latent_dim + head_dim),
            positions=batch.positions.data_ptr(),
            slots=batch.slots.data_ptr(),
            rope_table=checked_address(transform.rope_table, num_positions * head_dim),
            num_positions=num_positions,
            is_interleaved=transform.is_interleaved,
            norm=checked_address(transform.norm, latent_dim),
            eps=transform.eps,
            out=out.data_ptr(),
        )
        call.queries_stride, call.head_stride = head_strides(turning, num_tokens, num_heads, head_dim)
        self._run(call)
        return out

    def linear_heads(self, x: Tensor, weights: CpuWeight) -> Tensor:
        num_tokens, num_heads = x.shape[0], len(weights.tensors[0])
        out = x.new_empty(num_tokens, num_heads, weights.out_features)
        call = calls.LinearHeads(
            weights=weights.descriptor, num_tokens=num_tokens, num_heads=num_heads, x=x.data_ptr(), out=out.data_ptr()
        )
        call.x_stride, call.head_stride = head_strides(x, num_tokens, num_heads, weights.in_features)
        self._run(call)
        return out

    def latent_attention(
        self, queries: Tensor, rope_queries: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> Tensor:
        out = queries.new_empty(*rope_queries.shape[:2], cache.spec.latent_dim)
        call = calls.Attention(
            **fields.of_attention(rope_queries, cache, batch),
            latent_queries=checked_address(queries, out.numel()),
            scale=scale,
            out=out.data_ptr(),
        )
        self._run(call)
        return out

    def activate(
        self,
        gate: Tensor,
        up: Tensor | None,
        activation: Activation,
        next_weight: object = None,
        in_place: bool = False,
    ) -> Tensor:
        num_tokens, width = (gate if up is None else up).shape
        has_one_gate = gate.shape[1] == 1
        gate_stride = row_stride(gate, num_tokens, 1 if has_one_gate else width)
        out = gate.view(-1).view(num_tokens, width) if in_place else gate.new_empty(num_tokens, width)
        call = calls.Activate(
            activation=describe_activation(activation),
            num_tokens=num_tokens,
            width=width,
            gate=gate.data_ptr(),
            gate_stride=gate_stride,
            has_one_gate=has_one_gate,
            up=address(up),
            up_stride=0 if up is None else row_stride(up, num_tokens, width),
            out=out.data_ptr(),
        )
        self._run(call)
        return out

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        (num_tokens, num_experts), top_k = scores.shape, routing.top_k
        if not 0 < top_k <= num_experts or not 0 < routing.top_groups <= routing.num_groups:
            raise ValueError(f"Expected to choose 1 to {num_experts} experts, from 1 to {routing.num_groups} groups.")
        if num_experts % routing.num_groups:
            raise ValueError(f"{num_experts} experts cannot be in {routing.num_groups} groups of one size.")
        chosen, shares = scores.new_empty(num_tokens, top_k, dtype=torch.int32), scores.new_empty(num_tokens, top_k)
        call = calls.Route(
            num_tokens=num_tokens,
            num_experts=num_experts,
            top_k=top_k,
            normalizes=routing.normalizes,
            is_sigmoid=routing.is_sigmoid,
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            scores=checked_address(scores, num_tokens * num_experts),
            scales=checked_address(routing.scales, num_experts),
            bias=checked_address(routing.bias, num_experts),
            eps=routing.eps,
            chosen=chosen.data_ptr(),
            shares=shares.data_ptr(),
        )
        self._run(call)
        return chosen, shares

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        num_tokens, top_k = x.shape[0], chosen.shape[1]
        width, size = experts.down.out_features, experts.down.in_features
        sizes = [weight.out_features for weight in experts.gate_up]
        if sizes not in ([[2 * size], [size, size]] if experts.is_gated else [[size]]):
            raise ValueError(f"Expected {size} outputs for up, and as many for a gate if there is one, not {sizes}.")
        widths = {"rows": width, "gate_up": sum(sizes), "hidden": size, "out": width}
        buffers = {name: x.new_empty(num_tokens, columns) for name, columns in widths.items()}
        call = calls.Moe(
            gate=experts.gate_up[0].descriptor,
            down=experts.down.descriptor,
            activation=describe_activation(experts.activation),
            num_tokens=num_tokens,
            num_experts=len(experts.down.tensors[0]),
            top_k=top_k,
            is_gated=experts.is_gated,
            x=x.data_ptr(),
            x_stride=row_stride(x, num_tokens, width),
            chosen=checked_address(chosen, num_tokens * top_k, torch.int32),
            shares=checked_address(shares, num_tokens * top_k),
            **{name: buffer.data_ptr() for name, buffer in buffers.items()},
        )
        if len(experts.gate_up) == 2:
            call.up = experts.gate_up[1].descriptor
        self._run(call)
        return buffers["out"]

    def delta_net(
        self, qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        num_tokens, num_heads = qkv.shape[0], state.spec.num_value_heads
        out = qkv.new_empty(num_tokens, num_heads * state.spec.value_dim)
        call = calls.DeltaNet(
            layer=fields.recurrence(qkv, rule.conv, None, state, batch),
            rates=checked_address(rule.rates, num_heads),
            biases=checked_address(rule.biases, num_heads),
            strengths=strengths.data_ptr(),
            strengths_stride=row_stride(strengths, num_tokens, num_heads),
            decays=decays.data_ptr(),
            decays_stride=row_stride(decays, num_tokens, num_heads),
            eps=L2_EPS,
            out=out.data_ptr(),
        )
        self._run(call)
        return out

    def mamba(self, xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Tensor:
        num_tokens, num_heads = xbc.shape[0], state.spec.num_value_heads
        out = xbc.new_empty(num_tokens, num_heads * state.spec.value_dim)
        call = calls.Mamba(
            layer=fields.recurrence(xbc, rule.conv, rule.conv_bias, state, batch),
            rates=checked_address(rule.rates, num_heads),
            biases=checked_address(rule.biases, num_heads),
            skips=checked_address(rule.skips, num_heads),
            steps=steps.data_ptr(),
            steps_stride=row_stride(steps, num_tokens, num_heads),
            min_step=rule.min_step,
            max_step=rule.max_step,
            out=out.data_ptr(),
        )
        self._run(call)
        return out

    def short_conv(self, x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Tensor:
        out = x.new_empty(x.shape)
        self._run(calls.ShortConv(layer=fields.recurrence(x, conv, bias, state, batch), out=out.data_ptr()))
        return out

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, slots: Tensor) -> Tensor:
        num_tokens = x.shape[0]
        call = calls.AddLora(**fields.of_lora(lora), num_tokens=num_tokens)
        call.slots = checked_address(slots, num_tokens, torch.int32)
        call.x, call.x_stride = x.data_ptr(), row_stride(x, num_tokens, call.num_inputs)
        call.y, call.y_stride = y.data_ptr(), row_stride(y, num_tokens, call.num_outputs)
        self._run(call)
        return y

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(logits.shape[0])
        self._run(calls.LogSumExp(**fields.of_logits(logits), out=out.data_ptr()))
        return out

    adjust = staticmethod(adjust)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        num_rows = logits.shape[0]
        settings, keys = sampling.settings, sampling.keys
        if row_stride(settings, num_rows, 4) != 4 or keys.dtype is not torch.int64 or keys.shape != (num_rows,):
            raise ValueError(f"Expected contiguous settings and an int64 key for each of {num_rows} rows.")
        token_ids = keys.new_empty(num_rows)
        call = calls.Sample(
            **fields.of_logits(logits),
            settings=settings.data_ptr(),
            keys=keys.data_ptr(),
            token_ids=token_ids.data_ptr(),
        )
        self._run(call)
        return token_ids
