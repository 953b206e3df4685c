"""How far a run is. It is plain data, for a terminal or for another process."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    activity: str
    fraction: float  # of the whole run, or of writing the calibration text, which comes before it
    seconds_left: float | None  # None until something has been timed


OnProgress = Callable[[Progress], None]


class Pace:
    """Seconds per unit of cost, for each kind of step. A kind that has not run yet goes by all the others."""

    def __init__(self) -> None:
        self._costs: dict[str, float] = defaultdict(float)
        self._seconds: dict[str, float] = defaultdict(float)

    def record(self, kind: str, cost: float, seconds: float) -> None:
        self._costs[kind] += cost
        self._seconds[kind] += seconds

    def seconds_for(self, steps: Sequence[tuple[str, float]]) -> float | None:
        if not self._costs:
            return None
        overall = sum(self._seconds.values()) / sum(self._costs.values())
        paces = {kind: self._seconds[kind] / cost for kind, cost in self._costs.items()}
        return sum(cost * paces.get(kind, overall) for kind, cost in steps)
