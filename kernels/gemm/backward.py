"""The gradients of d = a * transpose(b). Each is another product of the same kernel."""

import torch

from . import gemm

ALIGNMENT = 8


def _product(left, right):
    """left * transpose(right). Zeros pad the length that they share to a multiple that the kernel takes."""
    padding = -left.shape[1] % ALIGNMENT
    if padding:
        left, right = (torch.nn.functional.pad(matrix, (0, padding)) for matrix in (left, right))
    return gemm(left, right).to(left.dtype)


def backward(grad_d, a, b, needed):
    grad_d = grad_d.to(a.dtype)
    return {
        "a": _product(grad_d, b.T) if "a" in needed else None,
        "b": _product(grad_d.T, a.T) if "b" in needed else None,
    }
