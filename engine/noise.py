"""Sampling noise as a pure function of seed, sample, position and token.

So a seeded answer is the same in any batch and after any preemption, and a draft model can share the noise.
"""

from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

# The two multipliers of MurmurHash3's finalizer and the golden ratio, as signed 32-bit numbers.
MIXERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
GOLDEN = 0x9E3779B9 - 2**32
BELOW_ONE = 1 - 2**-24


def noise_key(seed: int, sample: int, position: int) -> tuple[int, int]:
    digest = blake2b(b"%x %x %x" % (seed, sample, position), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little", signed=True), int.from_bytes(digest[4:], "little", signed=True)


def _fold(bits: Tensor, shift: int) -> Tensor:
    """bits ^ (bits >> shift), shifting in zeros."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1))


def exponential_noise(keys: Sequence[tuple[int, int]], vocab_size: int, device: torch.device) -> Tensor:
    """[rows, vocab_size], each exponentially distributed, above zero and finite."""
    first, second = torch.tensor(keys, dtype=torch.int32, device=device)[:, :, None].unbind(1)
    bits = torch.arange(vocab_size, dtype=torch.int32, device=device).mul_(GOLDEN) + first
    bits = _fold(bits, 16).mul_(MIXERS[0]).add_(second)
    bits = _fold(_fold(bits, 13).mul_(MIXERS[1]), 16)
    # The least noise wins, and floats are densest near zero, so even a very unlikely token gets its fair chance.
    uniform = bits.bitwise_and_(2**31 - 1).float().mul_(2**-31).clamp_(2**-32, BELOW_ONE)
    return uniform.neg_().log1p_().neg_()
