"""A step as a CUDA or HIP graph: one launch from the host, where each kernel would cost tens of microseconds."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from nybble.kernels.backend import CaptureError


@dataclass(eq=False)
class GpuGraph:
    graph: torch.cuda.CUDAGraph
    rest: list[tuple[Callable[[], None], torch.cuda.CUDAGraph]]  # for each cut: the host's work, and the next piece
    result: Tensor
    step: Callable[[], Tensor]  # keeps what the graph reads where it is

    def replay(self) -> Tensor:
        self.graph.replay()
        for work, piece in self.rest:
            work()
            piece.replay()
        return self.result


class GpuGraphs:
    """Their temporaries share one pool of memory, which lasts as long as any of them does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.stream = device, torch.cuda.Stream(device)  # the default stream cannot be captured
        self._living: WeakSet[GpuGraph] = WeakSet()

    def capture(self, step: Callable[[], Tensor], cuts: list | None = None) -> GpuGraph:
        """Its kernels must have run before: loading one is not allowed during a capture.

        While `step` runs, `cuts` ends in the function that cuts its graph for some work of the host.
        """
        graph, cuts = torch.cuda.CUDAGraph(), [] if cuts is None else cuts
        rest: list[tuple[Callable[[], None], torch.cuda.CUDAGraph]] = []
        begun: list[torch.cuda.CUDAGraph] = []

        def begin(piece: torch.cuda.CUDAGraph) -> None:
            piece.capture_begin(pool=pool, capture_error_mode="thread_local")
            begun.append(piece)

        def cut(work: Callable[[], None]) -> None:
            """Pieces share the pool and are replayed in order, so a tensor may live from one into the next."""
            begun.pop().capture_end()
            rest.append((work, torch.cuda.CUDAGraph()))
            begin(rest[-1][1])

        sibling = next(iter(self._living), None)
        pool = sibling.graph.pool() if sibling else torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()  # nor is giving cached memory back
        self.stream.wait_stream(torch.cuda.current_stream())
        was_collecting = gc.isenabled()
        gc.disable()  # nor is freeing another graph
        try:
            with torch.cuda.stream(self.stream):
                torch.cuda.current_blas_handle()  # nor is setting the vendor's GEMM up for this thread and stream
                begin(graph)
                cuts.append(cut)
                try:
                    result = step()
                finally:
                    cuts.pop()
                    if begun:
                        begun.pop().capture_end()
        except RuntimeError as error:
            with suppress(RuntimeError, AttributeError):  # torch 2.11 leaves its allocator as if still capturing
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            raise CaptureError(str(error.__context__ or error).strip().partition("\n")[0]) from error
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.current_stream().wait_stream(self.stream)
        captured = GpuGraph(graph, rest, result, step)
        self._living.add(captured)
        captured.replay()  # capturing ran nothing
        return captured
