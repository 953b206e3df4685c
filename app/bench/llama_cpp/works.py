"""What is timed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    num_streams: int
    input_len: int
    output_len: int = 0  # with none, the reading of the prompts is timed

    @property
    def num_timed_tokens(self) -> int:
        return self.num_streams * (self.output_len or self.input_len)

    def __str__(self) -> str:
        if not self.output_len:
            return f"{self.num_streams} x {self.input_len:,}-token prompt"
        return f"{self.num_streams} stream{'s' * (self.num_streams > 1)}, decoding {self.input_len:,} deep"


STANDARD_WORKS = (Work(1, 32, 64), Work(16, 32, 32), Work(1, 512), Work(1, 4000, 64))


def works_of(batch_sizes: Sequence[int], input_len: int, output_len: int) -> list[Work]:
    return [Work(size, input_len, count) for size in batch_sizes for count in (0, output_len)]
