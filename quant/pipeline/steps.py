"""Runs steps in order and remembers how many are done.

A step reads files and writes files, so a resumed run does just what an unbroken one does.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nybble.errors import CheckpointError, OptionError
from nybble.quant.pipeline.progress import OnProgress, Progress
from nybble.quant.pipeline.workspace import Workspace

log = logging.getLogger(__name__)

MAX_WARM_UP_S = 30  # a process's first step also pays for imports and cold caches, so it is timed only if it is long


@dataclass(frozen=True)
class Step:
    kind: str
    activity: str
    cost: float  # in forward passes of one token through one layer
    run: Callable[[], None]
    spent: Sequence[str] = ()  # files that no later step reads
    expected_s: float | None = None  # of one that is too unlike the others to go by their pace


class Pace:
    """Seconds per unit of cost, for each kind of step. A kind that has not run yet goes by all the others."""

    def __init__(self) -> None:
        self._costs: dict[str, float] = defaultdict(float)
        self._seconds: dict[str, float] = defaultdict(float)
        self._is_warm = False

    def record(self, kind: str, cost: float, seconds: float) -> None:
        if self._is_warm or seconds > MAX_WARM_UP_S:
            self._costs[kind] += cost
            self._seconds[kind] += seconds
        self._is_warm = True

    def seconds_for(self, steps: Sequence[Step]) -> float | None:
        paced = [step for step in steps if step.expected_s is None]
        if paced and not self._costs:
            return None
        overall = sum(self._seconds.values()) / (sum(self._costs.values()) or 1)
        paces = {kind: self._seconds[kind] / cost for kind, cost in self._costs.items()}
        expected_s = sum(step.expected_s or 0 for step in steps)
        return expected_s + sum(step.cost * paces.get(step.kind, overall) for step in paced)


def run_steps(steps: Sequence[Step], workspace: Workspace, on_progress: OnProgress) -> None:
    """The last step runs in any case, so it may leave its result in memory."""
    state = workspace.read_json("state") or {}
    num_done = min(state.get("num_done", 0), len(steps) - 1)
    pace = Pace()
    if num_done:
        log.info("Resuming an earlier run at: %s.", steps[num_done].activity)
    total = sum(step.cost for step in steps)
    for number, step in enumerate(steps):
        if number >= num_done:
            left = steps[number:]
            on_progress(Progress(step.activity, 1 - sum(later.cost for later in left) / total, pace.seconds_for(left)))
            start = time.monotonic()
            with torch.no_grad():
                _run_explained(step)
            workspace.write_json("state", {"num_done": number + 1})
            pace.record(step.kind, step.cost, time.monotonic() - start)
        for name in step.spent:
            workspace.drop(name)


def _run_explained(step: Step) -> None:
    try:
        step.run()
    except (FloatingPointError, torch.linalg.LinAlgError) as error:
        where = f" in {error}" if isinstance(error, FloatingPointError) else ""
        raise CheckpointError(
            f"{step.activity} gave NaN or infinity{where}, so the run stopped and nothing of it was saved. The model's "
            "weights or activations are too large to quantize there. Check that the original model runs."
        ) from None
    except torch.OutOfMemoryError:
        raise OptionError(
            f"{step.activity} ran out of device memory. Free the device and run again to continue, "
            "or use a lower --seq-len or --device cpu."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):  # torch has no type for it
            raise
        raise OptionError(
            f"{step.activity} ran out of memory. Free some and run again to continue, "
            "or use a lower --samples or --seq-len."
        ) from None
