"""Work that a GPU does while the host goes on. On a CPU it is done at once, and nothing here waits."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def wait_for_stream(device: torch.device) -> None:
    """Until all that the current stream has queued is done. Side streams go on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class CopyToHost:
    """Tensors on their way to the host. Reading them waits for no work that was queued after them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrived = None
        if tensors[0].is_cuda:
            self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
            self._arrived = torch.cuda.current_stream().record_event()
        else:
            self._tensors = [tensor.clone() for tensor in tensors]  # a replay would overwrite them

    def lists(self) -> list[list]:
        if self._arrived:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]


class Stopwatch:
    """Times the device's work from now until `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        if self._events:
            self._events[0].record()
        self._start_s = self._end_s = time.perf_counter()

    def stop(self) -> None:
        if self._events:
            self._events[1].record()
        self._end_s = time.perf_counter()

    @property
    def seconds(self) -> float:
        """Once something that was queued after it has been read."""
        return self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else self._end_s - self._start_s


class SideStream:
    """Runs after all that the current stream has queued, and beside what it queues next."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], None]) -> Callable[[], float | None]:
        """Returns a way to ask how many seconds it took, which gives None until it is done."""
        if self._stream is None:
            start_s = time.perf_counter()
            work()
            seconds = time.perf_counter() - start_s
            return lambda: seconds
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            start.record()
            work()
            end.record()
        return lambda: start.elapsed_time(end) / 1000 if end.query() else None

    @property
    def is_idle(self) -> bool:
        return self._stream is None or self._stream.query()

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def join(self) -> None:
        """What the current stream queues from now on waits for it. The host does not."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
