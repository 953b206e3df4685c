"""Fills a model's tree from a checkpoint, in two passes.

The first claims every tensor from the files' headers, which is all that validation and the memory plan need.
The second reads, fuses and packs them, a few linear layers at a time.
"""

import logging
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn

from nybble.display import load_reporter, progress_bar
from nybble.errors import OptionError
from nybble.kernels.backend import Backend
from nybble.kernels.threads import torch_threads
from nybble.kernels.weights import Weight, row_slices
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.names import NOT_THE_TEXT_MODEL, Matrices, StoredNames
from nybble.models.checkpoint.views import FLOATS, share
from nybble.models.config import ModelConfig
from nybble.models.families import build_model
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.mla import HeadsLinear
from nybble.models.layers.moe import ExpertsLinear
from nybble.models.link import Dataflow, bind, link
from nybble.quant.equalize import equalize
from nybble.quant.footprint import Footprint, vector_bytes
from nybble.quant.formats import WeightReader
from nybble.quant.formats.base import StoredModule, StoredWeight, unsupported
from nybble.quant.formats.dense import claim_dense, open_dense
from nybble.quant.formats.fp8 import open_fp8
from nybble.quant.formats.gguf import name_gguf_tensors
from nybble.quant.formats.trellis import takes_rows_apart
from nybble.quant.online import OnlineWeight, attach_cache, online_methods
from nybble.quant.pending import PendingExperts, PendingLinear, PendingVector
from nybble.quant.pending_heads import PendingHeads

log = logging.getLogger(__name__)

