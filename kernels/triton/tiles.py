"""Which kernel and tile each launch uses. They follow from shapes and the GPU alone, so start-up never autotunes.

The 16-bit tiles are those that were fastest on an H100 for prototypes of these loops, at Llama-3.1-8B's shape. The
rules that shrink them, for wider types, for less shared memory and for AMD, only make them fit.
"""

from functools import lru_cache
from typing import NamedTuple

from nybble.kernels.layout import round_up
from nybble.kernels.triton.device import KIB, Gpu, Isa
from nybble.kernels.triton.packing import TritonLayout

NEVER = 2**31 - 1
REGIMES = (8, 16, 64, 128, 512, 2048)  # the most tokens in each
MIN_K_TILES_PER_SPLIT = 4
# Bounds the partial results of decode attention, and the programs that find nothing to do.
MAX_SPANS_PER_SEQUENCE, MAX_SPANS = 128, 1024
MAX_PARTIAL_NUMBERS = 2**26  # MLA's heads are so wide that the other two would allow gigabytes


class LinearTile(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int
    splits: int = 1  # of the inputs, each summed by a program of its own
    scale_first: bool = True  # scale the weights, rather than each K-tile's product

    def __str__(self) -> str:
        return f"{self.tokens} by {self.outputs}, {self.warps} warps, {self.stages} stages, split {self.splits}"


class AttentionTile(NamedTuple):
    rows: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int


class ScanTile(NamedTuple):
    tokens: int
    warps: int
    stages: int


class LoraTile(NamedTuple):
    tokens: int
    ranks: int
    columns: int  # of A's inputs, and of B's outputs
    splits: int  # of the inputs
    lanes: int  # the programs that share a tile's adapters
    stages: int


# By outputs, inputs and regime: what an H100 measured for Llama-3.1-8B's INT4 layers, where the rules choose otherwise.
H100_INT4_TILES = {
    (6144, 4096, 8): LinearTile(8, 128, 4, 5, 4, scale_first=False),
    (6144, 4096, 16): LinearTile(16, 64, 4, 3, 4, scale_first=False),
    (28672, 4096, 16): LinearTile(16, 128, 4, 5, scale_first=False),
    (4096, 14336, 16): LinearTile(16, 64, 4, 3, 8, scale_first=False),
    (4096, 4096, 64): LinearTile(64, 64, 4, 4, 4),
    (4096, 14336, 64): LinearTile(64, 64, 4, 4, 4),
}


# What is left to try where a tile gives wrong results: one warp group, no pipeline and no split.
PLAIN_TILE = LinearTile(64, 64, 4, 1)


class Crossings(NamedTuple):
    """From how many tokens on the kernels for prompts take over. `nybble bench kernels --tune` measures them."""

    unpacked_gemm: int  # tokens in a step
    long_chunk: int  # tokens in a chunk


# No GPU has timed these: they are estimates from the following figures.
# An H100 ran a prototype of the fused INT4 GEMM at 0.78 us a token for Llama-3.1-8B's layer, and the vendor's at 0.58.
# Unpacking moves 560 MB, about 190 us. Where tensor cores are slower beside the other units, fusing costs less.
# Staging moves 6 bytes for each cached number, which a quarter off the arithmetic repays from about 256 tokens.
CROSSINGS = {
    "sm_80": Crossings(1024, 256),
    "sm_90": Crossings(1024, 256),
    "sm_100": Crossings(512, 256),
    "gfx942": Crossings(512, 256),
}
RDNA_CROSSINGS = Crossings(2048, NEVER)  # there the staged loop spills more than the paged one
OTHER_CROSSINGS = Crossings(2048, 256)


def crossings_of(gpu: Gpu) -> Crossings:
    return CROSSINGS.get(gpu.target, RDNA_CROSSINGS if gpu.target.startswith("gfx1") else OTHER_CROSSINGS)


def regime_of(num_tokens: int) -> int:
    """Steps of one regime can share a tile."""
    return next((limit for limit in REGIMES if num_tokens <= limit), REGIMES[-1])


def _count_splits(layout: TritonLayout, num_tiles: int, max_programs: float, max_splits: int) -> int:
    """A few tokens make too few tiles to keep the GPU's memory busy, so the inputs are split as well."""
    splits, max_splits = 1, min(max_splits, layout.num_k_tiles // MIN_K_TILES_PER_SPLIT)
    while 2 * splits <= min(max_splits, max_programs / num_tiles):
        splits *= 2
    k_tiles_per_split = -(-layout.num_k_tiles // splits)
    return -(-layout.num_k_tiles // k_tiles_per_split)  # none is left empty


@lru_cache(maxsize=4096)
def linear_tile(layout: TritonLayout, num_tokens: int, input_bytes: int, gpu: Gpu) -> LinearTile:
    def count_tiles(tokens: int, outputs: int) -> int:
        return -(-num_tokens // tokens) * -(-layout.num_rows // outputs)

    def stage_bytes(tile: LinearTile) -> int:
        group_bytes = 4 * (layout.num_group_words + min(layout.num_super_blocks, 1))
        return (
            tile.outputs * (layout.tile_k * layout.bits // 8 + group_bytes) + tile.tokens * layout.tile_k * input_bytes
        )

    measured = H100_INT4_TILES.get((layout.num_rows, layout.width, regime_of(num_tokens)))
    is_int4 = (layout.kind, layout.bits, layout.group, input_bytes) == ("integer", 4, 128, 2)
    if measured and is_int4 and gpu.target == "sm_90":
        return measured
    # These keep each K-tile's product beside the running sum, and the largest tile has registers for only one of them.
    two_accumulators = input_bytes == 1 and (layout.kind == "fp8" or not layout.scale_per_row)
    is_gguf = layout.num_super_blocks > 0 or layout.zero_point in ("middle", "offset")
    is_trellis = layout.kind == "trellis"  # rotating the outputs takes a second sum too
    fits_largest = not two_accumulators and not is_trellis and not (is_gguf and layout.via_float16)
    if input_bytes == 4 or (gpu.is_amd and num_tokens <= 16):
        tile = LinearTile(16, 64, 4, 2, _count_splits(layout, count_tiles(16, 64), 2 * gpu.num_multiprocessors, 8))
    elif gpu.is_amd:
        splits = _count_splits(layout, count_tiles(64, 64), 2 * gpu.num_multiprocessors, 4) if num_tokens <= 128 else 1
        tile = LinearTile(64, 64, 256 // gpu.isa.warp_size, 2, splits)
    elif num_tokens <= 16:
        splits = _count_splits(layout, count_tiles(16, 128), 3.4 * gpu.num_multiprocessors, 8)
        tile = LinearTile(round_up(num_tokens, 8), 128, 4, 3, splits, scale_first=layout.group < layout.tile_k)
    elif (is_gguf or is_trellis) and gpu.capability not in (90, 100):  # with four warps these would spill
        splits = _count_splits(layout, count_tiles(64, 128), 2 * gpu.num_multiprocessors, 4) if num_tokens <= 128 else 1
        tile = LinearTile(64, 128, 8, 3, splits)
    elif num_tokens <= 128:
        would_spill = layout.via_float16 if gpu.capability == 90 else layout.bits == 8 and gpu.capability == 100
        width = 64 if would_spill and input_bytes == 2 else 128
        tile = LinearTile(
            64, width, 4, 4, _count_splits(layout, count_tiles(64, width), 2 * gpu.num_multiprocessors, 4)
        )
    elif gpu.capability == 90 and fits_largest and count_tiles(256, 128) >= gpu.num_multiprocessors:
        tile = LinearTile(256, 128, 8, 3)
    elif gpu.capability == 100 and layout.kind == "dense":  # a taller tile would spill
        tile = LinearTile(64, 128, 4, 3)
    else:
        tile = LinearTile(128, 64, 4, 3)
    return tile._replace(stages=min(tile.stages, gpu.shared_bytes // stage_bytes(tile)))


def experts_tile(layout: TritonLayout, tokens_per_expert: float, input_bytes: int, gpu: Gpu) -> LinearTile:
    """The experts side by side fill the GPU, so no sum is split."""
    tile = linear_tile(layout, 16 if tokens_per_expert <= 12 else 64, input_bytes, gpu)
    return tile._replace(outputs=64, warps=tile.warps if gpu.is_amd else 4, splits=1, scale_first=True)


def _fit_attention(tile: AttentionTile, head_dim: int, operand_bytes: int) -> AttentionTile:
    """The tiles are made for heads of 128 16-bit numbers. Larger heads get fewer keys and rows."""
    shrink = max(head_dim * operand_bytes // 256, 1)
    return AttentionTile(max(tile.rows // shrink, 16), max(tile.keys // shrink, 16), tile.warps, tile.stages)


def decode_tile(num_sequences: int, head_dim: int, operand_bytes: int, isa: Isa) -> AttentionTile:
    if not isa.ptx:  # RDNA, with its narrow warps, has no registers for a second stage
        rdna_warps = 8 if head_dim == 256 else 4  # larger heads are summed in parts
        tile = AttentionTile(16, 32, 2, 2) if isa.warp_size == 64 else AttentionTile(16, 32, rdna_warps, 1)
        return _fit_attention(tile, head_dim, operand_bytes)
    would_spill = operand_bytes == 4 or head_dim != 128
    tile = AttentionTile(16, 64, 4, 2) if num_sequences <= 4 or would_spill else AttentionTile(16, 64, 2, 3)
    return _fit_attention(tile, head_dim, operand_bytes)


def prefill_tile(head_dim: int, operand_bytes: int, isa: Isa) -> AttentionTile:
    if not isa.ptx:
        return _fit_attention(AttentionTile(64, 32, 256 // isa.warp_size, 1), head_dim, operand_bytes)
    tile = AttentionTile(64, 32, 4, 2) if operand_bytes == 4 else AttentionTile(128, 64, 8, 3)
    return _fit_attention(tile, head_dim, operand_bytes)


def long_chunk_tile(head_dim: int, shared_bytes: int, isa: Isa) -> AttentionTile:
    """For 16-bit keys and values. As many stages of them as fit beside the queries."""
    tile = AttentionTile(128, 64, 8, 3) if isa.ptx else AttentionTile(64, 32, 256 // isa.warp_size, 1)
    if head_dim > 128:
        tile = tile._replace(rows=tile.rows // 2, keys=tile.keys // 2)
    num_fitting = (shared_bytes // (2 * head_dim) - tile.rows) // (2 * tile.keys)
    return tile._replace(stages=min(tile.stages, num_fitting))


def latent_tile(num_heads: int | None, operand_bytes: int, shared_bytes: int, isa: Isa) -> AttentionTile:
    """For latents of 512, in a decode with this many heads or in a prompt.

    Shared memory holds the queries and two tiles of latents, which take five stages. With 64 rows, registers spill.
    """
    if operand_bytes == 4 or not isa.ptx:
        return AttentionTile(16, 16, 4 if isa.ptx else 256 // isa.warp_size, 1)
    is_small = shared_bytes < 128 * KIB
    has_few_rows = is_small if num_heads is None else num_heads <= 16  # a prompt would repeat dots with 16 keys
    if has_few_rows:
        return AttentionTile(16, 32, 4, 5)
    if is_small:
        return AttentionTile(32, 16, 4, 5)
    return AttentionTile(32, 64, 8, 5 if shared_bytes > 200 * KIB else 3)


def decode_spans(num_sequences: int, num_positions: int, width: int) -> tuple[int, int]:
    """The fewest positions for one program, and the programs of a sequence. Few sequences need short spans."""
    shortest = 64 if num_sequences <= 4 else 256 if num_sequences <= 32 else 1024
    max_spans = min(MAX_SPANS_PER_SEQUENCE, max(MAX_SPANS // num_sequences, 16))  # one may be far deeper than the rest
    num_fitting = max(MAX_PARTIAL_NUMBERS // (num_sequences * width), 1)
    return shortest, min(-(-num_positions // shortest), max_spans, num_fitting)


def scan_tile(key_dim: int, operand_bytes: int, isa: Isa) -> ScanTile:
    """For Mamba's prompts. It is made for 16-bit B and C of 128, and has fewer tokens for wider ones."""
    shrink = max(key_dim * operand_bytes // 256, 1) * (1 if isa.ptx else 2)
    return ScanTile(max(64 // shrink, 16), 4, 1)


def lora_tile(num_tokens: int, max_rank: int, width: int, operand_bytes: int, isa: Isa) -> LoraTile:
    """A has so few rows that only splits fill the GPU. In a prompt a high rank does, and has large partials."""
    ranks = 16 if max_rank <= 16 else 32 if max_rank <= 32 or num_tokens <= 64 else 64
    columns, stages = 256 // operand_bytes, 3 if isa.ptx else 1
    if num_tokens <= 64:
        tile = LoraTile(16, ranks, columns, 8, 16, stages)
    else:
        tile = LoraTile(64, ranks, columns, 64 // ranks, 8 if num_tokens <= 512 else 2, min(stages, 2))
    return tile._replace(splits=min(tile.splits, max(width // (2 * columns), 1)))


def row_warps(num_columns: int) -> int:
    """For a kernel whose program holds a whole row: 8 columns a thread, as far as that goes."""
    return min(max(num_columns // 256, 1), 16)


def rope_rows(num_tokens: int, head_dim: int) -> int:
    """A decode step has so few heads to turn that only small programs spread them over the GPU."""
    return (512 if num_tokens <= 128 else 4096 if head_dim <= 128 else 2048) // head_dim  # or large heads would spill
