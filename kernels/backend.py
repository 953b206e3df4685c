"""The ops that a model calls, and the data that they take. Each back end implements all of them.

Activations are flat [tokens, width] tensors with contiguous rows, in the back end's `dtype`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.operands import Activation, DeltaRule, LayerState, Lora, Mamba, Norm, PackedExperts, Routing
from nybble.kernels.weights import Weight, WeightSpec

# The quantized cache types have a scale per token and head; the float types have none.
CACHE_SCALES = {"fp8": torch.float32, "int8": torch.float32, "int4": torch.bfloat16}
CACHE_CODE_LIMITS = {"fp8": 448.0, "int8": 127.0}  # the largest code of each one-byte type
INT4_KEY_BITS, INT4_VALUE_BITS = 6, 4  # at equal bits, keys would add eight times the error of values
CACHE_STORAGE = {
    "fp8": torch.uint8,  # E4M3 as plain bytes, for hardware that has no such type
    "int8": torch.int8,
    "int4": torch.int8,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
}
NUM_ADJUSTING_LISTS = 6
SEGMENT_TOKENS = 128  # see `Backend.sample`

# Activations between two ops: a tensor, or on Triton split-K partials or an input that is already quantized.
Intermediate = Any


@dataclass(frozen=True)
class Drafts:
    """What recurrent layers must know of a batch that may have drafts. Both tensors are [sequences].

    In a batch of decodes, a longer chunk is cut into a sequence for each token. The first of them has the numbers of
    the whole chunk here, and the others have zeros.
    """

    chunk_sizes: Tensor
    counts: Tensor  # the chunk's last tokens that are drafted. At most one other token comes before them


@dataclass(frozen=True)
class Batch:
    """One step's chunks, laid end to end. Tensors are contiguous int32 on the back end's device.

    A padded batch may end in empty chunks. Its three integers are upper bounds, so that many steps can share a graph.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: rows of the rope table
    slots: Tensor  # [tokens]: where each token's key and value go
    chunk_starts: Tensor  # [sequences + 1]: each sequence's first token in this batch, then the number of tokens
    lengths: Tensor  # [sequences]: tokens in the cache once this chunk is written
    table_starts: Tensor  # [sequences]: where each one's block table starts in `block_tables`
    block_tables: Tensor  # end to end; behind a sequence's window stands the null block
    longest_chunk: int  # if it is 1, no chunk is empty
    longest_sequence: int
    longest_decode: int  # of the sequences whose chunk is one token
    states: Tensor | None = None  # [sequences]: each one's place in the recurrent layers' states
    other_groups: tuple[Batch, ...] = ()  # the same, with the slots and tables of each further cache group
    # [tokens]: for two-way attention, how many of its sequence's tokens each one sees. It takes in the token itself,
    # is at most the sequence's length, and never falls along a chunk.
    visible_ends: Tensor | None = None
    drafts: Drafts | None = None  # only for states with `max_drafts`

    def of_group(self, index: int) -> Batch:
        return self.other_groups[index - 1] if index else self