ROPE_BUFFERS = re.compile(r".*rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)")
CACHE_SCALES = re.compile(
    r".*(self_attn|mixer)\.(\w+\.)?(q|k|v|kv|prob)_((proj\.)?output_)?(scale|zero_point|global_scale)"
)
MAX_ROUNDING_THREADS = 8  # more only queue for the interpreter lock
MAX_READING_THREADS = 3  # each holds a layer, with a byte for each code


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        backend: Backend,
        quantization: str | None = None,
        threads: int = 1,
    ) -> None:
        self.checkpoint, self.reader = checkpoint, WeightReader(checkpoint)
        if quantization and self.reader.format:
            raise OptionError(
                f"--quantization is for unquantized checkpoints, and {checkpoint.source.name} is already quantized "
                f"({self.reader.format_name}). Leave the option out, and it runs as stored."
            )
        self.model = self._build(config)
        bind(self.model, backend)
        if checkpoint.gguf:
            name_gguf_tensors(self.model, checkpoint.gguf)
        self.conversion = getattr(self.model, "conversion", None)  # on the transformers path
        if self.conversion and not checkpoint.gguf:
            self.conversion.rename(checkpoint.store)
        self.names = StoredNames(self.model, checkpoint.store)
        self.quantization, self._threads = quantization, min(threads, MAX_ROUNDING_THREADS)
        self._methods = self._choose_methods()
        self._unwanted_biases: list[StoredModule] = []
        self.vectors: dict[tuple[nn.Module, str], PendingVector] = {}
        self.linears: dict[Linear, PendingLinear] = {}
        self.host_backends: dict[nn.Module, Backend] = {}  # of the modules that are not on the model's device
        self._claim_embedding_and_head()
        for module in self.model.modules():
            self._claim(module)
        self._check_leftovers()
        self._check_whole_blocks()
        specs = {linear: pending.specs for linear, pending in self.linears.items()}
        self.footprint = Footprint(backend, specs, vector_bytes(self.model))

    @property
    def is_tied(self) -> bool:
        """Whatever the config says: some tie a head that differs from the embedding."""
        return self.model.model.embed_tokens not in self.linears

    def largest_key_biases(self) -> list[float]:
        """For each layer that has a KV cache, as the bias reaches it."""
        largest = []
        for keys in self.model.key_projections():
            bias = self.linears[keys[0]].read_bias() if keys else None
            largest.append(float(bias[keys[1]].abs().max()) if keys and bias is not None else 0.0)
        return largest

    def check_dropped_biases(self) -> None:
        """Other values than zeros mean that the config is wrong."""
        for module in self._unwanted_biases:
            bias = module.claim("bias", None)
            if bias.read().any():
                how = f"is not all 0, though {module.store.config_name} gives this layer no bias"
                raise module.store.contradiction(bias, how)

    def load(self, max_cached_bytes: int = 0) -> None:
        """`max_cached_bytes` is the disk space for what `--quantization` computes, of this model and others."""
        model, footprint, cache = self.model, self.footprint, None
        self.check_dropped_biases()
        dataflow = Dataflow(model)
        sizes = {linear: footprint.bytes_of([linear]) for linear in self.linears}
        bar = progress_bar(sum(sizes.values()), "B", desc="Loading", delay=1)
        report = load_reporter("Loading the weights", sum(sizes.values()))
        # On thousands of small ops torch's threads mostly wait for each other, and on a busy machine for very long.
        with bar, torch_threads(1):
            if self.quantization:
                equalize(model, dataflow, self.linears, self.vectors)
                parts = [part for pending in self.linears.values() for part in pending.parts]
                rounded = [part for part in parts if isinstance(part, OnlineWeight)]
                cache = attach_cache(rounded, self.checkpoint, self.quantization, max_cached_bytes)
            # Largest first: its temporaries then come while little else is in memory.
            order = sorted(sizes, key=sizes.__getitem__, reverse=True)
            for linear, runs in zip(order, self._read_ahead(order), strict=True):
                self.linears[linear].load(self.host_backends.get(linear, model.backend), runs)
                runs.clear()  # or they would stay while the next are awaited
                footprint.specs[linear] = self.linears[linear].specs
                bar.update(sizes[linear])
                report(bar.n)
            for (module, _), vector in self.vectors.items():
                vector.load(self.host_backends.get(module, model.backend))
        if self.is_tied:
            model.model.embed_tokens.weights = model.lm_head.weights
        link(model, dataflow)
        model.finish_loading()
        if cache:
            cache.report()

    def _build(self, config: ModelConfig) -> CausalLM:
        return build_model(config)

    def _choose_methods(self) -> dict[Linear, str | None]:
        return online_methods(self.model, self.quantization)

    def _read_ahead(self, order: list[Linear]) -> Iterator[list[Weight]]:
        """The next few layers are read and decoded while one is packed."""
        count = 1 if self.quantization else min(self._threads, MAX_READING_THREADS)  # rounding has threads of its own
        with ThreadPoolExecutor(count) as pool:
            reading: deque[Future[list[Weight]]] = deque()
            for linear in order:
                reading.append(pool.submit(self.linears[linear].read_runs))
                if len(reading) > count:
                    yield reading.popleft().result()
            while reading:
                yield reading.popleft().result()

    def _claim(self, module: nn.Module) -> None:
        name = self.names[module]
        for attribute, parameter in module.named_parameters(recurse=False):
            self.vectors[module, attribute] = PendingVector(module, attribute, self._vector(name, attribute, parameter))
        if module in (self.model.model.embed_tokens, self.model.lm_head):
            return
        if isinstance(module, ExpertsLinear):
            experts = [self._linear(module, matrices) for matrices in self.names.expert_matrices(module)]
            self.linears[module] = PendingExperts(name.rpartition(".")[0], experts)
        elif isinstance(module, HeadsLinear):
            self.linears[module] = self._heads(module)
        elif isinstance(module, Embedding) and module.parts:
            self.linears[module] = self._sharded_table(module)
        elif isinstance(module, Linear):
            self.linears[module] = self._linear(module, self.names.matrices(module))

    def _vector(self, name: str, attribute: str, parameter: Tensor) -> Callable[[], Tensor]:
        if (fill := vars(parameter).get("fill")) is not None:
            return partial(torch.full, parameter.shape, fill)
        module, suffix = self.reader.module(name, 0, 0), vars(parameter).get("stored_as") or attribute
        if vars(parameter).get("is_integer"):
            return module.claim(suffix, [torch.int64], tuple(parameter.shape)).read
        if self.conversion and suffix == "weight" and parameter.ndim == 2:  # a router, which may be quantized
            matrix = self.reader.open(self.reader.module(name, *parameter.shape))
            return lambda: matrix.read().dequantize()
        return partial(module.read_finite, module.claim(suffix, FLOATS, tuple(parameter.shape)))

    def _linear(self, linear: Linear, matrices: Matrices) -> PendingLinear:
        modules = [self.reader.module(name, size, linear.in_features) for name, size in matrices]
        parts = [self._open(module, self._methods[linear]) for module in modules]
        return PendingLinear(linear, parts, self._bias(linear, modules))

    def _bias(self, linear: Linear, modules: list[StoredModule]) -> Callable[[], Tensor] | None:
        if linear.has_bias:
            stored = [(module, module.claim("bias", FLOATS, (module.out_features,))) for module in modules]
            return lambda: torch.cat([module.read_finite(bias) for module, bias in stored])
        for module in modules:
            self._allow_zero_bias(module)
        return None

    def _sharded_table(self, table: Embedding) -> PendingLinear:
        """Its shards share one scale. Quantizers of any format pass an FP8 table on as they found it."""
        store, name, matrices = self.checkpoint.store, self.names[table], self.names.matrices(table)
        shards = [self.reader.module(shard, size, table.in_features) for shard, size in matrices]
        shared = partial(share, store, name, [shard.name for shard in shards])
        shared("weight_scale_2")
        if shards[0].dtype("weight") != torch.float8_e4m3fn or not shared("weight_scale"):
            return self._linear(table, matrices)
        parts = [open_fp8(shard, (None, None), eight_bit_inputs=False) or open_dense(shard) for shard in shards]
        return PendingLinear(table, parts, None)

    def _heads(self, linear: HeadsLinear) -> PendingHeads:
        name = self.names[linear]
        if not self.names.has_weight(f"{name}.keys"):
            return PendingHeads(linear, self._linear(linear, self.names.matrices(linear)).parts)
        halves = [
            self.reader.module(f"{name}.{half}", linear.num_heads * height, width)
            for half, (height, width) in linear.head_shapes.items()
        ]
        return PendingHeads(linear, [self._open(half, self._methods[linear]) for half in halves])

    def _open(self, module: StoredModule, method: str | None) -> StoredWeight | OnlineWeight:
        return OnlineWeight(module, method, self._threads) if method else self.reader.open(module)

    def _allow_zero_bias(self, module: StoredModule) -> None:
        """Some tools save one for a layer that has none."""
        if module.has("bias"):
            module.ignore("bias")
            self._unwanted_biases.append(module)

    def _claim_embedding_and_head(self) -> None:
        pair: tuple[Embedding, Linear] = self.model.model.embed_tokens, self.model.lm_head
        embedding, head = (self.reader.module(self.names[end], end.out_features, end.in_features) for end in pair)
        bias = self._bias(pair[1], [head])
        if self.model.config.tied_head and self._has_one_copy(embedding, head):
            if self.names.has_weight(embedding.name) or not self.names.has_weight(head.name):
                head = embedding
        else:
            self.linears[pair[0]] = PendingLinear(pair[0], [self._open(embedding, None)], None)
        self.linears[pair[1]] = PendingLinear(pair[1], [self._open(head, self._methods[pair[1]])], bias)

    def _has_one_copy(self, embedding: StoredModule, head: StoredModule) -> bool:
        if not (self.names.has_weight(embedding.name) and self.names.has_weight(head.name)):
            return True
        if embedding.dtype("weight") not in FLOATS or head.dtype("weight") not in FLOATS:
            return False  # a quantizer untied them to quantize one
        first, second = claim_dense(embedding), claim_dense(head)
        slices = row_slices(head.out_features, head.in_features)
        if not self.checkpoint.source.is_local(second.file_name):  # only inspected: a few rows must do
            slices = iter([next(slices)])
        with torch_threads(1):
            if all(torch.equal(first.read(rows).float(), second.read(rows).float()) for rows in slices):
                return True
        if self.checkpoint.adapter:
            return False
        warnings.warn(
            f"config.json ties the head to the embedding, but {second.name} differs from it. The stored head is used.",
            stacklevel=2,
        )
        return False

    def _check_whole_blocks(self) -> None:
        """`nybble quantize` writes no trellis weight that the model would have to take apart, but another tool may."""
        for linear, whole in self.linears.items():
            pending = whole.experts[0] if isinstance(whole, PendingExperts) else whole
            if all(part.spec.kind != "trellis" for part in pending.parts):
                continue
            is_embedding = linear is self.model.lm_head and self.is_tied
            if is_embedding or takes_rows_apart(linear, pending.row_order):
                raise unsupported(f"the trellis code for {self.names[linear]}, whose rows are needed one by one")

    def _check_leftovers(self) -> None:
        store = self.checkpoint.store
        if any(map(CACHE_SCALES.fullmatch, store.unclaimed)):
            log.info("The checkpoint's KV cache scales are not used: the cache keeps a scale per token and head.")
        unused = self.names.unused_prefixes()
        store.unclaimed -= {name for name in store.unclaimed if f"{name}.".startswith(unused)}
        if self.conversion:
            store.unclaimed -= set(filter(self.conversion.passes_over, store.unclaimed))
        known = ROPE_BUFFERS, CACHE_SCALES, NOT_THE_TEXT_MODEL
        store.refuse_leftovers([name for name in store.unclaimed if not any(pattern.match(name) for pattern in known)])
