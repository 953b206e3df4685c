"""Work of a shape that recurs is captured as a graph, and from then on replayed."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from nybble.kernels.backend import CaptureError, Graph, GraphCapturer

# Where steps are not padded, or go to the host. In a larger one, Python's share is too small to matter.
MAX_CAPTURED_TOKENS = 64


class GraphCache:
    def __init__(self, capturer: GraphCapturer | None, max_graphs: int) -> None:
        """With no capturer, all work runs op by op."""
        self._capturer, self._max_graphs = capturer, max_graphs
        self._by_shape: OrderedDict[Hashable, Graph | None] = OrderedDict()  # None for what has run once
        self.is_warm = False  # every kernel has run, so a new shape can be captured at once
        self.num_replays = 0

    def run(self, shape: Hashable, work: Callable[[], Any]) -> Any:
        """All work of one shape must read the same tensors. The result lasts until the back end's next replay."""
        if graph := self._by_shape.get(shape):
            self._by_shape.move_to_end(shape)
            self.num_replays += 1
            return graph.replay()
        if self._capturer is None:
            return work()
        if shape not in self._by_shape and not self.is_warm:
            self._by_shape[shape] = None
            if len(self._by_shape) > self._max_graphs:
                self._by_shape.popitem(last=False)
            return work()
        try:
            self._by_shape[shape] = graph = self._capturer.capture(work)
        except CaptureError as error:
            warnings.warn(
                f"A step could not be captured as a graph ({error}). Steps that have no graph yet will run eagerly, "
                "which is several times slower. --enforce-eager does so with no warning.",
                stacklevel=2,
            )
            self._capturer = None
            return work()
        return graph.result