@dataclass(frozen=True)
class CacheSpec:
    """What one attention layer keeps for each token.

    In int4, codes are signed, and so is a scale: the number that is furthest from zero takes the lowest code.
    Byte i of a value has dimension 2i in its low nibble and 2i + 1 in its high one. A key is three planes of bytes.
    Byte i of plane p has dimension 4i + p in its high six bits, and below them bits 2p and 2p + 1 of dimension 4i + 3.
    """

    num_kv_heads: int
    head_dim: int
    dtype: str  # a key of CACHE_STORAGE
    latent_dim: int = 0  # MLA: the one head's value is the latent, and its key is only the part that rope turns

    def __post_init__(self) -> None:
        for width in (self.head_dim, self.value_dim):
            if self.dtype == "int4" and width % 4:
                raise OptionError(
                    f"--kv-cache-dtype int4 packs a head's dimensions in fours, and this model's have {width}. "
                    "Use int8 or fp8."
                )

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def key_width(self) -> int:
        """In elements of CACHE_STORAGE."""
        return self.head_dim * INT4_KEY_BITS // 8 if self.dtype == "int4" else self.head_dim

    @property
    def value_width(self) -> int:
        return self.value_dim * INT4_VALUE_BITS // 8 if self.dtype == "int4" else self.value_dim

    @property
    def hadamard_size(self) -> int:
        """In integers, one large channel would set a key's step. A Hadamard matrix spreads it over this many instead.

        The queries are rotated alike, so no score changes.
        """
        is_rotated = self.dtype == "int4" or (self.dtype == "int8" and not self.latent_dim)
        return self.head_dim & -self.head_dim if is_rotated else 1

    @property
    def value_hadamard_size(self) -> int:
        """The same for values. Attention rotates its result back, and MLA's queries to match."""
        return self.value_dim & -self.value_dim if self.dtype == "int4" else 1

    @property
    def bytes_per_token(self) -> int:
        scale_bytes = CACHE_SCALES[self.dtype].itemsize if self.dtype in CACHE_SCALES else 0
        code_bytes = (self.key_width + self.value_width) * CACHE_STORAGE[self.dtype].itemsize
        return self.num_kv_heads * (code_bytes + 2 * scale_bytes)


@dataclass(frozen=True)
class LayerCache:
    """One layer's blocks. A slot that was never written may hold anything, NaN included, and must not matter."""

    spec: CacheSpec
    block_size: int
    keys: Tensor  # [blocks, kv_heads, block_size, key_width], or transposed in the last two
    values: Tensor  # the same, with `value_width`
    key_scales: Tensor | None  # [blocks, kv_heads, block_size], of CACHE_SCALES
    value_scales: Tensor | None
    has_transposed_keys: bool = False
    has_transposed_values: bool = False


@dataclass(frozen=True)
class HeadTransform:
    """What happens to each query and key head before attention: an optional RMS norm, then an optional rotation."""

    # [positions, rotary_dim] float32: cosines, then sines. Element i turns with element i + rotary_dim / 2.
    rope_table: Tensor | None = None
    query_norm: Tensor | None = None  # [head_dim] float32; both norm weights are given, or neither
    key_norm: Tensor | None = None
    eps: float = 0.0
    value_norm: Tensor | None = None  # values may have a norm too, and never turn
    only_queries: bool = False  # the layer reads another's keys and values, and has none to write
    query_scales: Tensor | None = None  # [positions] float32: multiplies the queries


@dataclass(frozen=True)
class LatentTransform:
    """What happens before MLA: the latent gets an RMS norm, and the key and the end of each query head turn."""

    rope_table: Tensor  # as in `HeadTransform`, and as wide as the key
    norm: Tensor  # [latent_dim] float32
    eps: float
    is_interleaved: bool = False  # in the inputs, element 2i turns with element 2i + 1. The outputs are in halves


@dataclass(frozen=True)
class Sampling:
    """How each row's token is sampled. Tensors are contiguous, on the back end's device."""

    settings: Tensor  # [rows, 4] float32: temperature (0 for greedy), top_k (0 for all), top_p, min_p
    keys: Tensor  # [rows] int64: a row's noise follows from its key alone
    has_top_k: bool = True  # False where the host knows that no row has
    has_top_p: bool = True


@dataclass(frozen=True)
class Adjustments:
    """What changes each row's logits before a token is sampled. Tensors are contiguous, on the back end's device.

    A row has six lists, any of them empty: its prompt, its answer so far, barred tokens, biased tokens, their float32
    biases, and a bit for each token that a grammar allows.
    """

    penalties: Tensor  # [rows, 4] float32: repetition, frequency, presence, and the logit of a barred token
    list_starts: Tensor  # [rows * 6 + 1] int32
    lists: Tensor  # int32, end to end


