"""Packs whole texts into steps, in order of arrival."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from nybble.engine.limits import Limits
from nybble.engine.pooling.params import PoolingSettings


@dataclass(eq=False, slots=True)
class Text:
    request_id: int
    token_ids: "array[int]"
    settings: PoolingSettings
    num_computed: int = 0


class PoolingPlan(NamedTuple):
    """Some whole texts, or the next chunk of one that is longer than a step."""

    texts: list[Text]
    chunk: slice | None = None


class PoolingScheduler:
    """A causal model takes a long text in chunks, one such text at a time. Its chunks take turns with the others."""

    def __init__(self, limits: Limits, can_chunk: bool) -> None:
        self._limits, self._can_chunk = limits, can_chunk
        self.short: OrderedDict[int, Text] = OrderedDict()
        self.long: OrderedDict[int, Text] = OrderedDict()
        self._ran_a_chunk = False

    def add(self, text: Text) -> None:
        is_long = self._can_chunk and len(text.token_ids) > self._limits.max_num_batched_tokens
        (self.long if is_long else self.short)[text.request_id] = text

    def abort(self, request_id: int) -> None:
        self.short.pop(request_id, None)
        self.long.pop(request_id, None)

    def plan(self) -> PoolingPlan:
        self._ran_a_chunk = bool(self.long) and not (self.short and self._ran_a_chunk)
        return self._next_chunk() if self._ran_a_chunk else self._next_texts()

    def _next_chunk(self) -> PoolingPlan:
        text = next(iter(self.long.values()))
        start = text.num_computed
        text.num_computed = min(start + self._limits.max_num_batched_tokens, len(text.token_ids))
        if text.num_computed == len(text.token_ids):
            del self.long[text.request_id]
        return PoolingPlan([text], slice(start, text.num_computed))

    def _next_texts(self) -> PoolingPlan:
        """Each takes whole blocks. The first may be longer than a step, if the model cannot take it in chunks."""
        limits, texts = self._limits, list[Text]()
        num_blocks = limits.max_num_batched_tokens // limits.block_size
        while self.short and len(texts) < limits.max_num_seqs:
            text = next(iter(self.short.values()))
            num_blocks -= -(-len(text.token_ids) // limits.block_size)
            if texts and num_blocks < 0:
                break
            text.num_computed = len(text.token_ids)
            texts.append(self.short.pop(text.request_id))
        return PoolingPlan(texts)
