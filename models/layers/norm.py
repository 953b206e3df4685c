"""Norms. One that reads the residual stream makes the stream's last sum in the same kernel."""

from torch import Tensor, nn

from nybble.kernels.operands import Norm
from nybble.models.layers.op import Op, parameter
from nybble.models.layers.residual import PostNormed, Residual


class RMSNorm(Op):
    """`offset` is for the families that store each weight less one. Without `affine`, the weight is all ones."""

    prepares_input = True

    def __init__(self, size: int, eps: float, offset: float = 0.0, affine: bool = True) -> None:
        super().__init__()
        self.eps, self.offset = eps, offset
        self.weight = parameter(size, convert=lambda weight: weight + offset, fill=None if affine else 1.0)
        self.bias: Tensor | None = None

    def forward(self, x: Tensor | Residual) -> Tensor:
        stream = x if isinstance(x, Residual) else Residual(x)
        norm = Norm(self.weight, self.eps, self.bias, stream.post_norm, stream.scale, stream.post_eps)
        normed, total = self.backend.add_norm(stream.update, stream.total, norm, self.next_weight)
        stream.settle(total)
        return normed


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float, affine: bool = True) -> None:
        super().__init__(size, eps, affine=affine)
        self.bias = parameter(size, fill=None if affine else 0.0)


class GroupedRMSNorm(Op):
    """An RMSNorm of each of several equal parts of a row."""

    takes_partials = False

    def __init__(self, size: int, num_groups: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.num_groups, self.eps = num_groups, eps
        self.weight = parameter(size, convert=lambda weight: weight + offset)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(self.num_groups, -1)
        normed, _ = self.backend.add_norm(x.view(-1, weight.shape[1]), None, Norm(weight, self.eps))
        return normed.view(x.shape)


class PostNorm(nn.Module):
    """An RMSNorm of a sublayer's output, for `x + post_norm(y)`. Its default eps is that of the next norm."""

    def __init__(self, size: int, offset: float = 0.0, eps: float | None = None) -> None:
        super().__init__()
        self.offset, self.eps = offset, eps
        self.weight = parameter(size, convert=lambda weight: weight + offset)

    def forward(self, x: Tensor) -> PostNormed:
        return PostNormed(x, self.weight, self.eps)


class ResidualSum(RMSNorm):
    """The residual stream as a tensor, for a reader that has no norm before it."""

    prepares_input = False

    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps, affine=False)

    def forward(self, x: Tensor | Residual) -> Tensor:
        assert isinstance(x, Residual)
        super().forward(x)
        return self.backend.add(x.update)