@dataclass(frozen=True)
class KernelChoice:
    name: str  # for people: which kernel will multiply the weight
    num_bytes: int  # of the packed weight, without its bias
    quantizes_inputs: bool = False  # to 8 bits


class CaptureError(Exception):
    """A step could not be captured, and has not run."""


class Graph(Protocol):
    result: Any  # the tensors of the run that was captured

    def replay(self) -> Any:
        """Run it again, on whatever its input tensors hold now. The result lasts until the back end's next replay."""


@runtime_checkable
class GraphCapturer(Protocol):
    """A back end that can replay a step with no Python in it."""

    def capture(self, step: Callable[[], Any]) -> Graph:
        """Runs `step`, which may use this back end's ops and torch's, and reads no values. It has run before."""


@runtime_checkable
class GraphBackend(GraphCapturer, Protocol):
    """A back end whose kernels are compiled for each shape, and captured as CUDA graphs. Its steps are padded."""

    can_capture: bool
    is_interpreted: bool  # and so too slow to prepare every shape

    def prepare_kernels(self, steps: Callable[[], object], num_threads: int) -> None:
        """Compiles and checks every kernel that `steps` would launch. They run on garbage, perhaps several times."""


@runtime_checkable
class OffloadingBackend(Protocol):
    """A back end whose device may hold only a part of a model. A stack is what `pack_experts` gives."""

    def between_graphs(self, work: Callable[[], None]) -> None:
        """Calls `work` at this point of the step, and of each replay, whose graph is cut in two here.

        It may wait for the device. It must keep no tensor of the step, and what follows may not depend on whether it
        has run: a capture only notes it.
        """

    def experts_layout(self, stack: Any) -> Hashable:
        """Equal for stacks that can hold each other's experts."""

    def new_experts(self, like: Any, count: int, on_host: bool) -> Any:
        """An uninitialized stack, on the device or in pinned memory."""

    def copy_experts(self, source: Any, target: Any, pairs: Sequence[tuple[int, int]]) -> None:
        """Between places of two stacks, in order with the device's other work. The host does not wait."""


