"""How long measuring a result will take. It is most of a quick run, and no step before it does such work."""

import time
from collections.abc import Callable

import torch

from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.divergence import LOGIT_TOKENS, ROWS_AT_ONCE, Tally

MAX_TIMED_ROWS = 4096  # of a matrix
NUM_TIMINGS = 3
# Two models' passes, a third over one batch, and what a pass does beside its matmuls. Timed on SmolLM2-135M.
NUM_PASSES = 3.0


def measuring_seconds(model: LayerwiseModel, num_tokens: int) -> float:
    """From a small sample of its two kinds of work: float32 matmuls, and the divergence between logits."""
    config, footprint, device = model.config, model.source.loader.footprint, model.device
    num_weights = config.vocab_size * config.hidden_size  # that a token meets
    for linear in footprint.projections:
        share = linear.top_k / linear.num_experts if isinstance(linear, ExpertsLinear) else 1
        num_weights += int(share * footprint.weights_of([linear]))
    x = torch.ones(LOGIT_TOKENS, config.hidden_size, device=device)
    weight = torch.ones(min(config.vocab_size, MAX_TIMED_ROWS), config.hidden_size, device=device)
    logits = torch.ones(ROWS_AT_ONCE, config.vocab_size, device=device)
    matmul_s = _seconds(lambda: (x @ weight.T)[0, 0].item()) / (len(x) * weight.numel())
    logits_s = _seconds(lambda: Tally().add([0] * len(logits), [(logits, logits)])) / len(logits)
    return num_tokens * (NUM_PASSES * num_weights * matmul_s + logits_s)


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first time pays for starting threads and kernels
    start = time.monotonic()
    for _ in range(NUM_TIMINGS):
        work()
    return (time.monotonic() - start) / NUM_TIMINGS
