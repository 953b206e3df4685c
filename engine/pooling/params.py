"""What a pooling engine is asked, and what it tells of itself. The server's own process imports this."""

from dataclasses import dataclass
from typing import NamedTuple

from nybble.models.pooling.config import PoolingConfig


class PoolingSettings(NamedTuple):
    """Of one text, or one pair."""

    use_activation: bool  # to normalize an embedding, or to pass a score through the model's activation
    dimensions: int | None = None
    first_pooled: int = 0  # the tokens before it are a prompt that the model leaves out
    second_start: int | None = None  # from this token on, the token type is 1


@dataclass(frozen=True)
class PoolingInfo:
    config: PoolingConfig
    output_size: int