class Backend(Protocol):
    """No op waits for the device or reads a tensor's values on the host, so that a step can be captured."""

    name: str
    device: torch.device
    dtype: torch.dtype
    needs_float_cache: bool  # its attention reads no quantized KV cache

    def describe(self) -> str:
        """The hardware and instructions in use, in a few words."""

    def stepping(self) -> AbstractContextManager[object]:
        """Held round each step, the sampler included."""

    def choose_kernel(self, spec: WeightSpec) -> KernelChoice:
        """What `pack` would make of such a weight."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Any:
        """Repack a weight from host memory into this back end's layout. bias: [N] float32."""

    def pack_experts(self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Tensor | None]]) -> Any:
        """`pack` for one projection of each expert. They share the spec and codebook; all have a bias or none."""

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> LayerCache:
        """Uninitialized blocks. Raises OptionError for a shape or type that the attention kernel cannot read."""

    def copy_blocks(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]
    ) -> None:
        """From each source to its target, in any order. Either side may be in pinned memory on the host."""

    def embed(self, token_ids: Tensor, weight: Any) -> Tensor:
        """Rows of a packed weight of any type, so that a tied head and embedding share one copy."""

    def linear(self, x: Tensor, weight: Any, out: Tensor | None = None) -> Tensor:
        """x @ W.T + bias, without building W. `out` may be some columns of a wider tensor, and may be float32."""

    def project(self, x: Intermediate, weight: Any) -> Intermediate:
        """`linear`, which may leave split-K partials to the next op. `[..., start:end]` gives some of its outputs."""

    def add(self, x: Intermediate, y: Intermediate | None = None, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        """The scaled sum. Either may be a float32 residual."""

    def add_norm(
        self, x: Intermediate, residual: Tensor | None, norm: Norm, next_weight: Any = None
    ) -> tuple[Intermediate, Tensor]:
        """Add x to the float32 residual, in place if there is one. Returns its norm, and itself.

        Here and below, a result for a `next_weight` is only for `project` with it. Any other is a plain tensor.
        """

    def rope_write(self, qkv: Intermediate, transform: HeadTransform, cache: LayerCache, batch: Batch) -> Tensor:
        """Transform the queries and keys of [tokens, (heads + 2 kv_heads) * head_dim], and store keys and values.

        Returns the queries, [tokens, heads, head_dim]. Both they and the keys are mixed by `CacheSpec.hadamard_size`.
        """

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
    ) -> Intermediate:
        """Attention over the cache, which holds this chunk too. Returns [tokens, heads * head_dim].

        It is causal, unless the batch has `visible_ends`. A window is how far back a token sees, itself included.
        sinks: [heads] float32, one more score in each softmax, which has no value.
        With `soft_cap`, each scaled score s becomes soft_cap * tanh(s / soft_cap).
        """

    def latent_write(
        self, queries: Tensor, kv: Tensor, transform: LatentTransform, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Transform and store [tokens, latent_dim + head_dim]: the latent, and then the key.

        Returns the last `head_dim` of each head of the [tokens, heads, width] queries, turned, and mixed as the key is.
        """

    def linear_heads(self, x: Tensor, weights: Any) -> Tensor:
        """Each head of [tokens, heads, inputs] through its own matrix, from `pack_experts`. Heads may lie apart."""

    def latent_attention(
        self, queries: Tensor, rope_queries: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> Tensor:
        """Causal MLA. A score is query · latent + rope query · key, and the latent is also the value.

        The queries and the result are [tokens, heads, latent_dim].
        """

    def activate(
        self,
        gate: Intermediate,
        up: Intermediate | None,
        activation: Activation,
        next_weight: Any = None,
        in_place: bool = False,
    ) -> Intermediate:
        """activation(gate) * up. A gate of one column serves all of up's. `in_place` overwrites a contiguous gate."""

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """From contiguous float32 [tokens, experts], the int32 experts and their float32 shares: [tokens, top_k].

        The best comes first, and of equal ones the first wins. They are distinct and in range whatever the row holds.
        """

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        """Each token through its experts, summed by their shares. Those two are contiguous, as `route` gives them."""

    def delta_net(
        self,
        qkv: Intermediate,
        strengths: Intermediate,
        decays: Intermediate,
        rule: DeltaRule,
        state: LayerState,
        batch: Batch,
    ) -> Tensor:
        """Advances each sequence's state by its chunk, from nothing if that is its first. See `DeltaRule`.

        After drafted tokens, the next chunk may start at any of them, or after the last. That takes the others back.
        qkv: [tokens, channels]. The next two: [tokens, value heads]. Returns [tokens, value heads * value_dim].
        """

    def mamba(self, xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch) -> Tensor:
        """As `delta_net`, by `Mamba`. xbc: [tokens, channels], which are x, B and C. steps: [tokens, value heads]."""

    def short_conv(self, x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch) -> Tensor:
        """As `delta_net`, but only its convolution, with no activation. conv: [conv_width, channels] float32."""

    def add_lora(self, y: Intermediate, x: Tensor, lora: Lora, slots: Tensor) -> Intermediate:
        """Adds B A x to y in place, and returns it. y may be float32. slots: [tokens] int32, and -1 is no adapter."""

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """Of each float32 row. It is NaN if the row holds NaN or +inf, or only -inf."""

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        """A copy of float32 rows. Biases come first, then the penalties, the barred tokens and the grammar."""

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """An int64 token id for each float32 row. It is in range whatever the row holds.

        Top-k, then top-p, then min-p set a floor under the tokens' weights, and ties at the floor stay. The token is
        the argmax of weight / exponential noise (Gumbel-max). So that little noise is needed, that is done twice: among
        the totals of the vocabulary's segments, and then within the chosen segment.
        """
