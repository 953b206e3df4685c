"""Least squares that lets a stage make up for the error of the layers before it."""

import torch
from torch import Tensor

from nybble.quant.methods.hessian import product


class Refit:
    """Gathers the Hessian of a stage's inputs, and how those inputs correlate with a miss that is to be undone."""

    def __init__(self, token_weights: Tensor, dtype: torch.dtype) -> None:
        self._roots, self._dtype = token_weights.sqrt()[:, None], dtype
        self.hessian = torch.zeros(())
        self._folds = [torch.zeros(()), torch.zeros(())]

    def add(self, x: Tensor, miss: Tensor) -> None:
        """Batches come in the stream's order."""
        roots, self._roots = self._roots.tensor_split([x.shape[0] * x.shape[1]])
        x, miss = ((each.flatten(0, 1) * roots).to(self._dtype) for each in (x, miss))
        self.hessian = product(x, x, self._dtype).add_(self.hessian)
        for index, fold in enumerate(zip(x.tensor_split(2), miss.tensor_split(2), strict=True)):
            self._folds[index] = product(*fold, self._dtype).add_(self._folds[index])

    def solve(self, damped_hessian: Tensor) -> Tensor:
        """The matrix that takes the inputs to the miss, shrunk to the share that would hold on other text.

        What the two folds of the text agree on is signal. The rest is chance, and fitting it would add noise.
        """
        root = torch.linalg.cholesky(damped_hessian)
        first, second = (torch.linalg.solve_triangular(root, fold, upper=False) for fold in self._folds)
        both = first + second
        share = (4 * (first * second).sum() / both.square().sum().clamp_min(1e-30)).clamp(0, 1)
        return torch.linalg.solve_triangular(root.T, both * share, upper=True).T
