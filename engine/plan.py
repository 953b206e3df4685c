"""The messages between the scheduler and the runner."""

from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nybble.engine.outputs import Choice
from nybble.engine.request import Sequence

if TYPE_CHECKING:
    from nybble.quant.adapters import FittedAdapter


@dataclass(eq=False, slots=True)
class ChunkInput:
    """Consecutive tokens of one sequence, and where its cache is. The tables hold until the next plan or commit."""

    token_ids: "array[int]"  # ~i is a placeholder for the ith token that the step before is sampling
    start: int  # the position of the first
    block_tables: "abc.Sequence[array[int]]"  # one for each cache group, all of one length
    rope_offset: int
    state: int
    adapter: "FittedAdapter | None" = field(default=None, kw_only=True)
    num_drafts: int = field(default=0, kw_only=True)  # its last tokens, which a later chunk may take back


@dataclass(eq=False, slots=True)
class Chunk(ChunkInput):
    """The tokens of a sequence from `start` to `end`. Its draft joins `token_ids` when the step is launched."""

    sequence: Sequence
    end: int
    samples: abc.Sequence[Sequence] = ()  # those that sample after `end`: itself, or after the prompt every fork
    scored: range = range(0)  # the prompt positions whose logits are wanted
    draft: abc.Sequence[int] = ()  # empty until a model has written it. A head writes placeholders at first


class Move(NamedTuple):
    kind: Literal["swap out", "swap in", "copy", "to disk", "from disk"]  # the last two: a staging buffer
    source: int
    target: int
    group: int = 0  # the cache group; after the last come the states


@dataclass(slots=True)
class Plan:
    moves: list[Move]  # in this order, before the forward pass
    chunks: list[Chunk]
    is_ahead: bool = False  # made before the step before it was committed
    next_draft_length: int = 0  # of the drafts of the step after it, where that is chosen ahead


@dataclass(slots=True)
class Result:
    choices: list[Choice]  # in the order of the plan's chunks: one for each sample, and one more for each drafted token
    candidates: dict[int, list[Choice]] = field(default_factory=dict)  # of each beam, by its place in `choices`
    scores: dict[Chunk, list[Any]] = field(default_factory=dict)  # for `Chunk.scored`
    move_s: float | None = 0.0  # None while the moves are still under way
    draft_s: float = 0.0
    num_draft_passes: int = 0
    was_drafted_ahead: bool = False  # before the step before it was read
    model_s: float = 0.0  # the forward pass and the sampler
