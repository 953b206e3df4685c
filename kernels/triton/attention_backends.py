"""FlashAttention and FlashInfer in place of our attention kernel. They read the blocks that `rope_write` fills."""

import importlib
from typing import Any

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.backend import CACHE_STORAGE, Batch, CacheSpec, HeadTransform, LayerCache
from nybble.kernels.examples import example_batch
from nybble.kernels.triton import attention
from nybble.kernels.triton.cache import new_cache, rope_write
from nybble.kernels.triton.chunks import Route
from nybble.kernels.triton.device import Gpu

MAX_ERROR = {torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of any token, against our kernel


class AttentionBackend:
    name: str
    package: str
    can_be_captured = True
    block_multiple = 1

    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        self._dtype, self._gpu = dtype, gpu
        self._trusted: set[tuple] = set()
        if dtype not in MAX_ERROR:
            raise self._error("needs 16-bit activations. Change --dtype")
        try:
            self._module: Any = importlib.import_module(self.name.replace("-", "_"))
        except (ImportError, OSError, RuntimeError) as error:
            raise self._error(f"cannot be imported ({error}). Run pip install {self.package}") from None

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        if spec.latent_dim:
            raise OptionError(f"--attention-backend {self.name} cannot run latent attention (MLA) here. Leave it out.")
        if CACHE_STORAGE[spec.dtype] != self._dtype:  # neither takes a scale for each token
            wanted = str(self._dtype).removeprefix("torch.")
            raise self._error(f"cannot read a KV cache of {spec.dtype} here. Give --kv-cache-dtype {wanted}")
        if block_size % self.block_multiple:
            raise self._error(f"cannot read blocks of {block_size} tokens. Give --block-size {self.block_multiple}")
        cache = new_cache(spec, num_blocks, block_size, self._gpu.device)
        cache.keys.zero_()  # both packages give unwritten slots a weight of zero, which would not hide a NaN
        cache.values.zero_()
        return cache

    def attention(
        self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        """The first call with each shape of layer comes at start-up, and is not captured."""
        layer = queries.shape[1], cache.spec, cache.block_size, scale, window, soft_cap
        if layer not in self._trusted:
            self._compare(*layer)
            self._trusted.add(layer)
        return self._attend(queries, cache, batch, scale, window, soft_cap).flatten(1)

    def _attend(
        self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        raise NotImplementedError

    def _error(self, problem: str) -> OptionError:
        return OptionError(f"--attention-backend {self.name} {problem}, or leave the option out.")

    def _compare(
        self, num_heads: int, spec: CacheSpec, size: int, scale: float, window: int | None, soft_cap: float | None
    ) -> None:
        """Decodes alone and beside a chunk, in blocks that are out of order, and past the window."""
        device, generator = self._gpu.device, torch.Generator().manual_seed(0)
        length = size + 37 + (window or 0)
        table = list(range(-(-length // size), 0, -1))
        cache = self.new_cache(spec, len(table) + 1, size)
        qkv = torch.randn(length, (num_heads + 2 * spec.num_kv_heads) * spec.head_dim, generator=generator)
        whole = example_batch([range(length)], table, size, device)
        queries = rope_write(
            qkv.to(device, self._dtype), HeadTransform(), cache, whole, length, self._dtype, self._gpu.isa
        )
        decodes = [range(length - 1, length), range(4, 5)]
        for chunks in (decodes, [*decodes, range(length - 30, length - 2)]):
            batch = example_batch(chunks, table, size, device)
            own = queries.index_select(0, batch.positions)
            expected = attention.attention(own, cache, batch, scale, window, self._gpu.isa, Route(), soft_cap=soft_cap)
            assert isinstance(expected, Tensor)
            try:
                got = self._attend(own, cache, batch, scale, window, soft_cap).flatten(1).float()
            except Exception as problem:  # each package has its own ways to refuse a GPU or a shape
                raise self._error(f"failed on this GPU and model: {problem}. Try another version") from problem
            error = float(((got - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())
            if not error < MAX_ERROR[self._dtype]:
                raise self._error(f"differs from the Triton kernel by {error:.1%}. Try another version")


class FlashAttention(AttentionBackend):
    name, package = "flash-attn", "flash-attn"
    block_multiple = 256

    def _attend(
        self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        keys, values = cache.keys.transpose(1, 2), cache.values.transpose(1, 2)  # it takes any strides but the last
        # Its function for decoding reads the lengths on the host in newer versions. This one splits the keys as well.
        return self._module.flash_attn_varlen_func(
            queries, keys, values, batch.chunk_starts, _starts(batch.lengths), batch.longest_chunk,
            batch.longest_sequence, softmax_scale=scale, causal=True, softcap=soft_cap or 0.0,
            window_size=(window - 1, 0) if window else (-1, -1), block_table=_table_rows(batch, cache.block_size),
        )  # fmt: skip


class FlashInfer(AttentionBackend):
    name, package = "flashinfer", "flashinfer-python"
    can_be_captured = False  # it plans each step on the host

    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        super().__init__(dtype, gpu)
        self._wrappers: dict[tuple, Any] = {}
        self._planned: dict[tuple, Batch] = {}

    def _attend(
        self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        spec, size = cache.spec, cache.block_size
        layer = queries.shape[1], spec, scale, window, soft_cap
        if layer not in self._wrappers:
            # Twice what splitting the keys takes: float32 tiles of 128 rows, two for each multiprocessor.
            num_rows = 4 * self._gpu.num_multiprocessors * queries.shape[1] // spec.num_kv_heads * 128
            workspace = torch.zeros(
                max(4 * num_rows * (spec.head_dim + 1), 2**27), dtype=torch.uint8, device=queries.device
            )
            self._wrappers[layer] = self._module.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        if self._planned.get(layer) is not batch:
            lengths = batch.lengths[batch.lengths > 0]  # the empty chunks come last
            num_blocks, tables = (lengths + size - 1) // size, _table_rows(batch, size)[: len(lengths)]
            is_used = torch.arange(tables.shape[1], device=queries.device) < num_blocks[:, None]
            self._wrappers[layer].plan(
                batch.chunk_starts[: len(lengths) + 1], _starts(num_blocks), tables[is_used], (lengths - 1) % size + 1,
                queries.shape[1], spec.num_kv_heads, spec.head_dim, size, causal=True, sm_scale=scale,
                window_left=window - 1 if window else -1, q_data_type=queries.dtype, kv_data_type=queries.dtype,
                logits_soft_cap=soft_cap,
            )  # fmt: skip
            self._planned[layer] = batch
        return self._wrappers[layer].run(queries, (cache.keys, cache.values))


ATTENTION_BACKENDS: dict[str, type[AttentionBackend]] = {kind.name: kind for kind in (FlashAttention, FlashInfer)}


def _starts(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))


def _table_rows(batch: Batch, block_size: int) -> Tensor:
    """[sequences, blocks]. Past a sequence's length stand other blocks, which nothing reads."""
    blocks = torch.arange(-(-batch.longest_sequence // block_size), device=batch.lengths.device)
    return batch.block_tables[(batch.table_starts[:, None] + blocks).clamp_max(len(batch.block_tables) - 1)]
