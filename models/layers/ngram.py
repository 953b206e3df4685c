"""Hashed n-gram embeddings. Each head hashes a token and those just before it to a row of its own part of one table."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, count, islice
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.kernels.operands import StateSpec
from nybble.models.layers.delta_net import Recurrence
from nybble.models.layers.linear import PerLayerEmbedding
from nybble.models.layers.op import parameter

ID_BYTES = 4
MAX_ROWS = 2**31  # they are looked up by int32


class EarlierTokens(Recurrence):
    """The ids of the `num_earlier` tokens before each, nearest first. Before a sequence's start they are `filler`.

    A convolution whose taps are 0 or 1 delays them, so their state is forked, swapped and snapshotted like any other.
    It is given an id's bytes, which every float type holds exactly.
    """

    def __init__(self, num_earlier: int, filler: int) -> None:
        super().__init__(StateSpec.of_conv(num_earlier * ID_BYTES, num_earlier + 1))
        self.num_earlier, self.filler, self.output_width = num_earlier, filler, num_earlier
        self.taps = parameter(num_earlier + 1, num_earlier * ID_BYTES, fill=0.0, convert=_delaying_taps)

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        id_bytes = (token_ids.int() ^ self.filler).view(torch.uint8).view(-1, ID_BYTES)  # a new state holds zeros
        channels = id_bytes.repeat(1, self.num_earlier).to(self.backend.dtype)
        delayed = self.backend.short_conv(channels, self.taps, None, self.state, batch)
        return delayed.to(torch.uint8).view(torch.int32) ^ self.filler


def _delaying_taps(zeros: Tensor) -> Tensor:
    """The last row is for the token itself."""
    for delay in range(1, len(zeros)):
        zeros[-1 - delay, (delay - 1) * ID_BYTES : delay * ID_BYTES] = 1
    return zeros


class NGramEmbedding(nn.Module):
    def __init__(self, hf: Any, index: int) -> None:
        """`index` counts the layers that have one."""
        super().__init__()
        num_heads = (hf.ngram_size - 1) * hf.heads_per_ngram
        sizes = list(islice(_primes_from(hf.ngram_vocab_size_base), index * num_heads, (index + 1) * num_heads))
        *offsets, num_rows = accumulate(sizes, initial=0)
        num_rows += -num_rows % hf.make_ngram_vocab_size_divisible_by
        if num_rows > MAX_ROWS:
            raise CheckpointError(f"config.json gives the n-gram table {num_rows:,} rows. nybble takes {MAX_ROWS:,}.")
        self.eos = hf.eos_token_id[0] if isinstance(hf.eos_token_id, list) else hf.eos_token_id
        self.heads_per_ngram = hf.heads_per_ngram
        self.earlier_tokens = EarlierTokens(hf.ngram_size - 1, self.eos)
        self.layer_multipliers = parameter(hf.ngram_size, is_integer=True)
        self.ngram_heads_vocab_sizes = parameter(num_heads, is_integer=True, convert=partial(_checked, sizes))
        self.ngram_heads_offsets = parameter(num_heads, is_integer=True, convert=partial(_checked, offsets))
        self.ngram_embedding = PerLayerEmbedding(num_rows, hf.ple_embed_dim // num_heads)
        shard_rows = math.ceil(num_rows / hf.split_ngram_parts)
        self.ngram_embedding.parts = tuple(
            (f"ngram_embedding.shard_{shard}", min(shard_rows, num_rows - start))
            for shard, start in enumerate(range(0, num_rows, shard_rows))
        )

    def forward(self, batch: Batch) -> Tensor:
        earlier = self.earlier_tokens(batch.token_ids, batch).long()
        earlier = earlier.masked_fill((earlier == self.eos).cumsum(1) > 0, self.eos)  # no n-gram crosses a text's end
        products = torch.cat([batch.token_ids[:, None], earlier], 1) * self.layer_multipliers.long()
        _, *hashes = accumulate(products.unbind(1), torch.bitwise_xor)  # of 2-grams, 3-grams and so on
        by_head = torch.stack(hashes, 1).repeat_interleave(self.heads_per_ngram, 1)
        rows = by_head % self.ngram_heads_vocab_sizes + self.ngram_heads_offsets
        return self.ngram_embedding(rows.flatten().int()).view(len(rows), -1)


def _primes_from(start: int) -> Iterator[int]:
    for number in count(max(start, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number


def _checked(expected: list[int], stored: Tensor) -> Tensor:
    """Others could name rows outside the table."""
    if stored.tolist() != expected:
        raise CheckpointError(
            "The checkpoint's n-gram heads do not have the sizes that ngram_vocab_size_base in config.json implies. "
            "Restore the one that came with the weights."
        )
    return stored
