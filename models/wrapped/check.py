"""Compares the paged model with transformers' own attention, on stand-in weights and before any real one is read.

One batch holds a sequence from position 0 and another that ends at the last position, whose start transformers learns
from a cache. So this finds state between tokens, positions that come from anywhere but `position_ids`, and whatever
depends on the rest of the batch. Each layer goes on from transformers' result, so that errors cannot add up.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nybble.kernels.backend import Batch
from nybble.models.layers.rope import Rope
from nybble.models.link import tensors_in
from nybble.models.wrapped.config import CannotRunError
from nybble.models.wrapped.skeleton import set_attention
from nybble.models.wrapped.trace import token_ids

NUM_NEAR, NUM_FAR = 7, 4
BLOCK_SIZE, NUM_BLOCKS = 16, 2
TOLERANCE = 2e-3  # of the largest value
HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Oracle:
    """What the unchanged model computes."""

    def __init__(self, hf: Any, watched: Collection[nn.Module], rope: Rope) -> None:
        self._hf, self._watched, self._rope = hf, watched, rope
        set_attention(hf, "eager")
        length = rope.context_length
        self._ids = token_ids(hf, min(NUM_NEAR, (rope.short_length or length), length))
        self._far_ids = self._ids[:, 1 : 1 + NUM_FAR]
        self._far = torch.arange(length - self._far_ids.shape[1], length)
        self._near_outputs, near_logits = self._record(input_ids=self._ids, use_cache=False)
        cache_name = "cache" if "cache" in inspect.signature(hf.forward).parameters else "past_key_values"
        cache = {cache_name: _late_cache(int(self._far[0]), len(self._far))}
        self._far_outputs, far_logits = self._record(
            input_ids=self._far_ids, position_ids=self._far[None], use_cache=True, **cache
        )
        self._logits = torch.cat([near_logits, far_logits], 1)[0]

    def _record(self, **inputs: Any) -> tuple[dict[nn.Module, list[Tensor]], Tensor]:
        outputs = defaultdict(list)
        with self._hooked(lambda module, args, output: outputs[module].append(tensors_in(output)[0].clone())):
            return outputs, self._hf(**inputs).logits

    @contextmanager
    def _hooked(self, hook: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._watched:
                hooks.enter_context(module.register_forward_hook(hook))
            yield

    def batch(self) -> Batch:
        num_near, num_far = self._ids.shape[1], len(self._far)
        switch = self._rope.switch(self._rope.context_length) or 0
        columns = {
            "token_ids": torch.cat([self._ids[0], self._far_ids[0]]).tolist(),
            "positions": [*range(num_near), *(self._far + switch).tolist()],
            "slots": [*range(num_near), *range(BLOCK_SIZE, BLOCK_SIZE + num_far)],
            "chunk_starts": [0, num_near, num_near + num_far],
            "lengths": [num_near, num_far],
            "table_starts": [0, 1],
            "block_tables": [0, 1],
        }
        tensors: Any = {name: torch.tensor(values, dtype=torch.int32) for name, values in columns.items()}
        return Batch(**tensors, longest_chunk=num_near, longest_sequence=num_near, longest_decode=num_near)

    def compare(self, run: Callable[[], Tensor]) -> None:
        """`run` gives the logits of `batch`."""
        paths = {module: path for path, module in self._hf.named_modules()}
        pairs = []

        def go_on_from_expected(module: nn.Module, args: tuple, output: Any) -> None:
            got, near, far = tensors_in(output)[0], self._near_outputs[module].pop(0), self._far_outputs[module].pop(0)
            token_axis = next(axis for axis in range(near.ndim) if near.shape[axis] != far.shape[axis])
            expected = torch.cat([near, far], token_axis).reshape(got.shape)
            pairs.append((paths[module], got.clone(), expected))
            got.copy_(expected)

        with self._hooked(go_on_from_expected):
            logits = run()
        for where, got, expected in (*pairs, ("the logits", logits, self._logits)):
            if not (got - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise CannotRunError(
                    f"a check against transformers' own attention differs at {where}, as when a model ignores "
                    "position_ids or keeps state between tokens outside attention"
                )


def _late_cache(start: int, length: int) -> Any:
    """It has seen `start` tokens, and holds none of them."""
    from transformers import DynamicCache

    class LateCache(DynamicCache):
        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            return start

        get_query_offset = get_seq_length

        def __bool__(self) -> bool:
            return True

        def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
            return length, start

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return key_states, value_states

    return LateCache()


class HostWatch:
    """Finds what a graph cannot hold: a tensor's values in Python, and on a GPU also a copy from the host."""

    def __init__(self) -> None:
        self.reads: list[str] = []
        self.uploads: list[str] = []
        self.is_paused = False

    @contextmanager
    def watching(self, exempt: Collection[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in exempt:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: setattr(self, "is_paused", True)))
                stack.enter_context(module.register_forward_hook(lambda *_: setattr(self, "is_paused", False)))
            with _WatchFunctions(self), _WatchOps(self):
                yield


class _WatchFunctions(TorchFunctionMode):
    def __init__(self, watch: HostWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self._watch.is_paused and name in ("tolist", "numpy"):
            self._watch.reads.append(name)
        if not self._watch.is_paused and (name == "new_tensor" or (name == "tensor" and "device" in kwargs)):
            self._watch.uploads.append(name)
        return func(*args, **kwargs)


class _WatchOps(TorchDispatchMode):
    def __init__(self, watch: HostWatch) -> None:
        super().__init__()
        self._watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, only to switch it off

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten.index.Tensor:
            reads = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        else:
            reads = not HOST_READS.isdisjoint(func.tags)
        if reads and not self._watch.is_paused:
            self._watch.reads.append(str(func))
        return func(*args, **(kwargs or {}))
