"""The cards that tests pose as."""

from nybble.kernels.triton.card import A100, KIB, Card

CARDS = {
    "sm_80": A100,
    "sm_86": Card("RTX 3090", 86, 82, 99 * KIB),
    "sm_89": Card("RTX 4090", 89, 128, 99 * KIB),
    "sm_90": Card("H100", 90, 132, 227 * KIB),
    "sm_120": Card("RTX 5090", 120, 170, 99 * KIB),
}
