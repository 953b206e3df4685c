"""The Python side of csrc/matmul_int16.c. Its arguments are float32 matrices in host memory."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.cpu.library import is_built, load_library, supported_isas

PANEL = 16


class Operand(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("count", "vector_stride", "entry_stride")),
        *((name, ctypes.c_void_p) for name in ("values", "pairs", "scales", "own")),
    ]


class Product(ctypes.Structure):
    _fields_ = [
        *((name, Operand) for name in ("rows", "columns")),
        *((name, ctypes.c_int64) for name in ("depth", "is_symmetric")),
        ("out", ctypes.c_void_p),
    ]


@cache
def is_available() -> bool:
    return is_built() and "avx2" in supported_isas() and _openmp_parallel() is not None


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"Cannot multiply {tuple(left.shape)} by {tuple(right.shape)}.")
    out = torch.empty(left.shape[0], right.shape[1], dtype=torch.float32)
    (rows, _row_tensors), (columns, _column_tensors) = _operand(left), _operand(right.T)
    _run(Product(rows, columns, left.shape[1], False, out.data_ptr()))
    return out


def add_lower_triangle(total: Tensor, x: Tensor) -> None:
    """Of x^T @ x. Some entries above the diagonal change too."""
    if total.shape != (x.shape[1],) * 2 or total.dtype != torch.float32 or not total.is_contiguous():
        raise ValueError(f"The sum must be a contiguous float32 matrix of {x.shape[1]} rows and columns.")
    rows, _tensors = _operand(x.T)
    _run(Product(rows, rows, len(x), True, total.data_ptr()))


def _operand(vectors: Tensor) -> tuple[Operand, list[Tensor]]:
    """Also returns the tensors that it points at, which must outlive the call."""
    vectors = vectors.float() if 1 in vectors.stride() else vectors.float().contiguous()
    count, depth = vectors.shape
    padded = count + -count % PANEL
    pairs = torch.empty(padded, (depth + -depth % 8) // 2, dtype=torch.int32)
    tensors = [vectors, pairs, torch.zeros(padded, dtype=torch.float32), pairs.new_empty(padded)]
    return Operand(count, *vectors.stride(), *map(Tensor.data_ptr, tensors)), tensors


def _run(product: Product) -> None:
    load_library().nybble_matmul_int16(ctypes.byref(product), _openmp_parallel(), torch.get_num_threads())


@cache
def _openmp_parallel() -> Any:
    """Of the OpenMP runtime that torch is linked with. LLVM's and Intel's have GCC's entry point too."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
