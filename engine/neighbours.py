"""What the other models of a server hold, and whether one more fits beside them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from nybble.engine.machine import Memory
from nybble.errors import OptionError

PROCESS_BYTES = 2**29  # an allowance for an engine's interpreter and libraries, or its CUDA context
ENOUGH_CONTEXT = 2**14  # tokens. With that many left, a longer context is not worth a reload on each turn of a RAG loop


class NoRoomError(OptionError):
    """The model would fit if the server's other models were unloaded."""


class Neighbour(NamedTuple):
    """Another engine's share of the device's memory."""

    planned_bytes: int
    untouched_bytes: int  # of those, what still counts as free, as do pages that a host has never written
    generates: bool
    is_loaded: bool = True  # or only expected: room is left for it if there is any


def memory_beside(
    neighbours: Sequence[Neighbour], memory: Memory, context_in: Callable[[Memory], int], is_context_given: bool
) -> Memory:
    """The memory to plan with. `context_in` gives the context that fits, or raises OptionError.

    A model gives up none of its context for another chat model. It gives up some for those that embed or rerank: they
    are used together with it, and unloading them would only bring them back.
    """
    if not neighbours:
        return memory
    needed = context_in(memory_alone(neighbours, memory))
    if not is_context_given and not any(other.generates for other in neighbours):
        needed = min(needed // 2, ENOUGH_CONTEXT)
    for counted in (neighbours, [other for other in neighbours if other.is_loaded]):
        beside = _with_more(memory, -sum(other.untouched_bytes for other in counted))
        with suppress(OptionError):
            if context_in(beside) >= needed:
                return beside
    raise NoRoomError("The model does not fit beside the others that are loaded.")


def memory_alone(neighbours: Sequence[Neighbour], memory: Memory) -> Memory:
    """As it would be if they were all unloaded."""
    return _with_more(memory, sum(other.planned_bytes - other.untouched_bytes for other in neighbours))


def _with_more(memory: Memory, num_bytes: int) -> Memory:
    return replace(memory, free_bytes=min(memory.free_bytes + num_bytes, memory.total_bytes))
