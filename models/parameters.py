"""What a model holds. Each is checked against the checkpoint when it is made, and is empty until `load`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nybble.kernels.backend import Backend, Handoff
from nybble.kernels.weights import Weight, WeightSpec, can_stack, stack
from nybble.quant.convert import ConvertedWeight
from nybble.quant.formats.base import StoredWeight


class Vector:
    """A norm's gain or a bias, in float32."""

    values: Tensor

    def __init__(self, backend: Backend, size: int, read: Callable[[], Tensor]) -> None:
        self._backend, self.read, self.num_bytes = backend, read, 4 * size

    def load(self) -> None:
        self.values = self.read().to(self._backend.device)


class Linear:
    """One projection, or several of the same input. Those whose types agree share one kernel call."""

    def __init__(
        self, backend: Backend, role: str, parts: Sequence[StoredWeight | ConvertedWeight], bias: Vector | None = None
    ) -> None:
        self._backend, self.role, self.parts, self.bias = backend, role, parts, bias
        self._runs: list[tuple[slice, Any]] = []  # each packed weight, and the outputs that it makes
        self.specs: list[WeightSpec] = [part.spec for part in parts]
        self.out_features = sum(spec.out_features for spec in self.specs)

    @property
    def num_bytes(self) -> int:
        weights = sum(self._backend.choose_kernel(spec).num_bytes for spec in self.specs)
        return weights + (self.bias.num_bytes if self.bias else 0)

    def load(self) -> None:
        runs: list[list[Weight]] = []
        for part in self.parts:
            weight = part.read()
            if runs and can_stack(runs[-1][0], weight):
                runs[-1].append(weight)
            else:
                runs.append([weight])
        bias, start = self.bias.read() if self.bias else None, 0
        self.specs = []
        while runs:
            weight = stack(runs.pop(0))
            outputs = slice(start, start := start + weight.spec.out_features)
            self._runs.append((outputs, self._backend.pack(weight, None if bias is None else bias[outputs].clone())))
            self.specs.append(weight.spec)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(self._runs) == 1:
            return self._backend.linear(x, self._runs[0][1], out)
        out = x.new_empty(len(x), self.out_features) if out is None else out
        for outputs, packed in self._runs:
            self._backend.linear(x, packed, out[:, outputs])
        return out

    @property
    def whole(self) -> Any:
        """The packed weight, if there is only one. The op before can then make its inputs for it."""
        return self._runs[0][1] if len(self._runs) == 1 else None

    def project(self, x: Handoff) -> Handoff:
        return self._backend.project(x, self._runs[0][1]) if len(self._runs) == 1 else self(x)

    def adopt(self, packed: Any) -> None:
        """Takes the place of `load`."""
        self._runs = [(slice(self.out_features), packed)]

    def rows(self, token_ids: Tensor) -> Tensor:
        """The weight as an embedding."""
        return self._backend.embed(token_ids, self._runs[0][1])
