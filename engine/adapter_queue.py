"""Who is admitted next, when the running requests may have only so many adapters between them."""

from collections.abc import Iterable, Mapping
from itertools import islice

from nybble.engine.request import Request

LOOKAHEAD = 512  # waiting requests, so that a step's cost does not grow with the queue


class AdapterQueue:
    """A request that waits for a slot is passed by those with no adapter, and by those that were already waiting with
    one that is in use. These come to an end, so a slot comes free for it.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._held_up: Request | None = None
        self._may_pass: set[Request] = set()

    def next(self, waiting: Mapping[int, Request], running: Iterable[Request]) -> Request | None:
        first = next(iter(waiting.values()))
        if first.adapter is None:
            return first
        in_use = {request.adapter.digest for request in running if request.adapter}
        if first.adapter.digest in in_use or len(in_use) < self._num_slots:
            if first is self._held_up:
                self._held_up, self._may_pass = None, set()
            return first
        if first is not self._held_up:
            self._held_up, self._may_pass = first, set(islice(waiting.values(), LOOKAHEAD))
        for request in islice(waiting.values(), LOOKAHEAD):
            if request.adapter is None or (request.adapter.digest in in_use and request in self._may_pass):
                return request
        return None
