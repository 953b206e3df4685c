"""What a missing expert costs: copied to the GPU, or run on the CPU. Both are measured on this machine."""

from dataclasses import dataclass

import numpy

from nybble.engine.offload.slots import Integers

TOKENS_PER_PASS = 4  # an estimate: this many more tokens take the CPU as long again as reading the weights does
NEW_WEIGHT, MAX_RISE = 0.05, 4.0  # of a measurement, and over the estimate: another program may have had the cores
FORGETTING = 0.999  # for each layer in which the CPU gets no expert, so that it is tried again in the end


@dataclass
class MissCosts:
    copy_s: float  # for an expert
    cpu_s: float  # with one token

    def count_copies(self, token_counts: Integers) -> int:
        """How many of these experts to copy, from the first. The link and the CPU work side by side."""
        cpu_s = numpy.append(numpy.cumsum(self.cpu_s * _passes(token_counts)[::-1])[::-1], 0.0)
        count = int(numpy.maximum(cpu_s, self.copy_s * numpy.arange(len(cpu_s))).argmin())
        if count == len(token_counts):
            self.cpu_s *= FORGETTING
        return count

    def observe_cpu(self, token_counts: Integers, seconds: float) -> None:
        measured_s = min(seconds / _passes(token_counts).sum(), MAX_RISE * self.cpu_s)
        self.cpu_s += NEW_WEIGHT * (measured_s - self.cpu_s)


def _passes(token_counts: Integers) -> numpy.ndarray:
    return 1 + (token_counts - 1) / TOKENS_PER_PASS
